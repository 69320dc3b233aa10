"""CUDA devices simulated on the CPU, to catch stray tensors and waiting where there is no GPU.

Inside `with simulated():`, tensors hold real numbers in host memory but report a device such as `cuda:1`. As
on real GPUs, an operation on two devices raises, and so does `.numpy()`. `waits` lists the lines of the
package that made the host wait for a GPU. This shows nothing about CUDA's own kernels, speed or memory.
"""

import contextlib
import sys
import weakref
from collections import Counter
from unittest import mock

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
CPU = torch.device("cpu")
ANY = "any"  # made inside one of PyTorch's own functions, which would have put it in the right place
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_READS_BACK = {
    *(aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.equal, aten.allclose, aten.nonzero),
    *(aten.masked_select, aten._unique2, aten.unique_dim, aten.unique_consecutive, aten.bincount),
}
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
_places = weakref.WeakKeyDictionary()  # by storage; it outlives a block, so that a model can serve many tests


def _place(tensor):
    if tensor.layout != torch.strided:
        return ANY
    with torch._C.DisableTorchFunction():
        return _places.get(tensor.untyped_storage(), CPU)


def _put(tensor, device):
    if tensor.layout == torch.strided:
        with torch._C.DisableTorchFunction():
            _places[tensor.untyped_storage()] = device
    return tensor


def _on_gpu(tensor):
    return _place(tensor) not in (CPU, ANY)


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, device):
        ctx.device = _place(tensor)
        return _put(tensor.clone(), device)

    @staticmethod
    def backward(ctx, gradient):
        return _put(gradient.clone(), ctx.device), None


class _Functions(TorchFunctionMode):
    """Answers what a tensor's device is, and carries out requests for one."""

    def __init__(self, count):
        super().__init__()
        self.count, self.waits = count, Counter()

    def wait(self):
        frame = sys._getframe()
        while frame and (
            not frame.f_globals.get("__name__", "").startswith("workbench.")
            or frame.f_code.co_name == "__torch_function__"
        ):
            frame = frame.f_back
        self.waits[f"{frame.f_globals['__name__']}:{frame.f_lineno}" if frame else "elsewhere"] += 1

    def resolve(self, device):
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if device.type == "cuda" and (device.index or 0) >= self.count:
            raise RuntimeError("CUDA error: invalid device ordinal")
        return torch.device("cuda", device.index or 0) if device.type == "cuda" else device

    def move(self, tensor, device, non_blocking=False):
        here = _place(tensor)
        if here == device:
            return tensor
        if CPU in (here, device) and here is not ANY and not (non_blocking and here == CPU):
            self.wait()
        return _Move.apply(tensor, device)

    def to(self, tensor, *args, copy=False, **kwargs):
        other = args[0] if args and isinstance(args[0], Tensor) else None
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        if other is not None:
            device = None if _place(other) is ANY else _place(other)
        if device is not None and device.type == "meta":
            return tensor.to(*args, **kwargs)
        tensor = tensor.to(dtype or tensor.dtype, copy=copy)
        return tensor if device is None else self.move(tensor, self.resolve(device), non_blocking)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        first = args[0] if args else None
        if func.__name__ == "__get__" and isinstance(first, Tensor) and _on_gpu(first):
            answers = {Tensor.device: _place(first), Tensor.is_cuda: True, Tensor.is_cpu: False}
            if func.__self__ in answers:
                return answers[func.__self__]
        if func is Tensor.to:
            return self.to(*args, **kwargs)
        if func in (Tensor.cpu, Tensor.cuda):
            return self.move(first, CPU if func is Tensor.cpu else self.resolve(args[1] if args[1:] else 0))
        if func in (Tensor.numpy, Tensor.__array__) and _on_gpu(first):
            raise TypeError(f"can't convert {_place(first)} device type tensor to numpy")
        if func is Tensor.tolist and _on_gpu(first):
            self.wait()
        if func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
            with self:  # so that it also covers the backward methods that are written in Python
                return torch.overrides.redispatch_function(func, types, args, kwargs)
        device = kwargs.get("device")
        if device is None and func is Tensor.new_tensor:
            device = _place(first)
        if device not in (None, ANY) and func is not torch._C._nn._parse_to:
            device = self.resolve(device)
            if device.type == "meta":
                return func(*args, **kwargs)
            made = func(*args, **kwargs | {"device": CPU})
            if func in _FROM_DATA:
                known = isinstance(first, Tensor) and func is not Tensor.new_tensor
                return self.move(made if known else _put(made, CPU), device)
            return _put(made, device) if isinstance(made, Tensor) else made
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and _place(result) is ANY and not _tensors((args, kwargs)):
            _put(result, CPU)
        return result


class _Operations(TorchDispatchMode):
    """Checks each operation's inputs, in the backward pass too, and puts its outputs beside them."""

    def __init__(self, functions):
        super().__init__()
        self.functions = functions

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return self.run(func, args, kwargs or {})

    def run(self, func, args, kwargs):
        inputs, kind = _tensors((args, kwargs)), func.overloadpacket
        places = {_place(tensor) for tensor in inputs}
        if any(_on_gpu(tensor) for tensor in inputs):
            if kind is aten.copy_:
                if _place(args[0]) == CPU or (_place(args[1]) == CPU and args[1].ndim):
                    self.functions.wait()
                return func(*args, **kwargs)
            indices = _tensors(args[1]) if kind in _INDEXING else []
            if kind in _READS_BACK or any(i.dtype == torch.bool or _place(i) == CPU for i in indices):
                self.functions.wait()
            written = args[:1] if func._schema.is_mutable else ()
            places = {  # CUDA accepts a scalar and an index from the host
                _place(tensor)
                for tensor in inputs
                if _place(tensor) != CPU
                or any(tensor is other for other in written)
                or (tensor.ndim and not any(tensor is index for index in indices))
            }
            if len(places - {ANY}) > 1:
                found = " and ".join(sorted(map(str, places - {ANY})))
                raise RuntimeError(f"Expected all tensors to be on the same device, but {func} got {found}")
        elif ANY in places and all(_place(tensor) is ANY or not tensor.ndim for tensor in inputs):
            places = {ANY}
        result = func(*args, **kwargs)
        device = next(iter(places - {ANY}), ANY)
        for tensor in _tensors(result):
            _put(tensor, device)
        return result


def _grouped(lists, with_indices=False):
    """PyTorch's optimisers sort their tensors by device in C++, which sees only the CPU."""
    groups = {}
    for index, first in enumerate(lists[0]):
        parts, indices = groups.setdefault((first.device, first.dtype), ([[] for _ in lists], []))
        indices += [index] * with_indices
        for part, tensors in zip(parts, lists, strict=True):
            part += tensors[index : index + 1]
    return groups


@contextlib.contextmanager
def simulated(count=2, free=80e9):
    """`count` GPUs with `free` bytes each. Yields an object whose `waits` counts waits by line."""
    functions, generator = _Functions(count), torch.Generator

    class HostGenerator(generator):
        def __new__(cls, device=None):
            return generator()

    with (
        mock.patch.multiple(
            torch.cuda,
            is_available=lambda: True,
            device_count=lambda: count,
            mem_get_info=lambda device=None: (int(free), int(free)),
            memory_reserved=lambda device=None: 0,
            memory_allocated=lambda device=None: 0,
            is_current_stream_capturing=lambda: False,
            _lazy_init=lambda: None,
            get_rng_state=lambda device=None: None,
            set_rng_state=lambda state, device=None: None,
        ),
        mock.patch.multiple(
            torch.accelerator,
            current_accelerator=lambda check_available=False: torch.device("cuda"),
            current_stream=lambda device=None: mock.Mock(is_capturing=lambda: False),
            device_count=lambda: count,
        ),
        mock.patch.object(torch._C, "_group_tensors_by_device_and_dtype", _grouped),
        mock.patch.object(torch, "Generator", HostGenerator),
        functions,
        _Operations(functions),
    ):
        yield functions


KINDS = ["simulated", pytest.param("real", marks=pytest.mark.cuda)]


def devices(kind, count):
    """A block with `count` GPUs of one of `KINDS`. Real ones beyond that number are left out of `auto`."""
    if kind == "simulated":
        return simulated(count)
    if torch.cuda.device_count() < count:
        pytest.skip(f"fewer than {count} CUDA devices")
    return mock.patch.object(torch.accelerator, "device_count", return_value=count)
