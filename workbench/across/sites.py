"""How a dictionary sees an edge's message, and at which sites it can see it at all.

With h the site's clean value and u the change that this edge's source alone makes to it, the atoms move by
`encode(h + u) - encode(h)`. On the source's own output, h + u is its corrupted output. On the stream it is
not the corrupted stream, whose change comes from every earlier source and not from this edge.
"""

from functools import cached_property

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from workbench.across.routes import Channel, Route
from workbench.atoms.placement import Placement
from workbench.edges.batches import Batch
from workbench.errors import WorkbenchError
from workbench.models.anatomy import Anatomy, wide
from workbench.models.points import EMBED
from workbench.models.token_batch import pad

_STREAM = {"hook_resid_pre": 0, "hook_resid_mid": 1, "hook_resid_post": 2}
_OUTPUTS = {EMBED: "input", "hook_attn_out": "heads", "hook_mlp_out": "MLP"}
_INSIDE = {"attn.hook_z": "heads", "mlp.hook_post": "MLP"}  # one linear map before the output


class Lens:
    """A dictionary at its site."""

    def __init__(self, at: Placement, anatomy: Anatomy) -> None:
        self.at, self.anatomy, self.kind = at, anatomy, at.site.kind or ""
        if self.kind not in _STREAM | _OUTPUTS | _INSIDE:
            raise WorkbenchError(
                f"No edge's message passes {at.site.name} as a term of a sum, so atoms there cannot split "
                f"it. Use a dictionary at one of: {', '.join(_STREAM | _OUTPUTS | _INSIDE)}."
            )
        self.layer, self.head = at.site.layer or 0, at.site.head
        self.block = anatomy.blocks[self.layer]
        if self.kind in _INSIDE and self.block.attn_post_norm is not None:
            raise WorkbenchError(
                f"In this model a norm lies between {at.site.name} and the residual stream, so its atoms do "
                f"not add up to a message. Use a dictionary at one of: {', '.join(_STREAM | _OUTPUTS)}."
            )
        inner = {"attn.hook_z": self.block.o, "mlp.hook_post": self.block.down}.get(self.kind)
        width = anatomy.width if inner is None else len(inner.weight) if self.head is None else anatomy.d_head
        if width != at.dictionary.width:
            raise WorkbenchError(
                f"The dictionary has width {at.dictionary.width}, and {at.site.name} has {width}. "
                "It was made for another site or model."
            )

    def objection(self, route: Route) -> str | None:
        """Why this edge does not pass the site, if it does not."""
        if self.kind in _STREAM:
            if route.start <= self._point <= route.end:
                return None
            reason = (
                f"{route.source} has not written to the stream yet"
                if self._point < route.start
                else "its destination has read the stream before that"
            )
        elif self.kind == EMBED or self.head is not None:
            source = "input" if self.head is None else f"a{self.layer}.h{self.head}"
            if route.source == source:
                return None
            reason = f"that site holds only the output of {source}"
        else:
            holds = (_OUTPUTS | _INSIDE)[self.kind]
            if route.source_layer == self.layer and (route.head is None) == (holds == "MLP"):
                return None
            reason = f"that site holds only the output of layer {self.layer}'s {holds}"
        first = f"blocks.{route.source_layer}.hook_{'mlp' if route.head is None else 'attn'}_out"
        return (
            f"The edge {route.name} does not pass {self.at.site.name}: {reason}. Use a dictionary at "
            f"{_stream_name(0) if route.source_layer < 0 else first}, or on the stream from there up to "
            f"{_stream_name(route.end)}."
        )

    def directions(self, route: Route) -> Float[Tensor, "latents width"]:
        """What one unit of each atom adds to this edge's message."""
        if self.kind == "attn.hook_z":
            assert route.head is not None
            weight = wide(self.block.head_weights(self.anatomy.heads)[route.head])
            by_head = self._decoder.unflatten(1, (-1, self.anatomy.d_head))
            return by_head[:, route.head if self.head is None else 0] @ weight
        return self._decoder @ wide(self.block.down.weight) if self.kind == "mlp.hook_post" else self._decoder

    def covered(self, batch: Batch) -> Bool[Tensor, "batch position"]:
        """The positions of the batch at which the dictionary applies."""
        tokens = batch.tokens
        whole = self.at.chosen(*pad(tokens.prompts, tokens.ids.device))
        return (whole.gather(1, tokens.positions) & tokens.real).to(self._decoder.device)

    def moves(self, channel: Channel) -> Float[Tensor, "batch position latents"]:
        """How each atom's activation changes when the edge's source gives its corrupted output."""
        clean, moved = (self.at.dictionary.encode(h.to(self._decoder.device)) for h in self._values(channel))
        return (moved - clean).to(self._decoder) * self.covered(channel.batch)[..., None]

    @property
    def _point(self) -> int:
        return 2 * self.layer + _STREAM[self.kind]

    @cached_property
    def _decoder(self) -> Float[Tensor, "latents site"]:
        return self.at.dictionary.directions.to(self.block.attn_norm.gain)

    def _values(self, channel: Channel) -> tuple[Tensor, Tensor]:
        point = self.at.site.point
        h, other = (seen[point] for seen in channel.batch.watch([point]))
        if self.kind == "attn.hook_z":
            assert channel.route.head is not None
            source = torch.arange(self.anatomy.heads, device=h.device)[:, None] == channel.route.head
            own, theirs = (self.at.site.part(x) for x in (h, torch.where(source, other, h)))
            return own.flatten(2), theirs.flatten(2)
        # At the embedding, the message may also hold a change of learned position, which no atom sees.
        whole = self.kind in ("hook_mlp_out", "mlp.hook_post", EMBED)
        return h, other if whole else h + channel.message.to(h)


def _stream_name(point: int) -> str:
    layer, after_attention = divmod(point, 2)
    if after_attention:
        return f"blocks.{layer}.hook_resid_mid"
    return f"blocks.{layer - 1}.hook_resid_post" if layer else "blocks.0.hook_resid_pre"
