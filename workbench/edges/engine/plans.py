"""Which edges a patched pass replaces and by how much, and the table of what their sources then send.

Concatenating it anew for every layer would cost more than the model itself, in both directions. So it is
one buffer that is only appended to, with one gradient buffer. Autograd sees a chain of scalar links from
write to write, with each read hanging on the latest link; that makes every read add its gradient before the
writes that it read hand theirs back. The table is on one device, whichever devices the layers are on.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor

from workbench.edges.graph import Edges, Graph
from workbench.runtime.kernels import bmm_into, linear, upload


@dataclass(frozen=True)
class Read:
    """At one stage, each of `destinations` adds `weights` times the sources' differences to what it reads."""

    destinations: Int[np.ndarray, " destination"]
    columns: Int[np.ndarray, " source"]  # places among the plan's sources
    slots: Int[Tensor, " source"] | None  # the same on the device, unless they are the first few
    weights: Float[Tensor, "destination source"]


@dataclass(frozen=True)
class Places:
    """An edge's weight in a plan holds at the places that list it or, if `inverted`, at the others."""

    codes: Sequence[Sequence[int]]  # the place of each token of each pair's clean prompt
    edges: Mapping[int, Edges]
    inverted: bool = False

    def weighted(self, edges: np.ndarray, place: int) -> Bool[np.ndarray, "*edge"]:
        return np.isin(edges, self.edges.get(place, ()), invert=self.inverted)


@dataclass(frozen=True)
class PatchPlan:
    """A share for every edge: 0 reads the source's present output, and 1 its replacement.

    Most edges have one and the same share, so only the others are listed: every input starts from the
    present stream or, if `replaces_rest`, from the replacement stream.
    """

    graph: Graph
    sources: Int[np.ndarray, " source"]
    reads: dict[int, Read]
    replaces_rest: bool
    places: Places | None = None
    removed: tuple[int, ...] | None = None  # in order, if all that the plan does is to replace these edges

    @property
    def digest(self) -> str:
        """A hash of all that the plan does."""
        reads = self.reads.values()
        layout = [
            (stage, r.destinations.tolist(), r.weights.shape, r.slots is None)
            for stage, r in self.reads.items()
        ]
        total = hashlib.sha256(repr((layout, self.sources.tolist(), self.replaces_rest)).encode())
        for parts in ([r.weights.flatten() for r in reads], [r.slots for r in reads if r.slots is not None]):
            if parts:
                total.update(torch.cat(parts).detach().cpu().numpy().tobytes())
        if (places := self.places) is not None:
            listed = {place: edges.tolist() for place, edges in places.edges.items()}
            total.update(repr((places.codes, listed, places.inverted)).encode())
        return total.hexdigest()[:16]

    @property
    def first_layer(self) -> int:
        return min(self.reads, default=2 * self.graph.layers) // 2

    def layers_alike(self, other: "PatchPlan") -> int:
        """Through how many layers a run under this plan is known to equal one under `other`."""
        if self.removed is None or other.removed is None:
            return 0
        first = min(set(self.removed) ^ set(other.removed), default=len(self.graph))
        return (sum(stage.start <= first for stage in self.graph.stages) - 1) // 2

    def edges(self, stage: int) -> Int[np.ndarray, "destination source"]:
        """The edge of each of a stage's weights."""
        read, whole = self.reads[stage], self.graph.stages[stage]
        return whole.start + read.destinations[:, None] * whole.sources + self.sources[read.columns]

    def input_shares(self, stage: int) -> Float[Tensor, " destination"] | None:
        """The weights of the edges from the input, if a stage has any."""
        read = self.reads.get(stage)
        return None if read is None or self.sources[read.columns[0]] else read.weights[:, 0]

    def from_present(self, device: torch.device) -> "PatchPlan":
        """The same shares, with every input starting from the present stream."""
        if not self.replaces_rest:
            return self
        shares = torch.ones(len(self.graph), device=device)
        if self.places is not None:
            return replace(PatchPlan.dense(self.graph, shares), places=replace(self.places, inverted=True))
        for stage, read in self.reads.items():
            edges = upload(self.edges(stage).ravel(), device)
            shares = shares.to(read.weights).index_add(0, edges, read.weights.flatten())
        return PatchPlan.dense(self.graph, shares)

    @classmethod
    def dense(cls, graph: Graph, shares: Float[Tensor, " edge"]) -> "PatchPlan":
        blocks = shares.split([stage.destinations * stage.sources for stage in graph.stages])
        reads = {
            number: Read(
                np.arange(stage.destinations),
                np.arange(stage.sources),
                None,
                block.view(stage.destinations, -1),
            )
            for number, (stage, block) in enumerate(zip(graph.stages, blocks, strict=True))
        }
        return cls(graph, np.arange(len(graph.nodes) - 1), reads, replaces_rest=False)

    @classmethod
    def sparse(
        cls, graph: Graph, edges: Edges, shares: Float[Tensor, " edge"], *, replaces_rest: bool
    ) -> "PatchPlan":
        """`shares` for the listed edges, which are distinct. The plan is differentiable in them."""
        weights = shares - 1 if replaces_rest else shares
        sources, slots = np.unique(graph.ends(edges)[0], return_inverse=True)
        stages = np.searchsorted([stage.start for stage in graph.stages], edges, side="right") - 1

        def on_device(values: np.ndarray) -> Tensor:
            return upload(values, shares.device)

        reads = {}
        for number in np.unique(stages):
            stage, here = graph.stages[number], np.flatnonzero(stages == number)
            destinations, rows = np.unique((edges[here] - stage.start) // stage.sources, return_inverse=True)
            used, columns = np.unique(slots[here], return_inverse=True)
            gathers = 3 * len(used) <= used[-1]  # copying a few sources out beats multiplying by zeros
            block = weights.new_zeros(len(destinations), len(used) if gathers else used[-1] + 1)
            block = block.index_put(
                (on_device(rows), on_device(columns if gathers else slots[here])), weights[on_device(here)]
            )
            reads[int(number)] = (
                Read(destinations, used, on_device(used), block)
                if gathers
                else Read(destinations, np.arange(used[-1] + 1), None, block)
            )
        return cls(graph, sources, reads, replaces_rest)

    @classmethod
    def removing(cls, graph: Graph, edges: Edges, device: torch.device) -> "PatchPlan":
        """Replace these edges and no others."""
        if 2 * len(edges) > len(graph):
            return cls.keeping(graph, np.setdiff1d(np.arange(len(graph)), edges), device)
        plan = cls.sparse(graph, edges, torch.ones(len(edges), device=device), replaces_rest=False)
        return replace(plan, removed=tuple(np.sort(edges).tolist()))

    @classmethod
    def keeping(cls, graph: Graph, edges: Edges, device: torch.device) -> "PatchPlan":
        """Replace every edge but these."""
        if 2 * len(edges) > len(graph):
            return cls.removing(graph, np.setdiff1d(np.arange(len(graph)), edges), device)
        return cls.sparse(graph, edges, torch.zeros(len(edges), device=device), replaces_rest=True)

    @classmethod
    def by_place(cls, graph: Graph, places: Places, device: torch.device, *, keep: bool) -> "PatchPlan":
        """Replace the edges at their places, or with `keep` everything else."""
        edges = np.unique(np.concatenate([np.arange(0), *places.edges.values()]))
        shares = torch.full((len(edges),), float(not keep), device=device)
        return replace(cls.sparse(graph, edges, shares, replaces_rest=keep), places=places)


class Differences:
    def __init__(self, table: Float[Tensor, "source token width"], shape: torch.Size) -> None:
        """`table` is the room for them, and `shape` is the stream's."""
        self.table, self._shape, self._filled = table, shape, 0
        self._link = torch.zeros((), device=table.device)
        self._gradient: Tensor | None = None

    def add_stream(self, difference: Float[Tensor, "batch position width"]) -> None:
        self._append(difference.flatten(0, 1)[None])

    def add_heads(
        self, z: Float[Tensor, "batch position head d_head"], weights: Float[Tensor, "head d_head width"]
    ) -> None:
        """Heads' differences, formed from the difference in their `z`."""
        by_head = rearrange(z, "batch position head d_head -> head (batch position) d_head").to(weights.dtype)
        if z.requires_grad:
            self._append(torch.bmm(by_head, weights))
        else:
            bmm_into(self._claim(len(weights)), by_head, weights)

    def mix(
        self, weights: Float[Tensor, "destination source"], rows: Int[Tensor, " source"] | slice
    ) -> Float[Tensor, "destination batch position width"]:
        """Weighted sums of some of the table's rows."""
        gradient = self._gradient if self._link.requires_grad else None
        mixed = _Read.apply(weights.to(self.table.dtype), self._link, self.table, gradient, rows)
        return mixed.unflatten(1, self._shape[:2])

    def _claim(self, count: int) -> Tensor:
        self._filled += count
        return self.table[self._filled - count : self._filled]

    def _append(self, rows: Float[Tensor, "source token width"]) -> None:
        rows = rows.to(self.table.device)
        self._claim(len(rows)).copy_(rows.detach())
        if rows.requires_grad:
            if self._gradient is None:
                self._gradient = torch.zeros_like(self.table)
            self._link = _Write.apply(
                rows, self._link, self._gradient[self._filled - len(rows) : self._filled]
            )


class _Write(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, link: Tensor, gradient: Tensor) -> Tensor:
        ctx.gradient = gradient
        return link.clone()

    @staticmethod
    def backward(ctx: Any, link: Tensor) -> tuple[Tensor, Tensor, None]:
        gradient = ctx.gradient.clone()
        ctx.gradient.zero_()  # ready for another backward pass
        return gradient, link, None


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, weights: Tensor, link: Tensor, table: Tensor, gradient: Tensor | None, rows: Any
    ) -> Tensor:
        ctx.save_for_backward(weights, link)
        ctx.table, ctx.gradient, ctx.rows = table, gradient, rows
        return linear(weights, table[rows].flatten(1)).unflatten(1, table.shape[1:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor, None, None, None]:
        weights, link = ctx.saved_tensors
        flat = grad.flatten(1)
        if ctx.gradient is not None and isinstance(ctx.rows, slice):
            ctx.gradient[ctx.rows].flatten(1).addmm_(weights.T, flat)
        elif ctx.gradient is not None:
            ctx.gradient.flatten(1).index_add_(0, ctx.rows, weights.T @ flat)
        to_weights = linear(flat, ctx.table[ctx.rows].flatten(1).T) if ctx.needs_input_grad[0] else None
        return to_weights, torch.zeros_like(link), None, None, None
