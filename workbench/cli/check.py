"""`workbench check`."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import workbench as wb
from workbench.cli import common
from workbench.cli.run import Data
from workbench.errors import WorkbenchError

if TYPE_CHECKING:
    from workbench.pipelines.comparison import Comparison

Saved = Annotated[Path | None, typer.Option("--out", help="Save the comparison of every figure here.")]


def command(
    folder: Annotated[Path, typer.Argument(help="A finding: what export() or --out wrote.")],
    data: Data = None,
    tolerance: Annotated[
        float | None, typer.Option(min=0, help="A share of each figure's size. Default: the recipe's.")
    ] = None,
    cache: Annotated[
        Path | None, typer.Option(help="A step cache, so that a long check can resume. Default: none.")
    ] = None,
    device: common.Device = None,
    out: Saved = None,
    overwrite: common.Overwrite = False,
) -> None:
    """Rerun a finding. The exit status is 0 if its figures agree, 1 if some differ, and 2 on an error."""
    judge(
        lambda: wb.check(folder, data=data, device=device, tolerance=tolerance, cache=cache), out, overwrite
    )


def judge(compare: Callable[[], "Comparison"], out: Path | None, overwrite: bool) -> None:
    """Exit as `diff` does, so that a script can tell a disagreement from a failure."""
    try:
        if out is not None:
            common.check_out(out, overwrite)
        comparison = compare()
        print(comparison.summary())
        if out is not None:
            print(f"Report: {comparison.save(out, overwrite=overwrite) / 'report.html'}")
    except WorkbenchError as error:
        print(f"Error: {error}", file=sys.stderr)
        raise SystemExit(2) from None
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        raise SystemExit(2) from None
    raise SystemExit(0 if comparison.agrees else 1)
