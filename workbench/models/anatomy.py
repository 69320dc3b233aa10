"""One description of a transformer's parts, read from the bridge, for every analysis.

The parts hold views of the model's own weights, as `x @ weight`. They fire no hooks. Whatever the weights'
precision, they take and return a residual stream in float32 or wider. A part takes its input from any device,
and answers on its own.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor

from workbench.inputs.prompts import EncodedPrompt
from workbench.models.edits import Edits, Factors, WeightEdit, edits_on
from workbench.models.families import Family, family_of
from workbench.models.foreign import Parts, refuse_hooks
from workbench.runtime.kernels import linear, wide_linear

_TANH_GELU = partial(F.gelu, approximate="tanh")
_FUSED_ACTIVATIONS = {"gelu_new": _TANH_GELU, "gelu_fast": _TANH_GELU, "gelu_pytorch_tanh": _TANH_GELU}


def wide(x: Tensor) -> Tensor:
    """`x` in float32, unless it is wider already."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def softmax(scores: Float[Tensor, "*rows key"]) -> Float[Tensor, "*rows key"]:
    return scores.softmax(-1)


@dataclass(frozen=True)
class Linear:
    weight: Float[Tensor, "inner outer"]
    bias: Float[Tensor, " outer"] | None
    only: Int[Tensor, " row"] | None = None  # the rows to compute, if the others may be zero

    def __call__(self, x: Float[Tensor, "*rows inner"]) -> Float[Tensor, "*rows outer"]:
        x = x.to(self.weight)
        if self.only is None:
            return linear(x, self.weight, self.bias)
        rows = self.only.to(x.device)
        out = linear(x.flatten(0, -2).index_select(0, rows), self.weight, self.bias)
        return (
            out.new_zeros(x.shape[:-1].numel(), out.shape[1])
            .index_copy_(0, rows, out)
            .unflatten(0, x.shape[:-1])
        )


@dataclass(frozen=True)
class Adapted:
    """A `Linear` with a low-rank change, in float32 or wider. The sum is formed only if it is read."""

    base: "Linear | Adapted"
    reads: Float[Tensor, "inner rank"]
    writes: Float[Tensor, "rank outer"]

    def __call__(self, x: Float[Tensor, "*rows inner"]) -> Float[Tensor, "*rows outer"]:
        return wide(self.base(x)) + x.to(self.reads) @ self.reads @ self.writes

    @cached_property
    def weight(self) -> Float[Tensor, "inner outer"]:
        return torch.addmm(wide(self.base.weight), self.reads, self.writes)

    @property
    def bias(self) -> Float[Tensor, " outer"] | None:
        return self.base.bias


@dataclass(frozen=True)
class Norm:
    """LayerNorm if `centred`, else RMSNorm. Gemma's offset of one is already in `gain`.

    Without `eps` it does nothing, and stands where a family has no norm. If it is `frozen`, no gradient
    passes through its divisor.
    """

    gain: Float[Tensor, " width"]
    bias: Float[Tensor, " width"] | None
    eps: float | None
    centred: bool
    frozen: bool = False

    def __call__(self, x: Float[Tensor, "*rows width"]) -> Float[Tensor, "*rows width"]:
        x = wide(x.to(self.gain.device))
        if self.eps is None:
            return x
        if self.frozen:
            scaled = self.standardise(x)[0] * self.gain
            return scaled if self.bias is None else scaled.add_(self.bias)
        if self.centred:
            return F.layer_norm(x, self.gain.shape, self.gain, self.bias, self.eps)
        return F.rms_norm(x, self.gain.shape, self.gain, self.eps)

    def standardise(
        self, x: Float[Tensor, "*rows width"]
    ) -> tuple[Float[Tensor, "*rows width"], Float[Tensor, "*rows 1"]]:
        """The norm's output before gain and bias, and the factor that scaled each row."""
        x = wide(x.to(self.gain.device))
        if self.eps is None:
            return x, torch.ones_like(x[..., :1])
        if self.centred:
            x = x - x.mean(-1, keepdim=True)
        factor = torch.rsqrt((x.detach() if self.frozen else x).square().mean(-1, keepdim=True) + self.eps)
        return x * factor, factor


@dataclass(frozen=True)
class Mlp:
    """`gate` is the projection that feeds the activation; only a gated MLP has `up`."""

    gate: Linear
    up: Linear | None
    down: Linear | Adapted
    activation: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Experts:
    """A mixture of experts, run by transformers' own module."""

    module: torch.nn.Module

    def __call__(self, x: Float[Tensor, "batch position width"]) -> Float[Tensor, "batch position width"]:
        out = self.module(x.to(next(self.module.parameters())).contiguous())
        return out[0] if isinstance(out, tuple) else out


@dataclass(frozen=True)
class Block:
    """One layer. A `q_norm` or `k_norm` that is wider than a head spans all the heads."""

    attn_norm: Norm
    q: Linear
    k: Linear
    v: Linear
    o: Linear | Adapted
    q_norm: Norm | None
    k_norm: Norm | None
    attn_post_norm: Norm | None
    score_scale: float
    score_cap: float | None
    window: int | None
    clip: float | None
    sinks: Float[Tensor, " head"] | None
    rotary: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None  # one object for all that share a table
    mlp_norm: Norm
    feed_forward: Mlp | Experts
    mlp_post_norm: Norm | None
    softmax: Callable[[Tensor], Tensor] = softmax

    @property
    def device(self) -> torch.device:
        return self.q.weight.device

    @property
    def mlp(self) -> Mlp:
        assert isinstance(self.feed_forward, Mlp), "`require_neurons` comes first"
        return self.feed_forward

    def writing_only_at(self, rows: Int[Tensor, " row"]) -> "Block":
        """A block whose output is right at these of a batch's tokens, and arbitrary at the others."""

        def narrowed(part: Any) -> Any:
            return replace(part, only=rows) if isinstance(part, Linear) else part

        mlp = self.feed_forward
        if isinstance(mlp, Mlp):
            mlp = Mlp(narrowed(mlp.gate), narrowed(mlp.up), narrowed(mlp.down), mlp.activation)
        return replace(self, o=self.o if self.attn_post_norm else narrowed(self.o), feed_forward=mlp)

    def attn_out(
        self, z: Float[Tensor, "*rows head d_head"]
    ) -> tuple[Float[Tensor, "*rows width"], Float[Tensor, "*rows head d_head"]]:
        """What attention adds to the stream, and `z` as `head_weights` takes it.

        A norm after attention scales every head alike, so its factor is folded into `z`.
        """
        out = wide(self.o(z.flatten(-2)))
        if self.attn_post_norm is None:
            return out, z
        unit, factor = self.attn_post_norm.standardise(out)
        return unit * self.attn_post_norm.gain, z.to(self.device) * factor[..., None]

    def from_heads(self, z: Float[Tensor, "*rows head d_head"]) -> Float[Tensor, "*rows width"]:
        """What attention adds to the stream, from a `z` such as `attn_out` returns."""
        out = wide(self.o(z.flatten(-2)))
        return out if self.attn_post_norm is None else out * self.attn_post_norm.gain

    def head_outputs(self, z: Float[Tensor, "*rows head d_head"]) -> Float[Tensor, "*rows head width"]:
        """Each head's share of that, without the bias."""
        weights = self.head_weights(z.shape[-2])
        return einsum(z.to(weights), weights, "... head d_head, head d_head width -> ... head width")

    def head_weights(self, heads: int) -> Float[Tensor, "head d_head width"]:
        """Each head's map from the `z` that `attn_out` returned to its share of the stream."""
        weight = self.o.weight.unflatten(0, (heads, -1))
        if self.attn_post_norm is None:
            return weight
        return weight * self.attn_post_norm.gain.to(weight.dtype)


@dataclass(frozen=True)
class Anatomy:
    blocks: tuple[Block, ...]
    heads: int
    kv_heads: int
    d_head: int
    parallel: bool  # the MLP reads the block's input, not the stream after attention
    embedding: Callable[[Tensor], Tensor]
    learned_positions: Float[Tensor, "position width"] | None
    final_norm: Norm
    unembed: Linear
    logit_cap: float | None
    bos_id: int | None
    edits: Callable[[], Edits]  # those that the model carries at the time of the call
    require_no_hooks: Callable[[], None]  # refuses a change that is not one of those
    rewritten: tuple[WeightEdit, ...] = ()  # the edits that the blocks' weights hold
    pooled: bool = False  # the pass ends in the mean over the tokens so far, as a probe may read it

    def adapted(self, factors: Factors) -> "Anatomy":
        """With these changes of its output matrices. Gradients reach the factors."""
        blocks = list(self.blocks)
        for matrix, pair in factors.items():
            block = blocks[layer := int(matrix[1:])]
            if matrix[0] == "a":
                blocks[layer] = replace(block, o=Adapted(block.o, *pair))
            else:
                mlp = replace(block.mlp, down=Adapted(block.mlp.down, *pair))
                blocks[layer] = replace(block, feed_forward=mlp)
        return replace(self, blocks=tuple(blocks))

    @property
    def device(self) -> torch.device:
        """Where the embeddings, the final norm and the unembedding are."""
        return self.unembed.weight.device

    @property
    def like(self) -> Tensor:
        """A tensor on that device, of the stream's type."""
        return self.final_norm.gain

    def reader(self, layer: int) -> torch.device:
        """The device that reads the stream entering `layer`. After the last layer, that is the logits'."""
        return self.blocks[layer].device if layer < self.layers else self.device

    @property
    def layers(self) -> int:
        return len(self.blocks)

    @property
    def width(self) -> int:
        return self.unembed.weight.shape[0]

    @property
    def vocabulary(self) -> int:
        return self.unembed.weight.shape[1]

    def prompt(self, ids: Sequence[int]) -> EncodedPrompt:
        return ids if isinstance(ids, EncodedPrompt) else EncodedPrompt.of(ids, self.bos_id)

    def logits(
        self, normed: Float[Tensor, "*rows width"], tokens: Int[Tensor, "*rows token"] | None = None
    ) -> Float[Tensor, "*rows token"]:
        """The logits of the final norm's output: all of them, or only those of `tokens`."""
        if tokens is None:
            # In bfloat16, GPT-2's logits of about -100 would lie 0.5 apart.
            logits = wide_linear(normed, self.unembed.weight, self.unembed.bias)
        else:
            logits = (self.unembed.weight.T[tokens] * normed[..., None, :]).sum(-1)
            if self.unembed.bias is not None:
                logits = logits + self.unembed.bias[tokens]
        return logits if self.logit_cap is None else self.logit_cap * torch.tanh(logits / self.logit_cap)


def read_anatomy(bridge: Any, config: Any, bos_id: int | None = None, loaded: Parts | None = None) -> Anatomy:
    family = family_of(config)
    heads = config.num_attention_heads
    d_head = _linear(bridge.blocks[0].attn.q).weight.shape[1] // heads
    rotary = cache(partial(_rotary, bridge, family))
    kinds = config.layer_types if family.rotary_by_type else [None] * len(bridge.blocks)
    blocks = tuple(
        _block(block, config, layer, d_head, rotary(kinds[layer]))
        for layer, block in enumerate(bridge.blocks)
    )
    positions = _part(bridge, "pos_embed")
    table = None if positions is None else positions.original_component
    anatomy = Anatomy(
        blocks=blocks,
        heads=heads,
        kv_heads=blocks[0].k.weight.shape[1] // d_head,
        d_head=d_head,
        parallel=family.parallel(config),
        embedding=bridge.embed.original_component,
        learned_positions=None if table is None else table.weight[getattr(table, "offset", 0) :],
        final_norm=_norm(bridge.ln_final, family, bridge.unembed),
        unembed=_linear(bridge.unembed),
        logit_cap=getattr(config, family.logit_cap or "", None),
        bos_id=bos_id,
        edits=partial(edits_on, bridge),
        require_no_hooks=cache(partial(refuse_hooks, bridge, loaded)),
        rewritten=edits_on(bridge).weights,
    )
    for edit in anatomy.rewritten:
        anatomy = anatomy.adapted(edit.factors)
    return anatomy


def _rotary(bridge: Any, family: Family, kind: str | None) -> Any:
    if (part := _part(bridge, "rotary_emb")) is None:
        return None

    def tables(like: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
        found = part.original_component(like, positions, *([] if kind is None else [kind]))
        return tuple(torch.cat([x, x], -1) for x in found) if family.half_tables else found

    return tables


def _block(block: Any, config: Any, layer: int, d_head: int, rotary: Any) -> Block:
    family, attn = family_of(config), block.attn

    def norm(owner: Any, name: str) -> Norm | None:
        return None if _part(owner, name) is None else _norm(_part(owner, name), family, attn.o)

    def pre_norm(name: str) -> Norm:
        return norm(block, name) or Norm(wide(out.weight.new_ones(config.hidden_size)), None, None, False)

    out = _linear(attn.o)
    attn_norm = pre_norm("ln1")
    return Block(
        attn_norm=attn_norm,
        q=_linear(attn.q),
        k=_linear(attn.k),
        v=_linear(attn.v),
        o=out,
        q_norm=norm(attn, "q_norm"),
        k_norm=norm(attn, "k_norm"),
        attn_post_norm=norm(block, "ln1_post"),
        score_scale=family.score_scale(config, layer, d_head),
        score_cap=getattr(config, family.score_cap or "", None),
        window=getattr(config, "sliding_window", None) if family.slides(config, layer) else None,
        clip=getattr(config, family.clip or "", None),
        sinks=attn.original_component.sinks.detach() if family.sinks else None,
        rotary=rotary,
        mlp_norm=attn_norm if family.shared_norm else pre_norm("ln2"),
        feed_forward=Experts(block.mlp.original_component) if family.experts else _mlp(block.mlp, config),
        mlp_post_norm=norm(block, "ln2_post"),
    )


def _mlp(mlp: Any, config: Any) -> Mlp:
    from transformers.activations import ACT2FN

    family = family_of(config)
    activation = getattr(config, family.activation)
    return Mlp(
        gate=_linear(_part(mlp, "gate" if family.gated else "in")),
        up=_linear(_part(mlp, "in")) if family.gated else None,
        down=_linear(_part(mlp, "out")),
        activation=_FUSED_ACTIVATIONS.get(activation) or ACT2FN[activation],
    )


def _part(owner: Any, name: str) -> Any:
    return owner._modules.get(name)


def _linear(part: Any) -> Linear:
    module = part.original_component
    weight = module.weight.T if isinstance(module, torch.nn.Linear) else module.weight  # GPT-2's Conv1D
    return Linear(weight.detach(), None if module.bias is None else module.bias.detach())


def _norm(part: Any, family: Family, neighbour: Any) -> Norm:
    """A norm without weights has a gain of one, on the device of the layer `neighbour`."""
    module = part.original_component
    weight = getattr(module, "weight", None)
    if weight is None:
        weight = neighbour.original_component.weight.new_ones(module.normalized_shape)
    gain, bias = wide(weight.detach()), getattr(module, "bias", None)
    return Norm(
        gain=gain + family.gain_offset if family.gain_offset else gain,
        bias=None if bias is None else wide(bias.detach()),
        eps=getattr(module, "eps", None)
        or getattr(module, "variance_epsilon", 1e-5),  # OLMo's is in its code
        centred=hasattr(module, "normalized_shape"),
    )
