"""The tokens of a long text, a piece at a time. A tokenizer takes 200 times its input's size in memory."""

import itertools
import re
from collections.abc import Callable, Iterator

Encode = Callable[[str], list[int]]

PIECE = 1 << 16  # characters
_AROUND = 256  # characters on each side of a cut that may have a say in the tokens there
_WORD_END = re.compile(r"(?<=\w)(?=\W)")


def encode_in_pieces(text: str, encode: Encode) -> Iterator[int]:
    """The ids of `encode(text)`. A piece is encoded after the text before it, as a start may be special."""
    start, size, given = 0, PIECE, 0
    while start < len(text):
        cut = (
            len(text) if start + 2 * size >= len(text) else _cut(text, start + size, start + 2 * size, encode)
        )
        before = text[max(0, start - _AROUND) : start]
        ids = encode(before + text[start : cut or start + 2 * size])[len(encode(before)) if before else 0 :]
        if cut is None:  # one endless word: only its start is settled, and the next round reads twice as far
            yield from ids[given : len(ids) // 2]
            size, given = 2 * size, max(given, len(ids) // 2)
        else:
            yield from ids[given:]
            start, size, given = cut, PIECE, 0


def _cut(text: str, first: int, last: int, encode: Encode) -> int | None:
    """The end of a word at which what follows changes no token before it."""
    for end in itertools.islice(_WORD_END.finditer(text, first, last), 100):
        at = end.start()
        left = encode(text[max(0, at - _AROUND) : at])
        if encode(text[max(0, at - _AROUND) : at + _AROUND])[: len(left)] == left:
            return at
    return None
