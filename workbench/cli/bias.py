"""`workbench bias`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import workbench as wb
from workbench.cli import common, repair_flags, study_flags
from workbench.cli.study_flags import given, refuse
from workbench.errors import WorkbenchError
from workbench.options import PAPER_METHOD, LoadOptions, SearchOptions

if TYPE_CHECKING:
    from workbench.memory import MemoryPlan
    from workbench.models.model import Outline


def command(
    model: common.ModelName,
    out: common.OptionalOut = None,
    task: Annotated[
        list[str] | None,
        typer.Option(
            help="gender (the default), demographic, or a task file. A study takes several, or both."
        ),
    ] = None,
    words: Annotated[Path | None, typer.Option(help="Your own words, one a line.")] = None,
    templates: Annotated[
        str | None, typer.Option(help="A file of templates with {word}, or paper, GSS1, GSS2, DSS1 or DSS2.")
    ] = None,
    metric: Annotated[
        str | None,
        typer.Option(help="vocabulary (the default), or the paper's m1 (a study's default) or m2."),
    ] = None,
    counterfactual: Annotated[
        str | None, typer.Option(help="matched (the default), or the paper's c1 or c2 (a study's default).")
    ] = None,
    hide_word: Annotated[
        bool, typer.Option("--hide-word", help="Hide the word from the sentiment classifier of m1 and m2.")
    ] = False,
    method: Annotated[
        str | None, typer.Option(help="How to rank edges: eap-ig (the default), eap (a study's) or learned.")
    ] = None,
    steps: common.Steps = None,
    faithfulness: Annotated[
        float | None, typer.Option(help="The share of the bias that the circuit must reach. Default: 0.8.")
    ] = None,
    edges: common.EdgeCount = None,
    contrast: common.Contrast = None,
    study: study_flags.Study = False,
    removed: study_flags.Removed = None,
    no_damage: study_flags.NoDamage = False,
    fine_tune: study_flags.FineTune = None,
    lora: study_flags.Lora = None,
    epochs: study_flags.Epochs = None,
    lr: study_flags.LearningRate = None,
    tune_tokens: study_flags.TuneTokens = None,
    fine_tuned: study_flags.FineTuned = None,
    repair: repair_flags.Repair = False,
    repair_text: repair_flags.Text = None,
    repair_test_text: repair_flags.TestText = None,
    data: study_flags.Data = None,
    text: study_flags.Text = None,
    cola: study_flags.Cola = None,
    blimp: study_flags.Blimp = None,
    ner: study_flags.Ner = None,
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
    """Measure a social bias, find its circuit and check it on held-out words; or study or repair it."""
    sets = given(data=data, text=text, cola=cola, blimp=blimp, ner=ner)
    damage = {"texts" if name == "text" else name: value for name, value in sets.items()}
    tuning = given(lora=lora, epochs=epochs, lr=lr, tune_tokens=tune_tokens)
    measuring = given(metric=metric, counterfactual=counterfactual, hide_word=hide_word)
    ranking = given(method=method, steps=steps, batch_size=batch_size)
    if study:
        others = given(repair=repair, faithfulness=faithfulness, contrast=contrast, show_tokens=show_tokens)
        refuse(others, "does not go with --study. Run the command once for each.")
        refuse({} if fine_tune else tuning, "belongs to --fine-tune. Add it, or drop this option.")
        refuse(sets | given(removed=removed) if no_damage else {}, "does not go with --no-damage. Drop one.")
    else:
        only = given(removed=removed, no_damage=no_damage, fine_tune=fine_tune, fine_tuned=fine_tuned)
        refuse(only | tuning, "belongs to --study. Add it, or drop this option.")
        refuse({} if repair else sets, "belongs to --study or --repair. Add one, or drop this option.")
    if repair:
        search = given(
            counterfactual=counterfactual,
            faithfulness=faithfulness,
            edges=edges,
            contrast=contrast,
            hide_word=hide_word,
        )
        refuse(search | ranking | given(show_tokens=show_tokens), "does not go with --repair. Drop it.")
    repair_flags.check(repair, metric=metric or "vocabulary", text=repair_text, test_text=repair_test_text)
    folder = None if show_tokens or dry_run else common.check_out(out, overwrite)
    tasks, texts = _tasks(task, words, templates, study), study_flags.texts(fine_tune)

    loading = LoadOptions.of(locals())
    planned = SearchOptions.of(given(method=PAPER_METHOD if study else None) | ranking | {"bos": bos})
    if not show_tokens:
        outline, copies = common.outline_of(model, loading), len(set(fine_tuned or ()))
        common.check_plan(_plan(outline, tasks, planned, bool(texts), lora, copies), dry_run)
        if dry_run:
            return
    loaded = wb.load_model(model, **loading.keywords())
    shared: dict[str, Any] = {"bos": bos, "seed": seed}
    if folder is None:
        from workbench.edges.setup import encode

        pairs = wb.bias_pairs(loaded, tasks[0], **measuring, **shared)
        common.print_tokens(encode(loaded, pairs, planned.encoding))
        return
    result: Any
    with common.resuming(folder):
        if study:
            result = wb.bias_study(
                loaded,
                tasks,
                damage=False if no_damage else damage,
                fine_tune=texts,
                training=given(lora=lora, epochs=epochs, lr=lr, max_tokens=tune_tokens),
                fine_tuned=study_flags.by_name(fine_tuned),
                **given(n_edges=edges, removed=removed) | measuring | ranking | shared,
            )
        elif repair:
            result = wb.repair_bias(
                loaded,
                tasks[0],
                texts=repair_text,
                test_texts=repair_test_text,
                damage=damage or None,
                **shared,
            )
        else:
            search = given(faithfulness=faithfulness, n_edges=edges, contrast=contrast)
            result = wb.find_bias_circuit(loaded, tasks[0], **search | measuring | ranking | shared)
        common.finish(result, folder, overwrite)


def _plan(
    outline: "Outline", tasks: list[Any], options: SearchOptions, tunes: bool, lora: int | None, others: int
) -> "MemoryPlan":
    from workbench.bias.planning import plan_bias
    from workbench.bias.study.training import Training, add_training

    plans = [plan_bias(outline, task, options) for task in tasks]
    plan = max(plans, key=lambda plan: plan.total(outline.device))
    if copies := others + tunes:
        for device, size in outline.placement.weight_bytes(outline.shape, outline.dtype).items():
            plan.add("models to compare with", copies * size, device)
    return add_training(plan, outline, Training(lora=lora)) if tunes else plan


def _tasks(names: list[str] | None, words: Path | None, templates: str | None, study: bool) -> list[Any]:
    """In a study, a built-in task has the paper's templates unless it is given others."""
    from workbench.bias.tasks import PAPER_TEMPLATES

    names = names or (["demographic", "gender"] if study else ["gender"])
    if len(names) > 1 and not study:
        raise WorkbenchError("Only --study takes several tasks. Give --task once.")
    if len(names) > 1 and (words or templates not in (None, "paper")):
        raise WorkbenchError("--words and --templates belong to one task. Name it, once, with --task.")
    return [
        wb.bias_task(
            name, words=words, templates=templates or ("paper" if study and name in PAPER_TEMPLATES else None)
        )
        for name in names
    ]
