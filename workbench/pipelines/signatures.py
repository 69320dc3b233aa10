"""Signatures of the public functions and results, read from their source.

Importing them would import torch, which takes ten times as long as checking or rerunning a recipe.
"""

import ast
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path

import workbench

_OTHER_CLASSES = {"Pairs": "inputs.pairs", "Result": "result"}


@dataclass(frozen=True)
class Signature:
    """`types` has each parameter's alternatives, such as ("int", "None"). `returns` is one type's name."""

    types: dict[str, tuple[str, ...]]
    positional: tuple[str, ...]
    required: tuple[str, ...]
    returns: str


@cache
def function_signature(name: str) -> Signature:
    return _signature(_definitions(workbench._MODULES[name])[name])


@cache
def members(class_name: str) -> dict[str, Signature | str]:
    """A class's public methods, and the types of its fields and properties. Empty for an unknown class."""
    if class_name not in classes():
        return {}
    definition = _definitions(classes()[class_name])[class_name]
    found: dict[str, Signature | str] = {}
    for base in definition.bases:
        found |= members(ast.unparse(base))
    for node in definition.body:
        if isinstance(node, ast.AnnAssign):
            found[ast.unparse(node.target)] = _types(node.annotation)[0]
        elif isinstance(node, ast.FunctionDef):
            is_field = any(ast.unparse(mark).endswith("property") for mark in node.decorator_list)
            found[node.name] = _types(node.returns)[0] if is_field else _signature(node)
    return {name: member for name, member in found.items() if not name.startswith("_")}


@cache
def classes() -> dict[str, str]:
    """The module of each class whose members a recipe may name."""
    found = dict(_OTHER_CLASSES)
    for package in workbench._PACKAGES:
        for place in import_module(f"workbench.{package}").KINDS.values():
            module, name = place.split(":")
            found[name] = f"{package}.{module}"
    return found


def ancestry(class_name: str) -> list[str]:
    if class_name not in classes():
        return [class_name]
    bases = _definitions(classes()[class_name])[class_name].bases
    return [class_name, *(name for base in bases for name in ancestry(ast.unparse(base)))]


@cache
def _definitions(module: str) -> dict:
    source = Path(workbench.__file__).parent.joinpath(*module.split(".")).with_suffix(".py")
    body = ast.parse(source.read_bytes()).body
    return {node.name: node for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)}


def _signature(node: ast.FunctionDef) -> Signature:
    given = node.args
    positional = tuple(argument.arg for argument in given.args)
    required = [*positional[: len(positional) - len(given.defaults)]]
    required += [a.arg for a, default in zip(given.kwonlyargs, given.kw_defaults, strict=True) if not default]
    types = {argument.arg: _types(argument.annotation) for argument in (*given.args, *given.kwonlyargs)}
    return Signature(types, positional, tuple(required), _types(node.returns)[0])


def _types(annotation: ast.expr | None) -> tuple[str, ...]:
    match annotation:
        case None:
            return ("Any",)
        case ast.BinOp(left=left, right=right):
            return _types(left) + _types(right)
        case ast.Constant(value=str(text)):
            return _types(ast.parse(text, mode="eval").body)
        case ast.Subscript(value=outer):
            return _types(outer)
    return (ast.unparse(annotation),)
