"""How two results differ, figure by figure, and whether a finding comes out the same when it is rerun."""

import fnmatch
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from workbench.errors import WorkbenchError
from workbench.findings.record import read_record
from workbench.options import WorkFolder
from workbench.pipelines.pipeline import TOLERANCE, check_tolerance
from workbench.pipelines.planning import Plan
from workbench.pipelines.recipe import read_recipe
from workbench.pipelines.results import Measure, Run, measures
from workbench.pipelines.runner import run_plan
from workbench.result import Columns, Result, result
from workbench.results.intervals import Estimate
from workbench.results.records import load_result
from workbench.runtime import ranks
from workbench.show.page import Block, Details, Heading, Picture, Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ROUNDING = 1e-6  # figures this close agree, however small they are
_LISTED = 25
_SHORT = 200  # rows
_EDITS, _UNSET = "active edits", "not set"


@result("comparison", "Comparison")
class Comparison(Result):
    """A row for each figure: an estimate, a number, an array, a column, or the rows that a table has.

    `difference` is the largest gap as a share of the figure's size. `a` and `b` are the values at `where`,
    the place of that gap. `changes` lists what differs in how the two were made.

    `to_frame()` has columns figure, where, a, b, difference, tolerance and agrees.
    """

    names: tuple[str, str]
    table: pd.DataFrame
    changes: pd.DataFrame

    _schema = (
        Columns("table", keys="figure where", measures="a b difference tolerance agrees"),
        Columns("changes", keys="item a b"),
    )

    @property
    def agrees(self) -> bool:
        """Whether every figure is within its tolerance."""
        return bool(self.table["agrees"].all())

    def plot(self) -> "Figure":
        """The largest differences, each against its tolerance."""
        from workbench.show.charts import BLUE, INK, ORANGE, dots, legend, name_rows, subplots

        worst = self._judged().sort_values("difference", ascending=False, kind="stable").head(_LISTED)
        figure, axes = subplots(size=(7, 1 + 0.22 * len(worst)))
        gaps = worst["difference"].clip(upper=10)
        dots(axes, gaps.where(worst["agrees"]), BLUE, "agrees")
        dots(axes, gaps.mask(worst["agrees"]), ORANGE, "differs", "x")
        dots(axes, worst["tolerance"], INK, "tolerance", "|")
        name_rows(axes, worst["figure"], "difference, as a share of the figure's size", zero=False, limit=48)
        axes.set_xscale("symlog", linthresh=ROUNDING)
        axes.set_xlim(-0.3 * ROUNDING, 20)
        legend(figure)
        return figure

    def _edit_lines(self) -> list[str]:
        lines = super()._edit_lines()
        for item, *sides in self._edits().head(_LISTED).itertuples(index=False):
            a, b = ("no edit" if side == _UNSET else side for side in sides)
            step = item.removesuffix(_EDITS).removesuffix(".")
            lines.append(
                f"The edits differ{step and f' in {step}'}: A was measured inside {a}, and B inside {b}."
            )
        return lines

    def _edits(self) -> pd.DataFrame:
        return self.changes.loc[[item.endswith(_EDITS) for item in self.changes["item"]]]

    def _lines(self) -> list[str]:
        judged, (a, b) = self._judged(), self.names
        count = (
            f"All {len(judged):,}" if self.agrees else f"{int(judged['agrees'].sum()):,} of {len(judged):,}"
        )
        lines = [f"{count} figures agree within their tolerance between {a} (A) and {b} (B)."]
        if len(rest := self.table.drop(judged.index)):
            close = int((rest["difference"] <= TOLERANCE).sum())
            lines.append(
                f"{len(rest):,} more have no limit, so they are not judged. {close:,} of them are within "
                f"{TOLERANCE:.0%}."
            )
        return lines

    def _opening(self) -> list[Block]:
        """A page travels, so it names two folders without the way to them."""
        a, b = (Path(name).name or name for name in self.names)
        return Result._opening(replace(self, names=(a, b)))

    def _judged(self) -> pd.DataFrame:
        return self.table[np.isfinite(self.table["tolerance"])]

    def summary(self) -> str:
        """What differs in the making, the figures that differ, some that agree, and the verdict."""
        lines = [
            f"Made differently: {row.item}: A {row.a}, B {row.b}"
            for row in self.changes.drop(self._edits().index).head(_LISTED).itertuples()
        ]
        for agrees, rows in self._judged().groupby("agrees"):
            lines += [_sentence(row) for row in rows.head(10 if agrees else _LISTED).itertuples()]
            if (more := len(rows) - (10 if agrees else _LISTED)) > 0:
                lines.append(f"... and {more:,} more that {'agree' if agrees else 'differ'}")
        return "\n".join([*self._edit_lines(), *lines, *self._lines(), *self._note_lines()])

    def _blocks(self) -> list[Block]:
        differing = self.table[~self.table["agrees"]]
        blocks: list[Block] = [Picture(self.plot(), "The largest differences.")]
        if len(self.changes):
            blocks += [Heading("Made differently"), Table(self.changes)]
        if len(differing):
            blocks += [Heading("Figures that differ"), Table(differing, limit=200)]
        return [*blocks, Details("Figures that agree", [Table(self.table[self.table["agrees"]], limit=500)])]


def compare(
    a: Result | str | os.PathLike[str],
    b: Result | str | os.PathLike[str],
    *,
    tolerance: float | Mapping[str, float] = TOLERANCE,
) -> Comparison:
    """How two results or findings differ, in their figures and in how they were made. Loads no model.

    `tolerance` is a share of each figure's size: one number, or one for each pattern such as `"atoms.*"`,
    of which the last that matches applies.
    """
    check_tolerance(tolerance)
    names = [
        str(side) if isinstance(side, str | os.PathLike) else f"the {n} result"
        for n, side in (("first", a), ("second", b))
    ]
    first, second = (load_result(side) if isinstance(side, str | os.PathLike) else side for side in (a, b))
    if not isinstance(first, Result) or not isinstance(second, Result):
        raise WorkbenchError("Give two results, or the folders in which they were saved.")
    ours, theirs = dict(measures(first)), dict(measures(second))
    if not ours.keys() & theirs.keys():
        raise WorkbenchError(
            f"A {first.kind} and a {second.kind} have no figure in common. Compare like with like."
        )
    rules = tolerance if isinstance(tolerance, Mapping) else {"*": tolerance}
    rows = []
    for name in ours | theirs:
        matching = [
            share
            for pattern, share in rules.items()
            if fnmatch.fnmatchcase(name, pattern.replace("[", "[[]"))
        ]
        allowed = float(matching[-1] if matching else TOLERANCE)
        where, x, y, difference = _gap(ours.get(name), theirs.get(name))
        rows.append((name, where, x, y, difference, allowed, bool(difference <= allowed)))
    if all(np.isinf(row[5]) for row in rows):
        raise WorkbenchError("The tolerance puts no limit on any figure, so nothing is checked. Lower it.")
    made = [dict(_making(side)) for side in (first, second)]
    changes = [(key, *(side.get(key, _UNSET) for side in made)) for key in made[0] | made[1]]
    # Release 0.1 had a shorter hash of the weights, which says nothing beside the present one.
    changes = [row for row in changes if not row[0].endswith("weights") or {*map(len, row[1:])} != {16, 32}]
    return Comparison(
        provenance={"options": {"tolerance": dict(rules)}},
        names=(names[0], names[1]),
        table=pd.DataFrame(rows, columns=["figure", "where", "a", "b", "difference", "tolerance", "agrees"]),
        changes=pd.DataFrame([row for row in changes if row[1] != row[2]], columns=["item", "a", "b"]),
    )


def _gap(a: Measure | None, b: Measure | None) -> tuple[str, float, float, float]:
    """Where two figures are furthest apart, their values there, and that gap as a share of their size."""
    if a is None or b is None or type(a) is not type(b):
        where = "only in B" if a is None else "only in A" if b is None else "of different kinds"
        return where, np.nan, np.nan, np.inf
    if isinstance(a, pd.Index) and isinstance(b, pd.Index):
        shared, either = len(a.intersection(b)), len(a.union(b))
        if len(a) == len(b) == 1:
            return (
                " against ".join(dict.fromkeys(str(side[0])[:40] for side in (a, b))),
                np.nan,
                np.nan,
                1.0 - shared,
            )
        return f"{shared:,} in both", len(a), len(b), 1 - shared / either if either else 0.0
    labels: Any = None
    x: Any = a
    y: Any = b
    if isinstance(a, Estimate) and isinstance(b, Estimate):
        labels, (x, y) = ("", "low end", "high end"), ([e.value, e.low, e.high] for e in (a, b))
    elif isinstance(a, pd.Series) and isinstance(b, pd.Series):
        x, y = a.align(b, join="inner")
        labels = x.index
        if not len(x) and len(a) + len(b):
            return "no row in both", np.nan, np.nan, np.inf
    x, y = np.asarray(x, dtype=float), np.asarray(y, dtype=float)
    if x.shape != y.shape:
        return f"shapes {list(x.shape)} and {list(y.shape)}", np.nan, np.nan, np.inf
    if not x.size:
        return "empty", np.nan, np.nan, 0.0
    with np.errstate(invalid="ignore"):
        gaps = np.nan_to_num(np.abs(x - y), nan=np.inf, posinf=np.inf).ravel()
    gaps[((x == y) | (np.isnan(x) & np.isnan(y))).ravel()] = 0
    sizes = np.maximum(*(np.nan_to_num(np.abs(side), posinf=0).ravel() for side in (x, y)))
    if (
        isinstance(a, pd.Series) and len(sizes) <= _SHORT and sizes.any()
    ):  # its rows may differ in their units
        sizes = np.maximum(sizes, np.quantile(sizes[sizes > 0], 0.5, method="lower"))
    else:
        sizes[:] = sizes.max()
    with np.errstate(divide="ignore", invalid="ignore"):
        shares = np.where(gaps <= ROUNDING, 0, gaps / sizes)
    difference, at = shares.max(), int(shares.argmax())
    if isinstance(a, Estimate) and shares[0] >= difference / 10:
        at = 0
    index = str([int(n) for n in np.unravel_index(at, x.shape)]) if x.ndim else ""
    place = index if labels is None else labels[at]
    return place, float(x.flat[at]), float(y.flat[at]), float(difference)


def _making(found: Result) -> Iterator[tuple[str, str]]:
    """How it was made, and how each result in it was."""
    records = {"": found.provenance}
    for name, one in found._held().items():
        records[f"{name}."] = one.provenance | {"versions": {}}
    for name, record in records.items():
        if edits := record.get("edits"):
            yield name + _EDITS, "; ".join(f"{edit['description']} ({edit['digest']})" for edit in edits)
        yield from _settings(
            {key: item for key, item in record.items() if key not in ("plan", "edits")}, name
        )


def _settings(value: Any, name: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _settings(item, f"{name}{key}.")
    else:
        yield name[:-1], (value if isinstance(value, str) else json.dumps(value, default=str))[:80]


def _sentence(row: Any) -> str:
    where = f" ({row.where})" if row.where else ""
    values = "" if np.isnan(row.a) and np.isnan(row.b) else f": A {row.a:z.5g}, B {row.b:z.5g}"
    gap = f"; {row.difference:.2%} apart, {row.tolerance:.2%} allowed" if 0 < row.difference < np.inf else ""
    return f"{'agrees ' if row.agrees else 'DIFFERS'}  {row.figure}{where}{values}{gap}"


def check(
    folder: str | os.PathLike[str],
    *,
    data: str | os.PathLike[str] | None = None,
    device: str | None = None,
    tolerance: float | Mapping[str, float] | None = None,
    cache: WorkFolder = None,
) -> Comparison:
    """Rerun a finding's recipe with the model revisions that it used, and compare every figure.

    `data` is a folder with the inputs that the finding does not hold. `tolerance` replaces the recipe's own.
    Every step is computed afresh unless you name a `cache`, with which a long check can resume.
    """
    place = Path(folder).expanduser()
    record, published, pipeline = read_record(place), load_result(place), read_recipe(place)
    check_tolerance(allowed := pipeline._tolerance if tolerance is None else tolerance)
    with tempfile.TemporaryDirectory(prefix="workbench-check-") as scratch:
        steps = cache or ranks.broadcast(scratch)
        plan = Plan(
            pipeline, cache=steps, data=data, device=device, commits=record["revisions"], anywhere=True
        )
        files = {os.path.normpath(name): file.path for name, file in plan.files.items()}
        notes = tuple(
            f"{name} is not the file that the finding was made from."
            for name, digest in record["inputs"].items()
            if digest and name in files and plan.cache.path_hash(files[name]) != digest
        )
        again = run_plan(plan)._main()
        ranks.barrier()
    if isinstance(published, Run) and isinstance(again, Run) and len(published.points) == len(again.points):
        again = replace(again, points=published.points)  # swept files have new names in the finding
    found = compare(published, again, tolerance=allowed)
    table = found.table.copy()  # a figure that a later release adds is no claim of the finding
    table.loc[table["where"] == "only in B", ["tolerance", "agrees"]] = float("inf"), True
    return replace(found, table=table, names=(str(folder), "its rerun"), notes=notes)
