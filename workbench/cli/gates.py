"""`workbench gates`."""

from typing import Annotated, Any

import typer

import workbench as wb
from workbench.cli import cache, common
from workbench.errors import WorkbenchError
from workbench.options import GateOptions, LoadOptions, ProbeOptions


def command(
    model: Annotated[
        list[str], typer.Option(help="A Hugging Face name, or a model's folder. Repeat to compare models.")
    ],
    out: common.Out,
    text: cache.Text = None,
    against: Annotated[
        str | None,
        typer.Option(help="A second corpus to compare with. It shares --column and --unit, but not --split."),
    ] = None,
    column: cache.Column = None,
    unit: cache.Unit = None,
    subset: cache.Subset = None,
    split: cache.Split = None,
    context: cache.Context = None,
    max_tokens: cache.MaxTokens = None,
    layer: Annotated[
        list[int] | None, typer.Option(help="Decompose only this layer. Repeat for more. Default: all.")
    ] = None,
    edit_layer: Annotated[
        list[int] | None,
        typer.Option(help="Run the doses, replacements and noise here. Default: a third of the way up."),
    ] = None,
    edits: Annotated[bool, typer.Option(help="--no-edits runs only the decomposition and removal.")] = True,
    twin: Annotated[
        bool, typer.Option(help="Compare with the same model with random weights.")
    ] = ProbeOptions.twin,
    skip: Annotated[
        int, typer.Option(min=0, help="Leave out this many positions at each start.")
    ] = GateOptions.skip,
    drop_outliers: Annotated[bool, typer.Option(help="Leave out positions with a huge norm.")] = False,
    sample_tokens: Annotated[
        int, typer.Option(min=0, help="Tokens that the edits run on.")
    ] = GateOptions.sample_tokens,
    batch_tokens: cache.BatchTokens = None,
    bos: common.Bos = None,
    seed: common.Seed = 0,
    device: common.Device = None,
    device_map: common.DeviceMap = None,
    dtype: common.Dtype = LoadOptions.dtype,
    revision: common.Revision = None,
    overwrite: common.Overwrite = False,
    dry_run: common.DryRun = False,
) -> None:
    """Find what sets the thresholds of a model's MLP gates, and test it. Run it again to resume."""
    from workbench.inputs.sources import PLAIN_SUFFIXES, suffix_of

    common.check_out(out, overwrite)
    if not edits and (edit_layer or len(model) > 1):
        raise WorkbenchError("--no-edits goes with one --model and no --edit-layer. Leave it out.")
    if revision and len(model) > 1:
        raise WorkbenchError("--revision names a version of one model. Give one --model, or leave it out.")
    kind = ProbeOptions if edits else GateOptions
    options = kind.of(locals(), layers=layer or None, edit_layers=edit_layer or None)
    loading = LoadOptions.of(locals())
    corpus, second = cache.corpus_option(text, column=column, unit=unit, subset=subset, split=split), None
    if against is not None:
        plain = suffix_of(against) in PLAIN_SUFFIXES and suffix_of(text or "") not in PLAIN_SUFFIXES
        second = cache.corpus_option(against, column=None if plain else column, unit=unit)

    from workbench.gates.analyses import plan_gates
    from workbench.gates.study import CHECKPOINT_FILES, study
    from workbench.runtime.checkpoints import remove_checkpoint

    for name in model:  # a fault in the last model must not cost the run of the first
        outline = common.outline_of(name, loading)
        job = plan_gates(outline, corpus, second, options)
        common.check_plan(job.plan(outline), dry_run)
    if dry_run:
        return
    checkpoint = cache.checkpoint_beside(out)
    keywords: dict[str, Any] = options.keywords() | {"against": second, "checkpoint": checkpoint}
    if len(model) > 1:
        result = wb.scan_gates(model, corpus, **loading.keywords(wb.scan_gates), **keywords)
    else:
        loaded = wb.load_model(model[0], **loading.keywords())
        analysis = wb.probe_gates if edits else wb.decompose_gates
        result = common.run_planned(
            analysis, lambda: study(loaded, job, checkpoint), loaded, corpus, **keywords
        )
    common.finish(result, out, overwrite)
    if checkpoint is not None:
        for folder in (*(checkpoint / str(number) for number in range(len(model))), checkpoint):
            remove_checkpoint(folder, CHECKPOINT_FILES)
