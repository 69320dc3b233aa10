"""The values that a built-in metric can take, by its name."""

import numpy as np

from workbench.results.intervals import ANY, CORRELATION, POSITIVE, Bounds


def metric_bounds(metric: object) -> Bounds:
    return CORRELATION if metric == "prob-diff" else (-np.inf, 0.0) if metric == "kl" else ANY


def fall_bounds(metric: object) -> Bounds:
    """Those of its fall from the intact model, which no edit can bring nearer to itself."""
    return (-2.0, 2.0) if metric == "prob-diff" else POSITIVE if metric == "kl" else ANY
