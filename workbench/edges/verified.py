"""A top k that real patching has confirmed."""

from typing import Any

import numpy as np
import pandas as pd

from workbench.edges.charts import FALL
from workbench.edges.circuit import Circuit
from workbench.edges.diagram import circuit_diagram
from workbench.edges.graph import Graph
from workbench.result import Result, result
from workbench.results.columns import Columns
from workbench.show.charts import dots, legend, name_rows, spans
from workbench.show.figures import BLUE, GREEN, GREY, INK, Figure, subplots
from workbench.show.page import Block, Picture, Table


@result("verified-top", "Verified top edges")
class VerifiedTop(Result):
    """`unexamined` has a row for each random group of the other edges, with the effect that the scores
    `missed`. `cost` is the share of exhaustive patching's (edge, pair) runs that the halving took.

    `to_frame()` has exact effects, largest first. The data allow each edge any rank from `best_rank` to
    `worst_rank`.
    """

    graph: Graph
    table: pd.DataFrame
    unexamined: pd.DataFrame
    cost: float
    prompts: np.ndarray | None = None  # hashes of the prompts that selected the edges

    _schema = (
        Columns(
            "table",
            keys="edge",
            main="score",
            measures="best_rank worst_rank estimate estimated_rank held_out",
        ),
        Columns("unexamined", main="missed", measures="edges effect predicted"),
    )
    _unmeasured = ("graph", "prompts")

    @property
    def circuit(self) -> Circuit:
        """These edges, unpruned."""
        return Circuit(
            provenance=self.provenance,
            graph=self.graph,
            edges=self.graph.index(self.table.edge),
            score=self.table.score.to_numpy(),
            margin=(self.table.high - self.table.score).to_numpy(),
            prompts=self.prompts,
        )

    def plot(self) -> Figure:
        table = self.table[:60]
        figure, (left, right) = subplots(
            1, 2, size=(9, 1.2 + 0.24 * len(table)), sharey=True, width_ratios=(2, 1)
        )
        dots(left, spans(table, "score", ""), BLUE, "exact effect", shift=-0.15 * ("held_out" in table))
        if "held_out" in table:
            dots(left, spans(table, "held_out"), GREEN, "held out", "s", shift=0.15)
        name_rows(left, table.edge, FALL)
        dots(right, [np.arange(len(table)) + 1, table.best_rank, table.worst_rank], INK)
        name_rows(right, table.edge, "ranks that the data allow", zero=False)
        right.axvline(len(self.table) + 0.5, color=GREY, lw=0.8, ls="--")
        legend(figure)
        return figure

    def _headline(self) -> dict[str, Any]:
        return {"edges": len(self.table)} | super()._headline()

    def _lines(self) -> list[str]:
        table, options, rest = self.table, self.provenance["options"], self.unexamined
        k = len(table)
        # A gap is a place that no edge above could fall below, and no edge below could rise above.
        gaps = [at for at in range(1, k) if table.worst_rank[:at].max() <= at < table.best_rank[at:].min()]
        ties = [f"{a + 1}-{b}" for a, b in zip([0, *gaps], [*gaps, k], strict=True) if b - a > 1]
        lines = [
            f"The top {k} of {options['candidates']:,} candidates by exact effect, for {self.cost:.0%} of "
            f"the runs of patching them all. {int((table.estimated_rank <= k).sum())} were in "
            f"{options['ranked_by']}'s top {k}.",
            f"{int((table.worst_rank <= k).sum())} are in the top {k} beyond the 95% margin of each "
            "comparison. "
            + (
                f"The data cannot fully order ranks {', '.join(ties)}."
                if ties
                else "The data separate all ranks."
            ),
        ]
        if len(rest):
            last = abs(table.score.iloc[-1])
            hidden = int(((rest.low > last) | (rest.high < -last)).sum())
            verdict = "These pairs cannot tell whether a stronger edge lies there."
            if hidden:
                verdict = f"In {hidden} groups it is clearly more, so a stronger edge may lie there."
            elif ((rest.low > -last) & (rest.high < last)).all():
                verdict = "In every group it is clearly less, so a stronger edge is unlikely to lie there."
            lines.append(
                f"The other {rest.edges.sum():,} edges were patched in {len(rest)} random groups. The "
                f"largest effect that the scores missed is {rest.missed.abs().max():.2g}, against "
                f"{last:.2g} for rank {k}. {verdict}"
            )
        return lines

    def _blocks(self) -> list[Block]:
        return [
            Picture(
                self.plot(),
                "Lines are 95% intervals. Comparisons of ranks are not corrected for their number.",
            ),
            Table(self.table),
            circuit_diagram(self.circuit, remark="Scores are exact effects."),
            Table(
                self.unexamined,
                "Random groups of the other edges. Effects of opposite sign can cancel in a group.",
            ),
        ]
