"""Where the edges and nodes of a circuit are drawn. The figure and the interactive view share this."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from workbench.edges.graph import Edges, Graph
from workbench.edges.layout import extend, place
from workbench.edges.ranking import largest

SIGNS = ("supports the behaviour", "opposes it")
FILLS = {"a": "#e3f0fa", "m": "#e4f4ec", "i": "#fff3d6", "l": "#fff3d6"}  # by a node's first letter
_OPTIMISED = 50  # the edges that the layout is searched for; the nodes of weaker ones are fitted in


def by_strength(edges: Edges, score: np.ndarray | None, n: int) -> Int[np.ndarray, " n"]:
    """Places of the `n` edges with the largest absolute scores or, with no scores, of the first `n`."""
    return np.arange(min(n, len(edges))) if score is None else largest(np.abs(score), n)


def arrange(
    graph: Graph, edges: Edges
) -> tuple[Int[np.ndarray, " node"], Int[np.ndarray, " node"], Int[np.ndarray, "edge 2"]]:
    """The nodes to draw, the row of each, and each edge's two places among them."""
    ends = np.stack(graph.node_ends(edges), 1)
    nodes = np.union1d([0, len(graph.nodes) - 1], ends).astype(int)
    is_mlp = (nodes % (graph.heads + 1) == 0) & (nodes > 0) & (not graph.parallel)
    rows = np.unique(2 * graph.node_layers[nodes] + is_mlp, return_inverse=True)[1]
    return nodes, rows, np.searchsorted(nodes, ends)


@dataclass(frozen=True)
class Sketch:
    """Some of a circuit's edges, strongest first, with a row and a column `x` for each of their nodes."""

    graph: Graph
    places: Int[np.ndarray, " edge"]  # in the circuit
    edges: Edges
    nodes: Int[np.ndarray, " node"]
    rows: Int[np.ndarray, " node"]
    links: Int[np.ndarray, "edge 2"]
    x: Float[np.ndarray, " node"]

    @classmethod
    def of(cls, graph: Graph, edges: Edges, places: Int[np.ndarray, " edge"]) -> "Sketch":
        first = places[:_OPTIMISED]
        nodes, rows, links = arrange(graph, edges[first])
        x = place(rows, np.unique(links, axis=0))
        return cls(graph, first, edges[first], nodes, rows, links, x).grown(edges, places)

    def grown(self, edges: Edges, places: Int[np.ndarray, " edge"]) -> "Sketch":
        """The sketch of `edges[places]`, which include this one's. Its nodes keep their columns."""
        nodes, rows, links = arrange(self.graph, edges[places])
        x = np.full(len(nodes), np.nan)
        x[np.searchsorted(nodes, self.nodes)] = self.x
        return Sketch(self.graph, places, edges[places], nodes, rows, links, extend(x, rows, links))
