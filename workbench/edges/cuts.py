"""Edges cut out of a model, as an edit: each carries its source's mean output, or zero."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from workbench.edges.graph import Edges, Graph
from workbench.edges.plans import Plan
from workbench.edges.wiring import Patch, Rerouting, TablePatch
from workbench.kernels import linear
from workbench.models.anatomy import Anatomy, wide
from workbench.models.edits import EdgeEdit, Edited, Place
from workbench.models.token_batch import Heads, Stream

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
        self._plans: dict[torch.device, list[Plan]] = {}

    def plans(self, device: torch.device) -> list[Plan]:
        if device not in self._plans:
            owned = [np.flatnonzero(self._owners == number) for number in range(len(self.cuts))]
            with torch.inference_mode(False):  # a later call may want gradients
                self._plans[device] = [
                    Plan.sparse(self.graph, edges, torch.ones(len(edges), device=device), replaces_rest=False)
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
    def __init__(self, plan: Plan, anatomy: Anatomy, cut: Cut, place: Place) -> None:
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
