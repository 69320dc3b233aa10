"""Each public call leaves a record of itself on what it returns, so that any result can write its recipe.

A record holds plain values, other records and small inputs. It never keeps a model or a tensor alive.
"""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

from workbench.base.hashing import file_hash

F = TypeVar("F", bound=Callable[..., Any])
MAX_ITEMS = 20_000  # of a list that a recipe spells out
_MOST_MODELS = 100  # a longer list is data
MAX_COPIED_BYTES = 2 * 2**20  # of an input that goes into a finding
INSIDE = "inside"  # the argument of a step that lists the edits in which it runs
_ORIGIN = "_origin"
_inside = ContextVar("inside", default=False)


@dataclass(frozen=True, eq=False)
class Call:
    """`function` is a public name or, if there is an argument `self`, a method.

    `files` has the stamp, at the call, of each file that an argument named from within `folder`.
    `revision` is the commit of a model that the call loaded.
    """

    function: str
    arguments: dict[str, Any]
    folder: Path
    files: dict[str, str]
    revision: str | None


@dataclass(frozen=True)
class Part:
    """A field or an item of what a call returned."""

    call: Call
    key: str | int


@dataclass(frozen=True, eq=False)
class Held:
    """Pairs or a result that no recorded call made, or a user's function."""

    value: Any


@dataclass(frozen=True, eq=False)
class Unrecorded:
    """An object that a recipe cannot hold, in words."""

    description: str


def traced(function: F) -> F:
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        nested = _inside.get()
        token = _inside.set(True)
        try:
            value = function(*args, **kwargs)
        finally:
            _inside.reset(token)
        if nested:  # the user's call is the one that a recipe repeats
            return value
        arguments: dict[str, Any] = {}
        for name, given in signature.bind(*args, **kwargs).arguments.items():
            parameter = signature.parameters[name]
            if parameter.kind is parameter.VAR_KEYWORD:
                arguments |= given
            elif not (_is_plain(given) and _is_plain(parameter.default) and given == parameter.default):
                arguments[name] = given
        if not hasattr(value, "__enter__") and (blocks := _enclosing(list(arguments.values()))):
            arguments[INSIDE] = blocks  # an edit is made with all others off, so it is inside none
        paths = [str(given) for given in arguments.values() if isinstance(given, str | os.PathLike)]
        files = {path: stamp for path in paths if (stamp := file_stamp(path))}
        frozen = {name: freeze(given) for name, given in arguments.items()}
        revision = getattr(value, "revision", None) if function.__name__ == "load_model" else None
        _mark(value, Call(function.__name__, frozen, Path.cwd(), files, revision))
        return value

    return cast(F, call)


def origin_of(value: Any) -> Any:
    return vars(value).get(_ORIGIN) if _is_ours(value) else None


def set_origin(value: Any, origin: Any) -> None:
    vars(value)[_ORIGIN] = origin


def file_stamp(path: str | Path) -> str | None:
    """A small file's hash, or a large one's size and time. None for anything else."""
    try:
        if not (file := Path(os.path.expanduser(path))).is_file():
            return None
        if (status := file.stat()).st_size > MAX_COPIED_BYTES:
            return f"{status.st_size} bytes at {status.st_mtime_ns}"
        return file_hash(file)
    except (OSError, ValueError):
        return None


def freeze(value: Any) -> Any:
    """An argument as it is now, in a form that later changes to it do not reach."""
    kind = type(value).__name__
    if type(value).__module__.startswith(("numpy", "torch")) and hasattr(value, "tolist"):
        whole = "int" in str(value.dtype) and value.reshape(-1).shape[0] <= MAX_ITEMS
        return value.tolist() if whole or not value.shape else Unrecorded(f"a {kind} of {list(value.shape)}")
    if _is_plain(value):
        return value
    if isinstance(value, os.PathLike):
        return Path(value)
    if type(value).__module__ == "torch" and kind in ("dtype", "device"):
        return str(value).removeprefix("torch.")
    if isinstance(value, list | tuple | range | dict) and len(value) > MAX_ITEMS:
        return Unrecorded(f"a {kind} of {len(value):,} items")
    if isinstance(value, list | tuple | range):
        return [freeze(item) for item in value]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: freeze(item) for key, item in value.items()}
    origin = origin_of(value)
    if inspect.isfunction(value) or (
        _is_ours(value) and (kind == "Pairs" or hasattr(value, "kind")) and not _is_whole(origin)
    ):
        return Held(value)
    if isinstance(origin, Call | Part):
        return origin
    return Unrecorded(f"a {kind} from memory")


def _enclosing(given: Any) -> list[Any]:
    """The `with` blocks that the models among these arguments are inside, outermost first."""
    if isinstance(given, list | tuple | dict) and len(given) <= _MOST_MODELS:
        items = given.values() if isinstance(given, dict) else given
        return list(dict.fromkeys(block for item in items for block in _enclosing(item)))
    return given._blocks_entered if hasattr(type(given), "_blocks_entered") else []


def _mark(value: Any, call: Call) -> None:
    parts: list[tuple[Any, Any]] = [(value, call)]
    if isinstance(value, tuple):
        parts += [(item, Part(call, number)) for number, item in enumerate(value)]
    elif dataclasses.is_dataclass(value):
        parts += [(getattr(value, field.name), Part(call, field.name)) for field in dataclasses.fields(value)]
    for item, origin in parts:
        if _is_ours(item) and origin_of(item) is None:
            set_origin(item, origin)


def _is_whole(frozen: Any) -> bool:
    """Whether a recipe can repeat this without Python code."""
    if isinstance(frozen, Part):
        return _is_whole(frozen.call)
    if isinstance(frozen, Call):
        return not any(map(_needs_python, frozen.arguments.values()))
    return False


def _needs_python(frozen: Any) -> bool:
    if isinstance(frozen, list | dict):
        return any(map(_needs_python, frozen.values() if isinstance(frozen, dict) else frozen))
    if isinstance(frozen, Held):
        return inspect.isfunction(frozen.value)
    return isinstance(frozen, Unrecorded) or (isinstance(frozen, Call | Part) and not _is_whole(frozen))


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, bool | int | float | str)


def _is_ours(value: Any) -> bool:
    return type(value).__module__.startswith("workbench.") and hasattr(value, "__dict__")
