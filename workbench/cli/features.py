"""`workbench features`, `workbench transcoders` and `workbench graph`."""

import warnings
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

import workbench as wb
from workbench.cli import common
from workbench.errors import check_choice
from workbench.options import (
    FeatureMethod,
    GraphOptions,
    LoadOptions,
    MetricName,
    SearchOptions,
    TextOptions,
    TrainOptions,
)

Examples = Annotated[
    Path | None, typer.Option("--text", help="A text in which to find each feature's examples.")
]


def command(
    pairs: Annotated[
        Path, typer.Argument(help="CSV, TSV, JSON or JSON Lines: clean, corrupted, answer, wrong.")
    ],
    model: common.ModelName,
    out: common.OptionalOut = None,
    test: Annotated[
        Path | None, typer.Option(help="Pairs to check on. Default: a random half of PAIRS.")
    ] = None,
    dictionary: Annotated[
        list[Path] | None, typer.Option(help="An SAE's folder; repeat it for more. Default: MLP neurons.")
    ] = None,
    nodes: Annotated[
        int | None, typer.Option(min=1, help="Take this many top features instead of searching.")
    ] = None,
    faithfulness: common.Faithfulness = SearchOptions.faithfulness,
    method: Annotated[str, typer.Option(help="eap-ig, eap, relp, ig or guided-ig.")] = SearchOptions.method,
    steps: Annotated[
        int | None, typer.Option(min=1, help="Steps of eap-ig (default 5), or of the others (10).")
    ] = None,
    metric: Annotated[str, typer.Option(help="logit-diff, log-odds or prob-diff.")] = "logit-diff",
    text: Examples = None,
    clean: common.PairColumn = None,
    corrupted: common.PairColumn = None,
    answer: common.PairColumn = None,
    wrong: common.PairColumn = None,
    group: common.PairColumn = None,
    bos: common.Bos = None,
    batch_size: common.BatchSize = None,
    seed: common.Seed = 0,
    device: common.Device = None,
    device_map: common.DeviceMap = None,
    dtype: common.Dtype = LoadOptions.dtype,
    revision: common.Revision = None,
    dry_run: common.DryRun = False,
    overwrite: common.Overwrite = False,
) -> None:
    """Find the neurons or atoms that carry a behaviour, and check them on held-out pairs."""
    loading, options = LoadOptions.of(locals()), SearchOptions.of(locals(), method=SearchOptions.method)
    folder = None if dry_run else common.check_out(out, overwrite)
    columns: dict[str, Any] = {
        "clean": clean,
        "corrupted": corrupted,
        "answer": answer,
        "wrong": wrong,
        "group": group,
    }
    fit, held_out = (path and wb.read_pairs(path, **columns) for path in (pairs, test))
    dictionaries, texts = [wb.load_sae(path) for path in dictionary or ()], text and wb.read_corpus(text)
    check_choice("method", method, get_args(FeatureMethod))
    check_choice("metric", metric, [name for name in get_args(MetricName) if name != "kl"])

    from workbench.features.circuit import plan_features

    with warnings.catch_warnings(action=None if dry_run else "ignore"):  # the analysis will warn
        common.check_plan(
            plan_features(common.outline_of(model, loading), fit, held_out, dictionaries, options), dry_run
        )
    if folder is not None:
        keywords: dict[str, Any] = options.keywords(wb.find_feature_circuit) | {
            "method": method,
            "metric": metric,
        }
        keywords |= {"test": held_out, "dictionaries": dictionaries, "n_nodes": nodes, "texts": texts}
        with common.resuming(folder):
            result = wb.find_feature_circuit(wb.load_model(model, **loading.keywords()), fit, **keywords)
            common.finish(result, folder, overwrite)


def transcoders_command(
    text: Annotated[Path, typer.Argument(help="The text to train on.")],
    model: common.ModelName,
    out: common.OptionalOut = None,
    unit: Annotated[str | None, typer.Option(help="One document is a line, a paragraph or the file.")] = None,
    latents: Annotated[
        int | None, typer.Option(min=1, help="Features a layer. Default: 8 times the width.")
    ] = None,
    k: Annotated[int | None, typer.Option(min=1, help="Features active at a token. Default: 32.")] = None,
    steps: Annotated[int, typer.Option(min=1, help="Training steps.")] = TrainOptions.steps,
    batch_size: Annotated[int, typer.Option(min=1, help="Tokens a step.")] = TrainOptions.batch_size,
    context: Annotated[int | None, typer.Option(min=2, help="Tokens a window. Default: 128.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="Read no more of the text than this.")] = None,
    bos: common.Bos = None,
    seed: common.Seed = 0,
    device: common.Device = None,
    device_map: common.DeviceMap = None,
    dtype: common.Dtype = LoadOptions.dtype,
    revision: common.Revision = None,
    dry_run: common.DryRun = False,
    overwrite: common.Overwrite = False,
) -> None:
    """Train a transcoder for each layer, and measure them on held-out text."""
    loading, reading, options = LoadOptions.of(locals()), TextOptions.of(locals()), TrainOptions.of(locals())
    folder = None if dry_run else common.check_out(out, overwrite)

    from workbench.features.training import plan_text
    from workbench.runtime.checkpoints import remove_checkpoint
    from workbench.sae.train import STATE

    texts = wb.read_corpus(text, unit=unit)  # type: ignore[arg-type]
    common.check_plan(plan_text(common.outline_of(model, loading), texts, reading, options), dry_run)
    if folder is not None:
        keywords, kept = (
            options.keywords(wb.train_transcoders) | reading.keywords(),
            common.checkpoint_of(folder),
        )
        result = wb.train_transcoders(
            wb.load_model(model, **loading.keywords()), texts, checkpoint=kept, **keywords
        )
        common.finish(result, folder, overwrite)
        remove_checkpoint(kept, (STATE,))


def graph_command(
    prompt: Annotated[str, typer.Argument(help="The prompt to explain.")],
    model: common.ModelName,
    transcoders: Annotated[Path, typer.Option(help="Their folder: ours, circuit-tracer's or SAELens's.")],
    out: common.OptionalOut = None,
    node_threshold: Annotated[
        float, typer.Option(help="The share of influence in the nodes kept.")
    ] = GraphOptions.node_threshold,
    edge_threshold: Annotated[
        float, typer.Option(help="The share of influence in the edges kept.")
    ] = GraphOptions.edge_threshold,
    max_features: Annotated[
        int, typer.Option(min=1, help="The most features to trace back.")
    ] = GraphOptions.max_features,
    text: Examples = None,
    bos: common.Bos = None,
    seed: common.Seed = 0,
    device: common.Device = None,
    device_map: common.DeviceMap = None,
    dtype: common.Dtype = LoadOptions.dtype,
    revision: common.Revision = None,
    dry_run: common.DryRun = False,
    overwrite: common.Overwrite = False,
) -> None:
    """Draw the attribution graph of one prompt."""
    loading, options = LoadOptions.of(locals()), GraphOptions.of(locals())
    folder = None if dry_run else common.check_out(out, overwrite)

    from workbench.features.graph import plan_graph

    found, texts = wb.load_transcoders(transcoders), text and wb.read_corpus(text)
    outline = common.outline_of(model, loading)
    common.check_plan(plan_graph(outline, len(outline.encode(prompt, bos=bos)), found, max_features), dry_run)
    if folder is not None:
        loaded = wb.load_model(model, **loading.keywords())
        result = wb.attribution_graph(
            loaded, prompt, found, texts=texts, bos=bos, seed=seed, **options.keywords()
        )
        common.finish(result, folder, overwrite)
