"""The one bootstrap: 95% intervals for statistics that are neither a mean nor a ratio of means."""

import warnings
from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int

from workbench.results.intervals import (
    ANY,
    Bounds,
    Estimate,
    Groups,
    codings,
    combined,
    effective,
    fieller,
    student,
    within,
)

Draws = Float[np.ndarray, "draw ..."]

FEWEST_GROUPS = 5


class Bootstrap:
    """Weights that resample whole groups, given their number or their sizes. Draw 0 is the data as they are.

    A statistic is computed under each row of `weights`, and its draws are handed back for an interval.
    """

    def __init__(self, groups: int | np.ndarray, draws: int = 1000, seed: int = 0) -> None:
        sizes = groups if isinstance(groups, np.ndarray) else np.ones(groups)
        self.groups, self._worth = len(sizes), effective(sizes)
        self.weights = np.vstack([np.ones(self.groups), resample(self.groups, draws, seed)])

    def means(self, sums: Float[np.ndarray, "group ..."], counts: Float[np.ndarray, " group"]) -> Draws:
        return np.tensordot(self.weights / (self.weights @ counts)[:, None], sums, 1)

    def margin(self, values: Draws) -> np.ndarray:
        return margin(values, self._worth if self.groups >= FEWEST_GROUPS else np.nan)

    def estimate(self, values: Draws, bounds: Bounds = ANY, *, least: float = 0.0) -> Estimate:
        """`least` is a floor on the margin, for counts of events so rare that a sample may have none."""
        half = np.maximum(self.margin(values), least)
        return within(Estimate(values[0], values[0] - half, values[0] + half), bounds)

    def size(self, values: Draws) -> Estimate:
        """For a standard deviation or a ratio of them, whose error is a factor and not an amount."""
        with np.errstate(divide="ignore", invalid="ignore"):
            factor = np.exp(self.margin(np.log(values)))
        return Estimate(float(values[0]), float(values[0] / factor), float(values[0] * factor))

    def ratio(self, top: Draws, bottom: Draws) -> Estimate:
        """Fieller's interval, which stays right where the denominator is near zero."""
        squares = np.cov(top[1:], bottom[1:]) * widening(self._worth) ** 2 * student(np.inf) ** 2
        return fieller(top[0], bottom[0], squares if self.groups >= FEWEST_GROUPS else squares * np.nan)


def resample(groups: int, draws: int, seed: int | np.random.Generator) -> Int[np.ndarray, "draw group"]:
    """How often each group occurs in each draw."""
    return np.random.default_rng(seed).multinomial(groups, np.full(groups, 1 / groups), draws)


def widening(groups: float) -> float:
    """By how much a bootstrap of so few groups understates the uncertainty of a mean."""
    return student(groups) / student(np.inf) * np.sqrt(groups / max(groups - 1, 1))


def margin(values: Draws, groups: float) -> np.ndarray:
    """The widened distance from draw 0 to the farther of the other draws' 2.5th and 97.5th percentiles.

    The percentiles alone cover too little of a statistic that is skewed, or that resampling biases.
    """
    percentile = np.nanpercentile if np.isnan(values).any() else np.percentile  # the first is slow
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # no usable draw gives NaN
        low, high = percentile(values[1:], [2.5, 97.5], axis=0, method="nearest")
        return np.maximum(values[0] - low, high - values[0]) * widening(groups)


def bootstrap(
    statistic: Callable[[np.ndarray], float],
    rows: int,
    *,
    groups: Groups = None,
    bounds: Bounds = ANY,
    seed: int = 0,
) -> Estimate:
    """An interval for `statistic(row_indices)`."""
    first, *crossed = codings(groups, rows)
    margins = []
    for codes in (first, *crossed):
        sizes = np.bincount(codes)
        values = over_rows(statistic, Bootstrap(sizes, seed=seed), codes)
        margins.append(margin(values, effective(sizes)))
    half = combined(margins) if first.max() + 1 >= FEWEST_GROUPS else np.nan
    return within(Estimate(values[0], values[0] - half, values[0] + half), bounds)


def over_rows(
    statistic: Callable[[np.ndarray], float], draws: Bootstrap, codes: np.ndarray | None = None
) -> Draws:
    """`statistic(row_indices)` in each draw. Without `codes`, each row is a group."""
    counts = (draws.weights if codes is None else draws.weights[:, codes]).astype(np.int64)
    return np.array([statistic(np.repeat(np.arange(len(each)), each)) for each in counts])


def too_few(groups: int, noun: str, what: str) -> list[str]:
    """The note that says why something has no interval, if it has none."""
    if groups >= FEWEST_GROUPS:
        return []
    return [f"There is no interval for {what}: that takes {FEWEST_GROUPS} or more {noun}, not {groups}."]
