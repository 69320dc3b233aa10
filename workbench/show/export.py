"""A report's figures as SVG, PDF and PNG files, and its tables as CSV."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.show.page import Block, Details, Heading, Picture, Table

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
            words = re.findall(r"[a-z0-9]+", heading.lower())[:6]
            yield "-".join([f"{number:02}", *words])[:60], block
            number += 1
