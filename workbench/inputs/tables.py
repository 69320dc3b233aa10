"""CSV, TSV, JSON and JSON Lines as rows of cells, read as a stream. Cells are never retyped or trimmed."""

import csv
import gc
import io
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from workbench.base.files import json_values
from workbench.errors import WorkbenchError
from workbench.inputs.text import MAX_BYTES, MAX_CHARACTERS, read_text

SEPARATORS = (",", "\t", ";", "|")
MAX_TITLE_ROWS = 30
_MAX_HEADER_CHARACTERS = 100_000
# What Excel, in several languages, Google Sheets and LibreOffice save in place of a formula that failed.
FAILED_FORMULA = re.compile(
    r"#(¿?(NAME|NOM|NOME|NOMBRE|NAAM|ИМЯ)\?|N/A|NV|DIV/0!|¡?(REF|VALUE|NUM|NULL|SPILL|CALC|ERROR|BEZUG|WERT"
    r"|VALEUR|VALOR)!)|Err:5\d\d"
)


def check_not_failed(cell: object, place: str) -> None:
    if isinstance(cell, str) and FAILED_FORMULA.fullmatch(cell.strip()):
        raise WorkbenchError(
            f"{place} has {cell.strip()!r}, which a spreadsheet saves in place of a formula that failed, or "
            "of text that starts with =, + or -. Type that cell again as text, or delete it."
        )


def column_key(name: object) -> str:
    """A header without its case and spacing: "Correct Idx" is `correct_idx`."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().lower())


@dataclass(frozen=True)
class Header:
    """Line number `line` of the file `name`, split at `separator`."""

    name: str
    line: int
    separator: str
    cells: list[str]

    @cached_property
    def keys(self) -> list[str]:
        return [column_key(cell) for cell in self.cells]

    @property
    def spaced(self) -> bool:
        """A header typed as "clean, corrupted" shows that the space belongs to the separator."""
        return len(self.cells) > 1 and all(cell.startswith(" ") for cell in self.cells[1:] if cell)

    def rows(self, below: Iterable[str], *, quoted: bool = True) -> Iterator[tuple[str, list[str]]]:
        """Each row's place and cells, from the lines below the header. A repeated header is no row."""
        reader = csv.reader(
            below,
            strict=True,
            delimiter=self.separator,
            skipinitialspace=quoted and self.spaced,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        )
        width = max((index + 1 for index, key in enumerate(self.keys) if key), default=0)
        while True:
            place = f"{self.name}, line {self.line + reader.line_num + 1}"
            limit = csv.field_size_limit(MAX_CHARACTERS)
            try:
                cells = next(reader, None)
            except csv.Error as error:
                raise QuotingError(
                    f"{place} cannot be read ({error}). Check its quotation marks: a cell that has one "
                    "goes in double quotes, with the inner ones doubled."
                ) from error
            finally:
                csv.field_size_limit(limit)
            if cells is None:
                return
            if any(cell.strip() for cell in cells[width:]):
                raise WorkbenchError(
                    f"{place} has more cells than the header's {width}. "
                    f'Put "double quotes" around text that contains {self.separator!r}.'
                )
            if not self._repeats(cells):
                yield place, cells

    def _repeats(self, cells: list[str]) -> bool:
        """In a table of one column, a cell that equals the header may well be data."""
        return 1 < len(cells) == len(self.keys) and all(
            len(cell) <= len(own) + 100 and column_key(cell) == key
            for cell, own, key in zip(cells, self.cells, self.keys, strict=True)
        )


class QuotingError(WorkbenchError):
    """A row whose quotation marks do not pair up."""


def read_separated(
    lines: Iterator[str], choose: Callable[[list[str]], Header], *, quoted: bool = True
) -> tuple[Header, Iterator[tuple[str, list[str]]]]:
    """The header that `choose` finds among the first lines, and the place and cells of each row below it."""
    head = first_lines(lines)
    header = choose(head)
    rows = header.rows(itertools.chain(head[header.line :], lines), quoted=quoted)
    # A table of one column writes an empty cell as `""`, which is a row. A blank line is none.
    return header, ((place, cells) for place, cells in rows if cells == [""] or any(map(str.strip, cells)))


def first_lines(lines: Iterator[str]) -> list[str]:
    """Take as many lines from the start as a title and a header may fill."""
    head, filled = [], 0
    for line in lines:
        head.append(line)
        filled += _is_filled(line)
        if filled > MAX_TITLE_ROWS or len(head) > 1000 or len(line) > _MAX_HEADER_CHARACTERS:
            break
    return head


def find_header(head: Sequence[str], name: str, wanted: Collection[str], *, enough: int = 100) -> Header:
    """The line and separator that give the most `wanted` column keys, counting no more than `enough`.

    Of equals, the earliest and then the widest wins. What stands above it is a title.
    """
    tabs = ".tsv" in name.lower()
    found = [
        split_line(line, name, number, separator)
        for number, line in enumerate(head, 1)
        if _is_filled(line)
        for separator in sorted(SEPARATORS, key=lambda separator: (separator == "\t") != tabs)
    ]
    if not found:
        raise WorkbenchError(f"{name} is empty, or has only empty rows.")
    return max(found, key=lambda h: (min(len(set(h.keys) & set(wanted)), enough), -h.line, len(h.cells)))


def split_line(line: str, name: str, number: int, separator: str) -> Header:
    cells = next(csv.reader([line[:_MAX_HEADER_CHARACTERS].rstrip("\n")], delimiter=separator), [])
    return Header(name, number, separator, [re.sub(r'^(\s+)"(.*)"$', r"\1\2", cell) for cell in cells])


def _is_filled(line: str) -> bool:
    return bool(line.strip(" \n,;|\t"))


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
