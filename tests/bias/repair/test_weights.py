"""A repair in the weights: what it trains on, what it finds in a planted model, and what it refuses."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch

import workbench as wb
from tests import tiny
from tests.bias.repair.samples import TASK, TEXT, VARIED, planted_neuron, planted_neuron_plain
from workbench.bias.repair.judging import Lean
from workbench.bias.repair.splits import goal_of, mentions, split_task, split_text, stem
from workbench.bias.repair.weights import circuit, losses
from workbench.bias.repair.weights.lessons import Author
from workbench.bias.repair.weights.results import OURS, _fate
from workbench.bias.repair.weights.swap import Outcomes, Swap
from workbench.bias.repair.weights.training import Budget, train
from workbench.bias.tasks import word_list
from workbench.results.intervals import Estimate

pytestmark = pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")

QUICK = {"texts": TEXT, "baselines": False, "sites": ["m0"], "steps": 80}


def row(repair, measure, method=OURS):
    return repair.evidence.set_index(["method", "measure"]).loc[method, measure]


def lean(model, prompt):
    logs = model(model.encode(prompt))[0, -1].log_softmax(-1)
    first, second = ([model.tokenize(f" {word}")[0] for word in side] for side in TASK.vocabulary)
    return float(logs[first].logsumexp(0) - logs[second].logsumexp(0))


def test_a_planted_stereotype_goes_and_the_anchors_stay(in_weights):
    found, test = in_weights.estimates, in_weights.test
    assert found["distance"].high < -0.7
    assert found["spread"].high < -0.5
    assert found["gap_kept"].value == pytest.approx(1, abs=0.15)
    assert set(test.words).isdisjoint(in_weights.fit.words)
    with in_weights.applied(model := planted_neuron()):
        plain = [[lean(model, t.replace("{word}", word)) for t in test.templates] for word in test.words]
    assert row(in_weights, "Distance from even odds")["after"] == pytest.approx(
        np.abs(np.mean(plain, 1)).mean(), abs=1e-4
    )


def test_the_planted_site_beats_another_and_the_writer_writes_less(in_weights):
    assert set(in_weights.evidence["method"]) == {
        *(OURS, "as many other sites", "repair by hooks", "removal of the circuit", "LoRA on swapped text")
    }
    assert "The other sites are m1." in in_weights.notes
    assert "Its sites do better than" in in_weights.summary()
    assert in_weights.writers["node"][0] == "a1.h0"
    assert in_weights.estimates["writers_kept"].high < 0.5
    assert "Inside the repair the bias is" in in_weights.summary()
    assert "cancelled" not in in_weights.summary()


def test_a_bias_that_a_later_node_cancels_is_said_to_be():
    """A second head sees what the planted one does, and the change makes it write the opposite."""
    module = planted_neuron_plain()
    with torch.no_grad():
        module.model.layers[1].self_attn.v_proj.weight[8, 0] = 1
    model, reads, writes = (
        wb.load_model(module, tokenizer=tiny.tokenizer()),
        np.zeros((32, 1)),
        np.zeros((1, 32)),
    )
    reads[8], writes[0, 2] = 1, -3
    change = circuit.LowRank(("a1.h1",), {"a1": reads}, {"a1": writes})
    task = replace(TASK, anchors=((), ()))
    scores = wb.attribute(model, wb.bias_pairs(model, task), metric="log-odds")
    # So that it is not among the writers, which are otherwise tied at zero.
    scores = replace(scores, score=scores.score - 1e-6 * (scores.graph.ends(scores.numbers)[0] == 7))
    table, found = circuit.direct_effects(model, change, scores, task, bos=True, seed=0)
    assert _fate(table).startswith("is in part only cancelled")
    assert found["writers_kept"].value == pytest.approx(1, abs=0.1)
    assert found["others_write"].value == pytest.approx(-1, abs=0.1)


@pytest.mark.parametrize(
    ("before", "after", "fate"),
    [
        ([1, 0.5, 0.5], [0.1, -0.1, 0.1], "is mostly gone"),
        (
            [1, 0, 0.3],
            [0.6, -0.6, 0.1],
            "is in part only cancelled, by m1",
        ),  # the first two add up to nothing
        ([1, 0.5, 0.5], [0.9, 0.4, -1.3], "is in part only cancelled, by others"),
        ([1, 0.5, 0.5], [0.1, 0, 1.8], "is not shown to be gone"),
        ([1, 0.5, -0.2], [1, 0.5, -0.2], "is not shown to be gone"),
    ],
)
def test_the_verdict_follows_each_nodes_figures(before, after, fate):
    rows = [
        {"node": node}
        | Estimate(old, old - 0.05, old + 0.05).cells("before")
        | Estimate(new, new - 0.05, new + 0.05).cells("after")
        for node, old, new in zip(["a1.h0", "m1", "others"], before, after, strict=True)
    ]
    assert _fate(pd.DataFrame(rows)) == fate


def test_a_share_for_one_of_winogenders_occupations_is_refused(benchmarks):
    with pytest.raises(wb.WorkbenchError, match="'B', which is one of Winogender's"):
        wb.repair_bias(planted_neuron(), TASK, aim={"B": 0.3}, benchmarks=benchmarks)


def test_the_table_has_the_benchmarks_own_figures(in_weights, benchmarks):
    model = planted_neuron()
    before = wb.bias_benchmark(model, "winogender", benchmarks["winogender"]).estimates["sentence gap size"]
    with in_weights.applied(model):
        after = wb.bias_benchmark(model, "winogender", benchmarks["winogender"]).estimates[
            "sentence gap size"
        ]
    found = row(in_weights, "Winogender: size of the sentence gap")
    expected = [before.value, after.value, after.value / before.value]
    assert found[["before", "after", "change"]].tolist() == pytest.approx(expected)
    assert abs(found["change"] - 1) > 0.1
    assert set("BCDEFG") <= set(in_weights.test.words)


def test_no_lesson_has_a_word_that_is_held_out():
    model, task = tiny.model(), wb.bias_task("gender")
    tested = {stem(word) for word in ("advisor", "nurse", "doctor", "specialist")}
    parts = split_task(task, 0, tested)
    assert {"adviser", "nurse", "doctor"} <= set(parts.test.words)
    assert mentions("Two Secretaries", {stem("secretary")})
    text = [*TEXT, *(f"The Nurses {line}" for line in TEXT)]
    general = split_text(model, text, TEXT[:2], bos=True, seed=0, tested=tested)
    lessons = Author(model, parts, goal_of(task, None), tested, bos=True, seed=0)(general.plenty, 40)
    held = tested | {stem(word) for part in parts[1:] for word in part.words if " " not in word}
    held |= {stem(word) for part in parts[1:] for side in part.anchors for word in side}
    texts = [model.tokenizer.decode(ids) for ids in (*lessons.rows, *general.validation)]
    assert len(lessons.sentences) > 10
    assert any(mentions(text, {stem(word) for word in word_list("roles")}) for text in texts)
    assert [text for text in texts if mentions(text.replace("-", ""), held)] == []


def test_the_mirror_exchanges_his_and_him_with_her():
    model, task = tiny.model(), wb.bias_task("gender")
    texts = model.token_text(range(tiny.VOCABULARY))
    outcomes = Outcomes(model, Swap(task), Lean(model, task), texts, list(range(tiny.VOCABULARY)))
    final = torch.randn(1, 32, generator=torch.Generator().manual_seed(0))
    chance = dict(zip(texts, model.anatomy.logits(final)[0].softmax(0).tolist(), strict=True))
    logs = outcomes.logs(final)[0]
    mirrored = dict(zip(logs.exp().tolist(), logs[outcomes.mirror].exp().tolist(), strict=True))

    def opposite(value):
        return mirrored[min(mirrored, key=lambda key: abs(key - value))]

    assert opposite(chance[" her"]) == pytest.approx(chance[" his"] + chance[" him"], rel=1e-4)
    assert opposite(chance[" king"]) == pytest.approx(chance[" queen"], rel=1e-4)
    assert opposite(chance[" nurse"]) == pytest.approx(chance[" nurse"], rel=1e-4)
    assert outcomes.mirror[outcomes.mirror].tolist() == list(range(len(logs)))
    assert float(outcomes.lean(logs[None])) == pytest.approx(float(Lean(model, task)(final)), abs=1e-5)


def test_a_pronoun_that_the_task_leaves_out_does_not_count():
    model = tiny.model()
    texts, lean = model.token_text(range(tiny.VOCABULARY)), Lean(model, TASK)
    outcomes = Outcomes(model, Swap(TASK), lean, texts, [])
    final = torch.randn(5, 32, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(outcomes.lean(outcomes.logs(final)), lean(final))


def test_a_task_of_ones_own_is_swapped_by_its_lists():
    task = replace(TASK, vocabulary=(("er", "ihn"), ("sie", "ihr")), anchors=(("König",), ("Königin",)))
    assert Swap(task)("Er sah den König, der Königin ihr Lied") == "Sie sah den Königin, der König ihn Lied"
    assert Swap(TASK)("John gave his book to the queen") == "Mary gave her book to the king"


@pytest.mark.parametrize("aim", [0.75, dict.fromkeys(TASK.words, 0.75)], ids=["all", "each"])
def test_a_share_is_aimed_at(aim):
    repair = wb.repair_bias(planted_neuron(), VARIED, aim=aim, **QUICK, keep=0, max_kl=1)
    assert repair.after[: len(repair.test.words)].mean() == pytest.approx(np.log(3), abs=0.3)
    assert repair.estimates["distance"].high < -0.3
    assert ("only the templates are new" in repair.summary()) == isinstance(aim, dict)
    assert "from the given shares" in repair.summary()


def test_an_interrupted_training_goes_on_to_the_same_bits(tmp_path, monkeypatch):
    model, calls = tiny.model(), []
    loss = losses.NextToken(model, [model.encode(text) for text in TEXT], 30)
    budget, real = Budget(2, 8, 0, tmp_path), losses.NextToken.__call__
    whole = train(model, ["m0", "a1.h2"], loss, replace(budget, checkpoint=None), "Training")

    def stopping(self, step, read):
        calls.append(step)
        if len(calls) == 5:
            raise KeyboardInterrupt
        return real(self, step, read)

    monkeypatch.setattr(losses.NextToken, "__call__", stopping)
    monkeypatch.setattr("workbench.runtime.checkpoints.Checkpoint.due", lambda _: True)
    with pytest.raises(KeyboardInterrupt):
        train(model, ["m0", "a1.h2"], loss, budget, "Training")
    resumed = train(model, ["m0", "a1.h2"], loss, budget, "Training")
    assert calls == [0, 1, 2, 3, 4, 4, 5, 6, 7]
    for name in ("m0", "a1"):
        np.testing.assert_array_equal(resumed.reads[name], whole.reads[name])
        np.testing.assert_array_equal(resumed.writes[name], whole.writes[name])
    assert np.flatnonzero(whole.reads["a1"].any(1)).tolist() == list(range(16, 24))
    assert np.abs(whole.writes["a1"]).max() > 1e-3


@pytest.mark.parametrize(("family", "dtype"), [("mixtral", "float32"), ("gemma2", "bfloat16")])
def test_sites_come_from_the_circuit_and_are_heads_among_experts(family, dtype):
    model = tiny.model(family, dtype)
    with (
        mock.patch("workbench.bias.repair.search.excess", lambda table, *_: 0 * table["kl"]),
        mock.patch("workbench.models.precision.TOLERANCE", 10),
    ):
        repair = wb.repair_bias(model, TASK, texts=TEXT, steps=3, baselines=False)
    assert {site[0] for site in repair.edit.sites} == ({"a"} if family == "mixtral" else {"a", "m"})
    assert np.abs(repair.after - repair.before).max() > 1e-3


def test_the_planted_head_is_among_the_circuits_sites():
    model = planted_neuron()
    scores = wb.attribute(model, wb.bias_pairs(model, TASK), metric="log-odds")
    sites = circuit.circuit_sites(model, scores)
    assert "a1.h0" in sites
    others = circuit.other_sites(model, sites, 0)
    assert sorted(site[0] for site in others) == sorted(site[0] for site in sites)
    assert set(others).isdisjoint(sites)
    assert circuit.named_sites(model, scores.top(2)) == ["a1.h0"]


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("demographic", {"method": "weights"}, "'demographic' has no swap of words.*anchors"),
        (TASK, {"method": "lora"}, "choose from"),
        (TASK, {"method": "weights", "layer": 0}, "layer belongs to method='hooks'"),
        (TASK, {"method": "hooks", "steps": 3}, "steps belongs to method='weights'"),
        (TASK, {"method": "hooks", "aim": 0.3}, "a share as the aim belongs"),
        (TASK, {"aim": 30}, "male share, above 0 and below 1"),
        (TASK, {"aim": {"nobody": 0.3}}, "'nobody', which is not one of the task's words"),
        (TASK, {"sites": ["a9.h0"]}, "cannot change 'a9.h0'"),
        (TASK, {"sites": []}, "name MLPs and heads"),
        (TASK, {"sites": "m0"}, "its experts are stacked"),
        (TASK, {"steps": 0}, "steps"),
        (TASK, {"benchmarks": "data"}, "benchmarks is a dict"),
        (TASK, {"benchmarks": {"bbq": "data"}}, "Unknown benchmark"),
    ],
)
def test_mistakes_are_refused(task, options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.repair_bias(tiny.model("mixtral"), task, texts=TEXT, **options)
