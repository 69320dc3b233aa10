"""Score edges, nodes, neurons or places: how far the metric falls, on average, when one is corrupted."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from workbench.edges.engine import learning
from workbench.edges.engine.batches import PairBatch, PairBatches
from workbench.edges.engine.gradients import edge_scores, tapped_runs
from workbench.edges.engine.patching import exact_effects
from workbench.edges.engine.setup import batch_pairs, batches_of, describe, encode, over_pairs
from workbench.edges.engine.sizes import IG_STEPS, LEARNING_BATCH, EdgeJob
from workbench.edges.graph import Edges, Graph
from workbench.edges.places import places_of
from workbench.edges.results.checked import CheckedCircuit, circuit_of
from workbench.edges.results.checks import Breakdown
from workbench.edges.results.circuit import Circuit, EdgeScores
from workbench.errors import WorkbenchError, check_choice, check_count
from workbench.models.anatomy import wide
from workbench.models.backward import RULES, Backward
from workbench.models.families import family_of, require_neurons
from workbench.models.metrics import MetricOption
from workbench.models.model import Model
from workbench.models.pairs import EncodedPairs
from workbench.models.points import POST
from workbench.models.token_batch import pad
from workbench.options import (
    DEFAULT_METHOD,
    Count,
    GradientMethod,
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
from workbench.runtime import ranks
from workbench.runtime.kernels import upload
from workbench.runtime.mapping import Found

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
    points (5 by default) between the corrupted and the clean input. `relp` is `eap` with norms' divisors held
    fixed and activations taken as lines through zero. `exact` patches each of `edges` alone. `per_pair` also
    keeps each pair's scores. `batch_size` changes speed and memory, not these results. With a `checkpoint`
    folder, the same call goes on from where an interrupted one stopped.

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
            small.groups(EdgeJob("learning"), small.longest(-(-size // ranks.world())))
        start, half, each = estimate(batches, IG_STEPS)
        score = learning.learn(small, start, half, objective=objective, steps=recorded["steps"], seed=seed)
        half = np.full_like(half, np.nan)
    elif chosen is None:
        score, half, each = estimate(batches, steps, options.per_pair, options.method)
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
    if method in ("eap", *RULES) and metric == "kl":
        raise WorkbenchError(
            f"KL has no gradient on the clean run, so every score of {method!r} would be 0. Use 'eap-ig'."
        )
    if method not in ("eap", "exact", *RULES) and replacement == "zero":
        raise WorkbenchError(
            f"{method!r} would start from an all-zero input, where a norm's gradient explodes. "
            "Use method='eap' or 'exact' with replacement='zero'."
        )
    if steps is not None:
        check_count("steps", steps)
    defaults = {"eap-ig": IG_STEPS, "learned": learning.STEPS}
    return steps or defaults[method] if method in defaults else None


def rule_for(model: Model, method: str) -> Backward | None:
    """A method's rules for the backward pass, if it has any."""
    if method in RULES and family_of(model.config).experts:
        raise WorkbenchError(f"{method!r} has no rule for a mixture of experts. Use method='eap-ig'.")
    return RULES.get(method)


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
    batches: PairBatches, steps: int | None, per_pair: bool = False, method: str = "eap"
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Mean scores, their margins and, on request, each pair's scores."""
    metric = batches.metric
    graph, count, rule = Graph.of(metric.anatomy), len(metric.pairs), rule_for(metric.pairs.model, method)
    if per_pair and count * len(graph) > MAX_PER_PAIR_SCORES:
        raise WorkbenchError(
            f"{count:,} pairs of {len(graph):,} edges are over the limit of {MAX_PER_PAIR_SCORES:,} per-pair "
            f"scores. Use at most {MAX_PER_PAIR_SCORES // len(graph):,} pairs."
        )

    def work(batch: PairBatch) -> Found:
        scores = edge_scores(batch, graph, steps, rule)
        return scores.float() if per_pair else scores.sum(1, keepdim=True), scores

    facts = {"view": "edge", "steps": steps, "per_pair": per_pair, "rule": rule and method}
    each, moments = over_pairs(batches, EdgeJob("scoring", steps), work, "Scoring edges", facts.copy)
    return (*moments.result(), each if per_pair else None)


View = Literal["node", "neuron", "position", "position-from-end", "span"]


def breakdown(
    model: Model,
    pairs: PairSource,
    *,
    by: View = "node",
    edges: Circuit | CheckedCircuit | Iterable[str] | None = None,
    template: str | Sequence[str] = (),
    method: GradientMethod = DEFAULT_METHOD,
    steps: Count | None = None,
    metric: MetricOption = "logit-diff",
    bos: bool | None = None,
    unequal: Unequal = PairOptions.unequal,
    batch_size: Count | None = None,
) -> Breakdown:
    """Counterfactual attribution scores `by` node, neuron, position, position-from-end or span.

    A node's score is the sum over its outgoing edges, and an MLP's is the sum over its neurons. The last
    three views split the score of each of `edges`, or of each node, over places in the prompt. Spans are the
    slots of `template`, such as "The {subject} {verb} that"; by default, of the pairs' `template` column.
    `evaluate` takes the `top(n)` of those three views, and patches each edge only at its places.
    """
    check_choice("view", by, get_args(View))
    check_choice("method", method, get_args(GradientMethod))
    if (edges is not None and by in ("node", "neuron")) or (template and by != "span"):
        raise WorkbenchError(
            "edges= is for the views by position or span, and template= for spans. Leave it out."
        )
    steps = gradient_steps(method, steps, metric, "counterfactual")
    batches = batch_pairs(model, pairs, metric, PatchOptions.of(locals()))
    anatomy, encoded = batches.metric.anatomy, batches.metric.pairs
    graph, rule = Graph.of(anatomy), rule_for(model, method)
    chosen = None if edges is None else edge_numbers(graph, edges)
    columns: dict[str, Any] = {"node": graph.nodes[:-1]} if chosen is None else {"edge": graph.names(chosen)}
    index = upload(graph.ends(np.arange(len(graph)))[0] if chosen is None else chosen.copy(), model.device)
    templates = [template] if isinstance(template, str) else list(template)
    facts = {
        "view": by,
        "steps": steps,
        "method": method,
        "edges": None if chosen is None else chosen.tolist(),
        "template": template,
    }

    def select(scores: Float[Tensor, "row edge"]) -> Float[Tensor, "row item"]:
        if chosen is not None:
            return scores[:, index]
        return scores.new_zeros(len(scores), len(graph.nodes) - 1).index_add_(1, index, scores)

    score: Callable[[PairBatch], Tensor]
    if by == "node":

        def score(batch: PairBatch) -> Tensor:
            return select(edge_scores(batch, graph, steps, rule))

    elif by == "neuron":
        require_neurons(model.config)
        size = anatomy.blocks[0].mlp.gate.weight.shape[1]
        columns = {
            "neuron": [f"m{layer}.n{neuron}" for layer in range(graph.layers) for neuron in range(size)]
        }

        def score(batch: PairBatch) -> Tensor:
            return _neuron_scores(batch, steps, rule)

    else:
        places, codes = places_of(encoded, by, templates)
        ((kind, names),) = columns.items()
        columns = {
            kind: np.repeat(names, len(places)),
            "span" if by == "span" else "position": places * len(names),
        }

        def score(batch: PairBatch) -> Tensor:
            tokens = select(edge_scores(batch, graph, steps, rule, by_position=True)).unflatten(
                0, batch.tokens.ids.shape
            )
            slots = pad([codes[row][encoded.rows[row].cut :] for row in batch.rows], model.device)[0]
            at_place = slots[..., None] == torch.arange(len(places), device=model.device)
            return (tokens.mT @ at_place.to(tokens.dtype)).flatten(1)

    def work(batch: PairBatch) -> Found:
        values = score(batch)
        return values.sum(1, keepdim=True), values

    job = EdgeJob("gradients" if by == "neuron" else "scoring", steps)
    mean, half = over_pairs(batches, job, work, f"Scoring by {by}", facts.copy)[1].result()
    table = pd.DataFrame(columns | {"score": mean, "low": mean - half, "high": mean + half})
    record = describe(batches, by=by, method=method, steps=steps)
    return Breakdown(
        **record, table=table, templates=tuple(templates), prompts=encoded.fingerprints, graph=graph
    )


@torch.no_grad()
def _neuron_scores(
    batch: PairBatch, steps: int | None, rule: Backward | None
) -> Float[Tensor, "batch neuron"]:
    anatomy = batch.tokens.anatomy
    points = [(layer, POST) for layer in range(anatomy.layers)]
    clean, other = batch.watch(points)
    changes = {point: wide(clean.pop(point)) - other.pop(point) for point in points}
    totals = [
        torch.cat([(changes[at] * x).sum(1).to(anatomy.device) for at, x in run.slopes(batch).items()], 1)
        for run in tapped_runs(batch, steps, points, rule)
    ]
    return torch.stack(totals).mean(0)
