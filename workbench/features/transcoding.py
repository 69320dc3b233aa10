"""A set of transcoders on a model: whether it fits, and what each one computes."""

import warnings
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from workbench.errors import WorkbenchError
from workbench.features.transcoders import Transcoders
from workbench.models import points as at
from workbench.models.anatomy import Block
from workbench.models.identity import identify_like
from workbench.models.model import Model
from workbench.runtime.kernels import linear
from workbench.sae.attachment import check_model
from workbench.sae.topk import top_k

Rows = Float[Tensor, "*rows width"]
Code = Float[Tensor, "*rows feature"]


@dataclass(frozen=True, eq=False)
class Transcoder:
    """It `reads` the MLP's `input`, that input `standardised` with no gain or bias, or the `stream`."""

    reads: str
    k: int | None
    W_enc: Float[Tensor, "feature width"]
    W_dec: Float[Tensor, "feature width"]
    b_enc: Float[Tensor, " feature"]
    b_dec: Float[Tensor, " width"]
    threshold: Float[Tensor, " *feature"] | None = None
    W_skip: Float[Tensor, "out width"] | None = None

    @property
    def latents(self) -> int:
        return len(self.b_enc)

    @property
    def width(self) -> int:
        return len(self.b_dec)

    @property
    def kind(self) -> str:
        """The point of the pass from which `read` makes its input."""
        return at.GATE_INPUT if self.reads == "input" else at.MLP_INPUT

    def read(self, x: Rows, block: Block) -> Rows:
        return (block.mlp_norm.standardise(x)[0] if self.reads == "standardised" else x).to(self.W_enc)

    def encode(self, x: Rows) -> Code:
        scores = linear(x, self.W_enc.T, self.b_enc)
        if self.k is not None:
            values, places = top_k(flat := scores.flatten(0, -2), self.k)
            scores = torch.zeros_like(flat).scatter_(1, places, values).view_as(scores)
        return scores.relu() if self.threshold is None else scores.relu() * (scores > self.threshold)

    def skip(self, x: Rows) -> Rows:
        return torch.zeros_like(x) if self.W_skip is None else linear(x, self.W_skip.T)

    def decode(self, code: Code, x: Rows) -> Rows:
        return linear(code, self.W_dec, self.b_dec) + self.skip(x)


def check_shape(model: Model, transcoders: Transcoders) -> None:
    shape, width = model.shape, transcoders.weights[0]["W_dec"].shape[1]
    if (len(transcoders), width) != (shape.layers, shape.width):
        raise WorkbenchError(
            f"These are {len(transcoders)} transcoders of width {width}, and {model.name} has {shape.layers} "
            f"layers of width {shape.width}. Use a whole set that was made for it."
        )


def attach(model: Model, transcoders: Transcoders) -> list[Transcoder]:
    """Each layer's, on that layer's device. Those of another model are refused."""
    check_shape(model, transcoders)
    anatomy, metadata = model.anatomy, transcoders.metadata
    check_model(
        identify_like(model, metadata.get("workbench_model") or {}), metadata, "transcoders.for_model(model)"
    )
    first = anatomy.blocks[0]
    if (reads := metadata["reads"]["LayerNorm" if first.mlp_norm.centred else "RMSNorm"]) is None:
        raise WorkbenchError(
            "These transcoders read ln2.hook_normalized, which has a LayerNorm's gain and bias in some "
            "versions of transformer-lens only. Load them with reads='input' if it had them, or else "
            "reads='standardised'."
        )
    if metadata.get("before_post_norm") and first.mlp_post_norm is not None:
        raise WorkbenchError(
            "These transcoders estimate mlp.hook_out, which in this model is normalised again before it "
            "joins the stream. Use transcoders of hook_mlp_out."
        )
    with warnings.catch_warnings(action="ignore"):  # torch is told that they are read-only, and never writes
        return [
            Transcoder(
                reads,
                transcoders.k,
                **{name: torch.from_numpy(x).to(block.mlp_norm.gain) for name, x in own.items()},
            )
            for own, block in zip(transcoders.weights, anatomy.blocks, strict=True)
        ]
