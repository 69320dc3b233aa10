"""The values that a built-in metric can take, by its name."""

import numpy as np

from workbench.results.intervals import ANY, CORRELATION, POSITIVE, Bounds


def metric_bounds(metric: object) -> Bounds:
    return CORRELATION if metric == "prob-diff" else (-np.inf, 0.0) if metric == "kl" else ANY


def fall_bounds(metric: object) -> Bounds:
    """Those of its fall from the intact model, which no edit can bring nearer to itself."""
    return (-2.0, 2.0) if metric == "prob-diff" else POSITIVE if metric == "kl" else ANY


def ends(mean: np.ndarray, margin: np.ndarray, bounds: Bounds, prefix: str = "") -> dict[str, np.ndarray]:
    """The columns `low` and `high` of a table. Rounding may leave a mean itself just out of bounds."""
    low, high = np.clip([mean - margin, mean + margin], *bounds)
    return {f"{prefix}low": np.minimum(low, mean), f"{prefix}high": np.maximum(high, mean)}
