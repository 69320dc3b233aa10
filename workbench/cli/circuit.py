"""`workbench circuit`."""

import runpy
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

import workbench as wb
from workbench.cli import common
from workbench.errors import WorkbenchError


def command(
    pairs: Annotated[
        Path, typer.Argument(help="CSV, TSV, JSON or JSON Lines: clean, corrupted, answer, wrong.")
    ],
    model: common.ModelName,
    out: common.OptionalOut = None,
    test: Annotated[
        Path | None, typer.Option(help="Pairs to check on. Default: a random half of PAIRS.")
    ] = None,
    contrast: common.Contrast = None,
    clean: common.PairColumn = None,
    corrupted: common.PairColumn = None,
    answer: common.PairColumn = None,
    wrong: common.PairColumn = None,
    group: common.PairColumn = None,
    metric: Annotated[
        str, typer.Option(help="logit-diff, log-odds, prob-diff, kl, or your own as FILE.py:FUNCTION.")
    ] = "logit-diff",
    replacement: Annotated[str, typer.Option(help="counterfactual, mean or zero.")] = "counterfactual",
    unequal: Annotated[
        str, typer.Option(help="Pairs of unequal token length: align, drop or error.")
    ] = "align",
    restore_spaces: Annotated[bool, typer.Option(help="Give a word answer its leading space.")] = True,
    method: common.Method = "eap-ig",
    steps: common.Steps = None,
    faithfulness: common.Faithfulness = 0.8,
    edges: common.EdgeCount = None,
    bos: common.Bos = None,
    show_tokens: common.ShowTokens = False,
    batch_size: common.BatchSize = None,
    seed: common.Seed = 0,
    device: common.Device = None,
    device_map: common.DeviceMap = None,
    dtype: common.Dtype = "float32",
    revision: common.Revision = None,
    dry_run: common.DryRun = False,
    overwrite: common.Overwrite = False,
) -> None:
    """Find the circuit of any behaviour, and check it on held-out pairs."""
    folder = None if show_tokens or dry_run else common.check_out(out, overwrite)
    columns = {"clean": clean, "corrupted": corrupted, "answer": answer, "wrong": wrong, "group": group}
    fit, held_out = (
        path and wb.read_pairs(path, restore_spaces=restore_spaces, **columns) for path in (pairs, test)
    )
    chosen = _metric(metric)

    from workbench.edges.find import check_search
    from workbench.edges.planning import plan_circuit
    from workbench.edges.sizes import extents
    from workbench.models.loading import outline_model
    from workbench.models.pairs import encode_pairs

    check_search(method, faithfulness, edges)
    loading: dict[str, Any] = {
        "device": device,
        "device_map": device_map,
        "dtype": dtype,
        "revision": revision,
    }
    outline = outline_model(model, **loading)
    with warnings.catch_warnings(action=None if folder is None else "ignore"):  # the analysis will warn
        encoded = encode_pairs(outline, fit, bos=bos, unequal=unequal)
        parts = [encoded]
        if held_out is not None:
            parts.append(encode_pairs(outline, held_out, bos=bos, unequal=unequal))
    if show_tokens:
        common.print_tokens(encoded)
        return
    ranking: dict[str, Any] = {"method": method, "steps": steps, "batch_size": batch_size}
    plans = [
        plan_circuit(outline, extents(part, replacement), part.groups, **ranking)
        for part in (encoded.split(seed) if held_out is None else parts)
    ]
    common.check_plan(max(plans, key=lambda plan: plan.total(outline.device)), dry_run)
    if folder is None:
        return
    reading: dict[str, Any] = {"replacement": replacement, "bos": bos, "unequal": unequal}
    with common.resuming(folder):
        result = wb.find_circuit(
            wb.load_model(model, **loading),
            fit,
            test=held_out,
            contrast=contrast,
            faithfulness=faithfulness,
            n_edges=edges,
            metric=chosen,
            **reading,
            seed=seed,
            **ranking,
        )
        common.finish(result, folder, overwrite)


def _metric(option: str) -> Any:
    path, _, name = option.rpartition(":")
    if option.endswith(".py"):
        raise WorkbenchError(f"Name the function too, as in --metric {option}:my_metric.")
    if not path.endswith(".py"):
        return option
    if not Path(path).is_file():
        raise WorkbenchError(f"The metric's file {path} does not exist. Check the path.")
    sys.path.insert(0, str(Path(path).resolve().parent))  # as when Python runs the file itself
    function = runpy.run_path(path).get(name)
    if not callable(function):
        raise WorkbenchError(f"{path} has no function {name!r}. Define {name}(logits, batch) in it.")
    return function
