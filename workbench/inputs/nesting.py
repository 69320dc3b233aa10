"""The limit on how deeply a JSON value may nest."""

from typing import Any

from workbench.errors import WorkbenchError

MAX_DEPTH = 100


def too_deep(place: str) -> WorkbenchError:
    return WorkbenchError(f"{place} is nested too deeply: the limit is {MAX_DEPTH} levels. Flatten it.")


def check_nesting(value: Any, place: str) -> None:
    """Refuse lists and dicts within each other past the limit, before anything recurses into them."""
    level = [value] if isinstance(value, list | dict) else []
    for _ in range(MAX_DEPTH):
        if not level:
            return
        members = (outer.values() if isinstance(outer, dict) else outer for outer in level)
        level = [item for items in members for item in items if type(item) in (list, dict)]
    if level:
        raise too_deep(place)
