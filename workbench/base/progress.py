"""Progress bars for terminals and notebooks, and sizes in words."""

import os
import sys
import warnings
from collections.abc import Iterable
from typing import Any

from workbench.process import is_main


def progress(items: Iterable[Any] | None, label: str, *, total: int | None = None, unit: str = "it") -> Any:
    """A tqdm bar that appears after a second of work, and never in a pipe or a log.

    `WORKBENCH_PROGRESS=0` hides it everywhere and `WORKBENCH_PROGRESS=1` shows it everywhere. Of several
    ranks, only the main one shows it.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # without ipywidgets, tqdm warns and draws a text bar
        from tqdm.auto import tqdm

    notebook = "ipykernel" in sys.modules
    watched = sys.stderr.isatty() or notebook
    shown = {"0": False, "1": True}.get(os.environ.get("WORKBENCH_PROGRESS", ""), watched)
    # A notebook's text output cannot move up a line, so a bar within a bar would fill the cell.
    nested = notebook and any(not bar.disable for bar in getattr(tqdm, "_instances", ()))
    shown = shown and not nested and is_main()
    file = sys.stdout if notebook else sys.stderr  # a notebook shows the latter as an error
    return tqdm(items, desc=label, total=total, unit=unit, delay=1, leave=False, disable=not shown, file=file)


def size_text(size: float) -> str:
    """A number of bytes, to three figures."""
    rounded = float(f"{max(0, size):.3g}")
    power = min(4, (len(str(int(rounded))) - 1) // 3)
    return f"{rounded / 1000**power:g} {('bytes', 'kB', 'MB', 'GB', 'TB')[power]}"
