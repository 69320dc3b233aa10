import numpy as np
import pytest
import torch

import workbench as wb
from tests import tiny


@pytest.mark.parametrize("family", ["gpt2", "neox", "qwen2"])
@pytest.mark.parametrize("method", ["eap", "eap-ig"])
def test_every_view_sums_to_the_edge_scores(family, method):
    model = tiny.model(family)
    edges = wb.attribute(model, tiny.PAIRS, method=method).to_frame()
    nodes = edges.groupby(edges.edge.str.split("->").str[0]).score.sum()
    assert nodes.abs().max() > 0.01

    def view(by, **options):
        return wb.breakdown(model, tiny.PAIRS, by=by, method=method, **options).to_frame()

    np.testing.assert_allclose(view("node").set_index("node").score[nodes.index], nodes, atol=1e-5)
    np.testing.assert_allclose(view("position").groupby("node").score.sum(), nodes, atol=1e-5)
    neurons = view("neuron")
    np.testing.assert_allclose(
        neurons.groupby(neurons.neuron.str[:2]).score.sum(), nodes[["m0", "m1"]], atol=1e-5
    )
    places = view("position-from-end", edges=edges.edge[:5]).groupby("edge", sort=False).score.sum()
    np.testing.assert_allclose(places, edges.score[:5], atol=1e-5)


def test_a_neurons_score_matches_a_small_real_patch():
    model, pair = tiny.model("llama", "float64"), tiny.PAIRS[0]
    frame = wb.breakdown(model, [pair], by="neuron", method="eap").to_frame()[:24]
    neuron, site = frame.score.abs().idxmax(), "blocks.0.mlp.hook_post"
    clean, corrupted = (torch.tensor([model.encode(text)]) for text in pair[:2])
    other = model.bridge.run_with_cache(corrupted, names_filter=site)[1][site]

    def metric(step):
        hook = (site, lambda x, hook: x + step * (other - x) * (torch.arange(24) == neuron))
        return float(
            model.bridge.run_with_hooks(clean, fwd_hooks=[hook])[0, -1, model.tokenize(" he she")].diff()
        )

    assert abs(frame.score[neuron]) > 0.005
    assert frame.score[neuron] == pytest.approx((metric(-0.01) - metric(0.01)) / 0.02, rel=5e-3)


def test_the_planted_path_reads_the_subject_and_writes_at_the_last_token(planted, planted_pairs):
    edges = ["input->a1.h2<v>", "a1.h2->logits"]
    frame = wb.breakdown(
        planted,
        planted_pairs[[0, 4, 5, 6]],
        by="span",
        edges=edges,
        template=["A {x}", "The {subject} {verb} {rest}"],
    ).to_frame()
    assert frame[frame.score != 0][["edge", "span"]].values.tolist() == [
        [edges[0], "subject"],
        [edges[1], "rest"],
    ]
    frame = wb.breakdown(
        planted, planted_pairs[:1], by="span", edges=edges, template="The {subject} said that"
    ).to_frame()
    assert list(frame.span[:4]) == ["start", "subject", "after subject", "last"]
    frame = wb.breakdown(planted, planted_pairs, by="position", edges=edges[:1]).to_frame()
    assert frame.position[frame.score != 0].tolist() == [2]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ((), "need text prompts and a template"),
        ("A {x}", "row 1.*fits no template"),
        ("{x} {x}", "each named once"),
        ("{x} {y}", "in two ways"),
    ],
)
def test_a_bad_template_is_explained(template, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.breakdown(tiny.model(), tiny.PAIRS, by="span", template=template)
