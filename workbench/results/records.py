"""The saved format: immutable records as JSON, with their arrays in one safetensors file."""

import dataclasses
import hashlib
import json
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import psutil
import safetensors.numpy
from safetensors import SafetensorError

from workbench.base.files import (
    MANIFEST,
    atomic_folder,
    check_nesting,
    files_in,
    finish_saving,
    load_json,
    too_deep,
)
from workbench.base.hashing import json_hash
from workbench.errors import WorkbenchError
from workbench.registry import find_kind

FORMAT = "circuit-workbench/result"
VERSION = 1
ARRAYS = "arrays.safetensors"
MAX_MANIFEST_BYTES = 256 * 2**20  # of a file that does not start as ours do


@dataclasses.dataclass(frozen=True, eq=False)
class Record:
    """A frozen dataclass that can be saved.

    Fields may be scalars, lists, tuples, dicts, numpy arrays, DataFrames (without their index) and other
    records. `kind` and the field names are the stored format: never rename one, and give a new field a
    default so that older files still open.
    """

    kind: ClassVar[str]

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if isinstance(value, np.ndarray):
                frozen = value.view()
                frozen.flags.writeable = False
                object.__setattr__(self, field.name, frozen)


def write_record(record: Record, folder: Path) -> None:
    """Write this last: the manifest lists the folder's files as the result's own."""
    arrays: dict[str, np.ndarray] = {}
    try:
        body = _encode(record, arrays, "")
    except RecursionError as error:
        raise too_deep("This result") from error
    check_nesting([body], "This result")  # as deep as it will lie in the manifest
    blob = safetensors.numpy.save(arrays)
    (folder / ARRAYS).write_bytes(blob)
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "files": files_in(folder),
        "arrays_sha256": hashlib.sha256(blob).hexdigest(),
        "result_sha256": _checksum(body),
        "result": body,
    }
    text = json.dumps(manifest, indent=1, allow_nan=False) + "\n"
    (folder / MANIFEST).write_text(text, encoding="utf-8")


def read_record(folder: Path, find_kind: Callable[[str], type[Record]]) -> Record:
    """Open what `write_record` wrote. `find_kind` gives the class for each kind that the file names."""
    finish_saving(folder)
    path = folder / MANIFEST
    try:
        manifest = _read_manifest(path)
        blob = (folder / ARRAYS).read_bytes()
        if hashlib.sha256(blob).hexdigest() != manifest["arrays_sha256"]:
            raise WorkbenchError(f"{folder / ARRAYS} is damaged or cut short. Copy it again, or rerun.")
        body = manifest["result"]
        if "result_sha256" in manifest and manifest["result_sha256"] != _checksum(body):
            raise WorkbenchError(
                f"{path} is damaged or was edited: its checksum does not match. Copy it again, or rerun. "
                "If you edited it on purpose, delete its line 'result_sha256'."
            )
        record = _decode(body, safetensors.numpy.load(blob), find_kind)
        if not isinstance(record, Record):
            raise ValueError("it holds no record")
        return record
    except WorkbenchError:
        raise
    except PermissionError as error:
        raise WorkbenchError(f"Cannot read {error.filename}: {error.strerror}. Ask for access.") from error
    except (OSError, ValueError, LookupError, TypeError, AttributeError, SafetensorError) as error:
        raise WorkbenchError(
            f"The result in {folder} is damaged or cut short ({error}). Copy it again, or rerun."
        ) from error


def _read_manifest(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise WorkbenchError(f"{path.parent} has no {MANIFEST}. Give the folder that save() or --out wrote.")
    if (size := path.stat().st_size) > MAX_MANIFEST_BYTES:
        with path.open("rb") as file:
            if FORMAT.encode() not in file.read(100):
                raise WorkbenchError(
                    f"{path} was not written by circuit-workbench, and is over the limit of "
                    f"{MAX_MANIFEST_BYTES >> 20} MB for other files."
                )
        if 3 * size > psutil.virtual_memory().available:  # its bytes, its text and its values
            raise WorkbenchError(f"Opening {path} takes {3 * size >> 20:,} MB of memory or more. Free some.")
    manifest = load_json(path.read_bytes(), str(path))
    if manifest.get("format") != FORMAT:
        raise WorkbenchError(f"{path} was not written by circuit-workbench.")
    if manifest["version"] > VERSION:
        raise WorkbenchError(
            f"{path} has format version {manifest['version']}, and this release reads up to {VERSION}. "
            "Upgrade circuit-workbench."
        )
    return manifest


def _checksum(body: Any) -> str:
    """Of the values rather than the bytes, so that other line ends or indentation do no harm."""
    return json_hash(body, separators=(",", ":"))


def _encode(value: Any, arrays: dict[str, np.ndarray], key: str) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"$": "float", "value": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Record):
        fields = {
            field.name: _encode(getattr(value, field.name), arrays, f"{key}/{field.name}")
            for field in dataclasses.fields(value)
        }
        return {"$": "record", "kind": value.kind, "fields": fields}
    if isinstance(value, np.ndarray):
        if value.dtype.kind not in "biuf":
            shape = {} if value.ndim == 1 else {"shape": list(value.shape)}
            return {"$": "objects", "items": _encode(value.ravel().tolist(), arrays, key), **shape}
        name = f"{len(arrays)}{key}"
        arrays[name] = np.array(value, order="C")
        return {"$": "array", "key": name}
    if isinstance(value, pd.DataFrame):
        if value.columns.has_duplicates:
            raise TypeError(f"Cannot save a table with two columns of one name (at {key}).")
        columns = {name: value[name].to_numpy() for name in value.columns}
        return {"$": "table", "columns": _encode(columns, arrays, key)}
    if isinstance(value, list | tuple):
        items = [_encode(item, arrays, key) for item in value]
        return {"$": "tuple", "items": items} if isinstance(value, tuple) else items
    if isinstance(value, Mapping):
        if all(isinstance(name, str) and name != "$" for name in value):
            return {name: _encode(item, arrays, key) for name, item in value.items()}
        return {"$": "dict", "items": [_encode(list(pair), arrays, key) for pair in value.items()]}
    raise TypeError(f"Cannot save a {type(value).__name__} (at {key}).")


def _decode(value: Any, arrays: dict[str, np.ndarray], find_kind: Callable[[str], type[Record]]) -> Any:
    def inner(item: Any) -> Any:
        return _decode(item, arrays, find_kind)

    if isinstance(value, list):
        return [inner(item) for item in value]
    if not isinstance(value, dict):
        return value
    match value.get("$"):
        case None:
            return {name: inner(item) for name, item in value.items()}
        case "float":
            return float(value["value"])
        case "array":
            return arrays[value["key"]]
        case "objects":
            return np.fromiter(inner(value["items"]), dtype=object).reshape(value.get("shape", -1))
        case "tuple":
            return tuple(inner(value["items"]))
        case "dict":
            return dict(inner(value["items"]))
        case "table":
            return pd.DataFrame(inner(value["columns"]))
        case "record":
            cls, fields = find_kind(value["kind"]), inner(value["fields"])
            if unknown := set(fields) - {field.name for field in dataclasses.fields(cls)}:
                raise WorkbenchError(
                    f"This result has fields from a newer release ({', '.join(sorted(unknown))}). "
                    "Upgrade circuit-workbench."
                )
            return cls(**fields)
    raise ValueError(f"unknown tag {value['$']!r}")


def load_result(path: str | os.PathLike[str]) -> Any:
    """Open the folder that any result's `save()` wrote. No model is loaded and nothing is unpickled."""
    folder = Path(path).expanduser()
    return read_record(folder.parent if folder.name == MANIFEST else folder, find_kind)


@contextmanager
def rescuing(result: Record, out: Path) -> Iterator[None]:
    """If the block, which saves `result` to `out`, fails or is interrupted, keep the result elsewhere.

    A WorkbenchError gains a sentence that says where; any other exception gains it as a note.
    """
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        try:
            where = (
                f"The result is not lost: it is in {rescue(result, out)}. wb.load_result opens it, and its "
                "save() writes the report."
            )
        except (OSError, RuntimeError, WorkbenchError, TypeError) as failure:
            where = f"Nor could a copy be kept ({failure}). XDG_STATE_HOME chooses the place for that."
        if isinstance(error, WorkbenchError):
            raise WorkbenchError(f"{error} {where}") from error
        error.add_note(where)
        raise


def rescue(result: Record, out: Path) -> Path:
    """Write the bare result to a new folder that only the user can read.

    It has no report or figures, since drawing them may be what failed.
    """
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    (place := state / "circuit-workbench" / "rescued").mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=f"{Path(os.path.abspath(out)).name[:40]}-", dir=place)).resolve()
    try:
        with atomic_folder(folder) as scratch:
            write_record(result, scratch)
    except (WorkbenchError, TypeError):
        shutil.rmtree(folder)
        raise
    return folder
