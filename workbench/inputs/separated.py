"""The header and the rows of a CSV or TSV file, from its lines, so that it may be larger than memory."""

import csv
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from workbench.errors import WorkbenchError
from workbench.inputs.text import MAX_CHARACTERS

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
