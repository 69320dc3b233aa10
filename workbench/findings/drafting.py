"""Work out the recipe of any result, and write it as TOML and as Python that uses only the public names."""

import inspect
import json
import math
import os
import re
import textwrap
import tomllib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import tomli_w

from workbench.base.lineage import INSIDE, Call, Held, Part, Unrecorded, freeze, origin_of
from workbench.errors import WorkbenchError
from workbench.findings.comparison import compare
from workbench.findings.copying import Inputs
from workbench.findings.record import read_record
from workbench.pipelines import validation
from workbench.pipelines.pipeline import TOLERANCE, Pipeline
from workbench.pipelines.planning import PLACEMENT, Places, at_point
from workbench.pipelines.recipe import NONE, REFERENCE, VERSION, read_recipe
from workbench.pipelines.results import Made
from workbench.pipelines.steps import HALVES, File, Python, Ref, Step, files_of, map_leaves
from workbench.pipelines.validation import RESERVED
from workbench.result import Result

_LONG = 10_000  # characters
_NAMES = {
    "split": "halves",
    "attribute": "scores",
    "rank_atoms": "ranking",
    "train_sae": "dictionary",
    "load_model": "model",
}


class Draft:
    """A recipe that holds plain values only. `text` is its author's own wording, if it had one."""

    def __init__(self, folder: Path, *, copy_inputs: bool) -> None:
        self.inputs = Inputs(folder, copy=copy_inputs)
        self.head: dict[str, Any] = {}
        self.sweeps: dict[str, list[Any]] = {}
        self.steps: dict[str, Step] = {}
        self.reported: list[str] = []
        self.commits: dict[str, str] = {}
        self.text: str | None = None
        self._taken = set(RESERVED)
        self._refs: dict[int, tuple[Ref, Any]] = {}  # with the object, so that its id is not used again

    @property
    def python(self) -> list[Python]:
        return [step.function for step in self.steps.values() if isinstance(step.function, Python)]

    def describe(self, result: Result) -> None:
        origin = origin_of(result)
        if isinstance(origin, Made):
            plan = origin.runner.plan
            pipeline = (
                plan.pipeline
                if origin.step is None
                else _part(plan.pipeline, origin.step, plan.points[origin.at])
            )
            self.inputs.used = {file.path: plan.cache.path_hash(file.path) for file in plan.files.values()}
            self._add_pipeline(pipeline, plan.places.folders, plan.commits)
        elif isinstance(origin, Part) and origin.call.function != "load_result":
            self.reported = self.head["report"] = [repr(self._portable(origin, "found"))[1:]]
        elif isinstance(origin, Call) and origin.function != "load_result":
            self.reported = [self._portable(origin, "result")._name]
        elif not (isinstance(origin, Call) and self._add_finding(origin, result)):
            lost = Unrecorded("a result whose call was not recorded, as after save() and load_result()")
            self.reported = [self._portable(lost, "result")._name]

    def shorten(self) -> bool:
        """Leave out the longest argument, like a value that a recipe cannot hold. False if all are short."""
        sizes = {
            (s.name, option): len(repr(v)) for s in self.steps.values() for option, v in s.arguments.items()
        }
        if max(sizes.values(), default=0) < _LONG:
            return False
        step, option = max(sizes, key=sizes.__getitem__)
        lost = Step(self._name(option), Python(f"an argument of {sizes[step, option]:,} characters"), {})
        self.steps[step].arguments[option] = Ref(lost.name)
        self.steps, self.text = {lost.name: lost} | self.steps, None
        return True

    def _add_finding(self, loading: Call, result: Result) -> bool:
        """A result that was loaded from a finding has that finding's recipe."""
        folder = loading.folder / os.path.expanduser(loading.arguments["path"])
        try:
            pipeline, commits = read_recipe(folder), read_record(folder)["revisions"]
            same = compare(folder, result, tolerance=0).agrees
        except WorkbenchError:
            return False
        if same:
            self._add_pipeline(pipeline, [folder], commits)
        return same

    def _add_pipeline(self, pipeline: Pipeline, folders: Sequence[Path], commits: dict[str, str]) -> None:
        self.inputs.needs, self.commits, self.text = dict(pipeline._needs), dict(commits), pipeline._text
        self.reported, places = pipeline._reported(), Places(folders, {}, strict=False)
        self.head = {"title": pipeline._title, "about": pipeline._about, "report": pipeline._report}
        self.head["tolerance"] = None if pipeline._tolerance == TOLERANCE else pipeline._tolerance
        self._taken |= set(pipeline._steps)
        files = files_of(
            places.locate(at_point(step, point))
            for point in pipeline._points()
            for step in pipeline._steps.values()
        )
        self.sweeps = map_leaves(
            lambda leaf: self._portable(files.get(leaf, leaf), "input"), pipeline._sweeps
        )
        for step in pipeline._steps.values():
            self._add(places.locate(step))

    def _add(self, step: Step) -> Ref:
        arguments = {
            option: map_leaves(lambda leaf, option=option: self._portable(leaf, option), value)  # type: ignore[misc]
            for option, value in step.arguments.items()
        }
        function: Any = step.function if isinstance(step.function, str | Python) else _python(step.function)
        self.steps[step.name] = Step(step.name, function, arguments)
        return Ref(step.name)

    def _portable(self, value: Any, role: Any) -> Any:
        """A plain value, or a reference to a step that makes it. `role` suggests that step's name."""
        if isinstance(value, File):
            return self.inputs.file(value)
        if isinstance(value, Part):
            return self._portable(value.call, "found")[value.key]
        if isinstance(value, Ref | bool | int | float | str | None):
            return value
        if isinstance(value, os.PathLike):
            return self.inputs.file(File(str(value), Path(value).absolute()))
        if not isinstance(value, Call | Held | Unrecorded):
            return map_leaves(lambda leaf: self._portable(leaf, role), freeze(value))
        key = id(value.value if isinstance(value, Held) else value)
        if key not in self._refs:
            usual = _NAMES.get(value.function) if isinstance(value, Call) and role != "result" else None
            name = self._name(usual or ("edit" if role == INSIDE else role))
            self._refs[key] = self._add(self._step(name, value)), value
        return self._refs[key][0]

    def _step(self, name: str, frozen: Call | Held | Unrecorded) -> Step:
        if isinstance(frozen, Unrecorded):
            return Step(name, Python(frozen.description), {})
        if isinstance(frozen, Held):
            if inspect.isfunction(frozen.value):
                return Step(name, replace(_python(frozen.value), called=False), {})
            lost = Step(name, Python(f"{type(frozen.value).__name__} from memory"), {})
            return self.inputs.saved(name, frozen.value) or lost
        for path, stamp in frozen.files.items():
            self.inputs.used[Path(os.path.abspath(frozen.folder / os.path.expanduser(path)))] = stamp
        written = [name for name, option in validation.options_of(frozen.function).items() if option.writes]
        arguments = {n: value for n, value in frozen.arguments.items() if n not in (*PLACEMENT, *written)}
        if frozen.revision and isinstance(source := arguments.get("source"), str):
            arguments["revision"] = self.commits[source] = frozen.revision
        return Places([frozen.folder], {}, strict=False).locate(Step(name, frozen.function, arguments))

    def _name(self, role: Any) -> str:
        stem = (
            role if isinstance(role, str) and re.fullmatch(r"[a-z_]+", role) and role != "self" else "input"
        )
        names = (f"{stem}_{number}" if number > 1 else stem for number in range(1, 10**6))
        self._taken.add(name := next(name for name in names if name not in self._taken))
        return name


def _part(pipeline: Pipeline, name: str, point: dict[str, Any]) -> Pipeline:
    """The pipeline of one step's value in one combination."""
    wanted = {name.partition(".")[0]}
    part = Pipeline(report=[name], tolerance=pipeline._tolerance, needs=pipeline._needs)
    for step in reversed(pipeline._steps.values()):
        wanted.update(step.inputs if step.name in wanted else ())
    part._types = pipeline._types
    part._steps = {key: at_point(step, point) for key, step in pipeline._steps.items() if key in wanted}
    return part


def _python(function: Any) -> Python:
    try:
        source = textwrap.dedent(inspect.getsource(function))
    except (OSError, TypeError):
        source = ""
    return Python(f"the function {getattr(function, '__name__', type(function).__name__)}", source)


_WIDTH = 100


def as_toml(draft: Draft) -> str:
    """The author's own text, comments included, wherever new file names are all that has changed."""

    def plain(leaf: Any) -> Any:
        if isinstance(leaf, Ref):
            halves = not leaf._swept and draft.steps[leaf._name].function == "split" and leaf._path
            return repr(Ref(leaf._name, (HALVES[int(leaf._path[0])], *leaf._path[1:])) if halves else leaf)
        if leaf is None:
            return NONE
        return leaf[0] + leaf if isinstance(leaf, str) and REFERENCE.fullmatch(leaf) else leaf

    def table(step: Step) -> dict[str, Any]:
        options = {str(name): map_leaves(plain, value) for name, value in step.arguments.items()}
        if isinstance(step.function, Python):
            return {"python": step.function.description} | {k: v for k, v in options.items() if k != "python"}
        owner = f"{options.pop('self')[1:]}." if "self" in options else ""
        return {"run": f"{owner}{step.function}"} | options

    head = {key: value for key, value in draft.head.items() if value or value == 0}
    rest = {key: value for key, value in (("needs", draft.inputs.needs), ("sweep", draft.sweeps)) if value}
    if draft.text is not None:
        text = draft.text
        for old, new in draft.inputs.renamed.items():
            for quoted in (json.dumps(old, ensure_ascii=False), f"'{old}'"):
                text = text.replace(quoted, json.dumps(new, ensure_ascii=False))
        if _same(text, rest, {name: table(step) for name, step in draft.steps.items()}):
            return text
    steps = {name: table(step) for name, step in draft.steps.items()}
    return tomli_w.dumps({"version": VERSION, **head, **rest, "steps": steps}, multiline_strings=False)


def _same(text: str, rest: dict[str, Any], steps: dict[str, dict[str, Any]]) -> bool:
    try:
        written = tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        return False
    return all(written.get(key) == rest.get(key) for key in ("needs", "sweep")) and all(
        steps[name][option] == value or option == "run" or str(value).startswith("@")
        for name, table in written["steps"].items()
        for option, value in table.items()
    )


def as_python(draft: Draft) -> str:
    """Plain calls that end by printing the findings. A sweep is run by its recipe."""
    if draft.sweeps and not draft.python:
        return 'run = wb.read_recipe("recipe.toml").run()\nprint(run.summary())'
    sources = dict.fromkeys(
        part.source.strip() + "\n\n" for part in draft.python if part.source.startswith("def ")
    )
    lines = [
        *sources,
        *(
            f"sweep_{name} = {_literal(values[0])}  # the first of the sweep"
            for name, values in draft.sweeps.items()
        ),
    ]
    lines += [_statement(step, draft) for step in draft.steps.values()]
    return "\n".join(lines)


def _statement(step: Step, draft: Draft) -> str:
    arguments = dict(step.arguments)
    if step.inside:
        del arguments[INSIDE]
        body = textwrap.indent(_statement(replace(step, arguments=arguments), draft), "    ")
        return f"with {', '.join(map(_literal, step.inside))}:\n{body}"
    if isinstance(step.function, Python):
        if not step.function.source.startswith("def "):
            return f"{step.name} = ...  # {' '.join(step.function.description.split())}"
        name, first = step.function.source[4:].partition("(")[0], [n for n in arguments if isinstance(n, int)]
        if not step.function.called:
            return f"{step.name} = {name}"
    elif "self" in arguments:
        name = f"{_literal(arguments.pop('self'))}.{step.function}"
        first = [n for n in arguments if isinstance(n, int)]
    else:
        name, first, signature = f"wb.{step.function}", [], validation.signature(str(step.function))
        for option in signature.positional if signature else ():
            if option not in arguments:
                break
            first.append(option)  # type: ignore[arg-type]
        source = arguments.get("source")
        if step.function == "load_model" and isinstance(source, str) and source in draft.commits:
            arguments.setdefault("revision", draft.commits[source])
    parts = [_literal(arguments.pop(option)) for option in first]
    parts += [f"{option}={_folded(value)}" for option, value in arguments.items()]
    line = f"{step.name} = {name}({', '.join(parts)})"
    return (
        line
        if len(line) <= _WIDTH
        else "\n    ".join([f"{step.name} = {name}(", *(f"{p}," for p in parts)]) + "\n)"
    )


def _folded(value: Any) -> str:
    """A long list or dict with an item a line."""
    if len(text := _literal(value)) < _WIDTH - 20 or not isinstance(value, list | tuple | dict):
        return text
    keys = [f"{_literal(key)}: " for key in value] if isinstance(value, dict) else [""] * len(value)
    items = map(_literal, value.values() if isinstance(value, dict) else value)
    lines = (f"        {key}{item},\n" for key, item in zip(keys, items, strict=True))
    return f"{text[0]}\n{''.join(lines)}    {text[-1]}"


def _literal(value: Any) -> str:
    if isinstance(value, Ref):
        path = (
            f".{p}" if isinstance(p, str) and p.isidentifier() else f"[{_literal(p)}]" for p in value._path
        )
        return ("sweep_" if value._swept else "") + value._name + "".join(path)
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    text = repr(value)
    return f'"{text[1:-1]}"' if isinstance(value, str) and '"' not in value and "'" not in value else text
