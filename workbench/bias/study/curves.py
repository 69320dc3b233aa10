"""What ablating a set-up's top edges does on held-out words, against random and matched edges."""

import numpy as np
import pandas as pd

from workbench.bias.pairs import EDGE_METRICS
from workbench.bias.study.halves import Scored, columns
from workbench.bias.study.setups import Design, Setup
from workbench.edges.controls import matched, random_rankings
from workbench.edges.effects import Runs, removing, run_plans
from workbench.edges.setup import batch_pairs
from workbench.models.model import Model
from workbench.options import PatchOptions
from workbench.results.intervals import POSITIVE, Estimate, across_draws, ratio_interval

SIZES = (3, 10, 30, 100, 1000)
RANDOM_DRAWS = 3
MOST_WORDS = 48


def curve_sizes(edges: int, top: int) -> list[int]:
    return sorted({top, *(size for size in SIZES if 2 * size <= edges)})


def ablate(model: Model, setup: Setup, scored: Scored, design: Design) -> Runs:
    """For each size in turn, one run without the top edges and one for each random and each matched draw."""
    graph = scored.scores.graph
    rows = np.random.default_rng(design.seed).permutation(np.flatnonzero(setup.held_out))[:MOST_WORDS]
    options = PatchOptions.of(vars(design), unequal="error")
    batches = batch_pairs(model, setup.pairs[rows], EDGE_METRICS[design.metric], options)
    best = np.argsort(-scored.fitted, kind="stable")
    rankings = [
        best,
        *random_rankings(graph, RANDOM_DRAWS, design.seed),
        *matched(graph, best, RANDOM_DRAWS, design.seed),
    ]
    sets = [ranking[:size] for size in curve_sizes(len(graph), design.top) for ranking in rankings]
    return run_plans(batches, removing(batches, sets), f"Ablating edges of {setup.name}")


def curve(setup: Setup, runs: Runs, sizes: list[int]) -> pd.DataFrame:
    """`fall` is a share of the group's bias, `random` its control and `advantage` their paired difference.

    `matched` and `lead` are the same for the top edges with the heads of each layer permuted.
    `all_edges` is the fall on the counterfactual prompt. `effect_left` is the share of each word's distance
    from its counterfactual that remains, which tells even where that is as biased as the group.
    """
    bias = np.abs(runs.clean - setup.zero)  # the second group's M2 is counted downwards from 0
    distance = np.abs(runs.clean - runs.empty)
    rows = []

    def share(draws: np.ndarray) -> Estimate:
        return across_draws([ratio_interval(amounts, bias) for amounts in draws])

    for size, values in zip(sizes, np.split(runs.values, len(sizes), axis=1), strict=True):
        top, (random, alike) = values[:, 0], np.split(values[:, 1:].T, 2)
        left = np.abs(values[:, : 1 + RANDOM_DRAWS] - runs.empty[:, None])
        rows.append(
            {"setup": setup.name, "edges": size, "words": len(bias)}
            | columns(ratio_interval(runs.clean - top, bias), "fall", "")
            | columns(share(runs.clean - random), "random")
            | columns(share(random - top), "advantage")
            | columns(share(runs.clean - alike), "matched")
            | columns(share(alike - top), "lead")
            | {"all_edges": ratio_interval(runs.clean - runs.empty, bias).value}
            | columns(ratio_interval(left[:, 0], distance, bounds=POSITIVE), "effect_left")
            | {"random_effect_left": ratio_interval(left[:, 1:].mean(1), distance).value}
        )
    return pd.DataFrame(rows)
