"""Hashes of what a dictionary was trained on, by which an evaluation knows it again.

A text gives a hash of each document and each window, and of about one in seven of its runs of 12 tokens: the
lowest of every 13 in a row. So a passage of 24 tokens is known however the text is cut or joined. Hashes of
every run would let a reader work the text out token by token.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import xxhash
from jaxtyping import Bool, Int, Shaped, UInt64
from numpy.lib.stride_tricks import sliding_window_view
from scipy.ndimage import binary_dilation
from torch import Tensor

from workbench.activations.store import Store
from workbench.hashing import digest
from workbench.inputs.corpus_tokens import TokenizedText

KEY = "workbench_passages"
_RUN, _CHOICE, _NEAR = 12, 13, 3
# For the sample. Shorter windows, such as headings, recur in unrelated texts, and so do a few longer ones.
_SHORTEST, _START, _ENOUGH = 12, 32, 3
_EACH, _MOST_RUNS = 48, 2**20


@dataclass(frozen=True)
class Windows:
    """A text's windows. With `limited`, a limit on the tokens may have cut the last one short."""

    window: Callable[[int], list[int]]
    lengths: Int[np.ndarray, " window"]
    documents: Int[np.ndarray, " window"]
    bos_id: int | None
    limited: bool = False

    @classmethod
    def of(cls, text: TokenizedText | Store) -> "Windows":
        if isinstance(text, TokenizedText):
            return cls(
                text.window, text.lengths, text.documents, text.bos_id, bool(text.options.get("max_tokens"))
            )
        manifest, limit = text._manifest, text.provenance["options"].get("max_tokens")
        shards = range(len(manifest["windows"]))
        lengths = np.concatenate([text._read(n, "window_lengths") for n in shards])
        documents = -1 - np.arange(len(lengths))  # a window without rows counts as one by itself
        for n in shards:
            documents[text._read(n, "window").numpy()] = text._read(n, "document").numpy()
        return cls(text.window, lengths, documents, manifest["settings"]["bos_id"], bool(limit))

    @property
    def count(self) -> int:
        return len(self.lengths)

    def hashes(self) -> UInt64[np.ndarray, " hash"]:
        """Every document's and window's, and the lowest of the runs', which are a fair sample of them."""
        wholes, runs, held = np.zeros((self.count, 2), np.uint64), [], 0
        for number, (whole, own) in enumerate(self._hashes()):
            lowest = sliding_window_view(own, min(_CHOICE, len(own))).min(1) if len(own) else own
            runs.append(np.unique(lowest))
            wholes[number], held = whole, held + len(runs[-1])
            if held > _MOST_RUNS or number + 1 == self.count:
                runs, held = [np.unique(np.concatenate(runs))[:_MOST_RUNS]], 0
        return np.union1d(np.append(wholes[:, 0], wholes[self._last, 1]), runs[0])

    def among(self, known: UInt64[np.ndarray, " hash"]) -> Bool[np.ndarray, " window"]:
        """Which windows share a passage with the text that gave the `known` hashes."""

        def found(hashes: np.ndarray) -> np.ndarray:
            return known.take(known.searchsorted(hashes), mode="clip") == hashes

        table = np.array([(*found(whole), found(own).any()) for whole, own in self._hashes()])
        same = table[:, 0] | np.isin(self.documents, self.documents[table[:, 1] & self._last])
        seen = same | table[:, 2]
        # Where most of the text is training text cut anew, so are the short windows near it.
        recut = seen & ~same
        if recut.mean() > 0.5:
            seen |= (self.lengths < _RUN + _CHOICE) & binary_dilation(recut, iterations=_NEAR)
        seen[-1] |= self.limited and seen[-2:].any()
        return seen

    @property
    def _last(self) -> Bool[np.ndarray, " window"]:
        return np.append(np.diff(self.documents) != 0, True)

    def sample(self) -> list[str]:
        """A few hashes for SAELens's config, which is all that a checkpoint or a `sae_lens.SAE` keeps."""
        numbers, spread = range(self.count), np.linspace(0, self.count - 1, _EACH).astype(int).tolist()
        return sorted(self._starts({*numbers[:_EACH], *numbers[-_EACH:], *spread}))

    def overlaps(self, sample: list[str]) -> bool:
        """Whether this text holds more of another's `sample` than chance would give."""
        return bool(sample) and len(self._starts(range(self.count)).intersection(sample)) >= _ENOUGH

    def _starts(self, numbers: Iterable[int]) -> set[str]:
        return {digest(ids[:_START]) for ids in map(self.window, sorted(numbers)) if len(ids) >= _SHORTEST}

    def _hashes(self) -> Iterator[tuple[UInt64[np.ndarray, " 2"], UInt64[np.ndarray, " run"]]]:
        """Each window's hash and that of its document up to there, and those of the runs that end in it."""
        for number, first in enumerate(np.roll(self._last, 1)):
            if first:
                document, before = xxhash.xxh3_64(), np.zeros(0, "<i8")
            ids = self.window(number)
            words = np.array(ids[ids[0] == self.bos_id :], "<i8") + 1
            document.update(words.tobytes())
            wholes = np.array([xxhash.xxh3_64_intdigest(words.tobytes()), document.intdigest()], np.uint64)
            words = np.append(before, words)
            before = words[1 - _RUN :]
            yield wholes, _hash(sliding_window_view(words, _RUN)) if len(words) >= _RUN else wholes[:0]


def row_hashes(rows: Shaped[Tensor, "row ..."]) -> UInt64[np.ndarray, " row"]:
    """A hash of each row's float32 values."""
    parts = rows.detach().reshape(len(rows), -1).split(4096)
    return np.concatenate([_hash(part.float().cpu().contiguous().numpy().view(np.uint32)) for part in parts])


def _hash(rows: np.ndarray) -> UInt64[np.ndarray, " row"]:
    """Each row's sum, modulo 2**64, of its whole numbers times fixed odd ones that look random."""
    factors = np.frombuffer(hashlib.shake_128(b"passages").digest(8 * rows.shape[1]), "<u8") | np.uint64(1)
    return rows.astype(np.uint64) @ factors
