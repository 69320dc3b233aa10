"""`workbench gates`."""

from typing import Annotated, Any

import typer

import workbench as wb
from workbench.cli.cache import (
    BatchTokens,
    Column,
    Context,
    MaxTokens,
    Split,
    Subset,
    Text,
    Unit,
    checkpoint_beside,
    corpus_option,
    standing_for,
)
from workbench.cli.common import (
    Bos,
    Device,
    DeviceMap,
    DryRun,
    Dtype,
    Out,
    Overwrite,
    Revision,
    Seed,
    check_out,
    check_plan,
    finish,
)
from workbench.errors import WorkbenchError


def command(
    model: Annotated[
        list[str], typer.Option(help="A Hugging Face name, or a model's folder. Repeat to compare models.")
    ],
    out: Out,
    text: Text = None,
    against: Annotated[
        str | None,
        typer.Option(help="A second corpus to compare with. It shares --column and --unit, but not --split."),
    ] = None,
    column: Column = None,
    unit: Unit = None,
    subset: Subset = None,
    split: Split = None,
    context: Context = None,
    max_tokens: MaxTokens = None,
    layer: Annotated[
        list[int] | None, typer.Option(help="Decompose only this layer. Repeat for more. Default: all.")
    ] = None,
    edit_layer: Annotated[
        list[int] | None,
        typer.Option(help="Run the doses, replacements and noise here. Default: a third of the way up."),
    ] = None,
    edits: Annotated[bool, typer.Option(help="--no-edits runs only the decomposition and removal.")] = True,
    twin: Annotated[bool, typer.Option(help="Compare with the same model with random weights.")] = True,
    skip: Annotated[int, typer.Option(min=0, help="Leave out this many positions at each start.")] = 16,
    drop_outliers: Annotated[bool, typer.Option(help="Leave out positions with a huge norm.")] = False,
    sample_tokens: Annotated[int, typer.Option(min=0, help="Tokens that the edits run on.")] = 4096,
    batch_tokens: BatchTokens = None,
    bos: Bos = None,
    seed: Seed = 0,
    device: Device = None,
    device_map: DeviceMap = None,
    dtype: Dtype = "float32",
    revision: Revision = None,
    overwrite: Overwrite = False,
    dry_run: DryRun = False,
) -> None:
    """Find what sets the thresholds of a model's MLP gates, and test it. Run it again to resume."""
    from workbench.inputs.corpus_files import PLAIN_SUFFIXES, suffix_of

    check_out(out, overwrite)
    if not edits and (edit_layer or len(model) > 1):
        raise WorkbenchError("--no-edits goes with one --model and no --edit-layer. Leave it out.")
    if revision and len(model) > 1:
        raise WorkbenchError("--revision names a version of one model. Give one --model, or leave it out.")
    corpus = corpus_option(text, column=column, unit=unit, subset=subset, split=split)
    options: dict[str, Any] = {
        "layers": layer or None,
        "skip": skip,
        "context": context,
        "max_tokens": max_tokens,
        "bos": bos,
        "drop_outliers": drop_outliers,
        "sample_tokens": sample_tokens,
        "batch_tokens": batch_tokens,
        "seed": seed,
    }
    if against is not None:
        plain = suffix_of(against) in PLAIN_SUFFIXES and suffix_of(text or "") not in PLAIN_SUFFIXES
        options["against"] = corpus_option(against, column=None if plain else column, unit=unit)
    if edits:
        options |= {"edit_layers": edit_layer or None, "twin": twin}

    from workbench.activations.checkpoint import remove_checkpoint
    from workbench.gates.analyses import prepare
    from workbench.gates.study import CHECKPOINT_FILES
    from workbench.models.loading import outline_model

    loading: dict[str, Any] = {"device": device, "device_map": device_map, "dtype": dtype}
    for name in model:  # a fault in the last model must not cost the run of the first
        outline = outline_model(name, revision=revision, **loading)
        job = prepare(outline, corpus, edits=edits, **options)
        check_plan(job.plan(outline), dry_run)
    if dry_run:
        return
    checkpoint = checkpoint_beside(out)
    result: Any
    if len(model) > 1:
        result = wb.scan_gates(model, corpus, checkpoint=checkpoint, **loading, **options)
    else:
        if job.against is not None:
            options["against"] = standing_for(options["against"], job.against)
        loaded, analyse = (
            wb.load_model(model[0], revision=revision, **loading),
            wb.probe_gates if edits else wb.decompose_gates,
        )
        result = analyse(loaded, standing_for(corpus, job.text), checkpoint=checkpoint, **options)
    finish(result, out, overwrite)
    if checkpoint is not None:
        for folder in (*(checkpoint / str(number) for number in range(len(model))), checkpoint):
            remove_checkpoint(folder, CHECKPOINT_FILES)
