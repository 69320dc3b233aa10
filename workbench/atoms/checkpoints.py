"""The checkpoint folder of a training run.

`training.safetensors` alone holds what a run resumes from. Beside it lie SAELens's two files, with the
normalisation folded in, for a look at a run that is not done.
"""

import json
import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from safetensors.torch import save
from torch import Tensor

from workbench.activations.checkpoint import StateFile
from workbench.atoms.dictionary import CONFIG, WEIGHTS
from workbench.errors import WorkbenchError

FORMAT = 1
STATE = "training.safetensors"
FILES = (WEIGHTS, CONFIG, STATE)


class Checkpoint(StateFile):
    def __init__(
        self,
        folder: str | os.PathLike[str],
        identity: dict[str, Any],
        as_released: Callable[[], dict[str, Any]] = dict,
    ) -> None:
        super().__init__(folder, STATE, FORMAT, identity, as_released)

    def write(self, state: dict[str, Tensor], config: dict[str, Any], weights: dict[str, Tensor]) -> None:
        self.write_state(state)
        self._replace(CONFIG, json.dumps(config, indent=1).encode())
        self._replace(WEIGHTS, save(weights))

    def _take(self, stack: ExitStack) -> None:
        for name in () if (self.folder / STATE).exists() else (WEIGHTS, CONFIG):
            if (self.folder / name).exists():
                raise WorkbenchError(
                    f"{self.folder} holds a {name}, and is no checkpoint. Choose another folder."
                )
        super()._take(stack)
