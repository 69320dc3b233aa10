"""The one JSON loader, and its limit on how deeply a value may nest."""

import json
import re
from collections.abc import Iterator
from typing import Any

from workbench.errors import WorkbenchError

MAX_DEPTH = 100

_DECODER = json.JSONDecoder()
_FILLED = re.compile(r"\S")


def load_json(data: str | bytes, name: str) -> Any:
    """The one value of a file. If it is not JSON, the caller gets a ValueError to explain."""
    text = data if isinstance(data, str) else data.decode(json.detect_encoding(data))
    values = [value for _, value in json_values(text, name)]
    if len(values) != 1:
        raise ValueError(f"it holds {len(values)} JSON values")
    return values[0]


def json_values(text: str, name: str, line: int = 1) -> Iterator[tuple[str, Any]]:
    """The place and value of each JSON value in a text that starts at `line` of the file `name`."""
    start = end = 0
    while found := _FILLED.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        place = f"{name}, line {line}"
        try:
            value, end = _DECODER.raw_decode(text, start)
        except RecursionError as error:
            raise too_deep(place) from error
        check_nesting(value, place)
        yield place, value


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
