"""Train a sparse autoencoder: its memory, its loop, its log, and its recovery from a checkpoint.

`training.safetensors` alone holds what a run resumes from. Beside it lie SAELens's two files, with the
normalisation folded in, for a look at a run that is not done.
"""

import json
import math
import os
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any

import pandas as pd
import torch
from safetensors.torch import save
from torch import Tensor

from workbench.activations.reading import Capture
from workbench.activations.store import Store
from workbench.base.progress import progress
from workbench.errors import WorkbenchError, warn
from workbench.inputs.windows import TokenizedText
from workbench.models.model import Model
from workbench.models.placement import pick_device
from workbench.models.predict import add_batch, site_device, tokens_a_batch
from workbench.models.sites import AnyModel, resolve_site
from workbench.options import (
    Architecture,
    Count,
    ModelSource,
    Natural,
    Normalization,
    TextOptions,
    Texts,
    TrainerOptions,
    TrainOptions,
    WorkFolder,
)
from workbench.results.provenance import provenance
from workbench.runtime import ranks
from workbench.runtime.checkpoints import StateFile
from workbench.runtime.memory import HOST, MemoryPlan, is_out_of_memory
from workbench.sae import feeds, topk
from workbench.sae.dictionary import CONFIG, WEIGHTS, Dictionary
from workbench.sae.feeds import Feed, Scaling, StreamFeed, estimate_scaling, open_feed
from workbench.sae.learners import LOGGED, TrainSettings, make_learner, settings_for
from workbench.sae.saelens import lens_config


def training_plan(
    settings: TrainSettings,
    device: torch.device,
    rows: int,
    capture: Capture | None,
    model: Model | None = None,
) -> MemoryPlan:
    """For `rows` of activations, which `capture` makes as training goes, or else are stored."""
    width, latents, batch = settings.width, settings.latents, math.ceil(settings.batch_size / ranks.world())
    title = f"Training {latents:,} latents of width {width:,} on {rows:,} rows"
    fix = "Lower latents or batch_size, or cache the activations and train on the store."
    if capture is not None and isinstance(capture.model, Model):
        model = capture.model
    plan = MemoryPlan(title, fix) if model is None else model.memory_plan(title, fix)
    matrices = 2 * 4 * width * latents
    plan.add("SAE weights, gradients and Adam", 4 * matrices, device)
    if settings.architecture == "topk":  # one block of scores, and the dense part of a tenth that are dead
        codes = min(batch * latents, topk.block_size(device)) + 0.4 * batch * latents
    else:
        codes = 6 * batch * latents
    plan.add("a training step", 4 * (codes + 8 * batch * width), device)
    plan.add("the sample for scaling", 2 * 4 * min(rows, feeds.SAMPLE_ROWS) * width, device)
    plan.add("saving the SAE", 4 * matrices)
    if capture is not None:
        buffer = min(rows * capture.row_bytes, feeds.BUFFER_BYTES)
        plan.add("a buffer of activations", buffer)
        if model is not None:
            add_batch(plan, model, capture.text, capture.batch_tokens, capture.token_bytes)
            if (place := site_device(model, capture.sites[0])) != HOST:
                plan.add("a buffer of activations", buffer / ranks.world(), place)
    return plan


def study_plan(
    model: Model, source: Any, site: str | None, held_out: TokenizedText, options: TrainOptions
) -> MemoryPlan:
    """For `workbench sae`. `source` is a text or a store to train on, or a dictionary that is trained."""
    if isinstance(source, Dictionary):
        plan = model.memory_plan(f"Studying {source.latents:,} atoms of width {source.width:,}")
        plan.add("SAE weights and codes", 4 * source.latents * (2 * source.width + 3 * 1024), model.device)
        add_batch(plan, model, held_out, tokens_a_batch(model, int(held_out.lengths.max())))
        return plan
    if isinstance(source, Store):
        settings = settings_for(math.prod(source.shape(site)), options)
        return training_plan(settings, model.device, len(source), None, model)
    capture = Capture(model, source, [resolve_site(model, str(site))])
    settings = settings_for(capture.row_bytes // capture.dtype.itemsize, options)
    return training_plan(settings, model.device, int(capture.counts.sum()), capture)


FORMAT = 1
STATE = "training.safetensors"
FILES = (WEIGHTS, CONFIG, STATE)


def checkpoint_in(path: str | os.PathLike[str], identity: dict[str, Any], feed: Feed) -> StateFile:
    """Somebody's SAE in that folder is refused, since training would write over it."""
    saved = StateFile(
        path, STATE, FORMAT, identity, feed.as_released if isinstance(feed, StreamFeed) else dict
    )
    found = [name for name in FILES if (saved.folder / name).exists()]
    if (found := ranks.broadcast(found, "checking the folder")) and STATE not in found:
        raise WorkbenchError(
            f"{saved.folder} holds a {found[0]}, and is no checkpoint. Choose another folder."
        )
    return saved


# Steps between two looks at the log. A look makes the host wait for a GPU.
_LOOK_EVERY, _GPU_LOOK_EVERY = 10, 100


class TrainingRun:
    """Trains from step 0, or from where `checkpoint` left off."""

    label = "Training the SAE"

    def __init__(
        self,
        feed: Feed,
        settings: TrainSettings,
        device: torch.device,
        checkpoint: StateFile | None,
        autocast: bool = False,
    ) -> None:
        self.feed, self.settings, self.device, self.checkpoint = feed, settings, device, checkpoint
        state = checkpoint.read() if checkpoint else None
        self._begin(autocast)
        self.log = torch.zeros(settings.steps, len(LOGGED), device=device)
        self.done = self.outliers = 0
        self._left_out = torch.zeros((), dtype=torch.long, device=device)  # on this rank, since the last look
        if state is not None:
            self.done, self.outliers = int(state["done"]), int(state["outliers"])
            self.log.copy_(state["log"])
            self.scaling = Scaling(*(state[name].to(device) for name in ("mean", "spread", "limit")))
            self.learner.restore(state, self.done)
        self.saved = self.done

    def _begin(self, autocast: bool) -> None:
        self.sample = self.feed.sample(self.settings.seed).to(self.device, torch.float32)
        self.scaling = estimate_scaling(self.sample, self.settings.normalize, self.settings.outlier_ratio)
        self.learner: Any = make_learner(self.settings, self.device, autocast)

    def train(self, save_every: int) -> None:
        steps, size = self.settings.steps, self.settings.batch_size
        batches = self.feed.batches(size, self.settings.seed, self.done)
        look_every = _LOOK_EVERY if self.device.type == "cpu" else _GPU_LOOK_EVERY
        with progress(None, self.label, total=steps - self.done, unit="step") as bar:
            while self.done < steps:
                self._step(next(batches)[ranks.span(size)])
                self.done += 1
                due = self.done == steps or (self.checkpoint is not None and self.done % save_every == 0)
                if due or self.done % look_every == 0:
                    self.outliers += int(ranks.total(self._left_out, "the outliers"))
                    self._left_out.zero_()
                    if (faulty := ~self.log[: self.done].isfinite().all(1)).any():
                        self._stop(int(faulty.nonzero()[0]) + 1)
                    latest = dict(zip(LOGGED, self.log[self.done - 1].tolist(), strict=True))
                    bar.set_postfix(latest, refresh=False)
                if due:
                    self._save()
                bar.update()

    def export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """SAELens's config and weights for the SAE as it stands, on raw activations."""
        config, weights = self.learner.export(self.scaling(self.sample))
        metadata = self.feed.origin | {"training_architecture": self.settings.architecture}
        sizes = {"d_in": self.settings.width, "d_sae": self.settings.latents}
        return lens_config(config | sizes | {"metadata": metadata}), self.scaling.fold(config, weights)

    def _step(self, raw: Tensor) -> None:
        pinned = self.device.type == "cuda" and raw.device.type == "cpu"
        raw = (raw.pin_memory() if pinned else raw).to(self.device, non_blocking=pinned)
        batch, kept = self.scaling.masked(raw.float())
        self._left_out += (~kept).sum()
        try:
            self.log[self.done] = self.learner.step(batch, self.done, kept)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise WorkbenchError(
                f"{self.device} ran out of memory at step {self.done + 1}. Lower latents or batch_size, or "
                "train on a store, with no model loaded."
            ) from error

    def _save(self) -> None:
        state = self.learner.state()
        if not all(value.isfinite().all() for value in state.values()):
            self._stop(self.done)
        if checkpoint := self.checkpoint:
            counts = {"done": torch.tensor(self.done), "outliers": torch.tensor(self.outliers)}
            state |= counts | vars(self.scaling) | {"log": self.log}
            ranks.on_main(lambda: checkpoint.write(state, self._for_saelens()), "saving the checkpoint")
            self.saved = self.done

    def _for_saelens(self) -> dict[str, bytes]:
        config, weights = self.export()
        return {CONFIG: json.dumps(config, indent=1).encode(), WEIGHTS: save(weights)}

    def _stop(self, step: int) -> None:
        kept = ""
        if self.checkpoint and self.saved:
            kept = f" The checkpoint of step {self.saved} is kept in {self.checkpoint.folder}."
        raise WorkbenchError(
            f"Training met a NaN or an infinite value at step {step}. Check that the activations are finite; "
            f"if they are, lower lr from {self.settings.lr:g}.{kept}"
        )


def train_sae(
    source: AnyModel | ModelSource,
    texts: Texts = None,
    *,
    site: str | None = None,
    architecture: Architecture = TrainOptions.architecture,
    latents: Count | None = None,
    k: Count | None = None,
    sparsity: float | None = None,
    batch_size: Count = TrainOptions.batch_size,
    steps: Count = TrainOptions.steps,
    lr: float | None = None,
    dead_after: Natural | None = None,
    normalize: Normalization = TrainOptions.normalize,
    outlier_ratio: float | None = TrainOptions.outlier_ratio,
    seed: Natural = 0,
    checkpoint: WorkFolder = None,
    checkpoint_every: Natural = TrainerOptions.checkpoint_every,
    device: str | torch.device | None = None,
    autocast: bool | None = None,
    sae_options: dict[str, Any] | None = None,
    context: Count | None = None,
    bos: bool | None = None,
    max_tokens: Count | None = None,
) -> Dictionary:
    """Train a sparse autoencoder on a store, on a [rows, width] tensor, or on a model's `site` over `texts`.

    `architecture` is `topk`, `batchtopk` or `matryoshka`, with `k` active latents, or `relu`, `gated` or
    `jumprelu`, with the penalty `sparsity`. All but `topk` run on SAELens's trainer, whose config takes
    `sae_options`. `latents` defaults to 8 times the width. A latent is dead after `dead_after` idle steps.

    Activations are centred and scaled (`normalize="standardize"` scales each unit), and this is folded into
    the weights. Rows over `outlier_ratio` times the median norm are left out, with a warning.

    With a `checkpoint` folder, the same call resumes a run that was stopped, and ends as it would have.
    Several ranks share the rows of each batch. `autocast` takes the dense products in bfloat16, and is the
    default on a GPU that has it; weights, gradients and sums stay in float32.
    """
    given = locals()
    reading, options, trainer = TextOptions.of(given), TrainOptions.of(given), TrainerOptions.of(given)
    with ranks.together("training an SAE"), torch.inference_mode(False), torch.no_grad():
        feed = open_feed(source, texts, site, reading.keywords())
        settings = settings_for(feed.width, options)
        place = pick_device(trainer.device or getattr(source, "device", None))
        autocast = has_bfloat16(place) if trainer.autocast is None else bool(trainer.autocast)
        stream = feed if isinstance(feed, StreamFeed) else None
        training_plan(settings, place, feed.count, stream.capture if stream else None).check()
        identity = asdict(settings) | {"data": feed.fingerprint()}
        saving = {"checkpoint": checkpoint is not None, "checkpoint_every": checkpoint_every}
        ranks.same_job("training an SAE", **identity, **saving, device=place.type, autocast=autocast)
        if checkpoint is not None and stream and stream.hooked:
            raise WorkbenchError(
                "A checkpoint cannot tell one hook on the model from another. Leave out "
                "checkpoint=; or store the edited activations with wb.cache(path=...), and train on those."
            )
        precision = {"autocast": True} if autocast else {}
        folder = None if checkpoint is None else checkpoint_in(checkpoint, identity | precision, feed)
        with folder.held() if folder else nullcontext():
            run = TrainingRun(feed, settings, place, folder, autocast)
            run.train(checkpoint_every)
            config, weights = run.export()
    log = pd.DataFrame(run.log.cpu().numpy(), columns=LOGGED)
    log.insert(0, "step", range(1, settings.steps + 1))
    notes = training_notes(run)
    for note in notes:
        warn(note)
    made_for = feed.origin.get("workbench_model") or {}
    recorded = asdict(settings) | {"autocast": autocast}
    return Dictionary(
        provenance=provenance(made_for, data=identity["data"], options=recorded, seed=settings.seed),
        notes=(*(f"In training: {note}" for note in feed.notes), *notes),
        config=config,
        weights={name: value.numpy() for name, value in weights.items()},
        log=log,
        trained_on=feed.trained_on(),
    )


def has_bfloat16(device: torch.device) -> bool:
    """Whether it is a GPU that multiplies in bfloat16 itself, as those from Ampere on do."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def training_notes(run: TrainingRun) -> list[str]:
    settings, notes = run.settings, []
    if run.outliers:
        notes.append(
            f"{run.outliers:,} of the {settings.steps * settings.batch_size:,} rows drawn had over "
            f"{settings.outlier_ratio:g} times the median norm and were left out. outlier_ratio=None keeps "
            "them."
        )
    if run.feed.count < 2 * settings.latents:
        notes.append(
            f"{run.feed.count:,} rows are so few for {settings.latents:,} atoms that they can be learned by "
            "heart. Give more data, or lower latents."
        )
    if settings.sparsity is not None and run.log[-1, LOGGED.index("l0")] < 0.5:
        notes.append(
            f"Hardly any atom fires at the end of training. Lower sparsity from {settings.sparsity:g}."
        )
    return notes
