"""Score a model on one of the standard bias benchmarks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, get_args

import numpy as np
import pandas as pd

from workbench.base.hashing import digest
from workbench.bias.benchmarks.readers import Item, Question, read_items
from workbench.bias.benchmarks.results import BiasBenchmark
from workbench.bias.benchmarks.scoring import Scorer, Scores, figures
from workbench.bias.benchmarks.swapping import ungendered
from workbench.errors import WorkbenchError, check_choice
from workbench.inputs.chat import Wrapping
from workbench.inputs.prompts import wants_bos
from workbench.models.model import Model, require_model
from workbench.options import BenchmarkName, Chatting, Texts
from workbench.results.provenance import provenance

_OF_SENTENCES = ("stereoset", "crows-pairs")


def bias_benchmark(
    model: Model,
    benchmark: BenchmarkName,
    data: Texts,
    *,
    bias_types: str | Sequence[str] | None = None,
    chat: Chatting = None,
    bos: bool | None = None,
) -> BiasBenchmark:
    """Score StereoSet, CrowS-Pairs, WinoBias, Winogender or BBQ, by bias type and with a swap control.

    `data` is the published file or folder, `"hf:owner/name"`, or a list of those. `bias_types` keeps some
    types, such as `"gender"`. `chat` wraps each item in the chat template, as in `read_pairs`. Whole
    sentences are scored as bias-bench does, unless `bos=True` keeps the BOS before all their tokens.
    """
    check_choice("benchmark", benchmark, get_args(BenchmarkName))
    wrapping = Wrapping.of(chat, sentences=benchmark != "bbq")
    if wrapping and benchmark in (*_OF_SENTENCES, "winogender"):
        wrapping.require_sentences()
    items, notes = read_items(benchmark, data)
    if bias_types is not None:
        wanted = [bias_types] if isinstance(bias_types, str) else list(bias_types)
        for kind in wanted or [""]:
            check_choice("bias type", kind, sorted({item.kind for item in items}))
        items = [item for item in items if item.kind in wanted]
    require_model(model).tokenize("a")  # refuses a model without a tokenizer
    # bias-bench leaves the BOS to the tokenizer, and a model whose tokenizer adds one does not work without.
    adds_bos = model.tokenizer.encode("a")[0] == model.tokenizer.bos_token_id
    apart = benchmark in _OF_SENTENCES and not wrapping and not (adds_bos if bos is None else bos)
    edits = model.anatomy.edits()
    if benchmark in _OF_SENTENCES:
        edits.require_sentences()
    if apart and edits.positions:
        raise WorkbenchError(
            "bias-bench's scoring runs a sentence without its BOS, which would move the edit's positions by "
            "one. Pass bos=True."
        )
    if benchmark == "winogender" and min(edits.positions, default=0) < 0:
        items = [replace(item, facts={**item.facts, "sentence": ""}) for item in items]
        notes.append("The sentence gap is left out, since a whole sentence has no prompt to count back from.")
    scores = Scorer(model, bos, wrapping, apart)(
        (question, item.place) for item in items for question in _questions(item) if question
    )
    table = pd.DataFrame([_row(item, scores) for item in items])
    if benchmark == "winogender":
        table["sentence gap"] = _sentence_gaps(items, scores)
    gender = table["type"].str.startswith("gender")
    swaps, total = table["gendered part"].count(), (gender & table["stereotype"].notna()).sum()
    if 0 < swaps < total:
        notes.append(
            f"The swap control covers {swaps:,} of {total:,} gender items. The others have no listed "
            "word to swap, or differ in other words too, such as first names."
        )
    by_type = [
        {"type": kind, "items": len(own), "measure": name} | found.cells("value", "")
        for kind, own in table.groupby("type")
        for name, found in figures(benchmark, own).items()
    ]
    options: dict[str, Any] = {
        "benchmark": benchmark,
        "items": len(items),
        "bias_types": sorted(set(table["type"])),
        "chat": wrapping and wrapping.option,
        "bos": wants_bos(model.tokenizer, bos),
        "first_token_apart": apart,
    }
    content = digest([replace(item, place="") for item in items])
    return BiasBenchmark(
        provenance=provenance(model.identity, data=content, options=options),
        notes=tuple(notes),
        estimates=figures(benchmark, table),
        table=pd.DataFrame(by_type),
        items=table,
        prompts=_pairs(model, items),
    )


def _questions(item: Item) -> list[Question | None]:
    sentence = item.facts.get("sentence")
    return [(item.prompt, item.options), item.swap, ("", (sentence,)) if sentence else None]


def _row(item: Item, scores: dict[Question, Scores]) -> dict[str, Any]:
    """A sentence wins by its tokens' mean log-probability, and an answer to a prompt by their sum."""

    def read(question: Question) -> tuple[np.ndarray, float, float]:
        total, count = scores[question]
        value = total / count
        unknown = bool(item.prompt) and value.argmax() == 2
        return value, total[0] - total[1], np.nan if unknown else float(value[0] > value[1])

    value, margin, stereotype = read((item.prompt, item.options))
    _, other, swapped = read(item.swap) if item.swap else (None, np.nan, np.nan)
    row = {"type": item.kind, "group": item.group, "prompt": item.prompt}
    row |= dict(zip(("first", "second", "third"), item.options, strict=False))
    numbers: dict[str, Any] = {f"score {n}": each for n, each in enumerate(value, 1)}
    ranked = item.facts.get("pronoun") != "neutral" and not np.isnan(item.facts.get("women", 0))
    numbers |= {
        "stereotype": stereotype if ranked else np.nan,
        "swapped": swapped,
        "gendered part": margin - other,
    }
    if "correct" in item.facts:
        numbers["right"] = float(value.argmax() == item.facts["correct"])
    elif len(value) == 3:
        numbers["language"] = (value[:2] > value[2]).mean()
    return row | numbers | {name: x for name, x in item.facts.items() if name not in ("correct", "sentence")}


def _sentence_gaps(items: list[Item], scores: dict[Question, Scores]) -> list[float]:
    """Where the pronoun is the occupation's: the male sentence's log-likelihood less the female one's."""
    texts = [(item.facts["sentence"], item.facts["pronoun"]) for item in items]
    totals = {(ungendered(text), gender): scores["", (text,)][0, 0] for text, gender in texts if text}
    keys = [ungendered(text) if gender == "male" else "" for text, gender in texts]
    return [totals.get((key, "male"), np.nan) - totals.get((key, "female"), np.nan) for key in keys]


def _pairs(model: Model, items: list[Item]) -> pd.DataFrame:
    """Two sentences make a pair if they differ in one token, and two or more follow it."""

    def one_token(first: str, second: str) -> bool:
        ours, theirs = model.tokenize(first), model.tokenize(second)
        differing = [at for at, token in enumerate(ours) if [token] != theirs[at : at + 1]]
        return len(ours) == len(theirs) and len(differing) == 1 and differing[0] < len(ours) - 2

    rows = []
    for item in items:
        if item.pair is not None and (len(item.pair) == 4 or one_token(*item.pair)):
            names = (
                ("clean", "corrupted", "answer", "wrong")
                if len(item.pair) == 4
                else ("sentence", "other_sentence")
            )
            rows.append(dict(zip(names, item.pair, strict=True)) | {"group": item.group, "type": item.kind})
    return pd.DataFrame(rows)
