"""Check a circuit, or a ranking at every size, by really patching the model."""

from collections.abc import Iterable
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd

from workbench.edges.engine.batches import PairBatches
from workbench.edges.engine.patching import PatchedRuns, keeping, removing, run_plans
from workbench.edges.engine.plans import PatchPlan, Places
from workbench.edges.engine.setup import batch_pairs, describe, own_metric
from workbench.edges.graph import Edges, Graph, matched, random_rankings
from workbench.edges.places import places_of
from workbench.edges.results.checked import CheckedCircuit, circuit_of, scores_of
from workbench.edges.results.checks import Breakdown, Evaluation, FaithfulnessCurve
from workbench.edges.results.circuit import Circuit, EdgeScores, require_scores
from workbench.errors import WorkbenchError, check_choice, check_count, warn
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


def selection_caveats(batches: PairBatches, source: Circuit | EdgeScores) -> list[str]:
    """How these options differ from those that selected the edges."""
    caveats, pairs = [], batches.metric.pairs
    options = source.provenance["options"]
    for name, used in (
        ("metric", batches.metric.name),
        ("replacement", batches.replacement),
        ("bos", pairs.options["bos"]),
    ):
        if options.get(name, used) != used:
            caveats.append(f"The edges were scored with {name}={options[name]}, and are judged with {used}.")
    return caveats


def gap_caveats(runs: PatchedRuns, part: str = "edge") -> list[str]:
    """Shares of the behaviour are shares of the gap between the intact and the empty model."""
    gap = mean_interval(runs.clean - runs.empty, runs.groups)
    if np.isnan(gap.low) and gap.value:
        return [
            "Nothing has an interval: there is one pair, or a shared group, clean prompt or mirror image "
            "links all of them. Use more different prompts."
        ]
    if gap.low > 0:
        return []
    if gap.high < 0:
        caveat = (
            f"The metric is lower on the intact model than with every {part} replaced, by {gap}, so the "
            "behaviour is carried by negative scores. Are answer and wrong, or clean and corrupted, swapped?"
        )
    else:
        caveat = (
            f"Replacing every {part} changes the metric by {gap}, which these pairs cannot tell from zero, "
            "so shares of that change mean little. Use more pairs, or stronger counterfactuals."
        )
    warn(caveat)
    return [caveat]


Mode = Literal["keep", "remove"]


def evaluate(
    model: Model,
    pairs: PairSource,
    circuit: Circuit | CheckedCircuit | Breakdown | Iterable[str],
    *,
    mode: Mode = "keep",
    controls: Natural = 5,
    replacement: Replacement = PatchOptions.replacement,
    metric: MetricOption | None = None,
    bos: bool | None = None,
    unequal: Unequal = PairOptions.unequal,
    batch_size: Count | None = None,
    seed: Natural = 0,
    checkpoint: WorkFolder = None,
) -> Evaluation:
    """Run the model with only the circuit's edges (`mode="keep"`), or without them (`"remove"`).

    A replaced edge carries its source's output on the corrupted prompt (`counterfactual`), its `mean` over
    these pairs, or `zero`. Pairs that selected the circuit are left out, unless no others remain. `metric`
    defaults to the built-in one that scored it, or else to `logit-diff`. `controls` is how many matched
    circuits, with the heads of each layer permuted, are treated in the same way; each costs as much as the
    circuit. The rows of a `breakdown` by position or span are edges that hold only at their places.
    """
    check_choice("mode", mode, get_args(Mode))
    check_count("controls", controls, least=0)
    check_count("seed", seed, least=0)
    placed = circuit if isinstance(circuit, Breakdown) else None
    circuit, located = (circuit_of(circuit, model), None) if placed is None else _located(model, placed)
    if not isinstance(circuit, Circuit):
        raise WorkbenchError(
            f"Expected a circuit, not a {type(circuit).__name__}. Use scores.top(n) or names of edges."
        )
    batches = batch_pairs(
        model, pairs, metric or own_metric(circuit), PatchOptions.of(locals()), circuit.prompts
    )
    Graph.of(batches.metric.anatomy).require_same(circuit.graph, "This circuit")
    graph, pairs, more, absent = circuit.graph, batches.metric.pairs, dict[str, Any](), list[str]()
    if placed is None or located is None:
        edge_sets = [circuit.edges, *matched(graph, circuit.edges, controls, seed)]
        plans = (keeping if mode == "keep" else removing)(batches, edge_sets)
    else:
        more = {"by": placed.provenance["options"]["by"], "places": located["place"].nunique()}
        names, codes = places_of(pairs, more["by"], placed.templates)
        absent = _absent(located["place"], names, more["by"])
        own = located["edge"].to_numpy()
        rows = {code: (located["place"] == name).to_numpy() for code, name in enumerate(names)}
        plans = [
            PatchPlan.by_place(
                graph,
                Places(codes, {code: edges[at] for code, at in rows.items()}),
                model.device,
                keep=mode == "keep",
            )
            for edges in (own, *matched(graph, own, controls, seed))
        ]
    runs = run_plans(batches, plans, "Evaluating")
    caveats = absent + selection_caveats(batches, circuit) + gap_caveats(runs)
    if mode == "keep" and not circuit.connected:
        caveats.append(
            "The circuit does not connect the input to the logits, so it cannot carry the behaviour."
        )
        warn(caveats[-1])
    record = describe(batches, seed=seed, mode=mode, edges=len(circuit), controls=controls, **more)
    means = {
        "clean": runs.clean,
        "corrupted": runs.corrupted,
        "empty": runs.empty,
        "value": runs.values[:, 0],
    }
    estimates = {
        name: mean_interval(values, runs.groups, batches.metric.bounds) for name, values in means.items()
    }
    estimates["faithfulness" if mode == "keep" else "left"] = runs.share(0)
    if controls:
        test, columns = "kept" if mode == "keep" else "removed", range(1, 1 + controls)
        estimates |= {f"matched {test}": runs.share(columns), f"lead {test}": runs.lead(test, 0, columns)}
    return Evaluation(
        provenance=record["provenance"],
        notes=(*record["notes"], *caveats),
        estimates=estimates,
    )


def _located(model: Model, scored: Breakdown) -> tuple[Circuit, pd.DataFrame]:
    """The edges, and a row for each edge at each of its places. A node stands for all edges that leave it."""
    table, graph = (
        scored.table.rename(columns={"position": "place", "span": "place"}),
        Graph.of(model.anatomy),
    )
    if "place" not in table:
        raise WorkbenchError("This breakdown has no places. Make it with by='position' or by='span'.")
    if scored.graph is not None:
        graph.require_same(scored.graph, "This breakdown")
    if "node" in table:
        every = np.arange(len(graph))
        table = table.merge(pd.DataFrame({"node": graph.nodes[graph.ends(every)[0]], "edge": every}))
    else:
        table = table.assign(edge=graph.index(table["edge"]))
    edges = Circuit.unique(table["edge"].to_numpy())
    return Circuit(provenance=scored.provenance, graph=graph, edges=edges, prompts=scored.prompts), table


def _absent(places: pd.Series, present: list[Any], by: str) -> list[str]:
    if not (missing := sorted(set(places) - set(present))):
        return []
    note = f"These pairs have no {by} {', '.join(map(repr, missing[:5]))}, so nothing is patched there."
    if len(missing) == places.nunique():
        raise WorkbenchError(f"{note} Use prompts of the scored shape, or score by spans that both have.")
    warn(note)
    return [note]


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


def _area(runs: PatchedRuns, columns: np.ndarray, name: str, seed: int) -> Estimate:
    gains, gaps = runs.values[:, columns] - runs.empty[:, None], runs.clean - runs.empty

    def area(rows: np.ndarray) -> float:
        curve = gains[rows].mean(0) / (gaps[rows].mean() or np.nan)
        return float(np.trapezoid(np.abs(1 - curve) if name == "cmd" else curve, FRACTIONS))

    return bootstrap(area, len(gaps), groups=runs.groups, bounds=_BOUNDS[name], seed=seed)
