"""Whether the chosen gates cross on held-out pairs as they did on the pairs that chose them."""

from dataclasses import astuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from scipy.special import bdtrc

from workbench.across.crossings import Choice
from workbench.across.tables import mean_of
from workbench.results.intervals import Estimate, codings

_UNKNOWN = Estimate(np.nan, np.nan, np.nan)
_COLUMNS = ["rate", "low", "high", "p", "other_sides", "contrast", "contrast_low", "contrast_high"]


def confirm(
    choice: Choice, crossings: Float[np.ndarray, "pair set member"], groups: np.ndarray, sides: np.ndarray
) -> tuple[pd.DataFrame, dict[str, Estimate]]:
    """A row for each chosen gate, and the mean rates of the chosen and of the random gates."""
    # Each gate, random ones too, counts in the direction that it took on the fitting pairs.
    forward = crossings * np.where(choice.rates < 0, -1, 1)
    own = sides[:, None] == choice.sides
    rows = [
        (
            *astuple(_rate(values[kept], groups[kept])),
            min(1.0, len(choice.gates) * _sign_test(values[kept], groups[kept])),
            _rate(values[~kept], groups[~kept]).value,
            *astuple(_contrast(values, kept, groups)),
        )
        for values, kept in zip(forward[:, 0].T, own.T, strict=True)
    ]
    table = pd.DataFrame(
        {
            "layer": choice.layers,
            "gate": choice.gates,
            "side": choice.sides.astype(object),
            "turned": np.where(choice.rates[0] > 0, "on", "off").astype(object),
            "fit": np.abs(choice.rates[0]),
        }
    ).join(pd.DataFrame(rows, columns=_COLUMNS, dtype=float))
    table["confirmed"] = (table["p"] < 0.05) & (own.all(0) | (table["contrast_low"] > 0))

    def mean_rate(counted: Bool[np.ndarray, "pair member"], sets: int | slice) -> Estimate:
        used = counted.any(1)
        means = (forward * counted[:, None]).sum(2)[used] / counted.sum(1)[used, None]
        return _rate(means[:, sets], groups[used])

    rates = {"crossing": mean_rate(own, 0), "random crossing": mean_rate(own, slice(1, None))}
    return table, rates if own.all() else rates | {"other sides crossing": mean_rate(~own, 0)}


def _rate(values: np.ndarray, groups: np.ndarray) -> Estimate:
    if not len(values):
        return _UNKNOWN
    return Estimate(*map(float, np.clip(astuple(mean_of(values, groups)), -1, 1)))


def _contrast(values: np.ndarray, own: np.ndarray, groups: np.ndarray) -> Estimate:
    """The mean on the own side less that on the others. A group may have pairs on both."""
    if own.all() or not own.any():
        return _UNKNOWN
    ours, theirs, share = values[own].mean(), values[~own].mean(), own.mean()
    influence = np.where(own, (values - ours) / share, (theirs - values) / (1 - share))
    return mean_of(ours - theirs + influence, groups)


def _sign_test(values: np.ndarray, groups: np.ndarray) -> float:
    """The chance that at least as many groups would cross this way, if either way were as likely."""
    net = np.bincount(codings(groups, len(groups))[0], values)
    forward = int((net > 0).sum())
    return float(bdtrc(forward - 1, int((net != 0).sum()), 0.5)) if forward else 1.0
