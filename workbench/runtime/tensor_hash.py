"""A hash of every bit of some tensors."""

import functools
import hashlib
from collections.abc import Sequence

import torch
import xxhash
from torch import Tensor

from workbench.runtime.kernels import host_by_default

_PIECE = 1 << 26  # bytes that go to the host at a time
_ROW = 4096
_known: dict[str, str] = {}  # the hashes of weights on an accelerator, by their `_summary` there


def weights_hash(tensors: Sequence[Tensor]) -> str:
    """128 bits of XXH3 over every shape, type and byte. It is the same on any device."""
    shapes = repr([(tuple(tensor.shape), tensor.dtype) for tensor in tensors])
    # Bringing a large model to the host takes many passes' time, so that is done once for each state of it.
    key = shapes + _summary(tensors) if any(tensor.device.type != "cpu" for tensor in tensors) else None
    if key in _known:
        return _known[key]
    total = xxhash.xxh3_128(shapes.encode())
    for tensor in tensors:
        for piece in _bytes(tensor).split(_PIECE):
            total.update(piece.cpu().numpy())
    return total.hexdigest() if key is None else _known.setdefault(key, total.hexdigest())


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _summary(tensors: Sequence[Tensor]) -> str:
    """A hash of exact sums of each row's bits, every column under a random factor of its own."""
    sums = []
    for tensor in tensors:
        for piece in _bytes(tensor).split(_PIECE):
            rows = (
                torch.nn.functional.pad(piece, (0, -len(piece) % (4 * _ROW))).view(torch.int32).view(-1, _ROW)
            )
            sums.append((rows * _factors(rows.device)).sum(1).to(tensors[0].device))
    return hashlib.sha256(torch.cat(sums).cpu().numpy().tobytes()).hexdigest()


@functools.cache
@host_by_default()
def _factors(device: torch.device) -> Tensor:
    return (torch.randint(2**61, (_ROW,), generator=torch.Generator().manual_seed(0)) * 2 + 1).to(device)
