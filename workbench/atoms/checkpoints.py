"""The checkpoint folder of a training run.

`training.safetensors` alone holds what a run resumes from, so replacing that one file is the atomic step.
Beside it lie SAELens's two files, with the normalisation folded in, for a look at a run that is not done.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from workbench.atoms.dictionary import CONFIG, WEIGHTS
from workbench.errors import WorkbenchError

FORMAT = 1
STATE, LOCK = "training.safetensors", ".lock"
FILES = (WEIGHTS, CONFIG, STATE, LOCK)


class Checkpoint:
    """The folder of one run. `identity` holds the options and the data's hash, which a resume must share."""

    def __init__(self, folder: str | os.PathLike[str], identity: dict[str, Any]) -> None:
        self.folder = Path(folder).expanduser()
        self.identity = json.loads(json.dumps(identity))

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep other runs out of the folder."""
        for name in () if (self.folder / STATE).exists() else (WEIGHTS, CONFIG):
            if (self.folder / name).exists():
                raise WorkbenchError(
                    f"{self.folder} holds a {name}, and is no checkpoint. Choose another folder."
                )
        lock = FileLock(self.folder / LOCK)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0)
        except Timeout:
            raise WorkbenchError(f"Another run is using {self.folder}. Wait, or choose another.") from None
        except OSError as error:
            raise WorkbenchError(f"Cannot keep checkpoints in {self.folder}: {error}.") from error
        try:
            yield
        finally:
            lock.release()

    def read(self) -> dict[str, Tensor] | None:
        """The saved state, or None where the run has not saved any."""
        path = self.folder / STATE
        if not path.exists():
            return None
        try:
            with safe_open(path, "pt") as file:
                header = json.loads(file.metadata()["workbench"])
                version, identity = int(header["format"]), dict(header["identity"])
                names = file.keys()
                state = {name: file.get_tensor(name).clone() for name in names}
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise WorkbenchError(f"{path} is damaged ({error}). Move the folder away to restart.") from error
        if version > FORMAT:
            raise WorkbenchError(f"{path} is from a newer circuit-workbench (format {version}). Upgrade.")
        changed = [
            f"{name} was {identity.get(name)!r} and is {value!r}"
            for name, value in self.identity.items()
            if identity.get(name) != value
        ]
        if changed:
            raise WorkbenchError(
                f"{self.folder} is the checkpoint of another run: {'; '.join(changed)}. "
                "Repeat that run's options to resume it, or choose another folder."
            )
        return state

    def write(self, state: dict[str, Tensor], config: dict[str, Any], weights: dict[str, Tensor]) -> None:
        header = {"workbench": json.dumps({"format": FORMAT, "identity": self.identity})}
        self._replace(STATE, save({name: value.cpu().contiguous() for name, value in state.items()}, header))
        self._replace(CONFIG, json.dumps(config, indent=1).encode())
        self._replace(WEIGHTS, save(weights))

    def _replace(self, name: str, content: bytes) -> None:
        draft = self.folder / f".{name}.draft"
        try:
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self.folder / name)
        except OSError as error:
            raise WorkbenchError(
                f"Cannot write a checkpoint to {self.folder}: {error}. The last one is kept: "
                "fix this and repeat the call to resume."
            ) from error
        finally:
            draft.unlink(missing_ok=True)
