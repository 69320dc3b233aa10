"""Write api.md, the recipes' schema and the editors' stub from the code: `python docs/api.py`.

A test fails while any of them is out of date.
"""

import ast
import dataclasses
import functools
import inspect
import json
import os
import pkgutil
import re
import textwrap
import types
import typing
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, get_args, get_origin

import torch
import typer

import workbench as wb
from workbench import registry
from workbench.activations import shards
from workbench.atoms import ablation, alignment, cards, correlations, footprints
from workbench.atoms import rows as alignment_text
from workbench.base import files as nesting
from workbench.base import lineage
from workbench.bias.repair import fitting
from workbench.cli.app import COMMANDS
from workbench.edges import attribute, mib
from workbench.edges.results import circuit, drawing
from workbench.inputs import labelled, tables, text, words
from workbench.inputs import tables as separated
from workbench.lenses import lens
from workbench.observed import bounds, causes
from workbench.options import Rule
from workbench.pipelines import pipeline, recipe
from workbench.pipelines.validation import SCHEMA
from workbench.probes import train as probes
from workbench.result import Result
from workbench.results import records
from workbench.show import page
from workbench.traces import setup as traces

PAGE = Path(__file__).with_suffix(".md")
STUB = Path(wb.__file__).with_suffix(".pyi")
INTRODUCTION = """\
# API reference

<!-- Written by docs/api.py from the code. Edit the docstrings, then run it. -->

What this page lists is public, and keeps working in later releases. Other modules and members are not.
Options after `*` are given by name. [The topic pages](README.md) explain them.
"""
# Members that only the workbench's own modules use.
HIDDEN = {
    "AtomCard": "draw",
    "BiasStudy": "graph",
    "CacheReport": "write_into",
    "Circuit": "prompts unique",
    "CircuitShift": "moved",
    "Corpus": "cells hub_dataset streamed",
    "Dictionary": "caveats centres_input",
    "EdgeScores": "groups numbers order prompts rows",
    "Estimate": "cells from_row",
    "GatedEdit": "applied function truncated",
    "Graph": "destination_nodes ends first_head node_ends node_layers of ports prune require_same stages",
    "Model": "anatomy batch_budget memory_plan placement require_finite shape",
    "Network": "derivatives forward",
    "Pinn": "settings",
    "PinnStudy": "fields",
    "Run": "about name values",
    "Store": "site",
}
# What each constant limits. One with BYTES in its name is shown in megabytes.
LIMITS = [
    ("A file that is read whole: pairs, a labelled set, a task file or one JSON value", text, "MAX_BYTES"),
    ("Characters of a document in a corpus", text, "MAX_CHARACTERS"),
    ("Cells of a table of pairs", tables, "MAX_CELLS"),
    ("Lines of a title above a table's header", separated, "MAX_TITLE_ROWS"),
    ("Rows of a labelled set in memory or on the hub", labelled, "MAX_ROWS"),
    ("A list of words or templates", words, "MAX_BYTES"),
    ("Entries of such a list", words, "MAX_ENTRIES"),
    ("Levels of nesting in JSON tables and in results", nesting, "MAX_DEPTH"),
    ("A recipe", recipe, "MAX_BYTES"),
    ("Steps of a recipe", recipe, "MAX_STEPS"),
    ("Levels of nesting in a recipe", recipe, "MAX_DEPTH"),
    ("Classes of a probe", probes, "MAX_CLASSES"),
    ("Features of a causal graph", causes, "MAX_FEATURES"),
    ("Errors of a stream to bound", bounds, "MAX_ERRORS"),
    ("A window of such errors", bounds, "MAX_WINDOW"),
    ("Combinations of a pipeline's sweeps", pipeline, "MAX_POINTS"),
    ("A MIB circuit", mib, "MAX_BYTES"),
    ("Edges of a MIB circuit", mib, "MAX_EDGES"),
    ("A `result.json` that does not start as the workbench's do", records, "MAX_MANIFEST_BYTES"),
    ("`store.json`", shards, "MAX_MANIFEST_BYTES"),
    ("Scores of `attribute(per_pair=True)`", attribute, "MAX_PER_PAIR_SCORES"),
    ("Atoms of `ablate_atoms`", ablation, "MAX_ATOMS"),
    ("Cards of `atom_cards`", cards, "MAX_CARDS"),
    ("Tokens of text for `align_atoms` and `atom_footprints`", alignment_text, "MAX_TOKENS"),
    ("Permutations of `align_atoms`", alignment, "MAX_PERMUTATIONS"),
    ("Non-zero activations of `align_atoms`", correlations, "MAX_ACTIVE"),
    ("Ablations times rows of `atom_footprints`", footprints, "MAX_VALUES"),
    ("Layers times tokens of `logit_lens` on prompts", lens, "MAX_CELLS"),
    ("Edges of `trace_atoms` and `trace_gates`", traces, "MAX_EDGES"),
]
CAPS = [
    ("Edges in a circuit's figure", drawing, "MAX_EDGES"),
    ("Edges in a circuit's view in the report", circuit, "MAX_EDGES"),
    ("A page, beyond which its tables fold away fewer rows", page, "MAX_PAGE_BYTES"),
    ("Rows of each CSV table in a finding", page, "MAX_ROWS"),
    ("Values of the column `side` that a trace tells apart", traces, "MAX_SIDES"),
    ("Words that a repair is fitted on", fitting, "MAX_FIT_WORDS"),
    ("An input that is copied into a finding", lineage, "MAX_COPIED_BYTES"),
    ("Items of a list that an exported recipe spells out", lineage, "MAX_ITEMS"),
]
_OPERATORS = ("__call__", "__getitem__")
# What a recipe writes for each type. It can write none of torch's.
_PLAIN = {
    **{kind: kind.__name__ for kind in (int, float, bool, str, types.NoneType)},
    **dict.fromkeys((list, tuple, Sequence, Iterable), "list"),
    **dict.fromkeys((dict, Mapping), "dict"),
    **dict.fromkeys((os.PathLike, Literal), "str"),
    **dict.fromkeys((torch.device, torch.dtype, torch.nn.Module), None),
}


def files() -> dict[Path, str]:
    return {PAGE: render(), SCHEMA: schema(), STUB: stub()}


def stub() -> str:
    homes = sorted((public.module, name) for name, public in registry.NAMES.items())
    imports = "".join(f"from {module} import {name} as {name}\n" for module, name in homes)
    return f"# Written by docs/api.py from the registry.\n\n{imports}\n__version__: str\n__all__: list[str]\n"


def schema() -> str:
    """What `pipelines.catalog` reads, with a line for each option and each class."""
    functions = {name: item for name in wb.__all__ if not inspect.isclass(item := registry.find_name(name))}
    for owner in _step_classes():
        methods = (name for name in registry.METHODS if inspect.isfunction(getattr(owner, name, None)))
        functions |= {f"{owner.__name__}.{name}": getattr(owner, name) for name in methods}

    def table(items: Mapping[str, str], depth: int) -> str:
        lines = ",\n".join(f"{' ' * (depth + 1)}{json.dumps(key)}: {text}" for key, text in items.items())
        return f"{{\n{lines}\n{' ' * depth}}}"

    def signature(function: Any) -> str:
        options = {option: json.dumps(facts) for option, facts in _options(function).items()}
        return f'{{"returns": "{_gives(_hints(function)["return"])}", "options": {table(options, 2)}}}'

    signatures = {name: signature(function) for name, function in functions.items()}
    classes = {owner.__name__: json.dumps(_class_facts(owner)) for owner in _step_classes()}
    about = json.dumps("Written by docs/api.py from the signatures.")
    return table({"about": about, "signatures": table(signatures, 1), "classes": table(classes, 1)}, 0) + "\n"


@functools.cache
def _step_classes() -> list[type]:
    found = [*map(registry.find_kind, registry.KINDS), wb.Model, wb.Pairs, wb.Result]
    return sorted(found, key=lambda each: each.__name__)


def _hints(item: Any) -> dict[str, Any]:
    """A quoted annotation may name what its module imports only for type checkers."""
    names = _all_names() | vars(import_module(item.__module__))
    return typing.get_type_hints(item, names, include_extras=True)


@functools.cache
def _all_names() -> dict[str, Any]:
    names = {name: value for module in _all_modules() for name, value in vars(module).items()}
    return names | {each.__name__: each for each in _step_classes()}


def _alternatives(hint: Any) -> Iterator[Any]:
    """The members of a union, and the rules on it or on them."""
    if get_origin(hint) in (Annotated, typing.Union, types.UnionType):
        for each in get_args(hint):
            yield from _alternatives(each)
    else:
        yield hint


def _gives(hint: Any) -> str:
    first = next(_alternatives(hint))
    return first.__name__ if first in _step_classes() else "Any"


def _options(function: Any) -> dict[str, dict[str, Any]]:
    hints, found = _hints(function), {}
    for each in inspect.signature(function).parameters.values():
        facts = _option_facts(hints.get(each.name, Any))
        if each.kind is each.VAR_KEYWORD:
            inner = _options(registry.find_name(facts["options_of"]))
            return found | {key: one for key, one in inner.items() if not one.get("positional")} | found
        flags = {
            "positional": each.kind is each.POSITIONAL_OR_KEYWORD,
            "required": each.default is each.empty,
        }
        found[each.name] = facts | {flag: True for flag, holds in flags.items() if holds}
    return found


def _option_facts(hint: Any) -> dict[str, Any]:
    """The fields of a `catalog.Option` that its annotation sets."""
    parts = [*_alternatives(hint)]
    kinds = [get_origin(part) or part for part in parts if not isinstance(part, Rule)]
    names = (_PLAIN.get(kind, _gives(kind)) for kind in kinds)
    facts: dict[str, Any] = {"types": list(dict.fromkeys(filter(None, names)))}
    if choices := [choice for part in parts if get_origin(part) is Literal for choice in get_args(part)]:
        facts["choices"] = choices
    rules = [part for part in parts if isinstance(part, Rule)]
    for part in parts:
        if get_origin(part) in (Sequence, Iterable, Mapping):
            inner = [each for each in _alternatives(get_args(part)[-1]) if isinstance(each, Rule)]
            rules += inner
            facts |= {"labelled": True} if inner and get_origin(part) is Mapping else {}
    for rule in rules:
        facts |= {field: value for field, value in vars(rule).items() if value is not getattr(Rule, field)}
    if not facts.keys() & {"reads", "writes"} and (wb.Model in kinds or os.PathLike in kinds):
        facts["reads"] = "model" if wb.Model in kinds else "file"
    return facts


def _class_facts(owner: type) -> dict[str, Any]:
    """The fields of a `catalog.Class`. A recipe may name no part of a model."""
    ancestry = [base.__name__ for base in owner.__mro__ if base in _step_classes()]
    return {"ancestry": ancestry, "fields": {} if owner is wb.Model else _fields(owner)}


def _fields(owner: type) -> dict[str, str]:
    hints = {name: hint for name, hint in _hints(owner).items() if get_origin(hint) is not ClassVar}
    for name, member in inspect.getmembers(owner):
        if isinstance(member, property | functools.cached_property) and not name.startswith("_"):
            hints[name] = _hints(member.fget if isinstance(member, property) else member.func)["return"]
    return {name: _gives(hints[name]) for name in sorted(hints) if not name.startswith("_")}


def render() -> str:
    public = {name: inspect.unwrap(getattr(wb, name)) for name in wb.__all__}
    results = [each for each in _all_classes() if issubclass(each, Result) and "kind" in vars(each)]
    classes = _reachable([*public.values(), *results])
    parts = [
        INTRODUCTION,
        " · ".join(_link(title) for title in [*registry.TOPICS, "Commands", "Limits", "Saved kinds"]) + "\n",
    ]
    for title in registry.TOPICS:
        parts.append(f"## {title}\n")
        for name, item in public.items():
            if _section(item) == title and not inspect.isclass(item):
                parts.append(f"### wb.{name}\n\n{_call(f'wb.{name}', item, classes)}\n\n{_doc(item)}\n")
        parts += [_class(item, classes) for item in classes if _section(item) == title]
    return "\n".join([*parts, "## Commands\n", *map(_command, COMMANDS), _limits(), _kinds(classes)])


def _limits() -> str:
    def table(heading: str, limits: list[tuple[str, Any, str]]) -> str:
        rows = [f"| {heading} | At most |", "| --- | --- |"]
        for what, module, name in limits:
            value = getattr(module, name)
            rows.append(f"| {what} | {f'{value >> 20} MB' if 'BYTES' in name else f'{value:,}'} |")
        return "\n".join(rows)

    refused = "Input past one of these limits is refused as soon as it is met."
    capped = "Past these, the work goes on and leaves something out."
    return "\n\n".join(["## Limits", refused, table("Input", LIMITS), capped, table("What", CAPS)]) + "\n"


def _kinds(classes: list[type]) -> str:
    rows = ["| Kind | Class |", "| --- | --- |"]
    for kind in sorted(registry.KINDS):
        owner = registry.find_kind(kind)
        rows.append(f"| `{kind}` | {_link(owner.__name__) if owner in classes else 'Not public.'} |")
    about = "A saved file names each of its records by one of these kinds, and can name no other class."
    return "\n".join(["## Saved kinds\n", about, "", *rows, ""])


def _section(item: Any) -> str:
    return next(title for title, starts in registry.TOPICS.items() if item.__module__.startswith(starts))


def _link(title: str) -> str:
    return f"[{title}](#{re.sub(r'[^a-z0-9 ]', '', title.lower()).replace(' ', '-')})"


def _doc(item: Any) -> str:
    """The docstring that was written for it, and not one that dataclasses made up."""
    text = inspect.cleandoc(item.__doc__ or "")
    return "" if text.startswith(f"{getattr(item, '__name__', '')}(") else text


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|")


def _tree(item: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(item))).body[0]


def _annotation(node: ast.expr | None) -> str:
    """As written, without quotes, and with a tensor's type and shape in place of jaxtyping's."""
    text = re.sub(r"['\"]", "", ast.unparse(node)) if node else ""
    return re.sub(r"\b(?:Float|Int|Bool)\[([\w.]+), +([^]]*)\]", r"\1[\2]", text)


@functools.cache
def _all_modules() -> list[types.ModuleType]:
    found = pkgutil.walk_packages(wb.__path__, "workbench.")
    return [import_module(each.name) for each in found if not each.name.endswith("__main__")]


@functools.cache
def _all_classes() -> list[type]:
    members = ((module, each) for module in _all_modules() for each in vars(module).values())
    return [each for module, each in members if inspect.isclass(each) and each.__module__ == module.__name__]


def _named(annotation: str, user: Any) -> Iterator[type]:
    """The workbench's classes in an annotation. Only those that `user`'s module imports or defines."""
    source = inspect.getsource(inspect.getmodule(user))
    for word in re.findall(r"\b[A-Z]\w+", annotation):
        for found in _all_classes():
            near = found.__module__ == user.__module__ or f"from {found.__module__} import" in source
            if found.__name__ == word and near and word != "Figure":
                yield found


def _members(owner: type) -> Iterator[tuple[str, Any, str]]:
    """Each public member's name, its function (None for a field) and its type."""
    overridden = set() if owner is Result or not issubclass(owner, Result) else set(dir(Result))
    hidden = HIDDEN.get(owner.__name__, "").split()
    for node in _tree(owner).body:
        name = node.target.id if isinstance(node, ast.AnnAssign) else getattr(node, "name", "_")
        if (name.startswith("_") and name not in _OPERATORS) or name in hidden:
            continue
        if isinstance(node, ast.AnnAssign):
            if not _annotation(node.annotation).startswith("ClassVar"):
                yield name, None, _annotation(node.annotation)
        elif isinstance(node, ast.FunctionDef):
            member = getattr(owner, name)
            plain = name in overridden and not ast.get_docstring(node) and len(node.args.args) == 1
            if not plain:
                yield name, member, _annotation(node.returns)


def _reachable(public: list[Any]) -> list[type]:
    """The public classes, and those that a public function or member gives."""
    found, waiting = set(), list(public)
    while waiting:
        item = waiting.pop()
        if not inspect.isclass(item):
            waiting += _named(_annotation(_tree(item).returns), item)
        elif item not in found:
            found.add(item)
            waiting += [base for base in item.__bases__ if issubclass(base, Result)]
            waiting += [each for _, _, annotation in _members(item) for each in _named(annotation, item)]
    return sorted(found, key=lambda each: (each.__name__, each.__module__))


def _parameters(function: Any) -> str:
    if not callable(function):  # a property
        return ""
    signature = inspect.signature(function)
    plain = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
    return re.sub(r"'([^'\"]*)'", r'"\1"', str(inspect.Signature(plain)))


def _call(name: str, function: Any, classes: list[type]) -> str:
    gives = _annotation(_tree(function).returns)
    known = gives in {each.__name__ for each in classes}
    return f"`{name}{_parameters(function)}` → {_link(gives) if known else f'`{gives}`'}"


def _class(owner: type, classes: list[type]) -> str:
    name, lines = owner.__name__, []
    if name in wb.__all__:
        made = "__init__" in vars(owner) and not dataclasses.is_dataclass(owner) and name != "Model"
        lines.append(f"`wb.{name}{_parameters(owner) if made else ''}`")
    lines += [f"A {_link(base.__name__)}." for base in owner.__bases__ if base in classes]
    members = list(_members(owner))
    fields = ", ".join(f"`{field}: {kind}`" for field, member, kind in members if member is None)
    rows = [
        f"| `{key}{_parameters(member)}` | `{_cell(kind)}` | {_cell(_doc(member))} |"
        for key, member, kind in members
        if member is not None
    ]
    table = "\n".join(["| Member | Gives | Meaning |", "| --- | --- | --- |", *rows]) if rows else ""
    parts = [f"### {name}", " ".join(lines), _doc(owner), fields and f"Fields: {fields}.", table]
    return "\n\n".join(filter(None, parts)) + "\n"


def _command(name: str) -> str:
    app = typer.Typer(add_completion=False)
    app.command(name)(COMMANDS[name])
    command: Any = typer.main.get_command(app)
    rows = ["| Flag | Default | Meaning |", "| --- | --- | --- |"]
    for each in command.params:
        if not getattr(each, "hidden", False):
            flags = (
                [*each.opts, *each.secondary_opts] if each.opts[0].startswith("-") else [each.name.upper()]
            )
            default = "required" if each.required else "" if each.default is None else f"`{each.default}`"
            rows.append(
                f"| {', '.join(f'`{flag}`' for flag in flags)} | {default} | {_cell(each.help or '')} |"
            )
    return "\n".join([f"### workbench {name}\n", inspect.cleandoc(command.help or ""), "", *rows, ""])


if __name__ == "__main__":
    for file, content in files().items():
        file.write_text(content, encoding="utf-8")
