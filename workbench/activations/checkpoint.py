"""The saved state of a long run: one safetensors file in a folder, so replacing it is the atomic step.

The main rank alone touches the folder, and passes what it reads to the others.
"""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save
from torch import Tensor

from workbench import ranks
from workbench.activations.shards import crc32
from workbench.errors import WorkbenchError
from workbench.results.files import atomic_file

LOCK = ".lock"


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
            ranks.on_main(lambda: stack.callback(self._lock().release), "taking the checkpoint")
            yield

    def read(self) -> dict[str, Tensor] | None:
        """The saved state, on every rank, or None where the run has not saved any."""
        state = ranks.on_main(self._read, "reading the checkpoint")
        if ranks.world() == 1:
            return state
        data = ranks.broadcast_bytes(save(state) if state else None, "the checkpoint")
        return {name: value.clone() for name, value in load(data).items()} if data else None

    def write_state(self, state: dict[str, Tensor]) -> None:
        """For the main rank."""
        state = {name: value.cpu().contiguous() for name, value in state.items()}
        header = {"format": self.version, "identity": self.identity, "crc32": checksums(state)}
        self._replace(self.name, save(state, {"workbench": json.dumps(header)}))

    def _lock(self) -> FileLock:
        lock = FileLock(self.folder / LOCK)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0)
            for draft in self.folder.glob(".*.*.*-*-*.partial"):  # of a run that was killed
                if draft.is_file():
                    draft.unlink()
        except Timeout:
            raise WorkbenchError(f"Another run is using {self.folder}. Wait, or choose another.") from None
        except OSError as error:
            raise WorkbenchError(f"Cannot keep checkpoints in {self.folder}: {error}.") from error
        return lock

    def _read(self) -> dict[str, Tensor] | None:
        path = self.folder / self.name
        if not path.exists():
            return None
        try:
            with safe_open(path, "pt") as file:
                header = json.loads(file.metadata()["workbench"])
                version, identity = int(header["format"]), dict(header["identity"])
                names = file.keys()
                state = {name: file.get_tensor(name).clone() for name in names}
        except (SafetensorError, OSError, KeyError, TypeError, ValueError, RecursionError) as error:
            raise self._damaged(error) from error
        if version > self.version:
            raise WorkbenchError(f"{path} is from a newer circuit-workbench (format {version}). Upgrade.")
        if header.get("crc32") not in (None, checksums(state)):  # the first files had none
            raise self._damaged("its checksums do not match")
        wanted = self.identity
        if identity != wanted and (released := self._as_released()).items() <= identity.items():
            wanted = wanted | released
        changed = [
            f"{name} was {identity.get(name)!r} and is {value!r}"
            for name, value in wanted.items()
            if identity.get(name) != value
        ]
        if changed:
            raise WorkbenchError(
                f"{self.folder} is the checkpoint of another run: {'; '.join(changed)}. "
                "Repeat that run's options to resume it, delete it, or choose another folder."
            )
        return state

    def _damaged(self, cause: object) -> WorkbenchError:
        return WorkbenchError(
            f"{self.folder / self.name} is damaged ({cause}). Move the folder away to restart."
        )

    def _replace(self, name: str, content: bytes) -> None:
        try:
            with atomic_file(self.folder / name, overwrite=True) as draft:
                draft.write_bytes(content)
        except WorkbenchError as error:
            raise WorkbenchError(
                f"{error} The last checkpoint is kept, and the same call resumes."
            ) from error


def checksums(state: dict[str, Tensor]) -> dict[str, int]:
    return {name: crc32(value) for name, value in sorted(state.items())}


def remove_checkpoint(folder: Path, names: tuple[str, ...]) -> None:
    """Delete the files of a finished run's checkpoint, and nothing else."""
    if ranks.is_main():
        for name in (*names, LOCK):
            (folder / name).unlink(missing_ok=True)
        with suppress(OSError):
            folder.rmdir()
