"""What a recipe may call, and the check of a step against it. Nothing is imported or loaded.

Importing the functions would import torch, which takes ten times as long as checking or rerunning a recipe.
"""

import inspect
import json
import keyword
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

from workbench.base.lineage import INSIDE
from workbench.errors import WorkbenchError, suggest
from workbench.options import Rule
from workbench.pipelines.steps import Ref, Step, leaves
from workbench.registry import METHODS, NAMES

SCHEMA = Path(__file__).with_name("schema.json")
FUNCTIONS = tuple(sorted(name for name, public in NAMES.items() if public.step))
TRANSIENT = tuple(name for name, public in NAMES.items() if public.transient)
READERS = tuple(name for name, public in NAMES.items() if public.reader)
FOLDERS = (*(name for name, public in NAMES.items() if public.folder), "save_pretrained")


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


Sweeps = Mapping[str, list[Any]]
Types = Mapping[str, str]  # of each earlier step's value

RESERVED = ("wb", "print", "none")
_WORDS = {
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "str": "text",
    "list": "a list",
    "dict": "a table",
}


def unknown(key: str, what: str, name: object, known: Iterable[str]) -> NoReturn:
    names = list(known)
    hint = suggest(name, names) or (f" Choose from {', '.join(names)}." if names else "")
    raise WorkbenchError(f"{key}: unknown {what} {name!r}.{hint}")


def check_name(key: str, name: object) -> None:
    if not isinstance(name, str) or not (name.isidentifier() and name.isascii()) or name.startswith("_"):
        raise WorkbenchError(f"{key}: a name has letters, digits and underscores, and starts with a letter.")
    if keyword.iskeyword(name) or name in RESERVED:
        raise WorkbenchError(f"{key}: the name {name!r} is reserved. Choose another.")


def type_of(ref: Ref, types: Types, key: str) -> str:
    """The type that a reference will have, or "Any"."""
    if ref._name not in types:
        near = suggest(ref._name, types) or " A step can use only the steps above it."
        raise WorkbenchError(f"{key}: there is no earlier step {ref._name!r}.{near}")
    found = types[ref._name]
    for part in ref._path:
        if found == "Halves":
            if part not in (0, 1):
                unknown(key, f"half of {ref._name}", part, ("fit", "test"))
            found = "Pairs"
        elif found == "Model":
            raise WorkbenchError(f"{key}: a model has no parts that a step can use. Write @{ref._name}.")
        elif found in classes() and found not in ("Run", "Pairs"):
            fields = classes()[found].fields
            if part not in fields:
                unknown(key, f"field of {ref._name}", part, fields)
            found = fields[str(part)]
        else:
            found = "Any"
    return found


def signature_of(step: Step, types: Types) -> Signature | None:
    """The signature of a step's function, where it is the workbench's and can be known beforehand."""
    key, function = f"steps.{step.name}.run", step.function
    if not isinstance(function, str):
        return None
    if "self" not in step.arguments:
        if function not in FUNCTIONS:
            unknown(key, "function", function, FUNCTIONS)
        return signature(function)
    owner = type_of(step.arguments["self"], types, key)
    offered = [name for name in METHODS if owner == "Any" or signature(name, owner)]
    if function not in offered:
        unknown(key, f"method of {step.arguments['self']!r}", function, offered)
    return signature(function, owner)


def check_step(step: Step, types: Types, sweeps: Sweeps) -> str:
    """Refuse what is wrong with a step, and give the type of its value."""
    key, signature = f"steps.{step.name}", signature_of(step, types)
    for option, value in step.arguments.items():
        for ref in (leaf for leaf in leaves(value) if isinstance(leaf, Ref)):
            if not ref._swept:
                type_of(ref, types, f"{key}.{option}")
            elif ref._name not in sweeps:
                unknown(f"{key}.{option}", "sweep", ref._name, sweeps)
    if not all(isinstance(edit, Ref) and not edit._swept for edit in step.inside):
        raise WorkbenchError(f'{key}.{INSIDE}: list the steps that make the edits, as in ["@ablation"].')
    if not isinstance(step.function, str):
        _check_own(step)
    if signature is None:
        return "Halves" if step.function == "split" else "Any"
    function = str(step.function)
    offered = [name for name, option in signature.options.items() if name != "self" and not option.writes]
    for name, value in step.arguments.items():
        if name in signature.options and signature.options[name].writes:
            raise WorkbenchError(f"{key}.{name}: a step writes only to the step cache. Leave this out.")
        if name in ("self", INSIDE):
            continue
        if name not in offered:
            unknown(f"{key}.{name}", f"option of {function}", name, offered)
        for each in sweeps[value._name] if isinstance(value, Ref) and value._swept else [value]:
            _check_value(f"{key}.{name}", signature.options[name], each, types)
    if missing := [name for name in signature.required if name not in step.arguments]:
        raise WorkbenchError(
            f"{key}.{missing[0]}: {function} needs this. Give it, or name an earlier step {missing[0]!r}."
        )
    return "Halves" if function == "split" else signature.returns


def _check_nested(key: str, function: str, table: dict[str, Any], types: Types) -> None:
    options = {n: o for n, o in options_of(function).items() if not (o.positional or o.writes)}
    for name, value in table.items():
        if name not in options:
            unknown(f"{key}.{name}", "option", name, options)
        if not (isinstance(value, Ref) and value._swept):
            _check_value(f"{key}.{name}", options[name], value, types)


def _check_own(step: Step) -> None:
    try:
        signature = inspect.signature(step.function)  # type: ignore[arg-type]
    except ValueError:  # a built-in that tells nothing about itself
        return
    named = {name: value for name, value in step.arguments.items() if isinstance(name, str)}
    try:
        signature.bind(*range(len(step.arguments) - len(named)), **named)
    except TypeError as error:
        near = "".join(
            suggest(name, signature.parameters) for name in named if name not in signature.parameters
        )
        raise WorkbenchError(f"steps.{step.name}: the arguments do not fit ({error}).{near}") from error


def _check_value(key: str, option: Option, value: Any, types: Types) -> None:
    wanted = ["Pairs"] if option.reads == "pairs" and isinstance(value, Ref) else option.types
    if isinstance(value, Ref):
        given = type_of(value, types, key)
        if given == "Halves":
            raise WorkbenchError(f"{key}: {value} is two sets of pairs. Write {value}.fit or {value}.test.")
        fits = given not in classes() or not set(wanted).isdisjoint(classes()[given].ancestry)
        shown = f"{value}, which gives a {given}"
    elif value is None or type(value) in (int, float, bool, str, list, dict):
        fits = type(value).__name__ in wanted or (type(value) is int and "float" in wanted)
        shown = repr(value)[:60]
    else:
        return
    if not fits and "Any" not in wanted:
        words = (_WORDS.get(name, f"a step that gives a {name}") for name in wanted if name != "NoneType")
        near = f" Did you mean '@{value}'?" if isinstance(value, str) and value in types else ""
        raise WorkbenchError(f"{key}: expected {' or '.join(words)}, not {shown}.{near}")
    closed = option.choices and not option.reads and isinstance(value, str)
    if closed and (value.lower() if option.any_case else value) not in option.choices:
        unknown(key, key.rpartition(".")[2], value, option.choices)
    if type(value) is int and option.least is not None and value < option.least:
        raise WorkbenchError(f"{key}: expected a whole number of at least {option.least}, not {value}.")
    if type(value) in (int, float) and option.share and not 0 < value <= 1:
        raise WorkbenchError(f"{key}: expected a share between 0 and 1, not {value}.")
    if option.options_of and isinstance(value, dict):
        _check_nested(key, option.options_of, value, types)
