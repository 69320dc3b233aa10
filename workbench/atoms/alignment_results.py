"""Which atoms track a concept, and where their ablation changes the output."""

import numpy as np
import pandas as pd

from workbench.errors import WorkbenchError
from workbench.result import Columns, Result, result
from workbench.results.intervals import Estimate
from workbench.show.charts import (
    BLUE,
    GREY,
    INK,
    PALETTE,
    Figure,
    bars,
    dots,
    heatmap,
    legend,
    literal,
    name_rows,
    spans,
    subplots,
)
from workbench.show.page import Block, Heading, Picture, Table

LEADER_COLUMNS = ["concept", "atom", "r", "low", "high", "r_chosen", "r_all", "null", "p"]
PAIR_COLUMNS = [
    *("concept", "positive", "negative", "r2_best", "r2_pair", "gain", "low", "high"),
    *("r2_random", "random_gain", "partner_gain", "p"),
]
MOST_SHOWN = 30  # concepts or atoms in a summary or a figure; the tables hold all


@result("atom-alignment", "Atoms and concepts")
class Alignment(Result):
    """The leading atoms of each concept, and its bilateral pair.

    `correlations` is [concept, atom] over all rows, with 0 for an atom that never varies. `null_maxima` is
    [concept, permutation]: the largest |r| of any atom with the rearranged concept.

    `to_frame()` has the leading atoms of each concept. `r`, `low` and `high` are for the held-out half,
    `r_chosen` for the half that chose the atom, and `r_all` for all rows. `null` and `p` go with `r_all`.
    """

    concepts: tuple[str, ...]
    leaders: pd.DataFrame
    pairs: pd.DataFrame
    correlations: np.ndarray
    null_maxima: np.ndarray
    null: str
    rows: int

    _schema = (
        Columns("leaders", keys="concept atom", main="r", measures="r_chosen r_all null p"),
        Columns(
            "pairs", keys="concept", main="gain", measures="positive negative r2_* random_gain partner_gain p"
        ),
    )

    def best(self) -> pd.DataFrame:
        """The first row of `to_frame()` for each concept."""
        return self.leaders.drop_duplicates("concept").reset_index(drop=True)

    def plot(self) -> Figure:
        """Each concept's best atom against what the best atom reaches by chance."""
        best = self.best().head(MOST_SHOWN)
        figure, axes = subplots(size=(7, 1.4 + 0.32 * len(best)))
        bars(axes, best["null"], GREY, alpha=0.35, label="95% of the null's maximum")
        held_out = np.sign(best["r_chosen"].to_numpy()) * spans(best, "r", "")
        dots(axes, held_out, BLUE, "held-out rows, 95% interval")
        dots(axes, best["r_all"].abs(), INK, "all rows", "|")
        names = [f"{row.concept!s:.24}: atom {row.atom}" for row in best.itertuples()]
        name_rows(axes, names, "size of Pearson's r")
        axes.set_xlim(min(0, axes.get_xlim()[0]), 1.02)
        legend(figure)
        return figure

    def _conclusion(self) -> str:
        best = self.best()
        row = best.loc[best["r_chosen"].abs().fillna(0).idxmax()]
        return (
            f"An atom beats chance for {(best['p'] <= 0.05).sum()} of {len(best)} concepts, and the closest "
            f"match, atom {row['atom']} for {row['concept']}, has a held-out correlation of "
            f"{Estimate.from_row(row, 'r', ''):.2f}."
        )

    def _caveat(self) -> str:
        return "A correlation does not show that the network uses the atom. That takes an ablation."

    def _lines(self) -> list[str]:
        atoms, permutations = self.correlations.shape[1], self.null_maxima.shape[1]
        lines = [
            f"{atoms:,} atoms on {self.rows:,} rows, against the best atom under {permutations:,} "
            f"{self.null}."
        ]
        for row in self.best().head(MOST_SHOWN).itertuples():
            figures = f"(|r| {abs(row.r_all):.2f} against {row.null:.2f}, p = {row.p:.3g})"
            held_out = Estimate.from_row(row._asdict(), "r", "")
            verdict = f"{'beats' if row.p <= 0.05 else 'does not beat'} the null {figures}"
            lines.append(
                f"{row.concept}: atom {row.atom} has held-out r = {held_out:.2f} "
                f"and {'cannot be tested against this null' if np.isnan(row.p) else verdict}."
            )
        return lines

    def _blocks(self) -> list[Block]:
        return [
            Picture(self.plot()),
            Table(self.leaders, "p allows for the search over atoms, but not for testing several concepts."),
            Heading("Bilateral pairs"),
            Table(
                self.pairs.drop(columns="r2_best").round(3),
                "Held-out R² of the most positive and most negative atom together, and its gain over the "
                "better one. Beside it, medians for random pairs and for the better atom with a random "
                "partner; p is the share of random partners that gain as much. A concept whose atoms all "
                "have one sign has no pair.",
            ),
        ]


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

    def _conclusion(self) -> str:
        table, first = self.table, self.table.iloc[0]
        own, where = Estimate.from_row(first, "esf80"), "changes nothing"
        if np.isfinite(own.value):
            where = f"puts four fifths of its change into {own:.1%} of the points"
        return (
            f"The atoms act more locally than their controls in {(table['low'] > 0).sum()} of {len(table)} "
            f"comparisons, and ablating the first, atom {first['atom']}, {where}."
        )

    def _caveat(self) -> str:
        return LINEAR_NOTE if self.table["linear"].any() else ""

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
        columns = "target atom esf80 own_esf80 control control_esf80 advantage low high"
        caption = "A positive advantage means that the atom is more local than the control."
        return [Picture(self.plot()), *fields, Table(self.table[columns.split()], caption)]
