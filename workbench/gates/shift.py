"""How the mean direction and the thresholds move between two corpora, against sampling noise."""

import numpy as np

from workbench.gates.decomposition import LayerGates
from workbench.gates.resampling import columns, cosine, divide, spearman
from workbench.results.bootstrap import FEWEST_GROUPS
from workbench.results.intervals import CORRELATION, POSITIVE


def shift_summary(first: LayerGates, second: LayerGates) -> dict[str, float]:
    """`*_chance` is what samples of these sizes pass one time in twenty when there is no real shift."""
    fewer = min(first.bootstrap, second.bootstrap, key=lambda bootstrap: bootstrap.groups)
    a, b = (
        side.bootstrap.means(side.survey.grouped("stream", side.layer), side.survey.counts)
        for side in (first, second)
    )
    moved = second.resting - first.resting
    size = np.median(np.abs(moved), 1)
    middle = (a[0] + b[0]) / 2
    nulls = cosine(middle + a - a[0], middle + b - b[0]), np.median(np.abs(moved - moved[0]), 1)
    chance = (np.percentile(nulls[0][1:], 5), np.percentile(nulls[1][1:], 95))
    return {
        "layer": first.layer,
        **columns(fewer, "cosine", cosine(a, b), CORRELATION),
        "cosine_chance": chance[0] if fewer.groups >= FEWEST_GROUPS else np.nan,
        **columns(
            fewer, "norm_ratio", divide(np.linalg.norm(b, axis=1), np.linalg.norm(a, axis=1)), POSITIVE
        ),
        **columns(fewer, "median_shift", np.median(moved, 1)),
        **columns(fewer, "typical_shift", size, POSITIVE),
        "typical_shift_chance": chance[1] if fewer.groups >= FEWEST_GROUPS else np.nan,
        **columns(fewer, "resting_spearman", spearman(first.resting, second.resting), CORRELATION),
        **columns(fewer, "duty_shift", second.duty.mean(1) - first.duty.mean(1)),
    }
