"""A batch of tokens with their places, and attention among them. It may go on from a prefix that has run."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any, Literal

import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor

from workbench.errors import WorkbenchError
from workbench.inputs.prompts import EncodedPrompt
from workbench.models.anatomy import Anatomy, Norm, softmax
from workbench.models.attention import Keys, Mask, attention, mix, weights_of
from workbench.models.closed import Closed
from workbench.models.edits import Edited, Edits, Entered, OwnChange, Place
from workbench.models.points import PATTERN, Enough, Site
from workbench.runtime.kernels import upload

Heads = Float[Tensor, "batch position head d_head"]
Stream = Float[Tensor, "batch position width"]
Pattern = Float[Tensor, "batch query head key"]
OnPattern = Callable[[Pattern], Pattern]
Prompts = Sequence[Sequence[int]]

_ALIGNED = 16  # a GPU's kernels copy a mask whose rows do not start at such multiples


@dataclass(frozen=True)
class Prefix:
    """Keys and values of each prompt's first `cuts` tokens, one entry a layer."""

    keys: list[Float[Tensor, "batch kv_head position d_head"]]
    values: list[Float[Tensor, "batch kv_head position d_head"]]
    cuts: Sequence[int]

    def take(self, rows: Sequence[int], cuts: Sequence[int] | None = None) -> "Prefix":
        """The prefixes of some rows, perhaps cut shorter."""
        cuts = [self.cuts[row] for row in rows] if cuts is None else cuts
        index = upload(rows, self.keys[0].device)
        keys, values = (
            [x[index.to(x.device), :, : max(cuts)] for x in part] for part in (self.keys, self.values)
        )
        return Prefix(keys, values, cuts)


@dataclass(frozen=True)
class TokenBatch:
    """The tokens of some prompts from their `cuts` on, padded on the right, with the model's edits."""

    anatomy: Anatomy
    edits: Edits
    prompts: Sequence[EncodedPrompt]
    cuts: Sequence[int]
    ids: Int[Tensor, "batch position"]
    real: Bool[Tensor, "batch position"]
    positions: Int[Tensor, "batch position"]
    columns: Int[
        Tensor, "batch position"
    ]  # in the whole prompts; they are the positions unless answers branch
    prefix: Prefix | None
    _masks: dict[tuple[int | None, torch.device, torch.dtype], Mask] = field(default_factory=dict)
    _turns: dict[tuple[Any, torch.device], tuple[Tensor, Tensor]] = field(default_factory=dict)

    @classmethod
    def of(
        cls, anatomy: Anatomy, prompts: Prompts, prefix: Prefix | None = None, *, shift: int = 0
    ) -> "TokenBatch":
        """The one way into the pass. It refuses a model that has somebody else's hook on it."""
        anatomy.require_no_hooks()
        if anatomy.edits().weights != anatomy.rewritten:
            raise WorkbenchError(
                "This analysis read the weights on the other side of a repair's `with` block. Start it again "
                "where it is to run."
            )
        device, cuts = anatomy.device, [0] * len(prompts) if prefix is None else prefix.cuts
        encoded = list(map(anatomy.prompt, prompts))
        ids, lengths = pad([prompt[cut:] for prompt, cut in zip(encoded, cuts, strict=True)], device)
        order = torch.arange(ids.shape[1], device=device)
        # Padding repeats the last real position, so that it never runs past the model's context.
        positions = columns = order.minimum((lengths[:, None] - 1).clamp(min=0))
        if prefix is not None:
            positions = columns = columns + upload(cuts, device)[:, None]
        if any(prompt.branches for prompt in encoded):
            if isinstance(anatomy, Closed):
                raise WorkbenchError(
                    "This model's layers cannot be opened, so two answers of several tokens cannot share a "
                    "prompt. Use answers of one token."
                )
            positions = pad([prompt.places for prompt in encoded], device)[0].gather(1, columns)
        real = order < lengths[:, None]
        return cls(anatomy, anatomy.edits(), encoded, cuts, ids, real, positions + shift, columns, prefix)

    def on(self, anatomy: Anatomy) -> "TokenBatch":
        """The same tokens for other parts of the same shape."""
        other = copy.copy(self)
        vars(other)["anatomy"] = anatomy
        return other

    def changing(self, site: Site, function: Callable[[Tensor], Tensor]) -> "TokenBatch":
        """With one more edit, the innermost. Under cut edges, a tap's change would leak through them."""
        own = Entered(OwnChange(sites=(site,), function=function), None)
        return replace(self, edits=Edits((*self.edits.entered, own)))

    @cached_property
    def branches(self) -> bool:
        return any(prompt.branches for prompt in self.prompts)

    def marked(self, kind: Literal["structural", "template"]) -> Bool[Tensor, "batch position"]:
        width = self.ids.shape[1]
        marked = [
            row * width + at - cut
            for row, (prompt, cut) in enumerate(zip(self.prompts, self.cuts, strict=True))
            for at in getattr(prompt, kind)
            if cut <= at < len(prompt)
        ]
        index = upload(marked, self.ids.device, torch.long)
        return self.real.new_zeros(self.real.numel()).index_fill_(0, index, 1).view_as(self.real)

    @cached_property
    def content(self) -> Bool[Tensor, "batch position"]:
        """The tokens that count in a mean: neither the first, nor those of a chat template."""
        return self.real & (self.positions > 0) & ~self.marked("template")

    @cached_property
    def place(self) -> Place:
        return Place(
            self.positions.where(self.real, -1),
            self._ends,
            self.ids,
            self.marked("structural"),
            [prompt.row for prompt in self.prompts],
        )

    @cached_property
    def _ends(self) -> Int[Tensor, " batch"]:
        return upload([prompt.end for prompt in self.prompts], self.ids.device)

    @cached_property
    def edited(self) -> Edited:
        return Edited(self.edits, self.place, self.anatomy.kv_heads)

    def read(self, x: Float[Tensor, "batch position ..."]) -> Float[Tensor, "readout ..."]:
        """`x` at each prompt's read-out positions, one prompt after another."""
        return x.flatten(0, 1)[self.readout.to(x.device)]

    @cached_property
    def readout(self) -> Int[Tensor, " readout"]:
        return readout_index(self.prompts, self.ids.shape[1], self.ids.device, self.cuts)

    def per_query_head(self, x: Tensor, dim: Literal[1, 2] = 2) -> Tensor:
        """Keys or values with one copy for each query head that shares them."""
        copies = self.anatomy.heads // x.shape[dim]
        return x if copies == 1 else x.repeat_interleave(copies, dim)

    def position(
        self, x: Heads, norm: Norm | None, rotary: Any
    ) -> Float[Tensor, "batch head position d_head"]:
        """Queries or keys as attention compares them."""
        dtype = x.dtype
        if norm is not None and len(norm.gain) > x.shape[3]:  # over all heads, and any copies of them
            gain = norm.gain.view(-1, x.shape[3])
            gain = gain.repeat_interleave(x.shape[2] // len(gain), 0)
            x = norm.standardise(x.flatten(2))[0].view_as(x) * gain
        elif norm is not None:
            x = norm(x)
        if rotary is not None:
            cos, sin = self._turn(rotary, x.device)
            size = cos.shape[-1]
            turned = torch.addcmul(x[..., :size] * cos, x[..., :size].roll(size // 2, -1), sin)
            x = turned if size == x.shape[-1] else torch.cat([turned, x[..., size:]], -1)
        return _heads_first(x.to(dtype))

    def _turn(self, rotary: Any, device: torch.device) -> tuple[Tensor, Tensor]:
        """The cosines, and the sines with the sign that swapping a head's two halves needs."""
        if (rotary, device) not in self._turns:
            cos, sin = (part[:, :, None].to(device) for part in rotary(self.anatomy.like, self.positions))
            first, second = sin.chunk(2, -1)
            self._turns[rotary, device] = cos, torch.cat([-first, second], -1)
        return self._turns[rotary, device]

    def attend(
        self, layer: int, q: Heads, k: Heads, v: Heads, tap: OnPattern, show: OnPattern | None
    ) -> Heads:
        """The one seam for attention. `tap` makes the edits, and `show` sees what comes of them.

        The pattern is formed only for an edit, a rule of the backward pass or `show`. Merely looking at it
        changes no number.
        """
        block, edited = self.anatomy.blocks[layer], (layer, PATTERN) in self.edits.points
        dtype = reduce(torch.promote_types, (x.dtype for x in (q, k, v)))
        q = self.position(q, block.q_norm, block.rotary).to(dtype)
        k, v = self._with_prefix(layer, self.position(k, block.k_norm, block.rotary), _heads_first(v), dtype)
        mask, plain = self._mask(block.window, q), edited or block.softmax is not softmax
        if plain or show is not None:
            found = rearrange(weights_of(block, q, k, mask), "batch head query key -> batch query head key")
            in_parts = edited and (self.edits.token_by_token or self.branches)
            pattern = self._by_key(found, tap, block.window) if in_parts else tap(found)
            pattern = pattern if show is None else show(pattern)
            if plain or pattern is not found:
                return mix(rearrange(pattern, "batch query head key -> batch head query key"), v).transpose(
                    1, 2
                )
        return attention(block, q, k, v, mask).transpose(1, 2)

    def _with_prefix(self, layer: int, k: Keys, v: Keys, dtype: torch.dtype) -> list[Keys]:
        """Groups stay unexpanded, unless the heads of one have keys or values of their own."""
        sides = [[k], [v]]
        if self.prefix is not None:
            sides = [[self.prefix.keys[layer], k], [self.prefix.values[layer], v]]
        if len({x.shape[1] for side in sides for x in side}) > 1:
            sides = [[self.per_query_head(x, 1) for x in side] for side in sides]
        return [(torch.cat(side, 2) if len(side) > 1 else side[0]).to(dtype) for side in sides]

    def _mask(self, window: int | None, like: Tensor) -> Mask:
        """One for all layers, and only where answers branch or prefixes differ in length."""
        if (key := (window, like.device, like.dtype)) not in self._masks:
            queries, keys = self.ids.shape[1], self._key_places.shape[1]
            self._masks[key] = None
            if self.branches or {*self.cuts} != {keys - queries}:
                mask = like.new_zeros(len(self.ids), 1, queries, -(-keys // _ALIGNED) * _ALIGNED)[..., :keys]
                self._masks[key] = mask.masked_fill_(self._unseen(window).to(like.device), -torch.inf)
        return self._masks[key]

    def _by_key(self, pattern: Pattern, tap: OnPattern, window: int | None) -> Pattern:
        """Show `tap` the pattern as a run of the whole prompts would have it, with key k at position k."""
        keys = self._key_places.to(pattern.device)[:, None, None].expand_as(pattern)
        longest = max(max(prompt.end, len(prompt)) for prompt in self.prompts)
        whole = tap(pattern.new_zeros(*pattern.shape[:3], longest).scatter_add(3, keys, pattern))
        unseen = self._unseen(window).to(pattern.device).transpose(1, 2)
        if not self.edits.token_by_token:  # any token of the prompt may get weight, but no other answer
            unseen = unseen & ~(self.real & (self.columns < self._ends[:, None]))[:, None, None].to(unseen)
        return whole.gather(3, keys).masked_fill(unseen, 0)

    @cached_property
    def _key_places(self) -> Int[Tensor, "batch key"]:
        before = 0 if self.prefix is None else self.prefix.keys[0].shape[2]
        order = torch.arange(before, device=self.ids.device).expand(len(self.ids), -1)
        return torch.cat([order, self.positions], 1)

    def _unseen(self, window: int | None) -> Bool[Tensor, "batch 1 query key"]:
        places, (batch, queries) = self._key_places, self.ids.shape
        order = torch.arange(queries, device=places.device)
        unseen = (order > order[:, None]).expand(batch, -1, -1)
        if self.branches:
            until = pad([[len(p)] * p.end + p.seen_until for p in self.prompts], places.device)[0]
            unseen = unseen | (self.columns[:, :, None] >= until.gather(1, self.columns)[:, None])
        if self.prefix is not None:
            padding = places[:, None, :-queries] >= upload(self.cuts, places.device)[:, None, None]
            unseen = torch.cat([padding.expand(-1, queries, -1), unseen], -1)
        if window is not None:
            unseen = unseen | (self.positions[:, :, None] - window >= places[:, None])
        return unseen[:, None]


class Packed:
    """Prompts without their padding, as rows of one token each. Only attention sees them whole.

    If they are the `starts` of longer ones, a run fills `prefix`, and ends once that is done.
    """

    def __init__(self, whole: TokenBatch, *, starts: bool = True) -> None:
        self._starts = starts
        self.whole, self.anatomy, self.edits = whole, whole.anatomy, whole.edits
        self.per_query_head, self._shape = whole.per_query_head, whole.ids.shape
        self._owners = [row for row, prompt in enumerate(whole.prompts) for _ in prompt]
        real = [row * self._shape[1] + at for row, own in enumerate(whole.prompts) for at in range(len(own))]
        self._real = None if len(real) == whole.ids.numel() else upload(real, whole.ids.device)
        self.ids, self.positions = self.pack(whole.ids), self.pack(whole.positions)
        self.prefix = Prefix([], [], [len(prompt) for prompt in whole.prompts])

    def pack(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, 1)
        return (rows if self._real is None else rows[self._real.to(x.device)])[:, None]

    def spread(self, x: Tensor) -> Tensor:
        rows = x[:, 0]
        if self._real is not None:
            padded = rows.new_zeros(self._shape.numel(), *rows.shape[1:])
            rows = padded.index_copy_(0, self._real.to(x.device), rows)
        return rows.unflatten(0, self._shape)

    def attend(
        self, layer: int, q: Heads, k: Heads, v: Heads, tap: OnPattern, show: OnPattern | None
    ) -> Heads:
        q, k, v = map(self.spread, (q, k, v))
        if self._starts:
            block = self.anatomy.blocks[layer]
            self.prefix.keys.append(self.whole.position(k, block.k_norm, block.rotary))
            self.prefix.values.append(_heads_first(v))
            if layer + 1 == self.anatomy.layers:
                raise Enough
        edited = (layer, PATTERN) in self.edits.points
        return self.pack(
            self.whole.attend(layer, q, k, v, lambda x: self.spread(tap(self.pack(x))) if edited else x, show)
        )

    @cached_property
    def edited(self) -> Edited:
        prompts = [self.whole.prompts[row] for row in self._owners]
        ends, structural = upload([p.end for p in prompts], self.ids.device), self.whole.place.structural
        place = Place(self.positions, ends, self.ids, self.pack(structural), [p.row for p in prompts])
        return replace(self.whole.edited, place=place)


def pad(rows: Prompts, device: torch.device) -> tuple[Int[Tensor, "batch position"], Int[Tensor, " batch"]]:
    """Token ids padded on the right with zeros, and each row's length."""
    longest = max(map(len, rows))
    ids = upload([[*row, *[0] * (longest - len(row))] for row in rows], device, torch.long)
    return ids, upload([len(row) for row in rows], device)


def real_tokens(
    ids: Int[Tensor, "batch position"], lengths: Int[Tensor, " batch"]
) -> Int[Tensor, "batch position"]:
    """The attention mask of what `pad` returns."""
    return (torch.arange(ids.shape[1], device=ids.device) < lengths[:, None]).long()


def readout_index(
    prompts: Sequence[EncodedPrompt], width: int, device: torch.device, cuts: Sequence[int] = ()
) -> Int[Tensor, " readout"]:
    """The read-out positions within a flattened batch. Unlike a mask, these do not wait for the device."""
    starts = [row * width - cut for row, cut in enumerate(cuts or [0] * len(prompts))]
    places = [start + at for start, prompt in zip(starts, prompts, strict=True) for at in prompt.readout]
    return upload(places, device, torch.long)


def _heads_first(x: Heads) -> Float[Tensor, "batch head position d_head"]:
    return rearrange(x, "batch position head d_head -> batch head position d_head")
