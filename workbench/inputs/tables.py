"""CSV, TSV, JSON and JSON Lines as rows of cells. Cells are never retyped or trimmed."""

import csv
import io
import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError
from workbench.inputs.text import read_text

SEPARATORS = (",", "\t", ";", "|")
MAX_TITLE_ROWS = 30


@dataclass
class Rows:
    """Rows keyed by `column_key`, each with the place to name in an error, such as "a.csv, line 4"."""

    rows: list[dict[str, Any]]
    places: list[str]
    notes: list[str] = field(default_factory=list)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row))


def column_key(name: object) -> str:
    """A header without its case and spacing: "Correct Idx" is `correct_idx`."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().lower())


def read_rows(path: Path, wanted: Collection[str]) -> Rows:
    """Read a table whose header has some of the `wanted` column keys. The content decides the format."""
    text, notes = read_text(path)
    if not text.strip():
        raise WorkbenchError(f"{path} is empty.")
    looks_like_json = re.match(r'\s*(\{\s*["}]|\[\s*[\[{\]])', text)
    if looks_like_json or path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        table = _read_json(text, path.name)
    else:
        table = _read_separated(text, path.name, wanted)
    table.notes[:0] = notes
    return table


def from_mappings(items: Iterable[Any], places: Iterable[str]) -> Rows:
    table = Rows([], [])
    for item, place in zip(items, places, strict=False):
        if not isinstance(item, Mapping):
            raise WorkbenchError(f"{place}: expected named fields, found {str(item)[:40]!r}.")
        _check_unique([column_key(name) for name in item], place)
        if not all(is_blank(cell) for cell in item.values()):
            table.rows.append({column_key(name): cell for name, cell in item.items()})
            table.places.append(place)
    return table


def from_columns(columns: Mapping[Any, Any], name: str) -> Rows:
    """Rows from one list a column, or from one {row: cell} mapping a column, as pandas writes JSON."""
    lists = [list(cells.values()) if isinstance(cells, Mapping) else cells for cells in columns.values()]
    if any(isinstance(cells, str) or not hasattr(cells, "__len__") for cells in lists):
        return from_mappings([columns], [f"{name}, row 1"])
    if len({len(cells) for cells in lists}) > 1:
        sizes = ", ".join(f"{key} has {len(cells)}" for key, cells in zip(columns, lists, strict=True))
        raise WorkbenchError(f"The columns of {name} differ in length: {sizes}.")
    rows = (dict(zip(columns, cells, strict=True)) for cells in zip(*lists, strict=True))
    return from_mappings(rows, numbered(name))


def numbered(name: str) -> Iterator[str]:
    return (f"{name}, row {number}" for number in itertools.count(1))


def is_blank(cell: Any) -> bool:
    """Whether a cell is missing, NaN or only white space."""
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or (isinstance(cell, float) and cell != cell) or type(cell).__name__ == "NAType"


def _check_unique(keys: list[str], place: str) -> None:
    if repeated := {key for key in keys if key and keys.count(key) > 1}:
        raise WorkbenchError(f"{place}: the column {min(repeated)!r} appears twice. Rename one of them.")


def _read_json(text: str, name: str) -> Rows:
    decoder, space = json.JSONDecoder(), re.compile(r"\s*")
    values, places = [], []
    at, counted, line = 0, 0, 1
    try:
        while (at := space.match(text, at).end()) < len(text):  # type: ignore[union-attr]
            line, counted = line + text.count("\n", counted, at), at
            value, at = decoder.raw_decode(text, at)
            values.append(value)
            places.append(f"{name}, line {line}")
    except json.JSONDecodeError as error:
        raise WorkbenchError(f"{name}, line {error.lineno}: not valid JSON ({error.msg}).") from error
    except (RecursionError, ValueError) as error:
        raise WorkbenchError(f"{name} is nested too deeply, or has a number that is too long.") from error
    if len(values) > 1:
        return from_mappings(values, places)
    document = values[0]
    if isinstance(document, dict):
        lists = [v for v in document.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
        if len(lists) > 1:
            raise WorkbenchError(f"{name} has several lists of rows. Keep one list in a file.")
        if not lists:
            return from_columns(document, name)
        document = lists[0]
    if not isinstance(document, list):
        raise WorkbenchError(f"{name} holds a single value, not a list of rows.")
    return from_mappings(document, numbered(name))


def _read_separated(text: str, name: str, wanted: Collection[str]) -> Rows:
    separator, line, header = _find_header(text, name, wanted)
    keys = [column_key(cell) for cell in header]
    _check_unique(keys, f"{name}, line {line}")
    table = Rows([], [])
    # A header typed as "clean, corrupted" shows that the space belongs to the separator.
    spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:] if cell)
    if spaced:
        table.notes.append(f"{name} has spaces after its separators; they were not read as part of the text.")
    body = text.split("\n", line)[line] if text.count("\n") >= line else ""
    try:
        records = list(_records(body, name, line, delimiter=separator, skipinitialspace=spaced))
    except WorkbenchError:
        if separator != "\t":
            raise
        table.notes.append(f"The quotation marks in {name} were read as part of the text.")
        # Tab-separated files are often written with no quoting, so a quotation mark is then part of the text.
        records = list(_records(body, name, line, delimiter=separator, quoting=csv.QUOTE_NONE))
    width = max(index for index, key in enumerate(keys) if key) + 1
    for place, cells in records:
        if all(map(is_blank, cells)) or [column_key(cell) for cell in cells] == keys:
            continue
        if any(cell.strip() for cell in cells[width:]):
            raise WorkbenchError(
                f"{place} has more cells than the header's {width}. "
                f'Put "double quotes" around text that contains {separator!r}.'
            )
        table.rows.append({key: cell for key, cell in itertools.zip_longest(keys, cells) if key})
        table.places.append(place)
    return table


def _find_header(text: str, name: str, wanted: Collection[str]) -> tuple[str, int, list[str]]:
    """The separator and the line that give the most wanted columns. What stands above is a title."""
    lines = (pair for pair in enumerate(io.StringIO(text), 1) if pair[1].strip(" \n,;|\t"))
    found = []
    for number, line in itertools.islice(lines, MAX_TITLE_ROWS + 1):
        for separator in SEPARATORS:
            cells = next(csv.reader([line[:100_000].rstrip("\n")], delimiter=separator))
            cells = [re.sub(r'^(\s+)"(.*)"$', r"\1\2", cell) for cell in cells]
            matches = len({column_key(cell) for cell in cells} & set(wanted))
            found.append(((matches, -number, len(cells)), separator, number, cells))
    if not found:
        raise WorkbenchError(f"{name} has only empty rows.")
    return max(found, key=lambda candidate: candidate[0])[1:]


def _records(body: str, name: str, offset: int, **dialect: Any) -> Iterator[tuple[str, list[str]]]:
    reader = csv.reader(io.StringIO(body), strict=True, **dialect)
    while True:
        place = f"{name}, line {offset + reader.line_num + 1}"
        try:
            yield place, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise WorkbenchError(
                f"{place} cannot be read ({error}). Check its quotation marks: a cell that has one "
                "goes in double quotes, with the inner ones doubled."
            ) from error
