"""`workbench run`."""

from pathlib import Path
from typing import Annotated

import typer

from workbench.cli import common

Data = Annotated[Path | None, typer.Option(help="A folder with the inputs that are not beside the recipe.")]
Cache = Annotated[Path | None, typer.Option(help="The step cache. Default: .workbench-cache.")]


def command(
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
    from workbench import ranks
    from workbench.pipelines.planning import Plan
    from workbench.pipelines.recipe import NAME, read_recipe
    from workbench.pipelines.record import current_summary
    from workbench.pipelines.runner import run_plan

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
