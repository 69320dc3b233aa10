"""Measures of a dictionary that need no model."""

from functools import partial

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import normalize

from workbench.activations.sizing import summing_device
from workbench.atoms.controls import Basis
from workbench.atoms.dictionary import Dictionary
from workbench.atoms.evaluation_result import DENSE
from workbench.atoms.scaling import is_outlier
from workbench.errors import WorkbenchError
from workbench.kernels import linear, upload
from workbench.results.intervals import POSITIVE, Estimate, ratio_interval

ROWS_AT_ONCE = 1024


def variance_explained(h: Float[Tensor, "rows width"], reconstruction: Float[Tensor, "rows width"]) -> float:
    """One less the summed squared error over the summed squares about the mean: 0 for the mean, 1 for h."""
    rows = h.detach().cpu().double()
    error = (rows - reconstruction.detach().cpu()).square().sum()
    return float(1 - error / (rows - rows.mean(0)).square().sum())


def match_atoms(first: Basis, second: Basis) -> Float[Tensor, " atoms"]:
    """For each atom of `first`, the cosine of the nearest direction in `second`."""
    ours, theirs = normalize(first.directions, dim=1), normalize(second.directions, dim=1)
    if ours.shape[1] != theirs.shape[1]:
        raise WorkbenchError(f"Atoms of widths {ours.shape[1]} and {theirs.shape[1]} cannot be compared.")
    theirs = theirs.to(ours)
    return torch.cat([linear(rows, theirs.T).amax(1) for rows in ours.split(1024)])


class Tally:
    """Sums of a dictionary's errors and firings, kept by unit so that intervals can count units.

    Rows with a norm over `limit` are counted as `outliers` and otherwise left out. The sums stay on the
    device of `limit` until `finish` is called.
    """

    def __init__(self, dictionary: Dictionary, units: int, limit: Float[Tensor, ""]) -> None:
        self.dictionary, self.units, self.limit, self.outliers = dictionary, int(units), limit, 0
        zeros = partial(torch.zeros, dtype=torch.float64, device=summing_device(limit.device))
        self._sums = zeros(units, 5)  # rows, error, active atoms, squares, outliers
        self._totals, self._fired = zeros(units, dictionary.width), zeros(dictionary.latents)

    def add(self, h: Float[Tensor, "rows width"], units: Int[Tensor, " rows"]) -> None:
        """Count these rows, a part at a time, since their codes are dense."""
        device = self._sums.device
        for part, owners in zip(
            h.split(ROWS_AT_ONCE), upload(units, device).split(ROWS_AT_ONCE), strict=True
        ):
            outlying = is_outlier(part, self.limit)[:, None]
            active = ((self.dictionary.encode(part) != 0) & ~outlying).to(device)
            seen = self.dictionary._prepared(part)  # what processing takes away, no atom has explained
            rows, errors = (
                x.masked_fill(outlying, 0).to(device).double()
                for x in (seen, self.dictionary._own(seen.device)(seen) - seen)
            )
            odd = outlying[:, 0].to(rows)
            columns = [1 - odd, errors.square().sum(1), active.sum(1), rows.square().sum(1), odd]
            self._sums.index_add_(0, owners, torch.stack(columns, 1))
            self._totals.index_add_(0, owners, rows)
            self._fired += active.sum(0)

    def finish(self) -> "Tally":
        self._sums, self._totals, self._fired = self._sums.cpu(), self._totals.cpu(), self._fired.cpu()
        if not self._sums.isfinite().all():
            raise WorkbenchError("The activations hold NaN or infinite values. Run the model in float32.")
        self.outliers = int(self._sums[:, 4].sum())
        return self

    @property
    def rows(self) -> int:
        return int(self._sums[:, 0].sum())

    @property
    def density(self) -> Float[np.ndarray, " latents"]:
        """The share of rows on which each atom fires."""
        return self._fired.numpy() / self.rows

    def measures(self) -> dict[str, Estimate]:
        count, error, active, squares, _ = self._sums.numpy().T
        mean = self._totals.sum(0) / self.rows
        spread = squares - 2 * (self._totals @ mean).numpy() + count * float(mean @ mean)
        return {
            "variance_explained": ratio_interval(spread - error, spread, bounds=(-np.inf, 1)),
            "l0": ratio_interval(active, count, bounds=POSITIVE),
            "dead": Estimate(float((self.density == 0).mean()), np.nan, np.nan),
            "dense": Estimate(float((self.density > DENSE).mean()), np.nan, np.nan),
        }
