"""Open a saved result."""

import os
from pathlib import Path
from typing import Any

from workbench.registry import find_kind
from workbench.results.files import MANIFEST
from workbench.results.records import read_record


def load_result(path: str | os.PathLike[str]) -> Any:
    """Open the folder that any result's `save()` wrote. No model is loaded and nothing is unpickled."""
    folder = Path(path).expanduser()
    return read_record(folder.parent if folder.name == MANIFEST else folder, find_kind)
