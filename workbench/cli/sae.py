"""`workbench sae`."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

import workbench as wb
from workbench.cli import cache, common
from workbench.errors import WorkbenchError, check_choice

_CONTEXT = 128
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
        str | None, typer.Option(help="Train nothing: study this folder or SAELens release.")
    ] = None,
    sae_id: Annotated[str | None, typer.Option(help="The SAE within that release.")] = None,
    held_out: Annotated[
        str | None, typer.Option(help="Text to evaluate on. Default: the end of --text.")
    ] = None,
    held_out_split: Annotated[
        str | None, typer.Option(help="The split of a held-out Hugging Face dataset, such as validation.")
    ] = None,
    held_out_tokens: Annotated[int, typer.Option(min=2, help="Evaluate on about this many.")] = 8192,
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
    pairs: Annotated[Path | None, typer.Option(help="Find the atoms behind these prompt pairs.")] = None,
    task: Annotated[str | None, typer.Option(help="Or behind a bias: gender or demographic.")] = None,
    metric: Annotated[
        str | None, typer.Option(help="For --pairs: logit-diff, log-odds or prob-diff.")
    ] = None,
    ablation: Annotated[str, typer.Option(help="Set an atom to zero, or to its corrupted value.")] = "zero",
    atoms: Annotated[int, typer.Option(min=1, max=100, help="How many atoms to test and describe.")] = 5,
    column: cache.Column = None,
    unit: cache.Unit = None,
    subset: cache.Subset = None,
    split: cache.Split = None,
    context: cache.Context = None,
    max_tokens: cache.MaxTokens = None,
    bos: common.Bos = True,
    seed: common.Seed = 0,
    device: common.Device = None,
    dtype: common.Dtype = "float32",
    revision: common.Revision = None,
    overwrite: common.Overwrite = False,
) -> None:
    """Train a sparse autoencoder, evaluate it and test its atoms. Run it again to resume."""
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
    check_choice("ablation", ablation, ("zero", "corrupted"))
    check_choice("metric", metric or "logit-diff", ("logit-diff", "log-odds", "prob-diff"))
    if not (pairs or task) and (metric or ablation != "zero"):
        raise WorkbenchError("--metric and --ablation need a behaviour. Give --pairs or --task.")
    if held_out_split and not held_out:
        raise WorkbenchError(
            "--held-out-split chooses within a dataset. Name it as --held-out hf:owner/name."
        )
    layout, hub = {"column": column, "unit": unit}, (held_out or "").startswith("hf:")
    own = (
        {} if hub and not (text or "").startswith("hf:") and not split else {"subset": subset, "split": split}
    )
    corpus = cache.corpus_option(text, **layout, **own)
    within = {"subset": subset if hub else None, "split": held_out_split}
    unseen = cache.corpus_option(held_out, **layout, **within) if held_out else None
    prompts, bias = pairs and wb.read_pairs(pairs), task and wb.bias_task(task)
    stored = None if store is None else wb.open_store(store)
    dictionary, others = sae and wb.load_sae(sae, sae_id), [wb.load_sae(folder) for folder in compare or ()]
    loaded = wb.load_model(model, device=device, dtype=dtype, revision=revision)

    from workbench.atoms.placement import check_origin, place
    from workbench.atoms.study import hold_out, study_sae
    from workbench.inputs.corpus_tokens import tokenize_corpus
    from workbench.models.metrics import Metric
    from workbench.models.pairs import encode_pairs

    # Whatever can be refused is refused before training starts.
    scoring = {"metric": metric or ("log-odds" if task else "logit-diff"), "ablation": ablation, "bos": bos}
    if bias:
        prompts = wb.bias_pairs(loaded, bias, bos=bos, seed=seed)
    elif prompts:
        Metric(encode_pairs(loaded, prompts, bos=bos), metric or "logit-diff")
    halves = prompts.split(seed=seed) if prompts else None
    if stored is not None:
        check_origin(loaded, stored)
        context = context or stored.provenance["options"].get("context")
    if dictionary:
        at = place(loaded, dictionary, site)
        dictionary, context = at.located(), context or at.context
    reading: dict[str, Any] = {"context": context or min(_CONTEXT, loaded.context), "bos": bos}

    # A given dictionary may have been trained on --text, so it too is judged on the end alone.
    needed = (text and not held_out) if dictionary else stored is None
    source = tokenize_corpus(loaded, corpus, max_tokens=max_tokens, **reading) if needed else None
    if source is not None and unseen is None:
        source, test = hold_out(source, held_out_tokens)
    else:
        test = tokenize_corpus(loaded, unseen or corpus, max_tokens=held_out_tokens, **reading)

    checkpoint = out.resolve().with_name(f"{out.resolve().name}.checkpoint")
    if not dictionary:
        middle = f"blocks.{loaded.anatomy.layers // 2}.hook_resid_pre"
        data = (loaded, source) if stored is None else (stored,)
        training |= {"site": site or (middle if stored is None else None), "device": loaded.device}
        dictionary = wb.train_sae(*data, seed=seed, checkpoint=checkpoint, **training)
    found = study_sae(
        loaded,
        dictionary,
        test,
        store=stored,
        others=others,
        pairs=halves,
        task=scoring,
        atoms=atoms,
        seed=seed,
    )
    common.finish(found, out, overwrite)
    if not sae:
        _remove(checkpoint)


def _refuse_clashes(*clashes: dict[str, Any]) -> None:
    for options in clashes:
        if all(value is not None for value in options.values()):
            raise WorkbenchError(f"{' and '.join(options)} do not go together. Leave one out.")


def _remove(checkpoint: Path) -> None:
    """Delete the files of a finished run's checkpoint, and nothing else."""
    from workbench.atoms.checkpoints import FILES

    for name in FILES:
        (checkpoint / name).unlink(missing_ok=True)
    with suppress(OSError):
        checkpoint.rmdir()
