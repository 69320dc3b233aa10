"""One block of the hook-free forward pass, opened at its gates."""

from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from workbench.models.anatomy import Block, wide
from workbench.models.forward import Heads, Span, Stream

FIRING = 0.5  # a gate fires when its activation is above this


@dataclass(frozen=True)
class LayerRun:
    """Each value is computed when first read, so reading the gates does not pay for the rest of the MLP."""

    span: Span
    layer: int
    stream: Stream

    @property
    def block(self) -> Block:
        return self.span.anatomy.blocks[self.layer]

    @cached_property
    def attention(self) -> tuple[Stream, Heads]:
        """What attention writes, and the heads' `z`."""
        return self.block.attn_out(self.span.attend(self.layer, *self.span.project(self.block, self.stream)))

    @cached_property
    def normed(self) -> Stream:
        parallel = self.span.anatomy.parallel
        return self.block.mlp_norm(self.stream if parallel else self.stream + self.attention[0])

    @cached_property
    def pre(self) -> Float[Tensor, "batch position gate"]:
        return self.block.gate(self.normed)

    @cached_property
    def activation(self) -> Float[Tensor, "batch position gate"]:
        return self.block.activation(self.pre)

    @cached_property
    def mlp(self) -> Stream:
        block = self.block
        out = wide(
            block.down(self.activation if block.up is None else self.activation * block.up(self.normed))
        )
        return out if block.mlp_post_norm is None else block.mlp_post_norm(out)

    def output(self) -> Stream:
        return self.stream + self.attention[0] + self.mlp

    def duty(self, kept: Float[Tensor, "batch position"]) -> Float[Tensor, "batch gate"]:
        """At how many of each row's kept positions each gate is above zero."""
        return _count_above(self.pre, 0, kept)

    def firing(self, kept: Float[Tensor, "batch position"]) -> Float[Tensor, "batch gate"]:
        return _count_above(self.activation, FIRING, kept)


def _count_above(values: Tensor, level: float, kept: Tensor) -> Tensor:
    return row_sums(kept, torch.gt(values, level, out=torch.empty_like(values, dtype=kept.dtype)))


def row_sums(
    kept: Float[Tensor, "batch position"], values: Float[Tensor, "batch position size"]
) -> Float[Tensor, "batch size"]:
    return (kept[:, None] @ values.to(kept.dtype))[:, 0]
