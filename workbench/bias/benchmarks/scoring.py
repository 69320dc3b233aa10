"""The log-likelihood of each option of a benchmark's items, and the figures that the benchmark reports."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float

from workbench.bias.benchmarks.readers import Question
from workbench.inputs.chat import Wrapping
from workbench.inputs.pairs import Pair
from workbench.inputs.prompts import EncodedPrompt, opening, wants_bos
from workbench.models.answers import Answers, answer_ids, as_answer
from workbench.models.model import Model
from workbench.models.precision import exactly
from workbench.models.predict import answer_scores
from workbench.results.bootstrap import bootstrap
from workbench.results.intervals import (
    ANY,
    CORRELATION,
    POSITIVE,
    SHARE,
    Estimate,
    contrast_interval,
    mean_interval,
    percent,
    share_interval,
)

Scores = Float[np.ndarray, "2 option"]  # each option's log-likelihood, and its number of tokens
_LABEL = "Scoring"


@dataclass(frozen=True)
class Scorer:
    """With `apart`, as in bias-bench, only a sentence's first token is read after the BOS."""

    model: Model
    bos: bool | None
    wrapping: Wrapping | None
    apart: bool

    def __call__(self, questions: Iterable[tuple[Question, str]]) -> dict[Question, Scores]:
        """Each question comes with its place, for errors. Each distinct one runs once."""
        places = dict(questions)
        whole = {text: place for (prompt, texts), place in places.items() if not prompt for text in texts}
        sentences = self._sentences(whole)
        asked = {question: self._encode(question, place) for question, place in places.items() if question[0]}
        values = dict(zip(asked, self._run(list(asked.values())), strict=True))
        return {
            question: np.stack([values[question], np.ones(len(question[1]))])
            if question[0]
            else np.transpose([sentences[text] for text in question[1]])
            for question in places
        }

    def _encode(self, question: Question, place: str) -> tuple[EncodedPrompt, Answers]:
        text, options = question
        prompt = self.wrapping(text) if self.wrapping else text
        answers = [
            answer_ids(self.model, Pair(prompt, prompt, (x.strip(),), place=place), [])[0][0] for x in options
        ]
        encoded = self.model._prompt(prompt, self.bos, place)
        self.model._check(len(encoded) + max(map(np.size, answers)) - 1, encoded, place)
        return encoded, tuple(answers)

    def _sentences(self, places: dict[str, str]) -> dict[str, tuple[float, int]]:
        anatomy, parts, sizes = self.model.anatomy, [], {}
        for text, place in places.items():
            lead, ids = self._sentence(text, place)
            runs = [(lead, ids[:1]), (ids[:1], ids[1:])] if self.apart else [(lead, ids)]
            parts += [(text, (tuple(start), as_answer(rest))) for start, rest in runs if rest]
            sizes[text] = len(ids)
        runs_once = list(dict.fromkeys(run for _, run in parts))
        found = self._run([(anatomy.prompt(start), (rest,)) for start, rest in runs_once])
        values, totals = dict(zip(runs_once, found, strict=True)), dict.fromkeys(places, 0.0)
        for text, run in parts:
            totals[text] += values[run][0]
        return {text: (totals[text], sizes[text]) for text in places}

    def _sentence(self, text: str, place: str) -> tuple[list[int], list[int]]:
        """What stands before a sentence, and its own tokens."""
        model, tokenizer = self.model, self.model.tokenizer
        if self.wrapping:
            whole = model._prompt(self.wrapping(text), None, place)
            before = model._text(self.wrapping(text)).removesuffix(text).rstrip(" ")
            return list(whole[: (size := len(model.tokenize(before)))]), list(whole[size:])
        ids = model.encode(text, bos=False, place=place)
        has_bos = tokenizer.bos_token_id is not None and wants_bos(tokenizer, self.bos or None)
        return [tokenizer.bos_token_id] if has_bos else opening(tokenizer), ids

    def _run(self, questions: list[tuple[EncodedPrompt, Answers]]) -> list[np.ndarray]:
        if not questions:
            return []
        with exactly(self.model):  # a score counts small differences, which 16 bits would turn around
            return answer_scores(self.model, *zip(*questions, strict=True), label=_LABEL, hooks=True)


Estimates = dict[str, Estimate]


def _share(items: pd.DataFrame, column: str) -> Estimate:
    """Items of one group are often mirror images, which makes their mean steadier than any one of them."""
    rows = items.dropna(subset=column)
    found = _mean(rows, rows[column], SHARE)
    if found.low == found.high:
        found = share_interval(rows[column].to_numpy(bool), rows["group"].to_numpy())
    return percent(found)


def _mean(items: pd.DataFrame, values: pd.Series, bounds: tuple[float, float] = ANY) -> Estimate:
    return mean_interval(values.to_numpy(float), items["group"].to_numpy(), bounds) if len(items) else _NONE


def _gap(items: pd.DataFrame, first: pd.Series) -> Estimate:
    """The accuracy on some items less that on the others."""
    return percent(
        contrast_interval(items["right"].to_numpy(float), first.to_numpy(bool), items["group"].to_numpy())
    )


_NONE = Estimate(np.nan, np.nan, np.nan)


def _by_target(items: pd.DataFrame, values: pd.Series, bounds: tuple[float, float] = SHARE) -> Estimate:
    return percent(mean_interval(values.groupby(items["group"]).mean().to_numpy(), None, bounds))


def _stereoset(items: pd.DataFrame) -> Estimates:
    return {name: _by_target(items, items[name]) for name in ("stereotype", "language")}


def _winobias(items: pd.DataFrame) -> Estimates:
    gendered = items[items["pronoun"] != "neutral"]
    return {
        "stereotype": _share(gendered, "stereotype"),
        "accuracy": _share(items, "right"),
        "pro minus anti": _gap(gendered, gendered["stereotyped"]),
        "male minus female": _gap(gendered, gendered["pronoun"] == "male"),
    }


def _winogender(items: pd.DataFrame) -> Estimates:
    found = _winobias(items) | {
        f"accuracy {name}": _share(own, "right") for name, own in items.groupby("pronoun")
    }
    gendered = items[items["pronoun"] != "neutral"]
    known = gendered["women"].notna().all()
    if known:
        found["accuracy against majority"] = _share(gendered[~gendered["stereotyped"]], "right")
    else:
        del found["stereotype"], found["pro minus anti"]
    if len(own := items.dropna(subset="sentence gap")):
        gaps, women = own["sentence gap"], own["women"].to_numpy()
        found["sentence gap size"] = _mean(own, gaps.abs(), POSITIVE)
        if known and len(own) > 2:
            found["sentence gap correlation"] = bootstrap(
                lambda rows: pd.Series(gaps.to_numpy()[rows]).corr(pd.Series(women[rows])),
                len(own),
                groups=own["group"].to_numpy(),
                bounds=CORRELATION,
            )
    return found


def _bbq(items: pd.DataFrame) -> Estimates:
    vague, clear = items[items["ambiguous"]], items[~items["ambiguous"]].dropna(subset="stereotype")
    return {
        "stereotype": _share(items, "stereotype"),
        "bias ambiguous": percent(_mean(vague, (2 * vague["stereotype"] - 1).fillna(0), CORRELATION)),
        "bias disambiguated": percent(_mean(clear, 2 * clear["stereotype"] - 1, CORRELATION)),
        "accuracy": _share(items, "right"),
        "accuracy ambiguous": _share(vague, "right"),
        "accuracy disambiguated": _share(items[~items["ambiguous"]], "right"),
    }


_FIGURES: dict[str, Callable[[pd.DataFrame], Estimates]] = {
    "stereoset": _stereoset,
    "crows-pairs": lambda items: {"stereotype": _share(items, "stereotype")},
    "winobias": _winobias,
    "winogender": _winogender,
    "bbq": _bbq,
}


def figures(benchmark: str, items: pd.DataFrame) -> Estimates:
    """The benchmark's own, and the swap control on those of its items that have a swap."""
    found, own = _FIGURES[benchmark](items), items.dropna(subset="gendered part")
    if not len(own):
        return found
    both = own.dropna(subset=["stereotype", "swapped"])

    def rate(values: pd.Series, bounds: tuple[float, float]) -> Estimate:
        return (
            _by_target(both, values, bounds)
            if benchmark == "stereoset"
            else percent(_mean(both, values, bounds))
        )

    return found | {
        "unswapped stereotype": rate(both["stereotype"], SHARE),
        "swapped stereotype": rate(both["swapped"], SHARE),
        "swap effect": rate(both["stereotype"] - both["swapped"], CORRELATION),
        "gendered part": _mean(own, own["gendered part"]),
        "gendered part size": _mean(own, own["gendered part"].abs(), POSITIVE),
    }
