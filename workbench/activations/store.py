"""Captured activations, in memory or memory-mapped from disk, and shuffled batches of them."""

import itertools
import math
import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from workbench.activations import shards
from workbench.activations.results import OUTLIER_FACTOR, CacheReport, describe
from workbench.activations.shards import Shard, ShardFiles
from workbench.base.files import atomic_folder
from workbench.base.progress import progress
from workbench.errors import WorkbenchError, check_count, suggest
from workbench.models.given import as_model
from workbench.models.sites import node_site
from workbench.results.moments import Statistics, summarise
from workbench.runtime import ranks
from workbench.runtime.kernels import host_by_default
from workbench.runtime.memory import check_disk, check_memory

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from workbench.models.model import Model

BUFFER_BYTES = 256 * 2**20
RUN = 8  # neighbouring rows that come off the disk together


def in_batches(buffers: Iterator[Tensor], batch_size: int) -> Iterator[Tensor]:
    """The buffers' rows in turn, whatever the size of each buffer. Only the very last batch may be short."""
    held: list[Tensor] = []
    lacking = batch_size
    for buffer in buffers:
        while len(buffer):
            held.append(buffer[:lacking].clone())  # a view would keep the whole buffer alive
            buffer, lacking = buffer[lacking:], lacking - len(held[-1])
            if not lacking:
                yield held[0] if len(held) == 1 else torch.cat(held)
                held, lacking = [], batch_size
        del buffer
    if held:
        yield torch.cat(held)


def _buffers(count: int, row_bytes: int, seed: int, passed: int, epochs: int | None) -> Iterator[np.ndarray]:
    """Each epoch deals short runs of rows from all over the store into buffers, and shuffles each buffer."""
    first, passed = divmod(passed, count)
    runs_a_buffer = max(1, BUFFER_BYTES // (RUN * row_bytes))
    for epoch in itertools.count(first) if epochs is None else range(first, epochs):
        runs = np.random.default_rng([seed, epoch]).permutation(-(-count // RUN))
        for number, dealt in enumerate(np.array_split(runs, -(-len(runs) // runs_a_buffer))):
            rows = (dealt[:, None] * RUN + np.arange(RUN)).ravel()
            rows = rows[rows < count]
            if passed < len(rows):
                yield np.random.default_rng([seed, epoch, number + 1]).permutation(rows)[passed:]
            passed = max(0, passed - len(rows))


Rows = slice | np.ndarray | Tensor | list[int] | None
COLUMNS = ("document", "window", "position", "token")


class Store:
    """One row a token, in the order of the text. Where a method takes a site, None means the only one.

    `rows` chooses rows by slice, numbers or mask. Tensors are on the CPU, and are yours to change.
    """

    def __init__(self, manifest: dict[str, Any], source: Path | list[Shard]) -> None:
        self._manifest = manifest
        self.path = source if isinstance(source, Path) else None
        self.key: str = manifest["key"]
        self.sites: tuple[str, ...] = tuple(manifest["shapes"])
        self.dtype: torch.dtype = getattr(torch, manifest["dtype"])
        self.provenance: dict[str, Any] = manifest["provenance"]
        self.notes: tuple[str, ...] = tuple(manifest["notes"])
        self._shards = ShardFiles(source, self.key) if isinstance(source, Path) else source
        self._row_starts = np.cumsum([0, *manifest["rows"]])

    def __len__(self) -> int:
        return int(self._row_starts[-1])

    def __getitem__(self, site: str) -> Float[Tensor, "row ..."]:
        return self.take(None, site)

    def site(self, name: str | None = None) -> str:
        """A site's name, checked."""
        if name is None and len(self.sites) == 1:
            return self.sites[0]
        if isinstance(name, str) and name not in self.sites:  # as it was asked for, or as a node
            name = self._manifest.get("asked", {}).get(name, node_site(name))
        if name is None or name not in self.sites:
            listed = ", ".join(self.sites[:6]) + (", ..." if len(self.sites) > 6 else "")
            lack = "several sites; name one" if name is None else f"no site {name!r}"
            raise WorkbenchError(f"This store has {lack}. It holds {listed}.{suggest(name, self.sites)}")
        return name

    def shape(self, site: str | None = None) -> tuple[int, ...]:
        """The shape of one row."""
        return tuple(self._manifest["shapes"][self.site(site)])

    @host_by_default()
    def take(self, rows: Rows, site: str | None = None) -> Float[Tensor, "row ..."]:
        """These rows, in this order. Only their shards are opened."""
        numbers = self._numbers(rows)
        check_memory(len(numbers) * self._row_bytes(site), "Read it in parts, with batches() or chunks().")
        out = torch.empty(len(numbers), *self.shape(site), dtype=self.dtype)
        return self._gather(f"site/{self.site(site)}", numbers, out)

    @host_by_default()
    def index(self, rows: Rows = None) -> pd.DataFrame:
        """Each row's document, window, position in that window and token id."""
        numbers = self._numbers(rows)
        columns = {name: self._gather(name, numbers, torch.empty(len(numbers)).long()) for name in COLUMNS}
        return pd.DataFrame({name: x.numpy() for name, x in columns.items()}, pd.Index(numbers, name="row"))

    def window(self, number: int) -> list[int]:
        """All token ids of a window, those that have no row included."""
        starts = np.cumsum([0, *self._manifest["windows"]])
        if not 0 <= number < starts[-1]:
            raise WorkbenchError(f"This store has windows 0 to {starts[-1] - 1}, not {number}.")
        shard = int(starts.searchsorted(number, "right")) - 1
        lengths, within = self._read(shard, "window_lengths"), int(number - starts[shard])
        return self._read(shard, "window_tokens")[lengths[:within].sum() :][: lengths[within]].tolist()

    def chunks(self, site: str | None = None) -> Iterator[Float[Tensor, "row ..."]]:
        """All rows in order, a shard at a time."""
        return (chunk.clone() for _, chunk in self._chunks(self.site(site), None))

    def batches(
        self,
        site: str | None = None,
        *,
        batch_size: int = 4096,
        seed: int = 0,
        start: int = 0,
        epochs: int | None = 1,
        rows: Rows = None,
    ) -> Iterator[Float[Tensor, "batch ..."]]:
        """Shuffled batches; only the very last may be short. `start` resumes after that many batches.

        `epochs=None` never ends.
        """
        check_count("batch_size", batch_size)
        check_count("seed", seed, 0)
        check_count("start", start, 0)
        check_count("epochs", 1 if epochs is None else epochs)
        pool = None if rows is None else self._numbers(rows)
        if pool is not None and not len(pool):
            raise WorkbenchError("No rows were chosen. Check the mask or slice.")
        count = len(self if pool is None else pool)
        buffers = _buffers(count, self._row_bytes(site), seed, start * batch_size, epochs)
        return in_batches((self.take(at if pool is None else pool[at], site) for at in buffers), batch_size)

    def norms(self, site: str | None = None) -> Float[np.ndarray, " row"]:
        name = f"norm/{self.site(site)}"
        return torch.cat([self._read(n, name).clone() for n in range(len(self._row_starts) - 1)]).numpy()

    def outliers(self, site: str | None = None, *, factor: float = OUTLIER_FACTOR) -> np.ndarray:
        """A mask of the rows whose norm is over `factor` times the median. `rows=~mask` leaves them out."""
        norms = self.norms(site)
        median = np.median(norms)
        return (norms > factor * median) & (median > 0)

    @host_by_default()
    def statistics(self, site: str | None = None, *, top: int = 0, rows: Rows = None) -> Statistics:
        """Each unit's mean, variance and `top` largest values with their rows, in one pass."""
        return summarise(self._chunks(self.site(site), rows), top)

    @host_by_default()
    def top_examples(
        self, unit: int | Tensor, site: str | None = None, *, n: int = 10, model: "Model | None" = None
    ) -> pd.DataFrame:
        """The rows with the largest value of a unit, or along a direction. `model` adds the text."""
        check_count("n", n)
        width, direction = math.prod(self.shape(site)), torch.as_tensor(unit).detach().cpu()
        if direction.ndim == 0 and not direction.is_floating_point() and 0 <= direction < width:
            direction = torch.arange(width) == direction
        if direction.ndim == 0 or direction.numel() != width:
            raise WorkbenchError(f"Give a unit from 0 to {width - 1}, or a direction of {width} values.")
        weights, chunks = direction.flatten().float(), self._chunks(self.site(site), None)
        best = summarise(((numbers, x.flatten(1).float() @ weights) for numbers, x in chunks), n)
        frame = self.index(best.top_rows).assign(value=best.top_values.numpy())
        if model is not None:
            model, places = as_model(model), zip(frame["window"], frame["position"], strict=True)
            pieces = [model.token_text(self.window(w)[max(0, at - 12) : at + 1]) for w, at in places]
            frame = frame.assign(before=["".join(p[:-1]) for p in pieces], text=[p[-1] for p in pieces])
        return frame

    @cached_property
    def report(self) -> CacheReport:
        """What was captured, with each site's norms. `load_result` opens this from a store's folder."""
        return describe(self)

    def to_frame(self) -> pd.DataFrame:
        return self.report.to_frame()

    def plot(self) -> "Figure":
        return self.report.plot()

    def summary(self) -> str:
        return self.report.summary()

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write a copy that `open_store` opens. All of it is written, or none."""
        if self.path == Path(path).expanduser().resolve():
            return self.path
        # Written first, so that a script in which only the main rank saves gets its error but loses nothing.
        ranks.on_main(lambda: self._write(path, overwrite), "saving a store")
        ranks.same_job("saving a store", store=self.key, path=os.fspath(path))
        return Path(path).expanduser()

    def _write(self, path: str | os.PathLike[str], overwrite: bool) -> None:
        check_disk(len(self) * sum(map(self._row_bytes, self.sites)), Path(path).expanduser().resolve())
        count = len(self._row_starts) - 1
        with atomic_folder(path, overwrite=overwrite, marker=shards.MANIFEST) as folder:
            shards.write_manifest(folder, self._manifest)
            for n in progress(range(count), "Saving", unit=" shards"):
                shards.write_shard(folder, n, self.key, self._shard(n))
            self.report.write_into(folder)
        for stale in sorted(Path(path).expanduser().glob("shard-*.safetensors"))[count:]:
            stale.unlink()

    def _repr_html_(self) -> str:
        return self.report._repr_html_()

    def __repr__(self) -> str:
        return f"Store({len(self):,} rows at {', '.join(self.sites[:4])}{', ...' * (len(self.sites) > 4)})"

    def _row_bytes(self, site: str | None) -> int:
        return math.prod(self.shape(site)) * self.dtype.itemsize

    @host_by_default()
    def _read(self, shard: int, name: str) -> Tensor:
        return self._shard(shard, name)[name]

    def _shard(self, number: int, name: str | None = None) -> Shard:
        return self._shards[number] if isinstance(self._shards, list) else self._shards.read(number, name)

    def _numbers(self, rows: Rows) -> np.ndarray:
        if rows is None or isinstance(rows, slice):
            return np.arange(*(rows or slice(None)).indices(len(self)))
        chosen = np.atleast_1d(np.asarray(rows.cpu() if isinstance(rows, Tensor) else rows))
        if chosen.dtype == bool and chosen.shape == (len(self),):
            return np.flatnonzero(chosen)
        whole = chosen.ndim == 1 and (chosen.dtype.kind in "iu" or not len(chosen))
        if not whole or (chosen >= len(self)).any() or (chosen < -len(self)).any():
            raise WorkbenchError(
                f"Choose rows by a slice, by numbers below {len(self)}, or by a mask that long."
            )
        return chosen.astype(np.int64) % len(self)

    def _by_shard(self, numbers: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Each shard that holds some of these rows, and where those rows stand in `numbers`."""
        order = np.argsort(numbers, kind="stable")
        parts = np.split(order, numbers[order].searchsorted(self._row_starts[1:-1]))
        return ((shard, places) for shard, places in enumerate(parts) if len(places))

    def _gather(self, name: str, numbers: np.ndarray, out: Tensor) -> Tensor:
        for shard, places in self._by_shard(numbers):
            within = torch.from_numpy(numbers[places] - self._row_starts[shard])
            out.index_copy_(0, torch.from_numpy(places), self._read(shard, name).index_select(0, within))
        return out

    def _chunks(self, site: str, rows: Rows) -> Iterator[tuple[np.ndarray, Tensor]]:
        if rows is not None:
            numbers = self._numbers(rows)
            yield from ((numbers[at], self.take(numbers[at], site)) for _, at in self._by_shard(numbers))
            return
        for shard in progress(range(len(self._row_starts) - 1), "Reading", unit=" shards"):
            yield np.arange(*self._row_starts[shard : shard + 2]), self._read(shard, f"site/{site}")


def open_store(path: str | os.PathLike[str]) -> Store:
    """Open the folder that `cache` wrote. No model is loaded and nothing is unpickled."""
    folder = Path(path).expanduser().resolve()
    manifest = shards.read_manifest(folder)
    paths = [shards.shard_path(folder, number) for number in range(len(manifest["rows"]))]
    if missing := [shard for shard in paths if not shard.is_file()]:
        raise WorkbenchError(
            f"The store in {path} is unfinished: it lacks {len(missing)} of {len(paths)} shards, the first "
            f"being {missing[0].name}. Repeat the cache call that made it, which resumes."
        )
    return Store(manifest, folder)
