import ast
import inspect
from importlib import import_module
from pathlib import Path

import pytest

import workbench as wb
from workbench import loading


def test_editors_see_the_names_that_load():
    tree = ast.parse(Path(wb.__file__).read_text())
    block = next(node for node in tree.body if isinstance(node, ast.If))
    imported = {name.name: line.module for line in block.body for name in line.names}
    assert sorted(imported) == wb.__all__
    for name, module in imported.items():
        assert inspect.unwrap(getattr(wb, name)) is inspect.unwrap(getattr(import_module(module), name))
        assert getattr(wb, name).__doc__
    with pytest.raises(AttributeError, match="Did you mean 'load_model'"):
        _ = wb.load_modle


def test_every_stored_kind_names_its_class():
    kinds = [kind for package in loading._PACKAGES for kind in import_module(f"workbench.{package}").KINDS]
    assert len(set(kinds)) == len(kinds) > 20
    assert [loading._find_kind(kind).kind for kind in kinds] == kinds
