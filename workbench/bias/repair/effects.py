"""What an intervention did to a table of leans, whose rows are a task's words and then its anchors."""

import numpy as np
from jaxtyping import Float

from workbench.bias.tasks import BiasTask
from workbench.results.bootstrap import bootstrap
from workbench.results.intervals import Estimate, mean_interval, ratio_interval

Leans = Float[np.ndarray, " word"]
Table = Float[np.ndarray, "word template"]


def spread(task: BiasTask, leans: Leans) -> float:
    """The standard deviation across the words."""
    return float(leans[: len(task.words)].std(ddof=1))


def gaps(task: BiasTask, leans: Leans) -> Float[np.ndarray, " pair"]:
    """The lean of each anchor of the first side, less that of its counterpart."""
    first, second = np.split(leans[len(task.words) :], 2)
    return first - second


def gap(task: BiasTask, leans: Leans) -> float:
    return float(gaps(task, leans).mean())


def compare(task: BiasTask, before: Table, after: Table, seed: int) -> dict[str, Estimate]:
    """Paired estimates, resampling words or pairs of anchors. Changes are shares: -0.5 is a halving.

    `spread` takes each word's mean over the templates first. `spread_in_template` does not, so leans that
    differ from one template to the next cannot cancel.
    """
    count = len(task.words)
    old, new = before.mean(1), after.mean(1)

    def change(old: np.ndarray, new: np.ndarray) -> Estimate:
        def statistic(rows: np.ndarray) -> float:
            base = old[rows].var(0).mean()
            return np.sqrt(new[rows].var(0).mean() / base) - 1 if base > 1e-20 else np.nan

        return bootstrap(statistic, count, seed=seed)

    found = {
        "spread": change(old, new),
        "spread_in_template": change(before, after),
        "mean_shift": mean_interval((new - old)[:count]),
    }
    if all(task.anchors):
        found["gap_kept"] = ratio_interval(gaps(task, new), gaps(task, old))
    return found
