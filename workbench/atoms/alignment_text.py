"""A language model's tokens as rows, and the ways to state a concept about text."""

import re
from collections.abc import Callable, Iterator, Sized
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from workbench.activations.sizing import over_batches, tokens_a_batch
from workbench.atoms.alignment_rows import Readout, Rows, as_array, by_point
from workbench.atoms.edits import read_site
from workbench.atoms.placement import as_rows
from workbench.atoms.runs import places_of
from workbench.errors import WorkbenchError, warn
from workbench.inputs.corpus_tokens import Batch, tokenize_corpus
from workbench.inputs.groups import linked
from workbench.models.model import require_model
from workbench.progress import progress

MAX_TOKENS = 250_000
_LOGIT_TOKENS = 256  # tokens in a batch whose logits are kept
_LONGEST_RUN = 16  # tokens that are decoded together in search of a whole character


class TextRows(Rows):
    """One row a token, in reading order, where the dictionary applies: so not at the first token or a BOS."""

    def __init__(self, model: Any, dictionary: Any, inputs: Any, site: str | None, bos: bool | None) -> None:
        super().__init__(require_model(model), dictionary, site, bos)
        self.text = text = tokenize_corpus(model, inputs, context=self.context, bos=self.bos)
        if text.tokens > MAX_TOKENS:
            raise WorkbenchError(
                f"The input has {text.tokens:,} tokens, over the limit of {MAX_TOKENS:,}. Give less."
            )
        listed = isinstance(inputs, list | tuple | np.ndarray | Tensor) and len(inputs) > text.documents[-1]
        self._texts = len(inputs) if listed else int(text.documents[-1]) + 1
        self._given = inputs
        self._offsets = np.cumsum(text.lengths) - text.lengths  # of each window among all tokens
        self._ids = np.concatenate([text.window(number) for number in range(len(text))])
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
        self._owners = np.repeat(text.documents, text.lengths)[self._kept]
        # Copies of a text are one example, or one could choose an atom and another judge it.
        copies = linked(tuple(self._ids[self._in_text(number)].tolist()) for number in range(self._texts))
        self.examples, self.identity, self.notes = (
            copies[self._owners],
            model.identity,
            self.notes + text.notes,
        )
        self.options |= text.options

    def spread(self, values: Any, what: str) -> np.ndarray:
        if isinstance(values, set | frozenset | re.Pattern):
            return self._matches(values, what)[self._kept]
        if callable(values):
            tokens = self._tokens()
            known = {token: values(token) for token in dict.fromkeys(tokens[at] for at in self._kept)}
            return as_array([known[tokens[at]] for at in self._kept], what)
        if isinstance(values, str) or not isinstance(values, Sized) or len(values) != self._texts:
            raise WorkbenchError(
                f"{what} needs a value or a list of token values for each of the {self._texts} texts. It "
                "may also be a set of words, a compiled regular expression or a function of a token's text."
            )
        if isinstance(values, pd.Series):
            values = self._in_order(values, what)
        each = [as_array(value, what) for value in values]  # type: ignore[attr-defined]
        if all(value.ndim == 0 for value in each):
            return np.array(each)[self._owners]
        places = [self._in_text(number) for number in range(self._texts)]
        for number, (value, own) in enumerate(zip(each, places, strict=True)):
            if value.shape != own.shape:
                raise WorkbenchError(
                    f"{what} has {value.size} values for text {number}, which has {len(own)} tokens, any BOS "
                    "included. model.show_tokens(text) lists them."
                )
        return np.concatenate(each)[np.concatenate(places).searchsorted(self._kept, "right") - 1]

    def _in_order(self, values: pd.Series, what: str) -> pd.Series:
        """A Series goes by its index where the texts have one too, or where the texts are its index."""
        texts = self._given
        if isinstance(texts, pd.Series | pd.DataFrame) and not texts.index.equals(values.index):
            if values.index.is_unique and texts.index.isin(values.index).all():
                return values.loc[texts.index]
            if values.index.inferred_type != "string":
                raise WorkbenchError(f"{what} and the texts have different indexes. Give them the same one.")
        labelled = isinstance(texts, list | tuple | pd.Series) and values.index.inferred_type == "string"
        if labelled and values.index.is_unique and all(isinstance(t, str) and t in values for t in texts):
            return values.loc[list(texts)]
        return values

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
        return self.reach.chosen(torch.from_numpy(batch.ids), torch.from_numpy(batch.lengths)).numpy()

    def _places(self, batch: Batch) -> np.ndarray:
        """Where the batch's kept tokens lie among all tokens."""
        return (self._offsets[batch.windows, None] + np.arange(batch.ids.shape[1]))[self._keep(batch)]

    def _in_text(self, number: int) -> np.ndarray:
        """Where a text's tokens lie among all tokens, less the BOS that each later window was given."""
        windows = np.arange(*self.text.documents.searchsorted([number, number + 1]))
        starts = self._offsets[windows]
        places = np.arange(self.text.lengths[windows].sum()) + starts[:1].sum()
        return np.setdiff1d(places, starts[1:]) if (self._ids[starts] == self.text.bos_id).all() else places

    def _tokens(self) -> list[str]:
        distinct, which = np.unique(self._ids, return_inverse=True)
        names = self.model.token_text(distinct.tolist())
        return [names[index] for index in which]

    def _pieces(self, places: np.ndarray, tokens: list[str]) -> Iterator[tuple[str, list[int]]]:
        """A text as whole characters, each piece with its tokens: several, where they split a character."""
        run: list[int] = []
        for place in places[self._ids[places] != self.text.bos_id]:
            run.append(place)
            piece = tokens[place] if len(run) == 1 else self.model.tokenizer.decode(self._ids[run])
            if not piece.endswith("\ufffd") or len(run) == _LONGEST_RUN:
                yield piece, run
                run = []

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
        tokens = self._tokens()
        for number in range(self._texts):
            pieces = list(self._pieces(self._in_text(number), tokens))
            ends = np.cumsum([len(piece) for piece, _ in pieces])
            for match in filter(
                lambda match: match[0], pattern.finditer("".join(piece for piece, _ in pieces))
            ):
                first, last = np.searchsorted(ends, [match.start(), match.end() - 1], side="right")
                marks[pieces[first][1][0] : pieces[last][1][-1] + 1] = True
                missing.discard(match[0].lower())
        if missing:
            self.notes += (
                f"{what} has {len(missing)} words that match no tokens: {', '.join(sorted(missing)[:10])}.",
            )
            warn(self.notes[-1])
        return marks
