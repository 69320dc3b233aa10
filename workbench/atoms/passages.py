"""Hashes of some passages of a training text, by which a part of that text is known again."""

from collections.abc import Callable, Iterable

import numpy as np

from workbench.results.provenance import digest

Window = Callable[[int], list[int]]
KEY = "workbench_passages"
# Shorter windows, such as headings, recur in unrelated texts, and so do one or two longer ones.
_SHORTEST, _LONGEST, _ENOUGH = 12, 32, 3
_EACH = 48


def sample_passages(window: Window, windows: int) -> list[str]:
    """Windows from the start and the end of a text, which a token limit keeps, and from all through it."""
    spread = np.linspace(0, windows - 1, _EACH).astype(int).tolist()
    return sorted(_hashes(window, {*range(windows)[:_EACH], *range(windows)[-_EACH:], *spread}))


def recurring(passages: list[str], window: Window, windows: int) -> int:
    """How many of `passages` a text holds; 0 where they are few enough to be chance."""
    found = len(_hashes(window, range(windows)).intersection(passages)) if passages else 0
    return found if found >= _ENOUGH else 0


def _hashes(window: Window, numbers: Iterable[int]) -> set[str]:
    return {digest(ids[:_LONGEST]) for ids in map(window, sorted(numbers)) if len(ids) >= _SHORTEST}
