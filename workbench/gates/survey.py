"""The one streaming pass: sums for each group of documents, and a small random sample of streams.

Memory does not grow with the text. Documents are dealt in turn into at most `GROUPS` groups, which the
bootstrap resamples, and the sample has a fixed number of tokens.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import psutil
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from workbench.errors import WorkbenchError
from workbench.gates.layer import FIRING, LayerRun, row_sums
from workbench.inputs.corpus_tokens import Batch, TokenizedText
from workbench.models.anatomy import Anatomy
from workbench.models.forward import Span, Stream
from workbench.progress import progress

GROUPS = 64
OUTLIER = 10  # times the median norm of the residual stream in that window
PASSAGE = 240  # counted positions of a long window that a sample keeps, so that it holds many documents


@dataclass(frozen=True)
class Settings:
    layers: tuple[int, ...]
    depth: int  # how many blocks to run
    skip: int
    drop_outliers: bool
    sample_tokens: int
    batch_tokens: int
    seed: int


@dataclass
class Passage:
    """The start of a sampled window, with what an edit needs to restart from any layer."""

    window: int
    document: int
    tokens: list[int]
    kept: Float[Tensor, " position"]
    streams: dict[int, Float[Tensor, "position width"]]
    clean: dict[int, list[float]] = field(default_factory=dict)  # duty and firing, summed over positions

    def retain(self, run: LayerRun, row: int) -> None:
        end = len(self.tokens)
        self.streams[run.layer].copy_(run.stream[row, :end])
        self.clean[run.layer] = [
            float(on.count_nonzero(-1).cpu().double() @ self.kept.double()) / on.shape[-1]
            for on in (run.pre[row, :end] > 0, run.activation[row, :end] > FIRING)
        ]


class Survey:
    """One pass over a text. Documents with no position that counts are left out, and the rest renumbered."""

    def __init__(self, anatomy: Anatomy, text: TokenizedText, settings: Settings) -> None:
        self.anatomy, self.text, self.settings = anatomy, text, settings
        usable = np.zeros(len(text), bool)
        for batch in text.batches():
            usable[batch.windows] = batch.keep(skip=settings.skip).any(1)
        if not usable.any():
            raise WorkbenchError(
                f"No document in {text.name} has text past the {settings.skip} tokens that are skipped (the "
                f"longest has {text.lengths.max()}). Give longer documents, or lower skip (--skip)."
            )
        self.windows = np.flatnonzero(usable)
        sources = np.unique(text.documents[usable])
        self.documents, self._document = len(sources), np.searchsorted(sources, text.documents)
        self.counts = np.zeros(min(GROUPS, self.documents))  # of positions, in each group
        self.outliers = 0
        self.sample = self._draw_sample()
        self._sums: dict[tuple[str, int], np.ndarray] = {}

    def grouped(self, name: str, layer: int) -> Float[np.ndarray, "group size"]:
        """Each group's sum over its positions."""
        return self._sums[name, layer]

    def mean(self, name: str, layer: int) -> Float[np.ndarray, " size"]:
        return self._sums[name, layer].sum(0) / self.counts.sum()

    def checksum(self) -> Float[Tensor, ""]:
        """Finite only if every activation was."""
        return torch.tensor(sum(sums.sum() for sums in self._sums.values()))

    def sampled_text(self) -> TokenizedText:
        """The sample as a text, with a window for each passage."""
        passages = ((passage.document, passage.tokens) for passage in self.sample)
        return TokenizedText(passages, self.text.name, self.text.bos_id, self.text.options)

    @torch.no_grad()
    def run(self, label: str) -> "Survey":
        total = int(self.text.lengths[self.windows].sum())
        with progress(None, label, total=total, unit="token") as bar:
            for batch in self.text.batches(batch_tokens=self.settings.batch_tokens, windows=self.windows):
                self._add(batch)
                bar.update(int(batch.lengths.sum()))
        return self

    def _draw_sample(self) -> list[Passage]:
        budget = self.settings.sample_tokens
        if not budget:
            return []
        order = np.random.default_rng(self.settings.seed).permutation(self.windows)
        lengths = self.text.lengths
        if lengths[order].sum() > budget:
            lengths = np.minimum(lengths, self.settings.skip + PASSAGE)
        # However small the budget, an interval needs a second document.
        second = np.argmax(self._document[order] != self._document[order[0]])
        chosen = {*order[lengths[order].cumsum() <= budget], order[0], order[second]}
        size = 4 * int(lengths[list(chosen)].sum()) * self.anatomy.width * len(self.settings.layers)
        if size > (free := psutil.virtual_memory().available):
            raise WorkbenchError(
                f"The sample's residual streams need {size / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB "
                "is free. Lower sample_tokens (--sample-tokens), or choose fewer layers."
            )
        return [self._passage(int(window), int(lengths[window])) for window in sorted(chosen)]

    def _passage(self, window: int, length: int) -> Passage:
        """Its room is taken before the pass: tensors kept between batches' temporaries fragment the heap."""
        layers, dtype = self.settings.layers, self.anatomy.final_norm.gain.dtype
        room = torch.zeros(len(layers), length, self.anatomy.width, dtype=dtype)
        tokens, streams = self.text.window(window)[:length], dict(zip(layers, room, strict=True))
        return Passage(window, int(self._document[window]), tokens, torch.zeros(length), streams)

    def _add(self, batch: Batch) -> None:
        settings, span = self.settings, Span.of(self.anatomy, batch.rows)
        stream = span.embed()
        counted = torch.as_tensor(batch.keep(skip=settings.skip), device=stream.device)
        outlying = torch.zeros_like(counted)
        if settings.drop_outliers:  # a position leaves every layer's mean or none, so look ahead
            for run in self._runs(span, stream):
                outlying |= _outliers(run.stream, counted)
        kept = (counted & ~outlying).to(stream.dtype)
        rows = {window: row for row, window in enumerate(batch.windows)}
        sampled = [(rows[passage.window], passage) for passage in self.sample if passage.window in rows]
        for row, passage in sampled:
            passage.kept.copy_(kept[row, : len(passage.tokens)])
        groups = self._document[batch.windows] % GROUPS
        np.add.at(self.counts, groups, kept.sum(1).cpu().numpy())
        if self.anatomy.learned_positions is not None:
            self._store(
                "positions", 0, row_sums(kept, self.anatomy.learned_positions[span.positions]), groups
            )
        for run in self._runs(span, stream):
            layer = run.layer
            outlying |= _outliers(run.stream, counted)
            self._store("stream", layer, row_sums(kept, run.stream), groups)
            if layer < settings.layers[-1]:
                self._store("z", layer, row_sums(kept, run.attention[1].flatten(-2)), groups)
                self._store("mlp", layer, row_sums(kept, run.mlp), groups)
            if layer in settings.layers:
                self._store("norm", layer, row_sums(kept, run.stream.norm(dim=-1, keepdim=True)))
                self._store("normed", layer, row_sums(kept, run.normed), groups)
                self._store("duty", layer, run.duty(kept), groups)
                self._store("firing", layer, run.firing(kept))
                self._store("pre", layer, row_sums(kept, run.pre))
                self._store("squares", layer, row_sums(kept, run.pre.to(kept.dtype).square()))
                for row, passage in sampled:
                    passage.retain(run, row)
        self.outliers += int(outlying.sum())

    def _store(
        self,
        name: str,
        layer: int,
        sums: Float[Tensor, "batch size"],
        groups: Int[np.ndarray, " batch"] | None = None,
    ) -> None:
        """Add each row to its group's sum in float64. What needs no interval has one group for all."""
        if (name, layer) not in self._sums:
            self._sums[name, layer] = np.zeros((1 if groups is None else len(self.counts), sums.shape[1]))
        for row, values in enumerate(sums.cpu().numpy()):
            self._sums[name, layer][0 if groups is None else groups[row]] += values

    def _runs(self, span: Span, stream: Stream) -> Iterator[LayerRun]:
        for layer in range(self.settings.depth):
            run = LayerRun(span, layer, stream)
            yield run
            if layer + 1 < self.settings.depth:
                stream = run.output()


def _outliers(stream: Stream, counted: Bool[Tensor, "batch position"]) -> Bool[Tensor, "batch position"]:
    norms = stream.norm(dim=-1).masked_fill(~counted, torch.nan)
    return norms > OUTLIER * norms.nanmedian(-1, keepdim=True).values
