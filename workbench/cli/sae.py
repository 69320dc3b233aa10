"""`workbench sae`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import workbench as wb
from workbench.cli import cache, common
from workbench.errors import WorkbenchError
from workbench.options import LoadOptions, SaeStudyOptions, TrainOptions

_TRAINING = ("architecture", "latents", "k", "sparsity", "steps", "batch_size", "lr")


def command(
    line: typer.Context,
    model: common.ModelName,
    out: common.Out,
    site: Annotated[
        str | None, typer.Option(help="Where the SAE sits. Default: the stream that enters the middle layer.")
    ] = None,
    text: cache.Text = None,
    store: Annotated[Path | None, typer.Option(help="Train on this folder from `workbench cache`.")] = None,
    sae: Annotated[
        str | None, typer.Option(help="Train nothing: study this folder, SAELens release or repository.")
    ] = None,
    sae_id: Annotated[str | None, typer.Option(help="The SAE within that release or folder.")] = None,
    test_text: Annotated[
        str | None, typer.Option(help="Text to evaluate on. Default: the end of --text.")
    ] = None,
    test_split: Annotated[
        str | None, typer.Option(help="The split of a held-out Hugging Face dataset, such as validation.")
    ] = None,
    test_tokens: Annotated[
        int, typer.Option(min=2, help="Evaluate on about this many.")
    ] = SaeStudyOptions.test_tokens,
    compare: Annotated[
        list[Path] | None,
        typer.Option(help="An SAE from another seed, to match atoms with. Repeat for more."),
    ] = None,
    architecture: Annotated[
        str, typer.Option(help="topk, batchtopk, matryoshka, relu, gated or jumprelu.")
    ] = TrainOptions.architecture,
    latents: Annotated[int | None, typer.Option(min=1, help="Atoms. Default: 8 times the width.")] = None,
    k: Annotated[
        int | None, typer.Option("--k", min=1, help="Active atoms of the TopK kinds. Default: 32.")
    ] = None,
    sparsity: Annotated[float | None, typer.Option(help="The penalty of relu, gated and jumprelu.")] = None,
    steps: Annotated[int, typer.Option(min=1, help="Training steps.")] = TrainOptions.steps,
    batch_size: Annotated[int, typer.Option(min=1, help="Tokens a step.")] = TrainOptions.batch_size,
    lr: Annotated[float | None, typer.Option(help="Peak learning rate. Default: by width and steps.")] = None,
    autocast: Annotated[
        bool | None, typer.Option(help="Train with products in bfloat16. Default: on a GPU that has it.")
    ] = None,
    pairs: Annotated[Path | None, typer.Option(help="Find the atoms behind these prompt pairs.")] = None,
    clean: common.PairColumn = None,
    corrupted: common.PairColumn = None,
    answer: common.PairColumn = None,
    wrong: common.PairColumn = None,
    group: common.PairColumn = None,
    task: Annotated[str | None, typer.Option(help="Or behind a bias: gender or demographic.")] = None,
    metric: Annotated[
        str | None, typer.Option(help="For --pairs: logit-diff, log-odds or prob-diff.")
    ] = None,
    replacement: Annotated[
        str, typer.Option(help="Set an atom to zero, or to its counterfactual value.")
    ] = SaeStudyOptions.replacement,
    atoms: Annotated[
        int, typer.Option(min=1, max=100, help="How many atoms to test and describe.")
    ] = SaeStudyOptions.n_atoms,
    column: cache.Column = None,
    unit: cache.Unit = None,
    subset: cache.Subset = None,
    split: cache.Split = None,
    context: cache.Context = None,
    max_tokens: cache.MaxTokens = None,
    bos: Annotated[
        bool | None, typer.Option(help="Start text with one BOS token. Default: as the SAE was trained.")
    ] = None,
    seed: common.Seed = 0,
    device: common.Device = None,
    device_map: common.DeviceMap = None,
    dtype: common.Dtype = LoadOptions.dtype,
    revision: common.Revision = None,
    overwrite: common.Overwrite = False,
    dry_run: common.DryRun = False,
) -> None:
    """Train a sparse autoencoder, evaluate it and test its atoms. Run it again to resume."""
    from workbench.inputs.sources import hub_dataset

    common.check_out(out, overwrite)
    _refuse_clashes(
        {"--text": text, "--store": store},
        {"--pairs": pairs, "--task": task},
        {"--task": task, "--metric": metric},
        {"--sae": sae, "training options": _typed(line, *_TRAINING) or None},
        {"--store": store, "--max-tokens": max_tokens},
    )
    if sae_id and not sae:
        raise WorkbenchError("--sae-id names an SAE within a release. Give the release as --sae.")
    metric = metric or ("log-odds" if task else str(SaeStudyOptions.metric))
    checkpoint = None if sae else cache.checkpoint_beside(out)
    options, loading = SaeStudyOptions.of(locals(), n_atoms=atoms), LoadOptions.of(locals())
    if not (pairs or task) and _typed(line, "metric", "replacement"):
        raise WorkbenchError("--metric and --replacement need a behaviour. Give --pairs or --task.")
    if test_split and not test_text:
        raise WorkbenchError("--test-split chooses within a dataset. Name it as --test-text hf:owner/name.")
    layout, hub = {"column": column, "unit": unit}, hub_dataset(test_text)
    own = (
        {} if hub and not (text or "").startswith("hf:") and not split else {"subset": subset, "split": split}
    )
    corpus = cache.corpus_option(text, **layout, **own)
    within = {
        "subset": subset if hub and not hub.subset else None,
        "split": test_split,
    }
    unseen = cache.corpus_option(test_text, **layout, **within) if test_text else None
    columns = {role: line.params[role] for role in ("clean", "corrupted", "answer", "wrong", "group")}
    if not pairs and any(columns.values()):
        raise WorkbenchError("--clean, --corrupted, --answer, --wrong and --group name columns of --pairs.")
    prompts, bias = pairs and wb.read_pairs(pairs, **columns), task and wb.bias_task(task)
    stored = None if store is None else wb.open_store(store)
    dictionary = wb.load_sae(sae, sae_id) if sae else None
    others = [wb.load_sae(folder) for folder in compare or ()]

    from workbench.atoms.study import plan_study, run_study
    from workbench.runtime.checkpoints import remove_checkpoint
    from workbench.sae.train import FILES

    given = None if text is None else corpus
    job = plan_study(common.outline_of(model, loading), given, unseen, stored, dictionary, options)
    common.check_plan(job.plan, dry_run)
    if dry_run:
        return
    loaded = wb.load_model(model, **loading.keywords())
    behaviour = wb.bias_pairs(loaded, bias, bos=job.bos, seed=seed) if bias else prompts
    found = common.run_planned(
        wb.study_sae,
        lambda: run_study(loaded, job, behaviour, others),
        loaded,
        given,
        store=stored,
        dictionary=dictionary,
        test_texts=unseen,
        others=others,
        pairs=behaviour,
        **options.keywords(wb.study_sae),
    )
    common.finish(found, out, overwrite)
    if checkpoint is not None:
        remove_checkpoint(checkpoint, FILES)


def _typed(line: typer.Context, *flags: str) -> bool:
    """Whether any of these stands on the command line."""
    return any((source := line.get_parameter_source(flag)) and source.name == "COMMANDLINE" for flag in flags)


def _refuse_clashes(*clashes: dict[str, Any]) -> None:
    for options in clashes:
        if all(value is not None for value in options.values()):
            raise WorkbenchError(f"{' and '.join(options)} do not go together. Leave one out.")
