"""Reports as lists of blocks: one offline HTML file, and its figures and tables. All text is escaped."""

import base64
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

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
    """A paragraph that is set apart. By default, it is a warning that the reader should not miss."""

    text: str
    role: Literal["conclusion", "caveat", "note", "remark"] = "note"  # from the most room to the least


@dataclass(frozen=True)
class Terms:
    definitions: dict[str, str]


@dataclass(frozen=True)
class Code:
    """Text to copy."""

    text: str
    language: str = "python"


@dataclass(frozen=True)
class Table:
    frame: pd.DataFrame
    caption: str = ""
    limit: int = 40  # rows; the rest are folded


@dataclass(frozen=True)
class Picture:
    figure: "Figure"
    caption: str = ""
    raster: bool = False  # for dense images, which are large as SVG
    _files: dict[str, bytes] = field(default_factory=dict, init=False, repr=False, compare=False)

    def file(self, file_type: str) -> bytes:
        """The figure as a file, rendered once for the page, the notebook and the folder."""
        from workbench.show.charts import render

        if file_type not in self._files:
            self._files[file_type] = render(self.figure, file_type)
        return self._files[file_type]

    def labels(self) -> dict[str, list[str]]:
        from workbench.show.charts import labels

        return labels(self.figure)

    @property
    def alt(self) -> str:
        """What the figure shows, for a reader who cannot see it."""
        named = [
            f"{part}: {'; '.join(texts[:8])}{' and more' * (len(texts) > 8)}."
            for part, texts in self.labels().items()
            if texts
        ]
        return " ".join(["A chart.", *named, self.caption]).strip()


@dataclass(frozen=True, kw_only=True)
class Diagram(Picture):
    """A layered graph that the reader can explore. `figure` stands in wherever scripts do not run.

    `nodes` has the columns name, short (for tight spaces), row, column, band and fill. Complete paths lead
    from its first node's row to its last's. `edges`, strongest first, has source and target (places in
    `nodes`, the target in a higher row) and port (one of `ports`, or empty), and may have score, low, high
    and note. The view opens on the first `count` edges.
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


Block = str | Heading | Note | Terms | Code | Table | Picture | Highlight | Details

MAX_PAGE_BYTES = 3_000_000
_TABLE_ROWS = (2000, 500, 100, 0)  # to fold away in each table: the most that leave the page within its size


def render_page(title: str, blocks: Sequence[Block], *, whole: bool = True) -> str:
    """A complete document or, with `whole=False`, a fragment for a notebook cell, which folds no rows."""
    tables = [id(block) for block in flatten(blocks) if isinstance(block, Table)]
    given = {"title": title, "blocks": blocks, "whole": whole, "policy": diagram.policy()}
    for folded in _TABLE_ROWS if whole else (0,):
        page = _template().render(given, folded=folded, number=lambda table: tables.index(id(table)))
        if len(page.encode(errors="replace")) < MAX_PAGE_BYTES:
            break
    return page


LOADING = 'wb.load_result(".")'
OPENING = (
    "The saved result opens with no model and no data. Start Python in the folder that holds this page:",
    Code(f"import workbench as wb\n\nprint({LOADING})"),
)


def ending(models: Mapping[str, str | None], rerun: Sequence[Block]) -> list[Block]:
    """How a whole page ends: how to get the tool, the `models` with their revisions, and how to `rerun`."""
    named = [name + (f" (revision {revision})" if revision else "") for name, revision in models.items()]
    return [
        Heading("Run it yourself", level=1),
        "The circuit-workbench package made this page. With Python 3.11 or later, install it from inside a "
        "copy of its repository, which the page's author can give you:",
        Code("pip install .", "sh"),
        *([f"Computing it again needs the weights of {' and '.join(named)}."] if named else []),
        *rerun,
    ]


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


MAX_ROWS = 5000
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n]")


def flatten(blocks: Sequence[Block]) -> Iterator[Block]:
    """Every block in reading order, with the title of a folded part as a heading."""
    for block in blocks:
        if isinstance(block, Details):
            yield from (Heading(block.title, level=3), *flatten(block.blocks))
        else:
            yield block


def write_figures(blocks: Sequence[Block], folder: Path) -> None:
    for name, picture in _named(blocks, Picture):
        folder.mkdir(exist_ok=True)
        for file_type in ("svg", "pdf", "png"):
            (folder / f"{name}.{file_type}").write_bytes(picture.file(file_type))


def write_tables(blocks: Sequence[Block], main: dict[str, pd.DataFrame], folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for name, frame in [*main.items(), *((name, table.frame) for name, table in _named(blocks, Table))]:
        cut = f"-first-{MAX_ROWS}-rows" if len(frame) > MAX_ROWS else ""
        write_csv(frame.head(MAX_ROWS), folder / f"{name}{cut}.csv")


def write_csv(frame: pd.DataFrame, file: Path) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe. The mark tells it to read UTF-8."""

    def as_text(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str | os.PathLike) and _FORMULA.match(str(cell)) else cell

    safe = frame.rename(columns=as_text)
    for at, dtype in enumerate(frame.dtypes):
        if dtype.kind not in "biuf":
            safe.isetitem(at, frame.iloc[:, at].astype(object).map(as_text))
    safe.to_csv(file, index=False, encoding="utf-8-sig", errors="replace", lineterminator="\r\n")


def _named(blocks: Sequence[Block], kind: type) -> Iterator[tuple[str, Any]]:
    """Blocks of one kind, each named by its number in `figures()` or `frames()` and by its heading."""
    heading, number = "", 0
    for block in flatten(blocks):
        if isinstance(block, Heading):
            heading = block.text
        elif isinstance(block, kind):
            words = re.findall(r"[a-z0-9]+", re.sub(r"^\d+\. ", "", heading.lower()))[:6]
            yield "-".join([f"{number:02}", *words])[:60], block
            number += 1
