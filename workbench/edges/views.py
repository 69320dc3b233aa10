"""Attribution by node, by MLP neuron, or by place in the prompt."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from workbench.edges.attribute import edge_numbers, gradient_steps
from workbench.edges.batches import Batch
from workbench.edges.circuit import Circuit
from workbench.edges.finding import CheckedCircuit
from workbench.edges.gradients import edge_scores, tapped_runs
from workbench.edges.graph import Graph
from workbench.edges.setup import batch_pairs, describe
from workbench.edges.sharing import over_pairs
from workbench.edges.sizes import Job
from workbench.edges.spans import LAST, span_labels
from workbench.edges.view import Breakdown
from workbench.errors import WorkbenchError, check_choice
from workbench.kernels import upload
from workbench.mapping import Found
from workbench.models.anatomy import wide
from workbench.models.metrics import MetricOption
from workbench.models.model import Model
from workbench.models.pairs import EncodedPairs
from workbench.models.points import POST
from workbench.models.token_batch import pad
from workbench.options import (
    DEFAULT_METHOD,
    Count,
    GradientMethod,
    PairOptions,
    PairSource,
    PatchOptions,
    Unequal,
)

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
    graph = Graph.of(anatomy)
    chosen = None if edges is None else edge_numbers(graph, edges)
    columns: dict[str, Any] = {"node": graph.nodes[:-1]} if chosen is None else {"edge": graph.names(chosen)}
    index = upload(graph.ends(np.arange(len(graph)))[0] if chosen is None else chosen.copy(), model.device)
    facts = {
        "view": by,
        "steps": steps,
        "edges": None if chosen is None else chosen.tolist(),
        "template": template,
    }

    def select(scores: Float[Tensor, "row edge"]) -> Float[Tensor, "row item"]:
        if chosen is not None:
            return scores[:, index]
        return scores.new_zeros(len(scores), len(graph.nodes) - 1).index_add_(1, index, scores)

    score: Callable[[Batch], Tensor]
    if by == "node":

        def score(batch: Batch) -> Tensor:
            return select(edge_scores(batch, graph, steps))

    elif by == "neuron":
        size = anatomy.blocks[0].gate.weight.shape[1]
        columns = {
            "neuron": [f"m{layer}.n{neuron}" for layer in range(graph.layers) for neuron in range(size)]
        }

        def score(batch: Batch) -> Tensor:
            return _neuron_scores(batch, steps)

    else:
        places, codes = _places(encoded, by, [template] if isinstance(template, str) else template)
        ((kind, names),) = columns.items()
        columns = {
            kind: np.repeat(names, len(places)),
            "span" if by == "span" else "position": places * len(names),
        }

        def score(batch: Batch) -> Tensor:
            tokens = select(edge_scores(batch, graph, steps, by_position=True)).unflatten(
                0, batch.tokens.ids.shape
            )
            slots = pad([codes[row][encoded.rows[row].cut :] for row in batch.rows], model.device)[0]
            at_place = slots[..., None] == torch.arange(len(places), device=model.device)
            return (tokens.mT @ at_place.to(tokens.dtype)).flatten(1)

    def work(batch: Batch) -> Found:
        values = score(batch)
        return values.sum(1, keepdim=True), values

    mean, half = over_pairs(batches, Job("gradients", steps), work, f"Scoring by {by}", facts.copy)[
        1
    ].result()
    table = pd.DataFrame(columns | {"score": mean, "low": mean - half, "high": mean + half})
    return Breakdown(**describe(batches, by=by, method=method, steps=steps), table=table)


def _places(pairs: EncodedPairs, by: str, templates: Sequence[str]) -> tuple[list[Any], list[list[int]]]:
    """The places in reading order, and the number of the place of each token of each clean prompt."""
    labels: list[list[Any]]
    if by == "span":
        labels = [span_labels(pairs.model, pair, templates) for pair in pairs.rows]
        found = pd.DataFrame([(label, at / len(row)) for row in labels for at, label in enumerate(row)])
        places = sorted(found.groupby(0)[1].mean().sort_values().index, key=lambda label: label == LAST)
    else:
        labels = [
            [at - (by != "position") * len(pair.clean) for at in range(len(pair.clean))]
            for pair in pairs.rows
        ]
        places = sorted({label for row in labels for label in row})
    numbers = {place: number for number, place in enumerate(places)}
    return places, [[numbers[label] for label in row] for row in labels]


@torch.no_grad()
def _neuron_scores(batch: Batch, steps: int | None) -> Float[Tensor, "batch neuron"]:
    anatomy = batch.tokens.anatomy
    points = [(layer, POST) for layer in range(anatomy.layers)]
    clean, other = batch.watch(points)
    changes = [wide(clean.pop(point)) - other.pop(point) for point in points]
    totals = [
        torch.cat(
            [
                (change * gradient).sum(1).to(anatomy.device)
                for change, gradient in zip(changes, run.gradients(batch, run.neurons), strict=True)
            ],
            1,
        )
        for run in tapped_runs(batch, steps)
    ]
    return torch.stack(totals).mean(0)
