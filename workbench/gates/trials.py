"""Run edits on the sampled passages of a model or of its random twin, and tabulate what they change."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from workbench.base.progress import progress
from workbench.gates import decomposition
from workbench.gates.edits import REMOVAL, Directions, Trial
from workbench.gates.survey import LEVELS, Passage, Survey, count_above
from workbench.inputs.windows import WindowBatch
from workbench.models.forward import Resume, read_points
from workbench.models.metrics import kl_divergence
from workbench.models.points import ACTIVATION, FINAL, OUTSIDE, PRE, RESID_PRE
from workbench.models.predict import over_batches, summing_device
from workbench.models.sites import site_at
from workbench.models.token_batch import TokenBatch
from workbench.results.bootstrap import Bootstrap
from workbench.results.intervals import ANY, POSITIVE, SHARE
from workbench.runtime import ranks
from workbench.runtime.kernels import upload

DRAWS = 1000
READOUTS = ("duty", "firing", "kl")
KL_POSITIONS = 16  # in each passage; unembedding all of them would cost more than the layers do


@dataclass(frozen=True)
class Outcomes:
    """Bootstrap draws of each read-out. Along `edit`, the clean run comes last."""

    layer: int
    edits: Sequence[Trial]
    bootstrap: Bootstrap
    duty: Float[np.ndarray, "edit draw"]
    firing: Float[np.ndarray, "edit draw"]
    kl: Float[np.ndarray, "edit draw"]

    def change(self, readout: str, index: int) -> Float[np.ndarray, " draw"]:
        values = getattr(self, readout)
        return values[index] - values[-1]

    def table(self) -> pd.DataFrame:
        """A row for each edit. One along the mean is set against the same edit along a random direction."""
        columns, ratio = (
            partial(f, self.bootstrap) for f in (decomposition.columns, decomposition.ratio_columns)
        )
        controls = {(e.test, e.size): index for index, e in enumerate(self.edits) if e.name == "random"}
        rows = []
        for index, edit in enumerate(self.edits):
            row: dict[str, Any] = {
                "layer": self.layer,
                "test": edit.test,
                "edit": edit.name,
                "size": edit.size,
            }
            for name in ("duty", "firing"):
                row |= columns(name, getattr(self, name)[index], SHARE)
                row |= columns(f"{name}_change", self.change(name, index))
            row |= columns("kl", self.kl[index], POSITIVE)
            row |= ratio("firing_multiple", self.firing[index], self.firing[-1], POSITIVE)
            if edit.name == "mean":
                for name in ("duty", "firing", "kl"):
                    control = self.change(name, controls[edit.test, edit.size])
                    row |= ratio(
                        f"{name}_over_control",
                        self.change(name, index),
                        control,
                        POSITIVE if name == "kl" else ANY,
                    )
            rows.append(row)
        return pd.DataFrame(rows)


def removal_columns(survey: Survey | None, layer: int, mean_duty: float) -> dict[str, float]:
    """What projecting the mean direction out does to this layer's duty, beside its control."""
    if survey is None or not survey.sample:
        names = [name + end for name in ("release", "release_control") for end in ("", "_low", "_high")]
        return dict.fromkeys(["mean_duty_removed", *names], np.nan)
    outcomes = run_edits(survey, layer, REMOVAL, held_out=False, readouts=["duty"])
    release, control = outcomes.change("duty", 0), outcomes.change("duty", 1)
    return {
        "mean_duty_removed": float(np.clip(mean_duty + release[0], *SHARE)),
        **decomposition.columns(outcomes.bootstrap, "release", release),
        **decomposition.columns(outcomes.bootstrap, "release_control", control),
    }


@torch.no_grad()
def run_edits(
    survey: Survey, layer: int, edits: Sequence[Trial], *, held_out: bool, readouts: Sequence[str]
) -> Outcomes:
    documents = sorted({passage.document for passage in survey.sample if passage.kept.any()})
    device, counts = summing_device(survey.anatomy.reader(layer)), np.zeros(len(documents))
    totals = torch.zeros(len(documents), len(edits) + 1, 3, dtype=torch.float64, device=device)
    rows = {index: documents.index(p.document) for index, p in enumerate(survey.sample) if p.kept.any()}
    np.add.at(counts, list(rows.values()), [float(survey.sample[index].kept.sum()) for index in rows])
    mine = [index for index in rows if survey.sample[index].streams]

    def run(batch: WindowBatch) -> Tensor:
        return _run_batch(survey, layer, edits, [survey.sample[i] for i in batch.windows], held_out, readouts)

    batches = over_batches(survey.sampled_text(), run, batch_tokens=survey.batch_tokens, windows=mine)
    with progress(None, f"Edits at layer {layer}", total=len(mine), unit="passage") as bar:
        for batch, found in batches:
            totals.index_add_(0, upload([rows[i] for i in batch.windows], device), found.to(device).double())
            bar.update(len(found))
    survey.model.require_finite(
        ranks.total(totals, f"the edits at layer {layer}"), f"An edit at layer {layer}"
    )
    sums = totals.cpu().numpy()
    bootstrap = Bootstrap(counts, DRAWS, survey.settings.seed)
    sums[..., [name not in readouts for name in READOUTS]] = np.nan
    return Outcomes(layer, edits, bootstrap, *bootstrap.means(sums, counts).T)


def _run_batch(
    survey: Survey,
    layer: int,
    edits: Sequence[Trial],
    batch: list[Passage],
    held_out: bool,
    readouts: Sequence[str],
) -> Float[Tensor, "batch edit 3"]:
    """Duty, firing and KL, summed over each passage's positions."""
    places = [_spaced(passage.kept) for passage in batch]
    prompts = [passage.tokens.read_at(at.tolist()) for passage, at in zip(batch, places, strict=True)]
    tokens, sizes = TokenBatch.of(survey.anatomy, prompts), [len(row) for row in places]
    longest = tokens.ids.shape[1]
    stream = torch.stack([pad(p.streams[layer], (0, 0, 0, longest - len(p.tokens))) for p in batch])
    kept = upload(pad_sequence([p.kept for p in batch], batch_first=True), stream.device, stream.dtype)
    directions = Directions.of(survey, layer, batch, stream, held_out=held_out)
    owners = upload(np.arange(len(batch)).repeat(sizes), stream.device)
    wanted = {"duty": (layer, PRE), "firing": (layer, ACTIVATION), "kl": (OUTSIDE, FINAL)}

    def read(edit: Trial | None) -> dict[str, Tensor]:
        def change(x: Tensor) -> Tensor:
            return x if edit is None else torch.where(kept[..., None] > 0, edit.apply(x, directions), x)

        points = [wanted[name] for name in readouts]
        if tokens.edits.cuts is None:
            seen = read_points(tokens, points, resume=Resume(layer, RESID_PRE, change(stream)))
        else:
            seen = read_points(tokens.changing(site_at(survey.model, layer, RESID_PRE), change), points)
        found = {name: seen[wanted[name]] for name in readouts}
        return found | ({"kl": survey.anatomy.logits(tokens.read(found["kl"]))} if "kl" in found else {})

    sums = stream.new_zeros(len(batch), len(edits) + 1, 3)
    sums[..., :2] = torch.stack([passage.clean[layer] for passage in batch])[:, None]
    clean = read(None)["kl"] if "kl" in readouts else None
    for index, edit in enumerate(edits):
        if (edit.test, edit.size) == ("dose", 1):
            continue
        found = read(edit)
        for column, (name, level) in enumerate(LEVELS.values()):
            if name in found:
                sums[:, index, column] = count_above(kept, found[name], level).mean(-1)
        if clean is not None:
            sums[:, index, 2].index_add_(0, owners, kl_divergence(clean, found["kl"]).to(sums))
    # KL is read at a few positions, so scale it to weigh each passage by its length, as duty does.
    sums[..., 2] *= (kept.sum(1) / upload(sizes, kept.device))[:, None]
    return sums


def _spaced(kept: Float[Tensor, " position"]) -> np.ndarray:
    """The middles of up to `KL_POSITIONS` equal stretches of the kept positions."""
    places = kept.nonzero()[:, 0].numpy()
    count = min(KL_POSITIONS, len(places))
    return places[((np.arange(count) + 0.5) * len(places) / count).astype(int)]
