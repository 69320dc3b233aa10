"""Labelled sets: acceptability (CoLA format), minimal pairs (BLiMP format) and entities (CoNLL columns)."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError
from workbench.inputs.separated import MAX_TITLE_ROWS, SEPARATORS, check_not_failed, column_key
from workbench.inputs.tables import Rows, is_blank, many_objects, read_rows
from workbench.inputs.text import read_text

Entity = tuple[int, int, str]  # first word, one past the last word, type

SENTENCE = ("sentence", "text")
LABEL = ("label", "acceptability", "acceptable")
GOOD, BAD = ("sentence_good", "good"), ("sentence_bad", "bad")
WORDS, TAGS = ("tokens", "words"), ("ner_tags", "tags", "labels")
_LABELS = {
    **dict.fromkeys(("1", "1.0", "1,0", "true", "yes", "acceptable"), 1),
    **dict.fromkeys(("0", "0.0", "0,0", "false", "no", "unacceptable"), 0),
}
_TAG = re.compile(r"O|[BIESLU]-\S+")


@dataclass(frozen=True)
class Example:
    """`label` is 0 or 1 for acceptability, the bad sentence for a minimal pair, or a sentence's entities."""

    text: str
    label: Any
    group: str = ""  # subsets keep each group's share
    words: tuple[str, ...] = ()


@dataclass
class LabelledSet:
    name: str
    examples: list[Example]
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not self.examples:
            raise WorkbenchError(f"{self.name} holds no examples.")


@many_objects()
def read_acceptability(source: Path | Rows, name: str) -> LabelledSet:
    """CoLA's four columns with no header, or any table with the columns `sentence` and `label`."""
    table = source if isinstance(source, Rows) else _cola_rows(source) or read_rows(source, SENTENCE + LABEL)
    examples = []
    for row, place in zip(table.rows, table.places, strict=True):
        cell = _cell(row, LABEL, place)
        if (label := _LABELS.get(str(cell).strip().lower())) is None:
            raise WorkbenchError(
                f"{place} has the label {str(cell)[:30]!r}. Write 1 for acceptable and 0 for unacceptable."
            )
        examples.append(Example(_sentence(row, SENTENCE, place), label, str(label)))
    return LabelledSet(name, examples, table.notes)


@many_objects()
def read_minimal_pairs(source: Path | Rows, name: str) -> LabelledSet:
    """A table with `sentence_good` and `sentence_bad`. `UID`, or else the file's name, is the paradigm."""
    table = source if isinstance(source, Rows) else read_rows(source, GOOD + BAD)
    examples = []
    for row, place in zip(table.rows, table.places, strict=True):
        paradigm = Path(name).stem if is_blank(row.get("uid")) else str(row["uid"]).strip()
        examples.append(Example(_sentence(row, GOOD, place), _sentence(row, BAD, place), paradigm))
    return LabelledSet(name, examples, table.notes)


@many_objects()
def read_entities(source: Path | Rows, name: str) -> LabelledSet:
    """A word a line with its tag last and a blank line between sentences, or JSON lists of both."""
    table = source if isinstance(source, Rows) else _conll_rows(source)
    examples = []
    for row, place in zip(table.rows, table.places, strict=True):
        words, tags = _cell(row, WORDS, place), _cell(row, TAGS, place)
        if not all(hasattr(x, "__len__") and not isinstance(x, str) for x in (words, tags)):
            raise WorkbenchError(f"{place}: tokens and tags have to be lists.")
        if len(words) != len(tags):
            raise WorkbenchError(
                f"{place} has {len(words)} tokens and {len(tags)} tags. Give each token one."
            )
        if wrong := [tag for tag in tags if not _TAG.fullmatch(str(tag))]:
            raise WorkbenchError(f"{place} has the tag {wrong[0]!r}. Write tags as O, B-person or I-person.")
        for word in words:
            check_not_failed(word, place)
        if len(words):
            words, entities = tuple(map(str, words)), tuple(entities_of(tags))
            examples.append(Example(" ".join(words), entities, str(bool(entities)), words))
    return LabelledSet(name, examples, table.notes)


def entities_of(tags: Sequence[str]) -> list[Entity]:
    """The spans of IOB1, BIO, BIOES or BILOU tags. As in conlleval, a stray `I-` starts an entity."""
    found: list[Entity] = []
    open_type = None
    for at, tag in enumerate(tags):
        mark, _, kind = tag.partition("-")
        if mark in "IEL" and kind == open_type:
            found[-1] = (found[-1][0], at + 1, kind)
        elif mark != "O":
            found.append((at, at + 1, kind))
        open_type = kind if mark in "BI" else None
    return found


def _cell(row: dict[str, Any], names: tuple[str, ...], place: str) -> Any:
    for name in names:
        if name in row:
            return row[name]
    raise WorkbenchError(
        f"{place} has no column {names[0]!r}. It has {', '.join(map(repr, list(row)[:8]))[:200]}."
    )


def _sentence(row: dict[str, Any], names: tuple[str, ...], place: str) -> str:
    text = _cell(row, names, place)
    check_not_failed(text, place)
    if not isinstance(text, str) or is_blank(text):
        raise WorkbenchError(f"{place} has no text under {names[0]!r}. Fill it in, or remove the row.")
    return text.strip()


def _is_json(text: str) -> bool:
    return bool(re.match(r'\s*(\{\s*"|\[\s*\{\s*")', text))


def _split(line: str, separator: str) -> list[str]:
    """CoLA itself has no quoting, so between tabs a quotation mark counts only round a whole cell."""
    if separator == "\t":
        quoted = re.compile(r'"(?:[^"]|"")*"')
        cells = [c[1:-1].replace('""', '"') if quoted.fullmatch(c) else c for c in line.split("\t")]
    else:
        cells = next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True), [])
    while cells and is_blank(cells[-1]):
        cells.pop()
    return [cell.strip() for cell in cells]


def _cola_rows(path: Path) -> Rows | None:
    """None if the file is JSON or has a header."""
    text, notes = read_text(path)
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip(" ,;|\t")]
    if _is_json(text) or not lines:
        return None
    for start, (_, line) in enumerate(lines[: MAX_TITLE_ROWS + 1]):
        for separator in sorted(SEPARATORS, key=lambda separator: separator != "\t"):
            cells = _split(line, separator)
            keys = set(map(column_key, cells))
            if keys & set(SENTENCE) and keys & set(LABEL):
                return None
            if len(cells) >= 4 and cells[1].lower() in _LABELS:
                while start and len(_split(lines[start - 1][1], separator)) == 4:
                    start -= 1  # a row with a bad label is no title
                if start:
                    notes.append(f"The first {start} lines of {path.name} were read as a title.")
                return _four_columns(lines[start:], separator, path.name, notes)
    raise WorkbenchError(
        f"{path.name} is not in CoLA's format (source, 0 or 1, mark, sentence). Give it the header "
        "'sentence' and 'label'."
    )


def _four_columns(lines: list[tuple[int, str]], separator: str, name: str, notes: list[str]) -> Rows:
    table = Rows([], [], notes)
    for number, line in lines:
        cells, place = _split(line, separator), f"{name}, line {number}"
        if len(cells) != 4:
            raise WorkbenchError(f"{place} has {len(cells)} cells, not 4: source, 0 or 1, mark and sentence.")
        table.rows.append({"label": cells[1], "sentence": cells[3]})
        table.places.append(place)
    return table


def _conll_rows(path: Path) -> Rows:
    text, notes = read_text(path)
    if _is_json(text):
        return read_rows(path, WORDS + TAGS)
    sentences: list[list[list[str]]] = []
    table, ended = Rows([], [], notes), True
    for number, line in enumerate(text.split("\n"), 1):
        cells = [cell.strip(" ") for cell in line.split("\t" if "\t" in line.strip(" \t") else " ")]
        cells, place = (
            [cell.strip("\t") for cell in cells if cell.strip(" \t")],
            f"{path.name}, line {number}",
        )
        if not line.strip() or cells[0] == "-DOCSTART-":
            ended = True
        elif len(cells) > 1 and _TAG.fullmatch(cells[-1]):
            if ended:
                sentences.append([])
                table.places.append(place)
            sentences[-1].append(cells)
            ended = False
        elif not sentences and number <= MAX_TITLE_ROWS and line[0] != "#" and "\t" not in line.strip():
            notes.append(f"{place} has no tag, and was read as a title.")
        elif not (ended and line[0] == "#"):
            raise WorkbenchError(
                f"{place} is {line[:40]!r}. A line has a word first and a tag such as O or B-person last, "
                "with a tab or a space between."
            )
    numbered = all(len(c) > 2 and c[0] == str(at) for lines in sentences for at, c in enumerate(lines, 1))
    table.rows = [
        {"tokens": [cells[numbered] for cells in lines], "tags": [cells[-1] for cells in lines]}
        for lines in sentences
    ]
    return table
