"""Decide what a folder already holds of a store, and keep two runs from writing to it at once."""

import os
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from workbench.activations import report, shards
from workbench.errors import WorkbenchError, warn
from workbench.models.identity import identify_as_released
from workbench.progress import progress
from workbench.results import files

_LOCK = ".store.lock"
REPLACE = "Choose another folder, or pass overwrite=True (--overwrite on the command line) to replace it."
_MEANINGS = {
    "weights": "the weights",
    "checksum": "the weights",
    "layout": "the model's configuration",
    "data": "the text, or how it was cut into tokens",
}


def check_folder(path: str | os.PathLike[str]) -> Path:
    """Refuse a place that is neither a store nor empty. A run killed at once leaves only hidden files."""
    folder = Path(path).expanduser().resolve()
    if folder.is_dir() and (
        (folder / shards.MANIFEST).is_file() or all(entry.name.startswith(".") for entry in folder.iterdir())
    ):
        return folder
    if folder.is_dir():
        raise WorkbenchError(f"{path} holds files that are not a store. Choose a new or empty folder.")
    return files.check_target(path, marker=shards.MANIFEST)


def used_bytes(folder: Path) -> int:
    return sum(shard.stat().st_size for shard in folder.glob("shard-*.safetensors"))


def locked(folder: Path) -> AbstractContextManager[None]:
    return files.locked(folder / _LOCK)


def earlier_manifest(folder: Path, wanted: dict[str, Any], model: Any) -> dict[str, Any] | None:
    """The manifest of an earlier run of this very job. A store of any other job is an error."""
    if not (folder / shards.MANIFEST).exists():
        return None
    found = shards.read_manifest(folder)
    old, new = found["settings"], wanted["settings"]
    if "checksum" in old:  # a store of release 0.1
        new = new | identify_as_released(model)
    if old["hooked"] or new["hooked"]:
        raise WorkbenchError(
            f"{folder} holds a store, and it or this run has hooks on the model, so the two may "
            f"differ. Read it with wb.open_store. {REPLACE}"
        )
    changes = [
        _MEANINGS.get(name) or f"{name} ({old.get(name)!r}, now {value!r})"
        for name, value in ({"edits": None} | new).items()
        if old.get(name) != value
    ]
    if changes:
        raise WorkbenchError(
            f"{folder} holds a store that differs in {'; '.join(dict.fromkeys(changes))}. {REPLACE}"
        )
    return found


def missing_shards(folder: Path, manifest: dict[str, Any]) -> list[int]:
    """The shards still to make. A damaged one is named, and made again."""
    stored, missing = shards.ShardFiles(folder, manifest["key"]), []
    for number in progress(range(len(manifest["rows"])), "Checking", unit=" shards"):
        try:
            stored.read(number)
        except WorkbenchError:
            missing.append(number)
            if (path := shards.shard_path(folder, number)).exists():
                warn(f"The shard {path} is damaged, and will be made again.")
    return missing


def clear(folder: Path) -> None:
    """Remove an earlier store's own files. Its manifest stays until the new one replaces it."""
    for path in [*(folder / name for name in reversed(report.FILES)), *folder.glob("shard-*.safetensors")]:
        with files.write_errors(path):
            path.unlink(missing_ok=True)
