"""Describe a user's Python functions and objects by their content, for the key of a cached result."""

import dataclasses
import enum
import functools
import hashlib
import inspect
import itertools
import os
import re
import sys
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from workbench.base.hashing import json_hash

_MAX_FILES = 10_000
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


class UnhashableError(Exception):
    """Something whose content cannot be read, so what uses it cannot be cached."""


def hashed(value: Any) -> str:
    return json_hash(value)[:32]


class Fingerprints:
    """Describes any Python value by its content, as something that JSON can hold.

    A user's function is its bytecode and all that it reads: defaults, closure, globals, and in turn the
    user's functions, classes and modules among those. An installed library's is its name and version.
    """

    def __init__(self, hash_path: Callable[[Path], str]) -> None:
        self._hash_path = hash_path
        self._open: list[int] = []

    def __call__(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float):
            return repr(value)
        if isinstance(value, str | os.PathLike):
            return self._text(value)
        if id(value) in self._open:
            return ["cycle", self._open.index(id(value))]
        self._open.append(id(value))
        try:
            return [type(value).__qualname__, self._content(value)]
        finally:
            self._open.pop()

    def _text(self, value: str | os.PathLike[str]) -> Any:
        """Text, with whatever it may name: a file, a folder, a dataset or a variable of the environment."""
        text, paths = str(value), named_paths([value])
        if isinstance(value, os.PathLike) and os.path.isdir(value) and not paths:
            raise UnhashableError(f"the folder {text}, which holds the working folder or too many files")
        dataset = re.match(r"hf:([\w./~-]+)(:|$)", text)
        if dataset and not (paths := named_paths([dataset[1]])):
            return ["dataset", text, _dataset_commit(dataset[1])]
        return ["text", text, [self._hash_path(path) for path in paths], os.environ.get(text)]

    def _content(self, value: Any) -> Any:
        library, kind = type(value).__module__.split(".")[0], type(value).__name__
        if isinstance(value, list | tuple):
            return [[self(item) for item in value], self._object(value)]
        if isinstance(value, dict):
            return [[[self(key), self(item)] for key, item in value.items()], self._object(value)]
        if isinstance(value, set | frozenset):
            return [sorted(hashed(self(item)) for item in value), self._object(value)]
        if isinstance(value, enum.Enum):
            return self([value.name, value.value])
        if isinstance(value, bytes | range | slice | complex | types.EllipsisType) or kind in (
            "dtype",
            "device",
            "Pattern",
        ):
            return hashed(repr(value) if kind != "Pattern" else [value.pattern, value.flags])
        if isinstance(value, types.CodeType):
            return [
                value.co_code.hex(),
                value.co_names,
                value.co_varnames,
                self(value.co_consts),
                value.co_exceptiontable.hex(),
            ]
        if isinstance(value, functools.partial):
            return self([value.func, value.args, value.keywords])
        if inspect.ismethod(value):
            return self([value.__func__, value.__self__])
        if inspect.ismodule(value) or inspect.isclass(value) or inspect.isroutine(value) or kind == "ufunc":
            return self._code(value)
        if library == "workbench" and kind == "Store":
            return value.key
        if (library == "workbench" and kind == "Model") or _is_module(value):
            return self._model(value)
        if hasattr(type(value), "backend_tokenizer"):
            return self._tokenizer(value)
        if library in ("transformers", "peft") and hasattr(value, "to_dict"):  # their configurations
            return self(value.to_dict())
        if library == "pandas" and kind in ("DataFrame", "Series", "Index"):
            labels = [] if kind == "Index" else [*map(list, value.axes), str(getattr(value, "name", ""))]
            return [self(labels), str(getattr(value, "dtypes", "")), self(value.to_numpy())]
        if library in ("numpy", "torch") and hasattr(value, "shape"):
            return self._array(value)
        if dataclasses.is_dataclass(value) and library == "workbench" and kind != "Corpus":
            return self({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
        if not _is_installed(sys.modules.get(type(value).__module__)):
            return self._object(value)
        if hasattr(value, "__wrapped__"):  # as from functools.cache
            return self(value.__wrapped__)
        raise UnhashableError(f"a {kind}")

    def _object(self, value: Any) -> Any:
        """The class and the attributes of an object of a user's class."""
        if _is_installed(sys.modules.get(type(value).__module__)):
            return None
        try:  # as `copy` takes it apart, which includes what a base class keeps in C
            parts = value.__reduce_ex__(4)
        except TypeError as error:
            raise UnhashableError(f"a {type(value).__name__}") from error
        return self([type(value), parts[1:3], object.__getstate__(value)])

    def _model(self, model: Any) -> Any:
        """Every weight, attribute and part. A model with a hook on it is not what those say."""
        from workbench.models.edits import edits_on
        from workbench.models.hooks import has_hooks
        from workbench.models.identity import content_of

        if has_hooks(model):
            raise UnhashableError("a model that has hooks on it, or replaced parts")
        if not _is_module(model):
            return [model.name, model.revision, content_of(model), self._tokenizer(model.tokenizer)]
        return self(
            [
                type(model),
                {name: x for name, x in vars(model).items() if "hook" not in name or name[0] != "_"},
                *edits_on(model).record.values(),
            ]
        )

    def _tokenizer(self, tokenizer: Any) -> Any:
        from workbench.models.identity import tokenizer_state

        if tokenizer is not None and (state := tokenizer_state(tokenizer)) is None:
            raise UnhashableError("a tokenizer with parts in Python")
        return None if tokenizer is None else self(state)

    def _code(self, value: Any) -> Any:
        name = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None) or "builtins"
        module = sys.modules.get(name)
        # Not the module that it claims: a library's decorator copies that from the function it wraps.
        made_inside = inspect.isfunction(value) and "<locals>" in value.__code__.co_qualname
        if _is_installed(module) and not (made_inside and not name.startswith("workbench")):
            top = name.split(".")[0]
            owner = getattr(value, "__self__", None) if inspect.isbuiltin(value) else None
            bound = None if inspect.ismodule(owner) else self(owner)
            return [
                name,
                getattr(value, "__qualname__", getattr(value, "__name__", "")),
                _version(top),
                bound,
            ]
        if inspect.isfunction(value):
            cells = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
            if value.__code__.co_filename.startswith(_INSTALLED):
                return self([value.__code__, getattr(value, "__wrapped__", cells)])
            names = sorted(set(_names(value.__code__)))
            read = {name: value.__globals__[name] for name in names if name in value.__globals__}
            imported = [_local_files(name) for name in names if name not in read]
            for module in [*filter(inspect.ismodule, read.values())]:
                if not _is_installed(module):  # what it holds now, which a notebook may have changed
                    read |= {f"{module.__name__}.{n}": vars(module)[n] for n in names if n in vars(module)}
            defaults = [value.__defaults__, value.__kwdefaults__]
            return self([value.__code__, defaults, vars(value), cells, read, imported])
        if inspect.isclass(value):
            own = {k: getattr(v, "fget", getattr(v, "__func__", v)) for k, v in vars(value).items()}
            kept = {
                k: v
                for k, v in own.items()
                if inspect.isfunction(v)
                or not (k.startswith(("__", "_abc_")) or inspect.ismemberdescriptor(v))
            }
            return self([value.__qualname__, value.__bases__, kept])
        if inspect.ismodule(value):
            return self(_sources(getattr(value, "__path__", None) or [value.__file__]))
        raise UnhashableError(f"a {type(value).__name__}")

    def _array(self, value: Any) -> Any:
        layout = [str(value.dtype), list(value.shape)]
        if hasattr(value, "detach"):
            from workbench.runtime.tensor_hash import weights_hash

            return weights_hash([value])
        if value.dtype.kind == "O":
            return [layout, hashed(self(value.tolist()))]
        return [layout, hashlib.sha256(value.tobytes()).hexdigest()]


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def named_paths(values: Iterable[Any]) -> list[Path]:
    """The files and folders that any of these name. Text such as "/" or "." is taken for text."""
    paths = []
    for value in (value for value in values if isinstance(value, str | os.PathLike)):
        path = Path(os.path.expanduser(value))
        if os.path.isfile(path):
            paths.append(path)
        elif os.path.isdir(path) and not Path.cwd().is_relative_to(path.resolve()):
            counts = itertools.accumulate(len(names) + 1 for _, _, names in os.walk(path))
            if all(count <= _MAX_FILES for count in counts):
                paths.append(path)
    return paths


def _dataset_commit(name: str) -> str | None:
    """A dataset is streamed from the hub's present commit."""
    from huggingface_hub import dataset_info

    try:
        return dataset_info(name, timeout=10).sha
    except Exception as error:  # the hub's client has a type for each cause
        raise UnhashableError(f"the dataset {name}, whose commit the hub did not give") from error


def _local_files(name: str) -> list[Path]:
    """The user's own module or package that an import inside a function would find."""
    top = name.partition(".")[0]
    folders = [Path(folder) for folder in sys.path if not os.path.abspath(folder).startswith(_INSTALLED)]
    places = [folder / (top + suffix) for folder in folders for suffix in ("", ".py")]
    return _sources(places) if top and top != "workbench" else []


def _sources(places: Iterable[Any]) -> list[Path]:
    found = [[place] if place.is_file() else place.rglob("*.py") for place in map(Path, places)]
    return sorted({file.resolve() for files in found for file in files})


def _is_installed(module: Any) -> bool:
    if module is None or module.__name__ == "__main__":
        return False
    file = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), None)
    ours = module.__name__.split(".")[0] == "workbench"
    return ours or file is None or file.startswith(_INSTALLED) or "site-packages" in Path(file).parts


@functools.cache
def _version(package: str) -> str | None:
    try:
        return version(package)
    except (PackageNotFoundError, ValueError):
        return str(getattr(sys.modules.get(package), "__version__", None))


def _is_module(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)
