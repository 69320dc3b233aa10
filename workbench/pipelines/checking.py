"""Rerun a finding, and compare the outcome with what it says."""

import os
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from workbench import ranks
from workbench.loading import load_result
from workbench.options import WorkFolder
from workbench.pipelines.comparison import Comparison, compare
from workbench.pipelines.pipeline import check_tolerance
from workbench.pipelines.planning import Plan
from workbench.pipelines.recipe import read_recipe
from workbench.pipelines.record import read_record
from workbench.pipelines.run import Run
from workbench.pipelines.runner import run_plan


def check(
    folder: str | os.PathLike[str],
    *,
    data: str | os.PathLike[str] | None = None,
    device: str | None = None,
    tolerance: float | Mapping[str, float] | None = None,
    cache: WorkFolder = None,
) -> Comparison:
    """Rerun a finding's recipe with the model revisions that it used, and compare every figure.

    `data` is a folder with the inputs that the finding does not hold. `tolerance` replaces the recipe's own.
    Every step is computed afresh unless you name a `cache`, with which a long check can resume.
    """
    place = Path(folder).expanduser()
    record, published, pipeline = read_record(place), load_result(place), read_recipe(place)
    check_tolerance(allowed := pipeline._tolerance if tolerance is None else tolerance)
    with tempfile.TemporaryDirectory(prefix="workbench-check-") as scratch:
        steps = cache or ranks.broadcast(scratch)
        plan = Plan(
            pipeline, cache=steps, data=data, device=device, commits=record["revisions"], anywhere=True
        )
        files = {os.path.normpath(name): file.path for name, file in plan.files.items()}
        notes = tuple(
            f"{name} is not the file that the finding was made from."
            for name, digest in record["inputs"].items()
            if digest and name in files and plan.cache.path_hash(files[name]) != digest
        )
        again = run_plan(plan)._main()
        ranks.barrier()
    if isinstance(published, Run) and isinstance(again, Run) and len(published.points) == len(again.points):
        again = replace(again, points=published.points)  # swept files have new names in the finding
    found = compare(published, again, tolerance=allowed)
    table = found.table.copy()  # a figure that a later release adds is no claim of the finding
    table.loc[table["where"] == "only in B", ["tolerance", "agrees"]] = float("inf"), True
    return replace(found, table=table, names=(str(folder), "its rerun"), notes=notes)
