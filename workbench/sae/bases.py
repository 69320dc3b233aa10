"""What an atom is compared with: random atoms like it, and the principal and independent components."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

import torch
from jaxtyping import Float
from torch import Tensor

from workbench.errors import WorkbenchError, check_count, warn

COMPONENTS = 64


class Basis(Protocol):
    """Directions with coefficients: the share of direction k in h is `encode(h)[k] * directions[k]`."""

    @property
    def directions(self) -> Float[Tensor, "atoms width"]: ...

    def encode(self, h: Float[Tensor, "*rows width"]) -> Float[Tensor, "*rows atoms"]: ...


@dataclass(frozen=True, eq=False)
class Components:
    """A linear basis. Its coordinates are taken about the mean, so to ablate one is to set it to its mean."""

    mean: Float[Tensor, " width"]
    filters: Float[Tensor, "atoms width"]
    directions: Float[Tensor, "atoms width"]

    def encode(self, h: Float[Tensor, "*rows width"]) -> Float[Tensor, "*rows atoms"]:
        return (h.to(self.mean) - self.mean) @ self.filters.T


def pca(h: Float[Tensor, "rows width"], components: int | None = None) -> Components:
    """The principal components of `h`, largest first; never more than its rank."""
    if components is not None:
        check_count("components", components)
    if h.ndim != 2 or len(h) < 2 or not h.isfinite().all():
        raise WorkbenchError(f"Components need two or more finite [rows, width] activations, not {h.shape}.")
    rows = h.detach().cpu().double()
    mean = rows.mean(0)
    centred = rows - mean
    variances, axes = torch.linalg.eigh(centred.T @ centred / len(rows))
    # Variance below the rounding error of float32 activations is not there.
    rank = int((variances > 1e-13 * rows.square().sum(1).mean()).sum())
    if rank == 0:
        raise WorkbenchError("These activations do not vary, so they have no components.")
    directions = axes.T.flip(0)[: min(rank, components or rank)]
    directions = directions * directions.gather(1, directions.abs().argmax(1, keepdim=True)).sign()
    directions = directions.float().to(h.device)
    return Components(mean.float().to(h.device), directions, directions)


def ica(h: Float[Tensor, "rows width"], components: int | None = None, *, seed: int = 0) -> Components:
    """Independent components of `h` by FastICA, within its leading principal components (64 by default)."""
    from sklearn.decomposition import FastICA
    from sklearn.exceptions import ConvergenceWarning

    principal = pca(h, COMPONENTS if components is None else components)
    fit = FastICA(whiten="unit-variance", whiten_solver="svd", random_state=seed, max_iter=400, tol=1e-3)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        fit.fit(principal.encode(h.detach()).cpu().double().numpy())
    if fit.n_iter_ >= fit.max_iter:
        warn("ICA did not converge: its components are a valid basis, but may not be the most independent.")
    filters = torch.from_numpy(fit.components_).to(principal.mean) @ principal.filters
    directions = torch.from_numpy(fit.mixing_.T).to(principal.mean) @ principal.directions
    norms = directions.norm(dim=1, keepdim=True)
    return Components(principal.mean, filters * norms, directions / norms)


def control_bases(h: Tensor, rows: int, seed: int, device: torch.device | None = None) -> dict[str, Basis]:
    """The leading principal components of some `rows` of `h`, and the independent components within them."""
    sample = h[torch.randperm(len(h), generator=torch.Generator().manual_seed(seed))[:rows]].to(device)
    return {"pca": pca(sample, COMPONENTS), "ica": ica(sample, COMPONENTS, seed=seed)}


def draw_matches(
    activity: Float[Tensor, " atoms"],
    norms: Float[Tensor, " atoms"],
    atom: int,
    count: int,
    exclude: Iterable[int],
    generator: torch.Generator,
) -> list[int]:
    """Random live atoms that resemble `atom` in mean activation and decoder norm.

    They are drawn from the `2 * count` nearest on a log scale. Fewer come back where fewer are live.
    """
    check_count("count", count)
    traits = torch.stack([activity.cpu(), norms.cpu()], 1).double()
    eligible = (traits > 0).all(1)
    eligible[[atom, *exclude]] = False
    logs = traits.clamp_min(1e-30).log()
    candidates = eligible.nonzero()[:, 0]
    nearest = candidates[(logs[candidates] - logs[atom]).norm(dim=1).argsort(stable=True)[: 2 * count]]
    return nearest[torch.randperm(len(nearest), generator=generator)[:count]].tolist()
