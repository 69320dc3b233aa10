"""A low-rank change of output weights as an edit: in our own pass, and by hooks in ordinary calls."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.models.anatomy import wide
from workbench.models.edits import Entered, Factors, WeightEdit
from workbench.models.hooks import Intervention, submodule_at
from workbench.models.model import Model
from workbench.runtime.kernels import upload


def output_module(model: Model, matrix: str) -> Any:
    """The linear layer of transformers by which attention (`a3`) or an MLP (`m3`) writes."""
    part = "attn.o" if matrix[0] == "a" else "mlp.out"
    return submodule_at(model, f"blocks.{matrix[1:]}.{part}").original_component


def like_weight(model: Model, matrix: str, values: np.ndarray) -> Tensor:
    """On that matrix's device, in float32 or wider: 16 bits would round a small change away."""
    weight = output_module(model, matrix).weight
    with torch.inference_mode(False):  # a later call may want gradients
        return upload(values.copy(), weight.device, torch.promote_types(weight.dtype, torch.float32))


class Rewriting(Intervention):
    """`factors` has the two factors of the change of each matrix."""

    model: Model
    edit: WeightEdit

    def __init__(self, model: Model, factors: dict[str, tuple[np.ndarray, np.ndarray]], what: str) -> None:
        ready: Factors = {
            matrix: (like_weight(model, matrix, reads), like_weight(model, matrix, writes))
            for matrix, (reads, writes) in factors.items()
        }
        super().__init__(model, WeightEdit(factors=ready, what=what))

    def _attach(self, stack: ExitStack, entered: Entered) -> None:
        for matrix, factors in self.edit.factors.items():
            hook = self._hook(partial(_add, *factors))
            stack.enter_context(output_module(self.model, matrix).register_forward_hook(hook))


def _add(reads: Tensor, writes: Tensor, module: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return (wide(output) + inputs[0].to(reads) @ reads @ writes).to(output.dtype)
