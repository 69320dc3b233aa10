"""The faithfulness curve of MIB (Mueller et al., 2025), with intervals and controls."""

import numpy as np
import pandas as pd

from workbench.edges.caveats import gap_caveats, selection_caveats
from workbench.edges.controls import matched, random_rankings
from workbench.edges.curve import FaithfulnessCurve
from workbench.edges.effects import Runs, keeping, removing, run_plans
from workbench.edges.finding import CheckedCircuit, scores_of
from workbench.edges.graph import Edges, Graph
from workbench.edges.scores import EdgeScores, require_scores
from workbench.edges.setup import batch_pairs, describe, own_metric
from workbench.errors import check_count
from workbench.models.metrics import MetricOption
from workbench.models.model import Model
from workbench.options import (
    Count,
    Natural,
    PairOptions,
    PairSource,
    PatchOptions,
    Replacement,
    Unequal,
    WorkFolder,
)
from workbench.results.bootstrap import bootstrap, too_few
from workbench.results.intervals import ANY, POSITIVE, Estimate, across_draws, mean_interval, within

FRACTIONS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
_BOUNDS = {"cmd": POSITIVE, "cpr": ANY}


def faithfulness_curve(
    model: Model,
    pairs: PairSource,
    scores: EdgeScores | CheckedCircuit,
    *,
    metric: MetricOption | None = None,
    replacement: Replacement = PatchOptions.replacement,
    controls: Natural = 3,
    bos: bool | None = None,
    unequal: Unequal = PairOptions.unequal,
    batch_size: Count | None = None,
    seed: Natural = 0,
    checkpoint: WorkFolder = None,
) -> FaithfulnessCurve:
    """Evaluate the pruned circuits of the top 0.1% to 100% of edges.

    Pairs that made `scores` are left out, unless no others remain. `controls` is how many matched rankings,
    with the heads of each layer permuted, and how many random ones are treated in the same way.
    """
    scores = scores_of(scores)
    require_scores(scores, whole=True)
    check_count("controls", controls, least=0)
    batches = batch_pairs(
        model, pairs, metric or own_metric(scores), PatchOptions.of(locals()), scores.prompts
    )
    graph = Graph.of(batches.metric.anatomy)
    graph.require_same(scores.graph, "This set of scores")
    rankings = [scores.order("absolute"), scores.order("signed")]
    rankings += [*random_rankings(graph, controls, seed), *matched(graph, rankings[0], controls, seed)]
    sizes = [int(fraction * len(graph)) for fraction in FRACTIONS]
    circuits = [np.sort(graph.prune(ranking[:size])) for ranking in rankings for size in sizes]
    distinct, columns = _distinct(circuits)
    plans = keeping(batches, distinct) + removing(batches, circuits[: len(sizes)])
    runs = run_plans(batches, plans, "Faithfulness curve", kl=True)
    absolute, signed, *others = columns.reshape(len(rankings), -1)
    randoms, matches = others[:controls], others[controls:]

    curves = {
        "faithfulness": [runs.share(column) for column in absolute],
        "kl": [mean_interval(runs.kl[:, column], runs.groups, POSITIVE) for column in absolute],
        "left": [runs.share(column) for column in range(len(distinct), len(plans))],
        "signed": [runs.share(column) for column in signed],
    }
    estimates = {"cmd": _area(runs, absolute, "cmd", seed), "cpr": _area(runs, signed, "cpr", seed)}
    for control, draws, areas in (("random", randoms, ("cmd", "cpr")), ("matched", matches, ("cmd",))):
        if draws:
            curves[control] = [runs.share(columns) for columns in np.transpose(draws)]
            for name in areas:
                found = across_draws([_area(runs, draw, name, seed) for draw in draws])
                estimates[f"{control} {name}"] = within(found, _BOUNDS[name])
    points = pd.DataFrame({"fraction": FRACTIONS, "edges": [len(edges) for edges in circuits[: len(sizes)]]})
    for name, curve in curves.items():
        points[[name, f"{name}_low", f"{name}_high"]] = [(e.value, e.low, e.high) for e in curve]
    record = describe(batches, seed=seed, method=scores.provenance["options"]["method"], controls=controls)
    notes = (*record["notes"], *selection_caveats(batches, scores), *gap_caveats(runs))
    notes += tuple(too_few(batches.metric.pairs.groups.max() + 1, "groups of pairs", "CMD or CPR"))
    return FaithfulnessCurve(provenance=record["provenance"], notes=notes, points=points, estimates=estimates)


def _distinct(circuits: list[Edges]) -> tuple[list[Edges], np.ndarray]:
    """Many small random circuits prune to nothing, and every ranking ends in the whole graph."""
    found = {edges.tobytes(): edges for edges in circuits}
    numbers = {key: number for number, key in enumerate(found)}
    return list(found.values()), np.array([numbers[edges.tobytes()] for edges in circuits])


def _area(runs: Runs, columns: np.ndarray, name: str, seed: int) -> Estimate:
    gains, gaps = runs.values[:, columns] - runs.empty[:, None], runs.clean - runs.empty

    def area(rows: np.ndarray) -> float:
        curve = gains[rows].mean(0) / (gaps[rows].mean() or np.nan)
        return float(np.trapezoid(np.abs(1 - curve) if name == "cmd" else curve, FRACTIONS))

    return bootstrap(area, len(gaps), groups=runs.groups, bounds=_BOUNDS[name], seed=seed)
