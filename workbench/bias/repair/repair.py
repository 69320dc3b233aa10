"""Fit a repair on some words, choose its size on others, and judge it on the rest."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd

from workbench.base.hashing import digest
from workbench.bias.repair.baselines import TRADE_OFF_TOKENS, measure_trade_off
from workbench.bias.repair.fitting import fit_edits
from workbench.bias.repair.judging import Judge
from workbench.bias.repair.results import BiasRepair
from workbench.bias.repair.search import RANKS, Validation, candidate_layers, choose
from workbench.bias.repair.splits import goal_of, split_task, split_text
from workbench.bias.tasks import BiasTask, bias_task
from workbench.damage.suite import SUITE_OPTIONS, damage_suite
from workbench.edges.graph import Graph
from workbench.errors import WorkbenchError, check_choice, check_count
from workbench.inputs.chat import Wrapping
from workbench.inputs.labelled import find_sets
from workbench.inputs.prompts import wants_bos
from workbench.models.model import Model, require_model
from workbench.options import BiasTaskName, Natural, Rule, Texts
from workbench.results.bootstrap import too_few
from workbench.results.provenance import provenance

_DAMAGE_OPTIONS = [name for name in SUITE_OPTIONS if name not in ("bos", "seed")]  # those are the repair's


def repair_bias(
    model: Model,
    task: BiasTaskName | BiasTask = "gender",
    *,
    aim: Literal["even", "average"] | None = None,
    texts: Texts = None,
    test_texts: Texts = None,
    damage: Annotated[Mapping[str, Any] | None, Rule(options_of="collateral_damage")] = None,
    layer: int | None = None,
    rank: Natural | None = None,
    keep: float = 0.8,
    max_kl: float = 0.003,
    baselines: bool = True,
    bos: bool | None = None,
    seed: Natural = 0,
) -> BiasRepair:
    """Learn an edit that evens out the words' leans, and judge it on words and templates that it never saw.

    The `aim` is `"even"` odds for a task with gendered pronouns or anchors, and else the words' `"average"`.
    The edit replaces a few directions of the stream after one block, at tokens that look like the task's
    words. Its `layer` and `rank`, unless given, are those that leave the least bias on validation words while
    they `keep` that share of the anchors' gap and stay within `max_kl` nats a token on `texts`. An edit that
    breaks a limit or adds bias is weakened, and refused if that does not help.

    Perplexity is measured on `test_texts`, or else on a held-out third of `texts`. `damage` has options of
    `collateral_damage`, such as `data` or `blimp`. `baselines` also measures blunter interventions.
    """
    anatomy, task = require_model(model).anatomy, bias_task(task)
    graph = Graph.of(anatomy)
    _check(anatomy.layers, anatomy.width, layer, rank, keep, max_kl, seed)
    if (wrapping := Wrapping.of(task.chat)) and wrapping.repeats:
        raise WorkbenchError("A repair finds each word at one place. Put {prompt} in the task's chat once.")
    damage, test_texts = _damage_options(damage, test_texts)
    goal, parts, bos = goal_of(task, aim), split_task(task, seed), wants_bos(model.tokenizer, bos)
    general = split_text(model, texts, test_texts, bos=bos, seed=seed)
    suite = damage_suite(model, texts=general.test, bos=bos, seed=seed, **damage)
    judge = Judge(model, parts.test, goal, bos=bos, seed=seed)

    layers = candidate_layers(anatomy.layers) if layer is None else [int(layer)]
    ranks = [r for r in RANKS if r == 1 or 4 * r <= anatomy.width] if rank is None else [int(rank)]
    validate = Validation(model, parts.validation, goal, general.validation, layers, bos=bos)
    fitted = fit_edits(model, parts.fit, goal, general.fit, layers, max(ranks), bos=bos, seed=seed)
    edit, search = choose(fitted, layers, ranks, validate, keep=keep, max_kl=max_kl)
    after, estimates = judge(edit.applied(model))
    harm = suite.measure({"repair": edit})

    notes = [*parts.test.notes, *judge.notes, *general.notes]
    notes += too_few(len(parts.test.words), f"test {task.noun}", "the change in bias")
    chosen = search[search["chosen"]].iloc[0]
    if chosen["strength"] < 1:
        notes.append(f"To stay within its limits, the edit was weakened to {chosen['strength']:.0%}.")
    if chosen["changed_side"]:
        notes.append(f"Among the validation anchors, {chosen['changed_side']}.")
    if rank is not None and edit.rank < rank:
        notes.append(f"The gradients span only {edit.rank} directions, so that is the rank.")
    trade_off = pd.DataFrame()
    if baselines:
        try:
            trade_off = measure_trade_off(
                model, edit, estimates, judge, parts.fit, general, bos=bos, seed=seed
            )
        except WorkbenchError as error:  # the repair is fitted and judged by now, and worth keeping
            notes.append(f"The blunter interventions could not be measured. {error}")
    options = {
        "task": task.name,
        "aim": goal.aim,
        "text": general.name,
        "layer": layer,
        "rank": rank,
        "keep": keep,
        "max_kl": max_kl,
    }
    options |= {"bos": bos, "trade_off_tokens": TRADE_OFF_TOKENS}
    return BiasRepair(
        provenance=provenance(
            model.identity, data=digest([task._content(), general.digest]), options=options, seed=seed
        ),
        notes=tuple(dict.fromkeys([*notes, *harm.notes])),
        graph=graph,
        edit=edit,
        fit=replace(parts.fit, notes=()),
        validation=replace(parts.validation, notes=()),
        test=replace(parts.test, notes=()),
        before=judge.before,
        after=after,
        estimates=estimates,
        damage=harm,
        search=search,
        trade_off=trade_off,
        titles=goal.titles,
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
