"""How a model in the workbench compares with the same model in transformers."""

import numpy as np
import pandas as pd

from workbench.result import Columns, Result, result
from workbench.show.charts import BLUE, GREY, Figure, dots, legend, name_rows, subplots
from workbench.show.page import Block, Picture, Table

_SMALLEST = 1e-9  # on the chart


@result("conformance", "Conformance")
class Conformance(Result):
    """What `conformance` returns. `to_frame()` has a row for each check, with its error and its limit."""

    table: pd.DataFrame

    _schema = (Columns("table", keys="check", measures="limit passed", unjudged="error"),)

    @property
    def passed(self) -> bool:
        """Whether every check is within its limit."""
        return bool(self.table.passed.all())

    def plot(self) -> Figure:
        figure, axes = subplots(size=(7, 1.4 + 0.3 * len(self.table)))
        dots(axes, np.maximum(self.table.error, _SMALLEST), BLUE, "error")
        dots(axes, self.table.limit, GREY, "limit", "s")
        axes.set_xscale("log")
        name_rows(axes, self.table.check, "relative error", zero=False)
        legend(figure)
        return figure

    def _conclusion(self) -> str:
        verdict = f"fails {(~self.table.passed).sum()} of" if not self.passed else "passes all"
        return f"The workbench's run of this model {verdict} {len(self.table)} checks against transformers."

    def _lines(self) -> list[str]:
        if self.passed:
            checks, worst = ", ".join(self.table.check), self.table.error.max()
            return [
                f"It agrees with transformers in all checks ({checks}). The largest error is {worst:.1g}."
            ]
        return [
            f"It fails the check of {row.check}, by {row.error:.2g} (limit {row.limit:g}): {row.fault}."
            for row in self.table[~self.table.passed].itertuples()
        ]

    def _blocks(self) -> list[Block]:
        caption = (
            "On 12 random tokens. An error is a share of a row's standard deviation or, for edges, of the "
            "largest score."
        )
        return [Picture(self.plot()), Table(self.table, caption)]
