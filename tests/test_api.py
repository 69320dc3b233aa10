"""The public surface, pinned a fact a line in public_api.txt.

A line there is a promise to programs that exist: never edit or delete one. To add a name, an option or a
flag, append the lines that the second test prints. A new option of a released function needs a default.
"""

import inspect
from pathlib import Path

import pytest
import typer

import workbench as wb
from docs import api
from workbench import registry
from workbench.cli.app import COMMANDS
from workbench.result import Result
from workbench.results.records import Record

PINNED = Path(__file__).with_name("public_api.txt")


def parameters(name, function):
    for place, each in enumerate(
        p for p in inspect.signature(function).parameters.values() if p.name != "self"
    ):
        default = "required" if each.default is each.empty else f"= {each.default!r}"
        if each.kind in (each.VAR_KEYWORD, each.VAR_POSITIONAL):
            yield f"{name}({'**' if each.kind is each.VAR_KEYWORD else '*'})"
        else:
            how = "by name" if each.kind is each.KEYWORD_ONLY else f"at {place}"
            yield f"{name}({each.name}) {how} {default}"


def surface():
    """Everything that docs/api.md lists."""
    public = {name: inspect.unwrap(getattr(wb, name)) for name in wb.__all__}
    for name, item in public.items():
        yield f"wb.{name}"
        if not inspect.isclass(item) or name == "Pipeline":
            yield from parameters(f"wb.{name}", item)
    results = [each for each in api._all_classes() if issubclass(each, Result) and "kind" in vars(each)]
    for owner in api._reachable([*public.values(), *results]):
        for name, member, _ in api._members(owner):
            yield f"{owner.__name__}.{name}"
            if callable(member):
                yield from parameters(f"{owner.__name__}.{name}", member)
    for name in COMMANDS:
        app = typer.Typer(add_completion=False)
        app.command(name)(COMMANDS[name])
        for place, each in enumerate(typer.main.get_command(app).params):
            default = "required" if each.required else f"= {each.default!r}"
            for flag in (*each.opts, *each.secondary_opts):
                yield f"workbench {name} {flag if flag.startswith('-') else f'argument {place}'} {default}"


def inherited():
    """The methods that a result has from `Result` itself, which the reference lists once."""
    for owner in (each for each in api._all_classes() if issubclass(each, Result)):
        for name, member, _ in api._members(Result):
            if callable(member) and getattr(owner, name) is member:
                yield f"{owner.__name__}.{name}"
                yield from parameters(f"{owner.__name__}.{name}", member)


@pytest.fixture(scope="module")
def facts():
    return set(surface()), set(PINNED.read_text(encoding="utf-8").splitlines())


def test_nothing_released_has_changed(facts):
    now, pinned = facts
    assert len(pinned) > 1000
    gone = sorted(pinned - now - set(inherited()))
    assert not gone, "Programs rely on these:\n" + "\n".join(gone)


def test_nothing_becomes_public_unnoticed(facts):
    now, pinned = facts
    added = sorted(now - pinned)
    assert not added, f"If these are meant to stay, add them to {PINNED.name}:\n" + "\n".join(added)


def test_the_reference_the_schema_and_the_stub_are_fresh():
    stale = [file.name for file, text in api.files().items() if file.read_text(encoding="utf-8") != text]
    assert not stale, "Run `python docs/api.py`."


def test_every_class_that_saves_itself_is_in_the_registry():
    saved = [each for each in api._all_classes() if issubclass(each, Record) and "kind" in vars(each)]
    assert {each.kind: each.__module__ for each in saved}.items() <= registry.KINDS.items()
