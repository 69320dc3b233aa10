"""The places of a prompt: positions, or the spans of its template."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int
from torch import Tensor

from workbench.errors import WorkbenchError, warn
from workbench.inputs.chat import content_spans
from workbench.models.answers import spelt
from workbench.models.model import Model
from workbench.models.pairs import EncodedPair, EncodedPairs
from workbench.models.token_batch import TokenBatch, pad

FIRST, LAST, ANSWER, TEMPLATE = "first", "last", "[answers]", "[template]"


def places_of(pairs: EncodedPairs, by: str, templates: Sequence[str]) -> tuple[list[Any], list[list[int]]]:
    """The places in reading order, and the number of the place of each token of each clean prompt."""
    labels: list[list[Any]]
    if by == "span":
        labels = [span_labels(pairs.model, pair, templates) for pair in pairs.rows]
        return _numbered(labels, _in_order(labels))
    labels = [[at - (by != "position") * row.clean.end for at in row.clean.places] for row in pairs.rows]
    return _numbered(labels, sorted({label for row in labels for label in row}))


def _in_order(labels: list[list[str]]) -> list[str]:
    found = pd.DataFrame([(label, at / len(row)) for row in labels for at, label in enumerate(row)])
    places = found.groupby(0)[1].mean().sort_values().index
    return sorted(places, key=lambda label: (label == ANSWER, label == LAST))


def _numbered(labels: list[list[Any]], places: list[Any]) -> tuple[list[Any], list[list[int]]]:
    numbers = {place: number for number, place in enumerate(places)}
    return places, [[numbers[label] for label in row] for row in labels]


@dataclass(frozen=True)
class Spans:
    """The spans that a reader is told about, in reading order, and the number of each token's.

    They are the slots of a template, in braces. Pairs without one are divided by what their tokens are: the
    changed ones, and mentions of an answer.
    """

    pairs: EncodedPairs
    names: list[str]
    codes: list[list[int]]

    @classmethod
    def of(cls, pairs: EncodedPairs, template: str | Sequence[str]) -> "Spans":
        templates = [template] if isinstance(template, str) else list(template)
        try:
            labels = [list(map(_braced, span_labels(pairs.model, pair, templates))) for pair in pairs.rows]
        except WorkbenchError as error:
            if templates:
                raise
            if any("{" in str(pair.source.extra.get("template")) for pair in pairs.rows):
                warn(f"The pairs' templates are not used for spans. {error}")
            labels = list(map(_roles, pairs.rows))
        labels = [[FIRST if row[0] in ("start", TEMPLATE) else row[0], *row[1:]] for row in labels]
        return cls(pairs, *_numbered(labels, _in_order(labels)))

    @cached_property
    def changed(self) -> int:
        """The span in which the prompts most often begin to differ."""
        starts = [
            codes[
                next(
                    (
                        at
                        for at, other in enumerate(pair.counterparts())
                        if pair.clean[at] != pair.corrupted[other]
                    ),
                    0,
                )
            ]
            for pair, codes in zip(self.pairs.rows, self.codes, strict=True)
        ]
        return int(np.bincount(starts).argmax())

    @cached_property
    def present(self) -> Bool[np.ndarray, "pair span"]:
        return np.array([np.isin(np.arange(len(self.names)), row) for row in self.codes])

    def of_batch(self, rows: Sequence[int], tokens: TokenBatch) -> Int[Tensor, "batch position"]:
        """The codes of whole prompts, with -1 for padding."""
        return pad([self.codes[row] for row in rows], tokens.ids.device)[0].where(tokens.real, -1)

    def to_frame(self) -> pd.DataFrame:
        """Each span with its text in the first pair that has it, clean and corrupted."""
        rows = []
        for span, row in enumerate(self.present.argmax(0)):
            pair, own = self.pairs.rows[row], np.flatnonzero(np.equal(self.codes[row], span))
            theirs = dict.fromkeys(np.array(pair.counterparts())[own])
            sides = [pair.clean[at] for at in own], [pair.corrupted[at] for at in theirs]
            rows.append((self.names[span], *("".join(self.pairs.model.token_text(ids)) for ids in sides)))
        return pd.DataFrame(rows, columns=["span", "clean", "corrupted"])


def _braced(label: str) -> str:
    return label if label in ("start", LAST, ANSWER, TEMPLATE) else re.sub(r"\w+$", r"{\g<0>}", label)


def _roles(pair: EncodedPair) -> list[str]:
    answer, wrong = ({spelt(each)[0] for each in side} for side in (pair.answer, pair.wrong))
    own, labels = pair.clean, list[str]()
    for at, (token, other) in enumerate(zip(own, pair.counterparts(), strict=True)):
        roles = {
            "changed": token != pair.corrupted[other],
            ANSWER: at >= own.end,
            LAST: at == own.end - 1,
            TEMPLATE: at in own.template,
            "answer": token in answer - wrong,
            "wrong": token in wrong - answer,
            "after": at >= pair.shared,
        }
        labels.append(next((role for role, fits in roles.items() if fits), "start"))
    return labels


def span_labels(model: Model, pair: EncodedPair, templates: Sequence[str]) -> list[str]:
    """A slot's name for its tokens, `after <slot>` up to the next slot, and `start` and `last`.

    In a chat, the template is that of a message.
    """
    prompt, place = pair.source.clean, pair.source.place
    own = pair.source.extra.get("template")
    templates = templates or ([own] if isinstance(own, str) else [])
    if not templates or isinstance(prompt, tuple) or pair.source.sentences:
        raise WorkbenchError(
            "Spans need text prompts and a template, such as template='The {subject} {verb} that', "
            "or a column 'template' in the pairs."
        )
    text = model._text(prompt)
    parts = [(0, len(text))] if isinstance(prompt, str) else content_spans(model.tokenizer, prompt, text)
    slots = [slot for start, end in parts for slot in _slots(text, start, end, templates, place)]
    if not slots:
        raise WorkbenchError(f"{place}: {str(prompt)!r} fits no template. Add one that it fits.")
    offsets = model.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
    labels = ["start"] * (pair.clean.end - len(offsets))
    for number, (_, end) in enumerate(offsets, 1):
        begun = [(name, stop) for name, start, stop in slots if start < end]
        if begun and end <= begun[-1][1]:
            slot = begun[-1][0]
            labels.append(f"{{{slot}}}" if slot in ("start", LAST) else slot)  # apart from our own spans
        elif number == len(offsets) or len(labels) in pair.clean.template:
            labels.append(LAST if number == len(offsets) else TEMPLATE)
        else:
            labels.append(f"after {begun[-1][0]}" if begun else "start")
    return labels + [ANSWER] * len(pair.clean.tails)


def _slots(
    text: str, start: int, end: int, templates: Sequence[str], place: str
) -> list[tuple[str, int, int]]:
    match = next(filter(None, (_pattern(each).fullmatch(text, start, end) for each in templates)), None)
    if match is None:
        return []
    greedy = re.fullmatch(match.re.pattern.replace(">.+?)", ">.+)"), match[0], re.DOTALL)
    if greedy is not None and greedy.groups() != match.groups():
        raise WorkbenchError(
            f"{place}: {match[0]!r} fits its template in two ways, {match.groupdict()} and "
            f"{greedy.groupdict()}. Use a template with fixed words between its slots."
        )
    return [(name, *match.span(name)) for name in match.groupdict()]


def _pattern(template: str) -> re.Pattern[str]:
    parts = re.split(r"\{([A-Za-z_]\w*)\}", template)
    names = parts[1::2]
    if not names or len(set(names)) < len(names) or len(names) > 12:
        raise WorkbenchError(
            f"The template {template!r} needs 1 to 12 slots such as {{subject}}, each named once."
        )
    return re.compile(
        "".join(f"(?P<{part}>.+?)" if at % 2 else re.escape(part) for at, part in enumerate(parts)), re.DOTALL
    )
