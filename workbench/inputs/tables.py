"""CSV, TSV, JSON and JSON Lines as rows of cells. Cells are never retyped or trimmed."""

import gc
import io
import itertools
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError
from workbench.inputs.nesting import json_values
from workbench.inputs.separated import Header, QuotingError, column_key, find_header, read_separated
from workbench.inputs.text import MAX_BYTES, read_text

MAX_CELLS = 20_000_000  # rows times columns, counting those that a row leaves out


@dataclass
class Rows:
    """Rows keyed by `column_key`, each with the place to name in an error, such as "a.csv, line 4"."""

    rows: list[dict[str, Any]]
    places: list[str]
    notes: list[str] = field(default_factory=list)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row))


@contextmanager
def many_objects() -> Iterator[None]:
    """Pause the cycle collector. Rows hold no cycles, and once torch is loaded its passes are slow."""
    running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if running:
            gc.enable()


def read_rows(path: Path, wanted: Collection[str], *, exact: Collection[str] = ()) -> Rows:
    """Read a table whose header has some of the `wanted` column keys. The content decides the format.

    In the `exact` columns a leading space matters, so one that may belong to the separator is refused.
    """
    text, notes = read_text(path)
    if not text.strip():
        raise WorkbenchError(f"{path} is empty.")
    looks_like_json = re.match(r'\s*(\{\s*["}]|\[\s*[\[{\]])', text)
    if looks_like_json or path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        table = _table(json_rows(io.StringIO(text), path.name))
    else:
        table = _read_separated(text, path.name, wanted, exact)
    table.notes[:0] = notes
    return table


def from_mappings(items: Iterable[Any], places: Iterable[str]) -> Rows:
    return _table(zip(places, items, strict=False))


def from_columns(columns: Mapping[Any, Any], name: str) -> Rows:
    return from_mappings(_rows_of(columns, name), numbered(name))


def json_rows(lines: Iterator[str], name: str, *, one_row: bool = False) -> Iterator[tuple[str, Any]]:
    """The place and value of each row of JSON Lines, which are streamed, or of a file that is one JSON value.

    That value is a list of rows, or an object with such a list or with columns. With `one_row`, an object is
    itself the row. So is a list of token ids.
    """
    values = _json_values(lines, name)
    first = list(itertools.islice(values, 2))
    whole = first[0][1] if len(first) == 1 else None
    if isinstance(whole, dict) and not one_row:
        lists = [v for v in whole.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
        if len(lists) > 1:
            raise WorkbenchError(f"{name} has several lists of rows. Keep one list in a file.")
        return zip(numbered(name), lists[0] if lists else _rows_of(whole, name), strict=False)
    if isinstance(whole, list) and not (whole and isinstance(whole[0], int)):
        return zip(numbered(name), whole, strict=False)
    return itertools.chain(first, values)


def _table(rows: Iterable[tuple[str, Any]]) -> Rows:
    table = Rows([], [])
    for place, item in rows:
        if not isinstance(item, Mapping):
            raise WorkbenchError(f"{place}: expected named fields, found {str(item)[:40]!r}.")
        keys = [column_key(name) for name in item]
        _check_columns(keys, place)
        if not all(is_blank(cell) for cell in item.values()):
            table.rows.append(dict(zip(keys, item.values(), strict=True)))
            table.places.append(place)
    return table


def _rows_of(columns: Mapping[Any, Any], name: str) -> Iterable[Mapping[Any, Any]]:
    """Rows from one list a column. Series, and {row: cell} mappings as in pandas's JSON, match by row."""
    lists = list(columns.values())
    if any(isinstance(cells, str) or not hasattr(cells, "__len__") for cells in lists):
        return [columns]
    if len({len(cells) for cells in lists}) > 1:
        sizes = ", ".join(f"{key} has {len(cells)}" for key, cells in zip(columns, lists, strict=True))
        raise WorkbenchError(f"The columns of {name} differ in length: {sizes}.")
    labels = [list(cells.keys()) for cells in lists if hasattr(cells, "keys")]
    if any(own != labels[0] for own in labels):
        first = set(labels[0])
        if len(labels) < len(lists) or len(first) < len(labels[0]) or any(set(o) != first for o in labels):
            raise WorkbenchError(
                f"The columns of {name} label their rows differently, so it is unclear which cells belong "
                "together. Give every column the same index or, to match them in order, give lists."
            )
        lists = [[cells[label] for label in labels[0]] for cells in lists]
    lists = [cells.values() if isinstance(cells, Mapping) else cells for cells in lists]
    return (dict(zip(columns, cells, strict=True)) for cells in zip(*lists, strict=True))


def numbered(name: str) -> Iterator[str]:
    return (f"{name}, row {number}" for number in itertools.count(1))


def is_blank(cell: Any) -> bool:
    """Whether a cell is missing, NaN or only white space."""
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or (isinstance(cell, float) and cell != cell) or type(cell).__name__ == "NAType"


def check_cells(rows: int, columns: int, name: str) -> None:
    if rows * columns > MAX_CELLS:
        raise WorkbenchError(
            f"{name} has {rows:,} rows of {columns:,} columns, over the limit of {MAX_CELLS:,} cells. "
            "Keep only the rows and columns that you need."
        )


def _check_columns(keys: list[str], place: str) -> None:
    if len(set(keys)) == len(keys):
        return
    if repeated := [key for key, count in Counter(keys).items() if key and count > 1]:
        raise WorkbenchError(f"{place}: the column {min(repeated)!r} appears twice. Rename one of them.")


def _json_values(lines: Iterator[str], name: str) -> Iterator[tuple[str, Any]]:
    """A line at a time if the first holds whole values, and otherwise from all of the text."""
    streaming, number = False, 0
    try:
        for number, line in enumerate(lines, 1):
            try:
                values = list(json_values(line.rstrip("\n"), name, number))
            except json.JSONDecodeError:
                if streaming:
                    raise
                yield from json_values(_joined(itertools.chain([line], lines), name), name, number)
                return
            streaming = streaming or bool(values)
            yield from values
    except json.JSONDecodeError as error:
        place = f"{name}, line {number + error.lineno - 1}"
        raise WorkbenchError(f"{place}: not valid JSON ({error.msg}). Mend or remove it.") from error
    except WorkbenchError:
        raise
    except ValueError as error:
        raise WorkbenchError(
            f"{name} has too long a number, on line {number} or below. Correct it."
        ) from error


def _joined(lines: Iterable[str], name: str) -> str:
    text = io.StringIO()
    for line in lines:
        text.write(line)
        if text.tell() > MAX_BYTES:
            raise WorkbenchError(
                f"{name} does not start with a whole JSON value on one line, and is over the limit of "
                f"{MAX_BYTES >> 20} MB for such a file. Mend that line, or save it as JSON Lines."
            )
    return text.getvalue()


def _read_separated(text: str, name: str, wanted: Collection[str], exact: Collection[str]) -> Rows:
    header, rows = read_separated(io.StringIO(text), lambda head: find_header(head, name, wanted))
    _check_columns(header.keys, f"{name}, line {header.line}")
    table = Rows([], [])
    if header.spaced:
        table.notes.append(f"{name} has spaces after its separators; they were not read as part of the text.")
    try:
        records = list(rows)
    except QuotingError:
        if header.separator != "\t":
            raise
        table.notes.append(f"The quotation marks in {name} were read as part of the text.")
        # Tab-separated files are often written with no quoting, so a quotation mark is then part of the text.
        records = list(read_separated(io.StringIO(text), lambda _: header, quoted=False)[1])
    check_cells(len(records), len(header.keys), name)
    _check_spaces(header, records, text, exact)
    for place, cells in records:
        if cells != [""]:
            table.rows.append({key: cell for key, cell in itertools.zip_longest(header.keys, cells) if key})
            table.places.append(place)
    return table


def _check_spaces(
    header: Header, records: list[tuple[str, list[str]]], text: str, exact: Collection[str]
) -> None:
    """Refuse a row typed as `a, b` below the header `x,y`. Nobody types tabs so, or pandas's bare index."""
    columns = [at for at, key in enumerate(header.keys) if at and key in exact]
    doubted = {
        (place, at)
        for place, cells in records
        for at in columns
        if at < len(cells) and cells[at].startswith(" ") and not cells[0].startswith(" ")
    }
    if not doubted or header.spaced or header.separator == "\t" or not header.keys[0]:
        return
    spaced = replace(header, cells=[f" {cell}" for cell in header.cells])
    for place, cells in read_separated(io.StringIO(text), lambda _: spaced)[1]:
        for at in columns:
            if (place, at) in doubted and not "".join(cells[at : at + 1]).startswith(" "):
                raise WorkbenchError(
                    f"{place}: a space follows the {header.separator!r} before {header.keys[at]!r}, and "
                    "would change its tokens. Remove it, or put such spaces in the header too. If it belongs "
                    'to the text, put the cell in "double quotes".'
                )
