"""Word lists and template lists, one entry a line."""

import csv
import itertools
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.errors import WorkbenchError
from workbench.inputs.tables import (
    SEPARATORS,
    check_not_failed,
    column_key,
    find_header,
    first_lines,
    is_blank,
)
from workbench.inputs.text import hidden_characters, read_text

Source = str | os.PathLike[str] | Iterable[str]

MAX_BYTES = 10 * 2**20
MAX_ENTRIES = 20_000


def _with_plurals(names: str) -> set[str]:
    return {form for name in names.split() for form in (name, re.sub("y$", "ie", name) + "s")}


# Of several columns, the words are in the one whose header comes first here. The last kind may as well head
# labels for the words, so it counts only where no other column holds text.
_HEADERS_BY_RANK = (
    _with_plurals("word term"),
    _with_plurals("profession occupation job job_title religion demonym nationality template"),
    _with_plurals("name group"),
)
HEADERS = set[str]().union(*_HEADERS_BY_RANK)
_BULLET = r"(?:\d+[.)]|[-*\u2022])\s+"
_QUOTED = re.compile(rf'\s*(?:{_BULLET})?"((?:[^"]|"")*)"[\s,;]*(?:#.*)?')
_SLOT = re.compile(r"\{\{\w*\}\}|\{\w*\}")


def read_words(source: Source) -> tuple[tuple[str, ...], list[str]]:
    """Distinct words, and notes on what was changed. Words given in Python are taken as they are.

    A file may have a header and `#` comments, and underscores for spaces. Of several columns, the one with a
    header such as `word` or `profession` counts.
    """
    if not isinstance(source, str | os.PathLike):
        return _distinct(_in_memory(source), "the word list", [])
    path = Path(source).expanduser()
    lines, notes = _lines(path)
    separator = max(SEPARATORS, key=lambda mark: sum(mark in line for line in lines))
    try:
        rows = [
            [cell.strip() for cell in row]
            for row in csv.reader(
                [line + "\n" for line in lines], delimiter=separator, skipinitialspace=True, strict=True
            )
        ]
    except csv.Error as error:
        raise WorkbenchError(f"{path.name} cannot be read ({error}). Put one word on each line.") from error
    rows = [row for row in rows if any(row)]
    if rows[:1] in ([["0"]], [["", "0"]]):  # as pandas heads a Series without a name
        rows[0][-1] = "word"
    own = {column_key(path.stem), column_key(path.stem).removesuffix("s")}
    for at, row in enumerate(rows[:6]):
        if (HEADERS if at else HEADERS | own) & set(map(column_key, row)):
            column = _word_column(rows[at:], own, path.name)
            titles = f", and the {at} lines above it as a title" if at else ""
            notes.append(f"{row[column]!r} was read as the header of {path.name}{titles}.")
            return _tidied(_below(rows[at:], column, path.name), path.name, notes)
        if len(" ".join(row).split()) < 2:  # only a title can stand above a header, and this is a word
            break
    if wide := [row for row in rows if sum(map(bool, row)) > 1]:
        raise WorkbenchError(
            f"{path.name} has several entries on one line ({separator.join(wide[0])[:60]!r}). "
            "Put one word on each line, or head the column of words with 'word'."
        )
    return _tidied([next(cell for cell in row if cell) for row in rows], path.name, notes)


def _in_memory(source: Any, header: str | None = None) -> list[Any]:
    """A list as it is, or a table's column without the spaces and empty cells that pad it."""
    if isinstance(source, Mapping) and source and all(map(pd.api.types.is_list_like, source.values())):
        source = pd.DataFrame({name: pd.Series(list(column)) for name, column in source.items()})
    if isinstance(source, pd.DataFrame):
        rows = [[str(name) for name in source], *source.map(str).to_numpy().tolist()]
        named = [at for at, name in enumerate(rows[0]) if column_key(name).removesuffix("s") == header]
        source = source.iloc[:, named[0] if named else _word_column(rows, set(), "The table")]
        source = source.loc[: source.last_valid_index()] if source.index.is_unique else source
    if isinstance(source, pd.Series):
        return [x.strip(" \t") if isinstance(x, str) and not x.startswith(" {") else x for x in source]
    return list(source)


def _word_column(rows: list[list[str]], own: set[str], name: str) -> int:
    """Which column of a header and its rows has the words. `own` has the file's name, which may head it."""
    keys, (plain, kinds, labels) = list(map(column_key, rows[0])), _HEADERS_BY_RANK
    for headers in (plain, kinds | own):
        if len(found := [at for at, key in enumerate(keys) if key in headers]) == 1:
            return found[0]
        if found:
            break
    else:
        found = list({at for row in rows[1:] for at, cell in enumerate(row) if any(map(str.isalpha, cell))})
        if len(keys) == 1 or (len(found) == 1 and labels & set(keys[found[0] :][:1])):
            return 0 if len(keys) == 1 else found[0]
    raise WorkbenchError(
        f"{name} has the columns {', '.join(map(repr, rows[0][:12]))[:200]}, and it is unclear which holds "
        "the words. Head that one, and no other, with 'word'."
    )


def _below(rows: list[list[str]], column: int, name: str) -> list[str]:
    words = [cells[column] for cells in rows[1:] if len(cells) > column and cells[column]]
    if words and sum(map(bool, rows[-1])) > 1 and re.fullmatch(r"(?i)(grand )?totals?:?", words[-1]):
        raise WorkbenchError(
            f"{name} ends in the row {words[-1]!r}. Delete it, or move it up if it is a word."
        )
    return words


def _tidied(words: list[str], name: str, notes: list[str]) -> tuple[tuple[str, ...], list[str]]:
    return _distinct(tidy_words(words, name, notes), name, notes)


def tidy_words(words: list[str], name: str, notes: list[str]) -> list[str]:
    """Words as typed in a file, without bullets, comments and underscores. `notes` gains what changed."""
    words = _undecorated(words, r"#.*", name, notes)
    if joined := [word for word in words if "_" in word]:
        notes.append(f"Underscores in {len(joined)} words, such as {joined[0]!r}, were read as spaces.")
    return [" ".join(word.replace("_", " ").split()) for word in words]


def _undecorated(entries: list[str], comment: str, name: str, notes: list[str]) -> list[str]:
    bare = [re.sub(rf"^{_BULLET}|(?<!\s)\s+{comment}$", "", entry) for entry in entries]
    if bare != entries:
        notes.append(f"Bullets, numbering and comments in {name} were not read as part of the entries.")
    return bare


def read_templates(source: Source) -> tuple[tuple[str, ...], list[str]]:
    """Distinct templates, each with its one slot renamed to `{word}`, and notes on what was changed."""
    notes: list[str] = []
    if isinstance(source, str) and "{" in source:
        source = [source]
    if isinstance(source, str | os.PathLike):
        lines, notes = _lines(path := Path(source).expanduser())
        source = templates_in(lines, path.name, notes, sheet=path.suffix.lower() in (".csv", ".tsv"))
    templates, notes = _distinct(_in_memory(source, "template"), "the template list", notes)
    for template in templates:
        if len(_SLOT.findall(template)) != 1:
            raise WorkbenchError(
                f"The template {template!r} needs exactly one slot, as in 'The {{word}} said that'."
            )
        if template.endswith(" "):
            raise WorkbenchError(
                f"The template {template!r} ends in a space, which changes the next token. Remove it."
            )
    return tuple(dict.fromkeys(_SLOT.sub("{word}", template) for template in templates)), notes


def templates_in(lines: list[str], name: str, notes: list[str], *, sheet: bool) -> list[str]:
    """The templates on a file's lines. `sheet` says that a spreadsheet is likely to have saved them."""
    top, cells = (
        list(itertools.takewhile(lambda line: not _SLOT.search(line), first_lines(iter(lines)))),
        None,
    )
    bare = name.lower().endswith(".csv")  # with no header to say how many columns there are
    if any(line.strip(" ,;|\t") for line in top):
        header = find_header(top, name, HEADERS, enough=1)
        if named := [key for key in header.keys if key in ("template", "templates")] or HEADERS & set(
            header.keys
        ):
            lines, column = lines[header.line :], header.keys.index(min(named))
            notes.append(f"{header.cells[column].strip()!r} was read as the header of {name}.")
            sheet, bare = sheet or len(header.cells) > 1, False
            if column or sum(map(bool, header.keys)) > 1:
                rows = header.rows(f"{line}\n" for line in lines)
                cells = [row[column] for _, row in rows if "".join(row[column:][:1]).strip()]
    if cells is None:
        cells = _single_cells([line for line in lines if line.strip(' \t,;"')], name, sheet, bare)
    # One space before the slot belongs to the word's token.
    cells = [cell.rstrip(" \t") if cell.startswith(" {") else cell.strip(" \t") for cell in cells]
    return _undecorated(cells, r"(?:#(?:\s.*)?|(?<=\s\s)#.*)", name, notes)


def _single_cells(lines: list[str], name: str, sheet: bool, bare: bool) -> list[str]:
    """Lines of one template each, without the quotes and the empty cells that a spreadsheet adds.

    One comma at the end is an empty cell if every line of a sheet has it, and text if neither holds.
    """
    lines = [line.rstrip(" \t") for line in lines]
    padded = all(line.endswith((",", ";")) for line in lines[: max(1, len(lines) - 1)])
    # In a bare CSV, a comma after the slot on every line parts two columns, whatever follows it.
    parted = bare and not padded and len(lines) > 1 and all(re.search("}.*[,;]", line) for line in lines)
    cells = []
    for line in lines:
        if quoted := _QUOTED.fullmatch(line):
            cells.append(quoted[1].replace('""', '"'))
            continue
        if (sheet and padded) or line.endswith((",,", ";;")):
            line = line.rstrip(line[-1]) if line[-1] in ",;" else line
        elif line[-1] in ",;" and (sheet or padded):
            raise WorkbenchError(
                f"{name}: {line[:80]!r} ends in {line[-1]!r}, which may be a spreadsheet's empty cell. "
                'Remove it or, if it is part of the template, put the line in "double quotes".'
            )
        if parted or re.search(r"""\S\t+[^\s#]|[,;](?!["'\u201d\u2019]?(?:\s|$)|(?<=\d,)\d{3})""", line):
            raise WorkbenchError(
                f"{name}: {line[:80]!r} seems to have several cells. Head the column of templates with "
                "'template' or, if it is all one template, put the line in \"double quotes\"."
            )
        cells.append(line)
    return cells


def _lines(path: Path) -> tuple[list[str], list[str]]:
    """A file's lines, with empty ones in place of comments, so that each keeps its number."""
    text, notes = read_text(path, MAX_BYTES)
    if re.match(r'\s*(\[\s*["{[]|\{\s*")', text):
        raise WorkbenchError(f"{path.name} looks like JSON. Save it with one entry on each line.")
    lines = enumerate(text.split("\n"), 1)
    return [line if is_entry(line, f"{path.name}, line {number}") else "" for number, line in lines], notes


def is_entry(line: str, place: str) -> bool:
    """Whether a line is neither empty nor a comment. A spreadsheet's `#NAME?` must not pass for a comment."""
    if line.lstrip().startswith("#"):
        check_not_failed(re.split("[,;\t]", line)[0], place)
    return bool(line.strip(" \t,;")) and not re.match(r"\s*#|```|sep=.$", line)


def _distinct(entries: list[str], name: str, notes: list[str]) -> tuple[tuple[str, ...], list[str]]:
    if not entries:
        raise WorkbenchError(f"There is nothing in {name}. Give one entry a line.")
    if len(entries) > MAX_ENTRIES:
        raise WorkbenchError(
            f"There are {len(entries):,} entries in {name}, over the limit of {MAX_ENTRIES:,}."
        )
    for number, entry in enumerate(entries, 1):
        check_not_failed(entry, f"Entry {number} of {name}")
        if not isinstance(entry, str) or is_blank(entry):
            raise WorkbenchError(f"Entry {number} of {name} is {entry!r}, not text. Correct or remove it.")
    distinct = tuple(dict.fromkeys(entries))
    if len(distinct) < len(entries):
        notes.append(f"{len(entries) - len(distinct)} repeated entries in {name} were counted once.")
    return distinct, notes + hidden_characters(distinct, f"entries in {name}")
