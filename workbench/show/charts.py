"""The look of every figure, and the marks that results are drawn with. Nothing here touches pyplot."""

import io
import re
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib as mpl
import matplotlib.figure
import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.image import AxesImage
from matplotlib.rcsetup import cycler
from matplotlib.ticker import NullLocator
from numpy.typing import ArrayLike

from workbench.errors import check_choice
from workbench.results.intervals import Estimate, interval_columns

# Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, PINK, SKY, YELLOW = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#56B4E9", "#E69F00"
GREY, INK = "#8a8f98", "#1f2328"
PALETTE = (BLUE, ORANGE, GREEN, PINK, SKY, YELLOW)
DIVERGING = "RdBu"  # blue is positive, as in the circuit drawing

_STYLE: Any = {
    "axes.prop_cycle": cycler(color=PALETTE),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.edgecolor": GREY,
    "axes.labelsize": 9.5,
    "xtick.labelsize": 9,
    "ytick.labelsize": 9,
}
_SAVING: Any = {"svg.hashsalt": "workbench", "pdf.fonttype": 42}  # journals refuse the default Type 3 fonts
_METADATA: dict[str, Any] = {
    "svg": {"Date": None, "Creator": None},
    "pdf": {"CreationDate": None, "Creator": None, "Producer": None},
    "png": {"Software": None},
}


class Figure(matplotlib.figure.Figure):
    """A matplotlib figure that shows itself in a notebook. Save it with `savefig`."""

    def _repr_png_(self) -> bytes:
        return render(self, "png")


def subplots(
    rows: int = 1, columns: int = 1, *, size: tuple[float, float] = (7, 3.4), **options: Any
) -> tuple[Figure, Any]:
    with mpl.rc_context(_STYLE):
        figure = Figure(figsize=size, layout="constrained", facecolor="white")
        return figure, figure.subplots(rows, columns, **options)


def literal(text: object, limit: int = 40) -> str:
    """A user's text as a label: shortened, with control characters visible and `$x$` not read as maths."""
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))
    return (shown if len(shown) <= limit else shown[: limit - 1] + "…").replace("$", r"\$")


def render(figure: matplotlib.figure.Figure, file_type: str) -> bytes:
    """The figure as `svg`, `pdf` or `png`; the same figure always gives the same bytes."""
    check_choice("file type", file_type, tuple(_METADATA))
    buffer = io.BytesIO()
    before = [(axes, axes.get_position(original=True), axes.get_in_layout()) for axes in figure.axes]
    with mpl.rc_context(_SAVING), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        figure.savefig(buffer, format=file_type, dpi=110, metadata=_METADATA[file_type])
    for axes, position, laid_out in before:  # a layout starts from where the last one left the axes
        axes.set_position(position)
        axes.set_in_layout(laid_out)
    return buffer.getvalue()


def labels(figure: matplotlib.figure.Figure) -> dict[str, list[str]]:
    """The words that a figure shows, each once, by what they name."""
    axes, legends = figure.axes, [*figure.legends, *filter(None, (a.get_legend() for a in figure.axes))]
    found = {
        "Panels": [one.get_title(place) for one in axes for place in ("left", "center")],
        "Across": [figure.get_supxlabel(), *(one.get_xlabel() for one in axes)],
        "Up": [figure.get_supylabel(), *(one.get_ylabel() for one in axes)],
        "Rows": [tick.get_text() for one in axes if one.axison for tick in one.get_yticklabels()],
        "Series": [text.get_text() for one in legends for text in one.get_texts()],
    }
    worded = {part: filter(re.compile(r"(?<![\\\w])[^\W\d]").search, texts) for part, texts in found.items()}
    return {part: list(dict.fromkeys(" ".join(t.split()) for t in texts)) for part, texts in worded.items()}


_LINE = 0.14  # inches that a row's label needs


def spans(table: pd.DataFrame, name: str, prefix: str | None = None) -> Float[np.ndarray, "3 row"]:
    """A column with the ends of its intervals, NaN if it has none. A mark takes this, or plain values."""
    ends = table.reindex(columns=interval_columns(name, prefix)[1:])
    return np.vstack([table[name].to_numpy(float), ends.to_numpy(float).T])


def stacked(found: Iterable[Estimate | float]) -> Float[np.ndarray, "3 row"]:
    """`spans`, for estimates and plain numbers."""
    cells = [(e.value, e.low, e.high) if isinstance(e, Estimate) else (e, np.nan, np.nan) for e in found]
    return np.reshape(cells, (-1, 3)).T


def dots(
    axes: Axes,
    values: ArrayLike,
    colour: str = BLUE,
    label: str | None = None,
    marker: str = "o",
    *,
    shift: float = 0.0,
) -> None:
    """A point on each row, on the line of its interval. It is hollow if it has no bounded one."""
    value, low, high = _three(values)
    at, bounded = np.arange(len(value)) + shift, np.isfinite(low) & np.isfinite(high)
    axes.hlines(at[bounded], low[bounded], high[bounded], color=colour, lw=1.3)
    for chosen, fill in ((bounded, "full"), (~bounded, "none")):
        if chosen.any():
            size = 11 if marker == "|" else 4.5
            axes.plot(value[chosen], at[chosen], marker, color=colour, ms=size, fillstyle=fill, label=label)


def bars(axes: Axes, values: ArrayLike, colour: str | Sequence[str] = BLUE, **style: Any) -> None:
    """A bar on each row, with the line of its interval."""
    value, low, high = _three(values)
    axes.barh(range(len(value)), value, color=colour, height=0.7, **style)
    axes.hlines(range(len(value)), low, high, color=INK, lw=1)


def name_rows(
    axes: Axes, names: Iterable[object], label: str, title: str = "", *, zero: bool = True, limit: int = 40
) -> None:
    """Frame `dots` or `bars`, with the first row on top."""
    shown = [literal(name, limit) for name in names]
    axes.set_yticks(range(len(shown)), shown)
    axes.set(xlabel=literal(label, 120), ylim=(max(len(shown), 1) - 0.4, -0.6), axisbelow=True)
    axes.set_title(literal(title, 60), size=10)
    axes.grid(axis="y", color="#eef0f2")
    if zero:
        axes.axvline(0, color=GREY, lw=0.8, zorder=1)


def band(
    axes: Axes,
    x: ArrayLike,
    values: ArrayLike,
    colour: str = BLUE,
    label: str | None = None,
    style: str = "o-",
) -> None:
    """A curve in the band of its intervals."""
    value, low, high = _three(values)
    axes.fill_between(np.asarray(x, dtype=float), low, high, color=colour, alpha=0.18, lw=0)
    axes.plot(x, value, style, color=colour, ms=3.5, label=label)


def count_axis(axes: Axes, counts: Iterable[int]) -> None:
    """A logarithmic axis with a plain number at each count."""
    if counts := [count for count in counts if count > 0]:
        axes.set_xscale("log")
        axes.set_xticks(counts, [f"{count:,}" for count in counts])
        axes.xaxis.set_minor_locator(NullLocator())


def heatmap(
    axes: Axes,
    values: pd.DataFrame | np.ndarray,
    top: float | None,
    *,
    signed: bool = False,
    spec: str = "",
    turn: int = 0,
    **style: Any,
) -> AxesImage:
    """Colours from zero to `top`, or either side of zero. With `spec`, the numbers are written in.

    A table's labels name the rows and columns, and those of the columns `turn` by so many degrees.
    """
    cells, bottom = np.asarray(values, dtype=float), -top if signed and top else 0
    colours = DIVERGING if signed else "Blues"
    image = axes.imshow(cells, cmap=colours, vmin=bottom, vmax=top, aspect="auto", **style)
    if isinstance(values, pd.DataFrame):
        room = axes.bbox.height / axes.figure.dpi / _LINE
        down = range(0, len(cells), 1 + int(len(cells) / room))
        across = range(0, cells.shape[1], 1 + cells.shape[1] // (49 if turn else 18))
        axes.set_yticks(down, [literal(values.index[at], 32) for at in down])
        names = [literal(values.columns[at], 24) for at in across]
        axes.set_xticks(across, names, rotation=turn, ha="right" if turn % 90 else "center")
    for row, column in np.argwhere(~np.isnan(cells)) if spec else ():
        ink = "white" if abs(cells[row, column]) > 0.6 * image.get_clim()[1] else INK
        axes.text(column, row, format(cells[row, column], spec), ha="center", va="center", size=8, color=ink)
    return image


def panels(
    count: int,
    columns: int,
    size: tuple[float, float],
    margin: tuple[float, float] = (0, 0),
    **options: Any,
) -> tuple[Figure, list[Axes]]:
    """`count` panels of one `size`, up to `columns` abreast. `margin` is room for what they share."""
    columns = min(columns, count)
    rows = -(-count // columns)
    whole = (margin[0] + size[0] * columns, margin[1] + size[1] * rows)
    figure, grid = subplots(rows, columns, size=whole, squeeze=False, **options)
    for axes in grid.flat[count:]:
        axes.remove()
    return figure, list(grid.flat[:count])


def legend(owner: Figure | Axes, columns: int = 4, **style: Any) -> None:
    """Each label of a figure or a panel once, by default above it."""
    whole = isinstance(owner, Figure)
    marks: dict[str, Any] = {}
    for axes in owner.axes if isinstance(owner, Figure) else [owner]:
        for mark, label in zip(*axes.get_legend_handles_labels(), strict=True):
            marks.setdefault(label, mark)
    above = {"loc": "outside upper center"} if whole else {"loc": "lower left", "bbox_to_anchor": (0, 1)}
    style = {"frameon": False, "fontsize": 9 if whole else 8.5, "columnspacing": 1} | above | style
    if marks:
        owner.legend(list(marks.values()), list(marks), ncols=columns, **style)


def _three(values: ArrayLike) -> Float[np.ndarray, "3 row"]:
    found = np.asarray(values, dtype=float)
    return found if found.ndim == 2 else np.vstack([found, np.full((2, len(found)), np.nan)])
