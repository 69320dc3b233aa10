"""A set of edges."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from workbench.edges.drawing import draw_circuit
from workbench.edges.graph import Edges, Graph
from workbench.edges.ranking import name_column, score_ends
from workbench.lineage import traced
from workbench.result import Result, result
from workbench.results.columns import FRAME, Columns
from workbench.results.provenance import provenance
from workbench.show.figures import Figure
from workbench.show.page import Block, Table

if TYPE_CHECKING:
    from workbench.models.model import Model


@result("circuit", "Circuit")
class Circuit(Result):
    """Edges of one model, with their scores if they have any. Iterating gives their names."""

    graph: Graph
    edges: Edges
    score: Float[np.ndarray, " edge"] | None = None
    margin: Float[np.ndarray, " edge"] | None = None  # half the width of each score's 95% interval
    prompts: np.ndarray | None = None  # hashes of the prompts that selected the edges

    _schema = (
        Columns(FRAME, keys="edge source destination", main="score"),
        Columns("edges", keys="edge", measures="score margin"),
    )

    @classmethod
    def from_edges(cls, model: "Model", names: Iterable[str]) -> "Circuit":
        """The circuit of named edges, such as `m0->a3.h1<q>`. Nothing is pruned."""
        from workbench.models.given import as_model

        model = as_model(model)
        graph = Graph.of(model.anatomy)
        intact = {name: value for name, value in model.identity.items() if name != "edits"}
        record = provenance(intact, data=None, options={"method": "named edges"})
        return cls(provenance=record, graph=graph, edges=cls.unique(graph.index(names)))

    @staticmethod
    def unique(edges: Edges) -> Edges:
        return edges[np.sort(np.unique(edges, return_index=True)[1])]

    def __len__(self) -> int:
        return len(self.edges)

    def __iter__(self) -> Iterator[str]:
        return iter(self.graph.names(self.edges))

    @property
    def nodes(self) -> list[str]:
        """The nodes that the edges touch, in the order in which they run."""
        return list(self.graph.nodes[np.union1d(*self.graph.node_ends(self.edges))])

    @property
    def connected(self) -> bool:
        """Whether some path leads from the input to the logits."""
        return len(self.graph.prune(self.edges)) > 0

    def pruned(self) -> "Circuit":
        """Without the edges that lie on no path from the input to the logits."""
        kept = np.isin(self.edges, self.graph.prune(self.edges))
        score, margin = (None if values is None else values[kept] for values in (self.score, self.margin))
        return replace(self, edges=self.edges[kept], score=score, margin=margin)

    @traced
    def applied(
        self, model: "Model", *, replacement: str = "mean", texts: Any = None, skip: int = 1
    ) -> AbstractContextManager[Any]:
        """Ablate these edges in ordinary calls and in generation, for the length of a `with` block.

        Each carries its source's mean over `texts` (the built-in text by default), or `replacement="zero"`.
        The first `skip` positions and any BOS hold the model's attention sink, and pass untouched.
        """
        from workbench.edges.applied import ablated
        from workbench.models.given import model_to_edit

        return ablated(model_to_edit(model), self, replacement=replacement, texts=texts, skip=skip)

    def to_frame(self) -> pd.DataFrame:
        """Columns edge, source and destination and, where the edges have them, score, low and high."""
        sources, destinations = self.graph.node_ends(self.edges)
        nodes = pd.Series(self.graph.nodes.tolist()).array
        columns = {
            "edge": name_column(self.graph, self.edges),
            "source": nodes.take(sources),
            "destination": nodes.take(destinations),
        }
        return pd.DataFrame(columns | self._numbers())

    def _numbers(self) -> dict[str, np.ndarray]:
        if self.score is None:
            return {}
        if self.margin is None or np.isnan(self.margin).all():
            return {"score": self.score}
        return {"score": self.score} | score_ends(self.provenance, self.score, self.margin)

    def plot(self, edges: int = 30) -> Figure:
        """A layered drawing of up to `edges` edges: the strongest, and those that complete their paths."""
        return draw_circuit(self.graph, self.edges, self.score, edges)

    def _measured(self) -> dict[str, Any]:
        known = {name: part for name in ("score", "margin") if (part := getattr(self, name)) is not None}
        return {"edges": pd.DataFrame(known | {"edge": self.graph.names(self.edges)})}

    def _headline(self) -> dict[str, Any]:
        return {"edges": len(self)}

    def _lines(self) -> list[str]:
        path = "" if self.connected else " They do not connect the input to the logits."
        return [f"{len(self):,} of {len(self.graph):,} edges, between {len(self.nodes)} nodes.{path}"]

    def _blocks(self) -> list[Block]:
        from workbench.edges.diagram import circuit_diagram

        return [circuit_diagram(self), Table(self.to_frame(), limit=20)]
