"""A finding's provenance file. Reading it imports neither pandas nor torch, so an unchanged run is quick."""

import json
from pathlib import Path
from typing import Any

from workbench.base.files import MANIFEST
from workbench.base.hashing import file_hash
from workbench.errors import WorkbenchError

NAME = "provenance.json"
FORMAT = "circuit-workbench/finding"
VERSION = 1
_MAX_BYTES = 64 * 2**20


def read_record(folder: Path) -> dict[str, Any]:
    file = folder / NAME
    if not file.is_file():
        raise WorkbenchError(
            f"{folder} is not a finding: it has no {NAME}. Give a folder that export() or --out wrote."
        )
    if file.stat().st_size > _MAX_BYTES:
        raise WorkbenchError(f"{file} is over the limit of {_MAX_BYTES >> 20} MB.")
    try:
        found = json.loads(file.read_bytes())
        if found["format"] == FORMAT and found["version"] > VERSION:
            raise WorkbenchError(
                f"{file} has format version {found['version']}, and this release reads up to {VERSION}. "
                "Upgrade circuit-workbench."
            )
        texts = [*found["revisions"].values(), *filter(None, found["inputs"].values()), found["summary"]]
        if found["format"] != FORMAT or not all(isinstance(text, str) for text in texts):
            raise ValueError("unknown content")
    except WorkbenchError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise WorkbenchError(f"{file} is damaged or cut short ({error}). Copy it again, or rerun.") from error
    return found


def current_summary(folder: Path, plan: str) -> str | None:
    """The summary of the finding in `folder`, if it is whole and this very plan made it."""
    try:
        found, manifest = read_record(folder), json.loads((folder / MANIFEST).read_bytes())
        whole = all((folder / name).exists() for name in manifest["files"])
        whole &= file_hash(folder / "arrays.safetensors") == manifest["arrays_sha256"]
    except (OSError, ValueError, LookupError, TypeError):
        return None
    return found["summary"] if whole and found.get("plan") == plan else None
