"""How rows depend on each other: the permutations that respect it, and the units that are held out whole."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from workbench.errors import WorkbenchError, check_choice, check_count

NULLS = ("shift", "swap", "shuffle")
_TILES = 64  # about as many units as a grid is cut into
_MOST_UNITS = 512  # more groups than this are pooled, which keeps them independent
_ENOUGH_TO_SWAP = 8


@dataclass(frozen=True, eq=False)
class Layout:
    """Rows on a `grid` (the last axis varies fastest), in numbered `groups` such as documents, or neither."""

    rows: int
    null: str
    grid: tuple[int, ...] | None = None
    groups: Int[np.ndarray, " rows"] | None = None

    def permutation(self, rng: np.random.Generator) -> Int[np.ndarray, " rows"]:
        """For each row, the row whose concept value it gets under the null."""
        if self.null == "shuffle":
            return rng.permutation(self.rows)
        if self.grid is not None:
            # Slide a window over the field and its mirror images. Wrapping round instead would put a seam
            # into a field that is not periodic, and a rougher field is harder to match than the real one.
            slid = [(np.arange(size) + rng.integers(2 * size)) % (2 * size) for size in self.grid]
            folded = [np.minimum(at, 2 * len(at) - 1 - at) for at in slid]
            return np.arange(self.rows).reshape(self.grid)[np.ix_(*folded)].ravel()
        order, starts, sizes, places = self._members
        if self.null == "swap":
            source = rng.permutation(len(sizes))[self.groups]
            return order[starts[source] + places % sizes[source]]
        shifted = places + rng.integers(sizes)[self.groups]
        return order[starts[self.groups] + shifted % sizes[self.groups]]

    @cached_property
    def units(self) -> Int[np.ndarray, " rows"]:
        """Each row's unit of observation: its tile of the grid, or its group."""
        if self.grid is None and self.groups is None:
            return np.arange(self.rows) % _MOST_UNITS
        if self.groups is not None and self.groups.max() > 0:
            return self.groups % _MOST_UNITS
        grid = self.grid or (self.rows,)
        cuts = max(2, round(_TILES ** (1 / max(1, sum(size > 1 for size in grid)))))
        tiles = [min(cuts, size) for size in grid]
        bands = [np.arange(size) * count // size for size, count in zip(grid, tiles, strict=True)]
        return np.arange(math.prod(tiles)).reshape(tiles)[np.ix_(*bands)].ravel()

    def held_out(self, concept: Float[np.ndarray, " rows"], seed: int) -> Bool[np.ndarray, " rows"]:
        """Half of the units. Those of like concept value go to opposite sides, so both see the concept."""
        rng = np.random.default_rng(seed)
        means = np.bincount(self.units, concept) / np.bincount(self.units)
        held = np.empty(len(means), dtype=bool)
        held[np.lexsort([rng.random(len(means)), means])] = (np.arange(len(means)) + rng.integers(2)) % 2
        return held[self.units]

    def describe(self) -> str:
        if self.null == "shuffle":
            return "shuffles of the rows"
        if self.grid is not None:
            return "mirrored shifts of the grid"
        return "swaps of whole groups" if self.null == "swap" else "shifts within each group"

    @cached_property
    def _members(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The rows sorted by group, each group's start among them and size, and each row's place in it."""
        assert self.groups is not None
        order, sizes = np.argsort(self.groups, kind="stable"), np.bincount(self.groups)
        starts = np.cumsum(sizes) - sizes
        return order, starts, sizes, np.argsort(order) - starts[self.groups]


def layout_of(rows: int, *, grid: Sequence[int] | None, groups: Any, null: str | None = None) -> Layout:
    """Check the user's account of the rows, and choose the null that fits it."""
    if null is not None:
        check_choice("null", null, NULLS)
    if rows < 8:
        raise WorkbenchError(
            f"There are only {rows} rows of activations, and 8 are the least. Give more input."
        )
    if grid is not None:
        if groups is not None or null == "swap":
            raise WorkbenchError("A grid has no groups to swap. Give either grid= or groups=.")
        for size in np.atleast_1d(grid):
            check_count("Each size in grid", size)
        shape = tuple(int(size) for size in np.atleast_1d(grid))
        if math.prod(shape) != rows:
            raise WorkbenchError(f"grid={shape} has {math.prod(shape)} points, but there are {rows} rows.")
        return Layout(rows, null or "shift", grid=shape)
    if groups is None:
        if null not in (None, "shuffle"):
            raise WorkbenchError(f"null={null!r} needs to know how the rows lie. Give grid= or groups=.")
        return Layout(rows, "shuffle")
    codes = pd.factorize(np.asarray(groups).ravel(), use_na_sentinel=False)[0]
    return Layout(rows, null or ("swap" if codes.max() + 1 >= _ENOUGH_TO_SWAP else "shift"), groups=codes)
