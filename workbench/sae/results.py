"""How good a dictionary is on held-out data."""

import numpy as np
import pandas as pd

from workbench.errors import check_choice
from workbench.result import Columns, Result, result
from workbench.results.intervals import Estimate
from workbench.show.charts import BLUE, GREY, Figure, subplots
from workbench.show.page import Block, Picture, Table

DENSE = 0.1
MEANINGS = {
    "variance_explained": "1 - squared error / squares about the mean, pooled over rows",
    "l0": "active atoms a row",
    "dead": "share of atoms that never fire on this data",
    "dense": f"share of atoms that fire on over {DENSE:.0%} of rows",
    "output_recovered": "1 - squared change in the read-out when spliced / that with the mean state",
    "ce_recovered": "share of the loss from zeroing the site that the splice wins back",
    "ce_recovered_mean": "the same against the mean state, a stricter control",
    "kl": "KL divergence of the spliced model from the clean one, in nats a token",
    "ce_clean": "cross-entropy of the model, in nats a token",
    "ce_spliced": "with the reconstruction in place of the site",
    "ce_mean": "with the mean state in its place",
    "ce_zero": "with zero in its place",
    "seed_cosine": "mean cosine of a live atom with its nearest in another dictionary",
    "seed_cosine_random": "the same with as many random directions",
    "seed_shared": "share of live atoms with a match of cosine 0.9 or more",
}


@result("sae-evaluation", "SAE evaluation")
class SaeEvaluation(Result):
    """`evaluation["l0"]` is one measure with its interval. `density` is each atom's share of the rows.

    `held_out` is False for the data that the dictionary was trained on, and None where that is not known.
    """

    table: pd.DataFrame
    density: np.ndarray
    rows: int
    held_out: bool | None = None

    _schema = (Columns("table", keys="measure data", main="value"),)

    def __getitem__(self, measure: str) -> Estimate:
        check_choice("measure", measure, self.table["measure"].tolist())
        return Estimate.from_row(self.table.set_index("measure").loc[measure], "value", "")

    def to_frame(self) -> pd.DataFrame:
        """Columns measure, value, low and high; on training data, also a column `data` that says so."""
        return self.table.assign(**({"data": "training data"} if self.held_out is False else {}))

    @property
    def _rows(self) -> str:
        return {True: "held-out rows", False: "training rows", None: "rows"}[self.held_out]

    def plot(self) -> Figure:
        """How often the atoms fire."""
        figure, axes = subplots(size=(5.6, 2.8))
        live = self.density[self.density > 0]
        axes.hist(live, np.geomspace(0.9 / self.rows, 1.01, 30).tolist(), color=BLUE)
        axes.axvline(DENSE, color=GREY, linewidth=0.8, linestyle="--")
        dead = f"{len(self.density) - len(live):,} never fire"
        axes.set(
            xscale="log", xlabel=f"share of {self._rows} on which an atom fires ({dead})", ylabel="atoms"
        )
        return figure

    def _lines(self) -> list[str]:
        present = set(self.table["measure"])
        lines = [
            f"On {self.rows:,} {self._rows} the dictionary explains {self['variance_explained']:.1%} of the "
            f"variance, with {self['l0']:.1f} atoms active a row. {self['dead'].value:.1%} of its atoms "
            f"never fire, and {self['dense'].value:.1%} are dense."
        ]
        if "kl" in present:
            lines.append(
                f"Spliced in, it takes the loss from {self['ce_clean'].value:.3f} to "
                f"{self['ce_spliced'].value:.3f} nats, with a KL divergence of {self['kl']:.3f}. That "
                f"recovers {self['ce_recovered']:.1%} of the loss from zeroing the site, and "
                f"{self['ce_recovered_mean']:.1%} of that from its mean."
            )
        if "output_recovered" in present:
            lines.append(
                f"Spliced in, it undoes {self['output_recovered']:.1%} of the squared change in the read-out "
                "that the mean state would cause."
            )
        if "seed_cosine" in present:
            lines.append(
                f"An atom's nearest in another dictionary has a cosine of {self['seed_cosine']:.2f}, against "
                f"{self['seed_cosine_random'].value:.2f} among random directions; {self['seed_shared']:.1%} "
                "reach 0.9."
            )
        return lines

    def _blocks(self) -> list[Block]:
        explained = self.to_frame().assign(meaning=self.table["measure"].map(MEANINGS))
        return [
            Table(explained, "With 95% intervals."),
            Picture(self.plot(), "Atoms right of the line are dense."),
        ]
