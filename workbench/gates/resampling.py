"""The bootstrap over documents, on sums that are already taken for each group of documents."""

import numpy as np
from jaxtyping import Float
from scipy.special import stdtrit

ANY = (-np.inf, np.inf)
SHARE = (0.0, 1.0)
CORRELATION = (-1.0, 1.0)


class Bootstrap:
    """Weights that resample groups. Draw 0 is the data as they are."""

    def __init__(self, groups: int, draws: int, seed: int) -> None:
        self.groups = groups
        resampled = np.random.default_rng(seed).multinomial(groups, np.full(groups, 1 / groups), draws)
        self.weights = np.vstack([np.ones(groups), resampled])

    def means(
        self, sums: Float[np.ndarray, "group ..."], counts: Float[np.ndarray, " group"]
    ) -> Float[np.ndarray, "draw ..."]:
        return np.tensordot(self.weights / (self.weights @ counts)[:, None], sums, 1)

    def margin(self, values: Float[np.ndarray, "draw ..."]) -> np.ndarray:
        """Half the width of a 95% interval: Student's quantile times the bootstrap's standard error.

        Percentiles would not do for a rank correlation, which resampling biases low.
        """
        if self.groups < 2:
            return values[0] * np.nan
        widen = stdtrit(self.groups - 1, 0.975) * np.sqrt(self.groups / (self.groups - 1))
        return widen * values[1:].std(0, ddof=1)

    def columns(
        self, name: str, values: Float[np.ndarray, " draw"], bounds: tuple[float, float] = ANY
    ) -> dict[str, float]:
        """A statistic and the ends of its interval, as cells of a table."""
        half = self.margin(values)
        return _cells(name, values[0], *np.clip([values[0] - half, values[0] + half], *bounds))

    def ratio_columns(
        self, name: str, top: Float[np.ndarray, " draw"], bottom: Float[np.ndarray, " draw"]
    ) -> dict[str, float]:
        """`top / |bottom|`. A ratio is skewed, so its interval is one of percentiles."""
        ratios = divide(top, np.abs(bottom))
        if self.groups < 2 or np.isnan(ratios[0]):
            return _cells(name, ratios[0], np.nan, np.nan)
        draws = np.where(np.isnan(ratios), np.copysign(np.inf, top), ratios)[1:]
        return _cells(name, ratios[0], *np.percentile(draws, [2.5, 97.5], method="nearest"))


def divide(top: np.ndarray, bottom: np.ndarray | float) -> np.ndarray:
    """NaN, and no warning, where `bottom` is zero."""
    return top / np.where(bottom == 0, np.nan, bottom)


def cosine(a: Float[np.ndarray, "*rows size"], b: Float[np.ndarray, "*others size"]) -> np.ndarray:
    return divide((a * b).sum(-1), np.sqrt((a * a).sum(-1) * (b * b).sum(-1)))


def spearman(a: Float[np.ndarray, "*rows gate"], b: Float[np.ndarray, "*others gate"]) -> np.ndarray:
    """Spearman's correlation along the last axis; NaN where either side is constant."""
    from scipy.stats import rankdata

    middle = (a.shape[-1] + 1) / 2
    return cosine(rankdata(a, axis=-1) - middle, rankdata(b, axis=-1) - middle)


def _cells(name: str, value: float, low: float, high: float) -> dict[str, float]:
    return {name: float(value), f"{name}_low": float(low), f"{name}_high": float(high)}
