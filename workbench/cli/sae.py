"""`workbench sae`."""

from pathlib import Path
from typing import Annotated, Any, cast

import typer

import workbench as wb
from workbench.cli import cache, common
from workbench.errors import WorkbenchError, check_choice
from workbench.options import AtomReplacement

_USUAL = _ARCHITECTURE, _STEPS, _BATCH_SIZE = "topk", 1000, 1024


def command(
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
    test_tokens: Annotated[int, typer.Option(min=2, help="Evaluate on about this many.")] = 8192,
    compare: Annotated[
        list[Path] | None,
        typer.Option(help="An SAE from another seed, to match atoms with. Repeat for more."),
    ] = None,
    architecture: Annotated[
        str, typer.Option(help="topk, batchtopk, matryoshka, relu, gated or jumprelu.")
    ] = _ARCHITECTURE,
    latents: Annotated[int | None, typer.Option(min=1, help="Atoms. Default: 8 times the width.")] = None,
    k: Annotated[
        int | None, typer.Option("--k", min=1, help="Active atoms of the TopK kinds. Default: 32.")
    ] = None,
    sparsity: Annotated[float | None, typer.Option(help="The penalty of relu, gated and jumprelu.")] = None,
    steps: Annotated[int, typer.Option(min=1, help="Training steps.")] = _STEPS,
    batch_size: Annotated[int, typer.Option(min=1, help="Tokens a step.")] = _BATCH_SIZE,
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
    ] = "zero",
    atoms: Annotated[int, typer.Option(min=1, max=100, help="How many atoms to test and describe.")] = 5,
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
    dtype: common.Dtype = "float32",
    revision: common.Revision = None,
    overwrite: common.Overwrite = False,
    dry_run: common.DryRun = False,
) -> None:
    """Train a sparse autoencoder, evaluate it and test its atoms. Run it again to resume."""
    from workbench.inputs.hub_datasets import hub_dataset

    common.check_out(out, overwrite)
    training: dict[str, Any] = {
        "architecture": architecture,
        "latents": latents,
        "k": k,
        "sparsity": sparsity,
    }
    training |= {"steps": steps, "batch_size": batch_size, "lr": lr}
    changed = latents or k or sparsity or lr or (architecture, steps, batch_size) != _USUAL or None
    _refuse_clashes(
        {"--text": text, "--store": store},
        {"--pairs": pairs, "--task": task},
        {"--task": task, "--metric": metric},
        {"--sae": sae, "training options": changed},
        {"--store": store, "--max-tokens": max_tokens},
    )
    if sae_id and not sae:
        raise WorkbenchError("--sae-id names an SAE within a release. Give the release as --sae.")
    check_choice("replacement", replacement, ("zero", "counterfactual"))
    check_choice("metric", metric or "logit-diff", ("logit-diff", "log-odds", "prob-diff"))
    if not (pairs or task) and (metric or replacement != "zero"):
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
    columns: dict[str, Any] = {
        "clean": clean,
        "corrupted": corrupted,
        "answer": answer,
        "wrong": wrong,
        "group": group,
    }
    if not pairs and any(columns.values()):
        raise WorkbenchError("--clean, --corrupted, --answer, --wrong and --group name columns of --pairs.")
    prompts, bias = pairs and wb.read_pairs(pairs, **columns), task and wb.bias_task(task)
    stored = None if store is None else wb.open_store(store)
    dictionary = wb.load_sae(sae, sae_id) if sae else None
    others = [wb.load_sae(folder) for folder in compare or ()]

    from workbench.activations.checkpoint import remove_checkpoint
    from workbench.atoms.checkpoints import FILES
    from workbench.atoms.study import prepare
    from workbench.models.loading import outline_model

    loading: dict[str, Any] = {
        "device": device,
        "device_map": device_map,
        "dtype": dtype,
        "revision": revision,
    }
    reading: dict[str, Any] = {"context": context, "max_tokens": max_tokens, "bos": bos}
    reading["test_tokens"] = test_tokens
    given = None if text is None else corpus
    job = prepare(
        outline_model(model, **loading), given, unseen, site, stored, dictionary, training, **reading
    )
    common.check_plan(job.plan, dry_run)
    if dry_run:
        return
    loaded = wb.load_model(model, **loading)
    checkpoint = None if sae else cache.checkpoint_beside(out)
    found = wb.study_sae(
        loaded,
        given if given is None or job.whole is None else cache.standing_for(given, job.whole),
        site=site,
        store=stored,
        dictionary=dictionary,
        test_texts=None if unseen is None else cache.standing_for(unseen, job.test),
        others=others,
        pairs=wb.bias_pairs(loaded, bias, bos=job.bos, seed=seed) if bias else prompts,
        metric=metric or ("log-odds" if task else "logit-diff"),
        replacement=cast(AtomReplacement, replacement),
        n_atoms=atoms,
        autocast=autocast,
        seed=seed,
        checkpoint=checkpoint,
        **training,
        **reading,
    )
    common.finish(found, out, overwrite)
    if checkpoint is not None:
        remove_checkpoint(checkpoint, FILES)


def _refuse_clashes(*clashes: dict[str, Any]) -> None:
    for options in clashes:
        if all(value is not None for value in options.values()):
            raise WorkbenchError(f"{' and '.join(options)} do not go together. Leave one out.")
