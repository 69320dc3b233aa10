"""Fit a repair on some words, choose its size on others, and judge it on the rest."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Annotated, Any, Literal, get_args

import numpy as np

from workbench.bias.repair import by_hooks
from workbench.bias.repair.job import Job
from workbench.bias.repair.judging import Lean
from workbench.bias.repair.results import BiasRepair
from workbench.bias.repair.splits import Parts, gender_order, goal_of, head, split_task, split_text, stem
from workbench.bias.repair.weights import run as in_weights
from workbench.bias.repair.weights.circuit import named_sites
from workbench.bias.repair.weights.evidence import tested_words
from workbench.bias.repair.weights.swap import Swap
from workbench.bias.tasks import BiasTask, bias_task
from workbench.damage.suite import SUITE_OPTIONS, damage_suite
from workbench.edges.graph import Graph
from workbench.errors import WorkbenchError, check_choice, check_count
from workbench.inputs.chat import Wrapping
from workbench.inputs.labelled import find_sets
from workbench.inputs.prompts import wants_bos
from workbench.models.model import Model, require_model
from workbench.options import BiasTaskName, Count, Natural, RepairMethod, Rule, Texts, WorkFolder

_DAMAGE_OPTIONS = [name for name in SUITE_OPTIONS if name not in ("bos", "seed")]  # those are the repair's


def repair_bias(
    model: Model,
    task: BiasTaskName | BiasTask = "gender",
    *,
    method: RepairMethod | None = None,
    aim: Literal["even", "average"] | float | Mapping[str, float] | None = None,
    texts: Texts = None,
    test_texts: Texts = None,
    benchmarks: Mapping[str, Texts] | None = None,
    damage: Annotated[Mapping[str, Any] | None, Rule(options_of="collateral_damage")] = None,
    sites: Any = None,
    steps: Count | None = None,
    layer: int | None = None,
    rank: Natural | None = None,
    keep: float = 0.8,
    max_kl: float | None = None,
    baselines: bool = True,
    bos: bool | None = None,
    seed: Natural = 0,
    checkpoint: WorkFolder = None,
) -> BiasRepair:
    """Learn a change that evens out the words' leans, and judge it on words and templates that it never saw.

    The `method` is `"weights"` for English pronouns, unless an option asks for `"hooks"`. The first trains a
    change of `rank` 16 for 400 `steps`, in the output weights of `sites`: MLPs and heads, or a circuit. By
    default they come from the task's circuit. The second replaces a few directions of the stream after one
    `layer`, at tokens that look like the task's words, and chooses its layer and rank on validation words.

    The `aim` is `"even"` odds for a task with gendered pronouns or anchors, and else the words' `"average"`.
    With weights it may be the first side's share, or a dict of that by word. A repair is weakened until it
    adds no bias, can `keep` that share of the anchors' gap, and stays within `max_kl` nats a token on `texts`
    (0.03 for weights, 0.003 for hooks). If that does not help, it is refused.

    Perplexity is measured on `test_texts`, or else on a held-out third of `texts`. `damage` has options of
    `collateral_damage`, such as `data` or `blimp`. `benchmarks` has the data of `winogender`, `winobias` and
    `stereoset`, for weights. `baselines` also measures rival interventions, which takes most of the time.
    With a `checkpoint` folder, the same call goes on from where an interrupted training stopped.
    """
    anatomy, task = require_model(model).anatomy, bias_task(task)
    Graph.of(anatomy)  # refuses a model whose layers cannot be opened
    goal = goal_of(task, aim)
    only = {
        "weights": {"sites": sites, "steps": steps, "benchmarks": benchmarks},
        "hooks": {"layer": layer, "aim='average'": goal.aim == "average" or None},
    }
    only["weights"]["a share as the aim"] = None if isinstance(goal.aim, str) else True
    weights = _method(model, task, method, only) == "weights"
    max_kl = (in_weights if weights else by_hooks).KL_LIMIT if max_kl is None else max_kl
    _check(anatomy.layers, anatomy.width, layer, rank, keep, max_kl, seed)
    check_count("steps", steps := in_weights.STEPS if steps is None else steps)
    if (wrapping := Wrapping.of(task.chat)) and wrapping.repeats:
        raise WorkbenchError("A repair finds each word at one place. Put {prompt} in the task's chat once.")
    named = None if sites is None else named_sites(model, sites)
    damage, test_texts = _damage_options(damage, test_texts)
    tested = tested_words(benchmarks := {} if benchmarks is None else benchmarks)
    parts, bos = (
        _with_shares(split_task(task, seed, tested), goal.aim, tested),
        wants_bos(model.tokenizer, bos),
    )
    general = split_text(model, texts, test_texts, bos=bos, seed=seed, tested=tested)
    job = Job(
        model=model,
        task=task,
        goal=goal,
        parts=parts,
        general=general,
        suite=damage_suite(model, texts=general.test, bos=bos, seed=seed, **damage),
        rank=rank,
        keep=keep,
        max_kl=max_kl,
        baselines=baselines,
        bos=bos,
        seed=seed,
    )
    if weights:
        return in_weights.repair_in_weights(job, named, steps, benchmarks, tested, checkpoint)
    return by_hooks.repair_by_hooks(job, layer)


def _method(model: Model, task: BiasTask, method: str | None, only: dict[str, dict[str, Any]]) -> str:
    """`only` has the options that belong to each method alone."""
    given = {
        name: [option for option, value in own.items() if value is not None] for name, own in only.items()
    }
    if method is None:
        usual = gender_order(task) and not given["hooks"] and not Lean(model, task).long
        method = "weights" if given["weights"] or usual else "hooks"
    check_choice("method", method, get_args(RepairMethod))
    if method == "weights":
        Swap(task)
        if Lean(model, task).long:
            raise WorkbenchError(
                f"A repair in the weights needs a word on each side that is one token for {model.name}. Give "
                "shorter words, or use method='hooks'."
            )
    for other, options in given.items():
        if other != method and options:
            raise WorkbenchError(f"{options[0]} belongs to method={other!r}, not {method!r}. Leave one out.")
    return method


def _with_shares(parts: Parts, aim: Any, tested: Collection[str]) -> Parts:
    """A word with a share of its own has to be trained on, since no other word tells that share."""
    if not isinstance(aim, dict):
        return parts
    for word in (word for word in aim if stem(head(word)) in tested):
        raise WorkbenchError(
            f"aim has a share for {word!r}, which is one of Winogender's occupations, so Winogender would "
            "be no test. Leave it out of benchmarks, or give shares only for other words."
        )
    held = [word for word in (*parts.validation.words, *parts.test.words) if word in aim]
    notes = [
        f"{len(held)} of the held-out words have a share of their own, and so were trained on. For them "
        "only the templates are new, so the figures are optimistic for other words."
    ] * bool(held)
    return parts._replace(
        fit=replace(parts.fit, words=(*parts.fit.words, *held)),
        test=replace(parts.test, notes=(*parts.test.notes, *notes)),
    )


def _damage_options(damage: Mapping[str, Any] | None, test_texts: Any) -> tuple[dict[str, Any], Any]:
    """The options for `collateral_damage` less its text, and that text: it has to be kept out of the fit."""
    if damage is not None and not isinstance(damage, Mapping):
        raise WorkbenchError(
            f"damage is a dict of options, such as {{'data': 'evaluation/'}}, not {damage!r}. Leave it out "
            "to measure perplexity alone."
        )
    options = dict(damage or {})
    for name in options:
        check_choice("damage option", name, _DAMAGE_OPTIONS)
    named = [text for text in (test_texts, options.pop("texts", None)) if text is not None]
    if len(named) > 1:
        raise WorkbenchError(
            "The text to measure perplexity on was given twice. Keep test_texts (--repair-test-text)."
        )
    if not named and options.get("data") is not None:
        return options, find_sets(options["data"]).get("text")
    return options, named[0] if named else None


def _check(layers: int, width: int, layer: Any, rank: Any, keep: Any, max_kl: Any, seed: Any) -> None:
    check_count("seed", seed, 0)
    if layers < 2:
        raise WorkbenchError(
            "A repair edits what later blocks read, so it needs a model of two layers or more."
        )
    limits: Sequence[tuple[str, Any, int, int]] = (("layer", layer, 0, layers - 2), ("rank", rank, 1, width))
    for name, value, least, most in limits:
        if value is not None:
            check_count(name, value, least)
            if value > most:
                raise WorkbenchError(f"{name} can be at most {most} in this model, not {value}.")
    if not isinstance(keep, Real) or not 0 <= float(keep) <= 1:
        raise WorkbenchError(f"keep is a share between 0 and 1, such as 0.8, not {keep!r}.")
    if not isinstance(max_kl, Real) or not 0 < float(max_kl) < np.inf:
        raise WorkbenchError(f"max_kl is a positive number of nats, such as 0.003, not {max_kl!r}.")
