"""A prompt as token ids, the rule for which of its tokens count, and the one way to batch prompts."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

Ids = TypeVar("Ids")
Extent = tuple[int, ...]


class Row(NamedTuple):
    """The pair or the document that a prompt comes from, among the `count` that the user gave."""

    number: int
    count: int  # type: ignore[assignment]


class EncodedPrompt(tuple[int, ...]):
    """Token ids, with what a pass has to know beside them.

    The answer is read at the positions `readout`. Negative positions count back from `end`. The tokens at the
    positions `structural` frame the text and are no part of it.
    """

    end: int
    readout: Sequence[int]
    structural: tuple[int, ...]
    row: Row | None

    @classmethod
    def of(cls, ids: Iterable[int], bos_id: int | None, row: Row | None = None) -> "EncodedPrompt":
        """A prompt that is read at its last token."""
        prompt = cls(ids)
        prompt.end, prompt.readout, prompt.row = len(prompt), (len(prompt) - 1,), row
        prompt.structural = tuple(at for at, token in enumerate(prompt) if is_structural(token, at, bos_id))
        return prompt

    def read_at(self, readout: Sequence[int], *, length: int | None = None) -> "EncodedPrompt":
        """The same prompt with another read-out, run only as far as `length`. Its `end` stays."""
        prompt = EncodedPrompt(self[:length])
        vars(prompt).update(vars(self), readout=readout)
        return prompt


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
    lengths: Any, tokens: int, *, rows: Iterable[int] | None = None, padding: float = 1.0
) -> Iterator[list[int]]:
    """Batches of one row or at most `tokens`, in which no row has more than the share `padding` padded.

    The longest come first, so what will not fit shows at once.
    """
    listed = list(range(len(lengths)) if rows is None else map(int, rows))
    extents: Any = {row: (int(lengths[row]),) for row in listed}

    def fits(count: int, padded: Extent, own: Extent) -> bool:
        return (count + 1) * padded[0] <= tokens and own[0] >= padded[0] * (1 - padding)

    return batched(sorted(listed, key=lambda row: -extents[row][0]), extents, fits)
