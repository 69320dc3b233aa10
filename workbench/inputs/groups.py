"""Which rows are not independent of one another."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Int


def linked(*columns: Iterable[Hashable]) -> Int[np.ndarray, " row"]:
    """A number from 0 up for each row. Rows that share a cell in any column share it; None links nothing."""
    rows = list(zip(*columns, strict=True))
    parents = list(range(len(rows)))

    def root(row: int) -> int:
        while parents[row] != row:
            parents[row] = parents[parents[row]]
            row = parents[row]
        return row

    first: dict[tuple[int, Hashable], int] = {}
    for row, cells in enumerate(rows):
        for mark in enumerate(cells):
            if mark[1] is not None:
                parents[root(row)] = root(first.setdefault(mark, row))
    return pd.factorize(np.array([root(row) for row in range(len(rows))], dtype=np.int64))[0]


def pair_groups(
    labels: Iterable[str | None], prompts: Sequence[tuple[Hashable, Hashable]]
) -> Int[np.ndarray, " pair"]:
    """Pairs that share a label or a clean prompt, or mirror one another, are one group."""
    return linked(labels, (clean for clean, _ in prompts), map(frozenset, prompts))
