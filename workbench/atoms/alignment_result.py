"""The result of aligning atoms with concepts."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from workbench.result import Result
from workbench.results.intervals import Estimate
from workbench.show.figures import BLUE, GREY, INK, Figure, literal, subplots
from workbench.show.page import Block, Heading, Picture, Table

LEADER_COLUMNS = ["concept", "atom", "r", "low", "high", "r_chosen", "r_all", "null", "p"]
PAIR_COLUMNS = [
    *("concept", "positive", "negative", "r2_best", "r2_pair", "gain", "low", "high"),
    *("r2_random", "random_gain", "partner_gain", "p"),
]
MOST_SHOWN = 30  # concepts or atoms in a summary or a figure; the tables hold all


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Alignment(Result):
    """The leading atoms of each concept, and its bilateral pair.

    `correlations` is [concept, atom] over all rows, with 0 for an atom that never varies. `null_maxima` is
    [concept, permutation]: the largest |r| of any atom with the rearranged concept.
    """

    kind = "atom-alignment"
    title = "Atoms and concepts"
    concepts: tuple[str, ...]
    leaders: pd.DataFrame
    pairs: pd.DataFrame
    correlations: np.ndarray
    null_maxima: np.ndarray
    null: str
    rows: int

    def to_frame(self) -> pd.DataFrame:
        """The leading atoms of each concept.

        `r`, `low` and `high` are for the held-out half, `r_chosen` for the half that chose the atom, and
        `r_all` for all rows. `null` and `p` go with `r_all`.
        """
        return self.leaders.copy()

    def best(self) -> pd.DataFrame:
        """The first row of `to_frame()` for each concept."""
        return self.leaders.drop_duplicates("concept").reset_index(drop=True)

    def plot(self) -> Figure:
        """Each concept's best atom against what the best atom reaches by chance."""
        best = self.best().head(MOST_SHOWN)
        figure, axes = subplots(size=(7, 1.4 + 0.32 * len(best)))
        at, sign = np.arange(len(best)), np.sign(best["r_chosen"])
        axes.barh(at, best["null"], color=GREY, alpha=0.35, height=0.7, label="95% of the null's maximum")
        axes.hlines(at, sign * best["low"], sign * best["high"], color=BLUE)
        axes.plot(sign * best["r"], at, "o", color=BLUE, label="held-out rows, 95% interval")
        axes.plot(best["r_all"].abs(), at, "|", color=INK, markersize=12, label="all rows")
        axes.set_yticks(at, [f"{literal(row.concept, 24)}: atom {row.atom}" for row in best.itertuples()])
        axes.set(xlabel="size of Pearson's r", xlim=(min(0, axes.get_xlim()[0]), 1.02))
        axes.invert_yaxis()
        figure.legend(loc="outside upper center", ncols=3, frameon=False, fontsize=9)
        return figure

    def _lines(self) -> list[str]:
        atoms, permutations = self.correlations.shape[1], self.null_maxima.shape[1]
        lines = [
            f"{atoms:,} atoms on {self.rows:,} rows, against the best atom under {permutations:,} "
            f"{self.null}."
        ]
        for row in self.best().head(MOST_SHOWN).itertuples():
            figures = f"(|r| {abs(row.r_all):.2f} against {row.null:.2f}, p = {row.p:.3g})"
            verdict = f"{'beats' if row.p <= 0.05 else 'does not beat'} the null {figures}"
            lines.append(
                f"{row.concept}: atom {row.atom} has held-out r = {Estimate(row.r, row.low, row.high):.2f} "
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
