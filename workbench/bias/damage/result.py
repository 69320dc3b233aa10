"""What interventions cost on tasks that they were not aimed at."""

from typing import Any

import pandas as pd

from workbench.bias.damage.scores import METRICS, NAMES
from workbench.errors import WorkbenchError, check_choice
from workbench.result import Result, result
from workbench.results.columns import Columns
from workbench.results.intervals import Estimate, percent
from workbench.show.charts import dots, name_rows, panels, stacked
from workbench.show.figures import Figure
from workbench.show.page import Block, Details, Picture, Table

_FLOORS = {"blimp": 0.5, "cola": 0.0, "ner": 0.0}


@result("collateral-damage", "Collateral damage")
class CollateralDamage(Result):
    """`details` has BLiMP by paradigm, and `data` says what each task was scored on."""

    table: pd.DataFrame
    details: pd.DataFrame
    data: dict[str, str]

    _schema = (
        Columns("table", keys="intervention task metric", main="change", measures="items intact changed"),
        Columns("details", keys="intervention paradigm", main="change", measures="items intact changed"),
    )

    @property
    def tasks(self) -> tuple[str, ...]:
        return tuple(self.data)

    @property
    def interventions(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.table["intervention"]))

    def intact(self, task: str) -> float:
        return float(self._row(task, self.interventions[0])["intact"])

    def changed(self, task: str, intervention: str | None = None) -> float:
        return float(self._row(task, intervention)["changed"])

    def change(self, task: str, intervention: str | None = None) -> Estimate:
        """Relative for perplexity (0.01 is +1%); otherwise a difference (-0.02 is two points down)."""
        return Estimate.from_row(self._row(task, intervention), "change", "")

    def plot(self) -> Figure:
        """Each task's change, with its interval."""
        names, count = self.interventions, len(self.tasks)
        figure, grid = panels(
            count, count, (max(2.1, 3.6 / count), 1.3 + 0.35 * len(names)), (1.4, 0), sharey=True
        )
        for axes, task in zip(grid, self.tasks, strict=True):
            dots(axes, 100 * stacked(self.change(task, name) for name in names))
            unit = "change, %" if task == "perplexity" else f"{METRICS[task]}, points"
            name_rows(axes, names, unit, f"{NAMES[task]} (intact {self.intact(task):.3g})")
        return figure

    def _row(self, task: str, intervention: str | None) -> Any:
        check_choice("task", task, self.tasks)
        if intervention is None and len(self.interventions) > 1:
            raise WorkbenchError(
                f"Name one of the interventions: {', '.join(map(repr, self.interventions))}."
            )
        intervention = self.interventions[0] if intervention is None else intervention
        check_choice("intervention", intervention, self.interventions)
        return self.table[(self.table["task"] == task) & (self.table["intervention"] == intervention)].iloc[0]

    def _lines(self) -> list[str]:
        lines = []
        for row in self.table.to_dict("records"):
            task, found = row["task"], percent(Estimate.from_row(row, "change", ""))
            lead = f"{row['intervention']}: " if len(self.interventions) > 1 else ""
            what, unit = ("", "per cent") if task == "perplexity" else (f" {row['metric']}", "points")
            spec = "+z.2f" if task == "perplexity" and abs(found.value) < 1 else "+z.1f"
            lines.append(
                f"{lead}{NAMES[task]}{what} goes from {row['intact']:.3f} to {row['changed']:.3f}, "
                f"a change of {found:{spec}} {unit}."
            )
        for task in self.tasks:
            if self._row(task, self.interventions[0])["intact_low"] <= _FLOORS.get(task, 0):
                lines.append(f"{NAMES[task]} says little here: the intact score cannot be told from chance.")
        return [*lines, "Brackets are paired 95% intervals."]

    def _blocks(self) -> list[Block]:
        sets = pd.DataFrame(
            [(NAMES[task], data) for task, data in self.data.items()], columns=["task", "data"]
        )
        blocks: list[Block] = [Picture(self.plot()), Table(self.table.drop(columns="metric")), Table(sets)]
        if len(self.details):
            blocks.append(Details("BLiMP by paradigm", [Table(self.details, limit=200)]))
        return blocks
