"""Means, variances and the largest values of rows that arrive in pieces."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from workbench.errors import WorkbenchError, check_count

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
