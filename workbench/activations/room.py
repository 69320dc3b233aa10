"""Refuse a store that will not fit on the disk, before any time is spent on it."""

import shutil
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.memory import USABLE
from workbench.progress import size_text

LESS = "Take fewer sites or positions, set max_tokens, or store as bfloat16."


def check_disk(size: int, folder: Path) -> None:
    free = shutil.disk_usage(next(place for place in (folder, *folder.parents) if place.exists())).free
    if size > USABLE * free:
        raise WorkbenchError(
            f"This needs at least {size_text(size)} more in {folder}, and {size_text(free)} is free. {LESS}"
        )
