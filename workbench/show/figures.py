"""The look of every figure. Nothing here touches pyplot or the user's matplotlib settings."""

import io
import warnings
from typing import Any

import matplotlib as mpl
import matplotlib.figure
from matplotlib.rcsetup import cycler

from workbench.errors import check_choice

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
