"""A store's files: a manifest that is written first, and shards that each prove where they belong."""

import json
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from workbench.errors import WorkbenchError
from workbench.hashing import crc32, digest
from workbench.inputs.nesting import load_json
from workbench.results.files import atomic_file, finish_saving, read_bytes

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
