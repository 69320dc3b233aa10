"""`workbench cache`, and the options of every command that reads text."""

from typing import TYPE_CHECKING, Annotated

import typer

from workbench.cli.common import Bos, Device, Dtype, ModelName, Out, Overwrite, Revision

if TYPE_CHECKING:
    from workbench.inputs.corpus import Corpus

Text = Annotated[
    str | None,
    typer.Option(
        "--text",
        help="A text, CSV, JSON Lines or Parquet file, a folder, or hf:owner/name. "
        "Default: a small built-in sample of model-written English.",
    ),
]
Column = Annotated[str | None, typer.Option(help="The column of a table that holds the text.")]
Unit = Annotated[str | None, typer.Option(help="A document in a text file: line, paragraph or file.")]
Subset = Annotated[str | None, typer.Option(help="The subset of a Hugging Face dataset.")]
Split = Annotated[str | None, typer.Option(help="The split of a Hugging Face dataset. Default: train.")]
Context = Annotated[int | None, typer.Option(min=2, help="Cut documents into windows of this many tokens.")]
MaxTokens = Annotated[int | None, typer.Option(min=1, help="Read no more than this many tokens.")]


def corpus_option(text: str | None, **options: str | None) -> "Corpus":
    """The corpus that `--text` names. On the command line it is never a literal text."""
    from pathlib import Path

    from workbench.inputs.corpus import read_corpus

    return read_corpus(text if text is None or text.startswith("hf:") else Path(text), **options)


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
    skip: Annotated[int, typer.Option(min=0, help="Leave out this many positions at each start.")] = 1,
    bos: Bos = True,
    store_dtype: Annotated[
        str | None, typer.Option(help="The precision on disk. Default: the model's.")
    ] = None,
    batch_tokens: Annotated[int, typer.Option(min=1, help="Tokens in one forward pass.")] = 1024,
    device: Device = None,
    dtype: Dtype = "float32",
    revision: Revision = None,
    overwrite: Overwrite = False,
) -> None:
    """Save a model's activations on a text. Run it again to resume."""
    corpus = corpus_option(text, column=column, unit=unit, subset=subset, split=split)

    import workbench as wb
    from workbench.activations.folder import check_folder

    check_folder(out)
    store = wb.cache(
        wb.load_model(model, device=device, dtype=dtype, revision=revision),
        corpus,
        sites=site,
        path=out,
        positions=position or None,
        skip=skip,
        context=context,
        bos=bos,
        max_tokens=max_tokens,
        dtype=store_dtype,
        batch_tokens=batch_tokens,
        overwrite=overwrite,
    )
    print(store.summary())
    print(f"Report: {out / 'report.html'}")
