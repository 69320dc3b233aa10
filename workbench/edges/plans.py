"""Which edges a patched pass replaces, and by how much, arranged by the stage that reads them."""

import hashlib
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from workbench.edges.graph import Edges, Graph
from workbench.kernels import upload


@dataclass(frozen=True)
class Read:
    """At one stage, each of `destinations` adds `weights` times the sources' differences to what it reads."""

    destinations: Int[np.ndarray, " destination"]
    columns: Int[np.ndarray, " source"]  # places among the plan's sources
    slots: Int[Tensor, " source"] | None  # the same on the device, unless they are the first few
    weights: Float[Tensor, "destination source"]


@dataclass(frozen=True)
class Plan:
    """A share for every edge: 0 reads the source's present output, and 1 its replacement.

    Most edges have one and the same share, so only the others are listed: every input starts from the
    present stream or, if `replaces_rest`, from the replacement stream.
    """

    graph: Graph
    sources: Int[np.ndarray, " source"]
    reads: dict[int, Read]
    replaces_rest: bool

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
        return total.hexdigest()[:16]

    def edges(self, stage: int) -> Int[np.ndarray, "destination source"]:
        """The edge of each of a stage's weights."""
        read, whole = self.reads[stage], self.graph.stages[stage]
        return whole.start + read.destinations[:, None] * whole.sources + self.sources[read.columns]

    def input_shares(self, stage: int) -> Float[Tensor, " destination"] | None:
        """The weights of the edges from the input, if a stage has any."""
        read = self.reads.get(stage)
        return None if read is None or self.sources[read.columns[0]] else read.weights[:, 0]

    def from_present(self, device: torch.device) -> "Plan":
        """The same shares, with every input starting from the present stream."""
        if not self.replaces_rest:
            return self
        shares = torch.ones(len(self.graph), device=device)
        for stage, read in self.reads.items():
            edges = upload(self.edges(stage).ravel(), device)
            shares = shares.to(read.weights).index_add(0, edges, read.weights.flatten())
        return Plan.dense(self.graph, shares)

    @classmethod
    def dense(cls, graph: Graph, shares: Float[Tensor, " edge"]) -> "Plan":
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
    ) -> "Plan":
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
    def removing(cls, graph: Graph, edges: Edges, device: torch.device) -> "Plan":
        """Replace these edges and no others."""
        if 2 * len(edges) > len(graph):
            return cls.keeping(graph, np.setdiff1d(np.arange(len(graph)), edges), device)
        return cls.sparse(graph, edges, torch.ones(len(edges), device=device), replaces_rest=False)

    @classmethod
    def keeping(cls, graph: Graph, edges: Edges, device: torch.device) -> "Plan":
        """Replace every edge but these."""
        if 2 * len(edges) > len(graph):
            return cls.removing(graph, np.setdiff1d(np.arange(len(graph)), edges), device)
        return cls.sparse(graph, edges, torch.zeros(len(edges), device=device), replaces_rest=True)
