"""Where training batches come from, and their scaling. A feed can start at any step, so a run resumes."""

import itertools
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from workbench.activations.capture import plan
from workbench.activations.reading import Capture
from workbench.activations.store import Store, in_batches, open_store
from workbench.base.hashing import digest
from workbench.base.progress import progress
from workbench.errors import WorkbenchError
from workbench.models.hooks import has_hooks
from workbench.models.identity import identify, identify_as_released
from workbench.models.model import Model
from workbench.models.sites import node_site, resolve_site
from workbench.runtime import ranks
from workbench.runtime.kernels import upload
from workbench.runtime.overlap import read_ahead
from workbench.sae import passages
from workbench.sae.attachment import hook_of, tensor_digest


@dataclass(frozen=True, eq=False)
class Scaling:
    """x = (h - mean) / spread, for the rows of h whose norm is within `limit`."""

    mean: Float[Tensor, " width"]
    spread: Float[Tensor, " width"]
    limit: Float[Tensor, ""]

    def __call__(self, h: Float[Tensor, "rows width"]) -> Float[Tensor, "kept width"]:
        return (h[~is_outlier(h, self.limit)] - self.mean) / self.spread

    def masked(
        self, h: Float[Tensor, "rows width"]
    ) -> tuple[Float[Tensor, "rows width"], Bool[Tensor, " rows"]]:
        """Every row, with outliers as zeros, and which are kept. Dropping rows would make the host wait."""
        outlying = is_outlier(h, self.limit)
        return (h - self.mean).div_(self.spread).masked_fill_(outlying[:, None], 0), ~outlying

    def fold(self, config: dict[str, Any], weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """The weights of an SAE that does to raw activations what this one does to normalised ones.

        Decoder rows come out with unit norm, so that an atom's activation is the length of its share of h.
        Only a TopK SAE under a spread that differs by unit cannot: other norms would change which atoms win.
        """
        mean, spread = self.mean.cpu().double(), self.spread.cpu().double()
        raw = {name: value.detach().cpu().double() for name, value in weights.items()}
        raw["W_enc"] = raw["W_enc"] / spread[:, None]
        raw["W_dec"] = raw["W_dec"] * spread
        raw["b_dec"] = raw["b_dec"] * spread + mean
        norms = raw["W_dec"].norm(dim=1).clamp_min(1e-30)
        if config["architecture"] == "topk":
            norms = norms.mean().expand(len(norms))
        raw["W_dec"] = raw["W_dec"] / norms[:, None]
        for name in raw.keys() & {"W_enc", "b_enc", "b_gate", "b_mag", "threshold"}:
            raw[name] = raw[name] * norms
        return {name: value.float().contiguous() for name, value in raw.items()}


def norm_limit(sample: Float[Tensor, "rows width"], ratio: float | None) -> Float[Tensor, ""]:
    """`ratio` times the median norm of the rows that are not zero; infinite for None."""
    norms = sample.norm(dim=1)
    if ratio is None or not (norms > 0).any():
        return norms.new_tensor(torch.inf)
    return ratio * norms[norms > 0].median()


def is_outlier(h: Float[Tensor, "rows width"], limit: Float[Tensor, ""]) -> Bool[Tensor, " rows"]:
    """Rows that are finite but huge. A row that is not finite is a fault to report, not to filter."""
    norms = h.norm(dim=1)
    return (norms > limit) & norms.isfinite()


def estimate_scaling(
    sample: Float[Tensor, "rows width"], normalize: str, ratio: float | None, parts: int = 1
) -> Scaling:
    """The scaling that gives `sample`, less its outliers, a mean of zero and a mean square of one.

    Where a row is several sites side by side, each of these `parts` is scaled by itself.
    """
    if not sample.isfinite().all():
        raise WorkbenchError(
            "The activations hold NaN or infinite values. Capture them again with the model in float32."
        )
    limit = norm_limit(sample, ratio)
    variance, mean = torch.var_mean(sample[~is_outlier(sample, limit)], dim=0, correction=0)
    if not variance.sum() > 0:
        raise WorkbenchError("The activations do not vary, so there is nothing to learn. Check the site.")
    pooled = variance.view(parts, -1).mean(1).repeat_interleave(len(variance) // parts)
    spread = (variance if normalize == "standardize" else pooled).clamp_min(1e-8 * variance.mean()).sqrt()
    return Scaling(mean, spread, limit)  # the clamp keeps a constant unit from dividing by zero


SAMPLE_ROWS = 16_384
BUFFER_BYTES = 2**30
_AHEAD_BYTES, _MOST_AHEAD = 2**28, 32  # enough batches to last while a store fills its next buffer


class Feed(Protocol):
    width: int
    count: int
    notes: tuple[str, ...]
    origin: dict[str, Any]
    """SAELens metadata that says where the activations come from."""

    def fingerprint(self) -> str:
        """A hash of the data."""

    def trained_on(self) -> dict[str, np.ndarray]:
        """Hashes of the data's parts: of its `text`, of a module's `inputs`, or of bare `rows`."""

    def sample(self, seed: int) -> Float[Tensor, "rows width"]:
        """Rows from which to estimate the normalisation."""

    def batches(self, size: int, seed: int, start: int) -> Iterator[Float[Tensor, "rows width"]]:
        """An endless run of shuffled batches, less its first `start`."""


def shuffled(count: int, *seed: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng(seed).permutation(count))


class TensorFeed:
    """Rows in memory, shuffled afresh for each pass."""

    notes: tuple[str, ...] = ()

    def __init__(self, rows: Tensor, site: str | None) -> None:
        if rows.ndim != 2 or len(rows) < 2 or not rows.shape[1] or not rows.is_floating_point():
            raise WorkbenchError(
                f"Activations must be a float tensor of two or more rows, [rows, width], not {rows.dtype} "
                f"{list(rows.shape)}. Flatten batch and position, after dropping padding and first tokens."
            )
        self.rows, (self.count, self.width) = rows.detach(), rows.shape
        self.origin: dict[str, Any] = hook_of(site and node_site(site))

    def fingerprint(self) -> str:
        return tensor_digest(self.rows)

    def trained_on(self) -> dict[str, np.ndarray]:
        return {"rows": np.unique(passages.row_hashes(self.rows))}

    def sample(self, seed: int) -> Tensor:
        return self.rows[shuffled(len(self.rows), seed, 0)[:SAMPLE_ROWS]]

    def batches(self, size: int, seed: int, start: int) -> Iterator[Tensor]:
        first, skipped = divmod(start * size, len(self.rows))
        orders = (
            upload(shuffled(self.count, seed, epoch), self.rows.device)[skipped if epoch == first else 0 :]
            for epoch in itertools.count(first)
        )
        return (self.rows[order] for order in in_batches(orders, size))


class StoreFeed:
    """One site of an activation store. Heads are flattened into the row."""

    def __init__(self, store: Store, site: str | None) -> None:
        self.store, self.site, self.notes = store, store.site(site), store.notes
        self.count, self.width = len(store), math.prod(store.shape(self.site))
        self.windows = passages.Windows.of(store)
        self.origin = _origin(store.provenance, store.provenance["options"], self.site, self.windows)

    def fingerprint(self) -> str:
        return digest([self.store.key, self.site])

    def trained_on(self) -> dict[str, np.ndarray]:
        if self.windows.window(0)[0] >= 0:
            return {"text": self.windows.hashes()}
        return {
            "rows": np.unique(np.concatenate(list(map(passages.row_hashes, self.store.chunks(self.site)))))
        }

    def sample(self, seed: int) -> Tensor:
        chosen = shuffled(len(self.store), seed, 0)[:SAMPLE_ROWS]
        return self.store.take(chosen.numpy(), self.site).reshape(-1, self.width)

    def batches(self, size: int, seed: int, start: int) -> Iterator[Tensor]:
        batches = self.store.batches(self.site, batch_size=size, seed=seed, start=start, epochs=None)
        for batch in read_ahead(batches, max(1, min(_MOST_AHEAD, _AHEAD_BYTES // (2 * size * self.width)))):
            yield batch.reshape(-1, self.width)


class StreamFeed:
    """A model running over a text, a buffer of shuffled windows at a time. Nothing goes to disk.

    A row has the capture's sites side by side. Several ranks each run a part of a buffer's windows, and all
    get the whole buffer.
    """

    def __init__(self, capture: Capture) -> None:
        self.capture, self.notes, self.site = capture, capture.text.notes, capture.sites[0].name
        self.width, self.identity = sum(map(math.prod, capture.shapes.values())), identify(capture.model)
        self.options = capture.text.options | {"skip": capture.skip, "positions": capture.positions}
        self.windows, source = passages.Windows.of(capture.text), {"data": capture.text.digest}
        self.origin = _origin(self.identity | source, self.options, self.site, self.windows)
        self.count, self.hooked = int(capture.counts.sum()), has_hooks(capture.model)
        if self.hooked:
            self.notes = (*self.notes, "The model had a hook on it.")
        self._held: tuple[list[int], Tensor] | None = None

    def fingerprint(self) -> str:
        facts = [self.identity, self.capture.text.digest, self.site, self.options]
        return digest([*facts, "hooked"] if self.hooked else facts)

    def as_released(self) -> dict[str, Any]:
        """The fingerprint as a checkpoint of release 0.1 has it."""
        identity = identify_as_released(self.capture.model)
        return {"data": digest([identity, self.capture.text.digest, self.site, self.options])}

    def trained_on(self) -> dict[str, np.ndarray]:
        if self.capture.inputs is None:
            return {"text": self.windows.hashes()}
        return {"inputs": np.unique(passages.row_hashes(self.capture.inputs))}

    def sample(self, seed: int) -> Tensor:
        self.capture.check_same_hooks()
        rows = self._rows(next(self._buffers(seed)))
        return rows[shuffled(len(rows), seed, 0)[:SAMPLE_ROWS]]

    def batches(self, size: int, seed: int, start: int) -> Iterator[Tensor]:
        behind, left = start * size, torch.empty(0, self.width, dtype=self.capture.dtype)
        for number, windows in enumerate(self._buffers(seed)):
            count = int(self.capture.counts[windows].sum())
            order, behind = shuffled(count, seed, number)[behind:], max(0, behind - count)
            while len(order):  # a buffer that an earlier run used up is never computed
                taken, order = order[: size - len(left)], order[size - len(left) :]
                left = torch.cat([left, self._rows(windows)[taken]])
                if len(left) == size:
                    yield left
                    left = left[:0]

    def _buffers(self, seed: int) -> Iterator[list[int]]:
        counts = self.capture.counts
        parts = math.ceil(self.count * self.capture.row_bytes / BUFFER_BYTES)
        useful = counts.nonzero()[0]
        for epoch in itertools.count():
            for part in np.array_split(
                useful[shuffled(len(useful), seed, epoch).numpy()], min(parts, len(useful))
            ):
                yield sorted(part.tolist())

    def _rows(self, windows: list[int]) -> Tensor:
        """A text that fits in one buffer runs through the model once, however many passes it gets."""
        if self._held is None or self._held[0] != windows:
            self._held = None
            mine = windows[ranks.span(len(windows))]
            with progress(None, "Running the model", total=int(self.capture.counts[mine].sum())) as bar:
                rows, *more = (x.flatten(1) for x in self.capture.run(mine, bar.update)[0].values())
            rows = torch.cat([rows, *more], 1) if more else rows
            self._held = windows, ranks.gather_rows(rows, "a buffer of activations")
        return self._held[1]


def open_feed(source: Any, texts: Any, site: str | None, reading: dict[str, Any]) -> Feed:
    """The feed for a model and its text, a store or its folder, or a tensor."""
    if isinstance(source, Model | torch.nn.Module):
        if site is None:
            raise WorkbenchError("Name the site to train on, such as site='blocks.6.hook_resid_pre'.")
        return StreamFeed(plan(source, texts, resolve_site(source, site).name, reading))
    if texts is not None or reading["context"] or reading["max_tokens"] or reading["bos"] is False:
        raise WorkbenchError(
            "texts, context, bos and max_tokens go with a model. Activations need none of them."
        )
    if isinstance(source, str | os.PathLike):
        source = open_store(source)
    if isinstance(source, Store):
        return StoreFeed(source, site)
    if not isinstance(source, Tensor | np.ndarray):
        raise WorkbenchError(
            f"Cannot train on a {type(source).__name__}. Give a store from wb.cache, a [rows, width] tensor, "
            "or a model and a text."
        )
    return TensorFeed(torch.as_tensor(source), site)


def _origin(
    identity: dict[str, Any], options: dict[str, Any], site: str, windows: passages.Windows
) -> dict[str, Any]:
    return {
        "model_name": identity["model"],
        **hook_of(site),
        # Rows of token ids are not cut unless that is asked for.
        "context_size": options.get("context") and max(options["context"], int(windows.lengths.max())),
        "prepend_bos": options.get("bos"),
        "workbench_model": {name: identity.get(name) for name in ("model", "revision", "weights", "dtype")}
        | {name: identity[name] for name in ("edits",) if name in identity},
        "workbench_text": identity["data"],
        "workbench_rows": {name: options.get(name) for name in ("skip", "positions")},
        passages.KEY: windows.sample(),
    }
