"""The matrix products and the copy to a device that the hot loops share."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

# Below this many multiplications, choosing a oneDNN kernel costs more than it saves.
_WORTH_ONEDNN = 1 << 22


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A list or an array as a tensor on `device`. `torch.tensor(device=)` would wait for the GPU's queue."""
    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=device.type == "cuda")


def bmm_into(target: Tensor, first: Tensor, second: Tensor) -> None:
    """`target[:] = first @ second`, with no copy unless `target` is on another device."""
    if target.device == first.device:
        torch.bmm(first, second, out=target)
    else:
        target.copy_(torch.bmm(first, second))


def linear(
    x: Float[Tensor, "*rows inner"],
    weight: Float[Tensor, "inner outer"],
    bias: Float[Tensor, " outer"] | None = None,
) -> Float[Tensor, "*rows outer"]:
    """`x @ weight + bias`, differentiable in all three.

    Large float32 products on a CPU go through oneDNN, which ships in PyTorch and, unlike its default BLAS,
    uses AVX-512 on AMD processors too. `torch.backends.mkldnn.enabled = False` turns that off.
    """
    if (
        x.device.type == "cpu"
        and x.dtype == weight.dtype == torch.float32
        and x.numel() * weight.shape[1] >= _WORTH_ONEDNN
        and torch.backends.mkldnn.is_available()
        and torch.backends.mkldnn.enabled
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    ):
        return _OneDnnLinear.apply(x, weight, bias)
    return torch.nn.functional.linear(x, weight.T, bias)


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        wants_x, wants_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if wants_weight else None, weight if wants_x else None)
        if not (weight.is_contiguous() or weight.T.is_contiguous()):
            weight = weight.contiguous()  # oneDNN has only a slow reference kernel for other strides
        bias = None if bias is None else bias.contiguous()
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight.T, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        rows = grad.reshape(-1, grad.shape[-1])
        return (
            None if weight is None else linear(grad, weight.T),
            None if x is None else linear(x.reshape(-1, x.shape[-1]).T, rows),
            rows.sum(0) if ctx.needs_input_grad[2] else None,
        )
