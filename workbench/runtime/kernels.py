"""The matrix products, the copy to a device and the settings of torch that the hot loops share."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

# Below this many multiplications, choosing a oneDNN kernel costs more than it saves.
_WORTH_ONEDNN = 1 << 22
_WIDE_COLUMNS = 4096
_users_device: ContextVar[torch.device | None] = ContextVar("default device", default=None)


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A list or an array as a tensor on `device`. `torch.tensor(device=)` would wait for the GPU's queue."""
    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=device.type == "cuda")


def bmm_into(target: Tensor, first: Tensor, second: Tensor) -> None:
    """`target[:] = first @ second`, with no copy unless `target` has another device or type."""
    if (target.device, target.dtype) == (first.device, first.dtype):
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
    uses AVX-512 on AMD processors too. Without AVX-512 it is the slower of the two, and is not used.
    `torch.backends.mkldnn.enabled = False` turns it off.
    """
    if (
        x.device.type == "cpu"
        and x.itemsize == 2
        and not weight.requires_grad
        and not _multiplies_in(x.dtype)
    ):
        return wide_linear(x.float(), weight, bias).to(x.dtype)
    if (
        x.device.type == "cpu"
        and x.dtype == weight.dtype == torch.float32
        and x.numel() * weight.shape[1] >= _WORTH_ONEDNN
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and torch.backends.mkldnn.is_available()
        and torch.backends.mkldnn.enabled
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    ):
        return (
            _OneDnnLinear.apply
            if torch.is_grad_enabled() or torch._C._are_functorch_transforms_active()
            else _OneDnnLinear.forward
        )(x, weight, bias)
    return torch.nn.functional.linear(x, weight.T, bias)


def wide_linear(
    x: Float[Tensor, "*rows inner"],
    weight: Float[Tensor, "inner outer"],
    bias: Float[Tensor, " outer"] | None,
) -> Float[Tensor, "*rows outer"]:
    """`linear` in the precision of `x`, for frozen weights that may be narrower. No wide copy is kept."""
    if weight.dtype == x.dtype:
        return linear(x, weight, bias)
    product = _WideLinear.apply(x, weight)
    return product if bias is None else product + bias


@contextmanager
def wide_sums() -> Iterator[None]:
    """Left to itself, cuBLAS may add up the parts of a 16-bit product in 16 bits."""
    settings = torch.backends.cuda.matmul
    names = [f"allow_{kind}_reduced_precision_reduction" for kind in ("bf16", "fp16")]
    changed = [name for name in names if getattr(settings, name)]
    try:
        for name in changed:
            setattr(settings, name, False)
        yield
    finally:
        for name in changed:
            setattr(settings, name, True)


@contextmanager
def host_by_default() -> Iterator[None]:
    """Our code names each device but the host, so a user's default device is set aside."""
    with ExitStack() as stack:
        if (theirs := torch.get_default_device()).type != "cpu":
            stack.callback(_users_device.reset, _users_device.set(theirs))
            stack.enter_context(torch.device("cpu"))
        yield


def users_default_device() -> Any:
    """A `with` block for a user's own function, called from within `host_by_default`."""
    return _users_device.get() or nullcontext()


@contextmanager
def ordinary_torch() -> Iterator[None]:
    """Set aside what a script may have switched on: a default device, inference mode, autocast and TF32."""
    with host_by_default(), ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        backends: Any = torch.backends
        products = (backends.cuda.matmul, backends.mkldnn.matmul)
        if any(each.fp32_precision not in ("ieee", "none") for each in products):
            for each in products:
                stack.callback(setattr, each, "fp32_precision", each.fp32_precision)
                each.fp32_precision = "ieee"
            # torch keeps an older switch beside those, and raises when it is read while they disagree.
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        yield


@functools.cache
def _multiplies_in(dtype: torch.dtype) -> bool:
    """A processor without 16-bit products is up to twenty times faster in float32, with the same rounding."""
    check = "_is_mkldnn_bf16_supported" if dtype == torch.bfloat16 else "_is_mkldnn_fp16_supported"
    return torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, check)()


class _WideLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return torch.cat([linear(x, part.to(x.dtype)) for part in weight.split(_WIDE_COLUMNS, 1)], -1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, None]:
        parts = zip(grad.split(_WIDE_COLUMNS, -1), ctx.saved_tensors[0].split(_WIDE_COLUMNS, 1), strict=True)
        return sum(linear(some, part.to(grad.dtype).T) for some, part in parts), None


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        (x, weight, _), (wants_x, wants_weight, _) = inputs, ctx.needs_input_grad
        ctx.save_for_backward(x if wants_weight else None, weight if wants_x else None)

    @staticmethod
    def vmap(info: Any, axes: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, int]:
        """A batch of gradients goes through frozen weights as one product."""
        assert axes[1:] == (None, None)
        return linear(x.movedim(axes[0], 0), weight, bias), 0

    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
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
