"""Saved progress of long runs. A file is named by a hash of all that its numbers depend on."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np
import torch

import workbench
from workbench import ranks
from workbench.activations.checkpoint import State, StateFile
from workbench.errors import WorkbenchError, warn
from workbench.hashing import digest
from workbench.results.files import atomic_file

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


class Kept(Checkpoint):
    """Progress in a file of a fixed name, which another run may not take over."""

    def __init__(self, file: StateFile) -> None:
        super().__init__(file.folder, {})
        self._file = file

    def read(self) -> Arrays | None:
        state = self._file.read()
        return None if state is None else {name: values.numpy() for name, values in state.items()}

    def _save(self, arrays: Arrays) -> None:
        state = {name: torch.from_numpy(values) for name, values in arrays.items()}
        ranks.on_main(lambda: self._file.write_state(state), "saving the checkpoint")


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
