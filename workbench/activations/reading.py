"""Run a model over windows of text and gather the chosen rows. Nothing is stored here."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from workbench.activations.walk import NOT_WALKED, read_by_walking
from workbench.errors import WorkbenchError, check_choice, check_count
from workbench.inputs.corpus_tokens import Batch, Indices, TokenizedText
from workbench.models.forward import Span
from workbench.models.hooks import Positions, as_positions, has_hooks, hooked, read_sites, unedited
from workbench.models.model import Model
from workbench.models.sites import PATTERN, AnyModel, Site, SiteNames, resolve_sites, root_of

DTYPES = ("float32", "bfloat16", "float16", "float64")
INDEX = ("document", "window", "position", "token")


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
        batch_tokens: int = 1024,
        inputs: Tensor | None = None,
    ) -> None:
        check_count("skip", skip, 0)
        check_count("batch_tokens", batch_tokens)
        self.model, self.text, self.sites, self.inputs = model, text, resolve_sites(model, sites), inputs
        self.skip, self.positions, self.batch_tokens = int(skip), as_positions(positions), batch_tokens
        self.counts = self._count_rows()
        sample = self._probe()
        longest = int(text.lengths.max())
        self.shapes = {
            site.name: (sample[site.name].shape[2], longest)
            if site.kind == PATTERN
            else tuple(sample[site.name].shape[2:])
            for site in self.sites
        }
        self.dtype = pick_dtype(dtype or getattr(model, "dtype", None) or _float_type(sample))
        self.row_bytes = sum(map(math.prod, self.shapes.values())) * self.dtype.itemsize

    def run(
        self, windows: Indices, advance: Callable[[int], object] | None = None
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Each site's rows and the columns of their index, on the CPU and in the order of `windows`."""
        windows = np.asarray(windows, np.int64)
        counts = self.counts[windows]
        starts = dict(zip(windows.tolist(), counts.cumsum() - counts, strict=True))
        assert len(starts) == len(windows), "a window was asked for twice"
        total = int(counts.sum())
        values = {name: torch.zeros(total, *shape, dtype=self.dtype) for name, shape in self.shapes.items()}
        index = {name: np.zeros(total, np.int64) for name in INDEX}
        # Another module may attend in both directions and takes no mask from us, so it gets no padding.
        padding = 0.1 if isinstance(self.model, Model) else 0
        needed = windows[counts > 0]
        with evaluating(self.model):
            for batch in self.text.batches(batch_tokens=self.batch_tokens, windows=needed, padding=padding):
                kept = batch.keep(skip=self.skip, positions=self.positions)
                row, at = kept.nonzero()
                first = np.array([starts[window] for window in batch.windows])
                target = first[row] + kept.cumsum(1)[row, at] - 1
                columns = batch.documents[row], batch.windows[row], at, batch.ids[row, at]
                for name, column in zip(INDEX, columns, strict=True):
                    index[name][target] = column
                for name, x in self._read(batch).items():
                    chosen = x[torch.from_numpy(row), torch.from_numpy(at)].to(self.dtype).cpu()
                    self._check_finite(name, chosen, batch.documents[row])
                    # A shorter window's attention pattern has fewer keys; the rest stay zero.
                    part = values[name][(slice(None), *map(slice, chosen.shape[1:]))]
                    part[torch.from_numpy(target)] = chosen
                if advance is not None:
                    advance(len(row))
        return values, {name: torch.from_numpy(column) for name, column in index.items()}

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
        if isinstance(self.model, Model):
            return one_token(self.model, self.sites)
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

    def _input(self, batch: Batch) -> Tensor:
        x = (
            torch.from_numpy(batch.ids)
            if self.inputs is None
            else self.inputs[torch.from_numpy(batch.windows)]
        )
        weight = next(root_of(self.model).parameters(), x)
        return x.to(weight.device, weight.dtype if x.is_floating_point() else x.dtype)

    def _read(self, batch: Batch) -> dict[str, Tensor]:
        model = self.model
        walkable = all(site.kind not in NOT_WALKED for site in self.sites)
        if isinstance(model, Model) and walkable and not has_hooks(model):
            return read_by_walking(Span.of(model.anatomy, batch.rows), self.sites)
        if isinstance(model, Model):  # the mask tells an intervention where each row ends
            mask = torch.from_numpy(batch.keep(skip=0)).long()
            return read_sites(model, self._input(batch), self.sites, attention_mask=mask)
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
        if not all(map(math.isfinite, rows.aminmax())):
            first = int((~rows.isfinite()).flatten(1).any(1).nonzero()[0])
            narrow = self.dtype.itemsize < 4 or getattr(self.model, "dtype", self.dtype).itemsize < 4
            fix = "Use float32 for the model and the store." if narrow else "Check the weights and the input."
            raise WorkbenchError(
                f"{name} is NaN or infinite in {self.dtype} on document {documents[first]}. {fix}"
            )


def one_token(model: Model, sites: Sequence[Site]) -> dict[str, Tensor]:
    """The sites on a prompt of one token, for their shapes."""
    with unedited():
        return read_sites(model, [[0]], sites)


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
