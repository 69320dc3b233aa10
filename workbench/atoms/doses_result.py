"""A dose curve of atoms."""

import pandas as pd

from workbench.atoms.wording import movement
from workbench.result import Result, result
from workbench.results.columns import Columns
from workbench.results.intervals import Estimate
from workbench.show.charts import band, legend, spans
from workbench.show.figures import BLUE, GREY, Figure, literal, subplots


@result("atom-doses", "Dose curve of atoms")
class AtomDoses(Result):
    """At each dose: the metric's `value`, its fall (`effect`), and its fall under `random` atoms.

    `random` is the mean of the draws, and `random_strongest` the one that does most.
    """

    table: pd.DataFrame
    metric: str

    _schema = (Columns("table", main="effect", measures="dose value random random_strongest"),)

    def plot(self) -> Figure:
        figure, axes = subplots(size=(5.6, 3.2))
        band(axes, self.table["dose"], spans(self.table, "effect", ""), BLUE, "the atoms")
        band(axes, self.table["dose"], spans(self.table, "random"), GREY, "random atoms")
        steered = self.provenance["options"]["mode"] == "steer"
        axes.set_xlabel("amount of each direction added" if steered else "share of the atoms removed (alpha)")
        axes.set_ylabel(f"fall in the {literal(self.metric)}")
        legend(figure)
        return figure

    def _lines(self) -> list[str]:
        options = self.provenance["options"]
        verb = "Steering with" if options["mode"] == "steer" else "Ablating"
        goal = ", towards their corrupted values" if options.get("replacement") == "counterfactual" else ""
        lines = [f"{verb} atoms {options['atoms']}{goal}."]
        for _, row in self.table.iloc[sorted({0, len(self.table) - 1})].iterrows():
            effect, random = Estimate.from_row(row, "effect", ""), Estimate.from_row(row, "random")
            lines.append(f"A dose of {row['dose']:g} gives {movement(effect)} in the {self.metric}.")
            if pd.notna(random.value):
                lines[-1] += f" Random atoms give {movement(random)} on average"
                if "random_strongest" in row:  # version 1 of the format has none
                    lines[-1] += f", and the strongest of them moves it by {abs(row['random_strongest']):.3g}"
                lines[-1] += "."
        return lines
