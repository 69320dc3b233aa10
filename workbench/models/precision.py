"""Judge a result of a 16-bit model by computing a part of it again in float32."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from workbench.errors import WorkbenchError
from workbench.models.model import Model
from workbench.runtime.kernels import wide_linear

TOLERANCE = 0.05
_SAMPLES = (4, 16, 64)
_HOPELESS = 0.5  # an error that more rows would not average away
_NARROW = (torch.bfloat16, torch.float16)
# These compute nothing, so they need no wide copy of a weight.
_VIEWS = {"__get__", "__getitem__", "__len__", "detach", "dim", "is_contiguous", "numel", "size", "split"}
_VIEWS |= {"is_floating_point", "unflatten"}


class in_float32(TorchFunctionMode):
    """Inside the block, every operation takes 16-bit tensors as float32 ones, and makes none.

    A weight is widened for one product at a time, in the backward pass too, so no wide model is ever held.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name in _VIEWS:
            return function(*args, **kwargs)
        if function is F.embedding:
            return _widened(function(*args, **kwargs))
        if function is F.linear and not kwargs and args[1].dtype in _NARROW:
            return wide_linear(_widened(args[0]), args[1].T, args[2] if len(args) > 2 else None)
        if name in ("to", "type_as") and len(args) > 1 and isinstance(args[1], Tensor):
            args = (args[0], args[1].new_empty(0), *args[2:])
        return function(*tree_map(_widened, args), **tree_map(_widened, kwargs))


def is_narrow(model: Any) -> bool:
    return isinstance(model, Model) and model.dtype in _NARROW


def check_precision(
    model: Any, count: int, measure: Callable[[list[int]], Any], what: str, size: float | None = None
) -> None:
    """Refuse if `measure(rows)`, the reported quantity on some of `count` rows, is off in this model's type.

    The error is taken against `size`, the norm of the quantity on all rows, or else against its own. Rounding
    that is only noise averages out, so a sample that fails is tried again with more rows.
    """
    if not is_narrow(model):
        return
    order = np.random.default_rng(0).permutation(count).tolist()
    for most in _SAMPLES:
        rows = sorted(order[:most])
        narrow = torch.as_tensor(measure(rows)).cpu().double()
        model.require_finite(narrow, what[0].upper() + what[1:])
        with in_float32():
            wide = torch.as_tensor(measure(rows)).cpu().double()
        off, whole = (
            float((narrow - wide).norm()),
            float(wide.norm()) if size is None or most >= count else size,
        )
        if off <= TOLERANCE * whole:
            return
        if most >= count or (off > _HOPELESS * float(wide.norm()) and most > _SAMPLES[0]):
            break
    share = f"{off / whole:.0%}" if whole else f"{off:.2g} from zero"
    raise WorkbenchError(
        f"In {str(model.dtype).removeprefix('torch.')}, {what} would be off by {share}: that is the "
        f"difference from float32 on {len(rows)} of the {count:,} inputs, and the limit is {TOLERANCE:.0%}. "
        "Load the model with dtype='float32'."
    )


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in _NARROW else value
    return torch.float32 if isinstance(value, torch.dtype) and value in _NARROW else value


def exactly(model: Model) -> AbstractContextManager[Any]:
    """Runs a 16-bit model in float32, where its rounding would hide a small difference or look like one."""
    return in_float32() if is_narrow(model) else nullcontext()
