"""Runs an example, or checks one that cannot run against the real functions and commands."""

import ast
import inspect
import json
import re
import tomllib
from pathlib import Path
from unittest import mock

import pytest
import typer.core

import workbench as wb
from tests.docs.pages import ROOT
from workbench.cli.app import main

_DISPLAYS = ("_repr_mimebundle_", "_repr_html_", "_repr_png_")


def run_python(source, filename, namespace, *, display=False):
    """Run code. With `display`, also draw the value of its last line, as a notebook does."""
    tree = ast.parse(source, filename)
    last = tree.body.pop() if display and tree.body and isinstance(tree.body[-1], ast.Expr) else None
    exec(compile(tree, filename, "exec"), namespace)
    if last:
        show(eval(compile(ast.Expression(last.value), filename, "eval"), namespace))


def show(value):
    repr(value)
    for method in _DISPLAYS:
        if hasattr(value, method):
            getattr(value, method)()
            return


def check_calls(source, filename):
    """Every `wb.name` exists, and its arguments fit its signature."""
    for node in ast.walk(ast.parse(source, filename)):
        target = _public(node.func if isinstance(node, ast.Call) else node)
        if isinstance(node, ast.Call) and target is not None:
            spread = any(isinstance(a, ast.Starred) for a in node.args) or not all(
                k.arg for k in node.keywords
            )
            signature = inspect.signature(target)
            bind = signature.bind_partial if spread else signature.bind
            try:
                bind(*node.args, **{keyword.arg: None for keyword in node.keywords if keyword.arg})
            except TypeError as error:
                raise AssertionError(f"{filename}:{node.lineno}: {ast.unparse(node.func)}: {error}") from None


def _public(node):
    if isinstance(node, ast.Name) and node.id == "wb":
        return wb
    owner = _public(node.value) if isinstance(node, ast.Attribute) else None
    return None if owner is None else getattr(owner, node.attr)


def workbench_arguments(words):
    """The arguments that a shell command gives to `workbench`, also behind a launcher. None for others."""
    for place, word in enumerate(words):
        if Path(word).name == "workbench" and (
            words[place - 1] == "-m" or all("=" in w for w in words[:place])
        ):
            return words[place + 1 :]
    return None


def run_command(arguments, *, parse_only=False):
    """The command's exit status. With `parse_only`, it stops once its flags have been read."""
    invoke = (lambda *_: None) if parse_only else typer.core.TyperCommand.invoke
    with mock.patch.object(typer.core.TyperCommand, "invoke", invoke), pytest.raises(SystemExit) as stop:
        main(arguments)
    return stop.value.code


def check_command(words):
    """The flags of `workbench` parse, and a script or a `make` target exists."""
    if (arguments := workbench_arguments(words)) is not None:
        assert run_command(arguments, parse_only=True) == 0, f"workbench refuses: {' '.join(words)}"
    elif words[0] == "make":
        targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(encoding="utf-8"), re.MULTILINE)
        assert all(word in targets or "=" in word for word in words[1:]), f"No such target: {' '.join(words)}"
    for word in words:
        if re.fullmatch(r"(benchmarks|notebooks|docs|tests|\.ci)/[\w/.-]+", word):
            assert (ROOT / word).exists(), f"{word} does not exist."


def check_data(block, folder):
    """TOML and JSON parse, a recipe is valid, and a task file reads."""
    path = folder / (block.marked("file") or f"example.{block.language}")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(block.code, encoding="utf-8")
    if block.language == "json":
        json.loads(block.code)
    elif block.language == "toml":
        tomllib.loads(block.code)
        if block.marked("not run") is None:
            wb.read_recipe(path)
    elif block.language == "ini":
        wb.bias_task(path)
