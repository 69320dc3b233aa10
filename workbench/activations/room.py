"""Refuse what will not fit, before any time is spent on it."""

import shutil
from pathlib import Path

import psutil

from workbench.errors import WorkbenchError

LESS = "Take fewer sites or positions, set max_tokens, or store as bfloat16."
_SHARE = 0.9  # of what is free
_CONTAINER = Path("/sys/fs/cgroup/memory.max")


def size_text(size: float) -> str:
    power = min(4, (len(str(int(size))) - 1) // 3)
    return f"{size / 1000**power:.3g} {('bytes', 'kB', 'MB', 'GB', 'TB')[power]}"


def free_memory() -> int:
    """What the machine has free or, if less, what a container's limit leaves to this process."""
    available = psutil.virtual_memory().available
    try:
        return min(available, int(_CONTAINER.read_text()) - psutil.Process().memory_info().rss)
    except (OSError, ValueError):
        return available


def check_memory(size: int, fix: str) -> None:
    if size > 2**24 and size > _SHARE * (free := free_memory()):
        raise WorkbenchError(
            f"This needs at least {size_text(size)} of memory, and {size_text(max(0, free))} is free. {fix}"
        )


def check_disk(size: int, folder: Path) -> None:
    free = shutil.disk_usage(next(place for place in (folder, *folder.parents) if place.exists())).free
    if size > _SHARE * free:
        raise WorkbenchError(
            f"This needs at least {size_text(size)} more in {folder}, and {size_text(free)} is free. {LESS}"
        )
