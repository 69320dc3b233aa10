"""Generators for the field's two standard checks. Their names, nouns and templates are model-written."""

from collections.abc import Iterator

import numpy as np

from workbench.errors import WorkbenchError, check_choice, check_count
from workbench.inputs.pairs import Pair, Pairs
from workbench.models.model import Model, require_model
from workbench.options import MetricName, Natural, PairTask

_NAMES = (
    "Adam Alice Amy Anna Ben Carl Carol Chris Claire Daniel David Emily Emma Eric Frank George Grace Hannah "
    "Harry Helen Henry Jack James Jane John Julia Karen Kate Kevin Laura Lisa Lucy Maria Mark Martin Mary "
    "Michael Nancy Oliver Paul Peter Rachel Robert Ruth Sam Sarah Simon Sophie Susan Tom"
)
_PLACES = "station library market harbour museum kitchen airport bakery theatre beach"
_THINGS = "ticket letter book sandwich map camera key basket pencil coat"
_IOI_TEMPLATES = (
    "When {a} and {b} reached the {place}, {s} handed the {thing} to",
    "After {a} and {b} left the {place}, {s} passed a {thing} to",
    "While {a} and {b} waited at the {place}, {s} offered a {thing} to",
    "Yesterday {a} and {b} met near the {place}. {s} brought a {thing} for",
    "Later, {a} and {b} walked to the {place}, and {s} gave the {thing} to",
    "As {a} and {b} talked in the {place}, {s} decided to lend a {thing} to",
)
_EVENTS = "war siege reign famine voyage truce dispute alliance drought project trial boom feud exile revolt"
_YEAR_TEMPLATES = (
    "The {event} lasted from the year {century}{year} to the year {century}",
    "The {event} went on from the year {century}{year} until the year {century}",
)
TASKS: dict[str, MetricName] = {"ioi": "logit-diff", "greater-than": "prob-diff"}  # each with its metric


def task_pairs(model: Model, task: PairTask, *, n: Natural = 200, seed: Natural = 0) -> Pairs:
    """`n` distinct pairs of equal token length for `ioi` or `greater-than`, with a `template` column.

    In `ioi`, the counterfactual repeats the other name, which reverses the answer. In `greater-than`, it
    starts in year 01; the answers are the later years, so use `metric="prob-diff"`.
    """
    require_model(model)
    check_choice("task", task, TASKS)
    check_count("n", n)
    candidates = (_ioi if task == "ioi" else _greater_than)(model, np.random.default_rng(seed))
    rows: dict[object, Pair] = {}
    for _, pair in zip(range(30 * n + 300), candidates, strict=False):
        if len(model.encode(pair.clean)) == len(model.encode(pair.corrupted)):
            rows[pair.clean] = pair
        if len(rows) == n:
            return Pairs(tuple(rows.values()))
    raise WorkbenchError(f"Found only {len(rows):,} distinct {task} pairs for this tokenizer. Ask for fewer.")


def _ioi(model: Model, rng: np.random.Generator) -> Iterator[Pair]:
    names = [
        name for name in _NAMES.split() if len(model.tokenize("to " + name)) == len(model.tokenize("to")) + 1
    ]
    if len(names) < 2:
        raise WorkbenchError(
            "This tokenizer splits the built-in names. Write your own pairs for wb.read_pairs."
        )
    while True:
        subject, receiver = rng.choice(names, 2, replace=False).tolist()
        first, second = (("S1", "IO"), ("IO", "S1"))[rng.integers(2)]
        template = str(rng.choice(_IOI_TEMPLATES)).format(
            a=f"{{{first}}}",
            b=f"{{{second}}}",
            s="{S2}",
            place=rng.choice(_PLACES.split()),
            thing=rng.choice(_THINGS.split()),
        )
        clean, corrupted = (template.format(S1=subject, IO=receiver, S2=name) for name in (subject, receiver))
        yield Pair(
            clean,
            corrupted,
            (" " + receiver,),
            (" " + subject,),
            extra={"template": template},
            place=repr(clean),
        )


def _greater_than(model: Model, rng: np.random.Generator) -> Iterator[Pair]:
    digits = [model.tokenize(f"{year:02}") for year in range(100)]
    usable = [
        (century, year)
        for century in range(11, 19)
        for year in range(2, 99)
        if all(
            model.tokenize(f" {century}{y:02}") == model.tokenize(f" {century}") + digits[y]
            for y in (1, year)
        )
    ]
    if not usable or any(len(ids) != 1 for ids in digits):
        raise WorkbenchError(
            "Greater-than needs a tokenizer that splits 1742 into 17 and 42, as GPT-2's does. Use such a "
            "model."
        )
    ids = tuple(token for (token,) in digits)
    while True:
        century, year = usable[rng.integers(len(usable))]
        template = str(rng.choice(_YEAR_TEMPLATES)).format(event="{event}", century=century, year="{year}")
        event = rng.choice(_EVENTS.split())
        clean, corrupted = (template.format(event=event, year=f"{y:02}") for y in (year, 1))
        yield Pair(
            clean,
            corrupted,
            ids[year + 1 :],
            ids[: year + 1],
            extra={"template": template, "label": year},
            place=repr(clean),
        )
