"""`cache`: capture activations into memory or a folder, resuming where an earlier run stopped."""

import hashlib
import itertools
import math
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from workbench.activations import results, shards
from workbench.activations.reading import Capture, pick_dtype
from workbench.activations.store import Store
from workbench.base.hashing import digest
from workbench.base.progress import progress, size_text
from workbench.errors import WorkbenchError, warn
from workbench.inputs.windows import TokenizedText, tokenize_corpus
from workbench.models.anatomy import wide
from workbench.models.hooks import Positions, as_positions, has_hooks
from workbench.models.identity import identify
from workbench.models.model import Model
from workbench.models.predict import add_batch, site_device, site_shape
from workbench.models.sites import AnyModel, SiteNames, resolve_sites
from workbench.options import (
    CacheOptions,
    Count,
    ModelSource,
    Natural,
    OutFolder,
    Overwrite,
    Precision,
    Texts,
)
from workbench.results.provenance import provenance
from workbench.runtime import ranks
from workbench.runtime.memory import HOST, LESS, MemoryPlan, check_disk, check_memory
from workbench.runtime.overlap import write_behind

# A shard ends at whichever comes first, which bounds both memory and the work that a crash loses.
SHARD_BYTES = 64 * 2**20
SHARD_TOKENS = 16_384
_INDEX_BYTES = 40  # beside each row


def cache(
    model: AnyModel,
    texts: Texts = None,
    *,
    sites: SiteNames,
    path: OutFolder = None,
    positions: Positions = None,
    skip: Natural = CacheOptions.skip,
    context: Count | None = None,
    bos: bool | None = None,
    max_tokens: Count | None = None,
    dtype: Precision | torch.dtype | None = None,
    batch_tokens: Count | None = None,
    tokenizer: ModelSource = None,
    overwrite: Overwrite = False,
) -> Store:
    """Capture `sites` (names or patterns) on `texts`, which is anything that `read_corpus` takes.

    Every token from position `skip` on gives a row; or only those at `positions`, where -1 is the last.
    With `path` the rows go to disk, and the same call resumes or reuses them. `dtype` is their precision.
    `batch_tokens` defaults to what fits the device. Several ranks share the windows, and one writes.

    `model` may be any `torch.nn.Module`. Its sites are module paths, and it takes token ids, text with a
    `tokenizer`, or a float tensor with one example a row.
    """
    options = CacheOptions.of(locals())
    with ranks.together("caching"):
        ranks.on_main(lambda: None if path is None else shards.check_folder(path), "checking the folder")
        folder = None if path is None else Path(path).expanduser().resolve()
        capture = prepare(model, texts, sites, folder, options, tokenizer)
        manifest = _manifest(capture) | {"asked": _spellings(model, sites)}
        ranks.same_job("caching", **manifest["settings"], path=folder, overwrite=overwrite)
        capture.check_same_hooks()
        manifest = ranks.broadcast(manifest, "the store's manifest")
        if folder is None:
            check_room(capture, None).check()
            store = _in_memory(capture, manifest)
        else:
            store = _to_disk(capture, manifest, folder, overwrite=overwrite)
        if ranks.is_main() and len(store.report.outliers):
            warn(store.report._lines()[-1])
    return store


def prepare(
    model: AnyModel,
    texts: Any,
    sites: SiteNames,
    folder: Path | None,
    options: CacheOptions,
    tokenizer: Any = None,
) -> Capture:
    """`plan` for a store in `folder` or in memory. It stops reading once the rows are known not to fit."""
    found, reading = resolve_sites(model, sites), options.reading.keywords() | {"tokenizer": tokenizer}
    if isinstance(model, Model) and options.positions is None and isinstance(options.skip, int):
        values = sum(math.prod(site_shape(model, site, 1)) for site in found)
        row_bytes = values * pick_dtype(options.dtype or model.dtype).itemsize
        reading["watch"] = _watcher(row_bytes, options.skip, _room_check(folder))
    return plan(model, texts, found, reading, **options.keywords(Capture))


def check_room(capture: Capture, folder: Path | None) -> MemoryPlan:
    """Refuse a store that has no room, and say what memory the making of it takes."""
    model, (windows, rows) = capture.model, _cut(capture)
    row_bytes = capture.row_bytes + 4 * len(capture.sites) + _INDEX_BYTES
    size, shard = sum(rows) * row_bytes, max(rows) * row_bytes
    _room_check(folder)(size)
    title, fix = f"Caching {sum(rows):,} rows", "Take fewer sites, a shorter context or a smaller dtype."
    needs = model.memory_plan(title, fix) if isinstance(model, Model) else MemoryPlan(title, fix)
    needs.facts.append(f"{size_text(size)} {'in memory' if folder is None else 'on disk'}")
    if isinstance(model, Model):
        most = int(np.add.reduceat(capture.text.lengths, np.cumsum([0, *windows[:-1]])).max())  # in a shard
        add_batch(needs, model, capture.text, min(most, capture.batch_tokens), capture.token_bytes)
        for device in {site_device(model, site) for site in capture.sites} - {HOST}:
            needs.add("a shard", shard, device)
    needs.add("shards being written", shard * (2 + 2 * ranks.world() * (ranks.world() > 1)))
    if folder is None:
        needs.add("the store", size)
    return needs


def _room_check(folder: Path | None) -> Callable[[int], None]:
    if folder is None:
        return lambda size: check_memory(size, f"Pass path= to keep it on disk. {LESS}")
    used = shards.used_bytes(folder)
    return lambda size: check_disk(size - used, folder) if ranks.is_main() else None


def plan(model: AnyModel, texts: Any, sites: SiteNames, reading: dict[str, Any], **options: Any) -> Capture:
    """A `Capture` of text, or of a float tensor's examples. `reading` goes to `tokenize_corpus`."""
    inputs = torch.as_tensor(texts) if isinstance(texts, np.ndarray) and texts.dtype.kind == "f" else texts
    positions = options.get("positions")
    if isinstance(inputs, torch.Tensor) and inputs.is_floating_point():
        if isinstance(model, Model) or positions is not None or not inputs.ndim:
            raise WorkbenchError(
                "A float tensor is one example a row for a plain module, and has no positions. "
                "A language model takes text or whole-number token ids."
            )
        inputs = inputs.detach()[: reading.get("max_tokens")]
        text = TokenizedText(((row, [-1]) for row in range(len(inputs))), "the given tensor", None, {})
        bits = inputs.cpu().contiguous().view(torch.uint8).numpy()
        text.digest = digest([hashlib.sha256(bits.data).hexdigest(), inputs.shape, inputs.dtype])
        options["skip"] = 0
        return Capture(model, text, sites, **options, inputs=inputs)
    from_end = min(as_positions(positions) or [0]) < 0  # a window that is cut short has lost its end
    text = tokenize_corpus(model, texts, **reading, whole_windows=from_end)
    if positions is not None and reading.get("context") is None and (np.diff(text.documents) == 0).any():
        raise WorkbenchError(
            f"Some documents are over {text.options['context']} tokens and would be cut into windows. Pass "
            "context= to lengthen the windows, or to confirm that positions count within each."
        )
    return Capture(model, text, sites, **options)


def _watcher(row_bytes: int, skip: int, check: Callable[[int], None]) -> Callable[[int, int], None]:
    """Stops the reading of a text as soon as its rows are known not to fit."""
    checked = 0

    def watch(tokens: int, windows: int) -> None:
        nonlocal checked
        if (size := (tokens - skip * windows) * row_bytes) > 1.1 * checked:
            check(checked := size)

    return watch


def _spellings(model: AnyModel, sites: SiteNames) -> dict[str, str]:
    """The site behind each other name that the user gave for one, such as a module's."""
    names = [
        name for name in (sites if isinstance(sites, list | tuple) else [sites]) if isinstance(name, str)
    ]
    found = {name: resolve_sites(model, name) for name in names if name != "logits"}
    return {name: one[0].name for name, one in found.items() if len(one) == 1 and one[0].name != name}


def _manifest(capture: Capture) -> dict[str, Any]:
    text, identity = capture.text, identify(capture.model)
    options = {
        "sites": list(capture.shapes),
        "skip": None if capture.positions else capture.skip,
        "positions": capture.positions,
        "dtype": str(capture.dtype).removeprefix("torch."),
    }
    hooked, notes = has_hooks(capture.model), list(text.notes)
    if hooked:
        notes.append("Hooks were on the model, and what they changed is in these activations.")
    if empty := int((capture.counts == 0).sum()):
        notes.append(f"{empty:,} of {len(text):,} windows were too short to give a row.")
    stored = {"stored_dtype": options["dtype"], "data": text.digest, "hooked": hooked, "bos_id": text.bos_id}
    settings = options | identity | stored
    windows, rows = _cut(capture)
    return {
        "key": digest([settings, uuid.uuid4().hex if hooked else None]),
        "settings": settings,
        "provenance": provenance(
            identity, data=text.digest, options={"text": text.name, **text.options, **options}
        ),
        "notes": notes,
        "dtype": options["dtype"],
        "shapes": {name: list(shape) for name, shape in capture.shapes.items()},
        "windows": windows,
        "rows": rows,
    }


def _cut(capture: Capture) -> tuple[list[int], list[int]]:
    """How many windows and rows each shard has. Neither the batch size nor the ranks have a say."""
    windows, rows, tokens = [0], [0], 0
    for length, count in zip(capture.text.lengths.tolist(), capture.counts.tolist(), strict=True):
        full = tokens + length > SHARD_TOKENS or (rows[-1] + count) * capture.row_bytes > SHARD_BYTES
        if full and rows[-1] and count:
            windows.append(0)
            rows.append(0)
            tokens = 0
        windows[-1], rows[-1], tokens = windows[-1] + 1, rows[-1] + count, tokens + length
    return windows, rows


def _shards(
    capture: Capture, manifest: dict[str, Any], numbers: Sequence[int]
) -> Iterator[tuple[int, shards.Shard]]:
    """These shards, in order, on the main rank. Each rank makes one of every `world`."""
    starts, world = np.cumsum([0, *manifest["windows"]]), ranks.world()
    label = f"Caching {size_text(sum(manifest['rows']) * capture.row_bytes)}"
    with progress(None, label, total=sum(manifest["rows"][n] for n in numbers), unit=" rows") as bar:
        for first in range(0, len(numbers), world):
            turn = numbers[first : first + world]
            made = [_shard(capture, np.arange(*starts[n : n + 2]), bar.update) for n in ranks.shard(turn)]
            packed = safetensors.torch.save(made.pop()) if made and not ranks.is_main() else b""
            for number, sent in zip(turn, ranks.collect_bytes(packed, f"shard {turn[0]}"), strict=False):
                bar.update(manifest["rows"][number] if sent else 0)
                yield number, safetensors.torch.load(sent) if sent else made.pop()


def _shard(capture: Capture, windows: np.ndarray, advance: Callable[[int], Any]) -> shards.Shard:
    values, shard = capture.run(windows, advance)
    for name, rows in values.items():
        shard[f"site/{name}"] = rows
        shard[f"norm/{name}"] = torch.linalg.vector_norm(wide(rows).flatten(1), dim=1).float()
    tokens = itertools.chain.from_iterable(map(capture.text.window, windows))
    shard["window_tokens"] = torch.tensor(list(tokens), dtype=torch.int32)
    shard["window_lengths"] = torch.from_numpy(capture.text.lengths[windows])
    return shard


def _in_memory(capture: Capture, manifest: dict[str, Any]) -> Store:
    numbers = range(len(manifest["rows"]))
    made = dict(_shards(capture, manifest, numbers))
    for number in numbers if ranks.world() > 1 else ():
        packed = safetensors.torch.save(made[number]) if ranks.is_main() else None
        made[number] = safetensors.torch.load(ranks.broadcast_bytes(packed, f"shard {number}"))
    return Store(manifest, [made[number] for number in numbers])


def _to_disk(capture: Capture, wanted: dict[str, Any], folder: Path, *, overwrite: bool) -> Store:
    def begin() -> tuple[dict[str, Any], list[int], bool]:
        """The folder's manifest, the shards to make, and whether anything is left to write."""
        earlier = None if overwrite else shards.earlier_manifest(folder, wanted, capture.model)
        check_room(capture, folder).check()
        manifest = wanted if earlier is None else earlier | {"asked": wanted["asked"]}
        numbers = range(len(manifest["rows"]))
        todo = list(numbers) if earlier is None else shards.missing_shards(folder, earlier)
        if kept := set(numbers).difference(todo):
            _check_still_agrees(capture, Store(manifest, folder), sum(manifest["rows"][: min(kept)]))
        if not todo and all((folder / name).exists() for name in results.FILES):
            return manifest, todo, False
        stack.enter_context(shards.locked(folder))
        if earlier is None:
            if not overwrite:  # another run may have begun here meanwhile
                shards.earlier_manifest(folder, manifest, capture.model)
            shards.clear(folder)
            shards.write_manifest(folder, manifest)
        return manifest, todo, True

    with ExitStack() as stack:
        manifest, todo, unfinished = ranks.broadcast(ranks.on_main(begin, "opening the store"), "the shards")
        store = Store(manifest, folder)
        write_behind(
            _shards(capture, manifest, todo),
            lambda made: shards.write_shard(folder, made[0], manifest["key"], made[1]),
        )
        if unfinished:
            ranks.on_main(lambda: store.report.write_into(folder), "the store's report")
    return store


def _check_still_agrees(capture: Capture, store: Store, row: int) -> None:
    """Run one stored window again. A change in a model's code shows in none of its weights or settings."""
    window = int(store.index([row])["window"].iloc[0])
    dtypes = capture.dtype, getattr(torch, store.provenance["dtype"])
    tolerance = 0.1 if min(dtype.itemsize for dtype in dtypes) < 4 else 2e-3
    for site, now in capture.run([window])[0].items():
        then = store.take(slice(row, row + len(now)), site)
        if then.shape != now.shape or (wide(now) - then).norm() > tolerance * wide(then).norm():
            raise WorkbenchError(
                f"{store.path} holds a store with these weights and settings, but the model now gives other "
                f"values at {site}. Has its code changed? {shards.REPLACE}"
            )
