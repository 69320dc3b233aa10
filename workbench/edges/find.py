"""The main job for any behaviour: find a circuit on some pairs, and check it on others."""

from collections.abc import Callable
from dataclasses import astuple, replace
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd

from workbench.edges.attribute import score_edges
from workbench.edges.engine.batches import PairBatches
from workbench.edges.engine.patching import PatchedRuns, keeping, removing, run_plans, run_sections
from workbench.edges.engine.plans import PatchPlan
from workbench.edges.engine.setup import batches_of, describe, halves, own_metric
from workbench.edges.evaluate import gap_caveats, selection_caveats
from workbench.edges.explain.explain import explain_nodes, leading_nodes
from workbench.edges.graph import Edges, Graph, matched
from workbench.edges.results.checked import CheckedCircuit
from workbench.edges.results.circuit import Circuit, EdgeScores, require_scores
from workbench.edges.results.explanation import Explanation
from workbench.edges.tasks import TASKS, task_pairs
from workbench.errors import WorkbenchError
from workbench.models.answers import answer_text
from workbench.models.metrics import Metric, MetricOption, is_probe
from workbench.models.model import Model
from workbench.models.pairs import EncodedPairs, joined
from workbench.options import (
    DEFAULT_METHOD,
    Contrast,
    Count,
    Natural,
    PairOptions,
    PairSource,
    PairTask,
    PatchOptions,
    RankingMethod,
    Replacement,
    SearchOptions,
    Share,
    Unequal,
    WorkFolder,
)
from workbench.results.intervals import Estimate, ends, mean_interval, mean_margin


def ladder(largest: int) -> list[int]:
    """1, 2, 5, 10, 20... up to `largest`."""
    return [step * 10**power for power in range(9) for step in (1, 2, 5) if step * 10**power <= largest]


def smallest_size(batches: PairBatches, ranking: Edges, target: float) -> int:
    """The fewest leading edges of `ranking` whose circuit reaches the target faithfulness on these pairs."""
    graph = Graph.of(batches.metric.anatomy)

    def reaches(size: int) -> bool:
        edges = graph.prune(ranking[:size])
        if not len(edges):
            return False
        runs = run_plans(batches, keeping(batches, [edges]), f"Trying {size:,} edges", reports=None)
        return runs.share(0).value >= target

    return smallest(reaches, len(ranking))


def smallest(reaches: Callable[[int], bool], most: int) -> int:
    """Sizes are tried upwards along the ladder, and the first rung that succeeds is narrowed to within 5% by
    bisection. Faithfulness is not monotonic, so a smaller size between two rungs can be missed.
    """
    low, high = 0, most
    for size in ladder(most - 1):
        if reaches(size):
            high = size
            break
        low = size
    while high - low > max(1, 0.05 * high):
        middle = (low + high) // 2
        low, high = (low, middle) if reaches(middle) else (middle, high)
    return high


EXACT_EDGES = 20
EXPLAINED_PAIRS = 48
CONTROLS = 5
ABLATION_SIZES = (1, 3, 10, 30, 100, 300, 1000)
_TESTS = {"kept": keeping, "removed": removing}


def find_circuit(
    model: Model,
    pairs: PairSource,
    *,
    test: PairSource = None,
    contrast: Contrast = None,
    method: RankingMethod = DEFAULT_METHOD,
    steps: Count | None = None,
    scores: EdgeScores | None = None,
    faithfulness: Share = SearchOptions.faithfulness,
    n_edges: Count | None = None,
    n_explained: Natural = SearchOptions.n_explained,
    metric: MetricOption | None = None,
    replacement: Replacement = PatchOptions.replacement,
    bos: bool | None = None,
    unequal: Unequal = PairOptions.unequal,
    batch_size: Count | None = None,
    seed: Natural = 0,
    checkpoint: WorkFolder = None,
) -> CheckedCircuit:
    """Find the smallest circuit that reaches `faithfulness`, and check it on pairs that did not select it.

    The checks use `test` or, without it, a random half of `pairs`. `n_edges` fixes the size instead of
    searching for it. `scores` reuses a ranking, which then needs `test`. With a `checkpoint` folder, the
    same call goes on from where an interrupted one stopped.

    Each check has five matched controls, in which the heads of each layer are permuted. `contrast` is another
    task, as pairs or `"ioi"` or `"greater-than"`: its circuit is found in the same way from as many top
    edges, and each circuit is checked on both tasks.

    The `n_explained` leading nodes are explained on up to 48 held-out pairs, as `explain` does it. That needs
    the counterfactual `replacement` and a metric other than `kl`.
    """
    return search_circuit(model, pairs, test, contrast, metric, SearchOptions.of(locals()), scores)


def search_circuit(
    model: Model,
    pairs: Any,
    test: Any,
    contrast: Any,
    metric: MetricOption | None,
    options: SearchOptions,
    scores: EdgeScores | None = None,
) -> CheckedCircuit:
    """`find_circuit`. Each pair is encoded once."""
    faithfulness, n_edges, seed = options.faithfulness, options.n_edges, options.seed
    if scores is not None and test is None:
        raise WorkbenchError("With scores=, give test= too: pairs that took no part in making those scores.")
    if scores is not None:
        require_scores(scores, whole=True)
    metric = metric or ("logit-diff" if scores is None else own_metric(scores))
    earlier = None if scores is None else scores.prompts
    fit, held_out, notes = halves(model, pairs, test, options.encoding, seed, earlier)
    rival = None if contrast is None else _rival(model, contrast, metric, options)
    fitting, checking = batches_of(fit, metric, options, keep=True), batches_of(held_out, metric, options)
    graph = Graph.of(fitting.metric.anatomy)
    intact = run_plans(fitting, [], "Running the pairs", reports=None)
    direction = np.sign((intact.clean - intact.empty).mean().round(7))
    if not direction:
        raise WorkbenchError(
            "Replacing every edge does not change the metric, so there is nothing to explain. "
            "Check that the clean and corrupted prompts differ in the behaviour."
        )
    scores = score_edges(fit, metric, options) if scores is None else scores
    graph.require_same(scores.graph, "This set of scores")
    size = n_edges or smallest_size(fitting, scores.numbers[scores.order()], faithfulness)
    circuit = replace(scores.top(size), prompts=joined(scores.prompts, None if n_edges else fit.fingerprints))
    del fitting

    leaders = scores.order()[:EXACT_EDGES]
    supporting = np.argsort(-direction * scores.score, kind="stable")[: (direction * scores.score > 0).sum()]
    sizes = [count for count in ABLATION_SIZES if count <= min(len(supporting), max(len(graph) // 5, 10))]
    controls = matched(graph, supporting[: max(sizes, default=0)], CONTROLS, seed)
    circuits = {"": [circuit.edges], "matched ": matched(graph, circuit.edges, CONTROLS, seed)}
    if rival is not None:
        circuits["contrast "] = [score_edges(rival.fit, rival.metric, options).top(size).edges]
    runs, columns = run_sections(
        checking,
        _both_tests(checking, circuits)
        | {
            "exact": removing(checking, list(scores.numbers[leaders, None])),
            "top": removing(checking, [supporting[:count] for count in sizes]),
            "top matched": removing(checking, [ranking[:count] for count in sizes for ranking in controls]),
        },
        "Checking the circuit",
    )
    estimates = {
        name: mean_interval(getattr(runs, name), runs.groups, checking.metric.bounds)
        for name in ("clean", "empty")
    }
    estimates["gap"] = mean_interval(runs.clean - runs.empty, runs.groups)
    estimates |= {name + test: runs.share(columns[name + test]) for name in circuits for test in _TESTS}
    estimates |= {f"lead {t}": runs.lead(t, columns[t], columns[f"matched {t}"]) for t in _TESTS}
    if rival is not None:
        estimates |= {
            f"contrast lead {t}": runs.lead(t, columns[t], columns[f"contrast {t}"]) for t in _TESTS
        }
        theirs = batches_of(rival.test, rival.metric, options)
        other, remarks = _on_other_task(theirs, circuit, circuits["contrast "])
        estimates |= other
        notes += tuple(f"Contrast: {note}" for note in (*rival.notes, *remarks))
    exact, half = mean_margin(runs.clean[:, None] - runs.values[:, columns["exact"]], runs.groups)
    record = describe(
        checking,
        seed=seed,
        method=scores.provenance["options"]["method"],
        steps=scores.provenance["options"].get("steps"),
        fit_pairs=scores.provenance["options"].get("pairs", len(fit)),
        fit_data=fit.digest,
        faithfulness=None if n_edges else faithfulness,
        edges=size,
        **({} if rival is None else {"contrast": rival.name, "contrast_data": rival.test.digest}),
    )
    try:
        explanation = _explained(circuit, held_out, metric, options)
    except WorkbenchError as error:  # it can need more memory or precision than the circuit did
        explanation, notes = None, (*notes, f"The circuit's nodes could not be explained. {error}")
    return CheckedCircuit(
        provenance=record["provenance"],
        notes=(*notes, *selection_caveats(checking, scores), *gap_caveats(runs)),
        scores=scores,
        circuit=circuit,
        estimates=estimates,
        leaders=scores.rows(leaders).assign(
            exact=exact, **ends(exact, half, checking.metric.fall_bounds, "exact_")
        ),
        ablation=_ablation(runs, sizes, columns["top"], columns["top matched"].reshape(-1, CONTROLS)),
        examples=held_out.examples(),
        behaviour=behaviour_of(held_out, metric),
        explanation=explanation,
    )


def behaviour_of(pairs: EncodedPairs, metric: MetricOption) -> str:
    """What the model does in the first pair, in a few words."""
    pair, model = pairs.rows[0], pairs.model
    own = [token for at, token in enumerate(pair.given[0][: pair.clean.end]) if at not in pair.clean.template]
    prompt = " ".join("".join(model.token_text([token for token in own if token != model._bos_id])).split())
    answers = [f"“{answer_text(model, side[0]).strip()[:40]}”" for side in (pair.answer, pair.wrong) if side]
    what = (
        "what a probe reads" if is_probe(metric) else " over ".join(answers) if pair.answer else "what comes"
    )
    return f"{what} after “{'…' * (len(prompt) > 60)}{prompt[-60:]}”" if prompt else what


def _explained(
    circuit: Circuit, pairs: EncodedPairs, metric: MetricOption, options: SearchOptions
) -> Explanation | None:
    nodes = leading_nodes(circuit)[: options.n_explained]
    if not nodes or metric == "kl" or is_probe(metric) or options.replacement != "counterfactual":
        return None
    rows = np.sort(np.random.default_rng(options.seed).permutation(len(pairs))[:EXPLAINED_PAIRS])
    return explain_nodes(pairs.take(rows), nodes, metric, options, options.seed)


class _Rival(NamedTuple):
    name: str
    metric: MetricOption
    fit: EncodedPairs
    test: EncodedPairs
    notes: tuple[str, ...]


def _rival(model: Model, contrast: Any, metric: MetricOption, options: SearchOptions) -> _Rival:
    """The other task. A user's function was written for the first one, so it does not judge this one."""
    name, metric = "the other task", metric if isinstance(metric, str) else "logit-diff"
    if isinstance(contrast, str) and contrast in TASKS:
        name, metric = f"the {contrast} task", TASKS[contrast]
        contrast = task_pairs(model, cast(PairTask, contrast), seed=options.seed)
    rival = _Rival(name, metric, *halves(model, contrast, None, options.encoding, options.seed))
    Metric(rival.fit, metric)  # refuses missing answers before any long work
    return rival


def _both_tests(batches: PairBatches, circuits: dict[str, list[Edges]]) -> dict[str, list[PatchPlan]]:
    return {
        name + test: plan(batches, sets) for name, sets in circuits.items() for test, plan in _TESTS.items()
    }


def _on_other_task(
    batches: PairBatches, ours: Circuit, theirs: list[Edges]
) -> tuple[dict[str, Estimate], list[str]]:
    sections = _both_tests(batches, {"": [ours.edges], "contrast own ": theirs})
    runs, columns = run_sections(batches, sections, "Checking on the other task")
    names = {name: f"{name} on contrast" if name in _TESTS else name for name in columns}
    return {names[name]: runs.share(column) for name, column in columns.items()}, gap_caveats(runs)


def _ablation(runs: PatchedRuns, sizes: list[int], top: np.ndarray, controls: np.ndarray) -> pd.DataFrame:
    rows = [
        (size, *astuple(runs.share(ours)), *astuple(runs.share(others)))
        for size, ours, others in zip(sizes, top, controls, strict=True)
    ]
    return pd.DataFrame(
        rows, columns=["edges", "left", "low", "high", "matched", "matched_low", "matched_high"]
    )
