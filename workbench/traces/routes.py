"""An edge's message, and what the metric does when any part of that message is sent.

The message is what the source writes on the corrupted prompt, less what it writes on the clean one. Patching
the edge adds it to the destination's input. An effect is how far the metric then falls.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from workbench.edges.engine.batches import PairBatch
from workbench.edges.engine.patching import rerouted
from workbench.edges.engine.plans import PatchPlan
from workbench.edges.engine.wiring import Crossing, Offsets, Patch, crossings_of
from workbench.edges.graph import Graph
from workbench.models.anatomy import wide
from workbench.models.points import SUMS, Point
from workbench.models.token_batch import Stream


@dataclass(frozen=True)
class Route:
    """Where an edge runs.

    Points of the residual stream are numbered: `2 * layer` enters that layer, and the next lies between its
    attention and its MLP. The source's output is in the stream from `start`; the destination reads at `end`.
    """

    name: str
    source: str
    source_layer: int  # -1 for the input
    head: int | None  # None for the input and for an MLP
    start: int
    end: int
    edge: int
    node: int  # the source

    @classmethod
    def of(cls, graph: Graph, edge: int) -> "Route":
        edges = np.array([edge])
        source, destination = (int(nodes[0]) for nodes in graph.node_ends(edges))
        first, last = (int(graph.node_layers[node]) for node in (source, destination))
        place = source - graph.first_head(first)
        head = place if place < graph.heads else None
        after_attention = destination - graph.first_head(last) == graph.heads and not graph.parallel
        start, end = 2 * first + 1 + (head is None), 2 * last + after_attention
        return cls(graph.names(edges)[0], graph.nodes[source], first, head, start, end, edge, source)

    @property
    def layer(self) -> int:
        """The destination's layer; for the logits, the number of layers."""
        return self.end // 2


class Channel:
    """One edge, for one batch. Its message is taken where it passes `point`, or else at its destination.

    That matters only inside an edit that the edge crosses.
    """

    def __init__(self, batch: PairBatch, route: Route, point: Point | None = None) -> None:
        self.batch, self.route, tokens = batch, route, batch.tokens
        graph, edges = Graph.of(tokens.anatomy), np.array([route.edge])
        self._plan = PatchPlan.sparse(graph, edges, tokens.ids.new_ones(1), replaces_rest=False)
        (stage,) = self._plan.reads
        self._passed = [
            crossing
            for crossing in crossings_of(graph, tokens.edited, batch.clean)
            if crossing.first <= route.node < crossing.stop <= graph.stages[stage].sources
            and (point is None or _order(crossing.point) <= _order(point))
        ]
        cuts = () if tokens.edits.cuts is None else tokens.edits.cuts.left(edges, tokens.place)
        self._open = next((tokens.real & spared for _, spared in cuts), tokens.real)[..., None]

    @cached_property
    def message(self) -> Stream:
        batch, layer, head = self.batch, self.route.source_layer, self.route.head
        clean, other, anatomy = batch.clean, batch.corrupted, batch.tokens.anatomy
        if layer < 0:
            change = other.streams[0] - clean.streams[0]
        elif head is None:
            change = other.mlp[layer] - clean.mlp[layer]
        else:
            weight = wide(anatomy.blocks[layer].head_weights(anatomy.heads)[head])
            change = (wide(other.z[layer][:, :, head]) - clean.z[layer][:, :, head]).to(weight) @ weight
        for crossing in self._passed:
            change = crossing.carry(change) + (crossing.by_prompt(other).to(change) if layer < 0 else 0)
        return change * self._open.to(change.device)

    def effect(self, part: Stream) -> Float[Tensor, " batch"]:
        """How far the metric really falls when the destination receives only `part`."""
        return self._intact - self._metric(part)

    def slope(self, steps: int) -> Stream:
        """Its product with the message is the edge's effect, so it splits that over any sum of parts."""
        return mean_slope(self._metric, self.message, steps)

    @cached_property
    def _intact(self) -> Float[Tensor, " batch"]:
        """Taken through the same arithmetic as a patch, so that an empty part has no effect at all."""
        return self._metric(torch.zeros_like(self.message))

    def _metric(self, part: Stream) -> Float[Tensor, " batch"]:
        part = (part.to(self._open.device) * self._open)[None]
        sent = _Sent(self._plan, part, self._passed[-1].point if self._passed else None)
        return self.batch.measure(rerouted(self.batch, sent))


class _Sent(Patch):
    """One edge that carries `part` on from its source, or from just after the edited point `start`."""

    def __init__(self, plan: PatchPlan, part: Offsets, start: Point | None) -> None:
        super().__init__(plan)
        self._part, self._start = part, start

    def mix(self, stage: int, first: int, stop: int) -> Offsets | None:
        return self._part if self._start is None and first <= self.plan.sources[0] < stop else None

    def joins(self, stage: int, crossing: Crossing) -> Offsets | None:
        return self._part if crossing.point == self._start else None


def _order(point: Point) -> tuple[int, int]:
    """Among the points that hold sums. Any other point is within a source, and so before them all."""
    return (point[0], SUMS.index(point[1])) if point[1] in SUMS else (-1, 0)


def mean_slope(metric: Callable[[Tensor], Float[Tensor, " batch"]], end: Tensor, steps: int) -> Tensor:
    """The metric's fall per unit of input, averaged from zero to `end` by Gauss-Legendre quadrature."""
    total = torch.zeros_like(end)
    for node, weight in zip(*np.polynomial.legendre.leggauss(steps), strict=True):
        with torch.enable_grad():
            at = (end * float(node + 1) / 2).requires_grad_()
            values = metric(at)
            # A NaN value can have a finite gradient. Seeding with it lets the later check see it.
            (gradient,) = torch.autograd.grad(values, at, 1 + 0 * values.detach())
        total -= float(weight) / 2 * gradient
    return total


def dot(slope: Stream, part: Stream) -> Float[Tensor, " batch"]:
    """A part's share of the effect, by the linear split."""
    return (slope * part).sum((1, 2))
