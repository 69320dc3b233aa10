"""Each input's PNKA before and after a change to the model."""

import numpy as np
import pandas as pd

from workbench.result import Result, result
from workbench.results.columns import Columns
from workbench.results.intervals import CORRELATION, Estimate, mean_interval
from workbench.show.charts import bars, dots, legend, name_rows
from workbench.show.figures import GREY, INK, PALETTE, Figure, subplots
from workbench.show.page import Block, Picture, Table


@result("representation-shift", "Representation shift")
class RepresentationShift(Result):
    """A PNKA of 1 means that an input stands to all the others as it did before.

    `to_frame()` has a row for each input, the most moved first.
    """

    table: pd.DataFrame

    _schema = (Columns("table", keys="input group", measures="pnka control"),)

    def by_group(self) -> pd.DataFrame:
        """Each group's mean PNKA with a 95% interval over its inputs, and the control's if there is one."""
        rows = []
        for group, part in self.table.groupby("group"):
            row = {"group": group, "inputs": len(part)}
            for column, prefix in (("pnka", ""), ("control", "control_")):
                if column in part:
                    found = mean_interval(part[column].to_numpy(), part["input"].to_numpy(), CORRELATION)
                    row |= found.cells(column, prefix)
            rows.append(row)
        return pd.DataFrame(rows).sort_values("pnka", ignore_index=True)

    def plot(self, inputs: int = 20) -> Figure:
        """The most moved inputs, beside the spread within each group."""
        figure, (left, right) = subplots(1, 2, size=(8, 4.2))
        groups, top = list(self.by_group()["group"]), self.table.head(inputs)
        colours = {group: PALETTE[number % len(PALETTE)] for number, group in enumerate(groups)}
        bars(left, 1 - top["pnka"], [colours[group] for group in top["group"]])
        if "control" in top:
            dots(left, 1 - top["control"], INK, "control", "|")
            legend(left)
        jitter = np.random.default_rng(0)
        for place, group in enumerate(groups):
            moved = 1 - self.table["pnka"][self.table["group"] == group]
            heights = place + jitter.uniform(-0.25, 0.25, len(moved))
            right.scatter(moved, heights, s=9, alpha=0.6, color=colours[group], rasterized=len(moved) > 2000)
            right.vlines(moved.mean(), place - 0.35, place + 0.35, color=GREY)
        for axes, names in ((left, top["input"]), (right, groups)):
            name_rows(axes, names, "movement (1 - PNKA)", zero=False, limit=28)
            axes.locator_params(axis="x", nbins=3)
        return figure

    def _lines(self) -> list[str]:
        top = ", ".join(
            f"{row['input'][:40]!r} ({row['pnka']:.3f})" for row in self.table.head(5).to_dict("records")
        )
        lines = [f"Of {len(self.table):,} inputs, these moved most (PNKA; 1 is unmoved): {top}."]
        for row in self.by_group().head(10).to_dict("records"):
            line = f"{row['group']}: mean PNKA {Estimate.from_row(row, 'pnka', ''):.3f}"
            if "control" in row:
                line += f", against {Estimate.from_row(row, 'control'):.3f} for the control"
            lines.append(line + ".")
        return lines

    def _blocks(self) -> list[Block]:
        return [Picture(self.plot()), Table(self.by_group()), Table(self.table, limit=30)]
