"""A corpus as windows of token ids. They are spooled to a temporary file, so memory stays flat."""

import hashlib
import itertools
import re
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from workbench.base.progress import progress
from workbench.errors import WorkbenchError, check_count
from workbench.inputs.chat import Chat, encode_chat
from workbench.inputs.corpus import Corpus, Document, read_corpus
from workbench.inputs.prompts import (
    EncodedPrompt,
    Padding,
    Row,
    by_length,
    chosen_tokens,
    is_structural,
    wants_bos,
)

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


DEFAULT_CONTEXT = 1024
Indices = Sequence[int] | np.ndarray
_ID = np.dtype("<i4")


@dataclass(frozen=True)
class WindowBatch:
    """Windows of about one length. `ids` is padded on the right with zeros."""

    ids: Int[np.ndarray, "batch position"]
    lengths: Int[np.ndarray, " batch"]
    windows: Int[np.ndarray, " batch"]
    documents: Int[np.ndarray, " batch"]
    bos_id: int | None
    count: int  # of the documents in the whole text
    template: Bool[np.ndarray, "batch position"]  # what a chat template added

    @property
    def rows(self) -> list[EncodedPrompt]:
        return [
            EncodedPrompt.of(
                ids[:length].tolist(),
                self.bos_id,
                Row(int(document), self.count),
                tuple(np.flatnonzero(template).tolist()),
            )
            for ids, length, document, template in zip(
                self.ids, self.lengths, self.documents, self.template, strict=True
            )
        ]

    def keep(
        self, *, skip: int = 1, positions: Sequence[int] | None = None
    ) -> Bool[np.ndarray, "batch position"]:
        """The real tokens at `positions`, or else those from `skip` on.

        To skip any is to skip every BOS, and every token of a chat template.
        """
        at, ends = np.arange(self.ids.shape[1]), self.lengths[:, None]
        at = np.where(at < ends, at, -1)
        return chosen_tokens(
            at, ends, is_structural(self.ids, at, self.bos_id) | self.template, positions, skip
        )


class TokenizedText:
    """What `tokenize_corpus` returns. `lengths` and `documents` have an entry for each window.

    The ids of `windows` may be `EncodedPrompt.marked`.
    """

    def __init__(
        self,
        windows: Iterator[tuple[int, Sequence[int]]],
        name: str,
        bos_id: int | None,
        options: dict[str, Any],
    ) -> None:
        self.name, self.bos_id, self.options = name, bos_id, options
        self.notes: tuple[str, ...] = ()
        self._file = tempfile.SpooledTemporaryFile(1 << 22)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        lengths, documents, hashed = array("q"), array("q"), hashlib.sha256()
        for document, ids in windows:
            data = np.array(ids, _ID).tobytes()
            try:
                self._file.write(data)
            except OSError as error:
                raise WorkbenchError(
                    f"The tokens do not fit in {tempfile.gettempdir()} ({error.strerror}). Set TMPDIR to a "
                    "larger disk, or pass max_tokens."
                ) from error
            hashed.update(f"{document},{len(ids)}:".encode() + data)
            lengths.append(len(ids))
            documents.append(document)
        if not lengths:
            raise WorkbenchError(f"There is no text in {name}. Give at least one document.")
        self.lengths, self.documents = np.array(lengths), np.array(documents)
        self.tokens, self.digest = int(self.lengths.sum()), hashed.hexdigest()[:16]
        self._starts, self._count = self.lengths.cumsum() - self.lengths, int(self.documents.max()) + 1

    def __len__(self) -> int:
        return len(self.lengths)

    def window(self, index: int) -> list[int]:
        return self.batch([index]).ids[0].tolist()

    def prompt(self, index: int) -> EncodedPrompt:
        return self.batch([index]).rows[0]

    def batch(self, windows: Indices) -> WindowBatch:
        windows = np.asarray(windows)
        lengths = self.lengths[windows]
        ids = np.zeros((len(windows), lengths.max()), np.int64)
        for row, index, length in zip(ids, windows, lengths, strict=True):
            self._file.seek(int(self._starts[index]) * _ID.itemsize)
            row[:length] = np.frombuffer(self._file.read(int(length) * _ID.itemsize), _ID)
        plain, documents = np.maximum(ids, -2 - ids), self.documents[windows]
        return WindowBatch(plain, lengths, windows, documents, self.bos_id, self._count, ids < -1)

    def batches(
        self, *, batch_tokens: int = 1024, windows: Indices | None = None, padding: float = 0.1
    ) -> Iterator[WindowBatch]:
        """Every window once, longest first. No row of a batch has more than the share `padding` padded."""
        check_count("batch_tokens", batch_tokens)
        return map(self.batch, by_length(self.lengths, batch_tokens, rows=windows, padding=padding))

    def __repr__(self) -> str:
        return f"TokenizedText({self.name}: {self.tokens:,} tokens in {len(self):,} windows)"


def tokenize_corpus(
    model: Any,
    texts: Any = None,
    *,
    context: int | None = None,
    bos: bool | None = None,
    max_tokens: int | None = None,
    tokenizer: Any = None,
    watch: Callable[[int, int], None] | None = None,
    whole_windows: bool = False,
) -> TokenizedText:
    """Read anything that `read_corpus` takes, once, for a model or for any module and a `tokenizer`.

    A long text is cut into windows of `context` tokens, each with its own BOS. Token ids get no BOS, and are
    cut only if `context` is given. `watch` is told the tokens and windows so far, and may raise to stop.
    With `whole_windows`, the window in which `max_tokens` runs out is dropped rather than cut short.
    """
    if isinstance(texts, TokenizedText):
        return texts
    corpus, config = read_corpus(texts), getattr(model, "config", None)
    tokenizer = getattr(model, "tokenizer", None) if tokenizer is None else tokenizer
    bos = wants_bos(tokenizer, bos)
    cutter = _Cutter(corpus, config, tokenizer, bos, context)
    if max_tokens is not None:
        check_count("max_tokens", max_tokens)
    elif corpus.streamed:
        raise WorkbenchError(
            f"{corpus.name} is streamed. Say how much to read with max_tokens (--max-tokens)."
        )
    options = {"context": cutter.size, "bos": bos, "max_tokens": max_tokens}
    windows = cutter.windows(max_tokens, watch, whole_windows)
    text = TokenizedText(windows, corpus.name, cutter.bos_id, options)
    notes = list(corpus.notes)
    if cut := len(np.unique(text.documents[1:][np.diff(text.documents) == 0])):
        notes.append(f"{cut:,} long documents were cut into windows of {cutter.size} tokens.")
    notes += cutter.padding.conclude(corpus.name)
    text.notes = tuple(notes)
    return text


class _Cutter:
    def __init__(self, corpus: Corpus, config: Any, tokenizer: Any, bos: bool, context: int | None) -> None:
        limit = getattr(config, "max_position_embeddings", None)
        if context is not None:
            check_count("context", context, 2)
            if limit and context > limit:
                raise WorkbenchError(
                    f"context={context} is over this model's limit of {limit} tokens. Lower it."
                )
        self.corpus, self.tokenizer, self.context, self.limit = corpus, tokenizer, context, limit
        self.vocabulary, self.padding = getattr(config, "vocab_size", 2**31), Padding(tokenizer, config)
        self.size = int(context or min(limit or DEFAULT_CONTEXT, DEFAULT_CONTEXT))
        self.bos_id: int | None = getattr(tokenizer, "bos_token_id", None)
        self.lead = [self.bos_id] if bos and self.bos_id is not None else []

    def windows(
        self, max_tokens: int | None, watch: Callable[[int, int], None] | None, whole: bool
    ) -> Iterator[tuple[int, list[int]]]:
        total = count = 0
        for number, document in progress(self.corpus._documents(), "Reading text", unit=" documents"):
            for ids in self._cut(document, f"Document {number} of {self.corpus.name}"):
                if whole and max_tokens is not None and total + len(ids) > max_tokens:
                    if total:
                        return
                    raise WorkbenchError(
                        f"The first window has {len(ids)} tokens, and its end is needed. Raise max_tokens."
                    )
                ids = ids[: None if max_tokens is None else max_tokens - total]
                total, count = total + len(ids), count + 1
                if ids != self.lead or not isinstance(document, str):
                    yield number, ids
                if total == max_tokens:
                    return
                if watch is not None:
                    watch(total, count)

    def _cut(self, document: Document, place: str) -> Iterator[list[int]]:
        """A document's windows. No more of it is tokenized than the windows that are taken need."""
        if isinstance(document, Chat):
            tokens, template = encode_chat(self.tokenizer, document, place)
            marked = EncodedPrompt.of(tokens, None, None, template).marked
            yield from (marked[start : start + self.size] for start in range(0, len(marked), self.size))
            return
        if isinstance(document, str):
            ids, lead, size = self._encode(document, place), self.lead, self.size
            start = list(itertools.islice(ids, 1))
            ids = itertools.chain([] if start == lead else start, ids)
        else:
            row = self.padding.remove(document, place)
            ids, lead, size = map(int, row), [], self.context or len(row)
            if self.limit and size > self.limit:
                raise WorkbenchError(
                    f"{place} has {size} tokens, over the model's limit of {self.limit}. Pass context=."
                )
        while window := list(itertools.islice(ids, size - len(lead))):
            if not 0 <= min(window) <= max(window) < self.vocabulary:
                raise WorkbenchError(
                    f"{place} has a token id outside this model's vocabulary of {self.vocabulary}. "
                    "Ids belong to one tokenizer: give text instead."
                )
            yield lead + window

    def _encode(self, text: str, place: str) -> Iterator[int]:
        if self.tokenizer is None:
            raise WorkbenchError("This model has no tokenizer. Pass tokenizer=, or give token ids.")
        if not text.isascii() and (half := re.search("[\ud800-\udfff]", text)):
            raise WorkbenchError(f"{place} has half of a Unicode character at {half.start()}. Remove it.")
        return encode_in_pieces(text, partial(self.tokenizer.encode, add_special_tokens=False, verbose=False))


def sample_windows(
    model: Any,
    texts: Any,
    *,
    max_tokens: int | None,
    context: int | None = None,
    bos: bool | None = None,
    seed: int,
) -> tuple[TokenizedText, Int[np.ndarray, " window"]]:
    """The text, and random windows of it that reach `max_tokens`. Of a stream, only the start is read."""
    if max_tokens is not None:
        check_count("max_tokens", max_tokens)
    if not isinstance(texts, TokenizedText):
        corpus = read_corpus(texts)
        limit = max_tokens if corpus.streamed else None
        texts = tokenize_corpus(model, corpus, context=context, bos=bos, max_tokens=limit)
    order = np.random.default_rng(seed).permutation(len(texts))
    if max_tokens is not None:
        order = order[: np.searchsorted(texts.lengths[order].cumsum(), max_tokens) + 1]
    return texts, np.sort(order)


def sample_rows(groups: list[str], limit: int | None, seed: int) -> Int[np.ndarray, " row"]:
    """Up to `limit` random rows, with each group in proportion to its size."""
    rng, turn = np.random.default_rng(seed), np.empty(len(groups))
    rows: dict[str, list[int]] = {}
    for row, group in enumerate(groups):
        rows.setdefault(group, []).append(row)
    for members in rows.values():
        turn[members] = (rng.permutation(len(members)) + rng.random()) / len(members)
    return np.sort(np.argsort(turn, kind="stable")[:limit])
