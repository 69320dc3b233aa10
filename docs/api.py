"""Write api.md from the code: `python docs/api.py`. A test fails while the two differ."""

import ast
import dataclasses
import functools
import inspect
import pkgutil
import re
import textwrap
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import typer

import workbench as wb
from workbench.cli.app import COMMANDS
from workbench.result import Result

PAGE = Path(__file__).with_suffix(".md")
INTRODUCTION = """\
# API reference

<!-- Written by docs/api.py from the code. Edit the docstrings, then run it. -->

What this page lists is public, and keeps working in later releases. Other modules and members are not.
Options after `*` are given by name. [The topic pages](README.md) explain them.
"""
# A name belongs to the first section that lists the start of its module.
SECTIONS = {
    "Models and inputs": ("models", "inputs"),
    "Edges and circuits": ("edges",),
    "Bias": ("bias",),
    "Activations and interventions": ("activations",),
    "Autoencoders and atoms": ("atoms",),
    "Gates": ("gates",),
    "Across methods": ("across",),
    "PINNs": ("pinn",),
    "Pipelines": ("pipelines",),
    "Results, errors and processes": ("",),
}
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
    "GatedEdit": "applied function truncated",
    "Graph": "destination_nodes ends first_head node_ends node_layers of ports prune require_same stages",
    "Model": "anatomy batch_budget fingerprint memory_plan placement require_finite shape",
    "Network": "derivatives forward",
    "Pinn": "settings",
    "PinnStudy": "fields",
    "Run": "about name values",
    "Store": "site",
}
_OPERATORS = ("__call__", "__getitem__")


def render() -> str:
    public = {name: inspect.unwrap(getattr(wb, name)) for name in wb.__all__}
    results = [each for each in _all_classes() if issubclass(each, Result) and "kind" in vars(each)]
    classes = _reachable([*public.values(), *results])
    parts = [INTRODUCTION, " · ".join(_link(title) for title in [*SECTIONS, "Commands"]) + "\n"]
    for title in SECTIONS:
        parts.append(f"## {title}\n")
        for name, item in public.items():
            if _section(item) == title and not inspect.isclass(item):
                parts.append(f"### wb.{name}\n\n{_call(f'wb.{name}', item, classes)}\n\n{_doc(item)}\n")
        parts += [_class(item, classes) for item in classes if _section(item) == title]
    return "\n".join([*parts, "## Commands\n", *map(_command, COMMANDS)])


def _section(item: Any) -> str:
    module = item.__module__.removeprefix("workbench.")
    return next(title for title, starts in SECTIONS.items() if module.startswith(starts))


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
def _all_classes() -> list[type]:
    found = pkgutil.walk_packages(wb.__path__, "workbench.")
    modules = [import_module(each.name) for each in found if not each.name.endswith("__main__")]
    return [
        c for m in modules for _, c in inspect.getmembers(m, inspect.isclass) if c.__module__ == m.__name__
    ]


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
    app.command(name)(import_module(f"workbench.cli.{name}").command)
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
    PAGE.write_text(render(), encoding="utf-8")
