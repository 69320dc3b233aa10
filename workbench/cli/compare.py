"""`workbench compare`."""

from pathlib import Path
from typing import Annotated

import typer

import workbench as wb
from workbench.cli import common
from workbench.cli.check import Saved, judge
from workbench.pipelines.pipeline import TOLERANCE

Folder = Annotated[Path, typer.Argument(help="A finding or a saved result.")]


def command(
    a: Folder,
    b: Folder,
    tolerance: Annotated[float, typer.Option(min=0, help="A share of each figure's size.")] = TOLERANCE,
    out: Saved = None,
    overwrite: common.Overwrite = False,
) -> None:
    """Show how two results differ, without a model. The exit status is as for check."""
    judge(lambda: wb.compare(a, b, tolerance=tolerance), out, overwrite)
