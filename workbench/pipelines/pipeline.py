"""Compose steps in Python."""

import copy
import itertools
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import workbench
from workbench.errors import WorkbenchError
from workbench.pipelines import validation
from workbench.pipelines.steps import Ref, Step, leaves, map_leaves

if TYPE_CHECKING:
    from workbench.pipelines.results import Run

MAX_POINTS = 1000
TOLERANCE = 0.01


class Pipeline:
    """Steps whose values are cached, so that a change reruns only what depends on it.

    `title` and `about` head the report. `report` names the steps that it shows; by default, those that no
    other step uses. `tolerance` is how far `check` lets a figure move, as a share of its size: one number, or
    one for each pattern of figure names. `needs` says where to get each input that is not to be copied.
    """

    def __init__(
        self,
        *,
        title: str = "",
        about: str = "",
        report: Sequence[str] | None = None,
        tolerance: float | Mapping[str, float] = TOLERANCE,
        needs: Mapping[str, str] | None = None,
    ) -> None:
        check_tolerance(tolerance)
        self._title, self._about, self._tolerance = title, about, tolerance
        self._report = [report] if isinstance(report, str) else None if report is None else list(report)
        self._needs = {os.path.normpath(name): where for name, where in (needs or {}).items()}
        self._steps: dict[str, Step] = {}
        self._types: dict[str, str] = {}
        self._sweeps: dict[str, list[Any]] = {}
        self._folder: Path | None = None  # a recipe's, in which its files are looked for
        self._text: str | None = None  # a recipe as it was written

    def sweep(self, name: str, values: Iterable[Any]) -> Any:
        """A stand-in for each of `values` in turn. Every combination of the sweeps runs."""
        key = f"sweep.{name}"
        validation.check_name(key, name)
        listed = [] if isinstance(values, str | Mapping) or not isinstance(values, Iterable) else list(values)
        listed = map_leaves(lambda item: item.item() if hasattr(item, "item") else item, listed)
        plain = all(isinstance(item, bool | int | float | str | os.PathLike) for item in leaves(listed))
        if not listed or not plain or len(set(map(repr, listed))) < len(listed):
            raise WorkbenchError(f"{key}: give a list of different names or numbers, such as [0, 1, 2].")
        if (points := math.prod(map(len, (self._sweeps | {name: listed}).values()))) > MAX_POINTS:
            raise WorkbenchError(f"{key}: {points:,} combinations are over the limit of {MAX_POINTS:,}.")
        self._sweeps[name] = map_leaves(lambda item: str(item) if isinstance(item, Path) else item, listed)
        return Ref(name, swept=True)

    def step(self, name: str, function: str | Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        """Add `function(*args, **options)`, and give a stand-in for its value to pass to later steps.

        `function` is one of the workbench's, a method of an earlier step such as `scores.top`, or your own.
        Nothing runs yet. A step of the same name is replaced, so a notebook cell can be edited and rerun.
        """
        validation.check_name(f"steps.{name}", name)
        earlier = {key: self._types[key] for key in itertools.takewhile(name.__ne__, self._steps)}
        if isinstance(function, Ref) and function._path:
            args = (Ref(function._name, function._path[:-1]), *args)
            function, options = str(function._path[-1]), {"self": args[0], **options}
        elif not isinstance(function, str):
            function = _public_name(function) or function
        if isinstance(function, Ref) or not (isinstance(function, str) or callable(function)):
            raise WorkbenchError(f"steps.{name}: give a function, such as wb.attribute, not {function!r}.")
        step = _bound(Step(name, function, options), args, earlier)
        steps, types = self._steps | {name: step}, dict[str, str]()
        for each in steps.values():  # a replaced step has to suit the later ones
            types[each.name] = (
                validation.check_step(each, types, self._sweeps)
                if each is step or name in self._steps
                else self._types[each.name]
            )
        self._steps, self._types = steps, types
        return self._follow(name)

    def run(
        self,
        *,
        cache: str | os.PathLike[str] | None = None,
        data: str | os.PathLike[str] | None = None,
        device: str | None = None,
    ) -> "Run":
        """Run the steps that are not in `cache`, by default `WORKBENCH_CACHE` or else `.workbench-cache`.

        Input files are also looked for in the folder `data`. `device` replaces the device of every step.
        """
        from workbench.pipelines.planning import Plan
        from workbench.pipelines.runner import run_plan

        return run_plan(Plan(self, cache=cache, data=data, device=device))

    def _copy(self) -> "Pipeline":
        """As it is now, for a run to remember while the user goes on adding steps."""
        same = copy.copy(self)
        same._sweeps = dict(self._sweeps)
        return same

    def _points(self) -> list[dict[str, Any]]:
        """Every combination of the sweeps. The first sweep changes slowest."""
        return [
            dict(zip(self._sweeps, row, strict=True)) for row in itertools.product(*self._sweeps.values())
        ]

    def _follow(self, dotted: str) -> Ref:
        """The stand-in for a step, or for a part of it such as `found.circuit`."""
        name, *parts = dotted.split(".")
        ref = Ref(name, parts=2 if self._types.get(name) == "Halves" else 0)
        for part in parts:
            ref = ref[int(part) if part.isdecimal() else part]
        return ref

    def _reported(self) -> list[str]:
        if not self._steps:
            raise WorkbenchError("steps: there are none. Add at least one.")
        used = {name for step in self._steps.values() for name in step.inputs}
        swept = {ref._name for step in self._steps.values() for ref in step.refs if ref._swept}
        for name in self._sweeps.keys() - swept:
            raise WorkbenchError(f'sweep.{name}: no step uses it. In a recipe, write "${name}" as a value.')
        for name in self._report or ():
            if name.partition(".")[0] not in self._steps:
                validation.unknown("report", "step", name, self._steps)
            validation.type_of(self._follow(name), self._types, "report")
        return list(dict.fromkeys(self._report or [name for name in self._steps if name not in used]))

    def __repr__(self) -> str:
        sweeps = [f"sweep {name}: {values}" for name, values in self._sweeps.items()]
        steps = [
            f"{step.name} = {getattr(step.function, '__name__', step.function)}({', '.join(step.inputs)})"
            for step in self._steps.values()
        ]
        return "\n  ".join([f"Pipeline {self._title}".strip(), *sweeps, *steps])


def check_tolerance(tolerance: Any) -> None:
    for value in tolerance.values() if isinstance(tolerance, Mapping) else [tolerance]:
        if isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0:
            raise WorkbenchError(
                f"tolerance: expected a share of a figure's size, such as 0.01, not {value!r}."
            )


def _public_name(function: Any) -> str | None:
    name, module = getattr(function, "__name__", None), getattr(function, "__module__", None) or ""
    return name if name in workbench.__all__ and module.split(".")[0] == "workbench" else None


def _bound(step: Step, args: tuple[Any, ...], earlier: dict[str, str]) -> Step:
    """Name the positional arguments. One that is needed and not given is the earlier step of its name."""
    signature = validation.signature_of(step, earlier)
    if signature is None:
        own = args[1:] if isinstance(step.function, str) else args
        return Step(step.name, step.function, dict(enumerate(own)) | step.arguments)
    named = dict(zip(signature.positional, args, strict=False))
    if len(args) > len(named) or named.keys() & step.arguments.keys() - {"self"}:
        raise WorkbenchError(
            f"steps.{step.name}: {step.function} takes {', '.join(signature.positional)} by position, each "
            "once. Give its other options by name."
        )
    implied = {name: Ref(name) for name in signature.required if name in earlier}
    return Step(step.name, step.function, implied | named | step.arguments)
