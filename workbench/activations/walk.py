"""The hook-free forward pass, with a call at every site. It skips the bridge and its slower products."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from workbench.models.anatomy import wide
from workbench.models.forward import Span, Stream
from workbench.models.hooks import Enough
from workbench.models.sites import EMBED, FINAL, PATTERN, Site

Visit = Callable[[int, str, Tensor], Tensor]

# `walk` never forms these, so they are read through the bridge.
NOT_WALKED = (PATTERN, "attn.hook_result")


def walk(span: Span, visit: Visit, *, start: int = 0, stream: Stream | None = None) -> Stream:
    """Run from layer `start`, going on with what `visit(layer, kind, x)` returns. Gives the final stream."""
    anatomy = span.anatomy
    stream = span.embed() if stream is None else stream
    for layer, block in enumerate(anatomy.blocks[start:], start):
        stream = visit(layer, "hook_resid_pre", stream.to(block.device))
        normed = visit(layer, "ln1.hook_out", block.attn_norm(stream))
        q, k, v = (
            visit(layer, f"attn.hook_{name}", part(normed).unflatten(-1, (-1, anatomy.d_head)))
            for name, part in (("q", block.q), ("k", block.k), ("v", block.v))
        )
        z = visit(layer, "attn.hook_z", span.attend(layer, q, k, v))
        middle = stream + visit(layer, "hook_attn_out", block.attn_out(z)[0])
        if not anatomy.parallel:
            stream = middle = visit(layer, "hook_resid_mid", middle)
        if block.mlp_norm is not block.attn_norm:
            normed = visit(layer, "ln2.hook_out", block.mlp_norm(stream))
        hidden = block.activation(visit(layer, "mlp.hook_pre", block.gate(normed)))
        if block.up is not None:
            hidden = hidden * visit(layer, "mlp.hook_pre_linear", block.up(normed))
        out = wide(block.down(visit(layer, "mlp.hook_post", hidden)))
        out = out if block.mlp_post_norm is None else block.mlp_post_norm(out)
        stream = visit(layer, "hook_resid_post", middle + visit(layer, "hook_mlp_out", out))
    return stream.to(anatomy.device)


@torch.no_grad()
def read_by_walking(span: Span, sites: list[Site]) -> dict[str, Tensor]:
    """What `read_sites` gives on a model with no hooks."""
    found = {site.name: span.anatomy.embedding(span.tokens) for site in sites if site.kind == EMBED}

    def visit(layer: int, kind: str, x: Tensor) -> Tensor:
        found.update({site.name: site.part(x) for site in sites if (site.layer, site.kind) == (layer, kind)})
        if len(found) == len(sites):
            raise Enough
        return x

    with suppress(Enough):
        found[FINAL] = span.anatomy.final_norm(walk(span, visit))
    return found
