"""Where labelled sets come from: files, folders, tables in memory and Hugging Face datasets."""

import itertools
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError
from workbench.inputs.hub_datasets import dataset_errors, hub_dataset
from workbench.inputs.labelled import LabelledSet, read_minimal_pairs
from workbench.inputs.labelled_samples import sample_rows
from workbench.inputs.tables import Rows, from_columns, from_mappings, numbered

Reader = Callable[[Path | Rows, str], LabelledSet]

MAX_ROWS = 500_000
# The splits to score on, best first. GLUE hides the labels of CoLA's test split.
DEV_FIRST, TEST_FIRST = ("dev", "valid", "test"), ("testb", "test", "dev", "valid")
_FOLDERS = {"text": "wikitext", "cola": "cola", "blimp": "blimp", "ner": r"wnut|conll|(\b|_)ner(\b|_)"}


def find_sets(folder: str | os.PathLike[str]) -> dict[str, Path]:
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
    if not found:
        raise WorkbenchError(f"{root} has no folder named like wikitext, cola, blimp, conll, wnut or ner.")
    return found


def read_splits(
    source: Any, reader: Reader, tests: Sequence[str], seed: int
) -> tuple[LabelledSet, LabelledSet]:
    """Examples to fit a probe on, and others to score it on. One set alone is split four to one."""
    if (dataset := hub_dataset(source)) and not dataset.split:
        splits = dataset.stream()
        names = [_pick(list(splits), wanted, str(dataset)) for wanted in (("train",), tests)]
        train, test = (_read(splits[name], reader, f"{dataset} ({name})") for name in names)
    elif isinstance(source, str | os.PathLike) and (folder := Path(source).expanduser()).is_dir():
        train, test = (_read(_file_for(folder, wanted), reader) for wanted in (("train",), tests))
    elif isinstance(source, tuple | list) and len(source) == 2 and not isinstance(source[0], Mapping):
        train, test = (_read(part, reader) for part in source)
    else:
        train = _read(source, reader)
        groups = [example.group for example in train.examples]
        held = [train.examples[row] for row in sample_rows(groups, max(1, len(groups) // 5), seed)]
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
            sets.append(_read(rows, read_minimal_pairs, f"hf:{subset.name}:{subset.subset}"))
    elif isinstance(source, str | os.PathLike) and (folder := Path(source).expanduser()).is_dir():
        files = [
            path for path in _files(folder) if path.suffix.lower() in (".jsonl", ".json", ".csv", ".tsv")
        ]
        name, sets = folder.name, [_read(path, read_minimal_pairs) for path in files]
    elif isinstance(source, list | tuple) and all(map(_is_named, source)):
        name, sets = "the given files", [read_all_pairs(part) for part in source]
    else:
        return _read(source, read_minimal_pairs)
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


def _read(source: Any, reader: Reader, name: str = "the given rows") -> LabelledSet:
    if dataset := hub_dataset(source):
        if not dataset.split:
            raise WorkbenchError(
                f"{dataset} names no split. Add one, as in '{replace(dataset, split='train')}'."
            )
        source, name = dataset.stream(), str(dataset)
    if isinstance(source, str | os.PathLike):
        return reader(Path(source).expanduser(), Path(source).name)
    if type(source).__name__ == "DataFrame":
        source = source.to_dict("records")
    if isinstance(source, Mapping):
        return reader(from_columns(source, name), name)
    if not isinstance(source, Iterable):
        raise WorkbenchError(f"Cannot read examples from a {type(source).__name__}. Give a file or a table.")
    with dataset_errors(name):
        table = from_mappings(itertools.islice(source, MAX_ROWS + 1), numbered(name))
    if len(table.rows) > MAX_ROWS:
        raise WorkbenchError(f"{name} is over the limit of {MAX_ROWS:,} rows. Use a sample of them.")
    for column, feature in (getattr(source, "features", None) or {}).items():
        if names := getattr(getattr(feature, "feature", None), "names", None):  # tags stored as numbers
            for row in table.rows:
                if column in row:
                    row[column] = [names[tag] if tag >= 0 else tag for tag in row[column]]
    return reader(table, name)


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
