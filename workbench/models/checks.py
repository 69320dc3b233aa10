"""Checks that the anatomy, the bridge and the original model all compute the same thing."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from workbench.errors import WorkbenchError
from workbench.models.anatomy import wide
from workbench.models.forward import Span, run
from workbench.models.model import Model
from workbench.models.precision import in_float32, is_narrow


def probe_tokens(vocabulary: int, context: int) -> Int[Tensor, "1 position"]:
    """A short fixed prompt from the common end of any vocabulary."""
    generator, shape = torch.Generator().manual_seed(0), (1, min(12, context))
    return torch.randint(min(vocabulary, 2000), shape, generator=generator, device=generator.device)


def exactly(model: Model) -> AbstractContextManager[Any]:
    """A description is checked in float32: a 16-bit type's rounding would hide faults, and look like one."""
    return in_float32() if is_narrow(model) else nullcontext()


@torch.no_grad()
def check_model(
    model: Model, tokens: Int[Tensor, "1 position"], expected: Float[Tensor, "1 position vocabulary"]
) -> None:
    """Refuse a model unless we reproduce `expected`, its logits before wrapping, and its residual sum."""
    model.require_finite(expected, f"The logits of {model.name}")
    if is_narrow(model):
        model(tokens)  # refuses a type that overflows
    anatomy = replace(model.anatomy, require_unedited=lambda: None)
    finals: list[Tensor] = []
    last = model.bridge.blocks[-1].hook_out
    with exactly(model), last.register_forward_hook(lambda _, __, out: finals.append(out)):
        wrapped = model(tokens)
        trace = run(Span.of(anatomy, tokens.tolist()))
        total, described = trace.streams[0], anatomy.logits(trace.streams[-1])
        for block, z, mlp in zip(anatomy.blocks, trace.z, trace.mlp, strict=True):
            heads = torch.einsum("bphe,hew->bpw", wide(z), wide(block.head_weights(anatomy.heads)))
            total = total.to(block.device) + heads + mlp + (0 if block.o.bias is None else block.o.bias)
    comparisons = {
        "transformer-lens does not reproduce its logits": (wrapped, expected),
        "its residual stream is not the sum of its embeddings, heads and MLPs": (total, finals[0]),
        "our description of its layers does not reproduce its logits": (described, expected),
    }
    for reason, (found, wanted) in comparisons.items():
        if not _agree(found, wanted):
            check_unedited(model)  # a hook that came with the model is the likelier cause
            raise WorkbenchError(
                f"{model.name} cannot be analysed: {reason} "
                f"(off by up to {(found - wanted).abs().max():.2g}). Choose another checkpoint."
            )


def check_unedited(model: Model) -> None:
    """Refuse, before any long work, what the hook-free pass would refuse when it starts."""
    model.anatomy.require_unedited()


def _agree(found: Tensor, wanted: Tensor) -> bool:
    """Whether two outputs differ by no more than rounding, against the spread within each row."""
    found, wanted = found.float(), wanted.float()
    error, spread = (found - wanted).square().mean(-1).sqrt(), wanted.std(-1)
    return bool((error <= 2e-3 * spread + 1e-5 * wanted.abs().mean(-1)).all())
