"""95% intervals. Rows that share a group (a word, a document) count as one observation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import stdtrit

from workbench.results.records import Record

Groups = Sequence[Any] | np.ndarray | None


@dataclass(frozen=True)
class Estimate(Record):
    """A value with its 95% interval. The ends are NaN where one observation allows no interval."""

    kind = "estimate"
    value: float
    low: float
    high: float

    def __float__(self) -> float:
        return self.value

    def __format__(self, spec: str) -> str:
        spec = spec or ".3g"
        if np.isnan(self.value):
            return "an undefined amount"
        if np.isinf(self.low):
            return f"{self.value:{spec}} (unbounded interval)"
        if np.isnan(self.low):
            return f"{self.value:{spec}} (no interval)"
        return f"{self.value:{spec}} [{self.low:{spec}}, {self.high:{spec}}]"

    def __str__(self) -> str:
        return format(self)


def group_codes(groups: Groups, rows: int) -> np.ndarray:
    """A number from 0 up for each row's group; without groups, each row is its own."""
    return np.arange(rows) if groups is None else np.unique(np.asarray(groups), return_inverse=True)[1]


def margin(squared_residuals: Any, rows: int, groups: int) -> Any:
    """Half the width of Student's interval on a mean, given the sum of each group's residual, squared."""
    if groups < 2:
        return squared_residuals * np.nan
    return stdtrit(groups - 1, 0.975) * np.sqrt(squared_residuals * groups / (groups - 1)) / rows


def mean_margin(values: np.ndarray, groups: Groups = None) -> tuple[np.ndarray, np.ndarray]:
    """The mean over the first axis, and half the width of its interval."""
    values = np.asarray(values, dtype=np.float64)
    codes = group_codes(groups, len(values))
    mean = values.mean(0)
    residuals = np.zeros((codes.max() + 1, *values.shape[1:]))
    np.add.at(residuals, codes, values - mean)
    return mean, margin((residuals**2).sum(0), len(values), len(residuals))


def mean_interval(values: np.ndarray, groups: Groups = None) -> Estimate:
    mean, half = mean_margin(values, groups)
    return Estimate(float(mean), float(mean - half), float(mean + half))


def ratio_interval(top: np.ndarray, bottom: np.ndarray, groups: Groups = None) -> Estimate:
    """mean(top) / mean(bottom) over paired rows, with Fieller's interval.

    The interval is unbounded when the data cannot tell the denominator from zero.
    """
    top, bottom = np.asarray(top, dtype=np.float64), np.asarray(bottom, dtype=np.float64)
    (a, b, _), halves = mean_margin(np.stack([top, bottom, top + bottom], axis=1), groups)
    if b == 0:
        return Estimate(np.nan, np.nan, np.nan)
    var_a, var_b, var_sum = halves**2
    if var_b >= b * b:
        return Estimate(float(a / b), -np.inf, np.inf)
    middle, scale = a * b - (var_sum - var_a - var_b) / 2, b * b - var_b
    root = np.sqrt(np.maximum(middle**2 - scale * (a * a - var_a), 0))
    return Estimate(float(a / b), float((middle - root) / scale), float((middle + root) / scale))


def bootstrap(
    statistic: Callable[[np.ndarray], float],
    rows: int,
    *,
    groups: Groups = None,
    draws: int = 1000,
    seed: int = 0,
) -> Estimate:
    """A percentile interval for `statistic(row_indices)`, resampling whole groups."""
    codes = group_codes(groups, rows)
    members = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    value = float(statistic(np.arange(rows)))
    if len(members) < 2:
        return Estimate(value, np.nan, np.nan)
    rng = np.random.default_rng(seed)
    samples = [
        statistic(np.concatenate([members[i] for i in rng.integers(len(members), size=len(members))]))
        for _ in range(draws)
    ]
    low, high = np.nanpercentile(samples, [2.5, 97.5])
    return Estimate(value, float(low), float(high))


def across_draws(draws: Sequence[Estimate]) -> Estimate:
    """The mean of one estimate over random draws, such as random edges.

    The interval adds the uncertainty from having few draws to that of a typical draw.
    """
    values = np.array([draw.value for draw in draws])
    mean, between = mean_margin(values)
    below = np.hypot(np.mean([draw.value - draw.low for draw in draws]), np.nan_to_num(between))
    above = np.hypot(np.mean([draw.high - draw.value for draw in draws]), np.nan_to_num(between))
    return Estimate(float(mean), float(mean - below), float(mean + above))
