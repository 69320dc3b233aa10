"""Padding in rows of token ids that came without an attention mask."""

from typing import Any

import numpy as np

from workbench.errors import WorkbenchError
from workbench.inputs.corpus_files import Unpadded

Row = list[int] | np.ndarray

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

    def remove(self, row: Row, place: str) -> Row:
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
