"""The result of aligning atoms with concepts."""

import numpy as np
import pandas as pd

from workbench.result import Result, result
from workbench.results.columns import Columns
from workbench.results.intervals import Estimate
from workbench.show.charts import bars, dots, legend, name_rows, spans
from workbench.show.figures import BLUE, GREY, INK, Figure, subplots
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
