"""Planted scores, whose localisation, overlap and shift are known."""

import numpy as np
import pandas as pd
import pytest

from workbench.bias.study.comparisons import by_layer, edge_layers, localisation, overlaps
from workbench.bias.study.removal import bias_change
from workbench.bias.study.setups import FOLDS, Design, Scored
from workbench.bias.study.shift import compare
from workbench.edges.graph import Graph
from workbench.edges.results.circuit import EdgeScores

GRAPH, TOP = Graph(8, 2, False, 8), 20
DESIGN = Design("m1", "c2", "eap", None, TOP, False, True, None, 0)


def planted(edges, strength=10.0, seed=0):
    sums = np.random.default_rng(seed).normal(size=(FOLDS, len(GRAPH))).astype(np.float32)
    sums[:, edges] += strength
    total = sums.sum(0)
    return Scored(
        EdgeScores(provenance={"options": {}}, graph=GRAPH, edges=None, score=total, margin=0 * total), sums
    )


def circuits(**scored):
    return {name: found.circuits(TOP, 0) for name, found in scored.items()}


def test_a_planted_layer_is_found_and_chance_is_its_edge_count():
    names = GRAPH.names(np.arange(len(GRAPH)))
    leaving = np.flatnonzero([name.startswith(("a3.", "m3-")) for name in names])
    found = planted(leaving[:TOP])
    layers = by_layer({"a": found}, GRAPH, TOP).set_index(["end", "layer"])
    assert layers.edges["leave", 3] == TOP
    assert layers.expected["leave", 3] == pytest.approx(TOP * len(leaving) / len(GRAPH))
    assert layers.groupby("end").expected.sum().tolist() == pytest.approx([TOP, TOP])
    row = localisation(circuits(a=found), GRAPH, paper_layers=True).set_index(["end", "choice"])
    assert row.share["leave", "busiest"] == row.share["leave", "paper"] == 1
    assert "3" in row.layers["leave", "busiest"]
    assert row.chance["leave", "paper"] == pytest.approx(
        np.isin(edge_layers(GRAPH)["leave"], range(2, 7)).mean()
    )


def test_noise_is_not_localised_although_its_busiest_layers_are_picked():
    table = localisation(
        circuits(**{str(n): planted([], seed=n) for n in range(8)}), GRAPH, paper_layers=False
    )
    assert (table.low < table.chance).all()
    assert (table.share - table.chance).mean() == pytest.approx(0, abs=0.03)


def test_overlap_has_the_planted_value_with_the_ceiling_on_the_diagonal():
    found = circuits(a=planted(range(20)), b=planted(range(10, 30), -10, seed=1))
    assert overlaps(found, GRAPH, TOP).jaccard.tolist() == pytest.approx([1, 10 / 30, 1])


def test_noise_that_two_set_ups_share_is_not_overlap():
    table = overlaps(circuits(a=planted([]), b=planted([])), GRAPH, TOP)
    assert table.jaccard[1] == pytest.approx(table.chance[1], abs=0.015)


def test_only_moved_edges_count_as_a_shift():
    before = planted(range(20), 2)
    assert compare(before, planted(range(8, 28), 2, seed=1), DESIGN)["drop_low"] > 0
    noisier = compare(before, planted(range(20), 0.4, seed=1), DESIGN)
    assert noisier["jaccard"] < 0.6
    assert noisier["drop_low"] < 0


def test_a_halved_stereotype_is_told_from_a_shifted_one():
    values = np.random.default_rng(0).uniform(1, 2, 20)
    cells = {"task": "t", "template": ["a", "b"] * 10, "word": np.arange(20) // 2}
    before = pd.DataFrame(cells | {"bias": values, "log_odds": values})[1:]
    halved = bias_change(before, before.assign(bias=0.75 * before.bias, log_odds=before.log_odds / 2), 0)
    assert (halved.fall[0], halved.spread_fall[0]) == pytest.approx((0.25, 0.5))
    assert bias_change(before, before.assign(log_odds=before.log_odds - 3), 0).spread_fall[
        0
    ] == pytest.approx(0)
