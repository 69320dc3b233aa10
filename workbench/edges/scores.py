"""Edge scores, and the circuits made from the best of them."""

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from workbench.edges.circuit import Circuit
from workbench.edges.diagram import MAX_EDGES, circuit_diagram
from workbench.edges.graph import Edges, Graph
from workbench.edges.ranking import largest, name_column, score_ends
from workbench.errors import WorkbenchError, check_choice, check_count, warn
from workbench.lineage import traced
from workbench.options import Natural
from workbench.result import Result, result
from workbench.results.columns import FRAME, Columns
from workbench.show.figures import Figure
from workbench.show.page import Block, Table


@result("edge-scores", "Edge scores")
class EdgeScores(Result):
    """A score for each of `edges` or, if that is None, for every edge of the graph in its order.

    `margin` is half the width of each score's 95% interval. `per_pair` has the same columns as `score`.
    """

    graph: Graph
    edges: Edges | None
    score: Float[np.ndarray, " edge"]
    margin: Float[np.ndarray, " edge"]
    per_pair: Float[np.ndarray, "pair edge"] | None = None
    groups: Int[np.ndarray, " pair"] | None = None
    prompts: np.ndarray | None = None  # hashes of the prompts that were scored

    _schema = (
        Columns(FRAME, keys="edge", main="score"),
        Columns("edges", keys="edge", measures="score margin"),
    )

    def __len__(self) -> int:
        return len(self.score)

    def __getitem__(self, edge: str) -> float:
        """One edge's score, by name."""
        found = np.flatnonzero(self.numbers == self.graph.index([edge])[0])
        if not len(found):
            raise WorkbenchError(f"The edge {edge!r} was not scored. Add it to edges=.")
        return float(self.score[found[0]])

    @property
    def numbers(self) -> Edges:
        return np.arange(len(self.graph)) if self.edges is None else self.edges

    @property
    def _ranking(self) -> str:
        return "signed" if self.provenance["options"].get("objective") == "maximise" else "absolute"

    def order(self, by: str | None = None) -> Int[np.ndarray, " edge"]:
        """Places in `score`, best first."""
        return self._best(len(self), by)

    def _best(self, n: int, by: str | None = None) -> Int[np.ndarray, " n"]:
        by = by or self._ranking
        check_choice("ranking", by, ("absolute", "signed"))
        return largest(np.abs(self.score) if by == "absolute" else self.score, n)

    @traced
    def top(self, n: Natural, *, by: str | None = None, prune: bool = True) -> Circuit:
        """The circuit of the `n` edges with the largest `absolute` or `signed` score.

        The default is `absolute`, except for scores that were learned to maximise the metric.
        Pruning then drops those that lie on no path from the input to the logits, so fewer may be left.
        """
        check_count("n", n, least=0)
        best = self._best(n, by)
        circuit = Circuit(
            provenance=self.provenance | {"selection": {"top": int(n), "by": by or self._ranking}},
            graph=self.graph,
            edges=self.numbers[best],
            score=self.score[best],
            margin=self.margin[best],
            prompts=self.prompts,
        )
        if prune and n and not circuit.connected:
            warn(
                f"The top {n} edges do not connect the input to the logits, so pruning leaves none. "
                "Take more edges, or pass prune=False."
            )
        return circuit.pruned() if prune else circuit

    def to_frame(self) -> pd.DataFrame:
        """Columns edge, score, low and high: largest absolute score first, or chosen edges in their order."""
        return self.rows(self.order() if self.edges is None else np.arange(len(self)))

    def rows(self, places: Int[np.ndarray, " edge"]) -> pd.DataFrame:
        score, margin = self.score[places], self.margin[places]
        names = name_column(self.graph, self.numbers[places])
        return pd.DataFrame({"edge": names, "score": score} | score_ends(self.provenance, score, margin))

    def plot(self, edges: int = 30) -> Figure:
        """A layered drawing of the strongest edges."""
        check_count("edges", edges)
        return self.top(100 * edges, prune=False).plot(edges)

    def _measured(self) -> dict[str, Any]:
        edges = {"edge": self.graph.names(self.numbers), "score": self.score, "margin": self.margin}
        return {"per_pair": self.per_pair, "edges": pd.DataFrame(edges)}

    def _lines(self) -> list[str]:
        options, best = self.provenance["options"], self.rows(self._best(1)).iloc[0]
        source = (
            f"{options['method']} on {options['pairs']:,} pairs" if "pairs" in options else options["method"]
        )
        return [
            f"{len(self):,} edges, scored by {source}. A positive score supports the behaviour.",
            f"The largest is {best.edge}, at {best.score:.3g}.",
        ]

    def _blocks(self) -> list[Block]:
        leaders = self.rows(self._best(20))
        if leaders.low.isna().all():
            table = Table(leaders[["edge", "score"]], "The largest scores. They have no intervals.")
        else:
            table = Table(leaders, "The largest scores, with 95% intervals over pairs.")
        return [circuit_diagram(self.top(MAX_EDGES, prune=False), total=len(self)), table]


def require_scores(scores: object, *, whole: bool = False) -> None:
    if not isinstance(scores, EdgeScores):
        raise WorkbenchError(f"Expected the scores that wb.attribute returns, not a {type(scores).__name__}.")
    if whole and not scores.score.any():
        raise WorkbenchError("Every score is 0, so they rank nothing. Score the edges with wb.attribute.")
    if whole and scores.edges is not None:
        raise WorkbenchError(
            "This needs a score for every edge. Use the method 'eap', 'eap-ig' or 'learned'."
        )
