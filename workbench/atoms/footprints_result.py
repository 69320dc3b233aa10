"""The result of measuring atoms' footprints."""

import numpy as np
import pandas as pd

from workbench.atoms.alignment_result import MOST_SHOWN
from workbench.errors import WorkbenchError
from workbench.result import Result, result
from workbench.results.columns import Columns
from workbench.results.intervals import Estimate
from workbench.show.charts import dots, heatmap, legend, name_rows, spans
from workbench.show.figures import BLUE, PALETTE, Figure, literal, subplots
from workbench.show.page import Block, Picture, Table

LINEAR_NOTE = (
    "Under a linear read-out an atom's footprint is a multiple of its own activation, so ESF80 shows how "
    "sparse the atom is and nothing about what the network does with it. Study an earlier layer for that."
)
_MOST_FIELDS = 8


@result("atom-footprints", "Footprints of atoms")
class Footprints(Result):
    """How local each atom's effect is, beside its controls.

    `chosen[target]` lists the indices that were ablated, by basis and under "matched". `fields` is
    [target, basis, point]: the size of the change in the read-out, in the order of `chosen` and `bases`.

    `to_frame()` has a row for each target and control. `advantage` is the control's ESF80 less the atom's.
    """

    table: pd.DataFrame
    chosen: dict[str, dict[str, list[int]]]
    bases: tuple[str, ...]
    fields: np.ndarray
    grid: tuple[int, ...] | None

    _schema = (
        Columns(
            "table",
            keys="target atom control",
            main="advantage",
            measures="esf80 own_esf80 linear mean_change controls control_esf80 ratio",
        ),
    )

    def plot(self) -> Figure:
        """ESF80 of each atom, with its interval, and of its controls."""
        atoms = self.table.drop_duplicates("target").head(MOST_SHOWN)
        figure, axes = subplots(size=(7, 1.4 + 0.32 * len(atoms)))
        dots(axes, spans(atoms, "esf80"), BLUE, "atom, 95% interval")
        for at, (control, rows) in enumerate(self.table.groupby("control", sort=False)):
            found = rows["control_esf80"].head(MOST_SHOWN)
            dots(axes, found, PALETTE[1 + at % 5], literal(control), "s^Dv<"[at % 5])
        name_rows(axes, atoms["target"], "ESF80: share of points that holds 80% of the change", limit=24)
        axes.set_xlim(0, 0.82)
        legend(figure)
        return figure

    def plot_fields(self) -> Figure:
        """The footprints of the first eight targets on a two-dimensional grid, each on its own scale."""
        if self.grid is None:
            raise WorkbenchError("Only footprints measured with grid=(rows, columns) can be drawn as fields.")
        names = list(self.chosen)[:_MOST_FIELDS]
        size = (0.6 + 2.2 * len(self.bases), 0.4 + 1.4 * len(names))
        figure, grid = subplots(len(names), len(self.bases), size=size, squeeze=False)
        for name, fields, row in zip(names, self.fields, grid, strict=False):
            row[0].set_ylabel(literal(name, 16))
            for basis, field, axes in zip(self.bases, fields, row, strict=True):
                heatmap(axes, field.reshape(self.grid), None, origin="lower")
                axes.set_title(f"{literal(basis)} {self.chosen[name][basis][0]}", fontsize=9)
                axes.set(xticks=[], yticks=[])
        return figure

    def _lines(self) -> list[str]:
        lines = []
        for name, rows in list(self.table.groupby("target", sort=False))[:MOST_SHOWN]:
            first = rows.iloc[0]
            subject = name if name == f"atom {first['atom']}" else f"{name}, atom {first['atom']}"
            own = Estimate.from_row(first, "esf80")
            against = ", ".join(
                f"{Estimate.from_row(row, 'advantage', ''):+.2f} over {row['control']}"
                for _, row in rows.iterrows()
            )
            measured = f"ESF80 {own:.3f}; advantage {against}" if np.isfinite(own.value) else "no effect"
            lines.append(f"{subject}: {measured}.")
        return [*lines, LINEAR_NOTE] if self.table["linear"].any() else lines

    def _blocks(self) -> list[Block]:
        fields = (
            [Picture(self.plot_fields(), "Size of the change, each on its own scale.", True)]
            if self.grid
            else []
        )
        columns = [
            "target",
            "atom",
            "esf80",
            "own_esf80",
            "control",
            "control_esf80",
            "advantage",
            "low",
            "high",
        ]
        caption = "A positive advantage means that the atom is more local than the control."
        return [Picture(self.plot()), *fields, Table(self.table[columns], caption)]
