"""The statistics of gates, and their intervals as cells of a table."""

import numpy as np
from jaxtyping import Float

from workbench.results.bootstrap import Bootstrap, Draws
from workbench.results.intervals import ANY, Bounds, within


def columns(bootstrap: Bootstrap, name: str, values: Draws, bounds: Bounds = ANY) -> dict[str, float]:
    return bootstrap.estimate(values, bounds).cells(name)


def ratio_columns(
    bootstrap: Bootstrap, name: str, top: Draws, bottom: Draws, bounds: Bounds = ANY
) -> dict[str, float]:
    """`top / |bottom|`."""
    return within(bootstrap.ratio(top, np.copysign(1, bottom[0]) * bottom), bounds).cells(name)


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
