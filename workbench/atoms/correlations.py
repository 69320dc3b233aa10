"""Correlations of atoms with a concept: over all atoms, under a null that respects the rows, and held out."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from workbench.errors import WorkbenchError, check_choice, check_count
from workbench.results.bootstrap import Bootstrap
from workbench.results.intervals import CORRELATION
from workbench.sae.bases import Basis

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


MAX_ACTIVE = 200_000_000  # non-zero activations
_AT_ONCE = 1 << 22  # numbers in a dense temporary
_RANDOM_PAIRS = 99

Column = Float[np.ndarray, " rows"]
Mask = Bool[np.ndarray, " rows"]


class Codes:
    """Every atom's activation on every row, held sparse so that a wide dictionary fits in memory."""

    def __init__(self, basis: Basis, h: Float[Tensor, "rows width"]) -> None:
        parts, active = [], 0
        with torch.no_grad():
            for rows in h.split(max(1, _AT_ONCE // len(basis.directions))):
                parts.append(scipy.sparse.csr_array(basis.encode(rows).float().cpu().numpy()))
                active += parts[-1].nnz
                if active * len(h) / (len(parts) * len(h[: parts[0].shape[0]])) > MAX_ACTIVE:
                    raise WorkbenchError(
                        f"{len(h):,} rows give over {MAX_ACTIVE:,} non-zero activations. Give less input."
                    )
        self.values = scipy.sparse.vstack(parts).T.tocsr().astype(np.float64)  # [atoms, rows]
        if not np.isfinite(self.values.data).all():
            raise WorkbenchError(
                "Some activations are NaN or infinite. Check the inputs and the model's dtype."
            )
        self._squares = self.values.power(2)

    def of(self, atoms: Sequence[int] | np.ndarray) -> Float[np.ndarray, "atoms rows"]:
        return self.values[np.asarray(atoms)].toarray()

    def activity(self) -> Float[np.ndarray, " atoms"]:
        """Each atom's mean absolute activation."""
        return abs(self.values).mean(axis=1)

    def correlations(
        self, concepts: Float[np.ndarray, "*concepts rows"], on: Mask | None = None
    ) -> Float[np.ndarray, "*concepts atoms"]:
        """Pearson's r over the rows `on`; 0 where the atom or the concept is constant there."""
        weights = np.ones(concepts.shape[-1]) if on is None else on.astype(float)
        sums, squares = self.values @ weights, self._squares @ weights
        spread = squares - sums**2 / weights.sum()
        centred = (concepts - (concepts @ weights)[..., None] / weights.sum()) * weights
        size = np.einsum("...r,...r->...", centred, centred)
        size = np.where(size > 1e-20 * weights.sum(), size, np.inf)
        scale = np.sqrt(size[..., None] * np.where(spread > 1e-11 * squares, spread, np.inf))
        return np.clip((self.values @ centred.T).T / scale, -1, 1)


def standardized(concept: Column) -> Column:
    scaled = concept / np.abs(concept).max()
    return (scaled - scaled.mean()) / scaled.std()


def null_maxima(
    codes: Codes, concept: Column, layout: Layout, permutations: int, seed: int
) -> tuple[Float[np.ndarray, " permutations"], float]:
    """The largest |r| of any atom with each permuted concept, and the share of these left unchanged."""
    rng = np.random.default_rng(seed)
    maxima, unchanged = [], 0
    batch = max(1, min(32, _AT_ONCE // len(concept)))
    for start in range(0, permutations, batch):
        moved = concept[np.stack([layout.permutation(rng) for _ in range(min(batch, permutations - start))])]
        maxima.append(np.abs(codes.correlations(moved)).max(1))
        unchanged += int((moved == concept).all(1).sum())
    return np.concatenate(maxima), unchanged / permutations


class HeldOut:
    """Fits of one concept that are made on half of the units and judged on the other half."""

    def __init__(self, codes: Codes, name: str, concept: Column, layout: Layout, seed: int) -> None:
        self.codes, self.concept = codes, concept
        self.held = layout.held_out(concept, seed)
        if any(len(np.unique(concept[side])) < 2 for side in (self.held, ~self.held)):
            raise WorkbenchError(
                f"The concept {name!r} varies in too few places to choose an atom on one half of the input "
                "and judge it on the other. Give more input in which it varies."
            )
        self.selection = codes.correlations(concept, ~self.held)
        self.ranking = np.argsort(-np.abs(self.selection), kind="stable")[: np.count_nonzero(self.selection)]
        if not len(self.ranking):
            raise WorkbenchError(
                "No atom varies on these inputs. Check that the dictionary is for this site."
            )
        self._units: Int[np.ndarray, " held"] = np.unique(layout.units[self.held], return_inverse=True)[1]
        self._rng = np.random.default_rng(seed)
        self._draws = Bootstrap(np.bincount(self._units), seed=seed)

    def correlation(self, atom: int) -> tuple[float, float, float]:
        """Pearson's r on the held-out rows, and its interval. An atom that is constant there scores 0."""
        z, c = self.codes.of([atom])[0, self.held], self.concept[self.held]
        z = z - z.mean()
        mean_z, mean_c, zz, cc, zc = self._means(z, c, z * z, c * c, z * c)
        spread = (zz - mean_z**2) * (cc - mean_c**2)
        r = (zc - mean_z * mean_c) / np.sqrt(np.where(spread > 1e-12 * zz[0] * cc[0], spread, np.inf))
        return astuple(self._draws.estimate(r, CORRELATION))

    def pair(self) -> dict[str, float] | None:
        """The bilateral pair beside its controls; None unless atoms of both signs exist."""
        positive, negative = int(self.selection.argmax()), int(self.selection.argmin())
        if not self.selection[positive] > 0 > self.selection[negative]:
            return None
        best, c = self.ranking[0], self.concept[self.held]
        one, two = self._squared_errors([best, negative if best == positive else positive])
        mean, square, error_one, error_two = self._means(c, c * c, one, two)
        variance = np.where(square - mean**2 > 1e-12, square - mean**2, np.nan)
        gain = (error_one - error_two) / variance
        _, low, high = astuple(self._draws.estimate(gain))

        others = np.setdiff1d(self.ranking, [positive, negative])
        partners = self._rng.permutation(others)[:_RANDOM_PAIRS]
        beside = np.array([self._r_squared([best, partner]) for partner in partners]).reshape(-1, 2)
        pairs = [np.sort(self._rng.choice(len(self.ranking), 2, replace=False)) for _ in partners]
        random = np.array([self._r_squared(self.ranking[pair]) for pair in pairs]).reshape(-1, 2)
        partner_gains, random_gains = beside[:, 1] - beside[:, 0], random[:, 1] - random[:, 0]
        return {
            "positive": positive,
            "negative": negative,
            "r2_best": 1 - error_one[0] / variance[0],
            "r2_pair": 1 - error_two[0] / variance[0],
            "gain": gain[0],
            "low": low,
            "high": high,
            # Medians: a fit to an atom that hardly fires can be arbitrarily bad on held-out rows.
            "r2_random": np.median(random[:, 1]) if len(others) else np.nan,
            "random_gain": np.median(random_gains) if len(others) else np.nan,
            "partner_gain": np.median(partner_gains) if len(others) else np.nan,
            "p": (1 + np.sum(partner_gains >= gain[0] - 1e-12)) / (1 + len(partners)),
        }

    def _squared_errors(self, pair: Sequence[int] | np.ndarray) -> Float[np.ndarray, "2 held"]:
        """On held-out rows: of the least-squares fit from the first atom, and of the fit from both."""
        z = self.codes.of(pair)
        chosen, c = z.compress(~self.held, axis=1), self.concept[~self.held]
        mean = chosen.mean(1, keepdims=True)
        chosen -= mean
        gram, moment = chosen @ chosen.T, chosen @ c
        slopes = np.array([[moment[0] / gram[0, 0], 0], np.linalg.lstsq(gram, moment, rcond=1e-10)[0]])
        return (slopes @ (z.compress(self.held, axis=1) - mean) + c.mean() - self.concept[self.held]) ** 2

    def _r_squared(self, pair: Sequence[int] | np.ndarray) -> Float[np.ndarray, " 2"]:
        return 1 - self._squared_errors(pair).mean(1) / self.concept[self.held].var()

    def _means(self, *columns: np.ndarray) -> Float[np.ndarray, "columns samples"]:
        """Means of held-out columns: first as they are, then in each bootstrap sample."""
        sums = np.stack([np.bincount(self._units, column) for column in columns], 1)
        return self._draws.means(sums, np.bincount(self._units)).T
