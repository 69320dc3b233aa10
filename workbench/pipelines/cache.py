"""The step cache: its keys, and one folder an entry, written whole under a lock.

An entry is a saved result with an `entry.json`. Any part of the cache can be deleted while nothing runs.
To find that nothing has changed imports neither pandas nor torch.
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

import workbench
from workbench.base.files import MANIFEST, atomic_file, atomic_folder, load_json, locked, write_errors
from workbench.base.hashing import file_hash
from workbench.errors import WorkbenchError
from workbench.models.fingerprints import hashed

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
        from workbench.pipelines.packing import Packed, UnstorableError, pack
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
        from workbench.pipelines.packing import unpack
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
