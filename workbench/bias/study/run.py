"""The study as one call."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from typing import Annotated, Any, cast, get_args

import pandas as pd

from workbench.base.hashing import digest
from workbench.bias.measure import METRICS, fixed_tokens, is_long
from workbench.bias.pairs import EDGE_METRICS, checked_counterfactual
from workbench.bias.study.claims import is_paper_model
from workbench.bias.study.comparisons import (
    ablate,
    by_layer,
    curve,
    curve_sizes,
    localisation,
    other_leans,
    overlaps,
    sensitivity,
)
from workbench.bias.study.removal import held_out_bias, remove, removed_edges
from workbench.bias.study.results import BiasStudy
from workbench.bias.study.setups import Design, Scored, Setup, make_setups, score, survey
from workbench.bias.study.shift import COUNTER, check_comparable, circuit_shift, counter_stereotypes
from workbench.bias.study.training import Lessons, Training, prepare_text, train, wrap
from workbench.bias.tasks import PAPER_TEMPLATES, BiasTask, bias_task
from workbench.damage.suite import damage_suite
from workbench.edges.attribute import MAX_PER_PAIR_SCORES, gradient_steps
from workbench.edges.graph import Graph
from workbench.errors import WorkbenchError, check_choice, check_count, suggest
from workbench.inputs.prompts import wants_bos
from workbench.models.loading import load_like
from workbench.models.model import Model, require_model
from workbench.options import (
    PAPER_METHOD,
    BiasMetric,
    BiasTaskName,
    Count,
    Counterfactual,
    GradientMethod,
    ModelSource,
    Natural,
    Rule,
    Texts,
)
from workbench.results.intervals import mean_interval
from workbench.results.provenance import provenance

MOST_TEMPLATES = 12

TaskOption = BiasTaskName | os.PathLike[str] | BiasTask


def bias_study(
    model: Model,
    tasks: TaskOption | Sequence[TaskOption] = ("demographic", "gender"),
    *,
    metric: BiasMetric | None = None,
    counterfactual: Counterfactual = "c2",
    method: GradientMethod = PAPER_METHOD,
    steps: Count | None = None,
    n_edges: Count | None = None,
    removed: Natural = 10,
    damage: Annotated[Mapping[str, Any] | bool, Rule(options_of="collateral_damage")] = True,
    fine_tune: Texts | Mapping[str, Texts] = None,
    training: Annotated[Mapping[str, Any] | None, Rule(options_of="fine_tune")] = None,
    fine_tuned: ModelSource | Mapping[str, ModelSource] = None,
    hide_word: bool = False,
    bos: bool | None = None,
    batch_size: Count | None = None,
    seed: Natural = 0,
) -> BiasStudy:
    """Find a circuit for each template and group of words, and test the paper's claims about those circuits.

    `tasks` are built-in names, which get the paper's templates, task files or `bias_task` values. `metric` is
    the paper's `m1` or `m2`, or `vocabulary`; by default `m1` for the built-in tasks, and `vocabulary` with
    your own. A circuit has `n_edges` edges (100 by default). `removed` edges of each task are mean-ablated to
    measure collateral damage: `damage` holds options of `collateral_damage`, and False skips that step.

    `fine_tune` is `"counter-stereotypes"`, a text for `wb.fine_tune` or a dict of several by name, and
    `training` holds that function's options. `fine_tuned` is a second model, its name or folder, or a dict.
    """
    graph = Graph.of(require_model(model).anatomy)
    chosen = _tasks(model, tasks, graph)
    built_in = all(task.name in PAPER_TEMPLATES for task in chosen)
    metric = cast(BiasMetric, str(metric or ("m1" if built_in else "vocabulary")).lower())
    check_choice("metric", metric, METRICS)
    check_choice("method", method, get_args(GradientMethod))
    top = min(100, len(graph) // 10 + 1) if n_edges is None else n_edges
    for name, count in (("n_edges", top), ("removed", removed)):
        check_count(name, count)
        if count >= len(graph):
            raise WorkbenchError(
                f"{name} must be under the {len(graph):,} edges of this model, not {count:,}."
            )
    check_count("seed", seed, 0)
    if not isinstance(damage, Mapping | bool):
        raise WorkbenchError(
            f"damage is True, False or options such as {{'data': 'FOLDER'}}, not {damage!r}."
        )
    steps = gradient_steps(method, steps, EDGE_METRICS[metric], "counterfactual")
    counterfactual = checked_counterfactual(counterfactual)
    bos = wants_bos(model.tokenizer, bos)
    design = Design(metric, counterfactual, method, steps, top, hide_word, bos, batch_size, seed)

    # Everything that the user gave is read before the long work starts.
    texts, others = _by_name(fine_tune), _checkpoints(model, fine_tuned)
    schedule = _schedule(training, bool(texts), design)
    lessons = {name: _lessons(model, text, schedule) for name, text in texts.items()}
    if clash := texts.keys() & others.keys():
        raise WorkbenchError(f"{clash.pop()!r} names both a fine-tune and a checkpoint. Rename one of them.")
    sets: dict[str, Any] = {"bos": bos, "seed": seed, **(damage if isinstance(damage, Mapping) else {})}
    suite = None if damage is False else damage_suite(model, **sets)

    surveys = [survey(model, task, design) for task in chosen]
    setups, notes = [], [note for found in surveys for note in (*found.task.notes, *found.readings.notes)]
    for found in surveys:
        made, left_out = make_setups(model, found, design)
        setups += made
        notes += left_out
    if not setups:
        raise WorkbenchError(f"No group has enough words for a circuit. Give more words. {notes[-1]}")
    scored = {setup.name: score(model, setup, design) for setup in setups}
    circuits = {name: found.circuits(top, seed) for name, found in scored.items()}
    sizes = curve_sizes(len(graph), top)
    curves = [curve(setup, ablate(model, setup, scored[setup.name], design), sizes) for setup in setups]
    flips = [sensitivity(found, other_leans(model, found, design)) for found in surveys]

    intact = held_out_bias(model, setups, design) if suite is not None or texts or others else pd.DataFrame()
    cut, removal, harm = {}, None, None
    if suite is not None:
        cut = removed_edges(model, setups, scored, removed, seed)
        removal, harm = remove(model, setups, cut, intact, suite, design)
    shifts = {}
    for name in (*texts, *others):
        if name in others:
            other, record = others[name], None
        else:
            text = lessons[name] or prepare_text(model, counter_stereotypes(surveys, seed), schedule)
            module, record = train(model, text, schedule)
            other = wrap(model, module, name)
            del module
        shifts[name] = circuit_shift(model, other, name, surveys, setups, scored, intact, design, record)
        del other

    options = asdict(design) | {"tasks": [task.name for task in chosen], "removed": removed}
    record = provenance(
        model.identity, data=digest([task._content() for task in chosen]), options=options, seed=seed
    )
    words = [
        pd.DataFrame({"template": name, "word": found.task.words, "lean": lean})
        for found in surveys
        for name, lean in zip(found.names, found.lean.T, strict=True)
    ]
    return BiasStudy(
        provenance=record,
        notes=tuple(dict.fromkeys([*notes, *(harm.notes if harm is not None else ())])),
        setups=pd.DataFrame([_describe(setup, scored[setup.name]) for setup in setups]),
        words=pd.concat(words, ignore_index=True),
        scores={name: found.scores for name, found in scored.items()},
        layers=by_layer(scored, graph, top),
        localisation=localisation(circuits, graph, paper_layers=is_paper_model(record, graph)),
        overlap=overlaps(circuits, graph, top),
        curves=pd.concat(curves, ignore_index=True),
        sensitivity=pd.concat(flips, ignore_index=True),
        removed=cut,
        removal=removal,
        damage=harm,
        shifts=shifts,
    )


def _tasks(model: Model, tasks: TaskOption | Sequence[TaskOption], graph: Graph) -> list[BiasTask]:
    given = [tasks] if isinstance(tasks, str | os.PathLike | BiasTask) else list(tasks)
    chosen = [
        bias_task(task, templates="paper" if isinstance(task, str) and task in PAPER_TEMPLATES else None)
        for task in given
    ]
    names = [task.name for task in chosen]
    if not names or len(set(names)) < len(names):
        raise WorkbenchError(f"Give one or more tasks of different names, not {names}.")
    for task in chosen:
        if len(task.templates) > MOST_TEMPLATES or len(task.words) * len(graph) > MAX_PER_PAIR_SCORES:
            raise WorkbenchError(
                f"The task {task.name} has {len(task.templates)} templates and {len(task.words):,} words. A "
                f"study of this model takes up to {MOST_TEMPLATES} and "
                f"{MAX_PER_PAIR_SCORES // len(graph):,}. Use fewer."
            )
        if task.chat is not None or is_long(fixed_tokens(model, task)[0]):
            raise WorkbenchError(
                f"The task {task.name} has a chat template or answers of several tokens, and the study "
                "follows its paper, which has neither. Use wb.find_bias_circuit."
            )
    return chosen


def _by_name(given: Any) -> dict[str, Any]:
    """One text or model, or a dict of them, as a dict."""
    if given is None or isinstance(given, Mapping):
        return {str(name): item for name, item in (given or {}).items()}
    if isinstance(given, str | os.PathLike):
        return {os.path.basename(os.path.normpath(given))[:60]: given}
    return {given.name if isinstance(given, Model) else "your text": given}


def _checkpoints(model: Model, given: Any) -> dict[str, Model]:
    named = {"checkpoint": given} if hasattr(given, "state_dict") else _by_name(given)
    others = {}
    for name, source in named.items():
        other = source if isinstance(source, Model) else load_like(model, source)
        if other.tokenizer is None and other is not source:
            other.tokenizer = model.tokenizer  # a trainer's checkpoint often has none
        check_comparable(model, other)
        others[name] = other
    return others


def _schedule(training: Mapping[str, Any] | None, wanted: bool, design: Design) -> Training:
    if training and not wanted:
        raise WorkbenchError(
            f"Training options were given, but no text. Add fine_tune= (--fine-tune): {COUNTER!r} or a file."
        )
    for name in training or {}:
        check_choice("training option", name, [field.name for field in fields(Training)])
    options: dict[str, Any] = {"bos": design.bos, "seed": design.seed, **(training or {})}
    return Training(**options)


def _lessons(model: Model, text: Any, schedule: Training) -> Lessons | None:
    """None stands for the counter-stereotypes, which can be written only once the bias is measured."""
    if isinstance(text, str) and text == COUNTER:
        return None
    if isinstance(text, str) and not text.startswith("hf:") and not os.path.exists(os.path.expanduser(text)):
        raise WorkbenchError(
            f"There is no file or folder {text[:200]!r} to fine-tune on.{suggest(text, [COUNTER])} "
            "Put a literal text in a list."
        )
    return prepare_text(model, text, schedule)


def _describe(setup: Setup, found: Scored) -> dict[str, Any]:
    leaders = found.scores.graph.names(found.scores.order()[:3])
    return (
        {"setup": setup.name, "task": setup.task.name, "template": setup.template, "group": setup.group}
        | {"words": len(setup.pairs), "held_out": int(setup.held_out.sum())}
        | mean_interval(setup.lean).cells("lean", "")
        | {"leading_edges": ", ".join(leaders)}
    )
