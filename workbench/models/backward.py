"""Rules that change what the pass gives back as a gradient, and leave its values as they are.

Under every rule, a norm's divisor counts as a constant.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from workbench.models import points as at
from workbench.models.anatomy import Block, Mlp, Norm, softmax
from workbench.models.token_batch import TokenBatch

Scores = Float[Tensor, "*rows key"]


def as_if(value: Tensor, stand_in: Tensor) -> Tensor:
    """`value`, with the gradient of `stand_in`."""
    return (stand_in - stand_in.detach()).add_(value.detach())


def _fixed(scores: Scores) -> Scores:
    return softmax(scores.detach())


def _secant(activation: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    with torch.no_grad():
        slope = (activation(x) / x).masked_fill_(x == 0, 0.5)
    return x * slope


@dataclass(frozen=True)
class Backward:
    """With `secant`, an activation's slope is act(x) / x. `shares` scale the gradients at some points."""

    softmax: Callable[[Scores], Scores] = softmax
    secant: bool = False
    shares: Mapping[str, float] = field(default_factory=dict)

    def on(self, tokens: TokenBatch) -> TokenBatch:
        anatomy = tokens.anatomy
        blocks, final = tuple(map(self._block, anatomy.blocks)), replace(anatomy.final_norm, frozen=True)
        return tokens.on(replace(anatomy, blocks=blocks, final_norm=final))

    def tap(self, block: Block, kind: str, x: Tensor) -> Tensor:
        """An MLP's activation has a share only where it is one factor of a product."""
        if kind in self.shares and x.requires_grad and (kind != at.ACTIVATION or block.mlp.up is not None):
            x = x.view_as(x)
            x.register_hook(partial(torch.mul, other=self.shares[kind]))
        return x

    def _block(self, block: Block) -> Block:
        norms = {name: part for name, part in vars(block).items() if isinstance(part, Norm)}
        frozen = {
            id(norm): replace(norm, frozen=True) for norm in norms.values()
        }  # two readers may share one
        mlp = block.feed_forward
        if self.secant and isinstance(mlp, Mlp):
            mlp = replace(mlp, activation=partial(_secant, mlp.activation))
        changes = {name: frozen[id(norm)] for name, norm in norms.items()}
        return replace(block, softmax=self.softmax, feed_forward=mlp, **changes)  # type: ignore[arg-type]


RULES = {"relp": Backward(secant=True, shares={at.ACTIVATION: 0.5, at.UP: 0.5})}
LINEAR = Backward(_fixed)  # all that is left between one MLP and the next is linear
