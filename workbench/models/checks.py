"""Checks that the anatomy, the bridge and the original model all compute the same thing."""

from collections.abc import Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from workbench.errors import WorkbenchError
from workbench.models.anatomy import wide
from workbench.models.forward import Span, run
from workbench.models.hooks import check_no_intervention, has_hooks
from workbench.models.model import Model


def probe_tokens(vocabulary: int, context: int) -> Int[Tensor, "1 position"]:
    """A short fixed prompt from the common end of any vocabulary."""
    size = min(vocabulary, 2000)
    return torch.randint(size, (1, min(12, context)), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def check_model(
    model: Model, tokens: Int[Tensor, "1 position"], expected: Float[Tensor, "1 position vocabulary"]
) -> None:
    """Refuse a model unless we reproduce `expected`, its logits before wrapping, and its residual sum."""
    anatomy = model.anatomy
    model.require_finite(expected, f"The logits of {model.name}")
    finals: list[Tensor] = []
    hook = model.bridge.blocks[-1].hook_out.register_forward_hook(lambda _, __, out: finals.append(out))
    try:
        wrapped = model(tokens)
    finally:
        hook.remove()
    trace = run(Span.of(anatomy, tokens.tolist()))
    total = trace.streams[0]
    for block, z, mlp in zip(anatomy.blocks, trace.z, trace.mlp, strict=True):
        heads = torch.einsum("bphe,hew->bpw", wide(z), wide(block.head_weights(anatomy.heads)))
        total = total.to(block.device) + heads + mlp + (0 if block.o.bias is None else block.o.bias)
    comparisons = {
        "transformer-lens does not reproduce its logits": (wrapped, expected),
        "its residual stream is not the sum of its embeddings, heads and MLPs": (total, finals[0]),
        "our description of its layers does not reproduce its logits": (
            anatomy.logits(trace.streams[-1]),
            expected,
        ),
    }
    for reason, (found, wanted) in comparisons.items():
        if not _agree(found, wanted, model.dtype):
            narrow = torch.finfo(model.dtype).bits < 32
            raise WorkbenchError(
                f"{model.name} cannot be analysed: {reason} "
                f"(off by up to {(found - wanted).abs().max():.2g}). "
                + ("Load it with dtype='float32'." if narrow else "Choose another checkpoint.")
            )


@torch.no_grad()
def check_unedited(model: Model, prompt: Sequence[int]) -> None:
    """Refuse to run the hook-free passes while a hook changes the model, since they would leave it out."""
    check_no_intervention(model)
    if not has_hooks(model):
        return
    anatomy = model.anatomy
    plain = anatomy.logits(run(Span.of(anatomy, [prompt])).streams[-1])
    if not _agree(model([list(prompt)]), plain, model.dtype):
        raise WorkbenchError(
            "A hook or an intervention is changing this model's output, and this analysis would not see it. "
            "Run it outside the `with` block, or remove the hook."
        )


def _agree(found: Tensor, wanted: Tensor, dtype: torch.dtype) -> bool:
    """Whether two outputs differ by no more than rounding, against the spread within each row."""
    found, wanted = found.float(), wanted.float()
    error, spread = (found - wanted).square().mean(-1).sqrt(), wanted.std(-1)
    if torch.finfo(dtype).bits < 32:
        return bool((error / spread).mean() <= 0.15)
    return bool((error <= 2e-3 * spread + 1e-5 * wanted.abs().mean(-1)).all())
