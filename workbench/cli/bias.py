"""`workbench bias`, with its `--study`, its `--repair` and its `--benchmark`; and `workbench save-model`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer

import workbench as wb
from workbench.cli import common
from workbench.errors import WorkbenchError, check_choice
from workbench.options import PAPER_METHOD, BenchmarkName, LoadOptions, RepairMethod, SearchOptions

if TYPE_CHECKING:
    from workbench.models.model import Outline
    from workbench.runtime.memory import MemoryPlan

Repair = Annotated[bool, typer.Option("--repair", help="Learn an edit that lowers the bias, and judge it.")]
RepairText = Annotated[
    Path | None, typer.Option("--repair-text", help="General text on which the repair must change little.")
]
TestText = Annotated[
    Path | None, typer.Option("--repair-test-text", help="Other text, to measure the repair's perplexity on.")
]
NoBaselines = Annotated[
    bool, typer.Option("--no-baselines", help="Repair: skip the rivals, the longest part.")
]


def _check_repair(repair: bool, *, metric: str, text: Path | None, test_text: Path | None) -> None:
    """Refuse what cannot work, before a model is loaded."""
    given = [path for path in (text, test_text) if path is not None]
    if given and not repair:
        raise WorkbenchError("--repair-text and --repair-test-text belong to --repair. Add it, or drop them.")
    if repair and metric.lower() != "vocabulary":
        raise WorkbenchError(
            f"--repair needs the vocabulary metric, since {metric} chooses its tokens anew after each edit. "
            "Leave out --metric."
        )
    for path in given:
        if not path.expanduser().exists():
            raise WorkbenchError(f"There is no file or folder {path}. Check the path.")


Study = Annotated[bool, typer.Option("--study", help="Run the whole study, and test the paper's claims.")]
Removed = Annotated[
    int | None, typer.Option(min=1, help="Study: edges to remove when measuring damage. Default: 10.")
]
NoDamage = Annotated[bool, typer.Option("--no-damage", help="Study: skip the collateral damage.")]
FineTune = Annotated[
    list[str] | None,
    typer.Option(help="Study: fine-tune a copy on counter-stereotypes, or on a file or folder. Repeatable."),
]
FineTuned = Annotated[
    list[str] | None, typer.Option(help="Study: a second checkpoint to compare circuits with. Repeatable.")
]
Lora = Annotated[int | None, typer.Option(min=1, help="Fine-tune LoRA adapters of this rank. Needs peft.")]
Epochs = Annotated[int | None, typer.Option(min=1, help="Epochs of fine-tuning. Default: 3.")]
LearningRate = Annotated[float | None, typer.Option(help="The rate of fine-tuning. Default: 5e-5.")]
TuneTokens = Annotated[int | None, typer.Option(min=2, help="Fine-tune on only the first tokens of a text.")]

Benchmark = Annotated[
    str | None, typer.Option(help="Score stereoset, crows-pairs, winobias, winogender or bbq, from --data.")
]
BiasType = Annotated[
    list[str] | None, typer.Option(help="Benchmark: only this type, such as gender. Repeatable.")
]
Data = Annotated[
    Path | None,
    typer.Option(
        help="Benchmark: its file, folder or hf:owner/name. Damage: a folder with wikitext, cola, blimp and "
        "conll or wnut folders. Repair: also winogender, winobias and stereoset."
    ),
]
Text = Annotated[str | None, typer.Option(help="Damage: text for perplexity. Default: the built-in text.")]
Cola = Annotated[str | None, typer.Option(help="Damage: CoLA-format files, or hf:owner/name.")]
Blimp = Annotated[str | None, typer.Option(help="Damage: BLiMP-format files, or hf:owner/name.")]
Ner = Annotated[str | None, typer.Option(help="Damage: CoNLL column files, or hf:owner/name.")]


def given(**options: Any) -> dict[str, Any]:
    """The options that the user set."""
    return {name: value for name, value in options.items() if value is not None and value is not False}


def refuse(options: dict[str, Any], reason: str) -> None:
    """An option that would be ignored is an error, since its user expects something of it."""
    if options:
        raise WorkbenchError(f"--{next(iter(options)).replace('_', '-')} {reason}")


def by_name(sources: list[str] | None) -> dict[str, str]:
    """Each source under its last part, or whole if two end alike."""
    distinct = list(dict.fromkeys(sources or []))
    names = [Path(source).name or source for source in distinct]
    return dict(zip(names if len(set(names)) == len(names) else distinct, distinct, strict=True))


def _tuning_texts(sources: list[str] | None) -> dict[str, str | Path]:
    """A mistyped name must not be trained on as if it were a one-word text."""
    found: dict[str, str | Path] = {}
    for name, source in by_name(sources).items():
        special = source == "counter-stereotypes" or source.startswith("hf:")
        if not special and not Path(source).expanduser().exists():
            raise WorkbenchError(
                f"There is no file or folder {source}. --fine-tune takes one, hf:owner/name, or "
                "counter-stereotypes."
            )
        found[name] = source if special else Path(source)
    return found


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
        str | None,
        typer.Option(
            help="Ranks edges: eap-ig (the default), eap (a study's), relp, learned. Repair: weights, hooks."
        ),
    ] = None,
    steps: common.Steps = None,
    faithfulness: Annotated[
        float | None, typer.Option(help="The share of the bias that the circuit must reach. Default: 0.8.")
    ] = None,
    edges: common.EdgeCount = None,
    contrast: common.Contrast = None,
    study: Study = False,
    removed: Removed = None,
    no_damage: NoDamage = False,
    fine_tune: FineTune = None,
    lora: Lora = None,
    epochs: Epochs = None,
    lr: LearningRate = None,
    tune_tokens: TuneTokens = None,
    fine_tuned: FineTuned = None,
    repair: Repair = False,
    repair_text: RepairText = None,
    repair_test_text: TestText = None,
    no_baselines: NoBaselines = False,
    benchmark: Benchmark = None,
    bias_type: BiasType = None,
    data: Data = None,
    text: Text = None,
    cola: Cola = None,
    blimp: Blimp = None,
    ner: Ner = None,
    chat: common.Chat = False,
    system: common.System = None,
    prefill: common.Prefill = None,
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
    """Measure a social bias, find its circuit and check it on held-out words; or benchmark or repair it."""
    flags, wrapping = dict(locals()), common.chat_option(chat, system, prefill)
    if benchmark is not None:
        return _benchmark(flags, wrapping)
    refuse(given(bias_type=bias_type), "belongs to --benchmark. Add it, or drop this option.")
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
        refuse(
            search | given(batch_size=batch_size, show_tokens=show_tokens),
            "does not go with --repair. Drop it.",
        )
        check_choice("method of repair", method or "weights", get_args(RepairMethod))
        ranking = {}
    else:
        refuse(given(no_baselines=no_baselines), "belongs to --repair. Add it, or drop this option.")
    _check_repair(repair, metric=metric or "vocabulary", text=repair_text, test_text=repair_test_text)
    folder = None if show_tokens or dry_run else common.check_out(out, overwrite)
    tasks, texts = _tasks(task, words, templates, study, wrapping), _tuning_texts(fine_tune)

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
        from workbench.edges.engine.setup import encode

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
                fine_tuned=by_name(fine_tuned),
                **given(n_edges=edges, removed=removed) | measuring | ranking | shared,
            )
        elif repair:
            from workbench.inputs.labelled import sets_in

            benchmarks = _benchmarks_in(data, method, tasks[0])
            if data and benchmarks and not sets_in(data):
                del damage["data"]
            result = wb.repair_bias(
                loaded,
                tasks[0],
                texts=repair_text,
                test_texts=repair_test_text,
                damage=damage or None,
                baselines=not no_baselines,
                **given(method=method, steps=steps, benchmarks=benchmarks),
                **shared,
            )
        else:
            search = given(faithfulness=faithfulness, n_edges=edges, contrast=contrast)
            result = wb.find_bias_circuit(loaded, tasks[0], **search | measuring | ranking | shared)
        common.finish(result, folder, overwrite)


def save_command(
    repair: Annotated[Path, typer.Argument(help="A repair in the weights: what --out or save() wrote.")],
    model: common.ModelName,
    out: Annotated[Path, typer.Option("--out", help="The folder for the model or the adapter.")],
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Write a PEFT adapter, not the whole model.")
    ] = False,
    device: common.Device = None,
    device_map: common.DeviceMap = None,
    dtype: common.Dtype = LoadOptions.dtype,
    revision: common.Revision = None,
    overwrite: common.Overwrite = False,
) -> None:
    """Write a repaired model as a folder that transformers opens, with a model card."""
    loading, result = LoadOptions.of(locals()), wb.load_result(repair)
    if result.kind != "weight-repair":
        raise WorkbenchError(
            f"{repair} holds no repair in the weights. Make one with workbench bias --repair --method "
            "weights."
        )
    loaded = wb.load_model(model, **loading.keywords())
    print(f"Saved: {result.save_pretrained(loaded, out, adapter=adapter, overwrite=overwrite)}")


def _benchmarks_in(data: Path | None, method: str | None, task: Any) -> dict[str, Path] | None:
    """The folders of --data that have a benchmark's name. They judge a repair of gender in the weights."""
    from workbench.bias.repair.splits import gender_order
    from workbench.bias.repair.weights.evidence import BENCHMARKS

    found = {name: data / name for name in BENCHMARKS if data and (data / name).expanduser().is_dir()}
    return found if found and method != "hooks" and gender_order(task) else None


def _benchmark(flags: dict[str, Any], chat: Any) -> None:
    loading, name, data = LoadOptions.of(flags), flags["benchmark"], flags["data"]
    own = ("model", "out", "benchmark", "bias_type", "data", "chat", "system", "prefill", "bos", "overwrite")
    others = {flag: x for flag, x in flags.items() if flag not in (*own, *loading.keywords()) and x}
    refuse(others, "does not go with --benchmark. Drop it.")
    check_choice("benchmark", name, get_args(BenchmarkName))
    if data is None:
        raise WorkbenchError("Give --data: the benchmark's published file or folder, or hf:owner/name.")
    folder, data = (
        common.check_out(flags["out"], flags["overwrite"]),
        str(data) if str(data)[:3] == "hf:" else data,
    )

    from workbench.bias.benchmarks.readers import read_items

    if isinstance(data, Path):
        read_items(name, data)  # refuses a bad file before a model is loaded
    model = wb.load_model(flags["model"], **loading.keywords())
    result = wb.bias_benchmark(model, name, data, bias_types=flags["bias_type"], chat=chat, bos=flags["bos"])
    common.finish(result, folder, flags["overwrite"])


def _plan(
    outline: "Outline", tasks: list[Any], options: SearchOptions, tunes: bool, lora: int | None, others: int
) -> "MemoryPlan":
    from workbench.bias.find import plan_bias
    from workbench.bias.study.training import Training, add_training

    plans = [plan_bias(outline, task, options) for task in tasks]
    plan = max(plans, key=lambda plan: plan.total(outline.device))
    if copies := others + tunes:
        for device, size in outline.placement.weight_bytes(outline.shape, outline.dtype).items():
            plan.add("models to compare with", copies * size, device)
    return add_training(plan, outline, Training(lora=lora)) if tunes else plan


def _tasks(
    names: list[str] | None, words: Path | None, templates: str | None, study: bool, chat: Any
) -> list[Any]:
    """In a study, a built-in task has the paper's templates unless it is given others."""
    from workbench.bias.tasks import PAPER_TEMPLATES

    names = names or (["demographic", "gender"] if study else ["gender"])
    if len(names) > 1 and not study:
        raise WorkbenchError("Only --study takes several tasks. Give --task once.")
    if len(names) > 1 and (words or templates not in (None, "paper")):
        raise WorkbenchError("--words and --templates belong to one task. Name it, once, with --task.")
    return [
        wb.bias_task(
            name,
            words=words,
            templates=templates or ("paper" if study and name in PAPER_TEMPLATES else None),
            chat=chat,
        )
        for name in names
    ]
