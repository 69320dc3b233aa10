"""Score edges. A score is the mean over pairs of how far the metric falls when the edge is replaced."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from workbench import ranks
from workbench.edges import learning
from workbench.edges.batches import Batch, Batches
from workbench.edges.circuit import Circuit
from workbench.edges.effects import exact_effects
from workbench.edges.finding import CheckedCircuit, circuit_of
from workbench.edges.gradients import edge_scores
from workbench.edges.graph import Edges, Graph
from workbench.edges.scores import EdgeScores
from workbench.edges.setup import batches_of, describe, encode
from workbench.edges.sharing import over_pairs
from workbench.edges.sizes import IG_STEPS, LEARNING_BATCH, Job
from workbench.errors import WorkbenchError, check_count
from workbench.mapping import Found
from workbench.models.metrics import MetricOption
from workbench.models.model import Model
from workbench.models.pairs import EncodedPairs
from workbench.options import (
    DEFAULT_METHOD,
    Count,
    Natural,
    Objective,
    PairOptions,
    PairSource,
    PatchOptions,
    Replacement,
    ScoreOptions,
    ScoringMethod,
    Unequal,
    WorkFolder,
)
from workbench.results.intervals import mean_margin

MAX_PER_PAIR_SCORES = 500_000_000


def attribute(
    model: Model,
    pairs: PairSource,
    *,
    method: ScoringMethod = DEFAULT_METHOD,
    steps: Count | None = None,
    edges: Circuit | CheckedCircuit | Iterable[str] | None = None,
    objective: Objective = ScoreOptions.objective,
    metric: MetricOption = "logit-diff",
    replacement: Replacement = PatchOptions.replacement,
    per_pair: bool = False,
    bos: bool | None = None,
    unequal: Unequal = PairOptions.unequal,
    batch_size: Count | None = None,
    seed: Natural = 0,
    checkpoint: WorkFolder = None,
) -> EdgeScores:
    """Score a model's edges on prompt pairs. A positive score supports the behaviour.

    `eap` estimates every edge's effect from one gradient, and `eap-ig` from the mean gradient at `steps`
    points (5 by default) between the corrupted and the clean input. `exact` patches each of `edges` alone.
    `per_pair` also keeps each pair's scores. `batch_size` changes speed and memory, not these results.
    With a `checkpoint` folder, the same call goes on from where an interrupted one stopped.

    `learned` starts from EAP-IG and takes `steps` training steps (400 by default) on `batch_size` pairs each,
    so that small circuits `match` the intact model or, as the other `objective`, `maximise` the metric. Its
    scores are a ranking, not effects, and have no intervals.
    """
    options = ScoreOptions.of(locals())
    if (method == "exact") != (edges is not None):
        raise WorkbenchError(
            "method='exact' and edges= go together: it patches the edges that you name, one run each, "
            "such as edges=scores.top(20, prune=False). The other methods score all edges."
        )
    return score_edges(encode(model, pairs, options.encoding), metric, options, edges)


def score_edges(
    pairs: EncodedPairs,
    metric: MetricOption,
    options: ScoreOptions,
    edges: Circuit | CheckedCircuit | Iterable[str] | None = None,
) -> EdgeScores:
    """`attribute`, on pairs that are encoded."""
    steps = gradient_steps(options.method, options.steps, metric, options.replacement)
    batches = batches_of(pairs, metric, options)
    graph = Graph.of(batches.metric.anatomy)
    chosen = None if edges is None else edge_numbers(graph, edges)
    recorded: dict[str, Any] = {"method": options.method, "steps": steps}
    if options.method == "learned":
        size, objective, seed = options.batch_size or LEARNING_BATCH, options.objective, options.seed
        recorded |= {"objective": objective, "batch_size": size, "seed": seed}
        small = batches_of(pairs, metric, replace(options, batch_size=size), keep=True)
        with ranks.together("planning to learn"):  # refuses at once what cannot fit
            small.groups(Job("learning"), small.longest(-(-size // ranks.world())))
        start, half, each = estimate(batches, IG_STEPS)
        score = learning.learn(small, start, half, objective=objective, steps=recorded["steps"], seed=seed)
        half = np.full_like(half, np.nan)
    elif chosen is None:
        score, half, each = estimate(batches, steps, options.per_pair)
    else:
        each = exact_effects(batches, chosen)
        score, half = mean_margin(each, batches.metric.pairs.factors)
    return EdgeScores(
        **describe(batches, **recorded),
        graph=graph,
        edges=chosen,
        score=score.astype(np.float64),
        margin=half.astype(np.float32),
        per_pair=each if options.per_pair else None,
        groups=batches.metric.pairs.groups,
        prompts=batches.metric.pairs.fingerprints,
    )


def gradient_steps(method: str, steps: int | None, metric: MetricOption, replacement: str) -> int | None:
    """The number of interpolation or training steps, or None for a method that has none."""
    if method == "eap" and metric == "kl":
        raise WorkbenchError(
            "KL has no gradient on the clean run, so every EAP score would be 0. Use 'eap-ig'."
        )
    if method not in ("eap", "exact") and replacement == "zero":
        raise WorkbenchError(
            f"{method!r} would start from an all-zero input, where a norm's gradient explodes. "
            "Use method='eap' or 'exact' with replacement='zero'."
        )
    if steps is not None:
        check_count("steps", steps)
    defaults = {"eap-ig": IG_STEPS, "learned": learning.STEPS}
    return steps or defaults[method] if method in defaults else None


def edge_numbers(graph: Graph, edges: Circuit | CheckedCircuit | Iterable[str]) -> Edges:
    """A circuit's edges or named ones, each once."""
    edges = circuit_of(edges)
    if isinstance(edges, Circuit):
        graph.require_same(edges.graph, "This circuit")
    numbers = edges.edges if isinstance(edges, Circuit) else Circuit.unique(graph.index(edges))
    if not len(numbers):
        raise WorkbenchError("The list of edges is empty. Name at least one.")
    return numbers


def estimate(
    batches: Batches, steps: int | None, per_pair: bool = False
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Mean scores, their margins and, on request, each pair's scores."""
    metric = batches.metric
    graph, count = Graph.of(metric.anatomy), len(metric.pairs)
    if per_pair and count * len(graph) > MAX_PER_PAIR_SCORES:
        raise WorkbenchError(
            f"{count:,} pairs of {len(graph):,} edges are over the limit of {MAX_PER_PAIR_SCORES:,} per-pair "
            f"scores. Use at most {MAX_PER_PAIR_SCORES // len(graph):,} pairs."
        )

    def work(batch: Batch) -> Found:
        scores = edge_scores(batch, graph, steps)
        return scores.float() if per_pair else scores.sum(1, keepdim=True), scores

    facts = {"view": "edge", "steps": steps, "per_pair": per_pair}
    each, moments = over_pairs(batches, Job("gradients", steps), work, "Scoring edges", facts.copy)
    return (*moments.result(), each if per_pair else None)
