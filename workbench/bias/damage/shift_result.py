"""Each input's PNKA before and after a change to the model."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from workbench.result import Result
from workbench.results.intervals import CORRELATION, Estimate, mean_interval
from workbench.show.page import Block, Picture, Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RepresentationShift(Result):
    """A PNKA of 1 means that an input stands to all the others as it did before."""

    kind = "representation-shift"
    title = "Representation shift"
    table: pd.DataFrame

    def to_frame(self) -> pd.DataFrame:
        """A row for each input, the most moved first."""
        return self.table.copy()

    def by_group(self) -> pd.DataFrame:
        """Each group's mean PNKA with a 95% interval over its inputs, and the control's if there is one."""
        rows = []
        for group, part in self.table.groupby("group"):
            row = {"group": group, "inputs": len(part)}
            for column, prefix in (("pnka", ""), ("control", "control_")):
                if column in part:
                    found = mean_interval(part[column].to_numpy(), part["input"].to_numpy(), CORRELATION)
                    row |= {
                        column: found.value,
                        f"{prefix}low": found.low,
                        f"{prefix}high": found.high,
                    }
            rows.append(row)
        return pd.DataFrame(rows).sort_values("pnka", ignore_index=True)

    def plot(self, inputs: int = 20) -> "Figure":
        """The most moved inputs, beside the spread within each group."""
        from workbench.show.figures import GREY, PALETTE, literal, subplots

        figure, (left, right) = subplots(1, 2, size=(8, 4.2))
        groups, top = list(self.by_group()["group"]), self.table.head(inputs)
        colours = {group: PALETTE[number % len(PALETTE)] for number, group in enumerate(groups)}
        left.barh(range(len(top)), 1 - top["pnka"], color=[colours[group] for group in top["group"]])
        if "control" in top:
            left.plot(1 - top["control"], range(len(top)), "|", color="black", label="control")
            left.legend(frameon=False, fontsize=9, loc="lower right")
        left.set_yticks(range(len(top)), [literal(text, 28) for text in top["input"]])
        jitter = np.random.default_rng(0)
        for place, group in enumerate(groups):
            moved = 1 - self.table["pnka"][self.table["group"] == group]
            heights = place + jitter.uniform(-0.25, 0.25, len(moved))
            right.scatter(moved, heights, s=9, alpha=0.6, color=colours[group], rasterized=len(moved) > 2000)
            right.vlines(moved.mean(), place - 0.35, place + 0.35, color=GREY)
        right.set_yticks(range(len(groups)), [literal(group, 20) for group in groups])
        for axes in (left, right):
            axes.invert_yaxis()
            axes.set_xlabel("movement (1 - PNKA)")
        return figure

    def _lines(self) -> list[str]:
        top = ", ".join(
            f"{row['input'][:40]!r} ({row['pnka']:.3f})" for row in self.table.head(5).to_dict("records")
        )
        lines = [f"Of {len(self.table):,} inputs, these moved most (PNKA; 1 is unmoved): {top}."]
        for row in self.by_group().head(10).to_dict("records"):
            line = f"{row['group']}: mean PNKA {Estimate(row['pnka'], row['low'], row['high']):.3f}"
            if "control" in row:
                control = Estimate(row["control"], row["control_low"], row["control_high"])
                line += f", against {control:.3f} for the control"
            lines.append(line + ".")
        return lines

    def _blocks(self) -> list[Block]:
        return [Picture(self.plot()), Table(self.by_group()), Table(self.table, limit=30)]
