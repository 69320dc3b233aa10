"""Documents from wherever users keep text. Nothing is read until the documents are asked for."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from workbench.base.lineage import traced
from workbench.errors import WorkbenchError, check_choice, suggest
from workbench.inputs.chat import Chat, is_chat
from workbench.inputs.pairs import holds_pairs, read_pairs
from workbench.inputs.sources import (
    MASKED,
    PLAIN_SUFFIXES,
    SUFFIXES,
    UNITS,
    HubDataset,
    Unpadded,
    dataset_errors,
    file_cells,
    hub_dataset,
    pick_column,
    record_cells,
    suffix_of,
)
from workbench.inputs.tables import is_blank
from workbench.options import Texts, Unit

Document = str | Chat | list[int] | np.ndarray

_ABOUT = re.compile(r"readme|licen[cs]e", re.IGNORECASE)
BUILTIN_NOTE = (
    "This rests on the built-in sample of about 20,000 tokens of model-written English, which is meant for "
    "quick runs. Use your own text for figures that you report."
)


@dataclass(frozen=True, eq=False)
class Corpus:
    """Numbered documents, each a text, a chat or a list of token ids. `notes` grows as they are read."""

    name: str
    cells: Callable[[], Iterable[Any]] = field(repr=False)
    notes: list[str] = field(default_factory=list)
    streamed: bool = False  # of unknown size, perhaps endless
    hub_dataset: HubDataset | None = None

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        """An empty row is left out but keeps its number, so that numbers match the user's rows."""
        for number, document in self._documents():
            yield number, document.tolist() if isinstance(document, np.ndarray | Chat) else document

    def _documents(self) -> Iterator[tuple[int, Document]]:
        """An array of ids stays one, since it may be a memory map of a whole data set."""
        for number, cell in enumerate(self.cells()):
            if _is_id_array(cell):
                yield number, np.asarray(cell.cpu() if hasattr(cell, "cpu") else cell)
                continue
            if hasattr(cell, "tolist"):
                cell = cell.tolist()
            if is_blank(cell) or cell in ([], ()):
                continue
            if isinstance(cell, str):
                yield number, cell
            elif isinstance(cell, list | tuple) and all(map(_is_id, cell)):
                yield number, cell if isinstance(cell, Unpadded) else list(cell)
            elif is_chat(cell):
                yield number, Chat.of(cell, f"Document {number} of {self.name}")
            else:
                raise WorkbenchError(
                    f"Document {number} of {self.name} is {str(cell)[:40]!r}. A document is a text, a list "
                    "of token ids, or a list of messages that each have a role and a content."
                )


@traced
def read_corpus(
    source: Texts = None,
    *,
    column: str | None = None,
    unit: Unit | None = None,
    subset: str | None = None,
    split: str | None = None,
) -> Corpus:
    """Documents from strings, chats, ids, pairs, a file, a folder, a table, or `"hf:owner/name"` (streamed).

    With no source, the built-in model-written sample. `column` names a table's text; of pairs it is `"clean"`
    by default. `unit` is what makes a document in a text file: `"line"` (the default), `"paragraph"`, or
    `"file"` (the default in a folder).
    `subset` and `split` choose within a Hugging Face dataset, as does `"hf:owner/name:subset:split"`.
    """
    if unit is not None:
        check_choice("unit", unit, UNITS)
    if isinstance(source, Corpus) and not (subset or split):
        return source
    if not isinstance(source, Corpus) and (dataset := hub_dataset(source, subset=subset, split=split)):
        rows = partial(_hub_cells, dataset.name, dataset.subset, dataset.split or "train", column)
        return Corpus(str(dataset), rows, streamed=True, hub_dataset=dataset)
    if subset or split:
        raise WorkbenchError("subset and split choose within a dataset. Name it as 'hf:owner/name'.")
    if source is None:
        builtin = Path(__file__).with_name("builtin_text.txt")
        cells = partial(file_cells, builtin, None, "line", [])
        return Corpus("the built-in model-written text", cells, [BUILTIN_NOTE])
    if isinstance(source, os.PathLike) or (isinstance(source, str) and _names_a_path(source)):
        return _from_paths([Path(source)], column, unit)
    if isinstance(source, list | tuple) and source and all(map(_is_listed_path, source)):
        return _from_paths([Path(item) for item in source], column, unit)
    return _from_memory(source, column)


def _is_id(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _is_id_array(value: Any) -> bool:
    return getattr(value, "ndim", None) == 1 and len(value) > 0 and "int" in str(value.dtype)


def _is_listed_path(item: Any) -> bool:
    """In a list, a string is a text unless it names a file that exists, or is one word such as `a.txt`."""
    if not isinstance(item, str) or len(item) >= 1000 or not suffix_of(item):
        return isinstance(item, os.PathLike)
    return os.path.isfile(item) or (suffix_of(item) in SUFFIXES and len(item.split()) == 1)


def _names_a_path(text: str) -> bool:
    """A mistyped file name must not be analysed as a three-token text."""
    if "\n" in text or len(text) > 1000 or not text.strip():
        return False
    words = len(text.split())
    like_a_path = (words == 1 and text.isascii()) or (words <= 4 and re.search(r"\S[/\\]|[/\\]\S", text))
    return bool(os.path.exists(os.path.expanduser(text)) or like_a_path or suffix_of(text) in SUFFIXES)


def _from_paths(paths: list[Path], column: str | None, unit: str | None) -> Corpus:
    files: list[tuple[Path, str]] = []
    notes: list[str] = []
    for path in (path.expanduser() for path in paths):
        if path.is_dir():
            files += [(file, unit or "file") for file in _folder_files(path, notes)]
        elif path.exists():
            files.append((path, unit or "line"))
        else:
            near = suggest(path.name, os.listdir(path.parent)) if path.parent.is_dir() else ""
            raise WorkbenchError(
                f"There is no file or folder {path}.{near} Name a Hugging Face dataset as 'hf:owner/name', "
                "and put a literal text in a list."
            )

    def cells() -> Iterator[Any]:
        for file, file_unit in files:
            yield from file_cells(file, column, file_unit, notes)

    return Corpus(", ".join(path.resolve().name for path in paths[:3]), cells, notes)


def _folder_files(folder: Path, notes: list[str]) -> list[Path]:
    visible = sorted(
        path
        for path in folder.rglob("*")
        if path.is_file() and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )
    files = [path for path in visible if suffix_of(path) in SUFFIXES]
    # A data set's README is no part of its text, unless the text is in files of the same type.
    kinds = {suffix_of(path) for path in files if not _ABOUT.fullmatch(path.stem)}
    files = [path for path in files if suffix_of(path) in kinds or not kinds]
    if not files:
        raise WorkbenchError(f"{folder} has no text files. Their names end in {', '.join(SUFFIXES)}.")
    if others := sorted(set(visible) - set(files)):
        notes.append(f"{len(others)} files of other types were left out, such as {others[0].name}.")
    plain = [path for path in files if suffix_of(path) in PLAIN_SUFFIXES]
    if 0 < len(plain) < len(files):
        notes.append(f"Text files such as {plain[0].name} were read as well as the tables in {folder.name}.")
    return files


def _from_memory(source: Any, column: str | None) -> Corpus:
    name = "the given text"
    if type(source).__name__.endswith("DatasetDict"):
        raise WorkbenchError(f"This dataset has the splits {', '.join(source)}. Pass one of them.")
    if holds_pairs(source):
        pairs = read_pairs(source).to_frame()
        column = pick_column(list(pairs), column or str(pairs.columns[0]), "The table of pairs")
        return Corpus(f"the given pairs ({column})", pairs[column].tolist)
    if isinstance(source, Mapping) or type(source).__name__ == "DataFrame":
        masked = all(key in source for key in MASKED)
        if masked and isinstance(source, Mapping):  # a tokenizer's output
            column = column or "input_ids"
        column = pick_column(list(source), column, name)
        source = _masked_rows(source) if masked and column == "input_ids" else source[column]
    if isinstance(source, str) or is_chat(source):
        source = [source]
    if isinstance(source, bytes | set | frozenset) or not isinstance(source, Iterable):
        raise WorkbenchError(
            f"Cannot read text from a {type(source).__name__}. Give a list of strings, token ids, or a path."
        )
    row = isinstance(source, Sequence) or getattr(source, "ndim", None) == 1
    if _is_id_array(source) or (row and all(map(_is_id, source))):
        source = [source]
    streamed = type(source).__name__ == "IterableDataset"
    return Corpus(name, partial(record_cells, source, column, name), streamed=streamed)


def _masked_rows(columns: Any) -> list[dict[str, Any]]:
    """A record for each row of a tokenizer's output, which for a single text has no batch axis."""
    ids, masks = (cells.tolist() if hasattr(cells, "tolist") else cells for cells in map(columns.get, MASKED))
    if len(ids) != len(masks):
        raise WorkbenchError("input_ids and attention_mask differ in length. Give them as tokenized.")
    rows = [(ids, masks)] if all(map(_is_id, ids)) else zip(ids, masks, strict=True)
    return [dict(zip(MASKED, row, strict=True)) for row in rows]


def _hub_cells(name: str, subset: str | None, split: str, column: str | None) -> Iterator[Any]:
    dataset = HubDataset(name, subset, split)
    with dataset_errors(dataset):
        yield from record_cells(dataset.stream(), column, name)
