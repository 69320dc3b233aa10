"""A bound for each error of a stream from those before it, after DistMatch (arXiv 2606.00690)."""

import math
import os
from bisect import insort
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from numpy.lib.stride_tricks import sliding_window_view

from workbench.base.hashing import digest
from workbench.base.progress import progress
from workbench.errors import WorkbenchError, check_count
from workbench.inputs.columns import checked, read_columns
from workbench.inputs.tables import column_key, is_blank
from workbench.options import Count, Natural, Share, TableSource, check_share
from workbench.result import Columns, Result, result
from workbench.results.intervals import POSITIVE, SHARE, Estimate, mean_interval, share_interval
from workbench.results.provenance import provenance
from workbench.show import charts
from workbench.show.charts import BLUE, GREEN, GREY, ORANGE, Figure
from workbench.show.page import Block, Picture, Table

MAX_ERRORS, MAX_WINDOW = 50_000, 1000
_TREES, _HORIZON = 5, 5000  # an anchor takes windows for so many steps
_ANCHOR_CHANCE = 0.2  # that a window without a leaf starts one, which makes the trees differ
_METHODS = {
    "": ("matched windows", BLUE),
    "split_": ("split conformal", ORANGE),
    "rolling_": ("last window", GREEN),
}
Windows = Float[np.ndarray, "step window"]  # each in ascending order
Ends = Float[np.ndarray, "step 2"]


def error_bounds(
    errors: TableSource,
    *,
    coverage: Share = 0.9,
    window: Count = 100,
    distance: Share = 0.1,
    column: str = "error",
    seed: Natural = 0,
) -> "ErrorBounds":
    """For each of `errors` in turn, a range from the earlier ones alone that holds it with chance `coverage`.

    The last `window` errors are matched with earlier windows within this Kolmogorov-Smirnov `distance` of one
    anchor, and the errors that followed those give the range. `errors` is a list, or a table with this
    `column` and perhaps a column `kind`, by which coverage is also reported. The first `window` errors get no
    bound.
    """
    for name, share in (("coverage", coverage), ("distance", distance)):
        check_share(name, share)
    check_count("window", window, 2)
    check_count("seed", seed, 0)
    if window > MAX_WINDOW:
        raise WorkbenchError(f"A window of {window:,} is over the limit of {MAX_WINDOW:,}. Lower it.")
    if coverage > (most := (window - 1) / (window + 1)):
        raise WorkbenchError(
            f"A window of {window:,} allows a coverage of up to {most:.3g}. Widen it, or ask for less."
        )
    is_table = isinstance(errors, str | os.PathLike | Mapping | pd.DataFrame)
    if not is_table and np.ndim(errors := errors.tolist() if hasattr(errors, "tolist") else errors) != 1:
        raise WorkbenchError("errors has to be one list of numbers, in their order, or a table. Flatten it.")
    table, notes = read_columns(errors if is_table else {column: errors}, [column])
    if len(table) > MAX_ERRORS:
        raise WorkbenchError(
            f"{len(table):,} errors are over the limit of {MAX_ERRORS:,}. Give a part of the stream."
        )
    if len(table) < 2 * window:
        raise WorkbenchError(
            f"There are too few rows: {len(table)} errors, and it takes two windows of {window}. Give more, "
            "or lower window."
        )
    if (cells := checked(table[column])).dtype != float:
        raise WorkbenchError(f"The errors are text, such as {cells.iloc[0][:30]!r}. Give numbers.")
    values = cells.to_numpy()
    windows, following = np.sort(sliding_window_view(values[:-1], window)), values[window:]
    rolling = windows[:, _ranks(window, coverage)]
    trees = [
        _from_leaves(
            _leaves(windows, distance, np.random.default_rng([seed, tree])),
            following,
            rolling,
            window,
            coverage,
        )
        for tree in progress(range(_TREES), "Matching windows", unit="tree")
    ]
    split = _from_leaves(np.zeros(len(values), int), values, np.zeros((len(values), 2)), window, coverage)[
        window:
    ]
    frame = pd.DataFrame({"step": range(len(values)), "error": values})
    for start, ends in zip(_METHODS, (np.mean(trees, 0), split, rolling), strict=True):
        frame[[f"{start}low", f"{start}high"]] = np.pad(ends, ((window, 0), (0, 0)), constant_values=np.nan)
    for name in (name for name in table if column_key(name) == "kind"):
        frame["kind"] = ["none given" if is_blank(cell) else str(cell).strip() for cell in table[name]]
    options = {"coverage": coverage, "window": window, "distance": distance}
    return ErrorBounds(
        provenance=provenance({}, data=digest(values.tolist()), options=options, seed=seed),
        notes=tuple(notes),
        table=frame,
        **_judged(frame[window:], window, coverage),
    )


def _ranks(count: int, coverage: float) -> list[int]:
    """The places among `count` sorted errors between which a new one of their kind falls often enough."""
    outside = math.floor((count + 1) * (1 - coverage) / 2 + 1e-9)
    return [outside - 1, count - outside]


def ks_distance(windows: Windows, anchor: Float[np.ndarray, " window"]) -> Float[np.ndarray, " step"]:
    """The largest gap between the distribution functions. It lies at or just before a window's own value."""
    order = np.arange(len(anchor))
    over = (order + 1 - anchor.searchsorted(windows, "right")).max(1)
    return np.maximum(over, (anchor.searchsorted(windows, "left") - order).max(1)) / len(anchor)


def _leaves(windows: Windows, distance: float, rng: np.random.Generator) -> Int[np.ndarray, " step"]:
    """Each anchor splits off the later windows that are near it, and the rest go on to the next."""
    leaves = np.full(len(windows), -1)
    for anchor in np.flatnonzero(rng.random(len(windows)) < _ANCHOR_CHANCE):
        if leaves[anchor] < 0:
            free = anchor + np.flatnonzero(leaves[anchor : anchor + _HORIZON] < 0)
            leaves[free[ks_distance(windows[free], windows[anchor]) <= distance + 1e-9]] = anchor
    return leaves


def _from_leaves(
    leaves: np.ndarray, errors: np.ndarray, otherwise: Ends, least: int, coverage: float
) -> Ends:
    """Each step's range from the earlier errors of its leaf, once there are `least`."""
    ends, seen = otherwise.copy(), dict[int, list[float]]()
    for step in np.flatnonzero(leaves >= 0):
        if len(own := seen.setdefault(leaves[step], [])) >= least:
            ends[step] = [own[at] for at in _ranks(len(own), coverage)]
        insort(own, errors[step])
    return ends


def _covered(table: pd.DataFrame, start: str) -> pd.Series:
    return table["error"].between(table[f"{start}low"], table[f"{start}high"])


def _coverage(covered: np.ndarray, runs: np.ndarray) -> Estimate:
    """Over runs, and never narrower than if every step stood alone."""
    over_runs, alone = mean_interval(covered, runs, SHARE), share_interval(covered)
    return Estimate(
        alone.value,
        float(np.minimum(over_runs.low, alone.low)),
        float(np.maximum(over_runs.high, alone.high)),
    )


def _judged(table: pd.DataFrame, window: int, coverage: float) -> dict[str, Any]:
    """Neighbouring steps share their bounds, so intervals count runs of half a window."""
    runs, rows, scores = (table["step"] // (window // 2)).to_numpy(), [], {}
    kinds = {"all": np.ones(len(table), bool)}
    kinds |= {
        f"kind {name}" if name == "all" else name: (table["kind"] == name).to_numpy()
        for name in table.get("kind", pd.Series()).unique()
    }
    for start, (method, _) in _METHODS.items():
        low, high, error = (table[name].to_numpy() for name in (f"{start}low", f"{start}high", "error"))
        scores[start] = high - low + 2 / (1 - coverage) * ((low - error).clip(0) + (error - high).clip(0))
        for kind, own in kinds.items():
            rows.append(
                {"kind": kind, "method": method}
                | _coverage(_covered(table, start).to_numpy()[own], runs[own]).cells("coverage", "")
                | mean_interval((high - low)[own], runs[own], POSITIVE).cells("width")
                | mean_interval(scores[start][own], runs[own], POSITIVE).cells("score")
            )
    estimates = {
        "coverage": Estimate.from_row(rows[0], "coverage", ""),
        "width": Estimate.from_row(rows[0], "width"),
    }
    estimates |= {
        f"lead {start[:-1]}": mean_interval(scores[start] - scores[""], runs) for start in list(_METHODS)[1:]
    }
    return {"by_kind": pd.DataFrame(rows), "estimates": estimates}


@result("error-bounds", "Error bounds")
class ErrorBounds(Result):
    """`to_frame()` has each `error` with its `low` and `high`, and those of two controls.

    `split_` is split conformal on all earlier errors, and `rolling_` on the last window. `by_kind` has each
    method's coverage, width and interval score. A `lead` in `estimates` is a control's score less ours.
    """

    table: pd.DataFrame
    by_kind: pd.DataFrame
    estimates: dict[str, Estimate]

    _schema = (
        Columns(
            "table", keys="step", measures="error low high split_low split_high rolling_low rolling_high"
        ),
        Columns("by_kind", keys="kind method", main="coverage", measures="width score"),
    )

    def plot(self) -> Figure:
        """The errors in their bounds, and each method's coverage and width over time."""
        options, table = self.provenance["options"], self.table.dropna(subset="low")
        figure, (top, middle, bottom) = charts.subplots(
            3, 1, size=(8, 6), sharex=True, height_ratios=(3, 2, 2)
        )
        every = slice(None, None, 1 + len(self.table) // 2000)
        top.fill_between(
            *(table[name][every] for name in ("step", "low", "high")), color=BLUE, alpha=0.25, lw=0
        )
        top.plot(self.table["step"][every], self.table["error"][every], ".", color="#57606a", ms=2)
        for start, (label, colour) in _METHODS.items():
            recent = _covered(table, start).rolling(2 * options["window"], options["window"] // 2).mean()
            for axes, line in ((middle, recent), (bottom, table[f"{start}high"] - table[f"{start}low"])):
                axes.plot(
                    table["step"][every],
                    line[every],
                    color=colour,
                    lw=1.2,
                    label=label,
                    zorder=2 + (not start),
                )
        middle.axhline(options["coverage"], color=GREY, lw=0.8)
        top.set_ylabel("error")
        middle.set_ylabel("recent coverage")
        bottom.set(xlabel="step", ylabel="width", ylim=(0, None))
        charts.legend(figure)
        return figure

    def _conclusion(self) -> str:
        return (
            f"Bounds that aim at {100 * self.provenance['options']['coverage']:g}% hold "
            f"{self.estimates['coverage']:.1%} of {self.table['low'].count():,} errors, each from those "
            f"before it, at a mean width of {self.estimates['width']:.3g}."
        )

    def _caveat(self) -> str:
        own = self.by_kind[self.by_kind["method"] == _METHODS[""][0]]
        if len(short := own["kind"][own["high"] < self.provenance["options"]["coverage"]]):
            return f"The coverage falls short of its aim for: {', '.join(short)}."
        return "The bounds have no guarantee, and lag for up to a window after a change."

    def _lines(self) -> list[str]:
        lines = [self._conclusion()]
        for start, (name, _) in list(_METHODS.items())[1:]:
            lead = self.estimates[f"lead {start[:-1]}"]
            verdict = "beat" if lead.low > 0 else "lose to" if lead.high < 0 else "are not shown to beat"
            lines.append(
                f"They {verdict} the control “{name}”: its interval score less theirs is {lead:.3g}."
            )
        return [*lines, self._caveat()]

    def _blocks(self) -> list[Block]:
        columns = ["kind", "method", "coverage", "low", "high", "width", "score"]
        return [Picture(self.plot(), "Recent coverage is over two windows."), Table(self.by_kind[columns])]
