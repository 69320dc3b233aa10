"""What the results of analyses on atoms share."""

import os
from contextlib import suppress
from pathlib import Path

from workbench.atoms.dictionary import CONFIG, WEIGHTS
from workbench.errors import WorkbenchError
from workbench.loading import load_result
from workbench.result import Result
from workbench.results.intervals import Estimate


class AtomResult(Result):
    """A result that writes no files for SAELens."""

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write the result. If it replaces a dictionary, that one's files go: they would pass for its own."""
        replaced = False
        with suppress(WorkbenchError):
            replaced = overwrite and load_result(path).kind in ("dictionary", "sae-study")
        folder = super().save(path, overwrite=overwrite)
        for name in (CONFIG, WEIGHTS) if replaced else ():
            (folder / name).unlink(missing_ok=True)
        return folder


def movement(effect: Estimate) -> str:
    """An effect, which is a fall in the metric, in words that need no sign."""
    if effect.value < 0:
        return f"a rise of {Estimate(-effect.value, -effect.high, -effect.low)}"
    return f"a fall of {effect}"
