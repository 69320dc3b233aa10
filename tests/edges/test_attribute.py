import numpy as np
import pytest
import torch
from scipy import stats

import workbench as wb
from tests import tiny
from tests.plain import counterfactual, plain_metric
from workbench.edges.engine.patching import patched
from workbench.edges.engine.plans import PatchPlan
from workbench.edges.engine.setup import batch_pairs
from workbench.models.pairs import encode_pairs
from workbench.options import PatchOptions


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_eap_matches_finite_differences_of_the_real_model(family):
    model, pairs = tiny.model(family, "float64"), tiny.PAIRS[3:4]
    scores, pair = wb.attribute(model, pairs, method="eap"), encode_pairs(model, pairs).rows[0]
    other, names = counterfactual(model, pair), scores.to_frame().edge
    for ending in ("<q>", "<k>", "<v>", "m1", "logits"):
        edge = names[names.str.endswith(ending)].iloc[0]
        lower, upper = (plain_metric(model, pair, {edge: step}, other) for step in (-0.003, 0.003))
        assert abs(scores[edge]) > 1e-3
        assert scores[edge] == pytest.approx((lower - upper) / 0.006, rel=5e-3, abs=2e-4)


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("replacement", ["counterfactual", "mean"])
def test_eap_is_the_gradient_of_the_patched_pass_for_every_edge(family, replacement):
    model = tiny.model(family, "float64")
    scores = wb.attribute(model, tiny.PAIRS, method="eap", replacement=replacement)
    batch = batch_pairs(model, tiny.PAIRS, "logit-diff", PatchOptions(replacement=replacement)).batch(
        range(5)
    )
    shares = torch.zeros(len(scores), dtype=torch.float64, requires_grad=True)
    batch.measure(patched(batch, PatchPlan.dense(scores.graph, shares))).mean().backward()
    assert np.abs(scores.score).max() > 0.01
    np.testing.assert_allclose(scores.score, -shares.grad, atol=1e-6 if family in tiny.EXPERTS else 1e-10)


@pytest.mark.parametrize("family", tiny.DENSE)  # a router's choice jumps, which no gradient sees
def test_eap_ig_scores_of_the_input_sum_to_the_whole_effect(family):
    model, prompts = tiny.model(family), tiny.PAIRS[0][:2]
    change = model(model.encode(prompts[0]))[0, -1] - model(model.encode(prompts[1]))[0, -1]
    gap = float(change.max() - change.min())
    frame = wb.attribute(model, [(*prompts, int(change.argmax()), int(change.argmin()))], steps=50).to_frame()
    assert gap > 0.2
    assert frame.score[frame.edge.str.startswith("input")].sum() == pytest.approx(gap, rel=0.05)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_exact_effects_agree_with_brute_force(family):
    model, pairs = tiny.model(family), tiny.PAIRS[1:2]
    pair = encode_pairs(model, pairs).rows[0]
    names = ["a1.h0->logits", "input->a0.h3<k>", "m0->a1.h1<v>", "a0.h2->m1", "input->m0"]
    other = counterfactual(model, pair)
    expected = [
        plain_metric(model, pair, {}, other) - plain_metric(model, pair, {name: 1}, other) for name in names
    ]
    frame = wb.attribute(model, pairs, method="exact", edges=names).to_frame()
    assert list(frame.edge) == names
    assert np.abs(expected).max() > 0.01
    np.testing.assert_allclose(frame.score, expected, atol=2e-5)


@pytest.mark.parametrize("method", ["eap", "eap-ig"])
def test_scores_do_not_depend_on_batching_or_order(method):
    model = tiny.model()
    alone = np.array([wb.attribute(model, [pair], method=method).score for pair in tiny.PAIRS])
    assert np.abs(alone[0] - alone[1]).max() > 0.01
    for size in (1, 2, 3, None):
        scores = wb.attribute(model, tiny.PAIRS[::-1], method=method, batch_size=size, per_pair=True)
        np.testing.assert_allclose(scores.per_pair[::-1], alone, atol=2e-5)
        np.testing.assert_allclose(scores.score, alone.mean(0), atol=2e-5)
        np.testing.assert_allclose(scores.margin, stats.t.ppf(0.975, 4) * stats.sem(alone), atol=2e-5)


def test_pairs_of_one_group_count_once_in_the_interval(many_pairs):
    frame = many_pairs.to_frame()
    grouped = wb.read_pairs(
        frame.assign(word=frame.clean.str.split().str[1], corrupted="The person said"), group="word"
    )
    scores = wb.attribute(tiny.model(), grouped, method="eap", per_pair=True, batch_size=5)
    by_word = scores.per_pair.reshape(4, 8, -1).mean(0)
    assert scores.margin.max() > 0.01
    np.testing.assert_allclose(scores.margin, stats.t.ppf(0.975, 7) * stats.sem(by_word), atol=1e-5)


@pytest.mark.parametrize("method", ["eap", "eap-ig", "exact", "learned"])
def test_the_planted_path_ranks_first_and_swapping_answers_flips_it(planted, planted_pairs, method):
    every = wb.attribute(planted, planted_pairs, method="eap").to_frame().edge
    options = {"exact": {"edges": every}, "learned": {"steps": 20}}.get(method, {})
    scores = wb.attribute(planted, planted_pairs, method=method, **options)
    swapped = wb.attribute(
        planted, wb.read_pairs(planted_pairs, answer="wrong", wrong="answer"), method=method, **options
    )
    assert set(scores.top(2)) == {"input->a1.h2<v>", "a1.h2->logits"}
    found = wb.evaluate(planted, planted_pairs, scores.top(2))
    assert found.faithfulness == pytest.approx(1, abs=1e-3)
    for edge in scores.top(2):
        assert np.sign(scores[edge]) == np.sign(found.clean - found.corrupted) == -np.sign(swapped[edge]) != 0


def test_a_users_metric_gets_the_label_column():
    model = tiny.model()
    she, he = model.tokenize(" she he")
    rows = [{"clean": a, "corrupted": b, "label": she} for a, b, *_ in tiny.PAIRS]

    def metric(logits, batch):
        return logits.gather(1, batch["label"][:, None])[:, 0] - logits[:, he]

    expected = wb.attribute(model, [(a, b, she, he) for a, b, *_ in tiny.PAIRS]).score
    assert np.abs(expected).max() > 0.01
    np.testing.assert_allclose(
        wb.attribute(model, rows, metric=metric, batch_size=2).score, expected, atol=1e-5
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "eap_ig"}, "Did you mean 'eap-ig'"),
        ({"method": "exact"}, "edges="),
        ({"method": "exact", "edges": []}, "empty"),
        ({"steps": 0}, "at least 1"),
        ({"batch_size": 0}, "at least 1"),
        ({"method": "eap", "metric": "kl"}, "no gradient on the clean run"),
        ({"replacement": "zero"}, "all-zero input"),
        ({"method": "learned", "per_pair": True}, "single pairs"),
        ({"metric": lambda logits, batch: logits.mean()}, "one value a pair"),
        ({"metric": lambda logits, batch: logits.argmax(-1).float()}, "has no gradient"),
        ({"metric": lambda logits, batch: logits[:, batch["lable"]]}, "asked for 'lable'"),
        ({"metric": lambda logits, batch: logits[:, 0] * torch.nan}, "row 1: the metric came out as NaN"),
        ({"metric": lambda logits, batch: (-logits[:, 0].exp()).log()}, "row 1: the metric came out as NaN"),
    ],
)
def test_bad_options_are_explained(options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.attribute(tiny.model(), tiny.PAIRS, **options)


def test_attribution_works_without_grad_mode_and_leaves_the_model_alone():
    model = tiny.fresh_model()
    before = model.identity
    with torch.no_grad():
        scores = wb.attribute(model, tiny.PAIRS)
    np.testing.assert_array_equal(scores.score, wb.attribute(tiny.model(), tiny.PAIRS).score)
    assert model.identity == before
    assert all(weight.grad is None for weight in model.bridge.parameters())


def test_a_hook_that_edits_the_model_is_refused_rather_than_ignored():
    model = tiny.fresh_model()
    model.bridge.blocks[0].mlp.hook_out.register_forward_hook(lambda _, __, out: 0 * out)
    with pytest.raises(wb.WorkbenchError, match="would not see the"):
        wb.attribute(model, tiny.PAIRS)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_bfloat16_stays_close_to_float32(family, device, many_pairs):
    expected = wb.attribute(tiny.model(family), many_pairs).score
    found = wb.attribute(tiny.model(family, "bfloat16", device), many_pairs).score
    assert np.linalg.norm(found - expected) < 0.1 * np.linalg.norm(expected)


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_cuda_agrees_with_the_cpu(family, many_pairs):
    def figures(model):
        found = wb.find_circuit(model, many_pairs, n_edges=40)
        learned = wb.attribute(model, many_pairs, method="learned", steps=3)
        assert np.isfinite(learned.score).all()
        circuit = wb.Circuit.from_edges(model, ["input->m0", "m0->a1.h1<v>", "a1.h1->logits"])
        values = [
            wb.evaluate(model, tiny.PAIRS, circuit, replacement=kind).value
            for kind in ("counterfactual", "mean", "zero")
        ]
        views = [wb.breakdown(model, tiny.PAIRS, by=by).to_frame().score for by in ("neuron", "position")]
        return np.concatenate([found.scores.score, found.leaders.exact[:3], values, *views])

    np.testing.assert_allclose(
        figures(tiny.model(family, "float32", "cuda")), figures(tiny.model(family)), atol=2e-4
    )


def test_a_metric_with_another_setting_reads_no_saved_progress(tmp_path):
    def capped(limit):
        return lambda logits, batch: logits[:, 5].where(logits.std(-1) > 3, logits[:, 5] * limit)

    model = tiny.model()
    once, twice = (
        wb.attribute(model, tiny.PAIRS, metric=capped(n), checkpoint=tmp_path).score for n in (1, 2)
    )
    assert np.abs(once).max() > 0.01
    np.testing.assert_allclose(twice, 2 * once, atol=1e-5)


def test_bfloat16_keeps_a_small_divergence_beside_large_logits():
    module = tiny.hf_model("phi")
    module.lm_head.bias.data.fill_(-100)
    wide, narrow = (
        wb.load_model(module, tokenizer=tiny.tokenizer(), dtype=d) for d in ("float32", "bfloat16")
    )
    exact = [
        wb.attribute(model, tiny.PAIRS, method="exact", edges=["a1.h0->logits"], metric="kl").score[0]
        for model in (wide, narrow)
    ]
    assert 1e-3 < exact[0] == pytest.approx(exact[1], rel=0.1)
