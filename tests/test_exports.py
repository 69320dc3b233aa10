import inspect
import subprocess
import sys

import pytest

import workbench as wb
from workbench import registry


def test_every_name_loads_and_has_a_docstring():
    for name in wb.__all__:
        assert inspect.unwrap(getattr(wb, name)).__module__ == registry.NAMES[name].module
        assert getattr(wb, name).__doc__
    with pytest.raises(AttributeError, match="Did you mean 'load_model'"):
        _ = wb.load_modle


def test_every_stored_kind_names_its_class_and_loads_no_torch():
    code = """if True:
        import sys
        from workbench import registry
        assert [registry.find_kind(kind).kind for kind in registry.KINDS] == list(registry.KINDS)
        assert "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", code], check=True)
    with pytest.raises(wb.WorkbenchError, match="knows no result of kind 'os'"):
        registry.find_kind("os")
