"""Judge a dictionary on held-out data: how well it rebuilds a site, and how well it stands in for it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import normalize

from workbench.activations.store import Store
from workbench.base.progress import progress
from workbench.errors import WorkbenchError, check_count, warn
from workbench.inputs.windows import TokenizedText, WindowBatch, tokenize_corpus
from workbench.models.model import Model
from workbench.models.precision import check_precision
from workbench.models.predict import over_batches, summing_device, tokens_a_batch
from workbench.models.sites import AnyModel
from workbench.options import Count, DictionarySource, Natural, Texts, TrainOptions, check_above
from workbench.results.intervals import (
    CORRELATION,
    POSITIVE,
    Estimate,
    mean_interval,
    ratio_interval,
    share_interval,
)
from workbench.results.provenance import provenance
from workbench.runtime.kernels import linear, upload
from workbench.sae.attachment import Attachment, check_model, place, same_stream, tensor_digest, trained_bos
from workbench.sae.bases import Basis, Components
from workbench.sae.dictionary import Dictionary
from workbench.sae.feeds import is_outlier, norm_limit
from workbench.sae.passages import KEY, StoredRows, Windows, row_hashes
from workbench.sae.results import DENSE, SaeEvaluation
from workbench.sae.runs import ModulePass, Readout, TextPass
from workbench.sae.saelens import load_sae

ROWS_AT_ONCE = 1024


def variance_explained(h: Float[Tensor, "rows width"], reconstruction: Float[Tensor, "rows width"]) -> float:
    """One less the summed squared error over the summed squares about the mean: 0 for the mean, 1 for h."""
    rows = h.detach().cpu().double()
    error = (rows - reconstruction.detach().cpu()).square().sum()
    return float(1 - error / (rows - rows.mean(0)).square().sum())


def match_atoms(first: Basis, second: Basis) -> Float[Tensor, " atoms"]:
    """For each atom of `first`, the cosine of the nearest direction in `second`."""
    ours, theirs = normalize(first.directions, dim=1), normalize(second.directions, dim=1)
    if ours.shape[1] != theirs.shape[1]:
        raise WorkbenchError(f"Atoms of widths {ours.shape[1]} and {theirs.shape[1]} cannot be compared.")
    theirs = theirs.to(ours)
    return torch.cat([linear(rows, theirs.T).amax(1) for rows in ours.split(1024)])


class Tally:
    """Sums of a dictionary's errors and firings, kept by unit so that intervals can count units.

    Rows with a norm over `limit` are counted as `outliers` and otherwise left out. The sums stay on the
    device of `limit` until `finish` is called.
    """

    def __init__(self, dictionary: Any, units: int, limit: Float[Tensor, ""]) -> None:
        self.dictionary, self.units, self.limit, self.outliers = dictionary, int(units), limit, 0
        zeros = partial(torch.zeros, dtype=torch.float64, device=summing_device(limit.device))
        self._sums = zeros(units, 5)  # rows, error, active atoms, squares, outliers
        self._totals, self._fired = zeros(units, dictionary.width), zeros(dictionary.latents)

    def add(self, h: Float[Tensor, "rows width"], units: Int[Tensor, " rows"]) -> None:
        """Count these rows, a part at a time, since their codes are dense."""
        for part, owners in zip(h.split(ROWS_AT_ONCE), units.split(ROWS_AT_ONCE), strict=True):
            seen = self.dictionary._prepared(part)  # what processing takes away, no atom has explained
            rebuilt = self.dictionary._own(seen.device)(seen)
            self.count(seen, rebuilt, self.dictionary.encode(part), owners, is_outlier(part, self.limit))

    def count(
        self,
        wanted: Float[Tensor, "rows width"],
        rebuilt: Float[Tensor, "rows width"],
        code: Float[Tensor, "rows latents"],
        units: Int[Tensor, " rows"],
        outlying: Bool[Tensor, " rows"],
    ) -> None:
        device, out = self._sums.device, outlying[:, None]
        active, owners = ((code != 0) & ~out).to(device), upload(units, device)
        rows, errors = (x.masked_fill(out, 0).to(device).double() for x in (wanted, rebuilt - wanted))
        odd = outlying.to(rows)
        columns = [1 - odd, errors.square().sum(1), active.sum(1), rows.square().sum(1), odd]
        self._sums.index_add_(0, owners, torch.stack(columns, 1))
        self._totals.index_add_(0, owners, rows)
        self._fired += active.sum(0)

    def finish(self) -> "Tally":
        self._sums, self._totals, self._fired = self._sums.cpu(), self._totals.cpu(), self._fired.cpu()
        if not self._sums.isfinite().all():
            raise WorkbenchError("The activations hold NaN or infinite values. Run the model in float32.")
        self.outliers = int(self._sums[:, 4].sum())
        return self

    @property
    def rows(self) -> int:
        return int(self._sums[:, 0].sum())

    @property
    def density(self) -> Float[np.ndarray, " latents"]:
        """The share of rows on which each atom fires."""
        return self._fired.numpy() / self.rows

    def measures(self) -> dict[str, Estimate]:
        count, error, active, squares, _ = self._sums.numpy().T
        mean = self._totals.sum(0) / self.rows
        spread = squares - 2 * (self._totals @ mean).numpy() + count * float(mean @ mean)
        return {
            "variance_explained": ratio_interval(spread - error, spread, bounds=(-np.inf, 1)),
            "l0": ratio_interval(active, count, bounds=POSITIVE),
            "dead": Estimate(float((self.density == 0).mean()), np.nan, np.nan),
            "dense": Estimate(float((self.density > DENSE).mean()), np.nan, np.nan),
        }


Measures = dict[str, Estimate]
_SAMPLE_TOKENS, _LOGITS_AT_ONCE = 4096, 256
_SAME_ATOM = 0.9


@torch.no_grad()
def evaluate_sae(
    model: AnyModel | None,
    dictionary: DictionarySource,
    texts: Texts = None,
    *,
    others: Sequence[DictionarySource] = (),
    site: str | None = None,
    readout: Readout = None,
    outlier_ratio: float | None = TrainOptions.outlier_ratio,
    context: Count | None = None,
    bos: bool | None = None,
    max_tokens: Count | None = None,
    seed: Natural = 0,
) -> SaeEvaluation:
    """Variance explained, L0, dead and dense latents, and the loss when the reconstruction is spliced in.

    Whatever in `texts` the dictionary is known to have been trained on is left out. For any other
    `torch.nn.Module` it is the module's input, and the splice is judged on `readout` of its output. With
    `model=None` it is a store or a [rows, width] tensor. `others` are dictionaries from other seeds,
    whose atoms are matched with these.
    """
    check_count("seed", seed, 0)
    check_above("outlier_ratio", outlier_ratio, 1)
    dictionary = load_sae(dictionary, context=context)
    peers = [load_sae(other) for other in (others if isinstance(others, list | tuple) else [others])]
    if any(peer.width != dictionary.width for peer in peers):
        raise WorkbenchError("The dictionaries in others have another width. Compare those of one site.")
    options: dict[str, Any] = {"outlier_ratio": outlier_ratio, "others": [peer.digest for peer in peers]}
    notes = list(dictionary.caveats)
    for name in sorted({peer.site for peer in peers if peer.site and dictionary.site}):
        if name != dictionary.site and (model is None or not same_stream(model, name, str(dictionary.site))):
            notes.append(f"A dictionary in others is for {name}, so the match is across sites, not seeds.")
            warn(notes[-1])
    measures: Measures
    overlap = _Overlap(dictionary)
    if isinstance(texts, Store):
        if model is not None:
            raise WorkbenchError("A splice needs text. Pass the text, or model=None to judge a store's rows.")
        check_model(texts.provenance, dictionary.config["metadata"])
        stored = StoredRows(texts, dictionary, site, trained_bos(None, dictionary, bos))
        h, index = torch.cat([rows for rows, _ in stored.chunks()]).float(), stored.index[stored.kept]
        if "text" in dictionary.trained_on or not dictionary.trained_on:
            present, owners = np.unique(index["window"], return_inverse=True)
            new = overlap.unseen_windows(stored.windows, present)[owners]
        else:
            new = overlap.unseen_rows("rows", h)
        tally = _on_rows(dictionary, h[new], torch.tensor(index["document"].to_numpy()[new]), outlier_ratio)
        measures, notes, options["dictionary"] = {}, notes + stored.notes, dictionary.digest
        record = texts.provenance | provenance({}, data=texts.provenance["data"], options=options, seed=seed)
    elif isinstance(model, Model):
        if readout is not None:
            raise WorkbenchError("readout= is for plain modules. A language model is judged on its loss.")
        at = place(model, dictionary, site, bos=bos)
        text = tokenize_corpus(model, texts, context=context or at.context, bos=at.bos, max_tokens=max_tokens)
        new = overlap.unseen_windows(Windows.of(text))
        tally, measures = _on_text(model, at, text, np.flatnonzero(new), outlier_ratio, seed)
        record, notes = at.provenance(text.digest, text.options | options, seed), [*notes, *text.notes]
    elif model is None:
        if not isinstance(texts, Tensor | np.ndarray) or texts.ndim != 2 or len(texts) < 2:
            raise WorkbenchError("With model=None, give the held-out activations as a [rows, width] tensor.")
        h = torch.as_tensor(texts).float()
        new = overlap.unseen_rows("rows", h)
        tally, measures = _on_rows(dictionary, h[new], torch.arange(new.sum()), outlier_ratio), {}
        options["dictionary"] = dictionary.digest
        record = provenance({}, data=tensor_digest(h), options=options, seed=seed)
    else:
        run = ModulePass(place(model, dictionary, site), overlap.unseen_inputs(texts), readout)
        tally = _on_rows(dictionary, run.states, run.chosen.nonzero()[:, 0], outlier_ratio)
        measures = _spliced_output(run, tally.limit)
        record = run.at.provenance(tensor_digest(run.states), options, seed)

    if record["data"] in (dictionary.provenance["data"], dictionary.config["metadata"].get("workbench_text")):
        overlap.held_out = False
    notes += overlap.notes
    if overlap.held_out is False:
        notes.append("The dictionary was trained on this data, so the figures are too good. Give other data.")
        warn(notes[-1])
    if tally.outliers:
        notes.append(
            f"{tally.outliers:,} rows had over {outlier_ratio:g} times the median norm. They are left out of "
            "the figures and are not spliced. outlier_ratio=None keeps them."
        )
        warn(notes[-1])
    if tally.units < 2:
        notes.append("One document or row allows no interval. Give more.")
    if tally.rows < 10 * dictionary.latents:
        notes.append(
            f"On only {tally.rows:,} rows, rare atoms count as dead. Use more data to tell them apart."
        )
    measures = tally.measures() | measures | _agreement(dictionary, peers, tally.density > 0, seed)
    rows = [(name, found.value, found.low, found.high) for name, found in measures.items()]
    return SaeEvaluation(
        provenance=record,
        notes=tuple(notes),
        table=pd.DataFrame(rows, columns=["measure", "value", "low", "high"]),
        density=tally.density,
        rows=tally.rows,
        held_out=overlap.held_out,
    )


class _Overlap:
    """Marks the data that a dictionary was not trained on, or all of it where that would leave none."""

    def __init__(self, dictionary: Dictionary) -> None:
        self.known, self.sample = dictionary.trained_on, dictionary.config["metadata"].get(KEY) or []
        self.held_out: bool | None = None
        self.notes: list[str] = []

    def unseen_windows(self, windows: Windows, present: np.ndarray | slice = slice(None)) -> np.ndarray:
        if "text" in self.known:
            return self._unseen(windows.among(self.known["text"])[present], "windows")
        if windows.overlaps(self.sample):  # a sample tells that there is an overlap, but not where
            self.held_out = False
        return np.ones(windows.count, dtype=bool)[present]

    def unseen_rows(self, kind: str, rows: Tensor) -> np.ndarray:
        if kind not in self.known:
            return np.ones(len(rows), dtype=bool)
        return self._unseen(np.isin(row_hashes(rows), self.known[kind]), kind)

    def unseen_inputs(self, inputs: Any) -> Any:
        if not isinstance(inputs, Tensor) or not inputs.numel() or not inputs.ndim:
            return inputs
        if inputs.is_floating_point() or inputs.ndim != 2:
            return inputs[self.unseen_rows("inputs", inputs)]
        lengths = np.full(len(inputs), inputs.shape[1])
        return inputs[
            self.unseen_windows(Windows(inputs.tolist().__getitem__, lengths, np.arange(len(inputs)), None))
        ]

    def _unseen(self, seen: np.ndarray, what: str) -> np.ndarray:
        self.held_out = not seen.all()
        if self.held_out and seen.any():
            self.notes.append(
                f"{seen.sum():,} of the {len(seen):,} {what} are training data, and were left out."
            )
        return ~seen if self.held_out else seen


def _on_rows(dictionary: Dictionary, h: Tensor, examples: Tensor, ratio: float | None) -> Tally:
    """Intervals count runs of neighbouring examples, which are often alike, as in a text or a grid."""
    present, examples = examples.unique(return_inverse=True)
    units = examples * min(len(present), 256) // len(present)
    tally = Tally(dictionary, int(units.max()) + 1, norm_limit(h, ratio))
    tally.add(h, units)
    return tally.finish()


def _rebuilt(dictionary: Dictionary, h: Tensor) -> Tensor:
    return torch.cat([dictionary.reconstruct(rows) for rows in h.split(ROWS_AT_ONCE)])


def _spliced_output(run: ModulePass, limit: Tensor) -> Measures:
    h, clean = run.states, run.finish()
    usual = ~is_outlier(h, limit)[:, None]
    stand_ins = _rebuilt(run.at.dictionary, h), h[usual[:, 0]].mean(0)
    spliced, mean = (
        (run.finish((new - h) * usual) - clean).square().sum(1).cpu().numpy() for new in stand_ins
    )
    return {"output_recovered": ratio_interval(mean - spliced, mean, bounds=(-np.inf, 1))}


def _on_text(
    model: Model, at: Attachment, text: TokenizedText, windows: np.ndarray, ratio: float | None, seed: int
) -> tuple[Tally, Measures]:
    at.check_length(int(text.lengths.max()))
    anatomy, order = model.anatomy, np.random.default_rng(seed).permutation(windows)
    few = order[: 1 + text.lengths[order].cumsum().searchsorted(_SAMPLE_TOKENS)]
    # A token keeps its final stream in four runs, and a few copies of its state.
    size = tokens_a_batch(model, int(text.lengths.max()), 4 * (5 * anatomy.width + 4 * at.dictionary.width))
    drawn = over_batches(
        text, lambda batch: TextPass(at, anatomy, batch.rows).states, batch_tokens=size, windows=few
    )
    sample = torch.cat([states for _, states in drawn])
    model.require_finite(sample, f"The activations at {at.site.name}")
    if len(sample) < 2:
        raise WorkbenchError(
            "This text has too few tokens at which the dictionary applies. Give longer text."
        )
    limit = norm_limit(sample, ratio)
    mean = sample[~is_outlier(sample, limit)].mean(0)

    units = units_of(text, windows)
    tally = Tally(at.dictionary, units.max() + 1, limit)
    sums = torch.zeros(units.max() + 1, 6, dtype=torch.float64, device=summing_device(model.device))

    def splice(batch: WindowBatch) -> tuple[Tensor, Tensor, Tensor]:
        """The states, the window of each, and each window's sums of `token_losses`."""
        run = TextPass(at, anatomy, batch.rows)
        h, losses = run.states, sums.new_zeros(len(batch.windows), 6)
        usual, streams = ~is_outlier(h, limit)[:, None], [run.finish()]
        for constant in (None, mean, 0):

            def rule(x: Tensor, constant: Any = constant) -> Tensor:
                return ((_rebuilt(at.dictionary, x) if constant is None else constant) - x) * usual

            streams.append(run.finish(rule(h), rule))
        scored = run.chosen & (torch.arange(run.chosen.shape[1]) + 1 < run.lengths[:, None])
        tokens = upload(run.tokens, model.device)
        for rows, places in upload(scored.nonzero().T, model.device).split(_LOGITS_AT_ONCE, 1):
            logits = [anatomy.logits(stream[rows, places]) for stream in streams]
            found = token_losses(logits, tokens[rows, places + 1])
            losses.index_add_(0, rows.to(losses.device), found.to(losses.device).double())
        return h, run.chosen.nonzero()[:, 0], losses

    def added_loss(rows: list[int]) -> Tensor:
        """What the splice and the mean add to the loss, and the KL divergence."""
        parts = over_batches(text, splice, batch_tokens=size, windows=windows[rows])
        _, clean, spliced, at_mean, _, kl = torch.cat([losses for _, (_, _, losses) in parts]).sum(0)
        return torch.stack([spliced - clean, at_mean - clean, kl])

    check_precision(model, len(windows), added_loss, "the loss that the dictionary recovers")
    with progress(None, "Evaluating the SAE", total=int(text.lengths[windows].sum()), unit=" tokens") as bar:
        for batch, (h, members, losses) in over_batches(text, splice, batch_tokens=size, windows=windows):
            owners = torch.from_numpy(units[batch.windows])
            tally.add(h, owners[members])
            sums.index_add_(0, upload(owners, sums.device), losses)
            bar.update(int(batch.lengths.sum()))
    tally.finish()
    model.require_finite(sums, "The loss")
    return tally, loss_measures(sums)


def units_of(text: TokenizedText, windows: np.ndarray) -> Int[np.ndarray, " window"]:
    """A document is one observation; the windows of a lone document have to stand in for several."""
    units, documents = np.zeros(len(text), np.int64), text.documents[windows]
    units[windows] = np.unique(documents if np.ptp(documents) else windows, return_inverse=True)[1]
    return units


def loss_measures(sums: Float[Tensor, "unit 6"]) -> Measures:
    """From sums of `token_losses` over four runs: clean, spliced, at the mean and at zero."""
    count, clean, spliced, at_mean, at_zero, kl = sums.cpu().numpy().T
    if not count.any():  # a dictionary of last tokens, which predict nothing in the text
        return {}
    totals = {"kl": kl, "ce_clean": clean, "ce_spliced": spliced, "ce_mean": at_mean, "ce_zero": at_zero}
    return {
        "ce_recovered": ratio_interval(at_zero - spliced, at_zero - clean),
        "ce_recovered_mean": ratio_interval(at_mean - spliced, at_mean - clean),
        **{name: ratio_interval(loss, count, bounds=POSITIVE) for name, loss in totals.items()},
    }


def token_losses(logits: list[Tensor], targets: Tensor) -> Tensor:
    """For each token: a one, its loss in each run, and the second run's KL divergence from the first."""
    logs = [each.log_softmax(-1) for each in logits]
    losses = [-each.gather(1, targets[:, None])[:, 0] for each in logs]
    return torch.stack(
        [torch.ones_like(losses[0]), *losses, (logs[0].exp() * (logs[0] - logs[1])).sum(-1)], 1
    )


def _agreement(dictionary: Dictionary, peers: list[Dictionary], live: np.ndarray, seed: int) -> Measures:
    """How near each live atom is to an atom of the other dictionaries, and to a random direction."""
    if not peers or not live.any():
        return {}
    best = torch.stack([match_atoms(dictionary, peer) for peer in peers]).numpy()[:, live]
    # Offset, so that the control is not the starting point of a run with the same seed.
    noise = torch.randn(
        peers[0].latents, dictionary.width, generator=torch.Generator().manual_seed(seed + 2**30)
    )
    return {
        "seed_cosine": mean_interval(best.mean(0), bounds=CORRELATION),
        "seed_cosine_random": mean_interval(
            match_atoms(dictionary, Components(noise[0] * 0, noise, noise)).numpy()[live], bounds=CORRELATION
        ),
        "seed_shared": share_interval((best >= _SAME_ATOM).mean(0)),
    }
