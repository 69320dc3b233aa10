"""Mean scores under other draws of the same pairs. A group of pairs is drawn as one."""

import numpy as np
from jaxtyping import Float, Int


def split_halves(groups: Int[np.ndarray, " pair"], rng: np.random.Generator) -> Int[np.ndarray, "2 pair"]:
    first = (rng.permutation(groups.max() + 1) % 2)[groups]
    return np.stack([first, 1 - first])


def reweighted(
    per_pair: Float[np.ndarray, "pair edge"], counts: Int[np.ndarray, "draw pair"]
) -> Float[np.ndarray, "draw edge"]:
    return (counts / counts.sum(1, keepdims=True)).astype(per_pair.dtype) @ per_pair


def leaders(score: Float[np.ndarray, " edge"], n: int) -> Int[np.ndarray, " n"]:
    """The places of the `n` largest absolute scores, in no order."""
    return np.argpartition(-np.abs(score), min(n, len(score)) - 1)[:n]
