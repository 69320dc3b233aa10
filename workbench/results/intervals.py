"""95% intervals for means and ratios. Rows that share a group (a word, a document) are one observation.

`groups` has a label for each row, or two columns of them where two factors cross, as words and templates do.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from scipy.special import stdtrit

from workbench.results.records import Record

Groups = Sequence[Any] | np.ndarray | None
Codes = Int[np.ndarray, " row"]
Bounds = tuple[float, float]

ANY = (-np.inf, np.inf)
POSITIVE = (0.0, np.inf)
SHARE = (0.0, 1.0)
CORRELATION = (-1.0, 1.0)
_LEVELS_TO_CROSS = 2.5  # three, allowing for unequal sizes


@dataclass(frozen=True)
class Estimate(Record):
    """A value with its 95% interval. The ends are NaN where too few observations allow none."""

    kind = "estimate"
    value: float
    low: float
    high: float

    @classmethod
    def from_row(cls, row: Any, name: str, prefix: str | None = None) -> "Estimate":
        """From the `interval_columns` of a row, which is a Series or a dict."""
        return cls(*(float(row[column]) for column in interval_columns(name, prefix)))

    def cells(self, name: str, prefix: str | None = None) -> dict[str, float]:
        """As the `interval_columns` of a row."""
        return dict(zip(interval_columns(name, prefix), (self.value, self.low, self.high), strict=True))

    def __float__(self) -> float:
        return self.value

    def __format__(self, spec: str) -> str:
        spec = spec or ".3g"
        if np.isnan(self.value):
            return "an undefined amount"
        if np.isinf([self.low, self.high]).any():
            return f"{self.value:{spec}} (unbounded interval)"
        if np.isnan(self.low):
            return f"{self.value:{spec}} (no interval)"
        return f"{self.value:{spec}} [{self.low:{spec}}, {self.high:{spec}}]"

    def __str__(self) -> str:
        return format(self)


def interval_columns(name: str, prefix: str | None = None) -> list[str]:
    """An estimate's columns: `name`, then `name_low` and `name_high` unless they have another `prefix`."""
    prefix = f"{name}_" if prefix is None else prefix
    return [name, f"{prefix}low", f"{prefix}high"]


def ends(mean: np.ndarray, margin: np.ndarray, bounds: Bounds, prefix: str = "") -> dict[str, np.ndarray]:
    """The columns `low` and `high` of a table. Rounding may leave a mean itself just out of bounds."""
    low, high = np.clip([mean - margin, mean + margin], *bounds)
    return {f"{prefix}low": np.minimum(low, mean), f"{prefix}high": np.maximum(high, mean)}


def percent(share: Estimate) -> Estimate:
    return Estimate(100 * share.value, 100 * share.low, 100 * share.high)


def within(found: Estimate, bounds: Bounds) -> Estimate:
    """The estimate, without the values that its quantity cannot take."""
    return Estimate(*np.clip([found.value, found.low, found.high], *bounds).tolist())


def group_codes(groups: Groups, rows: int) -> Codes:
    """A number from 0 up for each row's group; without groups, each row is its own."""
    return np.arange(rows) if groups is None else np.unique(np.asarray(groups), return_inverse=True)[1]


def effective(sizes: np.ndarray) -> float:
    """How many groups of one size these are worth (Kish)."""
    return float(sizes.sum() ** 2 / np.square(sizes, dtype=np.float64).sum())


def student(groups: float) -> float:
    """The multiple of a standard error that gives 95% from this many groups."""
    return float(stdtrit(max(groups - 1, 1), 0.975))


def crossing(groups: Codes, *others: Codes) -> Int[np.ndarray, "row factor"]:
    """`groups` beside the first of `others` that joins different groups and has enough levels."""
    for other in others:
        both = np.stack([groups, other], 1)
        if (
            len(np.unique(both, axis=0)) > other.max() + 1
            and effective(np.bincount(other)) >= _LEVELS_TO_CROSS
        ):
            return both
    return groups[:, None]


def codings(groups: Groups, rows: int) -> list[Codes]:
    """The rows' groups or, for two factors, each factor's levels and then the cells in which they meet."""
    columns = [groups] if groups is None or np.ndim(groups) == 1 else list(np.asarray(groups).T)
    codes = [group_codes(column, rows) for column in columns]
    if len(codes) == 1 or not codes[1].any():
        return codes[:1]
    return [*codes, group_codes(codes[0] * (codes[1].max() + 1) + codes[1], rows)]


def combined(margins: Sequence[Any]) -> Any:
    """One margin from those of `codings`: the first, and what the second factor adds to its cells' noise."""
    if len(margins) == 1:
        return margins[0]
    return np.sqrt(margins[0] ** 2 + np.maximum(margins[1] ** 2 - margins[2] ** 2, 0))


def residual_weights(sizes: np.ndarray) -> Float[np.ndarray, " group"]:
    """A mean's squared margin is the sum of each group's summed residual, squared, times its weight here.

    This is the jackknife over groups. For groups of one size, it is Student's interval on their means.
    """
    if len(sizes) < 2:
        return np.full(len(sizes), np.nan)
    return student(effective(sizes)) ** 2 * (1 - 1 / len(sizes)) / (sizes.sum() - sizes.astype(float)) ** 2


def mean_margin(values: np.ndarray, groups: Groups = None) -> tuple[np.ndarray, np.ndarray]:
    """The mean over the first axis, and half the width of its interval."""
    values = np.asarray(values, dtype=np.float64)
    parts = [_residuals(values, codes) for codes in codings(groups, len(values))]
    return values.mean(0), combined([np.sqrt((part**2).sum(0)) for part in parts])


def mean_interval(values: np.ndarray, groups: Groups = None, bounds: Bounds = ANY) -> Estimate:
    mean, half = mean_margin(values, groups)
    return within(Estimate(float(mean), float(mean - half), float(mean + half)), bounds)


def contrast_interval(values: np.ndarray, own: np.ndarray, groups: Groups = None) -> Estimate:
    """The mean over the rows `own` less that over the others. A group may have rows on both sides."""
    if own.all() or not own.any():
        return Estimate(np.nan, np.nan, np.nan)
    ours, theirs, share = values[own].mean(), values[~own].mean(), own.mean()
    influence = np.where(own, (values - ours) / share, (theirs - values) / (1 - share))
    return mean_interval(ours - theirs + influence, groups)


def table_mean(values: Float[np.ndarray, "word template"], bounds: Bounds = ANY) -> Estimate:
    """The mean, with an interval over the choice of both words and templates."""
    words, templates = np.indices(values.shape).reshape(2, -1)
    return mean_interval(values.ravel(), crossing(words, templates), bounds)


def share_interval(happened: np.ndarray, groups: Groups = None) -> Estimate:
    """The share of rows in which something happened.

    Wilson's interval over the groups widens Student's, which has no width where every row agrees.
    """
    found = mean_interval(happened, groups)
    pull = student(np.inf) ** 2 / effective(np.bincount(codings(groups, len(happened))[0]))
    middle = (found.value + pull / 2) / (1 + pull)
    half = np.sqrt(pull * (found.value * (1 - found.value) + pull / 4)) / (1 + pull)
    ends = np.minimum(found.low, middle - half), np.maximum(found.high, middle + half)
    return within(Estimate(found.value, *ends), SHARE)


def ratio_interval(
    top: np.ndarray, bottom: np.ndarray, groups: Groups = None, bounds: Bounds = ANY
) -> Estimate:
    """mean(top) / mean(bottom) over paired rows, with Fieller's interval."""
    both = np.stack([top, bottom], 1).astype(np.float64)
    squares, *crossed = [part.T @ part for part in (_residuals(both, c) for c in codings(groups, len(both)))]
    if crossed and np.isfinite(excess := crossed[0] - crossed[1]).all():  # `combined`, for two quantities
        sizes, axes = np.linalg.eigh(excess)
        squares = squares + axes * sizes.clip(min=0) @ axes.T
    return within(fieller(both[:, 0].mean(), both[:, 1].mean(), squares), bounds)


def fieller(top: float, bottom: float, squares: Float[np.ndarray, "2 2"]) -> Estimate:
    """The ratios r that leave top - r * bottom within its margin. `squares` is the margins' covariance.

    The interval is unbounded when the data cannot tell the denominator from zero.
    """
    if bottom == 0:
        return Estimate(np.nan, np.nan, np.nan)
    middle, scale = top * bottom - squares[0, 1], bottom**2 - squares[1, 1]
    if scale <= 0:
        return Estimate(float(top / bottom), -np.inf, np.inf)
    root = np.sqrt(np.maximum(middle**2 - scale * (top**2 - squares[0, 0]), 0))
    return Estimate(float(top / bottom), float((middle - root) / scale), float((middle + root) / scale))


def across_draws(draws: Sequence[Estimate]) -> Estimate:
    """The mean of one estimate over random draws, such as those of a control.

    The interval adds the uncertainty from having few draws to that of a typical draw.
    """
    values = np.array([draw.value for draw in draws])
    mean, between = mean_margin(values)
    below = np.hypot(np.mean([draw.value - draw.low for draw in draws]), np.nan_to_num(between))
    above = np.hypot(np.mean([draw.high - draw.value for draw in draws]), np.nan_to_num(between))
    return Estimate(float(mean), float(mean - below), float(mean + above))


def mean_of_draws(draws: Sequence[np.ndarray], groups: Groups = None, bounds: Bounds = ANY) -> Estimate:
    """`across_draws` for a mean over rows, given each draw's rows. It is undefined without a draw."""
    if not len(draws):
        return Estimate(np.nan, np.nan, np.nan)
    return within(across_draws([mean_interval(values, groups) for values in draws]), bounds)


def _residuals(values: Float[np.ndarray, "row ..."], codes: Codes) -> Float[np.ndarray, "group ..."]:
    """Each group's summed residual, scaled so that their squares add up to the squared margin."""
    sums = np.zeros((codes.max() + 1, *values.shape[1:]))
    np.add.at(sums, codes, values - values.mean(0))
    return (sums.T * np.sqrt(residual_weights(np.bincount(codes)))).T


def metric_bounds(metric: object) -> Bounds:
    return CORRELATION if metric == "prob-diff" else (-np.inf, 0.0) if metric == "kl" else ANY


def fall_bounds(metric: object) -> Bounds:
    """Those of its fall from the intact model, which no edit can bring nearer to itself."""
    return (-2.0, 2.0) if metric == "prob-diff" else POSITIVE if metric == "kl" else ANY
