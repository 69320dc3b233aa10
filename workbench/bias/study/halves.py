"""Edge scores summed by fold of words, and the circuits of random halves of those folds.

Two circuits that rest on the same words share the accidents of that sample. So circuits are always compared
across disjoint halves, and a set-up compared with itself in that way gives the ceiling.
"""

import warnings
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float, Int

from workbench.bias.pairs import EDGE_METRICS
from workbench.bias.study.setups import FOLDS, Design, Setup, is_held_out
from workbench.edges.attribute import attribute
from workbench.edges.graph import Edges
from workbench.edges.scores import EdgeScores
from workbench.models.model import Model
from workbench.results.bootstrap import margin, resample
from workbench.results.intervals import Estimate, within

DRAWS = 50

# The first axis is plain halves, then halves whose folds were drawn again with replacement.
Circuits = Int[np.ndarray, "2 draw half top"]
Draws = Float[np.ndarray, "2 draw"]


@dataclass(frozen=True)
class Scored:
    """A set-up's scores over all its words, and their sums by fold."""

    scores: EdgeScores
    sums: Float[np.ndarray, "fold edge"]

    @property
    def fitted(self) -> Float[np.ndarray, " edge"]:
        """The size of each edge's score, in no particular unit, without the held-out words."""
        return np.abs(self.sums[~is_held_out(np.arange(FOLDS))].sum(0))

    def circuits(self, top: int, seed: int) -> Circuits:
        """The top edges of each half. A half with none of this set-up's words is filled with -1."""
        weights = _half_weights(seed)
        found = np.full((*weights.shape[:-1], top), -1)
        for place in np.ndindex(weights.shape[:-1]):
            if (size := np.abs(weights[place] @ self.sums)).any():
                found[place] = np.argpartition(-size, top - 1)[:top]
        return found


def score(model: Model, setup: Setup, design: Design) -> Scored:
    scores = attribute(
        model,
        setup.pairs,
        method=design.method,
        steps=design.steps,
        metric=EDGE_METRICS[design.metric],
        per_pair=True,
        bos=design.bos,
        unequal="error",
        batch_size=design.batch_size,
    )
    membership = (np.arange(FOLDS)[:, None] == setup.folds).astype(np.float32)
    return Scored(replace(scores, per_pair=None), membership @ np.asarray(scores.per_pair))


def jaccard(first: Edges, second: Edges) -> float:
    if first[0] < 0 or second[0] < 0:
        return np.nan
    shared = len(np.intersect1d(first, second, assume_unique=True))
    return shared / (len(first) + len(second) - shared)


def across(first: Circuits, second: Circuits) -> Draws:
    """The Jaccard overlap of one's circuit on each half with the other's on the opposite half."""
    found = np.empty(first.shape[:-1])
    for kind, draw, half in np.ndindex(found.shape):
        found[kind, draw, half] = jaccard(first[kind, draw, half], second[kind, draw, 1 - half])
    return found.mean(-1)


def estimate(draws: Draws, lowest: float = 0.0) -> Estimate:
    """The mean over plain halves, with an interval as wide as the resampled halves scatter.

    That scatter holds both the choice of halves and the sampling of words, so it errs on the wide side.
    """
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # no usable draw gives NaN
        value, resampled = np.nanmean(draws, 1)
    # Drawing folds again makes circuits less alike, so only the scatter is taken from it.
    half = float(margin(np.append(resampled, draws[1]), FOLDS // 2))
    return within(Estimate(value, value - half, value + half), (lowest, 1))


def columns(found: Estimate, name: str, prefix: str | None = None) -> dict[str, float]:
    """An estimate as three cells of a table."""
    prefix = f"{name}_" if prefix is None else prefix
    return {name: found.value, f"{prefix}low": found.low, f"{prefix}high": found.high}


def _half_weights(seed: int) -> Float[np.ndarray, "2 draw half fold"]:
    rng = np.random.default_rng(seed)
    weights = np.zeros((2, DRAWS, 2, FOLDS), dtype=np.float32)
    for draw in range(DRAWS):
        for half, folds in enumerate(np.split(rng.permutation(FOLDS), 2)):
            weights[0, draw, half, folds] = 1
            weights[1, draw, half, folds] = resample(len(folds), 1, rng)[0]
    return weights
