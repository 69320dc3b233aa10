"""Patched and cut edges, as a tap that gives each destination a residual stream of its own.

A destination reads the stream plus share x (replacement - present output) over its sources. The stream
itself, the skip path, is never changed. Where an edit acts on a sum of outputs, it acts on each destination's
own sum. So an edge that crosses it carries only what the edit lets through.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from workbench.edges.engine.plans import Differences, PatchPlan
from workbench.edges.graph import Edges, Graph
from workbench.models.anatomy import Anatomy, wide
from workbench.models.edits import EdgeEdit, Edited, Place
from workbench.models.forward import Own, Trace
from workbench.models.points import ATTN_OUT, BEFORE, HEADS, MLP_OUT, RESID_POST, RESID_PRE, Point
from workbench.models.token_batch import Heads, Stream
from workbench.runtime.kernels import linear, upload

Offsets = Float[Tensor, "destination batch position width"]


@dataclass(frozen=True, eq=False)
class Crossing:
    """An edited point that holds the outputs of the sources from `first` up to `stop`, in one run."""

    edited: Edited
    point: Point
    before: Stream
    first: int
    stop: int

    @classmethod
    def at(cls, graph: Graph, edited: Edited, point: Point, before: Stream) -> "Crossing":
        layer, kind = point
        stop = graph.first_head(layer) + {RESID_PRE: 0, RESID_POST: graph.heads + 1}.get(kind, graph.heads)
        return cls(edited, point, before, graph.first_head(layer) if kind == ATTN_OUT else 0, stop)

    @cached_property
    def _after(self) -> Stream:
        return self.edited(self.point, self.before)

    def carry(self, message: Stream) -> Stream:
        """What is left after the edit of `message`, if that is added before it."""
        return (self.edited(self.point, self.before + message.to(self.before)) - self._after).to(message)

    def by_prompt(self, other: Trace) -> Stream:
        """What the edit does otherwise in `other` because its tokens differ. That belongs to the input."""
        layer, kind = self.point
        return other.seen[self.point] - self.edited(self.point, other.seen[layer, BEFORE + kind])


def crossings_of(graph: Graph, edited: Edited, trace: Trace) -> list[Crossing]:
    return [
        Crossing.at(graph, edited, (layer, kind), trace.seen[layer, BEFORE + kind])
        for layer, kind in edited.edits.sums
    ]


class Patch(ABC):
    """What some edges add to their destinations' inputs in one run."""

    def __init__(self, plan: PatchPlan) -> None:
        self.plan = plan

    def note(self, layer: int, kind: str, x: Tensor) -> None:  # noqa: B027
        """See a point of the run."""

    @abstractmethod
    def mix(self, stage: int, first: int, stop: int) -> Offsets | None:
        """The sum over the sources from `first` up to `stop`, for each of the plan's destinations there."""

    def joins(self, stage: int, crossing: Crossing) -> Offsets | None:
        """What is added just after a crossing."""
        return None


class TablePatch(Patch):
    """Keeps each source's (replacement - present output) as the run comes to it."""

    def __init__(self, plan: PatchPlan, anatomy: Anatomy, dtype: torch.dtype) -> None:
        super().__init__(plan)
        self.anatomy, self._dtype = anatomy, dtype
        self._listed = np.zeros(len(plan.graph.nodes), dtype=bool)
        self._listed[plan.sources] = True

    @abstractmethod
    def add_stream(self, node: int, layer: int, output: Stream) -> None:
        """Add the difference of the input, which is node 0, or of this layer's MLP."""

    @abstractmethod
    def add_heads(self, layer: int, heads: Int[np.ndarray, " head"], z: Heads) -> None: ...

    def note(self, layer: int, kind: str, x: Tensor) -> None:
        graph = self.plan.graph
        if (layer, kind) == (0, RESID_PRE):
            size = len(self.plan.sources), x.shape[:2].numel(), x.shape[2]
            self.table = Differences(
                torch.empty(size, dtype=self._dtype, device=self.anatomy.device), x.shape
            )
            if self._listed[0]:
                self.add_stream(0, layer, x)
        elif kind == HEADS:
            node = graph.first_head(layer)
            if len(heads := np.flatnonzero(self._listed[node : node + graph.heads])):
                self.add_heads(layer, heads, x)
        elif kind == MLP_OUT and self._listed[node := graph.first_head(layer) + graph.heads]:
            self.add_stream(node, layer, x)

    def mix(
        self, stage: int, first: int, stop: int, only: Bool[np.ndarray, "d s"] | None = None
    ) -> Offsets | None:
        """With `only`, of some of the edges in the stage's block of weights."""
        read = self.plan.reads[stage]
        start, end = map(int, self.plan.sources[read.columns].searchsorted((first, stop)))
        if start == end:
            return None
        weights = read.weights if only is None else read.weights * upload(only, read.weights.device)
        if end - start < len(read.columns):
            weights = weights[:, start:end]
        return self.table.mix(weights, slice(start, end) if read.slots is None else read.slots[start:end])


class Rerouting:
    """The `Wiring` of one run with these patches. In the stages `opened`, every destination is its own.

    With `rest`, a destination starts from that run's stream, and not from the present one.
    """

    def __init__(
        self,
        graph: Graph,
        edited: Edited,
        patches: Sequence[Patch],
        *,
        opened: Collection[int] = (),
        rest: Trace | None = None,
    ) -> None:
        self.graph, self.edited, self.patches, self.opened, self.rest = graph, edited, patches, opened, rest
        self._sums = {(layer, BEFORE + kind): (layer, kind) for layer, kind in edited.edits.sums}
        self._crossings: list[Crossing] = []
        self.needed: set[int] | None = None
        if rest is not None:
            sources = np.concatenate([patch.plan.sources for patch in patches])
            layers, places = np.divmod(sources[sources > 0] - 1, graph.heads + 1)
            self.needed = set((2 * layers + (places == graph.heads)).tolist())

    def note(self, layer: int, kind: str, x: Tensor) -> None:
        if point := self._sums.get((layer, kind)):
            self._crossings.append(Crossing.at(self.graph, self.edited, point, x))
        for patch in self.patches:
            patch.note(layer, kind, x)

    def inputs(self, stage: int, stream: Stream) -> tuple[Stream, Own | None]:
        if self.rest is not None:
            layer, is_mlp = divmod(stage, 2)
            stream = (
                self.rest.middle(layer) if is_mlp and not self.graph.parallel else self.rest.streams[layer]
            )
        if not len(destinations := self.destinations(stage)):
            return stream, None
        offsets = self._offsets(stage, destinations)
        return stream, Own(
            destinations, stream.new_zeros(len(destinations), 1, 1, 1) if offsets is None else offsets
        )

    def destinations(self, stage: int) -> Int[np.ndarray, " destination"]:
        if stage in self.opened:
            return np.arange(self.graph.stages[stage].destinations)
        listed = [patch.plan.reads[stage].destinations for patch in self.patches if stage in patch.plan.reads]
        return listed[0] if len(listed) == 1 else np.unique(np.concatenate([np.arange(0), *listed]))

    def _offsets(self, stage: int, destinations: np.ndarray) -> Offsets | None:
        patches = [patch for patch in self.patches if stage in patch.plan.reads]

        def gathered(parts: list[Offsets | None]) -> Offsets | None:
            total = None
            for patch, part in zip(patches, parts, strict=True):
                if part is not None and len(part) < len(destinations):
                    rows = upload(
                        destinations.searchsorted(patch.plan.reads[stage].destinations), part.device
                    )
                    part = part.new_zeros(len(destinations), *part.shape[1:]).index_copy(0, rows, part)
                total = plus(total, part)
            return total

        def mixed(first: int, stop: int) -> Offsets | None:
            return gathered([patch.mix(stage, first, stop) for patch in patches])

        def carried(crossing: Crossing, offsets: Offsets | None) -> Offsets | None:
            return None if offsets is None else torch.stack([crossing.carry(each) for each in offsets])

        total, done, sources = None, 0, self.graph.stages[stage].sources
        for crossing in (each for each in self._crossings if each.stop <= sources):
            if crossing.first:
                heads = carried(crossing, mixed(crossing.first, crossing.stop))
                total = plus(plus(total, mixed(done, crossing.first)), heads)
            else:
                total = carried(crossing, plus(total, mixed(done, crossing.stop)))
            total, done = (
                plus(total, gathered([patch.joins(stage, crossing) for patch in patches])),
                crossing.stop,
            )
        return plus(total, mixed(done, sources))


def plus(first: Offsets | None, second: Offsets | None) -> Offsets | None:
    return second if first is None else first if second is None else first + second.to(first.device)


Means = Float[Tensor, "source width"]


@dataclass(frozen=True, eq=False, kw_only=True)
class Cut(EdgeEdit):
    """The first `skip` positions pass untouched, and then so does every structural token."""

    graph: Graph
    edges: Edges
    means: Means | None
    skip: int

    @property
    def description(self) -> str:
        count = f"{len(self.edges):,} edge{'s' * (len(self.edges) != 1)}"
        return f"{'zero' if self.means is None else 'mean'} ablation of {count}"

    @staticmethod
    def merged(edits: Sequence["Cut"]) -> "Cuts":
        return Cuts(edits)


class Cuts:
    """Nested cuts. An edge that several of them hold belongs to the innermost."""

    def __init__(self, cuts: Sequence[Cut]) -> None:
        self.cuts, self.graph = cuts, cuts[0].graph
        self._owners = np.full(len(self.graph), -1, dtype=np.int16)
        for number, cut in enumerate(cuts):
            self._owners[cut.edges] = number
        self._plans: dict[torch.device, list[PatchPlan]] = {}

    def plans(self, device: torch.device) -> list[PatchPlan]:
        if device not in self._plans:
            owned = [np.flatnonzero(self._owners == number) for number in range(len(self.cuts))]
            with torch.inference_mode(False):  # a later call may want gradients
                self._plans[device] = [
                    PatchPlan.sparse(
                        self.graph, edges, torch.ones(len(edges), device=device), replaces_rest=False
                    )
                    for edges in owned
                ]
        return self._plans[device]

    def patches(self, anatomy: Anatomy, edited: Edited) -> list[Patch]:
        plans = zip(self.plans(anatomy.device), self.cuts, strict=True)
        return [_Ablated(plan, anatomy, cut, edited.place) for plan, cut in plans]

    def wiring(self, anatomy: Anatomy, edited: Edited) -> Rerouting:
        return Rerouting(self.graph, edited, self.patches(anatomy, edited))

    def left(
        self, edges: np.ndarray, place: Place
    ) -> Iterator[tuple[Bool[np.ndarray, "*edge"], Bool[Tensor, "batch position"]]]:
        """For each cut, which of `edges` it holds, and the tokens at which those still carry their source."""
        for number, cut in enumerate(self.cuts):
            if (held := self._owners[edges] == number).any():
                yield held, ~place.chosen(None, cut.skip, place.positions.device)


class _Ablated(TablePatch):
    def __init__(self, plan: PatchPlan, anatomy: Anatomy, cut: Cut, place: Place) -> None:
        super().__init__(plan, anatomy, anatomy.final_norm.gain.dtype)
        self._cut, self._place = cut, place

    def add_stream(self, node: int, layer: int, output: Stream) -> None:
        means, output = self._cut.means, wide(output)
        difference = -output if means is None else means[node].to(output.device) - output
        chosen = self._place.chosen(None, self._cut.skip, output.device)
        self.table.add_stream(difference.where(chosen[..., None], 0))

    def add_heads(self, layer: int, heads: np.ndarray, z: Heads) -> None:
        weights = self.anatomy.blocks[layer].head_weights(self.anatomy.heads)
        for head in heads.tolist():
            output = linear(z[:, :, head].to(weights.dtype), weights[head])
            self.add_stream(self.plan.graph.first_head(layer) + head, layer, output)
