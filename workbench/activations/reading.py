"""Run a model over windows of text and gather the chosen rows. Nothing is stored here."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import get_args

import numpy as np
import torch
from torch import Tensor

from workbench.errors import WorkbenchError, check_choice, check_count
from workbench.inputs.windows import Indices, TokenizedText, WindowBatch
from workbench.models.anatomy import wide
from workbench.models.edits import numbered
from workbench.models.hooks import Positions, as_positions, has_hooks, hooked, read_sites
from workbench.models.model import Model, Outline
from workbench.models.points import PATTERN
from workbench.models.precision import check_precision, is_narrow
from workbench.models.predict import over_batches, site_shape, site_values, tokens_a_batch
from workbench.models.sites import AnyModel, SiteNames, resolve_sites, root_of
from workbench.options import Precision
from workbench.runtime import ranks
from workbench.runtime.kernels import upload

DTYPES = get_args(Precision)
INDEX = ("document", "window", "position", "token")
_JUDGED_WINDOWS = 4  # more would not help: an activation is no mean


class Capture:
    """The rows that a text gives at some sites: `counts` for each window, each of shape `shapes[site]`.

    With `inputs`, window i stands for `inputs[i]`, and a module's whole output for it is one row.
    """

    def __init__(
        self,
        model: AnyModel,
        text: TokenizedText,
        sites: SiteNames,
        *,
        skip: int = 1,
        positions: Positions = None,
        dtype: str | torch.dtype | None = None,
        batch_tokens: int | None = None,
        inputs: Tensor | None = None,
    ) -> None:
        check_count("skip", skip, 0)
        check_count("batch_tokens", 1 if batch_tokens is None else batch_tokens)
        self.model, self.text, self.sites, self.inputs = model, text, resolve_sites(model, sites), inputs
        self.skip, self.positions = int(skip), as_positions(positions)
        self.counts, longest = self._count_rows(), int(text.lengths.max())
        if isinstance(model, Model):
            self.shapes = {site.name: site_shape(model, site, longest) for site in self.sites}
            self.dtype = pick_dtype(dtype or model.dtype)
        else:
            sample = self._probe()
            self.shapes = {name: tuple(x.shape[2:]) for name, x in sample.items()}
            self.dtype = pick_dtype(dtype or getattr(model, "dtype", None) or _float_type(sample))
        values = sum(map(math.prod, self.shapes.values()))
        self.row_bytes = values * self.dtype.itemsize
        self.token_bytes = 4 * values + self.row_bytes  # as the model gives them, and as they are kept
        if isinstance(model, Model) and any(site.kind == PATTERN for site in self.sites):
            self.token_bytes += 12 * model.shape.heads * longest  # all heads' patterns are formed
        self.batch_tokens = batch_tokens or tokens_a_batch(model, longest, self.token_bytes)
        if is_narrow(model) and not isinstance(model, Outline):
            self._check_precision()

    def _check_precision(self) -> None:
        filled = np.flatnonzero(self.counts)

        def activations(rows: list[int]) -> Tensor:
            return torch.cat([x.flatten() for row in rows for x in self.run([filled[row]])[0].values()])

        check_precision(self.model, min(len(filled), _JUDGED_WINDOWS), activations, "the activations")

    def run(
        self, windows: Indices, advance: Callable[[int], object] | None = None
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Each site's rows and the columns of their index, on the CPU and in the order of `windows`.

        Rows gather on their site's device, so the host waits for it only once they are all there.
        """
        windows = np.asarray(windows, np.int64)
        counts = self.counts[windows]
        starts = dict(zip(windows.tolist(), counts.cumsum() - counts, strict=True))
        assert len(starts) == len(windows), "a window was asked for twice"
        total = int(counts.sum())
        values = {name: torch.zeros(0, *shape, dtype=self.dtype) for name, shape in self.shapes.items()}
        index = {name: np.zeros(total, np.int64) for name in INDEX}

        def fill(batch: WindowBatch) -> int:
            kept = batch.keep(skip=self.skip, positions=self.positions)
            row, at = kept.nonzero()
            first = np.array([starts[window] for window in batch.windows])
            target = first[row] + kept.cumsum(1)[row, at] - 1
            columns = batch.documents[row], batch.windows[row], at, batch.ids[row, at]
            for name, column in zip(INDEX, columns, strict=True):
                index[name][target] = column
            for name, x in self._read(batch).items():
                if not len(values[name]):
                    values[name] = x.new_zeros(total, *self.shapes[name], dtype=self.dtype)
                rows, places, targets = upload(np.stack([row, at, target]), x.device)
                # A shorter window's attention pattern has fewer keys; the rest stay zero.
                part = values[name][(slice(None), *map(slice, x.shape[2:]))]
                part[targets] = x[rows, places].to(self.dtype)
            return len(row)

        # Another module may attend in both directions and takes no mask from us, so it gets no padding.
        padding = 0.1 if isinstance(self.model, Model) else 0
        options = {"batch_tokens": self.batch_tokens, "windows": windows[counts > 0], "padding": padding}
        with evaluating(self.model):
            for _, filled in over_batches(self.text, fill, **options):
                if advance is not None:
                    advance(filled)
        for name in values:
            values[name] = values[name].cpu()
            self._check_finite(name, values[name], index["document"])
        return values, {name: torch.from_numpy(column) for name, column in index.items()}

    def check_same_hooks(self) -> None:
        """Refuse to pool the rows of ranks whose hooks edit the model in different ways."""
        if ranks.world() == 1 or not any(ranks.gather(has_hooks(self.model), "comparing hooks")):
            return
        window = int(np.where(self.counts > 0, self.text.lengths, 0).argmax())
        for name, rows in self.run([window])[0].items():
            mine = wide(rows)
            main = ranks.total(mine * ranks.is_main(), "comparing hooks")
            if any(ranks.gather(bool((mine - main).norm() > 1e-4 * main.norm()), "comparing hooks")):
                raise WorkbenchError(
                    f"The ranks' hooks give different values at {name}, so their rows "
                    "cannot be pooled. For a separate job on each rank, use `with wb.alone():`."
                )

    def _count_rows(self) -> np.ndarray:
        counts = np.zeros(len(self.text), np.int64)
        for batch in self.text.batches(batch_tokens=1 << 16, padding=1):
            counts[batch.windows] = batch.keep(skip=self.skip, positions=self.positions).sum(1)
        if not counts.any():
            asked = f"positions={self.positions}" if self.positions else f"skip={self.skip}"
            raise WorkbenchError(
                f"{asked} leaves no token: the longest window has {self.text.lengths.max()}. Change it."
            )
        return counts

    def _probe(self) -> dict[str, Tensor]:
        batch = self.text.batch([int(self.text.lengths.argmax())])
        calls: list[str] = []
        with evaluating(self.model):
            with ExitStack() as stack, torch.no_grad():
                for site in self.sites:
                    stack.enter_context(hooked(self.model, site, partial(_log, calls, site.name)))
                self.model(self._input(batch))
            if repeated := [name for name in calls if calls.count(name) > 1]:
                raise WorkbenchError(
                    f"{repeated[0]} runs several times in one pass, so it names no one place. "
                    "Name the module before or after it."
                )
            return self._read(batch)

    def _input(self, batch: WindowBatch) -> Tensor:
        x = (
            torch.from_numpy(batch.ids)
            if self.inputs is None
            else self.inputs[torch.from_numpy(batch.windows)]
        )
        weight = next(root_of(self.model).parameters(), x)
        return upload(x, weight.device, weight.dtype if x.is_floating_point() else x.dtype)

    def _read(self, batch: WindowBatch) -> dict[str, Tensor]:
        model = self.model
        if isinstance(model, Model):
            return site_values(model, model.anatomy, batch.rows, self.sites, hooked=has_hooks(model))
        with numbered([prompt.row for prompt in batch.rows]):
            found = read_sites(model, self._input(batch), self.sites)
        lead = batch.ids.shape[: 2 if self.inputs is None else 1]
        for name, x in found.items():
            if x.shape[: len(lead)] != lead:
                raise WorkbenchError(
                    f"{name} gives the shape {list(x.shape)}, which does not start with the input's "
                    f"{list(lead)}. Name a module whose output has a row for each token or example."
                )
            x = x if self.inputs is None else x[:, None]
            found[name] = x if x.ndim > 2 else x[..., None]
        return found

    def _check_finite(self, name: str, rows: Tensor, documents: np.ndarray) -> None:
        if rows.numel() and not all(map(math.isfinite, rows.aminmax())):
            first = int((~rows.isfinite()).flatten(1).any(1).nonzero()[0])
            narrow = self.dtype.itemsize < 4 or getattr(self.model, "dtype", self.dtype).itemsize < 4
            fix = "Use float32 for the model and the store." if narrow else "Check the weights and the input."
            raise WorkbenchError(
                f"{name} is NaN or infinite in {self.dtype} on document {documents[first]}. {fix}"
            )


def pick_dtype(dtype: str | torch.dtype) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    check_choice("dtype", name, DTYPES)
    return getattr(torch, name)


def _float_type(sample: dict[str, Tensor]) -> torch.dtype:
    kinds = [x.dtype if x.is_floating_point() else torch.float32 for x in sample.values()]
    return max(kinds, key=lambda kind: kind.itemsize)


def _log(calls: list[str], name: str, x: Tensor) -> None:
    calls.append(name)


@contextmanager
def evaluating(model: AnyModel) -> Iterator[None]:
    """No dropout, and no batch norm learns from our text. Each module gets its own mode back."""
    training = [module for module in root_of(model).modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
