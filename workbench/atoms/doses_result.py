"""A dose curve of atoms."""

from dataclasses import dataclass

import pandas as pd

from workbench.atoms.wording import movement
from workbench.result import Result
from workbench.results.intervals import Estimate
from workbench.show.figures import BLUE, GREY, Figure, literal, subplots


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class AtomDoses(Result):
    """At each dose: the metric's `value`, its fall (`effect`), and its fall under `random` atoms.

    `random` is the mean of the draws, and `random_strongest` the one that does most.
    """

    kind = "atom-doses"
    title = "Dose curve of atoms"

    table: pd.DataFrame
    metric: str

    def to_frame(self) -> pd.DataFrame:
        return self.table.copy()

    def plot(self) -> Figure:
        figure, axes = subplots(size=(5.6, 3.2))
        curves = {
            "the atoms": (BLUE, "effect", "low", "high"),
            "random atoms": (GREY, "random", "random_low", "random_high"),
        }
        dose = self.table["dose"]
        for label, (colour, *columns) in curves.items():
            value, low, high = (self.table[column] for column in columns)
            axes.plot(dose, value, "o-", color=colour, markersize=4, label=label)
            axes.fill_between(dose, low, high, color=colour, alpha=0.2, linewidth=0)
        steered = self.provenance["options"]["mode"] == "steer"
        axes.set_xlabel("amount of each direction added" if steered else "share of the atoms removed (alpha)")
        axes.set_ylabel(f"fall in the {literal(self.metric)}")
        axes.legend(frameon=False, fontsize=9)
        return figure

    def _lines(self) -> list[str]:
        options = self.provenance["options"]
        verb = "Steering with" if options["mode"] == "steer" else "Ablating"
        goal = ", towards their corrupted values" if options.get("replacement") == "counterfactual" else ""
        lines = [f"{verb} atoms {options['atoms']}{goal}."]
        for _, row in self.table.iloc[sorted({0, len(self.table) - 1})].iterrows():
            effect = Estimate(row["effect"], row["low"], row["high"])
            random = Estimate(row["random"], row["random_low"], row["random_high"])
            lines.append(f"A dose of {row['dose']:g} gives {movement(effect)} in the {self.metric}.")
            if pd.notna(random.value):
                lines[-1] += (
                    f" Random atoms give {movement(random)} on average, and the strongest of them moves it "
                    f"by {abs(row['random_strongest']):.3g}."
                )
        return lines
