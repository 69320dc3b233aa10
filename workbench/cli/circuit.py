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
from workbench.options import LoadOptions, PairOptions, SearchOptions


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
    replacement: Annotated[
        str, typer.Option(help="counterfactual, mean or zero.")
    ] = SearchOptions.replacement,
    unequal: Annotated[
        str, typer.Option(help="Pairs of unequal token length: align, drop or error.")
    ] = PairOptions.unequal,
    restore_spaces: Annotated[bool, typer.Option(help="Give a word answer its leading space.")] = True,
    sentences: Annotated[
        bool, typer.Option("--sentences", help="Each pair is two whole sentences, with no answers.")
    ] = False,
    chat: common.Chat = False,
    system: common.System = None,
    prefill: common.Prefill = None,
    method: common.Method = SearchOptions.method,
    steps: common.Steps = None,
    faithfulness: common.Faithfulness = SearchOptions.faithfulness,
    edges: common.EdgeCount = None,
    bos: common.Bos = None,
    show_tokens: common.ShowTokens = False,
    batch_size: common.BatchSize = None,
    seed: common.Seed = 0,
    device: common.Device = None,
    device_map: common.DeviceMap = None,
    dtype: common.Dtype = LoadOptions.dtype,
    revision: common.Revision = None,
    dry_run: common.DryRun = False,
    overwrite: common.Overwrite = False,
) -> None:
    """Find the circuit of any behaviour, and check it on held-out pairs."""
    options, loading = SearchOptions.of(locals(), n_edges=edges), LoadOptions.of(locals())
    folder = None if show_tokens or dry_run else common.check_out(out, overwrite)
    reading: dict[str, Any] = {"clean": clean, "corrupted": corrupted, "answer": answer, "wrong": wrong}
    reading |= {"group": group, "restore_spaces": restore_spaces, "sentences": sentences}
    wrapping = common.chat_option(chat, system, prefill)
    fit, held_out = (path and wb.read_pairs(path, chat=wrapping, **reading) for path in (pairs, test))
    chosen = _metric(metric)

    from workbench.edges.engine.setup import encode, plan_search

    outline = common.outline_of(model, loading)
    if show_tokens:
        common.print_tokens(encode(outline, fit, options.encoding))
        return
    with warnings.catch_warnings(action=None if dry_run else "ignore"):  # the analysis will warn
        plan = plan_search(outline, fit, held_out, options)
    common.check_plan(plan, dry_run)
    if folder is None:
        return
    with common.resuming(folder):
        loaded, keywords = wb.load_model(model, **loading.keywords()), options.keywords(wb.find_circuit)
        result = wb.find_circuit(loaded, fit, test=held_out, contrast=contrast, metric=chosen, **keywords)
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
