"""A site's activations as rows, with what alignment and footprints need to know of each."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from workbench.atoms.correlations import Layout, layout_of, standardized
from workbench.base.progress import progress
from workbench.errors import WorkbenchError, warn
from workbench.inputs.pairs import linked
from workbench.inputs.prompts import wants_bos
from workbench.inputs.windows import WindowBatch, tokenize_corpus
from workbench.models.anatomy import wide
from workbench.models.identity import identify
from workbench.models.model import require_model
from workbench.models.predict import over_batches, tokens_a_batch
from workbench.results.provenance import provenance
from workbench.sae.attachment import Reach, as_rows, place, reach_on, tensor_digest
from workbench.sae.bases import Basis
from workbench.sae.dictionary import Dictionary
from workbench.sae.runs import Readout, atoms_ablated, module_chosen, places_of, read_site
from workbench.sae.saelens import load_sae


class Rows(ABC):
    """`h` is [rows, width]. `examples` numbers each row's text or example, and copies of a text alike."""

    h: Float[Tensor, "rows width"]
    examples: Int[np.ndarray, " rows"] | None
    identity: dict[str, Any]
    site: Any
    notes: tuple[str, ...] = ()

    def __init__(self, model: Any, dictionary: Any, site: str | None, bos: bool | None = None) -> None:
        self.model, self.basis, self.site = model, dictionary, site or getattr(dictionary, "site", None)
        self.options: dict[str, Any] = {}
        self.context, self.bos = None, wants_bos(getattr(model, "tokenizer", None), bos)
        if isinstance(dictionary, Dictionary) or not hasattr(dictionary, "directions"):
            self.reach: Reach = (at := place(model, load_sae(dictionary), site, bos=bos))
            self.basis, self.site, self.context, self.bos = at.dictionary, at.site.name, at.context, at.bos
            self.notes = at.dictionary.caveats
        elif self.site is None:  # a bare basis, such as principal components
            raise WorkbenchError("These directions do not say which site they are for. Name it with site=.")
        else:
            self.reach = reach_on(model, {})
        self.width = self.basis.directions.shape[1]

    @abstractmethod
    def spread(self, values: Any, what: str) -> np.ndarray:
        """The user's values, one a row."""

    @abstractmethod
    def readouts(self, readout: Readout) -> Iterator[tuple[Callable[[], Tensor], np.ndarray]]:
        """For each batch: a function that runs it and gives [points, ...], and each point's first row."""

    def layout(self, grid: Sequence[int] | None, groups: Any, null: str | None = None) -> Layout:
        labels = (
            self.spread(groups, "groups") if groups is not None else self.examples if grid is None else None
        )
        return layout_of(len(self.h), grid=grid, groups=labels, null=null)

    def concepts(self, concepts: Any) -> dict[str, Float[np.ndarray, " rows"]]:
        """Each concept, checked and standardised."""
        if not hasattr(concepts, "items") or not len(concepts):
            raise WorkbenchError("concepts maps at least one name to its values, as in {'height': heights}.")
        columns = {}
        for name, given in concepts.items():
            what = f"The concept {name!r}"
            values = self.spread(given, what)
            if values.dtype == object:  # what pandas makes of a column with gaps
                values = np.array(values.tolist())
            if values.dtype.kind not in "biuf" or not np.isfinite(values).all():
                raise WorkbenchError(
                    f"{what} must hold finite real numbers. Drop missing values, and give labels as 0 and 1."
                )
            if (values == values[0]).all():
                raise WorkbenchError(f"{what} is {values[0]} on every row, so nothing can correlate with it.")
            columns[str(name)] = standardized(values.astype(np.float64))
        return columns

    @torch.no_grad()
    def change_sizes(
        self, basis: Basis, atoms: Sequence[int], readout: Readout, alpha: float
    ) -> tuple[Float[np.ndarray, "atoms points"], Int[np.ndarray, " points"]]:
        """The norm of the read-out's change when each atom is ablated alone, and each point's first row."""
        sizes: list[np.ndarray] = []
        starts, subset = [], _Subset(basis, list(atoms))
        for run, first_rows in progress(self.readouts(readout), "Footprints", unit="batch"):
            before, changes = _flat(run()), []
            if not sizes and (_flat(run()) - before).norm() > 1e-5 * before.norm():
                raise WorkbenchError(
                    "Two runs on the same input gave different outputs, and that noise would pass for a "
                    "footprint. Call model.eval(), and use a read-out that draws no random numbers."
                )
            for number in range(len(atoms)):
                with atoms_ablated(
                    self.model, subset, [number], alpha=alpha, site=self.site, reach=self.reach
                ):
                    changes.append((_flat(run()) - before).norm(dim=1))
            sizes.append(torch.stack(changes).cpu().double().numpy())
            starts.append(first_rows)
        order = np.argsort(np.concatenate(starts))
        joined = np.concatenate(sizes, axis=1)[:, order]
        if not np.isfinite(joined).all():
            raise WorkbenchError(
                "The read-out came out as NaN or infinite. Check readout= and the model's dtype."
            )
        return joined, np.concatenate(starts)[order]

    def provenance(
        self, columns: Sequence[np.ndarray], options: Mapping[str, Any], seed: int
    ) -> dict[str, Any]:
        dictionary = getattr(self.basis, "digest", None) or tensor_digest([self.basis.directions])
        where = {"site": self.site, "positions": self.reach.positions, "skip": self.reach.skip}
        about = {"dictionary": dictionary, **where, **self.options, **options}
        data = tensor_digest([self.h, *map(torch.tensor, columns)])
        return provenance(self.identity, data=data, options=about, seed=seed)


class _Subset:
    """Some atoms of a basis. Each ablation meets the same state, which is therefore encoded only once."""

    def __init__(self, basis: Basis, atoms: list[int]) -> None:
        self.basis, self.atoms, self.directions = basis, atoms, basis.directions[atoms]
        self._last: tuple[Tensor, Tensor] | None = None

    def encode(self, h: Float[Tensor, "*rows width"]) -> Float[Tensor, "*rows atoms"]:
        if self._last is None or not torch.equal(h, self._last[0]):
            self._last = h.clone(), self.basis.encode(h)[..., self.atoms]
        return self._last[1]


class ModuleRows(Rows):
    """The output of a submodule of any network. The axes before the dictionary's width are rows."""

    def __init__(self, model: torch.nn.Module, dictionary: Any, inputs: Any, site: str | None) -> None:
        super().__init__(model, dictionary, site)
        self.inputs = inputs
        for name, part in model.named_modules():
            random = "Dropout" in type(part).__name__ and getattr(part, "p", 0) > 0
            if part.training and (random or getattr(part, "track_running_stats", False)):
                raise WorkbenchError(
                    f"{name} is in training mode, where it is random or learns from its input. Call "
                    "model.eval()."
                )
        state = as_rows(read_site(model, inputs, self.site), self.width, self.site, by_token=False)
        chosen = module_chosen(self.reach, state, inputs, self.site)
        self.shape, self.h = tuple(state.shape[:-1]), state[chosen]
        self._kept, self._each = chosen.flatten().nonzero()[:, 0].cpu().numpy(), math.prod(self.shape[1:])
        self.examples = self._kept // self._each if self._each > 1 else None
        self.identity = identify(model)

    def spread(self, values: Any, what: str) -> np.ndarray:
        array = as_array(values, what)
        if self.examples is not None and array.shape == self.shape[:1]:
            return array[self.examples]
        # A flat batch takes a field of any shape; otherwise a transposed field must not slip through.
        if array.size == math.prod(self.shape) and (
            len(self.shape) == 1 or array.squeeze().shape in self._shapes()
        ):
            return array.ravel()[self._kept]
        raise WorkbenchError(
            f"{what} has shape {list(array.shape)}, but the rows of {self.site} have shape "
            f"{list(self.shape)}. Give one value for each row or each example."
        )

    def readouts(self, readout: Readout) -> Iterator[tuple[Callable[[], Tensor], np.ndarray]]:
        def run() -> Tensor:
            output = self.model(self.inputs)
            value = output if readout is None else readout(output)
            return by_point(value, self.shape)

        # A point is a row or, where the read-out has one value an example, all the rows of that.
        points, first_rows = np.unique(self._kept // (math.prod(self.shape) // len(run())), return_index=True)
        yield lambda: run()[points], first_rows

    def _shapes(self) -> tuple[tuple[int, ...], ...]:
        return (math.prod(self.shape),), tuple(size for size in self.shape if size > 1)


def read_rows(model: Any, dictionary: Any, inputs: Any, *, site: str | None, bos: bool | None) -> Rows:
    if isinstance(model, torch.nn.Module):
        return ModuleRows(model, dictionary, inputs, site)
    return TextRows(model, dictionary, inputs, site, bos)


def by_point(value: Any, shape: tuple[int, ...]) -> Tensor:
    """A read-out as [points, ...], where a point is a row of `shape` or else one example."""
    if isinstance(value, Tensor) and value.shape[: len(shape)] == shape:
        return value.flatten(0, len(shape) - 1)
    if isinstance(value, Tensor) and value.shape[:1] == shape[:1]:
        return value
    found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
    raise WorkbenchError(
        f"The read-out gave {found}. Pass a readout= that gives a tensor whose shape starts with "
        f"{list(shape)}, or with the number of examples."
    )


def as_array(values: Any, what: str) -> np.ndarray:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        return (values.double() if values.is_floating_point() else values).numpy()
    try:
        return np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise WorkbenchError(f"{what} is not an array of values ({error}).") from error


def _flat(value: Tensor) -> Float[Tensor, "points values"]:
    return wide(value.reshape(len(value), -1))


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

        def read(batch: WindowBatch) -> Tensor:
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
        self.examples = copies[self._owners]
        self.identity = model.identity
        self.notes += text.notes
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

    def _read_out(self, batch: WindowBatch, readout: Readout) -> Tensor:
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

    def _keep(self, batch: WindowBatch) -> np.ndarray:
        return self.reach.chosen_in(batch.rows, template=False).numpy()

    def _places(self, batch: WindowBatch) -> np.ndarray:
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
        for at in places[self._ids[places] != self.text.bos_id]:
            run.append(at)
            piece = tokens[at] if len(run) == 1 else self.model.tokenizer.decode(self._ids[run])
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
            text = "".join(piece for piece, _ in pieces)
            for match in filter(lambda match: match[0], pattern.finditer(text)):
                first, last = np.searchsorted(ends, [match.start(), match.end() - 1], side="right")
                marks[pieces[first][1][0] : pieces[last][1][-1] + 1] = True
                missing.discard(match[0].lower())
        if missing:
            self.notes += (
                f"{what} has {len(missing)} words that match no tokens: {', '.join(sorted(missing)[:10])}.",
            )
            warn(self.notes[-1])
        return marks
