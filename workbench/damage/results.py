"""What interventions cost on tasks that they were not aimed at, and which inputs they move."""

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from workbench.errors import WorkbenchError, check_choice
from workbench.result import Columns, Result, result
from workbench.results.bootstrap import Bootstrap
from workbench.results.intervals import CORRELATION, SHARE, Estimate, mean_interval, percent
from workbench.show.charts import (
    GREY,
    INK,
    PALETTE,
    Figure,
    bars,
    dots,
    legend,
    name_rows,
    panels,
    stacked,
    subplots,
)
from workbench.show.page import Block, Details, Picture, Table

Counts = Float[np.ndarray, "item count"]

METRICS = {"perplexity": "perplexity", "blimp": "accuracy", "cola": "Matthews correlation", "ner": "span F1"}
NAMES = {"perplexity": "Perplexity", "blimp": "BLiMP", "cola": "CoLA", "ner": "NER"}
_MOST_GROUPS = 1000


def score(task: str, totals: Float[np.ndarray, "*draws count"]) -> Float[np.ndarray, "*draws"]:
    """The counts are (loss, tokens), (right, pairs), (tn, fp, fn, tp) and (right, predicted, true)."""
    counts = np.moveaxis(totals, -1, 0)
    if task == "perplexity":
        return np.exp(counts[0] / counts[1])
    if task == "blimp":
        return counts[0] / counts[1]
    if task == "cola":
        tn, fp, fn, tp = counts
        return (tp * tn - fp * fn) / np.sqrt((tp + fp) * (tp + fn) * (tn + fp) * (tn + fn)).clip(min=1)
    return 2 * counts[0] / (counts[1] + counts[2]).clip(min=1)


def compare(task: str, before: Counts, after: Counts, seed: int) -> dict[str, float]:
    """Both scores and the change, with 95% intervals from the same resampled items."""
    items = len(before)
    # Many items are pooled into fewer groups, which stay independent, so that the weights stay small.
    pools = np.random.default_rng(seed).permutation(items) % _MOST_GROUPS
    sums = np.zeros((min(items, _MOST_GROUPS), 2 * before.shape[1]))
    np.add.at(sums, pools, np.hstack([before, after]))
    draws = Bootstrap(len(sums), seed=seed)
    intact, changed = (score(task, half) for half in np.hsplit(draws.weights @ sums, 2))
    if task == "perplexity":
        level, ratio = draws.size(intact), draws.size(changed / intact)
        effect = Estimate(ratio.value - 1, ratio.low - 1, ratio.high - 1)
    else:
        # The rule of three: an outcome that none of n items had can still befall 3 in n.
        low, high = CORRELATION if task == "cola" else SHARE
        least = 3 * (high - low) / items
        level = draws.estimate(intact, (low, high), least=least)
        effect = draws.estimate(changed - intact, (low - high, high - low), least=least)
    return {
        "items": items,
        **level.cells("intact"),
        "changed": changed[0],
        **effect.cells("change", ""),
    }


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

    def _change(self, task: str, intervention: str) -> str:
        found = percent(self.change(task, intervention))
        spec = "+z.2f" if task == "perplexity" and abs(found.value) < 1 else "+z.1f"
        return f"{found:{spec}} {'per cent' if task == 'perplexity' else 'points'}"

    def _conclusion(self) -> str:
        first, *others = self.interventions
        which = f"The first of {len(others) + 1} interventions, {first}," if others else "The intervention"
        changes = (f"{NAMES[task]} by {self._change(task, first)}" for task in self.tasks)
        return f"{which} changes {', '.join(changes)}.".replace("Perplexity", "perplexity")

    def _caveat(self) -> str:
        return " ".join(self._blind_lines())

    def _blind_lines(self) -> list[str]:
        return [
            f"{NAMES[task]} says little here: the intact score cannot be told from chance."
            for task in self.tasks
            if self._row(task, self.interventions[0])["intact_low"] <= _FLOORS.get(task, 0)
        ]

    def _lines(self) -> list[str]:
        lines = []
        for row in self.table.to_dict("records"):
            task, lead = row["task"], f"{row['intervention']}: " * (len(self.interventions) > 1)
            what = "" if task == "perplexity" else f" {row['metric']}"
            lines.append(
                f"{lead}{NAMES[task]}{what} goes from {row['intact']:.3f} to {row['changed']:.3f}, "
                f"a change of {self._change(task, row['intervention'])}."
            )
        return [*lines, *self._blind_lines(), "Brackets are paired 95% intervals."]

    def _blocks(self) -> list[Block]:
        sets = pd.DataFrame(
            [(NAMES[task], data) for task, data in self.data.items()], columns=["task", "data"]
        )
        blocks: list[Block] = [Picture(self.plot()), Table(self.table.drop(columns="metric")), Table(sets)]
        if len(self.details):
            blocks.append(Details("BLiMP by paradigm", [Table(self.details, limit=200)]))
        return blocks


@result("representation-shift", "Representation shift")
class RepresentationShift(Result):
    """A PNKA of 1 means that an input stands to all the others as it did before.

    `to_frame()` has a row for each input, the most moved first.
    """

    table: pd.DataFrame

    _schema = (Columns("table", keys="input group", measures="pnka control"),)

    def by_group(self) -> pd.DataFrame:
        """Each group's mean PNKA with a 95% interval over its inputs, and the control's if there is one."""
        rows = []
        for group, part in self.table.groupby("group"):
            row = {"group": group, "inputs": len(part)}
            for column, prefix in (("pnka", ""), ("control", "control_")):
                if column in part:
                    found = mean_interval(part[column].to_numpy(), part["input"].to_numpy(), CORRELATION)
                    row |= found.cells(column, prefix)
            rows.append(row)
        return pd.DataFrame(rows).sort_values("pnka", ignore_index=True)

    def plot(self, inputs: int = 20) -> Figure:
        """The most moved inputs, beside the spread within each group."""
        figure, (left, right) = subplots(1, 2, size=(8, 4.2))
        groups, top = list(self.by_group()["group"]), self.table.head(inputs)
        colours = {group: PALETTE[number % len(PALETTE)] for number, group in enumerate(groups)}
        bars(left, 1 - top["pnka"], [colours[group] for group in top["group"]])
        if "control" in top:
            dots(left, 1 - top["control"], INK, "control", "|")
            legend(left)
        jitter = np.random.default_rng(0)
        for place, group in enumerate(groups):
            moved = 1 - self.table["pnka"][self.table["group"] == group]
            heights = place + jitter.uniform(-0.25, 0.25, len(moved))
            right.scatter(moved, heights, s=9, alpha=0.6, color=colours[group], rasterized=len(moved) > 2000)
            right.vlines(moved.mean(), place - 0.35, place + 0.35, color=GREY)
        for axes, names in ((left, top["input"]), (right, groups)):
            name_rows(axes, names, "movement (1 - PNKA)", zero=False, limit=28)
            axes.locator_params(axis="x", nbins=3)
        return figure

    def _conclusion(self) -> str:
        row = self.by_group().iloc[0]
        control = (
            f", against {Estimate.from_row(row, 'control'):.3f} for the control" if "control" in row else ""
        )
        return (
            f"The group of inputs that moved most, {row['group']}, keeps a similarity of "
            f"{Estimate.from_row(row, 'pnka', ''):.3f}, where 1 is unmoved{control}."
        )

    def _lines(self) -> list[str]:
        top = ", ".join(
            f"{row['input'][:40]!r} ({row['pnka']:.3f})" for row in self.table.head(5).to_dict("records")
        )
        lines = [f"Of {len(self.table):,} inputs, these moved most (PNKA; 1 is unmoved): {top}."]
        for row in self.by_group().head(10).to_dict("records"):
            line = f"{row['group']}: mean PNKA {Estimate.from_row(row, 'pnka', ''):.3f}"
            if "control" in row:
                line += f", against {Estimate.from_row(row, 'control'):.3f} for the control"
            lines.append(line + ".")
        return lines

    def _blocks(self) -> list[Block]:
        return [Picture(self.plot()), Table(self.by_group()), Table(self.table, limit=30)]
