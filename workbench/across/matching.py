"""Random sets of atoms or gates that the prompts move about as far as the chosen ones."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

NEAREST = 10


@dataclass(frozen=True)
class Selection:
    """`size` is the length of what a random set writes, as a share of what the chosen set writes."""

    chosen: Int[np.ndarray, " member"]
    random: Int[np.ndarray, "draw member"]
    size: float

    @property
    def sets(self) -> Int[np.ndarray, "set member"]:
        """The chosen set, and then the random ones."""
        return np.vstack([self.chosen, self.random])


def with_controls(
    chosen: Int[np.ndarray, " member"],
    energy: Float[np.ndarray, " candidate"],
    draws: int,
    rng: np.random.Generator,
    layers: Int[np.ndarray, " candidate"] | None = None,
) -> Selection:
    """Stand a random candidate in for each chosen one, from the nearest in `energy` on a log scale.

    `energy` is the mean squared length of the change that a candidate writes. No set holds a candidate twice.
    Stand-ins come from the same layer, and have some energy, for as long as any such are left.
    """
    logs = np.log(np.maximum(energy, 1e-300))
    sets = np.zeros((draws, len(chosen)), dtype=np.int64)
    free = np.setdiff1d(np.arange(len(energy)), chosen)
    for place, member in enumerate(chosen):
        unfit = 2 * (energy[free] == 0) + (layers is not None and layers[free] != layers[member])
        order = np.lexsort((np.abs(logs[free] - logs[member]), unfit))[: NEAREST + place]
        for drawn in sets:
            left = order[~np.isin(free[order], drawn[:place])][:NEAREST]
            drawn[place] = free[rng.choice(left[unfit[left] == unfit[left[0]]])]
    own = energy[chosen].sum()
    return Selection(chosen, sets, float(np.sqrt(energy[sets].sum(1).mean() / own)) if own else np.nan)
