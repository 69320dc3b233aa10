"""A workbench for mechanistic interpretability. Names load on first use, so importing is quick."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

__version__ = "0.1.0"

_EXPORTS = {
    "WorkbenchError": "errors",
    "WorkbenchWarning": "errors",
    "load_model": "models.loading",
    "load_result": "loading",
    "read_corpus": "inputs.corpus",
    "read_pairs": "inputs.pairs",
}


def __getattr__(name: str) -> Any:
    if name in _EXPORTS:
        return getattr(import_module(f"workbench.{_EXPORTS[name]}"), name)
    for package in (
        "activations",
        "edges",
        "atoms",
        "gates",
        "bias",
        "pinn",
        "bias.damage",
        "bias.repair",
        "bias.study",
    ):
        if find_spec(f"workbench.{package}"):
            module = getattr(import_module(f"workbench.{package}"), "EXPORTS", {}).get(name)
            if module:
                return getattr(import_module(f"workbench.{package}.{module}"), name)
    raise AttributeError(f"module 'workbench' has no attribute {name!r}")
