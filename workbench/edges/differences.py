"""The table of (replacement - present output) that a patched pass fills, source by source.

Concatenating it anew for every layer would cost more than the model itself, in both directions. So it is
one buffer that is only appended to, with one gradient buffer. Autograd sees a chain of scalar links from
write to write, with each read hanging on the latest link; that makes every read add its gradient before the
writes that it read hand theirs back. The table is on one device, whichever devices the layers are on.
"""

from typing import Any

import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

from workbench.kernels import bmm_into, linear


class Differences:
    def __init__(self, sources: int, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> None:
        """`shape` is the stream's."""
        self.table = torch.empty(sources, shape[0] * shape[1], shape[2], dtype=dtype, device=device)
        self._shape, self._filled = shape, 0
        self._link = torch.zeros((), device=device)
        self._gradient: Tensor | None = None

    def add_stream(self, difference: Float[Tensor, "batch position width"]) -> None:
        self._append(difference.flatten(0, 1)[None])

    def add_heads(
        self, z: Float[Tensor, "batch position head d_head"], weights: Float[Tensor, "head d_head width"]
    ) -> None:
        """Heads' differences, formed from the difference in their `z`."""
        by_head = rearrange(z, "batch position head d_head -> head (batch position) d_head").to(weights.dtype)
        if z.requires_grad:
            self._append(torch.bmm(by_head, weights))
        else:
            bmm_into(self._claim(len(weights)), by_head, weights)

    def mix(
        self, weights: Float[Tensor, "destination source"], rows: Int[Tensor, " source"] | slice
    ) -> Float[Tensor, "destination batch position width"]:
        """Weighted sums of some of the table's rows."""
        gradient = self._gradient if self._link.requires_grad else None
        mixed = _Read.apply(weights.to(self.table.dtype), self._link, self.table, gradient, rows)
        return mixed.unflatten(1, self._shape[:2])

    def _claim(self, count: int) -> Tensor:
        self._filled += count
        return self.table[self._filled - count : self._filled]

    def _append(self, rows: Float[Tensor, "source token width"]) -> None:
        rows = rows.to(self.table.device)
        self._claim(len(rows)).copy_(rows.detach())
        if rows.requires_grad:
            if self._gradient is None:
                self._gradient = torch.zeros_like(self.table)
            self._link = _Write.apply(
                rows, self._link, self._gradient[self._filled - len(rows) : self._filled]
            )


class _Write(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, link: Tensor, gradient: Tensor) -> Tensor:
        ctx.gradient = gradient
        return link.clone()

    @staticmethod
    def backward(ctx: Any, link: Tensor) -> tuple[Tensor, Tensor, None]:
        gradient = ctx.gradient.clone()
        ctx.gradient.zero_()  # ready for another backward pass
        return gradient, link, None


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, weights: Tensor, link: Tensor, table: Tensor, gradient: Tensor | None, rows: Any
    ) -> Tensor:
        ctx.save_for_backward(weights, link)
        ctx.table, ctx.gradient, ctx.rows = table, gradient, rows
        return linear(weights, table[rows].flatten(1)).unflatten(1, table.shape[1:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor, None, None, None]:
        weights, link = ctx.saved_tensors
        flat = grad.flatten(1)
        if ctx.gradient is not None and isinstance(ctx.rows, slice):
            ctx.gradient[ctx.rows].flatten(1).addmm_(weights.T, flat)
        elif ctx.gradient is not None:
            ctx.gradient.flatten(1).index_add_(0, ctx.rows, weights.T @ flat)
        to_weights = linear(flat, ctx.table[ctx.rows].flatten(1).T) if ctx.needs_input_grad[0] else None
        return to_weights, torch.zeros_like(link), None, None, None
