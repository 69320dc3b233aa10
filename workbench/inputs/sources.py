"""The documents in one file or Hugging Face dataset, one at a time, so that it may exceed the memory."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from workbench.errors import WorkbenchError, suggest
from workbench.inputs.pairs import CLEAN_COLUMNS, clean_column
from workbench.inputs.tables import (
    Header,
    check_not_failed,
    column_key,
    find_header,
    is_blank,
    json_rows,
    read_separated,
    split_line,
)
from workbench.inputs.text import add_note, check_document, read_errors, read_lines
from workbench.options import Unit

UNITS = get_args(Unit)
PLAIN_SUFFIXES = (".txt", ".text", ".md", ".raw")
SUFFIXES = (*PLAIN_SUFFIXES, ".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet")
TEXT_COLUMNS = ("text", "content", "document", "sentence", "prompt", "input_ids")
MASKED = ("input_ids", "attention_mask")  # as a tokenizer returns them
_CHATS = ("messages", "conversation", "conversations", "chat", "dialog", "dialogue")
# Beside a column of prompts, such a column holds the rest of the text.
_REST = re.compile(
    "complet|continu|respons|repl[yi]|output|answer|chosen|generat|story|stories|essay|article|passage|body|"
    "solution|summary|target|text|suffix|ending|context"
)
_PARQUET_BYTES = 1 << 22  # read at a time


class Unpadded(list[int]):
    """Token ids that an attention mask has shown to be real."""


def suffix_of(path: Path | str) -> str:
    return Path(str(path).lower().removesuffix(".gz")).suffix


def file_cells(path: Path, column: str | None, unit: str, notes: list[str]) -> Iterator[Any]:
    """A cell for each row of a table, or for each `unit` of a text file."""
    suffix = suffix_of(path)
    if suffix == ".parquet":
        yield from _parquet_cells(path, column)
    elif suffix in (".json", ".jsonl", ".ndjson"):
        rows = json_rows(read_lines(path, notes), path.name, one_row=suffix != ".json")
        yield from record_cells((row for _, row in rows), column, path.name)
    elif suffix in (".csv", ".tsv") or (column and suffix != ".md"):
        yield from _separated_cells(path, column, notes)
    else:
        yield from _text_cells(path, unit, notes)


def pick_column(names: Sequence[Any], column: str | None, place: str) -> Any:
    """The column asked for; otherwise the only one, the clean prompts, or one with a usual name for text."""
    keys = {column_key(name): name for name in names if not is_blank(name)}
    listed = ", ".join(repr(str(name)[:30]) for name in list(keys.values())[:12])
    if column is not None:
        if column_key(column) not in keys:
            near = suggest(column, map(str, names))
            raise WorkbenchError(f"{place} has no column {column!r}. It has {listed}.{near}")
        return keys[column_key(column)]
    if whole := "text" if "text" in keys else clean_column(keys):
        return keys[whole]
    usual = [key for key in TEXT_COLUMNS if key in keys] or list(keys)
    if usual != ["input_ids"] and len(keys) > 1 and (chats := [key for key in _CHATS if key in keys]):
        raise WorkbenchError(
            f"{place} has chats in {keys[chats[0]]!r}. Name that column, or another, with "
            f"column= (--column). It has {listed}."
        )
    if len(usual) != 1 or (usual == ["prompt"] and any(_REST.match(key.split("_")[-1]) for key in keys)):
        raise WorkbenchError(f"{place} has the columns {listed}. Name the text's with column= (--column).")
    return keys[usual[0]]


def record_cells(records: Iterable[Any], column: str | None, place: str) -> Iterator[Any]:
    """The text field of each record. What is not a record passes as it is."""
    first, names, key = None, list[Any](), None
    for number, record in enumerate(records, 1):
        if not isinstance(record, Mapping) or not record:
            yield None if isinstance(record, Mapping) else record
            continue
        row = f"{place}, row {number}"
        if list(record) != names:
            names = list(record)
            if column is None and first is not None and first not in map(column_key, names):
                pick_column(names, "text" if "text" in names else first, row)
            key = pick_column(names, column, row)
            first = column_key(key) if first is None else first
            if column_key(key) != first:
                raise WorkbenchError(
                    f"{row} has the column {key!r}, and the first row has not. Mend that row, or name the "
                    "text's column with column= (--column)."
                )
        yield unpadded(record, row) if key == "input_ids" and "attention_mask" in record else record[key]


def unpadded(record: Mapping[str, Any], place: str) -> Any:
    """One row's `input_ids` where its `attention_mask` is set."""
    cells = (record[key] for key in MASKED)
    ids, mask = (cell.tolist() if hasattr(cell, "tolist") else cell for cell in cells)
    if not isinstance(ids, list | tuple):
        return ids
    if not isinstance(mask, list | tuple) or len(mask) != len(ids):
        raise WorkbenchError(f"{place}: its attention_mask needs one entry for each of its input_ids.")
    return Unpadded(token for token, real in zip(ids, mask, strict=True) if real)


def _text_cells(path: Path, unit: str, notes: list[str]) -> Iterator[str]:
    lines = read_lines(path, notes)
    if unit == "line":
        head = []
        for line in lines:
            head.append(line)
            if len(head) == 200 or len(line) > 100:
                break
        if len(head) > 20 and max(map(len, head)) <= 100 and sum(map(is_blank, head)) > len(head) / 20:
            add_note(
                notes, f"Each short line of {path.name} was a document. unit='paragraph' would join them."
            )
        yield from (line.removesuffix("\n") for line in itertools.chain(head, lines) if line.strip())
        return
    for blank, group in itertools.groupby(lines, key=lambda line: unit == "paragraph" and is_blank(line)):
        parts, size = [], 0
        for line in () if blank else group:
            parts.append(line)
            check_document(size := size + len(line), path)
        if parts:
            yield "".join(parts).strip("\n")


def _separated_cells(path: Path, column: str | None, notes: list[str]) -> Iterator[str | None]:
    header, rows = read_separated(read_lines(path, notes), lambda head: _text_header(head, column, path.name))
    index = header.cells.index(pick_column(header.cells, column, path.name))
    if header.keys[index] == "input_ids":
        raise WorkbenchError(
            f"{path.name} holds token ids, which a CSV keeps only as text. Save it as JSON Lines or Parquet."
        )
    for place, cells in rows:
        check_not_failed(cell := cells[index] if index < len(cells) else None, place)
        yield cell


def _text_header(head: list[str], column: str | None, name: str) -> Header:
    """The first line that names the text's column."""
    wanted = {column_key(column)} if column else set(TEXT_COLUMNS)
    header = find_header(head, name, wanted, enough=1)
    if not column and clean_column((of_pairs := find_header(head, name, CLEAN_COLUMNS, enough=1)).keys):
        return of_pairs
    if not wanted & set(header.keys):
        pick_column(header.cells, column, name)
        raise WorkbenchError(
            f"{name} starts with {header.cells[0][:40]!r}. If that is its header, pass it as column= "
            "(--column); if not, add the header 'text'."
        )
    above = (split_line(line, name, 0, header.separator).cells for line in head[: header.line - 1])
    full = [row for row in above if len(row) == len(header.cells) > 1 and not any(map(is_blank, row[1:]))]
    if full and not column:  # that is the header, and this a row in which a cell says "text"
        pick_column(full[0], None, name)
    return header


def _parquet_cells(path: Path, column: str | None) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        with (
            read_errors(path),
            pyarrow.parquet.ParquetFile(path, buffer_size=_PARQUET_BYTES, pre_buffer=False) as file,
        ):
            name = pick_column(file.schema_arrow.names, column, path.name)
            masked = name == "input_ids" and "attention_mask" in file.schema_arrow.names
            size = sum(file.metadata.row_group(at).total_byte_size for at in range(file.num_row_groups))
            rows = min(256, 1 + _PARQUET_BYTES * file.metadata.num_rows // max(size, 1))
            batches = file.iter_batches(batch_size=rows, columns=list(MASKED) if masked else [name])
            yield from record_cells((row for batch in batches for row in batch.to_pylist()), name, path.name)
    except pyarrow.ArrowException as error:
        raise WorkbenchError(f"{path} is not a whole Parquet file ({error}). Copy it again.") from error


_SPELLING = "'hf:owner/name', 'hf:owner/name:subset' or 'hf:owner/name:subset:split'"


@dataclass(frozen=True)
class HubDataset:
    """A dataset's name. Nothing is fetched until `stream` or `subsets` is called."""

    name: str
    subset: str | None = None
    split: str | None = None

    def __str__(self) -> str:
        return f"hf:{self.name}:{self.subset or ''}:{self.split or ''}".rstrip(":")

    def stream(self) -> Any:
        """The rows of `split`; with no split, a mapping from each split's name to its rows."""
        import datasets

        with dataset_errors(self):
            return datasets.load_dataset(self.name, self.subset, split=self.split, streaming=True)

    def subsets(self) -> list["HubDataset"]:
        """The subset that was named, or else every one."""
        import datasets

        with dataset_errors(self):
            names = [self.subset] if self.subset else datasets.get_dataset_config_names(self.name)
        return [HubDataset(self.name, name, self.split) for name in names]


def hub_dataset(source: Any, *, subset: str | None = None, split: str | None = None) -> HubDataset | None:
    """The dataset that `source` names, or None. It may be a name, or the corpus that was read from one."""
    found = getattr(source, "hub_dataset", source)
    if isinstance(found, str) and found.startswith("hf:"):
        name, *within = found.removeprefix("hf:").split(":")
        if not name.strip() or len(within) > 2:
            raise WorkbenchError(f"{found[:100]!r} does not name a dataset. Write {_SPELLING}.")
        found = HubDataset(name, *(part or None for part in within))
    if not isinstance(found, HubDataset):
        return None
    for option, named, given in (("subset", found.subset, subset), ("split", found.split, split)):
        if named and given and named != given:
            raise WorkbenchError(
                f"{found} names the {option} {named!r}, and {option}= is {given!r}. Keep one."
            )
    return HubDataset(found.name, found.subset or subset, found.split or split)


@contextmanager
def dataset_errors(name: object) -> Iterator[None]:
    """Explain a failure to open a dataset, or to fetch its next rows."""
    try:
        yield
    except WorkbenchError:
        raise
    except Exception as error:  # datasets raises a different type for each cause
        raise WorkbenchError(
            f"Cannot read {name}: {' '.join(str(error).split())[:300].rstrip('.')}. Check its name, subset "
            f"and split, and your connection. A dataset is named as {_SPELLING}."
        ) from error
