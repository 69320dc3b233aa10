"""A top k by exact effect, found by successive halving after RAMPART (Chen, Tang and Allen, 2025)."""

import math
from typing import get_args

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from workbench.edges.engine.batches import PairBatches
from workbench.edges.engine.patching import exact_effects, removing, run_plans
from workbench.edges.engine.setup import batch_pairs, describe, own_metric
from workbench.edges.evaluate import selection_caveats
from workbench.edges.graph import Graph
from workbench.edges.results.checked import CheckedCircuit, scores_of
from workbench.edges.results.checks import VerifiedTop
from workbench.edges.results.circuit import EdgeScores, require_scores
from workbench.errors import WorkbenchError, check_count
from workbench.models.metrics import MetricOption
from workbench.models.model import Model
from workbench.models.pairs import joined
from workbench.options import (
    Count,
    GradientMethod,
    Natural,
    PairOptions,
    PairSource,
    PatchOptions,
    Replacement,
    Unequal,
    WorkFolder,
)
from workbench.results.intervals import ends, mean_margin

_FINALISTS = 1.25  # times k
_FIRST_GROUPS = 8
_GROUPS_FOR_MISSED = 32


def verify_top(
    model: Model,
    pairs: PairSource,
    scores: EdgeScores | CheckedCircuit,
    *,
    k: Count = 20,
    candidates: Natural | None = None,
    test: PairSource = None,
    random_groups: Natural = 16,
    metric: MetricOption | None = None,
    replacement: Replacement = PatchOptions.replacement,
    bos: bool | None = None,
    unequal: Unequal = PairOptions.unequal,
    batch_size: Count | None = None,
    seed: Natural = 0,
    checkpoint: WorkFolder = None,
) -> VerifiedTop:
    """The `k` edges with the largest absolute exact effect, among the top `candidates` (25 k) of `scores`.

    All candidates are patched on a few random pairs, the better half on twice as many, and so on, so the
    effort goes to the contenders. The edges that were no candidates are patched in `random_groups` groups.
    `test` pairs measure the winners again, free of their selection.
    """
    scores = scores_of(scores)
    require_scores(scores, whole=True)
    check_count("k", k)
    check_count("random_groups", random_groups, least=0)
    check_count("candidates", 25 * k if candidates is None else candidates, least=k)
    if k > len(scores):
        raise WorkbenchError(f"k is {k:,}, but this model has only {len(scores):,} edges.")
    metric = metric or own_metric(scores)
    options = PatchOptions.of(locals())
    batches = batch_pairs(model, pairs, metric, options)
    fits = scores.prompts, batches.metric.pairs.fingerprints
    held_out = None if test is None else batch_pairs(model, test, metric, options, *fits)
    Graph.of(batches.metric.anatomy).require_same(scores.graph, "This set of scores")
    edges, rest = np.split(scores.order(), [candidates or 25 * k])
    rng, groups = np.random.default_rng(seed), batches.metric.pairs.factors
    turns = rng.permutation(groups[:, 0].max() + 1)[groups[:, 0]]  # the order in which groups join in

    effects = _halve(batches, edges, turns, k)
    finalists = np.flatnonzero(~np.isnan(effects).any(0))
    mean, half = mean_margin(effects[:, finalists], groups)
    best = np.argsort(-np.abs(mean), kind="stable")[:k]
    winners = finalists[best]
    ranks = np.array([_rank_range(effects, winner, groups) for winner in winners])
    table = pd.DataFrame(
        {
            "edge": scores.graph.names(edges[winners]),
            "score": mean[best],
            **ends(mean[best], half[best], batches.metric.fall_bounds),
            "best_rank": ranks[:, 0],
            "worst_rank": ranks[:, 1],
            "estimate": scores.score[edges[winners]],
            "estimated_rank": winners + 1,
        }
    )
    record = describe(
        batches,
        seed=seed,
        method="verified",
        k=k,
        candidates=len(edges),
        ranked_by=scores.provenance["options"]["method"],
    )
    notes = [*record["notes"], *selection_caveats(batches, scores)]
    if held_out is None or not held_out.metric.pairs.options.get("held_out", True):
        notes.append(
            "The same pairs chose and measured these edges, which overstates the last few. Pass other pairs "
            "as test=."
        )
    else:
        notes += [f"Test pairs: {note}" for note in held_out.metric.pairs.notes if note not in notes]
        again, half = mean_margin(exact_effects(held_out, edges[winners]), held_out.metric.pairs.factors)
        table = table.assign(held_out=again, **ends(again, half, batches.metric.fall_bounds, "held_out_"))
    parts = (
        np.array_split(rng.permutation(rest), min(random_groups, len(rest)))
        if random_groups and len(rest)
        else []
    )
    return VerifiedTop(
        provenance=record["provenance"],
        notes=tuple(notes),
        graph=scores.graph,
        table=table,
        unexamined=_patch_groups(batches.only(np.flatnonzero(turns < _GROUPS_FOR_MISSED)), parts, scores),
        cost=float(np.mean(~np.isnan(effects))),
        prompts=joined(*fits),
    )


def _halve(
    batches: PairBatches, edges: np.ndarray, turns: Int[np.ndarray, " pair"], k: int
) -> Float[np.ndarray, "pair edge"]:
    """Exact effects, NaN where an edge had dropped out before a pair joined."""
    groups, total = batches.metric.pairs.factors, turns.max() + 1
    finalists = math.ceil(_FINALISTS * k)
    rounds = max(0, round(math.log2(len(edges) / finalists)))
    effects = np.full((len(turns), len(edges)), np.nan)
    alive, used = np.arange(len(edges)), 0
    for left in range(rounds, -1, -1):
        wanted = min(total, max(_FIRST_GROUPS, math.ceil(total / 2**left)))
        if wanted > used:
            new = np.flatnonzero((turns >= used) & (turns < wanted))
            effects[np.ix_(new, alive)] = exact_effects(batches.only(new), edges[alive])
            used = wanted
        if used == total:
            break
        mean, half = mean_margin(effects[np.ix_(turns < used, alive)], groups[turns < used])
        # Half of the margin, about one standard error, spares an edge whose effect varies between pairs.
        hope = np.abs(mean) + np.nan_to_num(half) / 2
        alive = alive[np.argsort(-hope, kind="stable")[: finalists * 2 ** (left - 1)]]
    return effects


def _rank_range(effects: Float[np.ndarray, "pair edge"], edge: int, groups: np.ndarray) -> tuple[int, int]:
    """The ranks that an edge could have, by paired tests with each candidate on the pairs that it ran."""
    sizes = effects * np.sign(np.nanmean(effects, 0))
    ran = (~np.isnan(effects)).sum(0)
    above = below = 0
    for count in np.unique(ran):
        rivals = np.flatnonzero(ran == count)
        rows = ~np.isnan(effects[:, rivals[0]])
        lead, half = mean_margin(sizes[np.ix_(rows, rivals)] - sizes[rows, edge, None], groups[rows])
        above, below = above + int((lead > half).sum()), below + int((lead < -half).sum())
    return 1 + above, effects.shape[1] - below


def _patch_groups(batches: PairBatches, parts: list[np.ndarray], scores: EdgeScores) -> pd.DataFrame:
    """Each group's exact effect, beside the sum of its scores. Scores in other units predict 0."""
    effect = half = np.zeros(0)
    if parts:
        runs = run_plans(batches, removing(batches, parts), "Patching the other edges")
        effect, half = mean_margin(runs.clean[:, None] - runs.values, runs.groups)
    made = [scores.provenance["options"].get(name) for name in ("method", "metric", "replacement")]
    comparable = made[0] in get_args(GradientMethod) and made[1:] == [
        batches.metric.name,
        batches.replacement,
    ]
    predicted = comparable * np.array([scores.score[part].sum() for part in parts])
    columns = {"edges": [len(part) for part in parts], "effect": effect, "predicted": predicted}
    missed = effect - predicted
    return pd.DataFrame(columns | {"missed": missed, "low": missed - half, "high": missed + half})
