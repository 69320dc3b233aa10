"""A prompt as token ids: its BOS and its padding, which of its tokens count, and the one way to batch it."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from workbench.errors import WorkbenchError
from workbench.inputs.sources import Unpadded

Ids = TypeVar("Ids")
Extent = tuple[int, ...]


class Row(NamedTuple):
    """The pair or the document that a prompt comes from, among the `count` that the user gave."""

    number: int
    count: int  # type: ignore[assignment]


class EncodedPrompt(tuple[int, ...]):
    """Token ids, with what a pass has to know beside them.

    The answer is read at the columns `readout`. Negative positions count back from `end`. The tokens at
    `structural` hold an attention sink, and those at `template` were added by a chat template.

    Answers of several tokens follow `end`, side by side as a tree, so that the prompt runs once for all of
    them. For each such token, `tails` has the answer up to it. It sees only the prompt and those tokens.
    """

    end: int
    readout: Sequence[int]
    structural: tuple[int, ...]
    row: Row | None
    template: tuple[int, ...] = ()
    tails: tuple[tuple[int, ...], ...] = ()

    @classmethod
    def of(
        cls, ids: Iterable[int], bos_id: int | None, row: Row | None = None, template: tuple[int, ...] = ()
    ) -> "EncodedPrompt":
        """A prompt that is read at its last token."""
        prompt = cls(ids)
        prompt.end, prompt.readout, prompt.row = len(prompt), (len(prompt) - 1,), row
        prompt.structural = tuple(at for at, token in enumerate(prompt) if is_structural(token, at, bos_id))
        prompt.template = template
        return prompt

    def read_at(self, readout: Sequence[int], *, length: int | None = None) -> "EncodedPrompt":
        """The same prompt with another read-out, run only as far as `length`. Its `end` stays."""
        prompt = EncodedPrompt(self[:length])
        tails = self.tails[: max(0, len(prompt) - self.end)]
        vars(prompt).update(vars(self), readout=readout, tails=tails)
        return prompt

    def continued(self, answers: Iterable[tuple[int, ...]], bos_id: int | None) -> "EncodedPrompt":
        """The prompt with all but the last token of each answer, read wherever one of their tokens is due."""
        paths = dict.fromkeys(ids[:size] for ids in answers for size in range(1, len(ids)))
        if not paths:
            return self
        turn = {path: number for number, path in enumerate(paths)}
        tails = sorted(paths, key=lambda path: [turn[path[: size + 1]] for size in range(len(path))])
        prompt = EncodedPrompt.of([*self, *(path[-1] for path in tails)], bos_id, self.row, self.template)
        vars(prompt).update(end=self.end, tails=tuple(tails), readout=tuple(range(self.end - 1, len(prompt))))
        return prompt

    @property
    def places(self) -> list[int]:
        """Each token's position."""
        return [*range(len(self) - len(self.tails)), *(self.end + len(path) - 1 for path in self.tails)]

    @property
    def branches(self) -> bool:
        """Whether it is more than one run of text."""
        return bool(self.tails) and len(self.tails[-1]) < len(self.tails)

    @property
    def seen_until(self) -> list[int]:
        """For each token of the answers, the first column after it that does not see it."""
        last = {path[:size]: at for at, path in enumerate(self.tails) for size in range(1, len(path) + 1)}
        return [self.end + last[path] + 1 for path in self.tails]

    @property
    def key(self) -> tuple[Any, ...]:
        """Equal for prompts that run alike."""
        return tuple(self), self.tails, tuple(self.readout)

    @property
    def marked(self) -> list[int]:
        """The ids, with those of the template as -2 - id. Rows that are no tokens have the id -1."""
        return [-2 - token if at in self.template else token for at, token in enumerate(self)]


def is_structural(ids: Any, positions: Any, bos_id: int | None) -> Any:
    """The first token and any BOS hold a model's attention sink. Takes numbers, arrays or tensors."""
    return (positions == 0) | (ids == (-1 if bos_id is None else bos_id))


def chosen_tokens(at: Ids, ends: Any, structural: Any, positions: Sequence[int] | None, skip: int) -> Ids:
    """Which tokens are at `positions`, or else from `skip` on. To skip any is to skip every structural one.

    `at` is an array or a tensor of positions, with -1 for padding, in prompts of `ends` tokens.
    """
    places: Any = at
    if positions is None:
        return (places >= skip) & ~structural if skip else places >= 0
    found = places < -1
    for position in positions:
        found = found | (places == (position if position >= 0 else ends + position))
    return found & (places >= 0)


def batched(
    order: Iterable[int], extents: Sequence[Extent], fits: Callable[[int, Extent, Extent], bool]
) -> Iterator[list[int]]:
    """`order` in runs. A row joins one if `fits(the run's size, its padded extent, the row's extent)`."""
    rows: list[int] = []
    padded: Extent = ()
    for row in order:
        if rows and not fits(len(rows), padded, extents[row]):
            yield rows
            rows = []
        padded = tuple(map(max, padded, extents[row])) if rows else extents[row]
        rows.append(row)
    if rows:
        yield rows


def by_length(
    lengths: Any,
    tokens: int,
    *,
    rows: Iterable[int] | None = None,
    padding: float = 1.0,
    starts: Sequence[int] = (),
) -> Iterator[list[int]]:
    """Batches of one row or at most `tokens`, in which no row has more than the share `padding` padded.

    The longest come first, so what will not fit shows at once. Rows' `starts` run apart from their rests.
    """
    listed = list(range(len(lengths)) if rows is None else map(int, rows))
    cuts = {row: starts[row] if starts else 0 for row in listed}
    extents: Any = {row: (int(lengths[row]) - cut, cut) for row, cut in cuts.items()}

    def fits(count: int, padded: Extent, own: Extent) -> bool:
        size = (count + 1) * (padded[0] + max(padded[1], own[1]))
        return size <= tokens and own[0] >= padded[0] * (1 - padding)

    return batched(sorted(listed, key=extents.__getitem__, reverse=True), extents, fits)


_TURN = re.compile(r"im_(start|end)|_of_turn|_header_id|eot_id|user|assistant|system", re.IGNORECASE)


def wants_bos(tokenizer: Any, bos: bool | None) -> bool:
    """The user's choice or, for None, yes unless what the tokenizer calls BOS marks a chat's turns."""
    if bos is not None:
        return bos
    token, template = getattr(tokenizer, "bos_token", None), getattr(tokenizer, "chat_template", None)
    if token is None or _TURN.search(token):
        return token is None
    # A template writes a true BOS as {{ bos_token }}, and spells out the markers of its turns.
    if token == tokenizer.eos_token or token not in str(template):
        return True
    return tokenizer.encode("a")[0] == tokenizer.bos_token_id


def opening(tokenizer: Any) -> list[int]:
    """What can stand before a text that has no BOS: the end of a document, or else a line break."""
    for token in (tokenizer.eos_token, "<|endoftext|>"):
        if token in tokenizer.get_added_vocab() and not _TURN.search(token):
            return [tokenizer.convert_tokens_to_ids(token)]
    return tokenizer.encode("\n", add_special_tokens=False)


IdRow = list[int] | np.ndarray

_FIX = (
    "Give the tokenizer's whole output, or rows without padding. If these tokens are text, give "
    "{'input_ids': rows, 'attention_mask': ones}."
)


class Padding:
    """Leaves out a token that is only ever padding, and refuses one that is used both to pad and in text."""

    def __init__(self, tokenizer: Any, config: Any) -> None:
        def ids(owner: Any, *names: str) -> set[int]:
            given = (getattr(owner, f"{name}_token_id", None) for name in names)
            return {int(token) for some in given if some is not None for token in np.ravel(some)}

        self._certain = ids(tokenizer, "pad") - ids(tokenizer, "bos", "eos") - ids(config, "bos", "eos")
        self._ends = ids(tokenizer, "pad", "eos") - self._certain
        # torch pads with zeros. Without a tokenizer, zero may be any token of a toy task.
        self._doubtful = self._ends | ids(config, "pad") | (set() if tokenizer is None else {0})
        self._rows = self._trimmed = 0
        self._lengths: set[int] = set()
        self._at_start = self._at_end = 0  # rows with one of `_ends` there
        self._packed = False

    def remove(self, row: IdRow, place: str) -> IdRow:
        if isinstance(row, Unpadded):
            return row
        start, end = 0, len(row)
        while start < end and row[start] in self._certain:
            start += 1
        while start < end and row[end - 1] in self._certain:
            end -= 1
        if end - start < len(row):
            self._trimmed += 1
            return row[start:end]
        for pair in (row[:2], row[-2:]):
            if len(pair) == 2 and pair[0] == pair[1] and pair[0] in self._doubtful:
                raise WorkbenchError(
                    f"{place} starts or ends with a run of the token {pair[0]}, which may be padding or "
                    f"text. {_FIX}"
                )
        self._rows += 1
        self._lengths.add(len(row))
        self._at_start += row[0] in self._ends
        self._at_end += row[-1] in self._ends
        self._packed = self._packed or not self._ends.isdisjoint(row[1:-1][:10_000])
        return row

    def conclude(self, name: str) -> list[str]:
        """Notes on the rows so far. Padding by a single token shows only against the other rows."""
        uneven = any(0 < count < self._rows for count in (self._at_start, self._at_end))
        if uneven and len(self._lengths) == 1 and not self._packed and not self._trimmed:
            raise WorkbenchError(
                f"The rows of {name} have one length, and only some start or end with the token "
                f"{min(self._ends)}, which may be padding or text. {_FIX}"
            )
        return [f"The padding in {self._trimmed:,} rows of token ids was left out."] if self._trimmed else []
