"""The result of measuring atoms' footprints."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from workbench.atoms.alignment_result import MOST_SHOWN
from workbench.errors import WorkbenchError
from workbench.result import Result
from workbench.results.intervals import Estimate
from workbench.show.figures import BLUE, PALETTE, Figure, literal, subplots
from workbench.show.page import Block, Picture, Table

LINEAR_NOTE = (
    "Under a linear read-out an atom's footprint is a multiple of its own activation, so ESF80 shows how "
    "sparse the atom is and nothing about what the network does with it. Study an earlier layer for that."
)
_MOST_FIELDS = 8


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Footprints(Result):
    """How local each atom's effect is, beside its controls.

    `chosen[target]` lists the indices that were ablated, by basis and under "matched". `fields` is
    [target, basis, point]: the size of the change in the read-out, in the order of `chosen` and `bases`.
    """

    kind = "atom-footprints"
    title = "Footprints of atoms"
    table: pd.DataFrame
    chosen: dict[str, dict[str, list[int]]]
    bases: tuple[str, ...]
    fields: np.ndarray
    grid: tuple[int, ...] | None

    def to_frame(self) -> pd.DataFrame:
        """A row for each target and control. `advantage` is the control's ESF80 less the atom's."""
        return self.table.copy()

    def plot(self) -> Figure:
        """ESF80 of each atom, with its interval, and of its controls."""
        atoms = self.table.drop_duplicates("target").head(MOST_SHOWN)
        figure, axes = subplots(size=(7, 1.4 + 0.32 * len(atoms)))
        at = np.arange(len(atoms))
        axes.hlines(at, atoms["esf80_low"], atoms["esf80_high"], color=BLUE)
        axes.plot(atoms["esf80"], at, "o", color=BLUE, label="atom, 95% interval")
        for number, (control, rows) in enumerate(self.table.groupby("control", sort=False)):
            style = {
                "marker": "s^Dv<"[number % 5],
                "color": PALETTE[1 + number % 5],
                "label": literal(control),
            }
            axes.plot(rows["control_esf80"].head(MOST_SHOWN), at, linestyle="", fillstyle="none", **style)
        axes.set_yticks(at, [literal(name, 24) for name in atoms["target"]])
        axes.set(xlabel="ESF80: share of points that holds 80% of the change", xlim=(0, 0.82))
        axes.set_ylim(len(atoms) - 0.5, -0.5)
        figure.legend(loc="outside upper center", ncols=4, frameon=False, fontsize=9)
        return figure

    def plot_fields(self) -> Figure:
        """The footprints of the first eight targets on a two-dimensional grid, each on its own scale."""
        if self.grid is None:
            raise WorkbenchError("Only footprints measured with grid=(rows, columns) can be drawn as fields.")
        names = list(self.chosen)[:_MOST_FIELDS]
        size = (0.6 + 2.2 * len(self.bases), 0.4 + 1.4 * len(names))
        figure, panels = subplots(len(names), len(self.bases), size=size, squeeze=False)
        for name, fields, row in zip(names, self.fields, panels, strict=False):
            row[0].set_ylabel(literal(name, 16))
            for basis, field, axes in zip(self.bases, fields, row, strict=True):
                axes.imshow(field.reshape(self.grid), cmap="Blues", vmin=0, origin="lower", aspect="auto")
                axes.set_title(f"{literal(basis)} {self.chosen[name][basis][0]}", fontsize=9)
                axes.set(xticks=[], yticks=[])
        return figure

    def _lines(self) -> list[str]:
        lines = []
        for name, rows in list(self.table.groupby("target", sort=False))[:MOST_SHOWN]:
            first = rows.iloc[0]
            subject = name if name == f"atom {first['atom']}" else f"{name}, atom {first['atom']}"
            own = Estimate(first["esf80"], first["esf80_low"], first["esf80_high"])
            against = ", ".join(
                f"{Estimate(row.advantage, row.low, row.high):+.2f} over {row.control}"
                for row in rows.itertuples()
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
