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
        for group, value in zip(self._groups[rows].tolist(), values, strict=True):
            self._join(group, value, 1)

    def state(self) -> dict[str, np.ndarray]:
        """All that has been added, for `absorb` in another process or a later one."""
        if self._sums is None:
            return {}
        unfinished = {f"open.{group}.{self._seen[group]}": value for group, value in self._open.items()}
        return {name: values.cpu().numpy() for name, values in ({"sums": self._sums} | unfinished).items()}

    def absorb(self, state: dict[str, np.ndarray]) -> None:
        """Add the `state` of other pairs, which is used up. A group may have pairs on both sides."""
        if "sums" in state:
            sums = torch.from_numpy(state["sums"])
            self._sums = sums if self._sums is None else self._sums.add_(sums)
        for name in sorted(name for name in state if name.startswith("open.")):
            group, count = map(int, name.split(".")[1:])
            self._join(group, torch.from_numpy(state[name]), count)

    def _join(self, group: int, value: Float[Tensor, " item"], count: int) -> None:
        assert self._sums is not None
        value = value + self._open.pop(group) if group in self._open else value
        self._seen[group] += count
        if self._seen[group] < self._sizes[group]:
            self._open[group] = value.clone()
            return
        total, squares, weighted = self._sums
        value = value.to(total.dtype)
        total += value
        squares.addcmul_(value, value)
        weighted.add_(value, alpha=int(self._sizes[group]))

    def result(self) -> tuple[Float[np.ndarray, " item"], Float[np.ndarray, " item"]]:
        """The mean, and half the width of its 95% interval."""
        assert self._sums is not None
        total, squares, weighted = self._sums
        mean = total / len(self._groups)
        residuals = (-2 * weighted).add_(mean, alpha=float((self._sizes**2).sum())).mul_(mean).add_(squares)
        return mean.cpu().numpy(), margin(
            residuals.clamp_(min=0).cpu().numpy(), len(self._groups), len(self._sizes)
        )
