"""The sparse TopK training step.

The loss is SAELens's: the squared error summed over the width, plus an auxiliary loss in which dead latents
predict the error that the live ones leave. Only the encoder product is dense. A code stays a pair of
(values, indices), and the gradients are written out by hand so that they stay sparse too.
No shape depends on a value, so the host never waits for a GPU.
"""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from workbench.runtime.kernels import linear

# Pre-activations are formed this many at a time: few enough to stay in a CPU's cache, or to fill a GPU.
_CPU_BLOCK, _GPU_BLOCK = 1 << 22, 1 << 28
_GROUP = 16


def block_size(device: torch.device) -> int:
    return _CPU_BLOCK if device.type == "cpu" else _GPU_BLOCK


def top_k(
    scores: Float[Tensor, "rows latents"], k: int
) -> tuple[Float[Tensor, "rows k"], Int[Tensor, "rows k"]]:
    """`scores.topk(k)`, unsorted. The k largest entries lie in the k groups with the largest maxima."""
    rows, latents = scores.shape
    groups = latents // _GROUP
    if latents % _GROUP or groups < 4 * k:
        values, indices = scores.topk(k, sorted=False)
        return values, indices
    grouped = scores.view(rows, _GROUP, groups)
    best = grouped.amax(1).topk(k, sorted=False).indices
    finalists = grouped.gather(2, best[:, None].expand(rows, _GROUP, k))
    values, place = finalists.flatten(1).topk(k, sorted=False)
    return values, place // k * groups + best.gather(1, place % k)


@dataclass(frozen=True)
class Losses:
    """What one batch cost, and how many of its rows each latent fired on."""

    error: Float[Tensor, ""]
    auxiliary: Float[Tensor, ""]
    fired: Int[Tensor, " latents"]


class SparseTopK(torch.nn.Module):
    """A TopK autoencoder that fills in its own gradients. Both matrices hold one latent a row.

    If it `transcodes`, each row that it learns from is an input followed by the target for it.
    """

    def __init__(
        self, width: int, latents: int, k: int, generator: torch.Generator, transcodes: bool = False
    ) -> None:
        super().__init__()
        self.k, self.transcodes = k, transcodes
        directions = normalize(torch.randn(latents, width, generator=generator), dim=1)
        # The encoder starts as the decoder, shrunk so that k overlapping atoms do not overshoot the input.
        self.encoder = torch.nn.Parameter(directions / (1 + 8 * k / width), requires_grad=False)
        self.decoder = torch.nn.Parameter(directions, requires_grad=False)
        self.b_enc = torch.nn.Parameter(torch.zeros(latents), requires_grad=False)
        self.b_dec = torch.nn.Parameter(torch.zeros(width), requires_grad=False)

    def backward(
        self,
        x: Float[Tensor, "rows width"],
        dead: Int[Tensor, " dead"],
        *,
        shares: Float[Tensor, " rows"] | None = None,
        truly_dead: Bool[Tensor, " dead"] | None = None,
        autocast: bool = False,
    ) -> Losses:
        """Set `.grad` of every weight to the gradient of the loss on `x`.

        `shares` weigh the rows, by default as in a mean. `truly_dead` picks among `dead`, for a caller that
        knows only which latents may be. `autocast` takes the dense products in bfloat16.
        """
        shares = x.new_full((len(x), 1), 1 / len(x)) if shares is None else shares[:, None]
        narrow = partial(torch.autocast, x.device.type, torch.bfloat16) if autocast else nullcontext
        centred = wanted = x[:, -len(self.b_dec) :] - self.b_dec
        if self.transcodes:
            centred = x[:, : len(self.b_dec)].contiguous()
        with narrow():
            values, indices, dead_scores = self._encode(centred, dead)
        values = values.to(x.dtype) * (shares > 0)
        with torch.enable_grad():
            leaf = values.detach().requires_grad_()
            decoded = embedding_bag(indices, self.decoder, per_sample_weights=leaf, mode="sum")
        error = decoded.detach() - wanted
        d_decoded = error * (2 * shares)
        d_values = torch.autograd.grad(decoded, leaf, d_decoded)[0] * (values > 0)

        # Sorted by latent, the rows that chose a latent form one bag, whose sum is that latent's gradient.
        latent, order = indices.flatten().sort(stable=True)
        starts = torch.searchsorted(latent, torch.arange(len(self.decoder), device=x.device))
        rows = order // self.k

        def summed(table: Tensor, weights: Tensor) -> Tensor:
            return embedding_bag(rows, table, starts, per_sample_weights=weights.flatten()[order], mode="sum")

        d_decoder, d_encoder = summed(d_decoded, values), summed(centred, d_values)
        ones = x.new_ones(len(x), 1)
        d_b_enc, fired = summed(ones, d_values)[:, 0], summed(ones, (values > 0).to(x.dtype))[:, 0]

        auxiliary = x.new_zeros(())
        if len(dead):
            with narrow():
                auxiliary, d_scores, d_directions = self._auxiliary(
                    dead_scores, dead, truly_dead, error, shares
                )
                d_filters = linear(d_scores.T, centred)
            d_decoder.index_add_(0, dead, d_directions.to(x.dtype))
            d_encoder.index_add_(0, dead, d_filters.to(x.dtype))
            d_b_enc.index_add_(0, dead, d_scores.sum(0, dtype=x.dtype))

        self.decoder.grad, self.encoder.grad, self.b_enc.grad = d_decoder, d_encoder, d_b_enc
        self.b_dec.grad = d_decoded.sum(0) - (0 if self.transcodes else d_b_enc @ self.encoder)
        return Losses(_mean_square(error, shares), auxiliary, fired.long())

    def _encode(self, centred: Tensor, dead: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The code's values and indices, and the pre-activations of the dead latents."""
        parts = []
        for rows in centred.split(max(256, block_size(centred.device) // len(self.encoder))):
            scores = linear(rows, self.encoder.T, self.b_enc)
            parts.append((*top_k(scores, self.k), scores.gather(1, dead.expand(len(rows), -1))))
        values, indices, dead_scores = (torch.cat(part) for part in zip(*parts, strict=True))
        return values.relu_(), indices, dead_scores

    def _auxiliary(
        self, scores: Tensor, dead: Tensor, truly_dead: Tensor | None, error: Tensor, shares: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The auxiliary loss, and its gradients at the dead latents' pre-activations and directions.

        Each row uses up to width / 2 dead latents. With so many, a dense product over the dead ones alone is
        faster than a sparse one. The error is a fixed target: no gradient flows through it.
        """
        wanted = max(1, error.shape[1] // 2)
        count = error.new_full((), len(dead)) if truly_dead is None else truly_dead.sum().to(error.dtype)
        shares = shares * (count / wanted).clamp(max=1)
        chosen = torch.ones_like(scores)
        if len(dead) > wanted:
            rivals = scores if truly_dead is None else scores.masked_fill(~truly_dead, -torch.inf)
            chosen.zero_().scatter_(1, rivals.topk(wanted, sorted=False).indices, 1.0)
        if truly_dead is not None:
            chosen *= truly_dead
        code, directions = scores * chosen, self.decoder[dead]
        miss = linear(code, directions) + error
        d_miss = miss * (2 * shares)
        d_scores = linear(d_miss, directions.T) * chosen
        return _mean_square(miss, shares), d_scores, linear(code.T, d_miss)

    def update(self, optimizer: torch.optim.Optimizer) -> None:
        """Take one step that keeps every decoder row on the unit sphere."""
        gradient = self.decoder.grad
        assert gradient is not None
        along = torch.einsum("ld,ld->l", gradient, self.decoder)
        gradient.addcmul_(self.decoder, along[:, None], value=-1)
        torch.nn.utils.clip_grad_norm_(self.parameters(), 1.0)
        optimizer.step()
        self.decoder.div_(self.decoder.norm(dim=1, keepdim=True))


def _mean_square(x: Float[Tensor, "rows width"], shares: Float[Tensor, "rows 1"]) -> Float[Tensor, ""]:
    return (x.square().sum(1, keepdim=True) * shares).sum()
