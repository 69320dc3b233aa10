import numpy as np
import pandas as pd
import pytest

import workbench as wb
from tests import tiny
from workbench.edges.results.drawing import place, strongest

pytestmark = pytest.mark.filterwarnings("ignore:Replacing every edge", "ignore:The metric is lower")


def test_the_planted_circuit_is_found_checked_and_saved(planted, planted_pairs, tmp_path):
    found = wb.find_circuit(planted, planted_pairs)
    assert set(found.circuit) == {"input->a1.h2<v>", "a1.h2->logits"}
    assert found.faithfulness == pytest.approx(1, abs=1e-3)
    assert found.estimates["removed"].value == pytest.approx(0, abs=1e-3)
    assert found.estimates["matched removed"].value > 0.5
    assert found.leaders.exact[:2].tolist() == pytest.approx([found.estimates["gap"].value] * 2, abs=1e-4)
    frame = found.to_frame()
    assert list(frame.columns[:4]) == ["edge", "score", "low", "high"]
    assert frame.in_circuit.sum() == 2
    loaded = wb.load_result(found.save(tmp_path / "run"))
    pd.testing.assert_frame_equal(loaded.to_frame(), frame)
    assert loaded._repr_html_() == found._repr_html_()
    assert (tmp_path / "run" / "report.html").read_text().count("<img") == 7


def test_the_checks_use_only_the_test_pairs(many_pairs):
    model, (fit, test) = tiny.model(), many_pairs.split()
    found = wb.find_circuit(model, fit, test=test, n_edges=40)
    np.testing.assert_allclose(found.scores.score, wb.attribute(model, fit).score, atol=1e-6)
    assert found.faithfulness == pytest.approx(wb.evaluate(model, test, found.circuit).faithfulness, abs=1e-4)
    left = wb.evaluate(
        model, test, found.scores.top(10, by="signed", prune=False), mode="remove"
    ).faithfulness
    assert found.ablation.set_index("edges").left[10] == pytest.approx(left, abs=1e-4)
    assert any(
        "not held out" in note for note in wb.find_circuit(model, fit, test=many_pairs, n_edges=40).notes
    )


def test_the_chosen_size_reaches_the_target_on_the_fitting_pairs(many_pairs):
    model, (fit, test) = tiny.model(), many_pairs.split()
    found = wb.find_circuit(model, fit, test=test, faithfulness=0.9, metric="kl")
    size = found.provenance["options"]["edges"]
    assert 2 < size < len(found.scores)
    assert wb.evaluate(model, fit, found.circuit, metric="kl").faithfulness >= 0.9
    assert wb.evaluate(model, fit, found.scores.top(size // 2), metric="kl").faithfulness < 0.9


def test_a_drawing_shows_connected_edges_with_every_node_in_its_own_place(many_pairs):
    scores = wb.attribute(tiny.model(), many_pairs)
    shown = strongest(scores.graph, scores.numbers, scores.score, 20)
    assert 10 <= len(shown) == len(scores.graph.prune(shown)) <= 20
    labels = {text.get_text() for text in scores.plot(20).axes[0].texts}
    assert set(scores.graph.nodes[np.union1d(*scores.graph.node_ends(shown))]) <= labels
    rows = np.array([0] + [1] * 11 + [2])
    x = place(rows, np.array([(0, n) for n in range(1, 12)] + [(n, 12) for n in range(1, 12)]))
    assert len(set(zip(rows, x, strict=True))) == 13


def test_every_edge_result_draws_saves_and_loads(many_pairs, tmp_path):
    model = tiny.model()
    scores = wb.attribute(model, many_pairs, per_pair=True)
    results = [
        scores,
        scores.top(0),
        wb.Circuit.from_edges(model, ["input->m0", "m0->logits"]),
        wb.evaluate(model, many_pairs, scores.top(40)),
        wb.faithfulness_curve(model, many_pairs, scores, controls=2),
        wb.verify_top(model, many_pairs, scores, k=3, test=tiny.PAIRS),
        wb.stability(scores, n=10),
        wb.overlap([scores, scores.top(40)], n=10),
        wb.breakdown(model, many_pairs),
        wb.breakdown(model, many_pairs, by="position", edges=scores.top(5, prune=False)),
    ]
    for number, result in enumerate(results):
        loaded = wb.load_result(result.save(tmp_path / str(number)))
        pd.testing.assert_frame_equal(loaded.to_frame(), result.to_frame(), check_dtype=False)
        assert loaded.summary() == result.summary()
        assert loaded.provenance == result.provenance
        assert "<img" in (tmp_path / str(number) / "report.html").read_text()


def test_swapped_answers_give_the_same_ablation_curve_and_equal_prompts_are_refused(planted, planted_pairs):
    swapped = wb.read_pairs(planted_pairs, answer="wrong", wrong="answer")
    curves = [wb.find_circuit(planted, pairs).ablation.left[0] for pairs in (planted_pairs, swapped)]
    assert curves == pytest.approx([0, 0], abs=1e-3)  # from 1, with the first edge of the planted path
    same = [(pair.clean, pair.clean, " she", " he") for pair in planted_pairs]
    with pytest.warns(wb.WorkbenchWarning), pytest.raises(wb.WorkbenchError, match="nothing to explain"):
        wb.find_circuit(planted, same)


@pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")
def test_a_found_circuit_stands_in_for_its_circuit_and_its_scores(tmp_path):
    model, pairs = tiny.model(), tiny.PAIRS
    found = wb.find_circuit(model, pairs, n_edges=60)
    for call, part in (
        (lambda given: wb.evaluate(model, pairs, given, mode="remove"), found.circuit),
        (lambda given: wb.attribute(model, pairs, method="exact", edges=given), found.circuit),
        (lambda given: wb.overlap([given, found.scores], n=20), found.circuit),
        (lambda given: wb.faithfulness_curve(model, pairs, given, controls=0), found.scores),
        (lambda given: wb.verify_top(model, pairs, given, k=2, candidates=6), found.scores),
    ):
        assert call(found).to_frame().equals(call(part).to_frame())
    assert "left" in wb.evaluate(model, pairs, found, mode="remove").estimates
    wb.write_mib(tmp_path / "a.json", scores=found, circuit=found)
    assert set(wb.read_mib(tmp_path / "a.json", flip_signs=False).circuit) == set(found.circuit)
    ids = model.encode(pairs[0][0])
    with found.applied(model, replacement="zero"):
        ablated = model(ids)
    with found.circuit.applied(model, replacement="zero"):
        assert model(ids).equal(ablated)
    assert not model(ids).allclose(ablated)


@pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")
def test_held_out_prompts_that_served_as_counterfactuals_are_left_out():
    fit = [
        ("The nurse said", "The doctor said", " she", " he"),
        ("The king said", "The queen said", " he", " she"),
    ]
    test = [
        ("The doctor said", "The clerk said", " he", " she"),
        ("The pilot said", "The clerk said", " he", " she"),
    ]
    assert "1 of 2 pairs were left out" in wb.find_circuit(tiny.model(), fit, test=test, n_edges=30).summary()


def test_every_bad_row_is_listed_at_once():
    rows = [
        ("The nurse", "The king", answer, [" zebra", " quagga"]) for answer in (" zebra", " she", " quagga")
    ]
    with pytest.raises(wb.WorkbenchError, match=r"zebra.*\n.*quagga"):
        wb.find_circuit(tiny.model(), rows)
