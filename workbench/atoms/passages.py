"""Hashes of what a dictionary was trained on, by which an evaluation knows it again.

A text gives a hash of each window, and of one in eight of its runs of 32 tokens, which other windows
share however they were cut. Hashes of every run would let a reader work the text out token by token.
"""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Int, Shaped, UInt64
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from workbench.activations.store import Store
from workbench.inputs.corpus_tokens import TokenizedText
from workbench.results.provenance import digest

KEY = "workbench_passages"
# Shorter windows, such as headings, recur in unrelated texts, and so do one or two longer ones.
_SHORTEST, _RUN, _ENOUGH = 12, 32, 3
_EACH, _MOST_RUNS = 48, 2**20


@dataclass(frozen=True)
class Windows:
    """A text's windows. With `limited`, a limit on the tokens may have cut the last one short."""

    window: Callable[[int], list[int]]
    lengths: Int[np.ndarray, " window"]
    bos_id: int | None
    limited: bool = False

    @classmethod
    def of(cls, text: TokenizedText | Store) -> "Windows":
        if isinstance(text, TokenizedText):
            return cls(text.window, text.lengths, text.bos_id, bool(text.options.get("max_tokens")))
        manifest, limit = text._manifest, text.provenance["options"].get("max_tokens")
        lengths = np.concatenate([text._read(n, "window_lengths") for n in range(len(manifest["windows"]))])
        return cls(text.window, lengths, manifest["settings"]["bos_id"], bool(limit))

    @property
    def count(self) -> int:
        return len(self.lengths)

    def hashes(self) -> UInt64[np.ndarray, " hash"]:
        """Every window's, and the lowest of the runs', which are a fair sample of them."""
        wholes, runs, held = np.zeros(self.count, np.uint64), [], 0
        for number in range(self.count):
            found = self._hashes(number)
            wholes[number], held = found[0], held + len(found)
            runs.append(found[1:])
            if held > _MOST_RUNS or number + 1 == self.count:
                runs, held = [np.unique(np.concatenate(runs))[:_MOST_RUNS]], 0
        return np.union1d(wholes, runs[0])

    def among(self, known: UInt64[np.ndarray, " hash"]) -> Bool[np.ndarray, " window"]:
        """Which windows share a passage with the text that gave the `known` hashes."""
        each = map(self._hashes, range(self.count))
        seen = np.array([(known.take(known.searchsorted(own), mode="clip") == own).any() for own in each])
        seen[-1] |= self.limited and seen[-2:].any()
        return seen

    def sample(self) -> list[str]:
        """A few hashes for SAELens's config, which is all that a checkpoint or a `sae_lens.SAE` keeps."""
        numbers, spread = range(self.count), np.linspace(0, self.count - 1, _EACH).astype(int).tolist()
        return sorted(self._starts({*numbers[:_EACH], *numbers[-_EACH:], *spread}))

    def overlaps(self, sample: list[str]) -> bool:
        """Whether this text holds more of another's `sample` than chance would give."""
        return bool(sample) and len(self._starts(range(self.count)).intersection(sample)) >= _ENOUGH

    def _starts(self, numbers: Iterable[int]) -> set[str]:
        return {digest(ids[:_RUN]) for ids in map(self.window, sorted(numbers)) if len(ids) >= _SHORTEST}

    def _hashes(self, number: int) -> UInt64[np.ndarray, " hash"]:
        """The whole window's hash, and then its runs'."""
        ids = self.window(number)
        words = np.array(ids[ids[0] == self.bos_id :], np.int64) + 1
        runs = _hash(sliding_window_view(words, _RUN) if len(words) >= _RUN else words[None])
        return np.append(_hash(words[None]), runs[runs < 2**61])


def row_hashes(rows: Shaped[Tensor, "row ..."]) -> UInt64[np.ndarray, " row"]:
    """A hash of each row's float32 values."""
    parts = rows.detach().reshape(len(rows), -1).split(4096)
    return np.concatenate([_hash(part.float().cpu().contiguous().numpy().view(np.uint32)) for part in parts])


def _hash(rows: np.ndarray) -> UInt64[np.ndarray, " row"]:
    """Each row's sum, modulo 2**64, of its whole numbers times fixed odd ones that look random."""
    factors = np.frombuffer(hashlib.shake_128(b"passages").digest(8 * rows.shape[1]), "<u8") | np.uint64(1)
    return rows.astype(np.uint64) @ factors
