"""Reports as lists of blocks, rendered to one offline HTML file. All text is escaped."""

import base64
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np
import pandas as pd

from workbench.show import diagram

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Heading:
    text: str
    level: int = 2  # 1 heads a whole result within a run


@dataclass(frozen=True)
class Note:
    """A caveat that the reader should not miss."""

    text: str


@dataclass(frozen=True)
class Table:
    frame: pd.DataFrame
    caption: str = ""
    limit: int = 40


@dataclass(frozen=True)
class Picture:
    figure: "Figure"
    caption: str = ""
    raster: bool = False  # for dense images, which are large as SVG
    _files: dict[str, bytes] = field(default_factory=dict, init=False, repr=False, compare=False)

    def file(self, file_type: str) -> bytes:
        """The figure as a file, rendered once for the page, the notebook and the folder."""
        from workbench.show.figures import render

        if file_type not in self._files:
            self._files[file_type] = render(self.figure, file_type)
        return self._files[file_type]


@dataclass(frozen=True, kw_only=True)
class Diagram(Picture):
    """A layered graph that the reader can explore. `figure` stands in wherever scripts do not run.

    `nodes` has the columns name, short (for tight spaces), row, column, band and fill. Complete paths lead
    from its first node to its last. `edges`, strongest first, has source and target (places in `nodes`, the
    target in a higher row) and port (one of `ports`, or empty), and may have score, low, high and note.
    The view opens on the first `count` edges.
    """

    nodes: pd.DataFrame
    edges: pd.DataFrame
    count: int
    total: int  # the number of edges that these were the strongest of
    ports: tuple[str, ...] = ()
    signs: tuple[str, str] = ("positive", "negative")


@dataclass(frozen=True)
class Highlight:
    """Tokens in a line, each shaded by a weight between 0 and 1."""

    tokens: Sequence[str]
    weights: Sequence[float]
    label: str = ""


@dataclass(frozen=True)
class Details:
    """Blocks that stay folded until the reader opens them."""

    title: str
    blocks: Sequence["Block"]


Block = str | Heading | Note | Table | Picture | Highlight | Details


def render_page(title: str, blocks: Sequence[Block], *, whole: bool = True) -> str:
    """A complete document or, with `whole=False`, a fragment for a notebook cell."""
    return _template().render(title=title, blocks=blocks, whole=whole, policy=diagram.policy())


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("workbench.show", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters: dict[str, Any] = {
        "kind": lambda block: type(block).__name__,
        "cell": _cell,
        "source": _source,
        "document": lambda block: diagram.document(block, environment),
        "height": diagram.height,
    }
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters.update(filters)
    environment.tests["numeric"] = lambda value: isinstance(value, int | float | np.number)
    return environment.get_template("page.html")


def _cell(value: Any) -> str:
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if value is None or (isinstance(value, float | np.floating) and math.isnan(value)):
        return "n/a"
    if isinstance(value, float | np.floating):
        size = abs(float(value))
        if size >= 1000:
            return f"{value:,.0f}"
        return f"{value:.3f}" if size == 0 or size >= 0.001 else f"{value:.1e}"
    return str(value)


def _source(picture: Picture) -> str:
    file_type, media = ("png", "image/png") if picture.raster else ("svg", "image/svg+xml")
    return f"data:{media};base64,{base64.b64encode(picture.file(file_type)).decode()}"
