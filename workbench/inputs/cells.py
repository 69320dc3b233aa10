"""The cells of a table of pairs: prompts, answers, groups, and the other columns."""

import math
import numbers
import re
from typing import Any

import numpy as np

from workbench.base.files import load_json
from workbench.errors import WorkbenchError
from workbench.inputs.chat import Chat, is_chat
from workbench.inputs.tables import FAILED_FORMULA, check_not_failed, is_blank

Prompt = str | Chat | tuple[int, ...]
Tokens = tuple[str | int | tuple[int, ...], ...]  # alternatives, each a text, a token id or several

ID_COLUMN = re.compile(r"(^|_)(id|ids|idx|index)$")
_MISSING = ("nan", "na", "n/a", "null")


def prompt_cell(row: dict[str, Any], key: str | None, place: str) -> Prompt:
    cell = row.get(key or "")
    check_not_failed(cell, place)
    if is_blank(cell):
        raise WorkbenchError(
            f"{place}: the prompt in {key!r} is empty or NaN. Fill it in, or delete the row."
        )
    if isinstance(cell, str) and re.fullmatch(r"[\[(]\d+(, ?\d+)+[\])]", cell):
        raise WorkbenchError(
            f"{place}: {key!r} is the text {cell[:40]!r}, which looks like token ids. "
            "Give ids as lists, in JSON or in Python."
        )
    if isinstance(cell, str) and re.match(r"""\s*\[\s*\{\s*["'](role|content)["']""", cell):
        raise WorkbenchError(
            f"{place}: {key!r} is the text {cell[:40]!r}, which looks like chat messages. "
            "Give messages as lists, in JSON or in Python."
        )
    if isinstance(cell, str):
        return cell
    items = as_list(cell)
    if is_chat(items):
        return Chat.of(items, place)
    if isinstance(items, list) and items and all(isinstance(item, numbers.Integral) for item in items):
        return tuple(map(int, items))
    raise WorkbenchError(
        f"{place}: {key!r} is {str(cell)[:40]}. A prompt is text, or a list of token ids or of chat messages."
    )


def answer_cell(row: dict[str, Any], key: str | None, place: str) -> Tokens:
    if key is None:
        return ()
    cell = as_list(row.get(key))
    if cell == "[]" and ID_COLUMN.search(key):
        return ()
    if isinstance(cell, str) and re.fullmatch(r"\s*\[.+\]\s*", cell):
        cell = _parse_list(cell)
    tokens: list[str | int | tuple[int, ...]] = []
    for item in cell if isinstance(cell, list) else [cell]:
        check_not_failed(item, place)
        if item == "" or (is_blank(item) and not isinstance(item, str)):
            raise WorkbenchError(f"{place}: {key!r} is empty or NaN. Fill it in, or delete the row.")
        if isinstance(item, str) and not ID_COLUMN.search(key):
            tokens.append(item)
        elif isinstance(item, list | tuple) and item and all(isinstance(x, numbers.Integral) for x in item):
            tokens.append(tuple(map(int, item)))
        elif re.fullmatch(r"-?\d{1,18}([.,]0{1,2})?", text := str(item).strip()):
            tokens.append(int(re.split("[.,]", text)[0]))
        else:
            raise WorkbenchError(
                f"{place}: {key!r} is {item!r}, which is not a token id. Give a whole number, "
                "or give text in columns called 'answer' and 'wrong'."
            )
    return tuple(dict.fromkeys(tokens))


def _parse_list(cell: str) -> Any:
    """A set of answers in one cell, as JSON or as pandas writes a list. Anything else is one answer."""
    for text in (cell, cell.replace("'", '"')):
        try:
            return load_json(text, "A cell")
        except ValueError:
            continue
    return cell


def group_cell(row: dict[str, Any], key: str | None, place: str) -> str | None:
    if key is not None and is_blank(row.get(key)):
        raise WorkbenchError(f"{place}: the group in {key!r} is empty. Fill it in, or remove the column.")
    check_not_failed(row.get(key or ""), place)
    return None if key is None else str(row[key]).strip()


def as_list(cell: Any) -> Any:
    return list(cell) if isinstance(cell, tuple) else cell.tolist() if hasattr(cell, "tolist") else cell


def typed_cells(cells: list[Any]) -> list[Any]:
    """A column's cells, as numbers when every one is a number or stands for a missing one, which is NaN."""
    cells = [cell.item() if isinstance(cell, np.generic) else cell for cell in cells]
    given = {at: cell for at, cell in enumerate(cells) if not _is_missing(cell)}
    for pattern, convert in ((r"[-+]?\d{1,18}", int), (r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?", float)):
        if given and all(
            re.fullmatch(pattern, cell.strip()) if isinstance(cell, str) else isinstance(cell, int | float)
            for cell in given.values()
        ):
            given = {at: convert(cell) if isinstance(cell, str) else cell for at, cell in given.items()}
            return [given.get(at, math.nan) for at in range(len(cells))]
    return cells


def _is_missing(cell: Any) -> bool:
    text = cell.strip() if isinstance(cell, str) else ""
    return is_blank(cell) or text.lower() in _MISSING or bool(FAILED_FORMULA.fullmatch(text))
