"""Which rows a dictionary was trained on, and which rows of a store it applies to.

A text gives a hash of each document and each window, and of about one in seven of its runs of 12 tokens: the
lowest of every 13 in a row. So a passage of 24 tokens is known however the text is cut or joined. Hashes of
every run would let a reader work the text out token by token.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
import xxhash
from jaxtyping import Bool, Float, Int, Shaped, UInt64
from numpy.lib.stride_tricks import sliding_window_view
from scipy.ndimage import binary_dilation
from torch import Tensor

from workbench.activations.store import Store
from workbench.base.hashing import digest
from workbench.errors import WorkbenchError
from workbench.inputs.windows import TokenizedText
from workbench.models.sites import node_site, split_head
from workbench.sae.attachment import reach_of, stream_name
from workbench.sae.dictionary import Dictionary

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


class StoredRows:
    """`kept` marks them among the rows of `index`. `bos` says whether the text should start with one."""

    def __init__(self, store: Store, dictionary: Dictionary, site: str | None, bos: bool | None) -> None:
        self.store, self.index, self.windows = store, store.index(), Windows.of(store)
        self.site, self.head = _held_site(store, dictionary, site)
        metadata, bos_id = dictionary.config["metadata"], self.windows.bos_id
        if metadata.get("exclude_special_tokens") is True and "special" not in dictionary._fit:
            raise WorkbenchError(
                "This dictionary leaves out special tokens, and a store does not say which they are. Pass "
                "dictionary.for_model(model)."
            )
        had = store.window(0)[0] == bos_id
        if bos_id is not None and bos == (not had) and bos != store.provenance["options"].get("bos"):
            raise WorkbenchError(
                f"This store was cached with bos={had}, and the dictionary was trained with bos={bos}. Cache "
                f"the text with bos={bos}; or, to use this store all the same, pass bos={had}."
            )
        at, tokens = (torch.tensor(self.index[name].to_numpy()) for name in ("position", "token"))
        ends = torch.from_numpy(self.windows.lengths[self.index["window"]])
        special, by_token = dictionary._fit.get("special", ()), bool(tokens[0] >= 0)
        reach = reach_of(metadata, by_token=by_token, limit=None, bos_id=bos_id, special=special)
        late = (at >= (reach.window or np.inf)).numpy()
        self.kept: Bool[np.ndarray, " row"] = reach.applies(at, ends, tokens).numpy() & ~late
        self.notes = [
            f"{late.sum():,} rows of the store lie past the {reach.window} tokens of the dictionary's "
            "training windows, and are left out. context= keeps them."
        ] * bool(late.any())
        if not self.kept.any():
            raise WorkbenchError("This store has no row at which the dictionary applies. Cache longer text.")

    def chunks(self) -> Iterator[tuple[Float[Tensor, "rows width"], np.ndarray]]:
        """The kept rows of each shard, with their numbers."""
        start = 0
        for chunk in self.store.chunks(self.site):
            within = np.flatnonzero(self.kept[start : start + len(chunk)])
            yield (chunk if self.head is None else chunk[:, self.head]).flatten(1)[within], start + within
            start += len(chunk)


def _held_site(store: Store, dictionary: Dictionary, site: str | None) -> tuple[str, int | None]:
    """The store's name for the dictionary's site and, if it holds all the heads there, the one to take."""
    name = dictionary._fit.get("site") or dictionary.site or site
    if name is None:
        return store.site(), None
    held, name = {stream_name(each): each for each in store.sites}, node_site(name)
    for wanted, head in ((name, None), split_head(name)):
        if stream_name(wanted) in held:
            return held[stream_name(wanted)], head
    raise WorkbenchError(
        f"The dictionary is for {name}, and this store holds {', '.join(store.sites[:6])}. Cache that site; "
        "or, if it is one of these by another name, pass dictionary.for_model(model)."
    )
