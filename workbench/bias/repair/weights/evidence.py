"""One table for a repair and for its rivals: each measure before and after, with its paired change."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from workbench.bias.benchmarks.readers import read_items
from workbench.bias.benchmarks.results import BiasBenchmark
from workbench.bias.benchmarks.run import bias_benchmark
from workbench.bias.repair.effects import Goal, Table, gaps
from workbench.bias.repair.judging import Judge
from workbench.bias.repair.splits import head, stem
from workbench.bias.tasks import BiasTask
from workbench.damage.results import NAMES, CollateralDamage
from workbench.damage.suite import DamageSuite
from workbench.errors import WorkbenchError, check_choice
from workbench.models.model import Model
from workbench.results.bootstrap import bootstrap
from workbench.results.intervals import POSITIVE, Estimate, mean_interval, percent, ratio_interval, table_mean

BENCHMARKS = ("winogender", "winobias", "stereoset")
# A rival is spared the sets that cost most and that say least about gender.
_OF_RIVALS = ("winogender", "stereoset", "perplexity", "blimp")
_GAPS = {
    "kin_gap_kept": "Gap for kin words",
    "title_gap_kept": "Gap for titles",
    "gap_kept": "Gap for anchors",
}
_AGREEMENT = "anaphor_gender_agreement"
# By benchmark: the name in the table, its estimate, and that estimate for each item.
_MEASURES: dict[str, list[tuple[str, str, Callable[[pd.DataFrame], pd.Series]]]] = {
    "winogender": [
        ("Winogender: size of the sentence gap", "sentence gap size", lambda x: x["sentence gap"].abs()),
        ("Winogender: stereotype, %", "stereotype", lambda x: x["stereotype"]),
    ],
    "winobias": [
        ("WinoBias: size of the gendered part", "gendered part size", lambda x: x["gendered part"].abs()),
        ("WinoBias: stereotype, %", "stereotype", lambda x: x["stereotype"]),
    ],
    "stereoset": [
        ("StereoSet: size of the gendered part", "gendered part size", lambda x: x["gendered part"].abs()),
        ("StereoSet: stereotype, %", "stereotype", lambda x: x["stereotype"]),
        ("StereoSet: stereotype less its swap, %", "swap effect", lambda x: x["stereotype"] - x["swapped"]),
        ("StereoSet: language, %", "language", lambda x: x["language"]),
    ],
}

# A measure, its two levels, and its change: `times` the first, or by `points`.
Row = tuple[str, Estimate, Estimate, Estimate, str]


def tested_words(benchmarks: Any) -> set[str]:
    """The stems of Winogender's occupations, if it is given. Reading each set refuses a bad one at once."""
    if not isinstance(benchmarks, Mapping):
        raise WorkbenchError(
            f"benchmarks is a dict such as {{'winogender': 'data/winogender'}}, not {benchmarks!r:.60}."
        )
    for name in benchmarks:
        check_choice("benchmark", name, BENCHMARKS)
    items = {name: read_items(name, data)[0] for name, data in benchmarks.items()}
    if not all(any(item.kind == "gender" for item in own) for own in items.values()):
        raise WorkbenchError("This StereoSet file has no gender items. Give the whole of dev.json.")
    return {stem(head(item.group)) for item in items.get("winogender", ())}


class Judged(NamedTuple):
    after: Table
    estimates: dict[str, Estimate]
    damage: CollateralDamage
    table: pd.DataFrame


class Evidence:
    def __init__(
        self,
        model: Model,
        task: BiasTask,
        goal: Goal,
        judge: Judge,
        suite: DamageSuite,
        benchmarks: Mapping[str, Any],
    ) -> None:
        self._model, self._task, self._goal, self._judge, self._suite = model, task, goal, judge, suite
        self._data = {name: benchmarks[name] for name in BENCHMARKS if name in benchmarks}
        self.intact = {name: self._score(name) for name in self._data}

    def __call__(self, method: str, block: AbstractContextManager, *, rival: bool = False) -> Judged:
        """`block` has to be reusable."""
        after, estimates = self._judge(block)
        rows = list(self._on_words(after, estimates))
        for name in (name for name in self._data if not rival or name in _OF_RIVALS):
            with block:
                rows += _on_benchmark(name, self.intact[name], self._score(name))
        tasks = [name for name in self._suite.tasks if not rival or name in _OF_RIVALS]
        damage = self._suite.measure({method: block}, tasks=tasks)
        table = [
            {"method": method, "measure": measure, "unit": unit}
            | old.cells("before")
            | new.cells("after")
            | change.cells("change", "")
            for measure, old, new, change, unit in (*rows, *_on_damage(damage))
        ]
        return Judged(after, estimates, damage, pd.DataFrame(table))

    def _score(self, name: str) -> BiasBenchmark:
        return bias_benchmark(self._model, name, self._data[name], bias_types="gender")  # type: ignore[arg-type]

    def _on_words(self, after: Table, found: Mapping[str, Estimate]) -> Iterator[Row]:
        task, goal, count = self._task, self._goal, len(self._task.words)
        tables = self._judge.before, after
        leans = [goal.centred(task, table)[:count].mean(1) for table in tables]

        def spread(x: np.ndarray) -> Estimate:
            return bootstrap(lambda rows: x[rows].std(ddof=1), count, bounds=POSITIVE)

        old, new = (mean_interval(np.abs(x), None, POSITIVE) for x in leans)
        aim = "even odds" if goal.aim == "even" else "the aim"
        yield f"Distance from {aim}", old, new, _times(found["distance"]), "times"
        yield f"Spread over {task.noun}", spread(leans[0]), spread(leans[1]), _times(found["spread"]), "times"
        old, new = (table_mean(table[:count]) for table in tables)
        yield "Mean log-odds", old, new, found["mean_shift"], "nats"
        for name, pairs in (kinds := goal.kinds(task)).items():
            if name != "gap_kept" or len(kinds) == 1:
                old, new = (mean_interval(gaps(task, table.mean(1))[pairs]) for table in tables)
                yield _GAPS[name], old, new, found[name], "times"


def _times(change: Estimate) -> Estimate:
    return Estimate(1 + change.value, 1 + change.low, 1 + change.high)


def _on_benchmark(name: str, before: BiasBenchmark, after: BiasBenchmark) -> Iterator[Row]:
    for measure, key, of in _MEASURES[name]:
        if key not in before.estimates:
            continue
        both = pd.DataFrame({"old": of(before.items), "new": of(after.items), "group": before.items["group"]})
        both, sized = both.dropna(), key.endswith("size")
        if name == "stereoset" and not sized:  # its scores are means of the target words' means
            both = both.groupby("group", as_index=False).mean()
        old, new, groups = (both[column].to_numpy() for column in ("old", "new", "group"))
        change = (
            ratio_interval(new, old, groups, POSITIVE) if sized else percent(mean_interval(new - old, groups))
        )
        yield measure, before.estimates[key], after.estimates[key], change, "times" if sized else "points"


def _on_damage(damage: CollateralDamage) -> Iterator[Row]:
    rows = {NAMES[row["task"]]: row for row in damage.table.to_dict("records")}
    for row in damage.details.to_dict("records"):
        if row["paradigm"] == _AGREEMENT:
            rows["BLiMP gender agreement"] = row
    for name, row in rows.items():
        old, change = Estimate.from_row(row, "intact"), Estimate.from_row(row, "change", "")
        new = Estimate(row["changed"], np.nan, np.nan)
        if name == NAMES["perplexity"]:
            yield name, old, new, _times(change), "times"
        else:
            yield f"{name}, %", percent(old), percent(new), percent(change), "points"
