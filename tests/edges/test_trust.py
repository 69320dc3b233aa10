"""Curves, learned rankings, the verified top k, stability and overlap."""

from dataclasses import replace

import numpy as np
import pytest

import workbench as wb
from tests import tiny
from workbench.edges.verify import _rank_range

pytestmark = pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")


@pytest.fixture(scope="module")
def scores(many_pairs):
    return wb.attribute(tiny.model(), many_pairs, per_pair=True)


def test_a_curve_is_its_circuits_evaluated_one_by_one(many_pairs, scores):
    model = tiny.model()
    curve = wb.faithfulness_curve(model, many_pairs, scores)
    points = curve.to_frame()
    sizes = [int(fraction * len(scores)) for fraction in points.fraction]

    def each(by="absolute", field="faithfulness", **options):
        return np.array(
            [getattr(wb.evaluate(model, many_pairs, scores.top(n, by=by), **options), field) for n in sizes]
        )

    np.testing.assert_allclose(points.faithfulness, each(), atol=1e-3)
    np.testing.assert_allclose(points.left, each(mode="remove"), atol=1e-3)
    np.testing.assert_allclose(points.kl, -each(field="value", metric="kl"), atol=1e-5)
    assert curve.cmd == pytest.approx(np.trapezoid(np.abs(1 - each()), points.fraction), abs=1e-3)
    assert curve.cpr == pytest.approx(np.trapezoid(each("signed"), points.fraction), abs=1e-3)
    assert 0 < curve.cmd < curve.estimates["random cmd"].value


def test_learning_beats_its_start_on_held_out_pairs(many_pairs):
    model, (fit, test) = tiny.model(), many_pairs.split(0.25)

    def curve(**options):
        return wb.faithfulness_curve(model, test, wb.attribute(model, fit, **options), controls=0)

    start = curve()
    assert curve(method="learned", steps=150).points.kl[6:9].sum() < 0.9 * start.points.kl[6:9].sum()
    greedy = wb.attribute(model, fit, method="learned", objective="maximise", steps=150)
    values = [
        wb.evaluate(model, test, s.top(30, by="signed")).value for s in (greedy, wb.attribute(model, fit))
    ]
    assert values[0] > values[1]
    assert list(greedy.top(30)) == list(greedy.top(30, by="signed"))


def test_learning_is_repeatable(many_pairs):
    first, again, other = (
        wb.attribute(tiny.model(), many_pairs, method="learned", steps=8, seed=seed).score
        for seed in (0, 0, 1)
    )
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first, other)


def test_halving_finds_the_exhaustive_top_from_a_useless_ranking(many_pairs, scores):
    model = tiny.model()
    exact = wb.attribute(model, many_pairs, method="exact", edges=scores.graph.names(scores.numbers))
    shuffled = replace(scores, score=np.random.default_rng(0).permutation(scores.score))
    top = wb.verify_top(model, many_pairs, shuffled, k=10, candidates=len(scores))
    assert len(set(top.circuit) & set(exact.top(10, prune=False))) >= 9
    np.testing.assert_allclose(top.table.score, [exact[edge] for edge in top.circuit], atol=1e-5)
    assert top.cost < 0.5


def test_an_edge_that_attribution_missed_shows_in_its_group(planted, planted_pairs):
    scores = wb.attribute(planted, planted_pairs)
    blind = scores.score + 1e-6
    blind[scores.graph.index(["a1.h2->logits", "input->a1.h2<v>"])] = 0
    top = wb.verify_top(planted, planted_pairs, replace(scores, score=blind), k=2, candidates=10)
    gap = wb.evaluate(planted, planted_pairs, scores.top(2))
    assert top.unexamined.missed.abs().max() == pytest.approx(abs(gap.clean - gap.corrupted), abs=1e-4)
    assert "may lie there" in top.summary()
    assert "unlikely" in wb.verify_top(planted, planted_pairs, scores, k=2, candidates=10).summary()
    assert "cannot tell" in wb.verify_top(planted, planted_pairs[:1], scores, k=2, candidates=10).summary()


def test_ranks_that_the_data_cannot_separate_are_tied():
    noise = np.random.default_rng(0).normal(size=(50, 4))
    effects = 0.3 * (noise - noise.mean(0)) + [5, -2.01, 2, 0.5]
    assert [_rank_range(effects, edge, np.arange(50)) for edge in range(4)] == [
        (1, 1),
        (2, 3),
        (2, 3),
        (4, 4),
    ]


def test_stability_tells_a_steady_edge_from_one_that_rests_on_one_pair(scores):
    per_pair = np.zeros_like(scores.per_pair)
    per_pair[:, 5], per_pair[:, 6], per_pair[0, 7] = 10, 0.5, len(per_pair)
    frame = wb.stability(
        replace(scores, per_pair=per_pair, score=per_pair.mean(0)), n=2, draws=2000
    ).to_frame()
    drawn = 1 - (31 / 32) ** 32
    assert frame.frequency.tolist() == pytest.approx([1, drawn, 1 - drawn], abs=0.03)
    with pytest.raises(wb.WorkbenchError, match="per_pair=True"):
        wb.stability(replace(scores, per_pair=None))


def test_overlap_of_known_sets(scores):
    def ranking(values):
        return replace(
            scores, score=np.pad(np.array(values, dtype=float), (0, len(scores) - len(values))), per_pair=None
        )

    row = wb.overlap({"a": ranking([3, 1, 0]), "b": ranking([1, 0, 1])}, n=2).to_frame().iloc[0]
    assert (row.shared, row.jaccard, row.weighted) == pytest.approx((1, 1 / 3, 0.5 / 1.5))
    assert row.chance == pytest.approx(1 / len(scores), rel=0.02)
    assert np.isnan(row.ceiling)
    opposite = wb.overlap([scores, replace(scores, score=-scores.score)], n=20).to_frame().iloc[0]
    assert (opposite.jaccard, opposite.spearman) == pytest.approx((1, -1))


def test_the_ceiling_is_one_for_steady_scores_and_chance_for_noise(scores):
    noise = np.random.default_rng(0).normal(size=scores.per_pair.shape)
    sets = {
        "steady": replace(scores, per_pair=noise[:1].repeat(32, 0)),
        "noise": replace(scores, per_pair=noise),
    }
    found = wb.overlap(sets, n=20)
    assert found.matrix().loc["steady", "steady"] == 1
    assert found.matrix().loc["noise", "noise"] == pytest.approx(found.table.chance[0], abs=0.06)
