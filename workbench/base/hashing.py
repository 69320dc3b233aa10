"""Hashes of JSON and checksums of tensors. Saved files hold these values, so they never change."""

import hashlib
import json
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


def json_hash(value: Any, **spelling: Any) -> str:
    """The SHA-256 of a value as JSON. `spelling` has the options of `json.dumps`."""
    return hashlib.sha256(json.dumps(value, **spelling).encode()).hexdigest()


def digest(value: Any) -> str:
    """A short hash that ignores the order of keys. What JSON cannot hold counts as its text."""
    return json_hash(value, sort_keys=True, default=str)[:16]


def crc32(tensor: "Tensor") -> int:
    """The checksum of a tensor's bytes, on whatever device and of whatever type."""
    import torch

    return zlib.crc32(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


def checksums(tensors: "dict[str, Tensor]") -> dict[str, int]:
    return {name: crc32(tensor) for name, tensor in sorted(tensors.items())}


def file_hash(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
