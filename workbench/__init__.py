"""A workbench for mechanistic interpretability. Names load on first use, so importing is quick."""

from typing import Any

from workbench import registry
from workbench.errors import suggest as _suggest

__version__ = "0.2.0"
__all__ = sorted(registry.NAMES)


def __getattr__(name: str) -> Any:
    if name not in registry.NAMES:
        raise AttributeError(f"module 'workbench' has no attribute {name!r}.{_suggest(name, __all__)}")
    found = registry.find_name(name)
    if not isinstance(found, type):
        from workbench.base.lineage import traced
        from workbench.entry import public

        found = public(traced(found))
        found.__module__ = __name__  # where multiprocessing will look for it
    globals()[name] = found
    return found


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
