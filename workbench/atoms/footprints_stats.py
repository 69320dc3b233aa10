"""ESF80: the smallest share of points that holds 80% of the summed |change in output|."""

import numpy as np
from jaxtyping import Float, Int

SHARE = 0.8
_BINS = 512


def esf80(sizes: Float[np.ndarray, " points"]) -> float:
    """NaN where nothing changes."""
    running = np.cumsum(np.sort(sizes.astype(np.float64))[::-1])
    if not running[-1] > 0:
        return np.nan
    return float(np.searchsorted(running, SHARE * running[-1] * (1 - 1e-12)) + 1) / len(sizes)


def resampled_esf80(
    sizes: Float[np.ndarray, " points"],
    units: Int[np.ndarray, " points"],
    counts: Float[np.ndarray, "draws units"],
) -> Float[np.ndarray, " draws"]:
    """ESF80 of each bootstrap sample of units.

    Points are pooled into bins of neighbouring rank, a few percent wide, and ESF80 is interpolated within the
    bin where the sum crosses 80%. A sample then costs a small matrix product instead of a sort.
    """
    order = np.argsort(-sizes)
    bins = (np.log1p(np.arange(len(sizes))) / np.log1p(len(sizes)) * _BINS).astype(int)
    cells, shape = units[order] * _BINS + bins, (counts.shape[1], _BINS)
    mass, points = (
        counts @ np.bincount(cells, weights, minlength=shape[0] * _BINS).reshape(shape).cumsum(1)
        for weights in (sizes[order], None)
    )
    wanted = SHARE * mass[:, -1] * (1 - 1e-12)
    draws, crossing = np.arange(len(counts)), (mass >= wanted[:, None]).argmax(1)
    mass_before, points_before = (np.where(crossing > 0, a[draws, crossing - 1], 0) for a in (mass, points))
    with np.errstate(invalid="ignore"):  # a sample in which nothing changes has no ESF80
        inside = (wanted - mass_before) / (mass[draws, crossing] - mass_before)
    return np.ceil(points_before + inside * (points[draws, crossing] - points_before)) / points[:, -1]


def proportional(sizes: Float[np.ndarray, " points"], activation: Float[np.ndarray, " points"]) -> bool:
    """Whether a footprint is a multiple of |activation|, as it must be under a linear read-out."""
    first, second = sizes.astype(np.float64), np.abs(activation)
    scale = np.linalg.norm(first) * np.linalg.norm(second)
    return bool(scale > 0 and first @ second / scale > 1 - 1e-7)
