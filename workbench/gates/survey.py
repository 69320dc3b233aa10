"""The one streaming pass: sums for each group of documents, and a small random sample of streams.

Memory does not grow with the text. Documents are dealt in turn into at most `GROUPS` groups, which the
bootstrap resamples, and the sample has a fixed number of tokens.

The sample runs last and apart, so that its streams need no saving.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, partial

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from workbench.errors import WorkbenchError
from workbench.inputs.prompts import EncodedPrompt
from workbench.inputs.windows import TokenizedText, WindowBatch
from workbench.models import points as at
from workbench.models.anatomy import Anatomy, wide
from workbench.models.edits import edits_on
from workbench.models.forward import read_points
from workbench.models.model import Model
from workbench.models.points import ACTIVATION, PRE
from workbench.models.predict import over_batches, summing_device, tokens_a_batch
from workbench.models.token_batch import Stream, TokenBatch
from workbench.options import Options
from workbench.runtime import ranks
from workbench.runtime.checkpoints import Arrays, Checkpoint, StateFile
from workbench.runtime.kernels import upload
from workbench.runtime.mapping import Found, map_rows
from workbench.runtime.memory import HOST

# A gate is on duty when its pre-activation is above zero, and fires when its activation is above a half.
LEVELS = {PRE: ("duty", 0.0), ACTIVATION: ("firing", 0.5)}


def count_above(
    kept: Float[Tensor, "batch position"], values: Float[Tensor, "batch position gate"], level: float
) -> Float[Tensor, "batch gate"]:
    return row_sums(kept, torch.gt(values, level, out=torch.empty_like(values, dtype=kept.dtype)))


def row_sums(
    kept: Float[Tensor, "batch position"], values: Float[Tensor, "batch position size"]
) -> Float[Tensor, "batch size"]:
    return (kept[:, None] @ values.to(kept.dtype))[:, 0]


PASSAGE = 240  # counted positions of a long window that a sample keeps, so that it holds many documents


@dataclass
class Passage:
    """The start of a sampled window. Only the rank that runs it has its streams, on their layers' devices."""

    window: int
    document: int
    tokens: EncodedPrompt
    kept: Float[Tensor, " position"]
    streams: dict[int, Float[Tensor, "position width"]] = field(default_factory=dict)
    clean: dict[int, Float[Tensor, " 2"]] = field(default_factory=dict)  # duty and firing, over positions

    def make_room(self, anatomy: Anatomy, layers: tuple[int, ...]) -> None:
        """Taken before the pass, since tensors kept between batches' temporaries fragment the heap."""
        self.kept = self.kept.new_zeros(len(self.tokens), device=anatomy.device)
        for layer in layers:
            gain = anatomy.blocks[layer].attn_norm.gain
            self.streams[layer] = gain.new_zeros(len(self.tokens), len(gain))
            self.clean[layer] = gain.new_zeros(2)

    def retain(self, layer: int, kind: str, x: Float[Tensor, "position size"]) -> None:
        """Keep the stream that enters a layer, or count the gates that are on."""
        x = x[: len(self.tokens)]
        if kind not in LEVELS:
            self.streams[layer].copy_(x)
            return
        count = ((x > LEVELS[kind][1]).count_nonzero(-1) * (self.kept.to(x.device) > 0)).sum()
        self.clean[layer][list(LEVELS).index(kind)].copy_(wide(count) / x.shape[-1])


def draw_sample(
    text: TokenizedText, windows: np.ndarray, documents: np.ndarray, *, budget: int, skip: int, seed: int
) -> list[Passage]:
    """About `budget` tokens from `windows`. `documents` numbers the document of every window of the text."""
    if not budget:
        return []
    order, lengths = np.random.default_rng(seed).permutation(windows), text.lengths
    if lengths[order].sum() > budget:
        lengths = np.minimum(lengths, skip + PASSAGE)
    # However small the budget, an interval needs a second document.
    second = np.argmax(documents[order] != documents[order[0]])
    chosen = {*order[lengths[order].cumsum() <= budget], order[0], order[second]}
    return [
        Passage(
            int(at),
            int(documents[at]),
            text.prompt(at).read_at((), length=lengths[at]),
            torch.zeros(lengths[at]),
        )
        for at in sorted(chosen)
    ]


def share_kept(sample: list[Passage], device: torch.device) -> None:
    """Bring to every rank's host which positions of each passage counted."""
    parts = [p.kept if p.streams else torch.zeros(len(p.tokens), device=device) for p in sample]
    whole = ranks.total(torch.cat(parts).cpu(), "the sample's positions")
    for passage, kept in zip(sample, whole.split([len(p.tokens) for p in sample]), strict=True):
        passage.kept = kept


GROUPS = 64
OUTLIER = 10  # times the median norm of the residual stream in that window
_POOLED = ("norm", "firing", "pre", "squares", "outliers")  # these need no interval, so they have one group

Key = tuple[str, int]  # what is summed, and at which layer


@dataclass(frozen=True)
class SurveySettings(Options):
    layers: tuple[int, ...]
    depth: int  # how many blocks to run
    skip: int
    drop_outliers: bool
    sample_tokens: int
    batch_tokens: int | None
    seed: int


class Survey:
    """One pass over a text. Documents with no position that counts are left out, and the rest renumbered.

    Until it runs, it needs no weights.
    """

    anatomy: Anatomy

    def __init__(self, model: Model, text: TokenizedText, settings: SurveySettings) -> None:
        self.model, self.text, self.settings = model, text, settings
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
        drawing = {"budget": settings.sample_tokens, "skip": settings.skip, "seed": settings.seed}
        self.sample = draw_sample(text, self.windows, self._document, **drawing)
        edited = edits_on(model.bridge).points
        self.edited = [
            (layer, kind)
            for layer in range(settings.depth)
            for kind in (*at.SUMS, at.PRE)
            if (layer, kind) in edited
        ]
        self.shapes = self._shapes()
        # Until a batch is done each of its windows has sums of its own, and an open layer keeps its gates.
        grouped = sum(size for (name, _), (_, size) in self.shapes.items() if name not in _POOLED)
        self.token_bytes = 4 * (grouped / text.lengths[usable].mean() + 4 * model.shape.neurons)
        longest = int(text.lengths.max())
        self.batch_tokens = settings.batch_tokens or tokens_a_batch(model, longest, self.token_bytes)
        self._sums: dict[Key, Tensor] = {}

    def grouped(self, name: str, layer: int) -> Float[np.ndarray, "group size"]:
        """Each group's sum over its positions."""
        return self._sums[name, layer].numpy()

    def mean(self, name: str, layer: int) -> Float[np.ndarray, " size"]:
        return self.grouped(name, layer).sum(0) / self.counts.sum()

    def sampled_text(self) -> TokenizedText:
        """The sample as a text, with a window for each passage."""
        passages = ((passage.document, passage.tokens.marked) for passage in self.sample)
        return TokenizedText(passages, self.text.name, self.text.bos_id, self.text.options)

    @torch.no_grad()
    def run(self, label: str, saved: StateFile | None = None) -> "Survey":
        self.anatomy, sampled = self.model.anatomy, np.array([each.window for each in self.sample], np.int64)
        rest = np.setdiff1d(self.windows, sampled)
        rest = rest[np.argsort(-self.text.lengths[rest], kind="stable")]
        sums = self._sum(rest, label, Checkpoint(None, {}) if saved is None else _Saved(saved))
        for passage in ranks.shard(self.sample):
            passage.make_room(self.anatomy, self.settings.layers)
        sums.absorb(self._sum(sampled, f"{label}, on the sample", Checkpoint(None, {})).state())
        self._sums = sums.sums
        for (_, layer), values in self._sums.items():
            self.model.require_finite(values.sum(), f"The activations at layer {layer}")
        self.counts, self.outliers = self.grouped("counts", 0)[:, 0], int(self._sums["outliers", 0])
        if self.sample:
            share_kept(self.sample, self.anatomy.device)
        return self

    def _sum(self, windows: np.ndarray, label: str, saved: Checkpoint) -> "_Sums":
        numbers = dict(zip(windows.tolist(), range(len(windows)), strict=True))

        def work(mine: list[int]) -> Iterator[tuple[list[int], Found]]:
            options = {"batch_tokens": self.batch_tokens, "windows": windows[mine]}
            for batch, found in over_batches(self.text, self._measure, **options):
                rows = [numbers[window] for window in batch.windows]
                yield rows, (torch.zeros(len(rows), 1), found)

        total = partial(_Sums, self.shapes, self._document[windows] % GROUPS)
        return map_rows(len(windows), work, label, saved, unit="window", total=total)[1]

    def _shapes(self) -> dict[Key, tuple[int, int]]:
        shape, layers = self.model.shape, self.settings.layers
        sizes = {("counts", 0): 1, ("outliers", 0): 1, ("positions", 0): shape.width}
        for layer in range(self.settings.depth):
            own = {"stream": shape.width}
            if layer < layers[-1]:
                own |= {"z": shape.heads * shape.d_head, "mlp": shape.width}
            if layer in layers:
                own |= {"norm": 1, "normed": shape.width}
                own |= dict.fromkeys(("duty", "firing", "pre", "squares"), shape.neurons)
            sizes |= {(name, layer): size for name, size in own.items()}
        for layer, kind in self.edited:  # what the edits add there
            sizes[kind, layer] = shape.neurons if kind == at.PRE else shape.width
        return {key: (1 if key[0] in _POOLED else len(self.counts), size) for key, size in sizes.items()}

    def _measure(self, batch: WindowBatch) -> dict[Key, Float[Tensor, "batch size"]]:
        """Sums over each window's positions, or over the whole batch's for what is pooled."""
        settings, tokens, home = self.settings, TokenBatch.of(self.anatomy, batch.rows), self.anatomy.device
        counted, last = upload(batch.keep(skip=settings.skip), home), settings.depth - 1
        outlying = torch.zeros_like(counted)

        def look(layer: int, kind: str, x: Tensor) -> Tensor:
            if kind == at.RESID_PRE:
                outlying.logical_or_(_outliers(x, counted))
            return x

        if settings.drop_outliers:  # a position leaves every layer's mean or none, so look ahead
            read_points(tokens, [(last, at.RESID_PRE)], look)
        counts = (counted & ~outlying).to(self.anatomy.final_norm.gain.dtype)
        rows = {window: row for row, window in enumerate(batch.windows)}
        sampled = [(rows[passage.window], passage) for passage in self.sample if passage.window in rows]
        for row, passage in sampled:
            passage.kept.copy_(counts[row, : len(passage.tokens)])
        found, before = {("counts", 0): counts.sum(1, keepdim=True)}, dict[str, Tensor]()
        if self.anatomy.learned_positions is not None:
            found["positions", 0] = row_sums(counts, self.anatomy.learned_positions[tokens.positions])
        summed = {
            at.RESID_PRE: "stream",
            at.HEADS: "z",
            at.MLP_OUT: "mlp",
            at.GATE_INPUT: "normed",
            at.PRE: "pre",
        }

        def tap(layer: int, kind: str, x: Tensor) -> Tensor:
            kept, own = counts.to(x.device), dict[str, Tensor]()
            if (name := summed.get(kind, ""), layer) in self.shapes:
                own[name] = row_sums(kept, x.flatten(2))
            if kind.startswith(at.BEFORE):
                before[kind] = x
            elif (kind, layer) in self.shapes:
                own[kind] = row_sums(kept, x - before.pop(at.BEFORE + kind))
            if layer in settings.layers and kind in (at.RESID_PRE, *LEVELS):
                if kind == at.RESID_PRE:
                    own["norm"] = row_sums(kept, x.norm(dim=-1, keepdim=True))
                else:
                    own[LEVELS[kind][0]] = count_above(kept, x, LEVELS[kind][1])
                if kind == at.PRE:
                    own["squares"] = row_sums(kept, x.to(kept.dtype).square())
                for row, passage in sampled:
                    passage.retain(layer, kind, x[row])
            for name, sums in own.items():
                pooled = name in _POOLED
                found[name, layer] = sums.to(summing_device(sums.device)).double().sum(0) if pooled else sums
            return look(layer, kind, x)

        read_points(tokens, [(last, at.ACTIVATION)], tap)
        return found | {("outliers", 0): outlying.sum()}


class _Sums:
    """Each group's sums, in float64 and beside the values until they are absorbed."""

    def __init__(self, shapes: dict[Key, tuple[int, int]], groups: np.ndarray) -> None:
        self._shapes, self._groups, self.sums = shapes, groups, dict[Key, Tensor]()

    def add(self, rows: list[int], values: dict[Key, Tensor]) -> None:
        groups = cache(partial(upload, self._groups[rows]))
        while values:
            key, part = values.popitem()
            sums = self._of(key, summing_device(part.device))
            part = part.to(sums.device).double()
            sums.add_(part) if key[0] in _POOLED else sums.index_add_(0, groups(sums.device), part)

    def state(self) -> Arrays:
        return {f"{name}.{layer}": sums.cpu().numpy() for (name, layer), sums in self.sums.items()}

    def absorb(self, state: Arrays) -> None:
        for name, layer in self._shapes:
            self._of((name, layer), HOST).add_(torch.as_tensor(state.get(f"{name}.{layer}", 0)))

    def _of(self, key: Key, device: torch.device) -> Tensor:
        if key not in self.sums:
            self.sums[key] = torch.zeros(self._shapes[key], dtype=torch.float64, device=device)
        return self.sums[key]


class _Saved(Checkpoint):
    """Progress in a file of a fixed name, which another run may not take over."""

    def __init__(self, file: StateFile) -> None:
        super().__init__(file.folder, {})
        self._file = file

    def read(self) -> Arrays | None:
        state = {name: values.numpy() for name, values in (self._file.read() or {}).items()}
        if "done" in state:  # version 1 has only how many windows are done, since they ran in order
            done = int(state["done"])
            state |= {"rows": np.arange(done), "table": np.zeros((done, 1), np.float32)}
        return state or None

    def _save(self, arrays: Arrays) -> None:
        state = {name: torch.from_numpy(values) for name, values in arrays.items()}
        ranks.on_main(lambda: self._file.write(state), "saving the checkpoint")


def _outliers(stream: Stream, counted: Bool[Tensor, "batch position"]) -> Bool[Tensor, "batch position"]:
    norms = stream.norm(dim=-1).to(counted.device).masked_fill(~counted, torch.nan)
    return norms > OUTLIER * norms.nanmedian(-1, keepdim=True).values
