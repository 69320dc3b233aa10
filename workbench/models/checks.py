"""Checks that the anatomy, the bridge and the original model all compute the same thing."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from workbench.errors import WorkbenchError
from workbench.models.anatomy import Anatomy, read_anatomy, wide
from workbench.models.forward import run, trace
from workbench.models.model import Model
from workbench.models.points import FINAL, OUTSIDE
from workbench.models.precision import in_float32, is_narrow
from workbench.models.token_batch import TokenBatch

_TOKENS, _WINDOW = 12, 3


@dataclass(frozen=True)
class Probe:
    """What transformers gives on a short prompt, before the model is wrapped.

    `far` has the prompt at the end of the context, with any sliding window narrowed to lie within it.
    """

    tokens: Int[Tensor, "1 position"]
    shift: int
    logits: Float[Tensor, "1 position vocabulary"]
    far: Float[Tensor, "1 position vocabulary"]

    @classmethod
    @torch.no_grad()
    def of(cls, module: Any, device: torch.device) -> "Probe":
        config, generator = module.config, torch.Generator().manual_seed(0)
        context = config.max_position_embeddings
        count = min(_TOKENS, context)
        tokens = torch.randint(
            min(config.vocab_size, 2000), (1, count), generator=generator, device=generator.device
        )
        ids, places = tokens.to(device), torch.arange(context - count, context, device=device)[None]
        logits = module(ids, use_cache=False).logits
        with _narrowed(config):
            far = module(
                ids, position_ids=places, attention_mask=torch.ones_like(ids), use_cache=False
            ).logits
        return cls(tokens, context - count, logits, far)


@contextmanager
def _narrowed(config: Any) -> Iterator[None]:
    """transformers builds each layer's mask from this setting at every call."""
    if (window := getattr(config, "sliding_window", None)) is not None:
        config.sliding_window = min(window, _WINDOW)
    try:
        yield
    finally:
        if window is not None:
            config.sliding_window = window


def exactly(model: Model) -> AbstractContextManager[Any]:
    """A description is checked in float32: a 16-bit type's rounding would hide faults, and look like one."""
    return in_float32() if is_narrow(model) else nullcontext()


@torch.no_grad()
def check_model(model: Model, probe: Probe) -> None:
    """Refuse a model unless we reproduce the probe's logits, and its residual sum."""
    model.require_finite(probe.logits, f"The logits of {model.name}")
    if is_narrow(model):
        model(probe.tokens)  # refuses a type that overflows
    anatomy, prompts, finals = _unguarded(model), probe.tokens.tolist(), list[Tensor]()
    with _narrowed(model.config):
        narrowed = _unguarded(model)
    last = model.bridge.blocks[-1].hook_out
    with exactly(model), last.register_forward_hook(lambda _, __, out: finals.append(out)):
        wrapped, ours = model(probe.tokens), trace(TokenBatch.of(anatomy, prompts), watch=[(OUTSIDE, FINAL)])
        total, described = ours.streams[0], anatomy.logits(ours.seen[OUTSIDE, FINAL])
        for block, z, mlp in zip(anatomy.blocks, ours.z, ours.mlp, strict=True):
            heads = wide(block.head_outputs(z)).sum(-2)
            total = total.to(block.device) + heads + mlp + (0 if block.o.bias is None else block.o.bias)
        far = anatomy.logits(run(TokenBatch.of(narrowed, prompts, shift=probe.shift)))
    comparisons = {
        "transformer-lens does not reproduce its logits": (wrapped, probe.logits),
        "its residual stream is not the sum of its embeddings, heads and MLPs": (total, finals[0]),
        "our description of its layers does not reproduce its logits": (described, probe.logits),
        "our description of its sliding windows or its late positions is wrong": (far, probe.far),
    }
    for reason, (found, wanted) in comparisons.items():
        if not _agree(found, wanted):
            model.anatomy.require_no_hooks()  # a hook that came with the model is the likelier cause
            raise WorkbenchError(
                f"{model.name} cannot be analysed: {reason} "
                f"(off by up to {(found - wanted).abs().max():.2g}). Choose another checkpoint."
            )


def _unguarded(model: Model) -> Anatomy:
    return replace(read_anatomy(model.bridge, model.config), require_no_hooks=lambda: None)


def _agree(found: Tensor, wanted: Tensor) -> bool:
    """Whether two outputs differ by no more than rounding, against the spread within each row."""
    found, wanted = found.float(), wanted.float()
    error, spread = (found - wanted).square().mean(-1).sqrt(), wanted.std(-1)
    return bool((error <= 2e-3 * spread + 1e-5 * wanted.abs().mean(-1)).all())
