"""Answers as tokens, and the value of one that has several: the sum of their log-probabilities."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Bool, Float
from torch import Tensor

from workbench.errors import WorkbenchError
from workbench.inputs.chat import Chat
from workbench.inputs.pairs import Pair, Prompt
from workbench.inputs.prompts import EncodedPrompt
from workbench.inputs.text import needs_space
from workbench.runtime.kernels import upload

if TYPE_CHECKING:
    from workbench.models.model import Model

Answer = int | tuple[int, ...]  # one token, or two or more
Answers = tuple[Answer, ...]

_TAIL = 200  # characters of a prompt that can bear on the next token


def spelt(answer: Answer) -> tuple[int, ...]:
    return (answer,) if isinstance(answer, int) else answer


def as_answer(ids: Sequence[int]) -> Answer:
    return ids[0] if len(ids) == 1 else tuple(ids)


def log_probabilities(
    logits: Float[Tensor, "readout vocabulary"], prompts: Sequence[EncodedPrompt], answers: Sequence[Answers]
) -> tuple[Float[Tensor, "prompt answer"], Bool[Tensor, "prompt answer"]]:
    """Each answer's value, from the read-out of prompts that go on with them, and which cells are answers."""
    longest = max((len(spelt(answer)) for own in answers for answer in own), default=1)
    table, first = np.zeros((3, len(prompts), max(map(len, answers)), longest), np.int64), 0
    for row, (prompt, own) in enumerate(zip(prompts, answers, strict=True)):
        slots = {path: first + slot for slot, path in enumerate(((), *prompt.tails))}
        for column, ids in enumerate(map(spelt, own)):
            table[:, row, column, : len(ids)] = [
                [slots[ids[:n]] for n in range(len(ids))],
                ids,
                [1] * len(ids),
            ]
        first += len(prompt.readout)
    places, tokens, real = upload(table, logits.device)
    each = logits[places, tokens] - logits.logsumexp(-1)[places]
    return each.where(real > 0, 0).sum(-1), real[..., 0] > 0


def following(model: "Model", prompt: Prompt, texts: list[str]) -> list[list[int] | None]:
    """The tokens that each text adds to `prompt`, or None where it would merge with the prompt's last one."""
    if not texts:
        return []
    tail = (
        "".join(model.token_text(prompt[-8:])) if isinstance(prompt, tuple) else model._text(prompt)[-_TAIL:]
    )
    before = model.tokenize(tail)
    joined = (model.tokenize(tail + text) for text in texts)
    return [whole[len(before) :] if whole[: len(before)] == before else None for whole in joined]


def answer_ids(model: "Model", pair: Pair, restored: list[str] | None) -> tuple[Answers, Answers]:
    """A pair's answers and wrong answers. Those that lost their space get it, and join `restored`."""
    given = list(dict.fromkeys((*pair.answer, *pair.wrong)))
    before = model._text(pair.clean) if isinstance(pair.clean, Chat) else pair.clean
    texts = {text: _spaced(before, text, restored) for text in given if isinstance(text, str)}
    found = dict(zip(texts, following(model, before, list(texts.values())), strict=True))
    sides = []
    for side in (pair.answer, pair.wrong):
        # Among the years after "17", "50" would merge into " 1750". It stays one of the set, as it is spelt
        # alone.
        in_set = any(found.get(text) for text in side if isinstance(text, str))
        rows = [
            _tokens(model, pair, texts[each], found[each], in_set) if isinstance(each, str) else spelt(each)
            for each in side
        ]
        for each, row in zip(side, rows, strict=True):
            if len(row) > 1 and str(each).isdigit() and not any(map(str.isdigit, str(pair.clean))):
                raise WorkbenchError(
                    f"{pair.place}: the answer {each!r} is {len(row)} tokens, and may be a token id. If "
                    "so, call the columns answer_id and wrong_id. If it is text, start it with a space."
                )
        if rows:
            model.encode(list({token for row in rows for token in row}), place=f"{pair.place}: an answer")
        sides.append(tuple(dict.fromkeys(map(as_answer, rows))))
    if both := [answer for answer in sides[0] if answer in sides[1]]:
        raise WorkbenchError(
            f"{pair.place}: {answer_text(model, both[0])!r} is both an answer and a wrong answer, so it "
            "would cancel itself. Take it out of one of them."
        )
    return sides[0], sides[1]


def answer_text(model: "Model", answer: Answer, between: str = "") -> str:
    return between.join(model.token_text(spelt(answer)))


def _spaced(prompt: Prompt, answer: str, restored: list[str] | None) -> str:
    if restored is None or not isinstance(prompt, str) or not needs_space(prompt, answer):
        return answer
    restored.append(" " + answer)
    return restored[-1]


def _tokens(model: "Model", pair: Pair, answer: str, ids: list[int] | None, in_set: bool) -> list[int]:
    if not ids:
        ids = model.tokenize(answer)
        if not in_set or model.token_text(ids) != [answer]:
            fix = (
                "Move the prompt's last space to the answer."
                if str(pair.clean)[-1] == " "
                else "End the prompt earlier."
            )
            raise WorkbenchError(
                f"{pair.place}: for this model, the answer {answer!r} and the end of the prompt are one "
                f"token, so the answer never comes next. {fix}"
            )
    return ids
