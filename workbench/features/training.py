"""Train a transcoder for each layer, all from one run of the model over the text, and judge them."""

from contextlib import nullcontext
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from workbench.activations.reading import Capture
from workbench.errors import WorkbenchError, check_count, warn
from workbench.features.loading import by_norm
from workbench.features.quality import judge
from workbench.features.transcoders import Transcoders
from workbench.features.transcoding import attach
from workbench.inputs.windows import tokenize_corpus
from workbench.models import points as at
from workbench.models.families import cannot_open
from workbench.models.model import Model
from workbench.options import Count, Natural, TextOptions, Texts, TrainerOptions, TrainOptions, WorkFolder
from workbench.results.provenance import provenance
from workbench.runtime import ranks
from workbench.runtime.memory import MemoryPlan
from workbench.sae import feeds
from workbench.sae.feeds import StreamFeed, estimate_scaling
from workbench.sae.learners import LOGGED, TopKLearner, TrainSettings, settings_for
from workbench.sae.train import TrainingRun, checkpoint_in, has_bfloat16, training_notes, training_plan

CONTEXT, TEST_TOKENS = 128, 2048
_SAMPLE_ROWS = 4096


def train_transcoders(
    model: Model,
    texts: Texts = None,
    *,
    latents: Count | None = None,
    k: Count | None = None,
    steps: Count = TrainOptions.steps,
    batch_size: Count = TrainOptions.batch_size,
    lr: float | None = None,
    test_tokens: Count = TEST_TOKENS,
    context: Count | None = None,
    bos: bool | None = None,
    max_tokens: Count | None = None,
    seed: Natural = 0,
    checkpoint: WorkFolder = None,
    checkpoint_every: Natural = TrainerOptions.checkpoint_every,
) -> Transcoders:
    """Train a TopK transcoder for each layer, from the MLP's input to its output, on the model's device.

    Each step takes `batch_size` tokens, which pass through the model once for all layers. `texts` is cut into
    windows of `context` tokens (128 by default). About `test_tokens` of them, and at most a fifth, are held
    out to measure on. `latents`, `k`, `lr` and `checkpoint` are as in `train_sae`.
    """
    given = locals()
    options, _ = TrainOptions.of(given), TrainerOptions.of(given)
    check_count("test_tokens", test_tokens, 2)
    with ranks.together("training transcoders"), torch.no_grad():
        model.anatomy.require_no_hooks()
        capture, held_out = split_text(model, texts, TextOptions.of(given), test_tokens, seed)
        settings = settings_for(model.shape.width, options)
        _plan(model, capture, settings).check()
        feed, autocast = StreamFeed(capture), has_bfloat16(model.device)
        identity = asdict(settings) | {
            "data": feed.fingerprint(),
            "held_out": held_out.tolist(),
            "autocast": autocast,
        }
        ranks.same_job("training transcoders", **identity, checkpoint=checkpoint and checkpoint_every)
        folder = None if checkpoint is None else checkpoint_in(checkpoint, identity, feed)
        with folder.held() if folder else nullcontext():
            run = _Run(feed, settings, model.device, folder, autocast)
            run.train(checkpoint_every)
        for note in (notes := training_notes(run)):
            warn(note)
        recorded = (
            asdict(settings) | capture.text.options | {"test_tokens": test_tokens, "autocast": autocast}
        )
        names = ("model_name", "workbench_model", "context_size", "prepend_bos")
        found = Transcoders(
            provenance=provenance(model.identity, data=capture.text.digest, options=recorded, seed=seed),
            notes=(*feed.notes, *notes),
            weights=run.weights(),
            k=settings.k,
            metadata={name: feed.origin[name] for name in names} | {"reads": by_norm("input", "input")},
            log=pd.DataFrame(run.log.cpu().numpy(), columns=LOGGED).assign(step=range(1, steps + 1)),
        )
        means = run.scaling.mean.view(model.shape.layers, 2, -1)[:, 1]
        del run, feed
        return replace(found, quality=judge(model, attach(model, found), means, capture.text, held_out))


def split_text(
    model: Model, texts: Any, reading: TextOptions, test_tokens: int, seed: int
) -> tuple[Capture, np.ndarray]:
    """Each MLP's input and output on the training windows, and the other windows. No window is in both."""
    if not model.shape.opened:
        raise cannot_open(model.config)
    reading = replace(reading, context=reading.context or min(CONTEXT, model.context))
    text = tokenize_corpus(model, texts, **reading.keywords())
    kinds = (at.GATE_INPUT, at.MLP_OUT)
    sites = [at.Site(f"blocks.{n}.{kind}", "", kind, n) for n in range(model.shape.layers) for kind in kinds]
    capture = Capture(model, text, sites)
    _, first, copies = np.unique(
        [hash(tuple(text.window(n))) for n in range(len(text))], return_index=True, return_inverse=True
    )
    order = np.random.default_rng(seed).permutation(np.sort(first[text.lengths[first] > 2]))
    held_out = order[: 1 + text.lengths[order].cumsum().searchsorted(min(test_tokens, text.tokens / 5))]
    capture.counts[np.isin(copies, copies[held_out])] = 0
    if not len(held_out) or capture.counts.sum() < 2:
        raise WorkbenchError("This text is too short to train on one part and measure on another. Give more.")
    return capture, np.sort(held_out)


def plan_text(model: Model, texts: Any, reading: TextOptions, options: TrainOptions) -> MemoryPlan:
    capture, _ = split_text(model, texts, reading, TEST_TOKENS, options.seed)
    return _plan(model, capture, settings_for(model.shape.width, options))


def _plan(model: Model, capture: Capture, settings: TrainSettings) -> MemoryPlan:
    plan, layers = (
        training_plan(settings, model.device, int(capture.counts.sum()), capture),
        model.shape.layers,
    )
    plan.title, plan.fix = f"{plan.title}, for each of {layers} layers", "Lower latents or batch_size."
    plan.add(
        "the other layers' weights, gradients and Adam",
        40 * (layers - 1) * settings.width * settings.latents,
        model.device,
    )
    plan.add(
        "a buffer of activations", 2 * min(int(capture.counts.sum()) * capture.row_bytes, feeds.BUFFER_BYTES)
    )
    return plan


class _Learners:
    """One for each layer. A row is every layer's input and output, side by side."""

    def __init__(self, settings: TrainSettings, layers: int, device: torch.device, autocast: bool) -> None:
        self.layers = [TopKLearner(settings, device, autocast, transcodes=True) for _ in range(layers)]

    def step(self, batch: Float[Tensor, "rows parts"], number: int, kept: Bool[Tensor, " rows"]) -> Tensor:
        parts = zip(self.layers, batch.chunk(len(self.layers), 1), strict=True)
        return torch.stack([learner.step(part, number, kept) for learner, part in parts]).mean(0)

    def state(self) -> dict[str, Tensor]:
        return {f"{n}/{name}": x for n, each in enumerate(self.layers) for name, x in each.state().items()}

    def restore(self, state: dict[str, Tensor], done: int) -> None:
        for n, each in enumerate(self.layers):
            each.restore(
                {name.partition("/")[2]: x for name, x in state.items() if name.startswith(f"{n}/")}, done
            )


class _Run(TrainingRun):
    label = "Training transcoders"

    def _begin(self, autocast: bool) -> None:
        settings, parts = self.settings, self.feed.width // self.settings.width
        sample = self.feed.sample(settings.seed)[:_SAMPLE_ROWS].to(self.device, torch.float32)
        self.scaling = estimate_scaling(sample, "scale", settings.outlier_ratio, parts)
        self.learner = _Learners(settings, parts // 2, self.device, autocast)

    def _for_saelens(self) -> dict[str, bytes]:
        return {}

    def weights(self) -> tuple[dict[str, np.ndarray], ...]:
        """For raw activations. Decoder rows keep a length of one."""
        layers, found = self.learner.layers, []
        means, spreads = (x.view(len(layers), 2, -1) for x in (self.scaling.mean, self.scaling.spread))
        for learner, mean, (narrow, broad) in zip(layers, means, spreads[:, :, 0], strict=True):
            own = learner.module
            encoder = own.encoder * broad / narrow
            weights = {"W_enc": encoder, "b_enc": own.b_enc * broad - encoder @ mean[0]}
            weights |= {"W_dec": own.decoder, "b_dec": own.b_dec * broad + mean[1]}
            found.append({name: x.detach().cpu().numpy() for name, x in weights.items()})
        return tuple(found)
