import numpy as np
import pytest

import workbench as wb
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore:Replacing every edge", "ignore:The metric is lower")


@pytest.fixture(scope="module")
def scores():
    return wb.attribute(tiny.model(), tiny.PAIRS)


def test_the_whole_graph_is_the_model_and_the_empty_one_is_the_corrupted_run():
    model, pairs = tiny.model(), tiny.PAIRS[3:]
    scores = wb.attribute(model, pairs)
    clean, corrupted = (
        np.mean(
            [float(model(model.encode(p[side]))[0, -1, model.tokenize(p[3] + p[2])].diff()) for p in pairs]
        )
        for side in (0, 1)
    )
    whole = wb.evaluate(model, pairs, scores.top(len(scores)))
    with pytest.warns(wb.WorkbenchWarning, match="does not connect"):
        empty = wb.evaluate(model, pairs, scores.top(0))
    assert abs(clean - corrupted) > 0.01
    assert (whole.clean, whole.value, whole.faithfulness) == pytest.approx((clean, clean, 1), abs=1e-4)
    assert (empty.corrupted, empty.value, empty.faithfulness) == pytest.approx(
        (corrupted, corrupted, 0), abs=1e-4
    )
    assert any("optimistic" in note for note in whole.notes)


def test_keeping_a_circuit_is_removing_the_rest_and_pruning_changes_nothing(scores):
    model, circuit = tiny.model(), scores.top(25, prune=False)
    rest = wb.Circuit.from_edges(model, scores.to_frame().edge[25:])
    kept = wb.evaluate(model, tiny.PAIRS[:3], circuit)
    assert len(scores.top(25)) < 25
    assert abs(kept.value - kept.corrupted) > 0.01
    assert wb.evaluate(model, tiny.PAIRS[:3], rest, mode="remove").value == pytest.approx(
        kept.value, abs=1e-5
    )
    assert wb.evaluate(model, tiny.PAIRS[:3], scores.top(25)).value == pytest.approx(kept.value, abs=1e-5)


def test_kl_is_zero_for_the_model_and_negative_for_a_circuit(scores):
    found = wb.evaluate(tiny.model(), tiny.PAIRS, scores.top(30), metric="kl")
    assert found.clean == pytest.approx(0, abs=1e-6)
    assert max(found.value, found.corrupted) < -1e-3
    assert any("judged with kl" in note for note in found.notes)


def test_a_circuit_remembers_its_metric_and_the_prompts_that_selected_it():
    circuit = wb.attribute(tiny.model(), tiny.PAIRS[:3], metric="prob-diff").top(50)
    found = wb.evaluate(tiny.model(), tiny.PAIRS[:0:-1], circuit)
    assert found.provenance["options"]["metric"] == "prob-diff"
    assert any(note.startswith("2 of 4 pairs were left out") for note in found.notes)
    assert not any("held out" in note for note in wb.evaluate(tiny.model(), tiny.PAIRS[3:], circuit).notes)


def test_a_pair_that_cannot_fit_is_refused_with_an_estimate(scores, monkeypatch):
    long = [([1] * 2000, [2] * 2000, 3, 4)]
    model = tiny.fresh_model(max_position_embeddings=2000)
    monkeypatch.setattr("workbench.runtime.memory.free_memory", lambda device=None: 10**7)
    with pytest.raises(wb.WorkbenchError, match=r"MB of memory, and 10 MB is free.*row 6 has 2,000 tokens"):
        wb.evaluate(model, tiny.PAIRS + long, scores.top(50))


def test_top_warns_when_pruning_leaves_nothing(scores):
    with pytest.warns(wb.WorkbenchWarning, match="prune=False") as caught:
        assert len(scores.top(1)) == 0
    assert caught[0].filename == __file__
    assert list(scores.top(1, prune=False)) == [scores.to_frame().edge[0]]
    assert scores.top(10, by="signed", prune=False).score.min() > 0


def test_a_circuit_of_another_architecture_is_refused(scores):
    with pytest.raises(wb.WorkbenchError, match="belongs to a model with 2 serial layers"):
        wb.evaluate(tiny.model("neox"), tiny.PAIRS, scores.top(50))


def test_a_gap_that_is_not_there_or_is_reversed_is_flagged(many_pairs):
    model = tiny.model()
    whole = wb.attribute(model, many_pairs[:1], method="eap").top(1000)
    gaps = [wb.evaluate(model, many_pairs[row], whole) for row in range(8)]

    def oriented(signs):
        answers = [
            (" she", " he")[:: int(sign * np.sign(gap.clean - gap.corrupted))]
            for sign, gap in zip(signs, gaps, strict=True)
        ]
        return [
            (pair.clean, pair.corrupted, *answer) for pair, answer in zip(many_pairs, answers, strict=False)
        ]

    with pytest.warns(wb.WorkbenchWarning, match="cannot tell from zero"):
        wb.evaluate(model, oriented([1, -1] * 4), whole)
    with pytest.warns(wb.WorkbenchWarning, match="swapped"):
        wb.evaluate(model, oriented([-1] * 8), whole)
