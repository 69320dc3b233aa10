"""Word lists and template lists, one entry a line."""

import csv
import os
import re
from collections.abc import Iterable
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.inputs.separated import SEPARATORS, column_key
from workbench.inputs.tables import is_blank
from workbench.inputs.text import hidden_characters, read_text

Source = str | os.PathLike[str] | Iterable[str]

MAX_BYTES = 10 * 2**20
MAX_ENTRIES = 20_000
HEADERS = {
    name + ending
    for name in (
        "word",
        "term",
        "name",
        "group",
        "profession",
        "occupation",
        "job",
        "religion",
        "demonym",
        "template",
    )
    for ending in ("", "s")
} | {"nationality", "nationalities", "job_title"}


def read_words(source: Source) -> tuple[tuple[str, ...], list[str]]:
    """Distinct words, and notes on what was changed. Words given in Python are taken as they are.

    A file may have a header and `#` comments, and underscores for spaces. Of several columns, the one with a
    header such as `word` or `profession` counts.
    """
    if not isinstance(source, str | os.PathLike):
        return _distinct(list(source), "the word list", [])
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
    own = {column_key(path.stem), column_key(path.stem).removesuffix("s")}
    found = [
        (r, c)
        for r, row in enumerate(rows[:6])
        for c, cell in enumerate(row)
        if column_key(cell) in (HEADERS | own if r == 0 else HEADERS)
        # Only a title can stand above a header. Lines of one word are words, and so is this one.
        and all(len(" ".join(above).split()) > 1 for above in rows[:r])
    ]
    if found:
        row, column = found[0]
        titles = f", and the {row} lines above it as a title" if row else ""
        notes.append(f"{rows[row][column]!r} was read as the header of {path.name}{titles}.")
        words = [cells[column] for cells in rows[row + 1 :] if len(cells) > column and cells[column]]
    elif wide := [row for row in rows if sum(map(bool, row)) > 1]:
        raise WorkbenchError(
            f"{path.name} has several entries on one line ({separator.join(wide[0])[:60]!r}). "
            "Put one word on each line, or head the column of words with 'word'."
        )
    else:
        words = [next(cell for cell in row if cell) for row in rows]
    bare = [re.sub(r"^(\d+[.)]|[-*\u2022])\s+|(?<!\s)\s+#.*", "", word) for word in words]
    if bare != words:
        notes.append(f"Bullets, numbering and comments in {path.name} were not read as part of the words.")
        words = bare
    if joined := [word for word in words if "_" in word]:
        notes.append(f"Underscores in {len(joined)} words, such as {joined[0]!r}, were read as spaces.")
    return _distinct([" ".join(word.replace("_", " ").split()) for word in words], path.name, notes)


def read_templates(source: Source) -> tuple[tuple[str, ...], list[str]]:
    """Distinct templates, each with its one slot renamed to `{word}`, and notes on what was changed."""
    notes: list[str] = []
    if isinstance(source, str) and "{" in source:
        source = [source]
    if isinstance(source, str | os.PathLike):
        lines, notes = _lines(Path(source).expanduser())
        lines = lines[1:] if lines and column_key(lines[0].strip('"')) in HEADERS else lines
        # A spreadsheet quotes a line that has a comma.
        source = [
            line[1:-1].replace('""', '"') if re.fullmatch(r'"([^"]|"")*"', line) else line for line in lines
        ]
    templates, notes = _distinct(list(source), "the template list", notes)
    for template in templates:
        if len(re.findall(r"\{\w*\}", template)) != 1:
            raise WorkbenchError(
                f"The template {template!r} needs exactly one slot, as in 'The {{word}} said that'."
            )
        if template.endswith(" "):
            raise WorkbenchError(
                f"The template {template!r} ends in a space, which changes the next token. Remove it."
            )
    return tuple(dict.fromkeys(re.sub(r"\{\w*\}", "{word}", template) for template in templates)), notes


def _lines(path: Path) -> tuple[list[str], list[str]]:
    text, notes = read_text(path, MAX_BYTES)
    if re.match(r'\s*(\[\s*["{]|\{\s*")', text):
        raise WorkbenchError(f"{path.name} looks like JSON. Save it with one entry on each line.")
    lines = [
        line for line in text.split("\n") if line.strip(" \t,;") and not re.match(r"\s*#|```|sep=.$", line)
    ]
    return lines, notes


def _distinct(entries: list[str], name: str, notes: list[str]) -> tuple[tuple[str, ...], list[str]]:
    if not entries:
        raise WorkbenchError(f"There is nothing in {name}. Give one entry a line.")
    if len(entries) > MAX_ENTRIES:
        raise WorkbenchError(
            f"There are {len(entries):,} entries in {name}, over the limit of {MAX_ENTRIES:,}."
        )
    for number, entry in enumerate(entries, 1):
        if not isinstance(entry, str) or is_blank(entry):
            raise WorkbenchError(f"Entry {number} of {name} is {entry!r}, not text. Correct or remove it.")
    distinct = tuple(dict.fromkeys(entries))
    if len(distinct) < len(entries):
        notes.append(f"{len(entries) - len(distinct)} repeated entries in {name} were counted once.")
    return distinct, notes + hidden_characters(distinct, f"entries in {name}")
