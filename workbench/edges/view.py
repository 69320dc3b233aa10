"""Scores by node, neuron or place in the prompt."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd

from workbench.result import Result
from workbench.results.intervals import Estimate
from workbench.show.page import Block, Picture, Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Breakdown(Result):
    """What `breakdown` returns.

    A pair that lacks a place counts as 0 there, so the places sum to the score.
    """

    kind = "breakdown"
    title = "Attribution breakdown"
    table: pd.DataFrame

    def to_frame(self) -> pd.DataFrame:
        """What was scored, its place if it has one, and score, low and high; in the model's order."""
        return self.table.copy()

    def plot(self, rows: int = 20) -> "Figure":
        """The `rows` largest items: as a heat map over places, or with their intervals."""
        from workbench.edges.charts import draw_estimates, draw_matrix

        item, *place = self.table.columns[:-3]
        if not place:
            top = self._largest(rows)
            return draw_estimates(
                {row[0]: Estimate(*row[1:]) for row in top.itertuples(index=False)}, "score"
            )
        grid = self.table.pivot_table("score", item, place[0], sort=False)
        return draw_matrix(
            grid[grid.index.isin(grid.abs().sum(axis=1).nlargest(rows).index)], "score", signed=True
        )

    def _largest(self, rows: int) -> pd.DataFrame:
        return self.table.loc[self.table.score.abs().nlargest(rows).index]

    def _lines(self) -> list[str]:
        options = self.provenance["options"]
        *names, score, low, high = self._largest(1).iloc[0]
        return [
            f"Estimates by {options['by']}, from {options['method']} on {options['pairs']:,} pairs. "
            f"The largest is {' at '.join(map(str, names))}: {Estimate(score, low, high)}."
        ]

    def _blocks(self) -> list[Block]:
        return [Picture(self.plot()), Table(self._largest(20), "The largest scores, with 95% intervals.")]
