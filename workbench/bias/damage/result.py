"""What interventions cost on tasks that they were not aimed at."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd

from workbench.bias.damage.scores import METRICS, NAMES
from workbench.errors import WorkbenchError, check_choice
from workbench.result import Result
from workbench.results.intervals import Estimate
from workbench.show.page import Block, Details, Picture, Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FLOORS = {"blimp": 0.5, "cola": 0.0, "ner": 0.0}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CollateralDamage(Result):
    """`details` has BLiMP by paradigm, and `data` says what each task was scored on."""

    kind = "collateral-damage"
    title = "Collateral damage"
    table: pd.DataFrame
    details: pd.DataFrame
    data: dict[str, str]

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
        return Estimate(*map(float, self._row(task, intervention)[["change", "low", "high"]]))

    def to_frame(self) -> pd.DataFrame:
        return self.table.copy()

    def plot(self) -> "Figure":
        """Each task's change, with its interval."""
        from workbench.show.figures import GREY, PALETTE, literal, subplots

        names, columns = self.interventions, len(self.tasks)
        size = (max(5, 1.4 + 2.1 * columns), 1.3 + 0.35 * len(names))
        figure, panels = subplots(1, columns, size=size, sharey=True, squeeze=False)
        for axes, task in zip(panels[0], self.tasks, strict=True):
            axes.axvline(0, color=GREY, linewidth=0.8)
            for place, name in enumerate(names):
                found, colour = self.change(task, name), PALETTE[place % len(PALETTE)]
                axes.hlines(place, 100 * found.low, 100 * found.high, color=colour)
                axes.plot(100 * found.value, place, "o", color=colour)
            axes.set_title(f"{NAMES[task]} (intact {self.intact(task):.3g})", fontsize=10)
            axes.set_xlabel("change, %" if task == "perplexity" else f"{METRICS[task]}, points")
        panels[0, 0].set_yticks(range(len(names)), map(literal, names))
        panels[0, 0].set_ylim(len(names) - 0.5, -0.5)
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
            task, found = row["task"], Estimate(*(100 * row[end] for end in ("change", "low", "high")))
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
