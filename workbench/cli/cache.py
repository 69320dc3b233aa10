"""`workbench cache`, and the options of every command that reads text."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import workbench as wb
from workbench.cli.common import (
    Bos,
    Device,
    DeviceMap,
    DryRun,
    Dtype,
    ModelName,
    Out,
    Overwrite,
    Revision,
    check_plan,
    checkpoint_of,
    outline_of,
)
from workbench.options import CacheOptions, LoadOptions
from workbench.runtime import ranks

if TYPE_CHECKING:
    from workbench.inputs.corpus import Corpus

Text = Annotated[
    str | None,
    typer.Option(
        "--text",
        help="A text, CSV, JSON Lines or Parquet file, a folder, or hf:owner/name[:subset:split]. "
        "Default: a small built-in sample of model-written English.",
    ),
]
Column = Annotated[str | None, typer.Option(help="The column of a table that holds the text.")]
Unit = Annotated[str | None, typer.Option(help="A document in a text file: line, paragraph or file.")]
Subset = Annotated[str | None, typer.Option(help="The subset of a Hugging Face dataset.")]
Split = Annotated[str | None, typer.Option(help="The split of a Hugging Face dataset. Default: train.")]
Context = Annotated[int | None, typer.Option(min=2, help="Cut documents into windows of this many tokens.")]
MaxTokens = Annotated[int | None, typer.Option(min=1, help="Read no more than this many tokens.")]

BatchTokens = Annotated[
    int | None, typer.Option(min=1, help="Tokens in one forward pass. Default: what fits the device.")
]


def checkpoint_beside(out: Path) -> Path | None:
    """`checkpoint_of(out)`, if that place can be written."""
    target = checkpoint_of(out)
    nearest = next(folder for folder in target.parents if folder.exists())
    writable = ranks.broadcast(os.access(nearest, os.W_OK | os.X_OK), "the checkpoint's place")
    return target if writable else None


def corpus_option(text: str | None, **options: Any) -> "Corpus":
    """The corpus that `--text` names. On the command line it is never a literal text."""
    return wb.read_corpus(text if text is None or text.startswith("hf:") else Path(text), **options)


def command(
    model: ModelName,
    out: Out,
    site: Annotated[
        list[str], typer.Option(help="A site, or a pattern such as 'blocks.*.hook_mlp_out'. Repeat for more.")
    ],
    text: Text = None,
    column: Column = None,
    unit: Unit = None,
    subset: Subset = None,
    split: Split = None,
    context: Context = None,
    max_tokens: MaxTokens = None,
    position: Annotated[
        list[int] | None, typer.Option(help="Keep only this position; -1 is the last. Repeat for more.")
    ] = None,
    skip: Annotated[
        int, typer.Option(min=0, help="Leave out this many positions at each start.")
    ] = CacheOptions.skip,
    bos: Bos = None,
    store_dtype: Annotated[
        str | None, typer.Option(help="The precision on disk. Default: the model's.")
    ] = None,
    batch_tokens: BatchTokens = None,
    device: Device = None,
    device_map: DeviceMap = None,
    dtype: Dtype = LoadOptions.dtype,
    revision: Revision = None,
    overwrite: Overwrite = False,
    dry_run: DryRun = False,
) -> None:
    """Save a model's activations on a text. Run it again to resume."""
    options = CacheOptions.of(locals(), positions=position or None, dtype=store_dtype)
    loading = LoadOptions.of(locals())
    corpus = corpus_option(text, column=column, unit=unit, subset=subset, split=split)

    from workbench.activations.capture import check_room, prepare
    from workbench.activations.shards import check_folder

    folder = out.expanduser().resolve()
    ranks.on_main(lambda: check_folder(out), "checking the folder")
    capture = prepare(outline_of(model, loading), corpus, site, folder, options)
    check_plan(check_room(capture, folder), dry_run)
    if dry_run:
        return
    loaded = wb.load_model(model, **loading.keywords())
    store = wb.cache(loaded, capture.text, sites=site, path=out, overwrite=overwrite, **options.keywords())
    if ranks.is_main():
        print(store.summary())
        print(f"Report: {out / 'report.html'}")
