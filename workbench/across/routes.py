"""An edge's message, and what the metric does when any part of that message is sent.

The message is what the source writes on the corrupted prompt, less what it writes on the clean one. Patching
the edge adds it to the destination's input. An effect is how far the metric then falls.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from workbench.edges.batches import Batch
from workbench.edges.graph import Graph
from workbench.edges.patching import patched
from workbench.edges.plans import Plan
from workbench.models.anatomy import Anatomy, wide
from workbench.models.forward import Stream, Trace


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
    carrier: int  # the edge from the input to the same destination

    @classmethod
    def of(cls, graph: Graph, edge: int) -> "Route":
        edges = np.array([edge])
        source, destination = (int(nodes[0]) for nodes in graph.node_ends(edges))
        first, last = (int(graph.node_layers[node]) for node in (source, destination))
        place = source - graph.first_head(first)
        head = place if place < graph.heads else None
        after_attention = destination - graph.first_head(last) == graph.heads and not graph.parallel
        start, end = 2 * first + 1 + (head is None), 2 * last + after_attention
        return cls(graph.names(edges)[0], graph.nodes[source], first, head, start, end, edge - source)

    @property
    def layer(self) -> int:
        """The destination's layer; for the logits, the number of layers."""
        return self.end // 2


class Channel:
    """One edge, for one batch."""

    def __init__(self, batch: Batch, route: Route) -> None:
        self.batch, self.route = batch, route
        anatomy, device = batch.span.anatomy, batch.metric.pairs.model.device
        self._plan = Plan.removing(Graph.of(anatomy), np.array([route.carrier]), device)

    @cached_property
    def message(self) -> Stream:
        batch, layer, head = self.batch, self.route.source_layer, self.route.head
        clean, other, anatomy = batch.clean, batch.corrupted, batch.span.anatomy
        if layer < 0:
            change = other.streams[0] - clean.streams[0]
        elif head is None:
            change = other.mlp[layer] - clean.mlp[layer]
        else:
            weight = wide(anatomy.blocks[layer].head_weights(anatomy.heads)[head])
            change = (wide(other.z[layer][:, :, head]) - clean.z[layer][:, :, head]).to(weight) @ weight
        return change * batch.span.real[..., None].to(change.device)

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
        # A patch is a sum, so the input can carry any vector to the destination: give it a replacement that
        # differs by `part`, and patch its edge. Nothing else reads that replacement.
        clean, sender = self.batch.clean, copy.copy(self.batch)
        embedding, *later = clean.streams
        sender.replacement = replace(clean, streams=[embedding + part.to(embedding), *later])
        return self.batch.measure(patched(sender, self._plan))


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


def stream_at(trace: Trace, point: int) -> Stream:
    """The residual stream at a point, numbered as in `Route`."""
    layer, after_attention = divmod(point, 2)
    return trace.middle(layer) if after_attention else trace.streams[layer]


def mlp_input(anatomy: Anatomy, trace: Trace, layer: int) -> Stream:
    return trace.streams[layer] if anatomy.parallel else trace.middle(layer)
