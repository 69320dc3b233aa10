"""`workbench run`, `check` and `compare`."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import workbench as wb
from workbench.cli import common
from workbench.errors import WorkbenchError
from workbench.pipelines.pipeline import TOLERANCE

if TYPE_CHECKING:
    from workbench.findings.comparison import Comparison

Data = Annotated[Path | None, typer.Option(help="A folder with the inputs that are not beside the recipe.")]
Cache = Annotated[Path | None, typer.Option(help="The step cache. Default: .workbench-cache.")]


def run_command(
    recipe: Annotated[Path, typer.Argument(help="A TOML recipe, or a finding's folder.")],
    out: Annotated[
        Path | None, typer.Option(help="The finding's folder. Default: runs/NAME-KEY, new after any change.")
    ] = None,
    cache: Cache = None,
    data: Data = None,
    device: common.Device = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the recipe and its files, and stop.")
    ] = False,
    overwrite: common.Overwrite = False,
) -> None:
    """Run the steps of a recipe that are not cached, and write its finding."""
    from workbench.findings.record import current_summary
    from workbench.pipelines.planning import Plan
    from workbench.pipelines.recipe import NAME, read_recipe
    from workbench.pipelines.runner import run_plan
    from workbench.runtime import ranks

    pipeline = read_recipe(recipe)
    plan = Plan(pipeline, cache=cache, data=data, device=device)
    if dry_run:
        print(f"{pipeline}\nThe recipe is valid. It has {len(plan.points):,} combination(s) of its sweeps.")
        return
    source = recipe.resolve()
    name = source.parent.name if source.name == NAME else source.stem
    folder = out or Path("runs", f"{name}-{plan.key[:8]}")
    if (summary := ranks.broadcast(ranks.on_main(lambda: current_summary(folder, plan.key)))) is not None:
        print(f"Nothing has changed.\n{summary}\nReport: {folder / 'report.html'}")
        return
    common.check_out(folder, overwrite)
    common.finish(run_plan(plan, lambda line: print(line, flush=True)), folder, overwrite)


Saved = Annotated[Path | None, typer.Option("--out", help="Save the comparison of every figure here.")]


def check_command(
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


Folder = Annotated[Path, typer.Argument(help="A finding or a saved result.")]


def compare_command(
    a: Folder,
    b: Folder,
    tolerance: Annotated[float, typer.Option(min=0, help="A share of each figure's size.")] = TOLERANCE,
    out: Saved = None,
    overwrite: common.Overwrite = False,
) -> None:
    """Show how two results differ, without a model. The exit status is as for check."""
    judge(lambda: wb.compare(a, b, tolerance=tolerance), out, overwrite)
