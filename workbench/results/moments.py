"""Statistics of values that come a batch at a time, in memory that does not grow with their number."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from workbench.errors import WorkbenchError, check_count
from workbench.results.intervals import codings, combined, residual_weights


class PairMoments:
    """What `mean_margin` gives, from values that come a batch at a time."""

    def __init__(self, factors: Int[np.ndarray, "pair factor"]) -> None:
        self._parts = [_Grouped(codes) for codes in codings(factors, len(factors))]

    @property
    def used(self) -> bool:
        return self._parts[0]._sums is not None

    def add(self, rows: list[int], values: Float[Tensor, "batch item"]) -> None:
        for part in self._parts:
            part.add(rows, values)

    def state(self) -> dict[str, np.ndarray]:
        """All that has been added, for `absorb` in another process or a later one."""
        return {f"{n}/{name}": x for n, part in enumerate(self._parts) for name, x in part.state().items()}

    def absorb(self, state: dict[str, np.ndarray]) -> None:
        """Add the `state` of other pairs, which is used up. A group may have pairs on both sides."""
        for n, part in enumerate(self._parts):
            part.absorb({name.partition("/")[2]: x for name, x in state.items() if name.startswith(f"{n}/")})

    def result(self) -> tuple[Float[np.ndarray, " item"], Float[np.ndarray, " item"]]:
        """The mean, and half the width of its 95% interval."""
        means, margins = zip(*(part.result() for part in self._parts), strict=True)
        return means[0], combined(margins)


class _Grouped:
    """Pairs of one group are summed until the group is complete, and then count as one observation."""

    def __init__(self, groups: np.ndarray) -> None:
        self._groups = groups
        self._sizes = np.bincount(groups)
        self._weights = residual_weights(self._sizes)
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
        if self._sums is None:
            return {}
        unfinished = {f"open.{group}.{self._seen[group]}": value for group, value in self._open.items()}
        return {name: values.cpu().numpy() for name, values in ({"sums": self._sums} | unfinished).items()}

    def absorb(self, state: dict[str, np.ndarray]) -> None:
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
        total, squares, sized = self._sums
        value, weight = value.to(total.dtype), float(self._weights[group])
        total += value
        squares.addcmul_(value, value, value=weight)
        sized.add_(value, alpha=weight * int(self._sizes[group]))

    def result(self) -> tuple[Float[np.ndarray, " item"], Float[np.ndarray, " item"]]:
        assert self._sums is not None
        total, squares, sized = self._sums
        mean = total / len(self._groups)
        residuals = (
            (-2 * sized).add_(mean, alpha=float(self._weights @ self._sizes**2)).mul_(mean).add_(squares)
        )
        return mean.cpu().numpy(), residuals.clamp_(min=0).sqrt_().cpu().numpy()


_PIECE = 1 << 20  # values widened to float64 at a time


@dataclass(frozen=True)
class Statistics:
    """For each unit of a site. `variance` is divided by `count`, and the top comes largest first."""

    count: int
    mean: Float[Tensor, "*unit"]
    variance: Float[Tensor, "*unit"]
    top_values: Float[Tensor, "top ..."]
    top_rows: Int[Tensor, "top ..."]


def summarise(chunks: Iterable[tuple[np.ndarray, Tensor]], top: int = 0) -> Statistics:
    """One pass over (row numbers, rows), merging centred sums in float64 so that a large mean is safe."""
    check_count("top", top, 0)
    count, mean, squares = 0, torch.zeros(()), torch.zeros(())
    values, rows = torch.zeros(0), torch.zeros(0, dtype=torch.long)
    for numbers, chunk in chunks:
        size = max(1, _PIECE // math.prod(chunk.shape[1:]))
        for at in range(0, len(chunk), size):
            x = chunk[at : at + size].double()
            if not count:
                mean, squares, values, rows = (
                    torch.zeros_like(x[0]),
                    torch.zeros_like(x[0]),
                    x[:0],
                    x[:0].long(),
                )
            centre, total = x.mean(0), count + len(x)
            shift = centre - mean
            squares += (x - centre).square_().sum(0) + shift.square() * (count * len(x) / total)
            mean, count = mean + shift * (len(x) / total), total
            if top:
                best, where = x.topk(min(top, len(x)), 0)
                rows = torch.cat([rows, torch.from_numpy(numbers[at : at + size])[where]])
                values, order = torch.cat([values, best]).topk(min(top, count), 0)
                rows = rows.gather(0, order)
    if not count:
        raise WorkbenchError("No rows were chosen. Check the mask or slice.")
    return Statistics(count, mean, squares / count, values, rows)
