"""Saved progress of long runs, in the one format of checkpoints and caches.

A file is safetensors, with its version, its run's identity and each tensor's checksum in the metadata. A
damaged one is never used. If it held trained weights or a run's only state, it is refused and left in place;
a pure cache is computed again. The main rank alone touches a file, and passes what it reads to the others.
"""

import json
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

import workbench
from workbench.base.files import atomic_file, load_json, locked
from workbench.base.hashing import checksums, digest
from workbench.errors import WorkbenchError, warn
from workbench.runtime import ranks

LOCK = ".lock"


class State(NamedTuple):
    """`identity` is all that the tensors depend on. `seconds` is what they cost, where that is kept."""

    tensors: dict[str, Tensor]
    version: int
    identity: dict[str, Any]
    seconds: float = 0.0

    def to_bytes(self) -> bytes:
        tensors = {name: value.cpu().contiguous() for name, value in self.tensors.items()}
        header = {"format": self.version, "identity": self.identity, "seconds": self.seconds}
        return save(tensors, {"workbench": json.dumps(header | {"crc32": checksums(tensors)})})

    @classmethod
    def from_bytes(cls, data: bytes) -> "State":
        """Damage raises a ValueError. The first PINNs had other keys, and the first files no checksums."""
        try:
            tensors = {name: value.clone() for name, value in load(data).items()}
            size = int.from_bytes(data[:8], "little")
            metadata = load_json(data[8 : 8 + size], "Its header")["__metadata__"]
            header = load_json(metadata.get("pinn") or metadata["workbench"], "Its header")
            identity = dict(header.get("settings") or header["identity"])
            state = cls(tensors, int(header["format"]), identity, float(header.get("seconds", 0)))
        except (SafetensorError, KeyError, TypeError, AttributeError, RuntimeError) as error:
            raise ValueError(str(error)) from error
        if header.get("crc32") not in (None, checksums(tensors)):
            raise ValueError("its checksums do not match")
        return state


def read_state(path: Path, version: int) -> State | None:
    """What a file holds, or None without one. One that is damaged, or newer than `version`, is refused."""
    if not path.exists():
        return None
    try:
        state = State.from_bytes(path.read_bytes())
    except (OSError, ValueError) as error:
        raise damaged(path, error) from error
    if state.version > version:
        raise WorkbenchError(f"{path} is from a newer circuit-workbench (format {state.version}). Upgrade.")
    return state


def damaged(path: Path, cause: object) -> WorkbenchError:
    return WorkbenchError(f"{path} is damaged ({cause}). Delete it to start anew, or copy it again.")


class StateFile:
    """`identity` holds the options and the data's hash, which a run must share to resume from this file.

    `as_released` gives the entries that differ in the files of release 0.1, which had other hashes of a
    model.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        name: str,
        version: int,
        identity: dict[str, Any],
        as_released: Callable[[], dict[str, Any]] = dict,
    ) -> None:
        self.folder, self.name, self.version = Path(folder).expanduser(), name, version
        self.identity, self._as_released = json.loads(json.dumps(identity)), as_released

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep other runs out of the folder."""
        with ExitStack() as stack:
            ranks.on_main(lambda: stack.enter_context(locked(self.folder / LOCK)), "taking the checkpoint")
            yield

    def read(self) -> dict[str, Tensor] | None:
        """The saved state, on every rank, or None where the run has not saved any."""
        state = ranks.on_main(self._read, "reading the checkpoint")
        if ranks.world() == 1:
            return state
        data = ranks.broadcast_bytes(save(state) if state else None, "the checkpoint")
        return {name: value.clone() for name, value in load(data).items()} if data else None

    def write(self, state: dict[str, Tensor], beside: Mapping[str, bytes] = {}) -> None:
        """For the main rank. `beside` has further files, which no run resumes from."""
        try:
            files = {self.name: State(state, self.version, self.identity).to_bytes(), **beside}
            for name, content in files.items():
                with atomic_file(self.folder / name, overwrite=True) as draft:
                    draft.write_bytes(content)
        except WorkbenchError as error:
            raise WorkbenchError(
                f"{error} The last checkpoint is kept, and the same call resumes."
            ) from error

    def _read(self) -> dict[str, Tensor] | None:
        if (state := read_state(self.folder / self.name, self.version)) is None:
            return None
        identity, wanted = state.identity, self.identity
        if identity != wanted and (released := self._as_released()).items() <= identity.items():
            wanted = wanted | released
        changed = [
            f"{name} was {identity.get(name)!r} and is {value!r}"
            for name, value in ({"edits": None} | wanted).items()
            if identity.get(name) != value
        ]
        if changed:
            raise WorkbenchError(
                f"{self.folder} is the checkpoint of another run: {'; '.join(changed)}. "
                "Repeat that run's options to resume it, delete it, or choose another folder."
            )
        return state.tensors


def remove_checkpoint(folder: Path, names: tuple[str, ...]) -> None:
    """Delete the files of a finished run's checkpoint, and nothing else."""
    if ranks.is_main():
        for name in (*names, LOCK):
            (folder / name).unlink(missing_ok=True)
        with suppress(OSError):
            folder.rmdir()


Arrays = dict[str, np.ndarray]
Folder = str | os.PathLike[str] | None

VERSION = 3  # part of every name, so that no file of another version is ever opened
SECONDS = 30.0  # between saves
_MOST_TIME_SAVING = 0.05
_OURS = re.compile(r"[0-9a-f]{16}\.safetensors|\.[0-9a-f]{16}\.safetensors\..*\.partial")
_default: ContextVar[Path | None] = ContextVar("checkpoint", default=None)


def checkpoint_folder(folder: Folder) -> Path | None:
    """The folder that was asked for, or else that of an enclosing `resumable`."""
    if folder is None:
        return _default.get()
    if not isinstance(folder, str | os.PathLike) or Path(folder).expanduser().is_file():
        raise WorkbenchError(f"checkpoint is a folder for saved progress, not {folder!r}. Name a new one.")
    return Path(folder).expanduser()


@contextmanager
def resumable(folder: Path) -> Iterator[None]:
    """Runs in this block save their progress in `folder`, which is removed if the block succeeds."""
    token = _default.set(folder)
    try:
        yield
    finally:
        _default.reset(token)
    if ranks.is_main():
        with suppress(OSError):
            for path in folder.iterdir():
                if _OURS.fullmatch(path.name):
                    path.unlink()
            folder.rmdir()


class Checkpoint:
    """One run's file, which only the main rank reads and writes. Without a folder it does nothing."""

    def __init__(self, folder: Path | None, facts: dict[str, Any]) -> None:
        name = f"{digest([VERSION, workbench.__version__, facts])}.safetensors"
        self._path, self.wanted = folder and folder / name, folder is not None
        self._next = time.monotonic() + SECONDS

    def read(self) -> Arrays | None:
        data = None
        if self._path is not None and ranks.is_main():
            with suppress(OSError):
                data = self._path.read_bytes()
        data = ranks.broadcast_bytes(data, "reading a checkpoint")
        found = unseal(data) if data else None
        if data and found is None:
            warn(f"The checkpoint {self._path} is damaged, so that step starts again.")
        return found

    def due(self) -> bool:
        return self.wanted and time.monotonic() >= self._next

    def write(self, arrays: Arrays) -> None:
        start = time.monotonic()
        self._save(arrays)
        spent = ranks.broadcast(time.monotonic() - start, "saving progress")
        self._next = time.monotonic() + max(SECONDS, spent / _MOST_TIME_SAVING)

    def _save(self, arrays: Arrays) -> None:
        if self._path is not None and ranks.is_main():
            try:
                with ranks.alone(), atomic_file(self._path, overwrite=True) as scratch:
                    scratch.write_bytes(seal(arrays))
            except WorkbenchError as error:
                cause = getattr(error.__cause__, "strerror", None) or error
                warn(f"Progress is not being saved in {self._path.parent} ({cause}). The run goes on.")
                self._path = None


def seal(arrays: Arrays) -> bytes:
    """The file of a pure cache. Its name stands for its identity."""
    tensors = {name: torch.from_numpy(np.array(values, order="C")) for name, values in arrays.items()}
    return State(tensors, VERSION, {}).to_bytes()


def unseal(data: bytes) -> Arrays | None:
    """What was sealed, or None if it is damaged or of another version."""
    with suppress(ValueError):
        if (state := State.from_bytes(data)).version == VERSION:
            return {name: values.numpy() for name, values in state.tensors.items()}
    return None
