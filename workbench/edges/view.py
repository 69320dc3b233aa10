"""Scores by node, neuron or place in the prompt."""

import pandas as pd

from workbench.edges.charts import draw_estimates, draw_matrix
from workbench.result import Result, result
from workbench.results.columns import Columns
from workbench.results.intervals import Estimate
from workbench.show.figures import Figure
from workbench.show.page import Block, Picture, Table


@result("breakdown", "Attribution breakdown")
class Breakdown(Result):
    """What `breakdown` returns.

    A pair that lacks a place counts as 0 there, so the places sum to the score.

    `to_frame()` has what was scored, its place if it has one, and score, low and high; in the model's order.
    """

    table: pd.DataFrame

    _schema = (Columns("table", keys="node edge neuron position span", titled="neuron", main="score"),)

    def plot(self, rows: int = 20) -> Figure:
        """The `rows` largest items: as a heat map over places, or with their intervals."""
        item, *place = self._schema[0].key_columns(self.table)
        if not place:
            top = {
                row[item]: Estimate.from_row(row, "score", "") for _, row in self._largest(rows).iterrows()
            }
            return draw_estimates(top, "score")
        grid = self.table.pivot_table("score", item, place[0], sort=False)
        return draw_matrix(
            grid[grid.index.isin(grid.abs().sum(axis=1).nlargest(rows).index)], "score", signed=True
        )

    def _largest(self, rows: int) -> pd.DataFrame:
        return self.table.loc[self.table.score.abs().nlargest(rows).index]

    def _lines(self) -> list[str]:
        options = self.provenance["options"]
        best = self._largest(1).iloc[0]
        place = " at ".join(str(best[key]) for key in self._schema[0].key_columns(self.table))
        return [
            f"Estimates by {options['by']}, from {options['method']} on {options['pairs']:,} pairs. "
            f"The largest is {place}: {Estimate.from_row(best, 'score', '')}."
        ]

    def _blocks(self) -> list[Block]:
        return [Picture(self.plot()), Table(self._largest(20), "The largest scores, with 95% intervals.")]
