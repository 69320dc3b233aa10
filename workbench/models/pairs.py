"""Pairs as one model sees them: token ids, answer ids, and which positions correspond."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from workbench.base.hashing import digest
from workbench.errors import WorkbenchError, check_choice, warn
from workbench.inputs.pairs import Pair, Pairs, Prompt, linked, pair_groups, read_pairs
from workbench.inputs.prompts import EncodedPrompt, Padding, Row, wants_bos
from workbench.inputs.text import INVISIBLE, needs_space
from workbench.models.edits import edits_on
from workbench.models.families import short_limit
from workbench.results.intervals import crossing

if TYPE_CHECKING:
    from workbench.models.model import Model

_TAIL = 200  # characters of a prompt that can bear on the next token


def following(model: "Model", prompt: Prompt, texts: list[str]) -> list[list[int] | None]:
    """The tokens that each text adds to `prompt`, or None where it would merge with the prompt's last one."""
    tail = prompt[-_TAIL:] if isinstance(prompt, str) else "".join(model.token_text(prompt[-8:]))
    before = model.tokenize(tail) if texts else []
    joined = (model.tokenize(tail + text) for text in texts)
    return [whole[len(before) :] if whole[: len(before)] == before else None for whole in joined]


def answer_ids(
    model: "Model", pair: Pair, restored: list[str] | None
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


def _one_token(model: "Model", pair: Pair, answer: str, ids: list[int] | None, in_set: bool) -> int:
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


_LISTED_FAULTS = 20


@dataclass(frozen=True)
class EncodedPair:
    source: Pair
    clean: EncodedPrompt
    corrupted: EncodedPrompt
    answer: tuple[int, ...]
    wrong: tuple[int, ...]
    longest_prefix: int  # that the rest of a prompt has no bearing on

    @property
    def shared(self) -> int:
        """How many leading tokens the two prompts share. The last token never counts."""
        most = min(len(self.clean), len(self.corrupted)) - 1
        return next((at for at in range(most) if self.clean[at] != self.corrupted[at]), most)

    @property
    def cut(self) -> int:
        """How many leading tokens can run once for both prompts, on their own."""
        return min(self.shared, self.longest_prefix)

    def counterparts(self) -> list[int]:
        """For each clean position, the corrupted position that stands in for it.

        The shared start matches from the left and the rest from the right. Clean positions that are left
        over share the first corrupted position after the shared start.
        """
        shared, shift = self.shared, len(self.corrupted) - len(self.clean)
        return [at if at < shared else max(shared, at + shift) for at in range(len(self.clean))]


@dataclass(frozen=True)
class EncodedPairs:
    model: "Model"
    rows: tuple[EncodedPair, ...]
    notes: tuple[str, ...]
    options: dict[str, Any]

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, rows: Sequence[int] | np.ndarray) -> "EncodedPairs":
        return replace(self, rows=tuple(self.rows[index] for index in rows))

    def split(self, seed: int) -> tuple["EncodedPairs", "EncodedPairs"]:
        """Two halves, as `Pairs.split` makes them."""
        sources = self.sources
        numbers = {id(pair): number for number, pair in enumerate(sources)}
        first, second = (self.take([numbers[id(pair)] for pair in part]) for part in sources.split(seed=seed))
        return first, second

    @property
    def sources(self) -> Pairs:
        """The same pairs as text, with their answers as the ids that they were given here."""
        return Pairs(tuple(replace(row.source, answer=row.answer, wrong=row.wrong) for row in self.rows))

    @cached_property
    def groups(self) -> Int[np.ndarray, " pair"]:
        """A number for each pair, shared by those of one group or clean prompt and by mirror images."""
        prompts = [(row.clean, row.corrupted) for row in self.rows]
        return pair_groups((row.source.group for row in self.rows), prompts)

    @cached_property
    def factors(self) -> Int[np.ndarray, "pair factor"]:
        """What an interval rests on: `groups`, and any shared templates or corrupted prompts that cross them.

        One or two templates, or one neutral prompt for all pairs, are part of the question and no sample.
        """
        corrupted = [row.corrupted for row in self.rows]
        templates = [row.source.extra.get("template") for row in self.rows]
        named = [template if isinstance(template, str | int) else None for template in templates]
        return crossing(self.groups, linked(corrupted, named), linked(corrupted))

    @property
    def fingerprints(self) -> Int[np.ndarray, "pair side form"]:
        """Hashes of both prompts, as given and as tokens, by which a later check knows what a fit saw."""
        sides = [((row.source.clean, row.clean), (row.source.corrupted, row.corrupted)) for row in self.rows]
        hashes = [[[int(digest(form), 16) for form in side] for side in pair] for pair in sides]
        return np.array(hashes, dtype=np.uint64)

    def unseen(self, *fits: np.ndarray | None) -> Bool[np.ndarray, " pair"]:
        """The pairs whose clean prompt was neither prompt of any pair with these `fingerprints`."""
        own, new = self.fingerprints, np.ones(len(self), dtype=bool)
        for fit in fits:
            if fit is not None:
                # Version 1 saved a flat list of clean prompts, in which a mirror image shows by its other
                # side.
                new &= ~np.isin(own if fit.ndim == 1 else own[:, :1], fit).any((1, 2))
        return new

    def held_out(self, *fits: np.ndarray | None) -> "EncodedPairs":
        """Without the pairs that those fits saw. If they saw all, all stay, marked as not held out."""
        new = self.unseen(*fits)
        if new.all():
            return self
        if not new.any():
            note = (
                f"All {len(self):,} pairs, or their mirror images, also selected what is judged on them. "
                "They are not held out, so the figures are optimistic. Judge on other prompts."
            )
            return replace(self, notes=(*self.notes, note), options=self.options | {"held_out": False})
        note = (
            f"{int((~new).sum()):,} of {len(self):,} pairs were left out as not held out: their clean prompt "
            "was a prompt of a fitting pair."
        )
        return replace(self.take(np.flatnonzero(new)), notes=(*self.notes, note))

    @property
    def digest(self) -> str:
        return digest(
            [(r.clean, r.corrupted, r.answer, r.wrong, r.source.group, r.source.extra) for r in self.rows]
        )

    def to_frame(self) -> pd.DataFrame:
        """A row for each token of each prompt and answer."""
        rows = [
            (number, side, at if side in ("clean", "corrupted") else len(pair.clean), token, text)
            for number, pair in enumerate(self.rows)
            for side in ("clean", "corrupted", "answer", "wrong")
            for at, (token, text) in enumerate(
                zip(getattr(pair, side), self.model.token_text(getattr(pair, side)), strict=True)
            )
        ]
        return pd.DataFrame(rows, columns=["pair", "side", "position", "id", "token"])

    def examples(self, count: int = 3) -> pd.DataFrame:
        """The first pairs, with a bar between tokens."""

        def show(ids: tuple[int, ...], most: int) -> str:
            text = "|".join(self.model.token_text(ids[:most])).replace("\n", "\\n")
            return text + (f" ({len(ids) - most} more)" if len(ids) > most else "")

        return pd.DataFrame(
            [
                (show(r.clean, 200), show(r.corrupted, 200), show(r.answer, 6), show(r.wrong, 6))
                for r in self.rows[:count]
            ],
            columns=["clean", "corrupted", "answer", "wrong"],
        )


def encode_pairs(
    model: "Model", pairs: Any, *, bos: bool | None = None, unequal: str = "align"
) -> EncodedPairs:
    """Tokenize anything that `read_pairs` takes. `unequal` is `align`, `drop` or `error`."""
    check_choice("unequal", unequal, ("align", "drop", "error"))
    pairs = read_pairs(pairs)
    restored: list[str] = []
    rows, faults = [], []
    for number, pair in enumerate(pairs):
        try:
            rows.append(
                _encode(model, pair, Row(number, len(pairs)), bos, restored if pairs.restore_spaces else None)
            )
        except WorkbenchError as error:
            faults.append(str(error))
            if len(faults) == _LISTED_FAULTS or pair.place not in str(error):
                break
    if faults:
        more = ["Later rows were not checked."] if len(faults) == _LISTED_FAULTS else []
        raise WorkbenchError("\n".join([*faults, *more]))
    notes = list(pairs.notes)
    if restored:
        notes.append(
            f"{len(restored)} word answers had no leading space and got one, such as {restored[0]!r}."
        )
    if uneven := [row for row in rows if len(row.clean) != len(row.corrupted)]:
        first = uneven[0]
        if unequal == "error":
            raise WorkbenchError(
                f"{first.source.place}: the clean prompt has {len(first.clean)} tokens and the corrupted one "
                f"{len(first.corrupted)}. Reword it, or pass unequal='align' or 'drop'."
            )
        done = "dropped" if unequal == "drop" else "aligned from both ends"
        notes.append(f"{len(uneven)} of {len(rows)} pairs differ in token length and were {done}.")
        if unequal == "drop":
            rows = [row for row in rows if len(row.clean) == len(row.corrupted)]
    if not rows:
        raise WorkbenchError("There are no pairs to run. Check the slice or filter that made them.")
    oddities = {
        "have a prompt that ends in a space, which changes the next token; it was kept": [
            row
            for row in rows
            if any(str(text).endswith(" ") for text in (row.source.clean, row.source.corrupted))
        ],
        "have a no-break space or an invisible character, which changes the tokens; it was kept": [
            row for row in rows if INVISIBLE.search(f"{row.source.clean}{row.source.corrupted}")
        ],
        "have the same clean and corrupted prompt": [row for row in rows if row.clean == row.corrupted],
    }
    for oddity, found in oddities.items():
        if found:
            notes.append(f"{len(found)} of {len(rows)} pairs {oddity} (first: {found[0].source.place}).")
            warn(notes[-1])
    return EncodedPairs(
        model, tuple(rows), tuple(notes), {"bos": wants_bos(model.tokenizer, bos), "unequal": unequal}
    )


def _encode(
    model: "Model", pair: Pair, row: Row, bos: bool | None, restored: list[str] | None
) -> EncodedPair:
    def tokens(prompt: Prompt, place: str) -> tuple[int, ...]:
        ids = model.encode(prompt, bos=bos, place=place)
        if isinstance(prompt, str):
            return tuple(ids)
        try:
            return tuple(
                model.encode(list(Padding(model.tokenizer, model.config).remove(ids, place)), place=place)
            )
        except WorkbenchError:
            raise WorkbenchError(
                f"{place} starts or ends with a run of what may be padding. Give each prompt's own tokens."
            ) from None

    clean, corrupted = (
        EncodedPrompt.of(tokens(getattr(pair, side), f"{pair.place}: the {side} prompt"), model._bos_id, row)
        for side in ("clean", "corrupted")
    )
    answer, wrong = answer_ids(model, pair, restored)
    shorter, longer = sorted((len(clean), len(corrupted)))
    long = longer > (short_limit(model.config) or model.context)  # the rotary table changes
    prefix = 0 if long else edits_on(model.bridge).longest_prefix(shorter)
    return EncodedPair(pair, clean, corrupted, answer, wrong, prefix)


def joined(*fits: np.ndarray | None) -> np.ndarray | None:
    """The `fingerprints` of several fits, as those of one."""
    known = [fit for fit in fits if fit is not None]
    flat = any(fit.ndim == 1 for fit in known)
    return np.concatenate([fit.ravel() if flat else fit for fit in known]) if known else None
