"""A running mean over pairs with its interval, in memory that does not grow with the number of pairs."""

from collections import Counter

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from workbench.results.intervals import margin


class PairMoments:
    """Pairs of one group are summed until the group is complete, and then count as one observation."""

    def __init__(self, groups: np.ndarray) -> None:
        self._groups = groups
        self._sizes = np.bincount(groups)
        self._seen: Counter[int] = Counter()
        self._open: dict[int, Tensor] = {}
        self._sums: Tensor | None = None

    def add(self, rows: list[int], values: Float[Tensor, "batch item"]) -> None:
        if self._sums is None:
            exact = torch.float32 if values.device.type == "mps" else torch.float64  # MPS has no float64
            self._sums = values.new_zeros(3, values.shape[1], dtype=exact)
        total, squares, weighted = self._sums
        for group, value in zip(self._groups[rows].tolist(), values, strict=True):
            value = value + self._open.pop(group) if group in self._open else value
            self._seen[group] += 1
            if self._seen[group] < self._sizes[group]:
                self._open[group] = value.clone()
                continue
            value = value.to(total.dtype)
            total += value
            squares.addcmul_(value, value)
            weighted.add_(value, alpha=int(self._sizes[group]))

    def result(self) -> tuple[Float[np.ndarray, " item"], Float[np.ndarray, " item"]]:
        """The mean, and half the width of its 95% interval."""
        assert self._sums is not None
        total, squares, weighted = self._sums
        mean = total / len(self._groups)
        residuals = (squares - 2 * mean * weighted + mean**2 * float((self._sizes**2).sum())).clamp(min=0)
        return mean.cpu().numpy(), margin(residuals.cpu().numpy(), len(self._groups), len(self._sizes))
