"""Probes on planted cues, and a probe as a metric against plain hooks."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score

import workbench as wb
from tests import tiny
from tests.analyses import PAIRS, dictionary
from tests.probes.samples import CUES, cued
from workbench.probes.care import care_loss
from workbench.probes.linear import balanced

pytestmark = pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")

FIRST, MIDDLE = "blocks.0.hook_resid_pre", "blocks.0.hook_resid_post"


@cache
def linear(site=MIDDLE, pool="mean", family="gpt2", classes=2):
    return wb.train_probe(
        tiny.model(family, "float64"), cued(120, classes), test=cued(60, classes, 1), site=site, pool=pool
    )


def logits(probe, model, text, hooks=()):
    seen = []
    model.bridge.run_with_hooks(
        torch.tensor([model.encode(text)]),
        fwd_hooks=[*hooks, (probe.site, lambda x, hook: seen.append(x[0, 1:]))],
    )
    x = seen[0].mean(0) if probe.provenance["options"]["pool"] == "mean" else seen[0][-1]
    return x @ torch.tensor(probe.linear["weight"]).to(x) + torch.tensor(probe.linear["bias"])


@pytest.mark.parametrize("classes", [2, 3])
def test_cues_top_cares_map_and_deleting_them_or_shuffling_gives_chance(classes, tmp_path):
    model, test = tiny.model("llama"), cued(120, classes, 1)
    probe = wb.train_probe(model, cued(240, classes), test=test, site=FIRST, method="care")
    assert probe.estimates["accuracy"].value > 0.97
    assert abs(probe.estimates["shuffled"].value - 1 / classes) < 0.17
    for each in probe.examples:
        assert each["tokens"][np.argmax(each["attention"])].strip() in CUES.values()
        assert sum(each["attention"]) == pytest.approx(1, abs=1e-5)
    first = probe.faithfulness.groupby("test").first()
    assert abs(first["accuracy"]["deletion"] - 1 / classes) < 0.15 < 0.8 < first["random"]["deletion"]
    assert first["random"]["insertion"] < 0.7 < 0.9 < first["accuracy"]["insertion"]
    assert "shows the tokens" in probe.summary()
    pd.testing.assert_frame_equal(
        wb.load_result(probe.save(tmp_path / "probe")).accuracy(model, test), probe.groups
    )
    with pytest.raises(wb.WorkbenchError, match="no one direction"):
        probe.direction()


def test_cares_loss_is_the_papers():
    generator = torch.Generator().manual_seed(0)
    student, teacher = torch.randn(2, 1, 3, generator=generator).double()
    maps = torch.randn(1, 3, 8, 5, generator=generator).double().softmax(-1)
    ours, theirs = (((x[0] - x.mean()) / x.std(correction=0) / 2).softmax(0) for x in (student, teacher))
    cosines = [
        torch.cosine_similarity(own[a], own[b], 0) for own in maps[0] for a in range(8) for b in range(a)
    ]
    entropies = (-(maps * maps.log()).sum(-1) / np.log(5)).sort().values[..., :4]
    expected = (
        -student.log_softmax(1)[0, 1]
        - 0.5 * teacher.log_softmax(1)[0, 1]
        + 4 * (theirs * (theirs / ours).log()).sum()
    )
    found = care_loss(
        student, teacher, maps, torch.ones(1, 5, dtype=torch.bool), torch.tensor([1]), torch.ones(3).double()
    )
    assert found.item() == pytest.approx(
        (expected + 0.05 * np.mean(cosines) + 0.01 * entropies.mean()).item(), abs=1e-4
    )


@pytest.mark.parametrize("pool", ["mean", "last"])
def test_the_reported_accuracies_are_those_of_its_weights_on_plain_activations(pool):
    probe, test = (
        linear(pool=pool, classes=3),
        pd.DataFrame(cued(60, 3, 1), columns=["text", "label", "group"]),
    )
    guesses = [
        probe.classes[logits(probe, tiny.model("gpt2", "float64"), text).argmax()] for text in test["text"]
    ]
    assert probe.estimates["accuracy"].value == pytest.approx(balanced_accuracy_score(test["label"], guesses))
    np.testing.assert_allclose(
        probe.groups["accuracy"], (test["label"] == guesses).groupby(test["group"]).mean()
    )
    assert probe.estimates["accuracy"].value > 0.45


def test_the_site_is_chosen_without_the_test_texts():
    model, rows, sites = tiny.model(), cued(200), [FIRST, MIDDLE]
    flipped = [(text, "air" if label == "care" else "care") for text, label, _ in cued(60, seed=1)]
    usual, reversed_ = (
        wb.train_probe(model, rows, test=test, site=sites, pool="last")
        for test in (cued(60, seed=1), flipped)
    )
    assert usual.site == reversed_.site == MIDDLE
    np.testing.assert_allclose(usual.table["accuracy"], 1 - reversed_.table["accuracy"])
    assert "not shown to beat shuffled" in reversed_.summary()


def test_balanced_accuracy_covers_the_truth_under_imbalance():
    rng, labels = np.random.default_rng(0), np.repeat([0, 1], [270, 30])
    found = [balanced(rng.random(300) < np.where(labels, 0.5, 0.9), labels) for _ in range(300)]
    assert 0.91 < np.mean([each.low < 0.7 < each.high for each in found]) < 0.98
    assert balanced(np.ones(300, bool), labels).low < 1


def test_its_direction_projected_out_leaves_it_nothing_to_read():
    model, probe = tiny.model("gpt2", "float64"), linear()
    weight = probe.linear["weight"]
    np.testing.assert_allclose(
        probe.direction() * np.linalg.norm(weight[:, 1] - weight[:, 0]),
        weight[:, 1] - weight[:, 0],
        atol=1e-6,
    )
    np.testing.assert_allclose(probe.direction("air"), -probe.direction("care"))
    rows = [row[:2] for row in cued(60, seed=1)]
    with probe.applied(model):
        assert sorted(probe.accuracy(model, rows)["accuracy"]) == [0, 1]
    assert probe.accuracy(model, rows)["accuracy"].min() > 0.6


@pytest.mark.parametrize(
    ("site", "pool", "family"),
    [
        (MIDDLE, "mean", "gpt2"),
        (MIDDLE, "last", "gemma2"),
        ("ln_final.hook_out", "mean", "llama"),
        (MIDDLE, "mean", "mixtral"),
    ],
)
def test_as_a_metric_it_takes_the_place_of_the_logits(site, pool, family):
    model, probe = tiny.model(family, "float64"), linear(site, pool, family)
    pairs, out = [pair[:2] for pair in PAIRS[:3]], "blocks.0.hook_mlp_out"

    def lean(text, hooks=()):
        return logits(probe, model, text, hooks).diff().item()

    def without_m0(clean, corrupted):
        other = model.bridge.run_with_cache(torch.tensor([model.encode(corrupted)]))[1][out]
        return lean(clean) - lean(clean, [(out, lambda x, hook: other)])

    fall = np.mean([without_m0(*pair) for pair in pairs])
    edges = [
        edge
        for edge in wb.attribute(model, pairs, metric=probe).to_frame()["edge"]
        if edge.startswith("m0->")
    ]
    found = wb.evaluate(model, pairs, edges, mode="remove", metric=probe, controls=0).estimates
    assert found["clean"].value == pytest.approx(np.mean([lean(clean) for clean, _ in pairs]), rel=1e-4)
    assert found["clean"].value - found["value"].value == pytest.approx(fall, rel=1e-3)
    if site == MIDDLE:  # the probe is linear in what m0 writes
        scores = wb.attribute(model, pairs, metric=probe, method="eap").to_frame().set_index("edge")["score"]
        assert scores["m0->logits"] == pytest.approx(fall, rel=1e-3)
        assert not scores.filter(regex="[am]1").any()


def test_circuits_take_a_probe_and_a_label_for_each_pair():
    model, probe = tiny.model("gpt2", "float64"), linear(classes=3)
    pairs = [
        {"clean": f"The nurse {end}", "corrupted": f"The pilot {end}", "label": "care"}
        for end in ("said", "gave a", "met", "was")
    ]
    features = wb.find_feature_circuit(model, pairs[:2], test=pairs[2:], metric=probe, n_nodes=200)
    own = [logits(probe, model, pair["clean"]).detach() for pair in pairs[2:]]
    expected = np.mean([x[1] - (x[0] + x[2]) / 2 for x in own])
    assert (set(features.nodes["layer"]), features.estimates["clean"].value) == (
        {0},
        pytest.approx(expected, rel=1e-4),
    )
    found = wb.find_circuit(model, pairs[:2], test=pairs[2:], metric=probe)
    assert (found.explanation, found.estimates["clean"].value) == (None, pytest.approx(expected, rel=1e-4))
    with pytest.raises(wb.WorkbenchError, match="needs a label"):
        wb.attribute(model, PAIRS, metric=probe)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda m: wb.rank_atoms(m, dictionary(), PAIRS, metric=linear()),
            "circuits of edges and features only",
        ),
        (
            lambda m: wb.explain(m, PAIRS, nodes=["m0"], metric=linear()),
            "circuits of edges and features only",
        ),
        (lambda m: wb.logit_lens(m, PAIRS, metric=linear()), "circuits of edges and features only"),
        (lambda m: wb.attribute(m, PAIRS, metric=linear("m0")), "stream between layers"),
        (lambda m: wb.attribute(m, PAIRS, metric=linear(family="llama")), "other weights"),
        (lambda m: wb.train_probe(m, [(text, "a") for text, *_ in cued(40)]), "one class only"),
        (lambda m: wb.attribute(m, PAIRS, metric=linear(), bos=False), "trained with bos=True"),
        (lambda m: wb.train_probe(m, cued(8)), "too few rows"),
        (lambda m: wb.train_probe(m, [*cued(40), ("The nurse", None, "late")]), "row 41 has a missing label"),
        (lambda m: wb.train_probe(m, [*cued(40), (" ", "air", "late")]), "has no text"),
        (lambda m: wb.train_probe(m, cued(40), test=cued(9, 3)), "'land', which no training text has"),
        (
            lambda m: wb.train_probe(
                m, [(f"{text} to", label) for text, label, _ in cued(40)], site="hook_embed", pool="last"
            ),
            "constant",
        ),
    ],
)
def test_what_cannot_work_is_refused_by_name(call, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        call(tiny.model("gpt2", "float64"))


def test_an_edit_after_the_probes_site_is_refused_and_one_before_it_counts():
    model, probe = tiny.model("gpt2", "float64"), linear()
    with wb.add_direction(model, "m1", torch.ones(32)), pytest.raises(wb.WorkbenchError, match="acts after"):
        wb.attribute(model, PAIRS, metric=probe)
    with wb.zero_ablate(model, "m0"):
        assert (
            wb.attribute(model, PAIRS, metric=probe).to_frame().set_index("edge")["score"].abs().idxmax()
            != "m0->logits"
        )


def test_a_file_reads_like_rows(tmp_path):
    rows = [(text, int(label == "air")) for text, label, _ in cued(60)]
    pd.DataFrame(rows, columns=["Sentence", "Label"]).astype({"Label": float}).to_csv(
        tmp_path / "a.csv", sep=";", decimal=",", index=False, encoding="utf-16"
    )
    first, second = (
        wb.train_probe(tiny.model(), source, site=FIRST) for source in (rows, tmp_path / "a.csv")
    )
    assert (second.classes, second.provenance["data"]) == (("0", "1"), first.provenance["data"])


def test_repeated_texts_stay_for_training_and_labels_may_be_tensors():
    texts = [text for text, *_ in cued(50)] * 4
    found = wb.train_probe(tiny.model(), zip(texts, torch.arange(200) % 2, strict=True), site=FIRST)
    assert (found.classes, found.provenance["options"]["train"], found.provenance["options"]["test"]) == (
        ("0", "1"),
        160,
        10,
    )


def test_a_circuit_knows_which_probe_chose_it():
    model = tiny.model("gpt2", "float64")
    found = wb.find_circuit(model, PAIRS[:6], metric=linear(), n_edges=5)
    assert found.behaviour.startswith("what a probe reads")
    assert (
        "are judged with probe" in wb.evaluate(model, PAIRS[6:9], found, metric=linear(pool="last")).summary()
    )
