"""A store's folder: a manifest that is written first, shards that prove where they belong, and its lock."""

import json
import os
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from workbench.activations import results
from workbench.base import files
from workbench.base.files import atomic_file, finish_saving, load_json, read_bytes
from workbench.base.hashing import crc32, digest
from workbench.base.progress import progress
from workbench.errors import WorkbenchError, warn
from workbench.models.identity import identify_as_released

FORMAT = "circuit-workbench/store"
VERSION = 1
MANIFEST = "store.json"
MAX_MANIFEST_BYTES = 64 * 2**20

Shard = dict[str, Tensor]
_REMAKE = "Copy it again, or repeat the cache call that made the store, which redoes only that shard."


def shard_path(folder: Path, number: int) -> Path:
    return folder / f"shard-{number:06d}.safetensors"


def write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    body = {"format": FORMAT, "version": VERSION, "checksum": digest(manifest), "store": manifest}
    with atomic_file(folder / MANIFEST, overwrite=True) as scratch:
        scratch.write_text(json.dumps(body) + "\n", encoding="utf-8")


def read_manifest(folder: Path) -> dict[str, Any]:
    finish_saving(folder)
    path = folder / MANIFEST
    if not path.is_file():
        raise WorkbenchError(f"{folder} has no {MANIFEST}. Give the folder that wb.cache wrote.")
    data = read_bytes(path, MAX_MANIFEST_BYTES)
    try:
        body = load_json(data, str(path))
        newer = body["version"] > VERSION
        intact = newer or (body["format"] == FORMAT and body["checksum"] == digest(body["store"]))
    except (ValueError, KeyError, TypeError):
        newer = intact = False
    if newer:
        raise WorkbenchError(
            f"{path} has format version {body['version']}, and this release reads up to {VERSION}. "
            "Upgrade circuit-workbench."
        )
    if not intact:
        raise WorkbenchError(f"{path} is damaged. Copy it again, or cache anew with overwrite=True.")
    return body["store"]


def write_shard(folder: Path, number: int, key: str, shard: Shard) -> None:
    # One metadata entry, since safetensors writes several in an order that changes from run to run.
    stamp = {"store": key, "number": number, "crc32": {name: crc32(x) for name, x in sorted(shard.items())}}
    path = shard_path(folder, number)
    with atomic_file(path, overwrite=True) as scratch:
        try:
            safetensors.torch.save_file(shard, scratch, {"workbench": json.dumps(stamp)})
        except safetensors.SafetensorError as error:
            raise WorkbenchError(
                f"Could not write {path} ({error}). Free some space and repeat the call, which resumes."
            ) from error
        scratch.chmod((folder / MANIFEST).stat().st_mode)  # safetensors would keep it from colleagues


class ShardFiles:
    """Maps tensors on demand. Each is checked against its checksum the first time it is read."""

    def __init__(self, folder: Path, key: str) -> None:
        self.folder, self.key = folder, key
        self._checked: set[tuple[int, str]] = set()

    def read(self, number: int, name: str | None = None) -> Shard:
        """One tensor of a shard, or all of them."""
        path = shard_path(self.folder, number)
        try:
            with safetensors.safe_open(path, "pt") as file:
                stamp = load_json(file.metadata()["workbench"], path.name)
                belongs = (stamp["store"], stamp["number"]) == (self.key, number)
                names = [name] if name else list(stamp["crc32"])
                shard = {each: file.get_tensor(each) for each in names if belongs}
                unchecked = [each for each in shard if (number, each) not in self._checked]
                intact = all(crc32(shard[each]) == stamp["crc32"][each] for each in unchecked)
        except (OSError, ValueError, KeyError, TypeError, RuntimeError, safetensors.SafetensorError) as error:
            raise WorkbenchError(f"The shard {path} is missing, damaged or cut short. {_REMAKE}") from error
        if not belongs:
            raise WorkbenchError(f"The shard {path} belongs to another store or place. {_REMAKE}")
        if not intact:
            raise WorkbenchError(f"The shard {path} is damaged: its checksum does not match. {_REMAKE}")
        self._checked.update((number, each) for each in unchecked)
        return shard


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
        (folder / MANIFEST).is_file() or all(entry.name.startswith(".") for entry in folder.iterdir())
    ):
        return folder
    if folder.is_dir():
        raise WorkbenchError(f"{path} holds files that are not a store. Choose a new or empty folder.")
    return files.check_target(path, marker=MANIFEST)


def used_bytes(folder: Path) -> int:
    return sum(shard.stat().st_size for shard in folder.glob("shard-*.safetensors"))


def locked(folder: Path) -> AbstractContextManager[None]:
    return files.locked(folder / _LOCK)


def earlier_manifest(folder: Path, wanted: dict[str, Any], model: Any) -> dict[str, Any] | None:
    """The manifest of an earlier run of this very job. A store of any other job is an error."""
    if not (folder / MANIFEST).exists():
        return None
    found = read_manifest(folder)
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
    stored, missing = ShardFiles(folder, manifest["key"]), []
    for number in progress(range(len(manifest["rows"])), "Checking", unit=" shards"):
        try:
            stored.read(number)
        except WorkbenchError:
            missing.append(number)
            if (path := shard_path(folder, number)).exists():
                warn(f"The shard {path} is damaged, and will be made again.")
    return missing


def clear(folder: Path) -> None:
    """Remove an earlier store's own files. Its manifest stays until the new one replaces it."""
    for path in [*(folder / name for name in reversed(results.FILES)), *folder.glob("shard-*.safetensors")]:
        with files.write_errors(path):
            path.unlink(missing_ok=True)
