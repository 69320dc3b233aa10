"""Open a saved result."""

import os
from importlib import import_module
from pathlib import Path
from typing import Any

from workbench import _PACKAGES
from workbench.errors import WorkbenchError
from workbench.results.files import MANIFEST
from workbench.results.records import Record, read_record


def load_result(path: str | os.PathLike[str]) -> Any:
    """Open the folder that any result's `save()` wrote. No model is loaded and nothing is unpickled."""
    folder = Path(path).expanduser()
    return read_record(folder.parent if folder.name == MANIFEST else folder, _find_kind)


def _find_kind(kind: str) -> type[Record]:
    """A file can name only the classes that a package lists in its `KINDS`."""
    places = {"estimate": "results.intervals:Estimate"}
    for package in _PACKAGES:
        kinds = import_module(f"workbench.{package}").KINDS
        places |= {name: f"{package}.{place}" for name, place in kinds.items()}
    if kind not in places:
        raise WorkbenchError(f"This release knows no result of kind {kind!r}. Upgrade circuit-workbench.")
    module, name = places[kind].split(":")
    return getattr(import_module(f"workbench.{module}"), name)
