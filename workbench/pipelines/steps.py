"""What a pipeline is made of: steps, references to their values, and input files."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workbench.base.lineage import INSIDE
from workbench.errors import WorkbenchError

HALVES = ("fit", "test")


class Ref:
    """A step's future value, or a swept one. Attributes and items lead into it, as in `found.circuit`.

    Its own fields start with an underscore, so that they hide none of the value's.
    """

    def __init__(self, name: str, path: tuple[str | int, ...] = (), *, swept: bool = False, parts: int = 0):
        self._name, self._path, self._swept, self._parts = name, path, swept, parts

    def __getattr__(self, field: str) -> "Ref":
        if field.startswith("_"):
            raise AttributeError(field)
        return self[field]

    def __getitem__(self, key: str | int) -> "Ref":
        if self._swept or not isinstance(key, str | int):
            raise WorkbenchError(f"Cannot take [{key!r}] of {self} yet. Do that in a function of your own.")
        if self._parts and key in HALVES:
            key = HALVES.index(str(key))
        return Ref(self._name, (*self._path, key))

    def __iter__(self) -> Iterator["Ref"]:
        if not self._parts:
            raise WorkbenchError(f"{self} has no value until the pipeline runs. Take its parts as [0], [1].")
        return (self[number] for number in range(self._parts))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise WorkbenchError(
            f"{self} has no value until the pipeline runs. Make the call a step, as in "
            "pipeline.step('circuit', scores.top, 200)."
        )

    def __bool__(self) -> bool:
        raise WorkbenchError(f"{self} has no value until the pipeline runs. Test it in a step of your own.")

    def __repr__(self) -> str:
        return ("$" if self._swept else "@") + ".".join(map(str, (self._name, *self._path)))


@dataclass(frozen=True)
class File:
    """An input file or folder: `name` as the user wrote it, and `path` where it was found."""

    name: str
    path: Path

    def __str__(self) -> str:
        """The shortest way to it, which is what messages and results will quote."""
        inside = self.path.is_relative_to(Path.cwd())
        return os.path.join(".", self.path.relative_to(Path.cwd())) if inside else str(self.path)


@dataclass(frozen=True)
class Python:
    """What stands in an exported recipe for a user's own object, or function: `called`, or passed on."""

    description: str
    source: str = ""
    called: bool = True


@dataclass(frozen=True)
class Step:
    """`function` is a public name, a method of the argument `self`, or a user's function.

    Arguments are named, except a user's positional ones, which are numbered.
    """

    name: str
    function: str | Callable[..., Any] | Python
    arguments: dict[Any, Any]

    @property
    def ordered(self) -> list[tuple[str, Any]]:
        """The arguments, in an order that does not depend on how they were written."""
        return sorted(
            ((str(name), value) for name, value in self.arguments.items()), key=lambda pair: pair[0]
        )

    @property
    def inside(self) -> list[Any]:
        """The edits in which one of our functions runs. To a user's function, `inside` is its own option."""
        return list(leaves(self.arguments.get(INSIDE, []))) if isinstance(self.function, str) else []

    @property
    def refs(self) -> list[Ref]:
        return [leaf for leaf in leaves(self.ordered) if isinstance(leaf, Ref)]

    @property
    def inputs(self) -> list[str]:
        """The steps that this one uses."""
        return [ref._name for ref in self.refs if not ref._swept]


def files_of(steps: Iterable[Step]) -> dict[str, File]:
    """Every input file, by the name that the user gave it."""
    return {leaf.name: leaf for step in steps for leaf in leaves(step.arguments) if isinstance(leaf, File)}


def leaves(value: Any) -> Iterator[Any]:
    """Everything in nested lists, tuples and dicts."""
    if type(value) in (list, tuple, dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is dict:
        return {key: map_leaves(change, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_leaves(change, item) for item in value)
    return change(value)
