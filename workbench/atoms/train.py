"""Train a sparse autoencoder."""

from contextlib import nullcontext
from dataclasses import asdict
from typing import Any

import pandas as pd
import torch

from workbench import ranks
from workbench.atoms.checkpoints import Checkpoint
from workbench.atoms.dictionary import Dictionary
from workbench.atoms.feeds import StreamFeed, open_feed
from workbench.atoms.learners import LOGGED
from workbench.atoms.needs import training_plan
from workbench.atoms.run import Run
from workbench.atoms.settings import settings_for
from workbench.errors import WorkbenchError, warn
from workbench.models.placement import pick_device
from workbench.models.sites import AnyModel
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
    return train(source, texts, site, TextOptions.of(given), TrainOptions.of(given), TrainerOptions.of(given))


def train(
    source: Any,
    texts: Any,
    site: str | None,
    reading: TextOptions,
    options: TrainOptions,
    trainer: TrainerOptions,
) -> Dictionary:
    checkpoint, checkpoint_every = trainer.checkpoint, trainer.checkpoint_every
    with ranks.together("training an SAE"), torch.inference_mode(False), torch.no_grad():
        feed = open_feed(source, texts, site, reading.keywords())
        settings = settings_for(feed.width, options)
        place = pick_device(trainer.device or getattr(source, "device", None))
        autocast = has_bfloat16(place) if trainer.autocast is None else bool(trainer.autocast)
        training_plan(
            settings, place, feed.count, feed.capture if isinstance(feed, StreamFeed) else None
        ).check()
        identity = asdict(settings) | {"data": feed.fingerprint()}
        saving = {"checkpoint": checkpoint is not None, "checkpoint_every": checkpoint_every}
        ranks.same_job("training an SAE", **identity, **saving, device=place.type, autocast=autocast)
        if checkpoint is not None and isinstance(feed, StreamFeed) and feed.hooked:
            raise WorkbenchError(
                "A checkpoint cannot tell one hook on the model from another. Leave out "
                "checkpoint=; or store the edited activations with wb.cache(path=...), and train on those."
            )
        precision = {"autocast": True} if autocast else {}
        released = feed.as_released if isinstance(feed, StreamFeed) else dict
        folder = None if checkpoint is None else Checkpoint(checkpoint, identity | precision, released)
        with folder.held() if folder else nullcontext():
            run = Run(feed, settings, place, folder, autocast)
            run.train(checkpoint_every)
            config, weights = run.export()
    log = pd.DataFrame(run.log.cpu().numpy(), columns=LOGGED)
    log.insert(0, "step", range(1, settings.steps + 1))
    notes = _notes(run)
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


def _notes(run: Run) -> list[str]:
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
