"""The normalisation that an SAE trains under, and its folding into the weights afterwards."""

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from workbench.errors import WorkbenchError


@dataclass(frozen=True, eq=False)
class Scaling:
    """x = (h - mean) / spread, for the rows of h whose norm is within `limit`."""

    mean: Float[Tensor, " width"]
    spread: Float[Tensor, " width"]
    limit: Float[Tensor, ""]

    def __call__(self, h: Float[Tensor, "rows width"]) -> Float[Tensor, "kept width"]:
        return (h[~is_outlier(h, self.limit)] - self.mean) / self.spread

    def masked(
        self, h: Float[Tensor, "rows width"]
    ) -> tuple[Float[Tensor, "rows width"], Bool[Tensor, " rows"]]:
        """Every row, with outliers as zeros, and which are kept. Dropping rows would make the host wait."""
        outlying = is_outlier(h, self.limit)
        return (h - self.mean).div_(self.spread).masked_fill_(outlying[:, None], 0), ~outlying

    def fold(self, config: dict[str, Any], weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """The weights of an SAE that does to raw activations what this one does to normalised ones.

        Decoder rows come out with unit norm, so that an atom's activation is the length of its share of h.
        Only a TopK SAE under a spread that differs by unit cannot: other norms would change which atoms win.
        """
        mean, spread = self.mean.cpu().double(), self.spread.cpu().double()
        raw = {name: value.detach().cpu().double() for name, value in weights.items()}
        raw["W_enc"] = raw["W_enc"] / spread[:, None]
        raw["W_dec"] = raw["W_dec"] * spread
        raw["b_dec"] = raw["b_dec"] * spread + mean
        norms = raw["W_dec"].norm(dim=1).clamp_min(1e-30)
        if config["architecture"] == "topk":
            norms = norms.mean().expand(len(norms))
        raw["W_dec"] = raw["W_dec"] / norms[:, None]
        for name in raw.keys() & {"W_enc", "b_enc", "b_gate", "b_mag", "threshold"}:
            raw[name] = raw[name] * norms
        return {name: value.float().contiguous() for name, value in raw.items()}


def norm_limit(sample: Float[Tensor, "rows width"], ratio: float | None) -> Float[Tensor, ""]:
    """`ratio` times the median norm of the rows that are not zero; infinite for None."""
    norms = sample.norm(dim=1)
    if ratio is None or not (norms > 0).any():
        return norms.new_tensor(torch.inf)
    return ratio * norms[norms > 0].median()


def is_outlier(h: Float[Tensor, "rows width"], limit: Float[Tensor, ""]) -> Bool[Tensor, " rows"]:
    """Rows that are finite but huge. A row that is not finite is a fault to report, not to filter."""
    norms = h.norm(dim=1)
    return (norms > limit) & norms.isfinite()


def estimate_scaling(sample: Float[Tensor, "rows width"], normalize: str, ratio: float | None) -> Scaling:
    """The scaling that gives `sample`, less its outliers, a mean of zero and a mean square of one."""
    if not sample.isfinite().all():
        raise WorkbenchError(
            "The activations hold NaN or infinite values. Capture them again with the model in float32."
        )
    limit = norm_limit(sample, ratio)
    variance, mean = torch.var_mean(sample[~is_outlier(sample, limit)], dim=0, correction=0)
    if not variance.sum() > 0:
        raise WorkbenchError("The activations do not vary, so there is nothing to learn. Check the site.")
    pooled = variance.mean().expand(len(variance))
    if normalize == "standardize":
        pooled = variance.clamp_min(1e-8 * variance.mean())  # a constant unit must not divide by zero
    return Scaling(mean, pooled.sqrt(), limit)
