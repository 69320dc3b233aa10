"""The step cache: its keys, what it can hold, and one folder an entry, written whole under a lock.

An entry is a saved result with an `entry.json`. Any part of the cache can be deleted while nothing runs.
"""

import functools
import json
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import workbench
from workbench.base.files import MANIFEST, atomic_file, atomic_folder, load_json, locked, write_errors
from workbench.base.hashing import file_hash
from workbench.errors import WorkbenchError
from workbench.inputs.chat import Chat
from workbench.inputs.pairs import Pair, Pairs
from workbench.models.fingerprints import hashed
from workbench.results.records import Record

_LIBRARIES = ("torch", "transformers", "transformer-lens", "sae-lens", "numpy", "scipy", "scikit-learn")


@functools.cache
def versions() -> dict[str, str]:
    """`code` covers every file of the package, so an edited checkout never reuses older results."""
    root = Path(workbench.__file__).parent
    files = [file for file in files_in(root) if "__pycache__" not in file.parts]
    code = hashed([(file.relative_to(root).as_posix(), file_hash(file)) for file in files])
    return {"circuit-workbench": workbench.__version__, "code": code} | {n: version(n) for n in _LIBRARIES}


def files_in(path: Path) -> list[Path]:
    """A file itself, or all that is in a folder and not hidden."""
    found = [] if path.is_dir() else [path]
    for folder, folders, names in os.walk(path, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [Path(folder, name) for name in names if not name.startswith(".")]
    return sorted(file for file in found if file.is_file())


def path_hash(path: Path, hash_file: Callable[[Path], str] = file_hash, *, skip: Path | None = None) -> str:
    """`skip` is a folder of our own, which may lie within the user's."""
    if not path.is_dir():
        return hash_file(path)
    files = [
        file
        for file in files_in(path)
        if skip is None or path.is_relative_to(skip) or skip not in file.parents
    ]
    return hashed([(file.relative_to(path).as_posix(), hash_file(file)) for file in files])


class UnstorableError(Exception):
    """A value that the format cannot hold exactly."""


@dataclass(frozen=True, eq=False)
class Packed(Record):
    """A `form` that the format has no place for, such as pairs, as parts that it has."""

    kind = "packed"
    form: str
    parts: list[Any]


def pack(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if isinstance(value, Record) and kind.__module__.startswith("workbench."):
        return value
    if kind in (list, tuple):
        return kind(map(pack, value))
    if kind is dict and all(type(key) in (str, int, float, bool) for key in value):
        return {key: pack(item) for key, item in value.items()}
    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        return value.item()
    if kind is np.ndarray and value.dtype.kind in "biuf":
        return value
    if kind is Chat:
        return Packed("chat", [value.tolist()])
    if kind is Pairs:
        rows = [
            [
                p.clean,
                p.corrupted,
                p.answer,
                p.wrong,
                p.group,
                dict(p.extra),
                p.place,
                dict(p._aliases),
                p.sentences,
            ]
            for p in value
        ]
        return Packed("pairs", [pack(rows), value.notes, value.restore_spaces])
    if kind.__module__ == "torch" and kind.__name__ == "Tensor" and not value.is_complex():
        plain, dtype = value.detach().cpu(), str(value.dtype).removeprefix("torch.")
        return Packed("tensor", [(plain.float() if dtype == "bfloat16" else plain).numpy(), dtype])
    if kind in (pd.DataFrame, pd.Series):
        packed = _pack_table(value)
        if unpack(packed).equals(value):
            return packed
    raise UnstorableError(f"a {kind.__name__}")


def unpack(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(unpack, value))
    if type(value) is dict:
        return {key: unpack(item) for key, item in value.items()}
    match value:
        case Packed(form="pairs", parts=[rows, notes, restore_spaces]):
            return Pairs(tuple(Pair(*row) for row in unpack(rows)), notes, restore_spaces)
        case Packed(form="chat", parts=[messages]):
            return Chat.of(messages, "A stored chat")
        case Packed(form="tensor", parts=[array, dtype]):
            import torch

            return torch.tensor(array).to(getattr(torch, dtype))
        case Packed(form="table", parts=[index, columns, cells]):
            table = pd.DataFrame(
                {at: pd.Series(items, dtype=dtype) for at, (items, dtype) in enumerate(cells)},
                index=range(len(index[0])),
            )
            return table.set_axis(_axis(*index)).set_axis(_axis(*columns), axis=1)
        case Packed(form="series", parts=[table, name]):
            return unpack(table).iloc[:, 0].rename(name)
    return value.copy() if isinstance(value, np.ndarray) else value


def _pack_table(table: pd.DataFrame | pd.Series) -> Packed:
    if isinstance(table, pd.Series):
        return Packed("series", [_pack_table(table.to_frame()), pack(table.name)])
    axes = [[pack(axis.tolist()), pack(list(axis.names))] for axis in table.axes]
    cells = [
        [
            pack(column.to_numpy() if str(column.dtype).startswith(("int", "float")) else column.tolist()),
            str(column.dtype),
        ]
        for _, column in table.items()
    ]
    return Packed("table", [*axes, cells])


def _axis(labels: list[Any], names: list[Any]) -> pd.Index:
    return (
        pd.MultiIndex.from_tuples(labels, names=names) if len(names) > 1 else pd.Index(labels, name=names[0])
    )


VERSION = 1
_ENTRY = "entry.json"
_REMEMBERED_BYTES = 2**20  # smaller files are hashed on every run


@dataclass(frozen=True)
class Entry:
    """`digest` hashes the value. `form` is `value`, `folder`, or `transient` if it could not be stored.

    `paths` hashes the files that the value names. They count as part of it.
    """

    digest: str
    form: str
    seconds: float
    sizes: dict[str, int]
    paths: dict[str, str] = field(default_factory=dict)


class StepCache:
    def __init__(self, folder: str | os.PathLike[str] | None) -> None:
        chosen = folder or os.environ.get("WORKBENCH_CACHE") or ".workbench-cache"
        self.root = Path(chosen).expanduser().absolute() / f"steps-v{VERSION}"
        self._hashes: dict[Path, str] = {}

    def folder(self, key: str) -> Path:
        """Where a step that writes a folder of its own keeps it."""
        return self.root / "folders" / key

    def work(self, key: str) -> Path:
        """Where an unfinished step keeps its checkpoints."""
        return self.root / "unfinished" / key

    def find(self, key: str) -> Entry | None:
        place = self.root / "entries" / key
        try:
            entry = Entry(**load_json((place / _ENTRY).read_bytes(), _ENTRY))
            base = self.folder(key) if entry.form == "folder" else place
            if entry.paths != self._hash_each(entry.paths):
                return None
            return (
                entry if all((base / n).stat().st_size == size for n, size in entry.sizes.items()) else None
            )
        except (OSError, ValueError, TypeError, AttributeError):
            return None

    @contextmanager
    def lock(self, key: str, waiting: Callable[[], None]) -> Iterator[None]:
        """Held while a step runs."""
        with ExitStack() as held:
            try:
                held.enter_context(locked(self.root / "locks" / f"{key}.lock", waiting=waiting))
                with write_errors(self.root):
                    (self.root / ".gitignore").write_text("*\n")
            except WorkbenchError as error:
                raise WorkbenchError(
                    f"{error} The step cache's is set by --cache (cache= in Python)."
                ) from error
            yield

    def store(
        self, key: str, value: Any, seconds: float, *, in_folder: bool, paths: Iterable[Path] = ()
    ) -> Entry:
        """Call this under the key's lock."""
        from workbench.results.records import write_record

        self.drop(key)
        with atomic_folder(self.root / "entries" / key, marker=_ENTRY) as scratch:
            form, digest = "folder" if in_folder else "transient", key
            if not in_folder:
                with suppress(UnstorableError):
                    write_record(Packed("value", [pack(value)]), scratch)
                    form, digest = "value", file_hash(scratch / MANIFEST)[:32]
            base = self.folder(key) if in_folder else scratch
            sizes = {file.relative_to(base).as_posix(): file.stat().st_size for file in files_in(base)}
            hashes = self._hash_each(paths)
            entry = Entry(hashed([digest, list(hashes.values())]), form, round(seconds, 2), sizes, hashes)
            (scratch / _ENTRY).write_text(json.dumps(asdict(entry)))
        shutil.rmtree(self.work(key), ignore_errors=True)
        return entry

    def load(self, key: str) -> Any:
        from workbench.results.records import load_result

        return unpack(load_result(self.root / "entries" / key).parts[0])

    def drop(self, key: str) -> None:
        shutil.rmtree(self.root / "entries" / key, ignore_errors=True)

    def path_hash(self, path: Path) -> str:
        try:
            if path not in self._hashes:
                self._hashes[path] = path_hash(path, self._file_hash, skip=self.root.parent)
        except OSError as error:
            raise WorkbenchError(
                f"Cannot read {error.filename}: {error.strerror}. Check the path."
            ) from error
        return self._hashes[path]

    def _hash_each(self, paths: Iterable[str | Path]) -> dict[str, str]:
        return {str(path): path_hash(Path(path), self._file_hash, skip=self.root.parent) for path in paths}

    def _file_hash(self, file: Path) -> str:
        """A large file is read again only once it has been written to. Its change time cannot be set back."""
        status = file.stat()
        if status.st_size < _REMEMBERED_BYTES:
            return file_hash(file)
        stamp = [str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
        note = self.root / "files" / hashed(stamp)
        with suppress(OSError, ValueError):
            if len(known := note.read_text()) == 64:
                return known
        found = file_hash(file)
        if time.time() - status.st_ctime > 2:  # within one tick of the clock, a second write would not show
            with suppress(WorkbenchError), atomic_file(note, overwrite=True) as scratch:
                scratch.write_text(found)
        return found
