"""What a result rests on."""

import platform
from collections.abc import Mapping
from functools import cache
from importlib.metadata import version
from typing import Any

import workbench


def provenance(
    model: Mapping[str, Any], *, data: str | None, options: Mapping[str, Any], seed: int | None = None
) -> dict[str, Any]:
    """The record that every result carries. `model` is `Model.identity`; `data` is a hash of the input."""
    return {**model, "data": data, "options": dict(options), "seed": seed, "versions": dict(_versions())}


@cache
def _versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("torch", "transformers", "transformer-lens")}
    return {"circuit-workbench": workbench.__version__, "python": platform.python_version(), **libraries}
