"""A language model's tokens as rows, and the ways to state a concept about text."""

import re
from collections.abc import Callable, Iterator, Sized
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.activations.sizing import over_batches, tokens_a_batch
from workbench.atoms.alignment_rows import Readout, Rows, as_array, by_point
from workbench.atoms.edits import read_site
from workbench.atoms.placement import as_rows, window_notes
from workbench.atoms.runs import places_of
from workbench.errors import WorkbenchError, warn
from workbench.inputs.corpus_tokens import Batch, tokenize_corpus
from workbench.models.model import require_model
from workbench.progress import progress

MAX_TOKENS = 250_000
_LOGIT_TOKENS = 256  # tokens in a batch whose logits are kept


class TextRows(Rows):
    """One row a token, in reading order, where the dictionary applies: so not at the first token or a BOS."""

    def __init__(self, model: Any, dictionary: Any, inputs: Any, site: str | None, bos: bool) -> None:
        super().__init__(require_model(model), dictionary, site)
        self.text = text = tokenize_corpus(model, inputs, bos=bos)
        if text.tokens > MAX_TOKENS:
            raise WorkbenchError(
                f"The input has {text.tokens:,} tokens, over the limit of {MAX_TOKENS:,}. Give less."
            )
        listed = isinstance(inputs, list | tuple | np.ndarray | Tensor) and len(inputs) > text.documents[-1]
        self._texts = len(inputs) if listed else int(text.documents[-1]) + 1
        self._offsets = np.cumsum(text.lengths) - text.lengths  # of each window among all tokens
        states, places = [], []

        def read(batch: Batch) -> Tensor:
            state = as_rows(
                read_site(model, torch.from_numpy(batch.ids), self.site), self.width, self.site, True
            )
            return state[places_of(torch.from_numpy(self._keep(batch)), state.device)]

        size = tokens_a_batch(model, int(text.lengths.max()), 8 * self.width)
        for batch, rows in progress(
            over_batches(text, read, batch_tokens=size), "Reading activations", unit="batch"
        ):
            states.append(rows)
            places.append(self._places(batch))
        order = np.argsort(np.concatenate(places))
        self.h, self._kept = torch.cat(states)[order], np.concatenate(places)[order]
        model.require_finite(self.h, f"The activations at {self.site}")
        self.examples = np.repeat(text.documents, text.lengths)[self._kept]
        self.identity, self.notes = model.identity, tuple(text.notes)
        self.notes += window_notes(self.basis, int(text.lengths.max()))
        self.options |= text.options

    def spread(self, values: Any, what: str) -> np.ndarray:
        if isinstance(values, set | frozenset | re.Pattern):
            return self._matches(values, what)[self._kept]
        if callable(values):
            tokens = [token for window in self._tokens() for token in window]
            known = {token: values(token) for token in dict.fromkeys(tokens[at] for at in self._kept)}
            return as_array([known[tokens[at]] for at in self._kept], what)
        if isinstance(values, str) or not isinstance(values, Sized) or len(values) != self._texts:
            raise WorkbenchError(
                f"{what} needs a value or a list of token values for each of the {self._texts} texts. It "
                "may also be a set of words, a compiled regular expression or a function of a token's text."
            )
        each = [as_array(value, what) for value in values]  # type: ignore[attr-defined]
        if all(value.ndim == 0 for value in each):
            return np.array(each)[self.examples]
        lengths = np.bincount(self.text.documents, self.text.lengths, minlength=self._texts).astype(int)
        for number, (value, length) in enumerate(zip(each, lengths, strict=True)):
            if value.shape != (length,):
                raise WorkbenchError(
                    f"{what} has {value.size} values for text {number}, which has {length} tokens, any BOS "
                    "included. model.show_tokens(text) lists them."
                )
        return np.concatenate(each)[self._kept]

    def readouts(self, readout: Readout) -> Iterator[tuple[Callable[[], Tensor], np.ndarray]]:
        for batch in self.text.batches(batch_tokens=_LOGIT_TOKENS):
            if self._keep(batch).any():
                yield (
                    partial(self._read_out, batch, readout),
                    np.searchsorted(self._kept, self._places(batch)),
                )

    def _read_out(self, batch: Batch, readout: Readout) -> Tensor:
        logits = self.model(torch.from_numpy(batch.ids))
        value = logits.float().softmax(-1) if readout is None else readout(logits)
        if not isinstance(value, Tensor) or value.shape[:2] != batch.ids.shape:
            raise WorkbenchError(
                "For a language model, readout takes logits [batch, position, vocabulary] and must keep "
                "the first two axes, as in lambda logits: logits[..., she] - logits[..., he]."
            )
        return by_point(value, batch.ids.shape)[
            places_of(torch.from_numpy(self._keep(batch).ravel()), value.device)
        ]

    def _keep(self, batch: Batch) -> np.ndarray:
        return batch.keep(skip=self.where.get("skip", 1), positions=self.where.get("positions"))

    def _places(self, batch: Batch) -> np.ndarray:
        """Where the batch's kept tokens lie among all tokens."""
        return (self._offsets[batch.windows, None] + np.arange(batch.ids.shape[1]))[self._keep(batch)]

    def _tokens(self) -> list[list[str]]:
        windows = [self.text.window(number) for number in range(len(self.text))]
        ids = sorted({token for window in windows for token in window})
        names = dict(zip(ids, self.model.token_text(ids), strict=True))
        return [[names[token] for token in window] for window in windows]

    def _matches(self, wanted: Any, what: str) -> np.ndarray:
        """True for each token that overlaps a match, so a word of several tokens counts in all of them."""
        pattern, missing = wanted, set()
        if not isinstance(wanted, re.Pattern):
            if not wanted or not all(isinstance(word, str) and word.strip() for word in wanted):
                raise WorkbenchError(f"{what} is a set, so it must hold words.")
            missing = {word.strip().lower() for word in wanted}
            words = "|".join(map(re.escape, sorted(missing, key=len, reverse=True)))
            pattern = re.compile(rf"(?<!\w)(?:{words})(?!\w)", re.IGNORECASE)
        marks = np.zeros(self.text.tokens, dtype=bool)
        special = self.model.tokenizer and self.model.tokenizer.bos_token
        for offset, window in zip(self._offsets, self._tokens(), strict=True):
            pieces = ["" if token == special else token for token in window]
            ends = np.cumsum([len(piece) for piece in pieces])
            for match in filter(lambda match: match[0], pattern.finditer("".join(pieces))):
                first, last = np.searchsorted(ends, [match.start(), match.end() - 1], side="right")
                marks[offset + first : offset + last + 1] = True
                missing.discard(match[0].lower())
        if missing:
            self.notes += (
                f"{what} has {len(missing)} words that match no tokens: {', '.join(sorted(missing)[:10])}.",
            )
            warn(self.notes[-1])
        return marks
