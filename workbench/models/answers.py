"""The token that an answer is, where it stands after its prompt."""

from workbench.errors import WorkbenchError
from workbench.inputs.pairs import Pair, Prompt
from workbench.inputs.spacing import needs_space
from workbench.models.model import Model

_TAIL = 200  # characters of a prompt that can bear on the next token


def following(model: Model, prompt: Prompt, texts: list[str]) -> list[list[int] | None]:
    """The tokens that each text adds to `prompt`, or None where it would merge with the prompt's last one."""
    tail = prompt[-_TAIL:] if isinstance(prompt, str) else "".join(model.token_text(prompt[-8:]))
    before = model.tokenize(tail) if texts else []
    joined = (model.tokenize(tail + text) for text in texts)
    return [whole[len(before) :] if whole[: len(before)] == before else None for whole in joined]


def answer_ids(
    model: Model, pair: Pair, restored: list[str] | None
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A pair's answers and wrong answers. Those that lost their space get it, and join `restored`."""
    given = list(dict.fromkeys((*pair.answer, *pair.wrong)))
    texts = {token: _spaced(pair.clean, token, restored) for token in given if isinstance(token, str)}
    found = dict(zip(texts, following(model, pair.clean, list(texts.values())), strict=True))
    sides = []
    for tokens in (pair.answer, pair.wrong):
        # Among the years after "17", "50" would merge into " 1750". It stays one of the set, as it is spelt
        # alone.
        in_set = any(found.get(token) for token in tokens if isinstance(token, str))
        ids = [
            _one_token(model, pair, texts[token], found[token], in_set) if isinstance(token, str) else token
            for token in tokens
        ]
        sides.append(tuple(dict.fromkeys(model.encode(ids, place=f"{pair.place}: an answer") if ids else [])))
    if both := [token for token in sides[0] if token in sides[1]]:
        raise WorkbenchError(
            f"{pair.place}: {model.token_text(both[:1])[0]!r} is both an answer and a wrong answer, so it "
            "would cancel itself. Take it out of one of them."
        )
    return sides[0], sides[1]


def _spaced(prompt: Prompt, answer: str, restored: list[str] | None) -> str:
    if restored is None or not isinstance(prompt, str) or not needs_space(prompt, answer):
        return answer
    restored.append(" " + answer)
    return restored[-1]


def _one_token(model: Model, pair: Pair, answer: str, ids: list[int] | None, in_set: bool) -> int:
    if ids is None:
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
    if len(ids) != 1:
        ids_hint = " If these are token ids, call the columns answer_id and wrong_id."
        raise WorkbenchError(
            f"{pair.place}: the answer {answer!r} is {len(ids)} tokens for this model, "
            f"{model.token_text(ids[:8])}. Use an answer of one token, such as the first of these."
            + (ids_hint if answer.strip().isdigit() else "")
        )
    return ids[0]
