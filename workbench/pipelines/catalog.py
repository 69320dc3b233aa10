"""What a recipe may call: the public signatures, as `docs/api.py` wrote them into `schema.json`.

Importing the functions would import torch, which takes ten times as long as checking or rerunning a recipe.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from workbench.options import Rule
from workbench.registry import NAMES

SCHEMA = Path(__file__).with_name("schema.json")
FUNCTIONS = tuple(sorted(name for name, public in NAMES.items() if public.step))
TRANSIENT = tuple(name for name, public in NAMES.items() if public.transient)
READERS = tuple(name for name, public in NAMES.items() if public.reader)
FOLDERS = tuple(name for name, public in NAMES.items() if public.folder)


@dataclass(frozen=True, kw_only=True)
class Option(Rule):
    """`types` has the names of plain types and of classes, with "Any" for all that cannot be checked."""

    types: Sequence[str] = ("Any",)
    choices: Sequence[str] = ()
    labelled: bool = False  # it takes a table of what it `reads`, under any names
    positional: bool = False
    required: bool = False


@dataclass(frozen=True)
class Signature:
    options: dict[str, Option]
    returns: str

    @property
    def positional(self) -> list[str]:
        return [name for name, option in self.options.items() if option.positional]

    @property
    def required(self) -> list[str]:
        return [name for name, option in self.options.items() if option.required]


@dataclass(frozen=True)
class Class:
    """`ancestry` starts with its own name. `fields` has the type of each field and property."""

    ancestry: Sequence[str]
    fields: dict[str, str]


@cache
def classes() -> dict[str, Class]:
    """The classes whose members a recipe may name."""
    return {name: Class(**found) for name, found in _schema()["classes"].items()}


@cache
def signature(function: str, owner: str | None = None) -> Signature | None:
    """Of a public function, or of a method of the class `owner`; None if there is none."""
    found = _schema()["signatures"].get(function if owner is None else f"{owner}.{function}")
    if found is None:
        return None
    return Signature({name: Option(**facts) for name, facts in found["options"].items()}, found["returns"])


def options_of(function: object) -> dict[str, Option]:
    """A public function's options. Those of a method or of a user's function are not known by its name."""
    found = signature(function) if isinstance(function, str) else None
    return found.options if found else {}


@cache
def _schema() -> dict[str, Any]:
    return json.loads(SCHEMA.read_bytes())
