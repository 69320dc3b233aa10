"""Labelled sets of acceptability, minimal pairs and entities, from files, folders, tables and datasets."""

import csv
import itertools
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError
from workbench.inputs.sources import dataset_errors, hub_dataset
from workbench.inputs.tables import (
    MAX_TITLE_ROWS,
    SEPARATORS,
    Rows,
    check_not_failed,
    column_key,
    from_columns,
    from_mappings,
    is_blank,
    many_objects,
    numbered,
    read_rows,
)
from workbench.inputs.text import read_text
from workbench.inputs.windows import sample_rows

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
        cell = cell_of(row, LABEL, place)
        if (label := _LABELS.get(str(cell).strip().lower())) is None:
            raise WorkbenchError(
                f"{place} has the label {str(cell)[:30]!r}. Write 1 for acceptable and 0 for unacceptable."
            )
        examples.append(Example(text_of(row, SENTENCE, place), label, str(label)))
    return LabelledSet(name, examples, table.notes)


@many_objects()
def read_classes(source: Path | Rows, name: str) -> LabelledSet:
    """CoLA's format, or any table with `text`, `label` and `group`, which defaults to the label."""
    table = source if isinstance(source, Rows) else _cola_rows(source) or read_rows(source, SENTENCE + LABEL)
    examples, grouped = [], "group" in table.columns
    for row, place in zip(table.rows, table.places, strict=True):
        cells = {"label": cell_of(row, LABEL, place)} | ({"group": row.get("group")} if grouped else {})
        for column, cell in cells.items():
            check_not_failed(cell, place)
            if is_blank(cell):
                raise WorkbenchError(f"{place} has a missing {column}. Fill it in, or remove the row.")
        words = list(map(class_name, cells.values()))
        examples.append(Example(text_of(row, SENTENCE, place), words[0], words[-1]))
    return LabelledSet(name, examples, table.notes)


def class_name(cell: Any) -> str:
    """1, 1.0 and a tensor of it are one class."""
    return re.sub(r"^(\d+)[.,]0$", r"\1", str(cell.item() if hasattr(cell, "item") else cell).strip())


@many_objects()
def read_minimal_pairs(source: Path | Rows, name: str) -> LabelledSet:
    """A table with `sentence_good` and `sentence_bad`. `UID`, or else the file's name, is the paradigm."""
    table = source if isinstance(source, Rows) else read_rows(source, GOOD + BAD)
    examples = []
    for row, place in zip(table.rows, table.places, strict=True):
        paradigm = Path(name).stem if is_blank(row.get("uid")) else str(row["uid"]).strip()
        examples.append(Example(text_of(row, GOOD, place), text_of(row, BAD, place), paradigm))
    return LabelledSet(name, examples, table.notes)


@many_objects()
def read_entities(source: Path | Rows, name: str) -> LabelledSet:
    """A word a line with its tag last and a blank line between sentences, or JSON lists of both."""
    table = source if isinstance(source, Rows) else _conll_rows(source)
    examples = []
    for row, place in zip(table.rows, table.places, strict=True):
        words, tags = cell_of(row, WORDS, place), cell_of(row, TAGS, place)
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


def cell_of(row: dict[str, Any], names: tuple[str, ...], place: str) -> Any:
    for name in names:
        if name in row:
            return row[name]
    raise WorkbenchError(
        f"{place} has no column {names[0]!r}. It has {', '.join(map(repr, list(row)[:8]))[:200]}."
    )


def text_of(row: dict[str, Any], names: tuple[str, ...], place: str) -> str:
    text = cell_of(row, names, place)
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


Reader = Callable[[Path | Rows, str], LabelledSet]

MAX_ROWS = 500_000
# The splits to score on, best first. GLUE hides the labels of CoLA's test split.
DEV_FIRST, TEST_FIRST = ("dev", "valid", "test"), ("testb", "test", "dev", "valid")
_FOLDERS = {"text": "wikitext", "cola": "cola", "blimp": "blimp", "ner": r"wnut|conll|(\b|_)ner(\b|_)"}


def find_sets(folder: str | os.PathLike[str]) -> dict[str, Path]:
    """`sets_in` a folder that has to have some."""
    if not (found := sets_in(folder)):
        raise WorkbenchError(f"{folder} has no folder named like wikitext, cola, blimp, conll, wnut or ner.")
    return found


def sets_in(folder: str | os.PathLike[str]) -> dict[str, Path]:
    """The sets in a folder, known by the names of its sub-folders."""
    root = Path(folder).expanduser()
    if not root.is_dir():
        raise WorkbenchError(f"There is no folder {root}. Check the path.")
    found = {}
    for option, pattern in _FOLDERS.items():
        matches = [path for path in root.iterdir() if path.is_dir() and re.search(pattern, path.name.lower())]
        if len(matches) > 1:
            listed = " and ".join(sorted(path.name for path in matches))
            raise WorkbenchError(f"{root} has both {listed}. Name each set by itself, as {option}=.")
        if matches:
            found[option] = _file_for(matches[0], ("test",)) if option == "text" else matches[0]
    return found


def read_splits(
    source: Any, reader: Reader, tests: Sequence[str], seed: int
) -> tuple[LabelledSet, LabelledSet]:
    """Examples to fit a probe on, and others to score it on. One set alone is split four to one."""
    if (dataset := hub_dataset(source)) and not dataset.split:
        splits = dataset.stream()
        names = [_pick(list(splits), wanted, str(dataset)) for wanted in (("train",), tests)]
        train, test = (read_set(splits[name], reader, f"{dataset} ({name})") for name in names)
    elif isinstance(source, str | os.PathLike) and (folder := Path(source).expanduser()).is_dir():
        train, test = (read_set(_file_for(folder, wanted), reader) for wanted in (("train",), tests))
    elif isinstance(source, tuple | list) and len(source) == 2 and not isinstance(source[0], Mapping):
        train, test = (
            read_set(part, reader, f"the {name} rows")
            for name, part in zip(("training", "test"), source, strict=True)
        )
    else:
        train = read_set(source, reader)
        distinct = list({example.text: example for example in train.examples}.values())
        groups = [example.group for example in distinct]
        held = [distinct[row] for row in sample_rows(groups, max(1, len(groups) // 5), seed)]
        return _without(train, held), LabelledSet(f"a random fifth of {train.name}", held)
    fresh = _without(train, test.examples)
    if repeated := len(train.examples) - len(fresh.examples):
        fresh.notes.append(
            f"{repeated:,} sentences of {train.name} are in {test.name} too: no probe saw them."
        )
    return fresh, test


def read_all_pairs(source: Any) -> LabelledSet:
    """Minimal pairs from one source or several, a folder, or every subset of a dataset."""
    if dataset := hub_dataset(source):
        name, sets = str(dataset), []
        for subset in dataset.subsets():
            rows = subset.stream()
            rows = rows if subset.split else rows[_pick(list(rows), ("test", "train"), str(subset))]
            # The name ends in the subset, which is the paradigm of rows that name none.
            sets.append(read_set(rows, read_minimal_pairs, f"hf:{subset.name}:{subset.subset}"))
    elif isinstance(source, str | os.PathLike) and (folder := Path(source).expanduser()).is_dir():
        files = [
            path for path in _files(folder) if path.suffix.lower() in (".jsonl", ".json", ".csv", ".tsv")
        ]
        name, sets = folder.name, [read_set(path, read_minimal_pairs) for path in files]
    elif isinstance(source, list | tuple) and all(map(_is_named, source)):
        name, sets = "the given files", [read_all_pairs(part) for part in source]
    else:
        return read_set(source, read_minimal_pairs)
    examples = [example for part in sets for example in part.examples]
    return LabelledSet(name, examples, [note for part in sets for note in part.notes])


def _is_named(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) or hub_dataset(source) is not None


def _without(train: LabelledSet, test: Iterable[Any]) -> LabelledSet:
    seen = {example.text for example in test}
    kept = [example for example in train.examples if example.text not in seen]
    if not kept:
        raise WorkbenchError(
            f"Every sentence of {train.name} is a test sentence. Give a probe others to fit on."
        )
    return LabelledSet(train.name, kept, list(train.notes))


def read_set(source: Any, reader: Reader, name: str = "the given rows") -> LabelledSet:
    if dataset := hub_dataset(source):
        if not dataset.split:
            raise WorkbenchError(
                f"{dataset} names no split. Add one, as in '{replace(dataset, split='train')}'."
            )
        source, name = dataset.stream(), str(dataset)
    if isinstance(source, str | os.PathLike):
        return reader(Path(source).expanduser(), Path(source).name)
    return reader(given_rows(source, name), name)


def given_rows(source: Any, name: str) -> Rows:
    """A table in memory, or a dataset's split. Labels that are stored as numbers get their names."""
    if type(source).__name__ == "DataFrame":
        source = source.to_dict("records")
    if isinstance(source, Mapping):
        return from_columns(source, name)
    if not isinstance(source, Iterable):
        raise WorkbenchError(f"Cannot read examples from a {type(source).__name__}. Give a file or a table.")
    with dataset_errors(name):
        table = from_mappings(itertools.islice(source, MAX_ROWS + 1), numbered(name))
    if len(table.rows) > MAX_ROWS:
        raise WorkbenchError(f"{name} is over the limit of {MAX_ROWS:,} rows. Use a sample of them.")
    for column, feature in (getattr(source, "features", None) or {}).items():
        tags = getattr(getattr(feature, "feature", None), "names", None)
        kinds: Any = getattr(feature, "names", None) if column == "bias_type" else None
        for row in (row for row in table.rows if column in row) if tags or kinds else ():
            row[column] = [tags[n] if n >= 0 else n for n in row[column]] if tags else kinds[row[column]]
    return table


def _files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_file() and not path.name.startswith("."))


def _file_for(folder: Path, wanted: Sequence[str]) -> Path:
    return folder / _pick([path.name for path in _files(folder)], wanted, str(folder))


def _pick(names: list[str], wanted: Sequence[str], place: str) -> str:
    for word in wanted:
        matches = [name for name in names if word in name.lower()]
        matches = [name for name in matches if "out_of_domain" not in name] or matches
        if len(matches) > 1:
            raise WorkbenchError(f"{place} has both {matches[0]} and {matches[1]}. Name the files to use.")
        if matches:
            return matches[0]
    raise WorkbenchError(f"{place} has nothing named like {' or '.join(wanted)}. Name the files to use.")
