"""The one exception and the one warning that the workbench raises on purpose."""

import difflib
import itertools
import sys
import traceback
import warnings
from collections.abc import Collection, Iterable

from workbench.process import is_main


class WorkbenchError(ValueError):
    """Something the user can fix. The message names the cause and the fix."""


class WorkbenchWarning(UserWarning):
    """A result that stands, but is easy to misread."""


def warn(message: str) -> None:
    """Warn at the user's own line, however deep in the package the cause was found."""
    if not is_main():
        return
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    ours = ("workbench.", "torch.utils._contextlib", "contextlib")  # decorators stand between our own calls
    inside = itertools.takewhile(lambda frame: frame.f_globals.get("__name__", "").startswith(ours), frames)
    warnings.warn(message, WorkbenchWarning, stacklevel=1 + sum(1 for _ in inside))


def suggest(name: object, known: Iterable[str]) -> str:
    """A sentence with the names nearest to a mistyped one; empty when none is near."""
    near = difflib.get_close_matches(str(name)[:200], list(known), n=3, cutoff=0.6)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""


def check_choice(option: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise WorkbenchError(f"Unknown {option} {value!r}: choose from {listed}.{suggest(value, choices)}")


def check_count(option: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < least:
        raise WorkbenchError(f"{option} must be a whole number of at least {least}, not {value!r}.")
