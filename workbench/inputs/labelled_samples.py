"""Seeded subsets of a corpus or of a labelled set. A larger subset holds every smaller one of its seed."""

from typing import Any

import numpy as np
from jaxtyping import Int

from workbench.errors import check_count
from workbench.inputs.corpus import read_corpus
from workbench.inputs.corpus_tokens import TokenizedText, tokenize_corpus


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
