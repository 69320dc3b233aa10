"""The one format of checkpoints and caches, and the saved state of a long run.

A file is safetensors, with its version, its run's identity and each tensor's checksum in the metadata. A
damaged one is never used. If it held trained weights or a run's only state, it is refused and left in place;
a pure cache is computed again. The main rank alone touches a file, and passes what it reads to the others.
"""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from workbench import ranks
from workbench.errors import WorkbenchError
from workbench.hashing import checksums
from workbench.inputs.nesting import load_json
from workbench.results.files import atomic_file, locked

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
            metadata = load_json(data[8 : 8 + int.from_bytes(data[:8], "little")], "Its header")[
                "__metadata__"
            ]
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
            ranks.on_main(lambda: self._take(stack), "taking the checkpoint")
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
        self._replace(self.name, State(state, self.version, self.identity).to_bytes())

    def _take(self, stack: ExitStack) -> None:
        stack.enter_context(locked(self.folder / LOCK))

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

    def _replace(self, name: str, content: bytes) -> None:
        try:
            with atomic_file(self.folder / name, overwrite=True) as draft:
                draft.write_bytes(content)
        except WorkbenchError as error:
            raise WorkbenchError(
                f"{error} The last checkpoint is kept, and the same call resumes."
            ) from error


def remove_checkpoint(folder: Path, names: tuple[str, ...]) -> None:
    """Delete the files of a finished run's checkpoint, and nothing else."""
    if ranks.is_main():
        for name in (*names, LOCK):
            (folder / name).unlink(missing_ok=True)
        with suppress(OSError):
            folder.rmdir()
