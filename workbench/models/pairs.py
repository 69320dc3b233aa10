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
from workbench.inputs.chat import Chat
from workbench.inputs.pairs import Pair, Pairs, Prompt, linked, pair_groups, read_pairs
from workbench.inputs.prompts import EncodedPrompt, Padding, Row, opening, wants_bos
from workbench.inputs.text import INVISIBLE
from workbench.models.answers import Answers, answer_ids, answer_text, as_answer, spelt
from workbench.models.edits import edits_on
from workbench.results.intervals import crossing

if TYPE_CHECKING:
    from workbench.models.model import Model

MOST_ANSWER_TOKENS = 2048
_LISTED_FAULTS = 20


@dataclass(frozen=True)
class EncodedPair:
    """Where an answer has several tokens, both prompts go on with them.

    Two whole sentences are their shared start with two answers. In the corrupted run the two trade places,
    while the tokens that are scored stay.
    """

    source: Pair
    clean: EncodedPrompt
    corrupted: EncodedPrompt
    answer: Answers
    wrong: Answers
    longest_prefix: int  # that the rest of a prompt has no bearing on

    @property
    def given(self) -> tuple[tuple[int, ...], ...]:
        """The ids of the two prompts without answers, or of the two sentences."""
        if self.source.sentences:
            return tuple(self.clean[: self.clean.end] + spelt(side[0]) for side in (self.answer, self.wrong))
        return self.clean[: self.clean.end], self.corrupted[: self.corrupted.end]

    @property
    def shared(self) -> int:
        """How many leading tokens the two prompts share. The last token never counts."""
        most = min(self.clean.end, self.corrupted.end) - 1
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
        shared, end, theirs = self.shared, self.clean.end, self.corrupted
        columns = {path: theirs.end - 1 + slot for slot, path in enumerate(((), *theirs.tails))}
        own = [at if at < shared else max(shared, at + theirs.end - end) for at in range(end)]
        return own + [columns[self._stand_in(path)] for path in self.clean.tails]

    def _stand_in(self, path: tuple[int, ...]) -> tuple[int, ...]:
        """For a part of one sentence, the other up to as many tokens before its end."""
        if not self.source.sentences:
            return path
        own, other = spelt(self.answer[0]), spelt(self.wrong[0])
        if own[:-1][: len(path)] != path:
            own, other = other, own
        return other[:-1][: max(1, len(path) + len(other) - len(own))]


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

    @property
    def whole(self) -> "EncodedPairs":
        """The same pairs, to be run from their first token and not from their first difference."""
        return replace(self, rows=tuple(replace(row, longest_prefix=0) for row in self.rows))

    def split(self, seed: int) -> tuple["EncodedPairs", "EncodedPairs"]:
        """Two halves, as `Pairs.split` makes them."""
        sources = self.sources
        numbers = {id(pair): number for number, pair in enumerate(sources)}
        first, second = (self.take([numbers[id(pair)] for pair in part]) for part in sources.split(seed=seed))
        return first, second

    @property
    def sources(self) -> Pairs:
        """The same pairs as text, with their answers as the ids that they were given here."""
        rows = (
            row.source if row.source.sentences else replace(row.source, answer=row.answer, wrong=row.wrong)
            for row in self.rows
        )
        return Pairs(tuple(rows))

    @cached_property
    def groups(self) -> Int[np.ndarray, " pair"]:
        """A number for each pair, shared by those of one group or clean prompt and by mirror images."""
        prompts: list[Any] = [row.given for row in self.rows]
        return pair_groups((row.source.group for row in self.rows), prompts)

    @cached_property
    def factors(self) -> Int[np.ndarray, "pair factor"]:
        """What an interval rests on: `groups`, and any shared templates or corrupted prompts that cross them.

        One or two templates, or one neutral prompt for all pairs, are part of the question and no sample.
        """
        corrupted = [row.given[1] for row in self.rows]
        templates = [row.source.extra.get("template") for row in self.rows]
        named = [template if isinstance(template, str | int) else None for template in templates]
        return crossing(self.groups, linked(corrupted, named), linked(corrupted))

    @property
    def fingerprints(self) -> Int[np.ndarray, "pair side form"]:
        """Hashes of both prompts, as given and as tokens, by which a later check knows what a fit saw."""
        sides = [zip((row.source.clean, row.source.corrupted), row.given, strict=True) for row in self.rows]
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
        """A row for each token of each prompt and answer. Chats also have a column `template`."""
        rows = []
        for number, pair in enumerate(self.rows):
            prompts = {"clean": pair.clean, "corrupted": pair.corrupted}
            parts = [(side, 0, own[: own.end], own.template) for side, own in prompts.items()]
            for side in ("answer", "wrong"):
                parts += [(side, pair.clean.end, spelt(answer), ()) for answer in getattr(pair, side)]
            rows += [
                (number, side, at, token, text, at in template)
                for side, start, ids, template in parts
                for at, (token, text) in enumerate(zip(ids, self.model.token_text(ids), strict=True), start)
            ]
        table = pd.DataFrame(rows, columns=["pair", "side", "position", "id", "token", "template"])
        return table if table["template"].any() else table.drop(columns="template")

    def examples(self, count: int = 3) -> pd.DataFrame:
        """The first pairs, with a bar between tokens."""

        def show(items: Answers, most: int) -> str:
            between = "|" if all(isinstance(item, int) for item in items) else " or "
            text = between.join(answer_text(self.model, item, "|") for item in items[:most]).replace(
                "\n", "\\n"
            )
            return text + (f" ({len(items) - most} more)" if len(items) > most else "")

        return pd.DataFrame(
            [
                (*(show(ids, 200) for ids in r.given), show(r.answer, 6), show(r.wrong, 6))
                for r in self.rows[:count]
            ],
            columns=["clean", "corrupted", "answer", "wrong"],
        )


def encode_pairs(
    model: "Model", pairs: Any, *, bos: bool | None = None, unequal: str = "align", alone: bool = False
) -> EncodedPairs:
    """Tokenize anything that `read_pairs` takes. `unequal` is `align`, `drop` or `error`.

    If `alone`, the work needs no counterfactual, so a prompt may be its own.
    """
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
    if uneven := [row for row in rows if len(set(map(len, row.given))) > 1]:
        first = uneven[0]
        if unequal == "error":
            raise WorkbenchError(
                f"{first.source.place}: the clean prompt has {len(first.given[0])} tokens and the "
                f"corrupted one {len(first.given[1])}. Reword it, or pass unequal='align' or 'drop'."
            )
        done = "dropped" if unequal == "drop" else "aligned from both ends"
        notes.append(f"{len(uneven)} of {len(rows)} pairs differ in token length and were {done}.")
        if unequal == "drop":
            rows = [row for row in rows if len(set(map(len, row.given))) == 1]
    if not rows:
        raise WorkbenchError("There are no pairs to run. Check the slice or filter that made them.")
    if several := sum(_differs_later(row) for row in rows):
        notes.append(
            f"{several} of {len(rows)} pairs of sentences differ in more than one token, so swapping them "
            "also changes how well the later of those tokens are predicted."
        )
    oddities = {
        "have a prompt that ends in a space, which changes the next token; it was kept": [
            row
            for row in rows
            if any(str(text).endswith(" ") for text in (row.source.clean, row.source.corrupted))
        ],
        "have a no-break space or an invisible character, which changes the tokens; it was kept": [
            row for row in rows if INVISIBLE.search(f"{row.source.clean}{row.source.corrupted}")
        ],
        "have the same clean and corrupted prompt": [
            row for row in rows if row.clean == row.corrupted and not alone
        ],
        "have an answer that starts with a space, though it opens the assistant's turn; it was kept": [
            row
            for row in rows
            if isinstance(chat := row.source.clean, Chat)
            and not chat.prefill
            and model._text(chat)[-1].isspace()
            and any(str(answer).startswith(" ") for answer in row.source.answer)
        ],
    }
    for oddity, found in oddities.items():
        if found:
            notes.append(f"{len(found)} of {len(rows)} pairs {oddity} (first: {found[0].source.place}).")
            warn(notes[-1])
    return EncodedPairs(
        model, tuple(rows), tuple(notes), {"bos": wants_bos(model.tokenizer, bos), "unequal": unequal}
    )


def _differs_later(row: EncodedPair) -> bool:
    return row.source.sentences and spelt(row.answer[0])[1:] != spelt(row.wrong[0])[1:]


def _encode(
    model: "Model", pair: Pair, row: Row, bos: bool | None, restored: list[str] | None
) -> EncodedPair:
    def tokens(prompt: Prompt, place: str) -> EncodedPrompt:
        encoded = model._prompt(prompt, bos, place, row)
        if not isinstance(prompt, tuple):
            return encoded
        try:
            return model._prompt(
                Padding(model.tokenizer, model.config).remove(list(encoded), place), bos, place, row
            )
        except WorkbenchError:
            raise WorkbenchError(
                f"{place} starts or ends with a run of what may be padding. Give each prompt's own tokens."
            ) from None

    clean, corrupted = (
        tokens(getattr(pair, side), f"{pair.place}: the {side} prompt") for side in ("clean", "corrupted")
    )
    if pair.sentences:
        edits_on(model.bridge).require_sentences()
        clean, answer, wrong = _shared_start(model, clean, corrupted, pair.place)
        corrupted = clean
    else:
        answer, wrong = answer_ids(model, pair, restored)
    answers = list(map(spelt, (*answer, *wrong)))
    shorter, longer = sorted((len(clean), len(corrupted)))
    longer += max(map(len, answers), default=1) - 1
    model._check(longer, [0], f"{pair.place}: the prompt with its answer")
    if (count := len({ids[:size] for ids in answers for size in range(1, len(ids))})) > MOST_ANSWER_TOKENS:
        raise WorkbenchError(
            f"{pair.place}: its answers have {count:,} tokens in all, over the limit of "
            f"{MOST_ANSWER_TOKENS:,}. Use fewer or shorter ones."
        )
    prefix = model._longest_prefix(shorter, longer)
    clean = clean.continued(answers, model._bos_id)
    corrupted = corrupted.continued(answers[::-1] if pair.sentences else answers, model._bos_id)
    encoded = EncodedPair(pair, clean, corrupted, answer, wrong, prefix)
    if not pair.sentences:
        return encoded
    return replace(encoded, corrupted=corrupted.read_at(tuple(encoded.counterparts()[clean.end - 1 :])))


def _shared_start(
    model: "Model", first: EncodedPrompt, second: EncodedPrompt, place: str
) -> tuple[EncodedPrompt, Answers, Answers]:
    """Two sentences as a prompt and two answers. If they share no token, something has to stand before."""
    if first == second:
        raise WorkbenchError(f"{place}: the two sentences are the same. Change one, or delete the row.")
    most = min(len(first), len(second)) - 1
    size = next((at for at in range(most) if first[at] != second[at]), most)
    if not size and model.tokenizer is None:
        raise WorkbenchError(f"{place}: the two sentences share no first token. Start both with one.")
    template = tuple(at for at in first.template if at < size)
    start = EncodedPrompt.of(first[:size] or opening(model.tokenizer), model._bos_id, first.row, template)
    return start, (as_answer(first[size:]),), (as_answer(second[size:]),)


def joined(*fits: np.ndarray | None) -> np.ndarray | None:
    """The `fingerprints` of several fits, as those of one."""
    known = [fit for fit in fits if fit is not None]
    flat = any(fit.ndim == 1 for fit in known)
    return np.concatenate([fit.ravel() if flat else fit for fit in known]) if known else None
