"""What the training of an SAE holds in memory. No weights are needed to say."""

import math
from typing import Any

import torch

from workbench import ranks
from workbench.activations.reading import Capture
from workbench.activations.sizing import add_batch, site_device, tokens_a_batch
from workbench.activations.store import Store
from workbench.atoms import feeds, topk
from workbench.atoms.dictionary import Dictionary
from workbench.atoms.settings import Settings, settings_for
from workbench.inputs.corpus_tokens import TokenizedText
from workbench.memory import HOST, MemoryPlan
from workbench.models.model import Model
from workbench.models.sites import resolve_site
from workbench.options import TrainOptions


def training_plan(
    settings: Settings, device: torch.device, rows: int, capture: Capture | None, model: Model | None = None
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
