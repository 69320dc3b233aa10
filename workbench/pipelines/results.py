"""What running a pipeline gives: the reported steps' values, their figures, and a table of its sweeps."""

import dataclasses
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pandas as pd

from workbench.base.lineage import origin_of, set_origin
from workbench.errors import WorkbenchError, suggest
from workbench.inputs.pairs import Pairs
from workbench.pipelines import cache
from workbench.pipelines.packing import Packed, UnstorableError, pack, unpack
from workbench.result import HEADLINE_ROWS, Columns, Result, labelled, result
from workbench.results.intervals import Estimate
from workbench.results.records import Record
from workbench.show.page import LOADING, Block, Code, Details, Heading, Note, Picture, Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from workbench.pipelines.runner import Runner

Measure: TypeAlias = Estimate | float | np.ndarray | pd.Series | pd.Index

_PLAIN = Columns("", unjudged="seconds")


def measures(
    value: Any, name: str = "", owner: Result | None = None, key: Any = None
) -> Iterator[tuple[str, Measure]]:
    """Named numbers, arrays and columns. A table also gives the labels of its rows, as an index.

    `value` lies under `key` somewhere in the result `owner`. Text counts only in a step's own value, where
    it is the answer and not the wording of one.
    """
    if isinstance(value, Packed):
        value = unpack(value)
        value = value.double().numpy() if hasattr(value, "detach") else value
        value = value.to_frame() if isinstance(value, Pairs) else value
    if isinstance(value, Estimate):
        yield name, value
    elif isinstance(value, bool | int | float):
        yield name, float(value)
    elif owner is not None and owner.kind == "run" and (value is None or isinstance(value, str)):
        yield name, pd.Index([repr(value)])
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        yield name, value
    elif isinstance(value, pd.DataFrame | pd.Series):
        columns = None if owner is None else owner._declared(key)
        table = columns.numbers(value) if columns and isinstance(value, pd.DataFrame) else _plain(value)
        yield _join(name, "rows"), table.index
        yield from ((_join(name, column), cells) for column, cells in table.items())
    elif isinstance(value, list | tuple) and value and all(isinstance(item, int | float) for item in value):
        yield name, np.array(value, dtype=float)
    else:
        if isinstance(value, Result):
            owner = value
        elif isinstance(value, Record) and owner is not None and owner.kind == "run":
            owner = None
        for part, item in _parts(value):
            yield from measures(item, _join(name, part), owner, part)


def headline(value: Any, name: str = "") -> Iterator[tuple[str, Estimate | float]]:
    """A result's main figures, or a step's own numbers if they are few."""
    value = unpack(value)
    if (
        hasattr(value, "tolist")
        and not isinstance(value, pd.Series)
        and len(value.reshape(-1)) <= HEADLINE_ROWS
    ):
        value = value.tolist()
    if isinstance(value, Estimate | bool | int | float):
        yield name, value if isinstance(value, Estimate) else float(value)
    elif isinstance(value, dict) or (isinstance(value, list | tuple) and len(value) <= HEADLINE_ROWS):
        for key, item in _parts(value):
            yield from headline(item, _join(name, key))
    elif isinstance(value, pd.DataFrame | pd.Series):
        yield from headline(_PLAIN.cells(_plain(value.head(HEADLINE_ROWS))), name)
    elif isinstance(value, Result):
        yield from headline(value._headline(), name)
    elif isinstance(value, Record):
        yield from headline({key: item for key, item in _parts(value) if isinstance(item, Estimate)}, name)


def _plain(table: pd.DataFrame | pd.Series) -> pd.DataFrame:
    """The numbers of a table that nothing declares. Its text and its index name the rows."""
    table = table.to_frame("value") if isinstance(table, pd.Series) else table
    index = table.index
    words = [list(map(str, cells)) for _, cells in table.items() if cells.dtype.kind not in "biuf"]
    if index.name or index.dtype.kind != "i":
        words.append([f"{index.name} {item}" if index.name else str(item) for item in index])
    return labelled(table[_PLAIN.undeclared(table)], words)


def _parts(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(enumerate(value))
    if isinstance(value, Result):
        return list(value._measured().items())
    if isinstance(value, Record):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return []


def _join(name: str, key: Any) -> str:
    return ".".join(part for part in (name, str(key)) if part)


_PANELS = 8
_CAPTION = "Lines are 95% intervals. A hollow point has no bounded one."


@dataclass(frozen=True)
class Made:
    """The origin of a run or, with `step`, of that step's value in combination `at`.

    `unsaved` has the reported steps whose values the result format cannot hold.
    """

    runner: "Runner"
    step: str | None = None
    at: int = 0
    unsaved: tuple[str, ...] = ()


@result("run", "Run")
class Run(Result):
    """`run["scores"]` is a step's value. Under a sweep, say which: `run.get("scores", seed=1)`.

    A saved run keeps the reported steps. `points` has the swept values of each combination.
    """

    name: str
    about: str
    points: list[dict[str, Any]]
    values: list[dict[str, Any]]

    def __getitem__(self, step: str) -> Any:
        return self.get(step)

    def get(self, step: str, /, **swept: Any) -> Any:
        """A step's value, in the combination that has these swept values."""
        made = origin_of(self)
        runner = made.runner if isinstance(made, Made) else None
        known = (runner.plan.steps[0] if runner else {}) | self.values[0]
        if step not in known:
            raise WorkbenchError(
                f"This run has no step {step!r}. It has {', '.join(known)}.{suggest(step, known)}"
            )
        matches = [
            at
            for at, point in enumerate(self.points)
            if all(k in point and point[k] == v for k, v in swept.items())
        ]
        distinct = {runner.settled[at][step.partition(".")[0]].key if runner else at for at in matches}
        if len(distinct) != 1:
            example = ", ".join(f"{name}={value!r}" for name, value in self.points[-1].items())
            raise WorkbenchError(
                f"{len(matches)} combinations match. Name one, as in run.get({step!r}, {example})."
            )
        at = matches[0]
        value = (
            unpack(self.values[at][step]) if step in self.values[at] or not runner else runner.value(at, step)
        )
        if runner and isinstance(value, Result):
            set_origin(value, Made(runner, step, at))
        return value

    @property
    def ran(self) -> list[str]:
        """The steps that this run computed and did not find in the cache."""
        made = origin_of(self)
        settled = made.runner.settled if isinstance(made, Made) else []
        return list(dict.fromkeys(name for steps in settled for name, step in steps.items() if step.ran))

    def to_frame(self) -> pd.DataFrame:
        """A row for each combination: its swept values, then each main figure with `_low` and `_high`."""
        rows = []
        for point, figures in zip(self.points, self._headlines(), strict=True):
            rows.append(row := dict(point))
            for name, figure in figures.items():
                column = f"{name} value" if name in point else name
                row |= figure.cells(column, f"{name}_") if isinstance(figure, Estimate) else {column: figure}
        return pd.DataFrame(rows)

    def plot(self) -> "Figure":
        """The first main figures, each across the combinations, with 95% intervals."""
        from workbench.show.charts import dots, literal, name_rows, panels, stacked

        found = self._headlines()
        names = list(dict.fromkeys(name for figures in found for name in figures))
        names = ([n for n in names if all(n in figures for figures in found)] or names)[:_PANELS]
        if not names:
            raise WorkbenchError("No reported step of this run has numbers to draw.")
        figure, grid = panels(len(names), 4, (1.9, min(0.9 + 0.28 * len(found), 9)), (3, 0), sharey=True)
        for axes, name in zip(grid, names, strict=True):
            dots(axes, stacked(figures.get(name, np.nan) for figures in found))
            name_rows(axes, map(_label, self._short_points()), "", zero=False, limit=80)
            axes.set_title(literal(name, 28), size=9)
            axes.locator_params(axis="x", nbins=2)
        return figure

    def _main(self) -> Result:
        """What a finding holds: the only reported result, or else the run."""
        only = list(self.values[0].values())
        return only[0] if not self.points[0] and len(only) == 1 and isinstance(only[0], Result) else self

    def _check_whole(self) -> None:
        if isinstance(made := origin_of(self), Made) and made.unsaved:
            raise WorkbenchError(
                f"The value of the step {made.unsaved[0]!r} cannot be saved. Have it return results, "
                "numbers, text, arrays, tensors or tables, or lists and dicts of them, or name the steps to "
                "keep with report=. Finished steps are cached."
            )

    def _write_extras(self, folder: Path) -> None:
        self._check_whole()

    def _short_points(self) -> list[dict[str, Any]]:
        """With each file or model under its last name, which exporting keeps, if that tells them apart."""
        short = [
            {name: v.rstrip("/").rpartition("/")[2] if isinstance(v, str) else v for name, v in point.items()}
            for point in self.points
        ]
        return short if len(set(map(_label, short))) == len(short) else self.points

    def _measured(self) -> dict[str, Any]:
        return {
            f"{step}[{_label(point)}]" if point else step: value
            for point, values in zip(self._short_points(), self.values, strict=True)
            for step, value in values.items()
        }

    def _held(self) -> dict[str, Result]:
        return {label: value for label, value in self._measured().items() if isinstance(value, Result)}

    def _headlines(self) -> list[dict[str, Estimate | float]]:
        return [dict(headline(values)) for values in self.values]

    def _heading(self) -> str:
        return self.name or self.title

    def _lines(self) -> list[str]:
        if self.points[0]:
            return [
                f"{len(self.points):,} combinations of {', '.join(self.points[0])}. Brackets are 95% "
                "intervals."
            ]
        return [f"{step}: {line}" for step, value in self.values[0].items() for line in _words(value)[:3]]

    def summary(self) -> str:
        """Each reported step's findings or, for a sweep, the first rows of its table."""
        if self.points[0]:
            parts = [
                f"{self._lines()[0]}\n{self._table().head(20).to_string(line_width=120, sparsify=False)}"
            ]
        else:
            parts = [
                f"[{step}]\n{v.summary() if isinstance(v, Result) else _words(v)[0]}"
                for step, v in self.values[0].items()
            ]
        return "\n\n".join([*self._edit_lines(), *parts, *self._note_lines()])

    def _conclusion(self) -> str:
        """That of the first reported result, in a sweep's first combination. Unchecked edges come last."""
        values, point = self.values[0], self._short_points()[0]
        results = [value for value in values.values() if isinstance(value, Result)]
        first = min(results, key=lambda one: one.kind in ("circuit", "edge-scores"), default=None)
        said = f"This run reports {', '.join(values) or 'no step'}." if first is None else first._conclusion()
        return f"{said[:-1]} ({_label(point)}, the first of {len(self.points):,})." if point else said

    def _opening(self) -> list[Block]:
        lines = self._lines() if self.points[0] else []
        return [
            *map(Note, self._edit_lines()),
            Note(self._conclusion(), "conclusion"),
            *lines,
            *map(Note, self.notes),
        ]

    def _report(self, about: str = "") -> list[Block]:
        return super()._report(about or self.about)

    def _blocks(self) -> list[Block]:
        blocks: list[Block] = []
        if self.points[0]:
            if (table := self._table()).size:
                blocks += [Picture(self.plot(), _CAPTION), Table(table.reset_index(), limit=200)]
            swept = zip(self._short_points(), self.values, strict=True)
            for point, step, value in [(p, *item) for p, values in swept for item in values.items()][:200]:
                title, words = (
                    (value.title, value._opening()) if isinstance(value, Result) else ("Value", _words(value))
                )
                blocks.append(Details(f"{title} with {_label(point)}", [*words, _called(step)]))
            return blocks
        for number, (step, stored) in enumerate(self.values[0].items(), 1):
            if isinstance(value := unpack(stored), Result):
                title, shown = value.title, [*value._opening(), *value._blocks()]
            elif isinstance(value, pd.Series | pd.DataFrame):
                title, shown = "Table", [Table(value.reset_index())]
            else:
                title, shown = "Value", [*_words(stored)]
            blocks += [Heading(f"{number}. {title}", level=1), _called(step)]
            for block in shown:  # in a run's folder, code finds its result under the step's name
                own = isinstance(block, Code) and block.text.replace(LOADING, f'{LOADING}["{step}"]')
                blocks.append(Code(own) if own else block)
        return blocks

    def _table(self) -> pd.DataFrame:
        """The comparison in words: a row for each combination or, if those are few, for each figure."""
        rows = [
            {name: format(v, "z.3g" if isinstance(v, Estimate) else "zg") for name, v in figures.items()}
            for figures in self._headlines()
        ]
        table, points = pd.DataFrame(rows).fillna(""), self._short_points()
        if len(points) <= 3 or len(table.columns) > 3 * len(points):
            return table.set_axis(list(map(_label, points))).T.rename_axis("figure")
        table = table.rename(columns={name: f"{name} value" for name in points[0]})
        return table.set_axis(pd.MultiIndex.from_frame(pd.DataFrame(points).astype(str)))


def gather(runner: "Runner") -> Run:
    plan, pipeline = runner.plan, runner.plan.pipeline
    values: list[dict[str, Any]] = [{} for _ in plan.points]
    unsaved = []
    for name in plan.reported:
        ref = pipeline._follow(name)
        for at, settled in enumerate(runner.settled):
            if settled[ref._name].entry.form == "value":
                with suppress(UnstorableError):
                    values[at][name] = pack(runner.resolved(at, ref))
        # A built-in last step that makes a store or a model is run for what it leaves in the cache.
        wanted = pipeline._report or callable(pipeline._steps[ref._name].function)
        if wanted and any(name not in kept for kept in values):
            unsaved.append(name)
    notes = tuple(
        f"The value of {name!r} cannot be saved or shown here: run.get({name!r}) has it." for name in unsaved
    )
    record = {"revisions": plan.commits, "plan": plan.key, "versions": cache.versions()}
    run = Run(
        provenance=record,
        notes=notes,
        name=pipeline._title,
        about=pipeline._about,
        points=plan.points,
        values=values,
    )
    set_origin(run, Made(runner, unsaved=tuple(unsaved)))
    return run


def _label(point: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in point.items())


def _called(step: str) -> Note:
    return Note(f'The recipe calls this "{step}".', "remark")


def _words(stored: Any) -> list[str]:
    return stored._lines() if isinstance(stored, Result) else [str(unpack(stored))[:2000]]
