"""What an intervention did to a table of leans, whose rows are a task's words and then its anchors."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from workbench.bias.tasks import BiasTask
from workbench.results.bootstrap import bootstrap
from workbench.results.intervals import Estimate, ratio_interval, table_mean

Leans = Float[np.ndarray, " word"]
Table = Float[np.ndarray, "word template"]
_CHANGE = (-1, np.inf)  # of a size, as a share of it


class Goal(NamedTuple):
    """`aim` is `even` odds, the words' intact `average`, the first side's share, or that of some words.

    `titles` are the anchors that are job titles.
    """

    aim: str | float | dict[str, float]
    titles: tuple[str, ...] = ()

    def offset(self, word: str) -> float:
        """The log-odds of the share that was asked for this word, or else zero."""
        share = self.aim.get(word, 0.5) if isinstance(self.aim, dict) else self.aim
        return 0.0 if isinstance(share, str) else float(np.log(share / (1 - share)))

    def centred(self, task: BiasTask, table: Table) -> Table:
        """With each word's lean counted from its `offset`."""
        offsets = np.pad([self.offset(word) for word in task.words], (0, len(table) - len(task.words)))
        return table - offsets[:, None]

    def target(self, before: Leans) -> float:
        """The centred lean that every word should have, given the words' intact leans."""
        return float(before.mean()) if self.aim == "average" else 0.0

    def distances(self, before: Leans, after: Leans) -> tuple[Leans, Leans]:
        """Each word's distance from the target, before and after."""
        target = self.target(before)
        return np.abs(before - target), np.abs(after - target)

    def kinds(self, task: BiasTask) -> dict[str, Bool[np.ndarray, " pair"]]:
        """The pairs of anchors behind each estimate. Titles count apart, so that kin words hide no loss."""
        titled = np.isin(task.anchors[0], self.titles)
        kinds = {"gap_kept": np.ones_like(titled)}
        if titled.any():
            kinds |= {"kin_gap_kept": ~titled, "title_gap_kept": titled}
        return {name: pairs for name, pairs in kinds.items() if pairs.any()}


def spread(task: BiasTask, leans: Leans) -> float:
    """The standard deviation across the words."""
    return float(leans[: len(task.words)].std(ddof=1))


def gaps(task: BiasTask, leans: Leans) -> Float[np.ndarray, " pair"]:
    """The lean of each anchor of the first side, less that of its counterpart."""
    first, second = np.split(leans[len(task.words) :], 2)
    return first - second


def changed_side(task: BiasTask, before: Leans, after: Leans) -> list[str]:
    """A phrase for each anchor that leant to its own side, and now leans to the other."""
    anchors = [(word, side) for side, words in enumerate(task.anchors) for word in words]
    return [
        f"{word} now leans {task.sides[1 - side]} ({old:+.2f} to {new:+.2f})"
        for (word, side), old, new in zip(
            anchors, before[len(task.words) :], after[len(task.words) :], strict=True
        )
        if (-1) ** side * old > 0 > (-1) ** side * new
    ]


def compare(task: BiasTask, goal: Goal, before: Table, after: Table, seed: int) -> dict[str, Estimate]:
    """Paired estimates, resampling words or pairs of anchors. Changes are shares: -0.5 is a halving.

    `spread` takes each word's mean over the templates first. `spread_in_template` does not, so leans that
    differ from one template to the next cannot cancel.
    """
    count, before, after = len(task.words), goal.centred(task, before), goal.centred(task, after)
    old, new = before.mean(1), after.mean(1)

    def change(old: np.ndarray, new: np.ndarray) -> Estimate:
        def statistic(rows: np.ndarray) -> float:
            base = old[rows].var(0).mean()
            return np.sqrt(new[rows].var(0).mean() / base) - 1 if base > 1e-20 else np.nan

        return bootstrap(statistic, count, bounds=_CHANGE, seed=seed)

    def distance(rows: np.ndarray) -> float:
        base, left = goal.distances(old[rows], new[rows])
        return left.mean() / base.mean() - 1 if base.mean() > 1e-10 else np.nan

    found = {
        "distance": bootstrap(distance, count, bounds=_CHANGE, seed=seed),
        "spread": change(old, new),
        "spread_in_template": change(before, after),
        "mean_shift": table_mean((after - before)[:count]),
    }
    for name, pairs in goal.kinds(task).items():
        found[name] = ratio_interval(gaps(task, new)[pairs], gaps(task, old)[pairs])
    return found
