"""The edits to the residual stream entering a layer. Each takes the stream x and returns the new one."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from workbench.errors import WorkbenchError
from workbench.gates.survey import GROUPS, Passage, Survey
from workbench.models.anatomy import wide
from workbench.models.edits import Place, SiteEdit
from workbench.models.given import model_to_edit
from workbench.models.hooks import Intervention, where
from workbench.models.identity import same_weights
from workbench.models.points import RESID_PRE, Site
from workbench.models.token_batch import Stream
from workbench.runtime.kernels import upload

Direction = Float[Tensor, "batch 1 width"]
DOSES = (0.0, 0.5, 1.0, 1.5, 2.0)
NOISE = 0.33  # as a share of each position's norm


@dataclass(frozen=True)
class Directions:
    """Unit vectors for a batch. Each passage has its own random ones, so intervals cover that choice too."""

    mean: Direction
    random: Direction
    shuffled: Direction
    other: Direction  # another layer's mean
    usual: Float[Tensor, "batch 1 1"]  # the mean of x . m
    signs: Float[Tensor, "batch position 1"]  # as many +1 as -1 in each passage

    @classmethod
    def of(
        cls, survey: Survey, layer: int, batch: Sequence[Passage], like: Stream, *, held_out: bool
    ) -> "Directions":
        """With `held_out`, no passage is edited along a mean that its own document went into."""

        def mean_of(source: int, passage: Passage) -> np.ndarray:
            others = np.arange(len(survey.counts)) != (passage.document % GROUPS if held_out else -1)
            return survey.grouped("stream", source)[others].sum(0) / survey.counts[others].sum()

        rows, signs = [], np.zeros((*like.shape[:2], 1))
        for row, passage in enumerate(batch):
            rng = np.random.default_rng([survey.settings.seed, layer, passage.window, 1])
            mean, other = (mean_of(source, passage) for source in (layer, other_layer(survey, layer)))
            rows.append([mean, rng.standard_normal(len(mean)), rng.permutation(mean), other])
            places = passage.kept.nonzero()[:, 0].numpy()
            signs[row, places, 0] = rng.permutation(np.resize(rng.permutation([1, -1]), len(places)))
        vectors = upload(np.array(rows), like.device, like.dtype).transpose(0, 1)[:, :, None]
        mean, random, shuffled, other = torch.nn.functional.normalize(vectors, dim=-1)
        return cls(mean, random, shuffled, other, _norm(vectors[0]), upload(signs, like.device, like.dtype))

    def amount(self, x: Stream) -> Float[Tensor, "batch position 1"]:
        return x @ self.mean.mT


@dataclass(frozen=True)
class Trial:
    test: str
    name: str
    apply: Callable[[Stream, Directions], Stream]
    size: float = np.nan


def other_layer(survey: Survey, layer: int) -> int:
    """The layer a quarter of the stack further on, or that far back where the stack ends."""
    step = max(1, survey.anatomy.layers // 4)
    return layer + step if layer + step < survey.settings.depth else max(0, layer - step)


def dose(size: float, along: str) -> Trial:
    return Trial("dose", along, lambda x, to: _dosed(x, size, to.mean, getattr(to, along)), size)


def _dosed(x: Stream, size: float, mean: Tensor, along: Tensor) -> Stream:
    return x + (size - 1) * (x @ mean.mT) * along


@dataclass(frozen=True, eq=False, kw_only=True)
class Dose(SiteEdit):
    """A dose that the model carries: the stream holds `size` times its amount of the mean direction."""

    label = "dose of the mean direction at"
    mean: Float[Tensor, "1 width"]
    size: float

    def change(self, x: Tensor, site: Site, place: Place | None) -> Tensor:
        x = wide(x)
        mean = upload(self.mean, x.device, x.dtype)
        return _dosed(x, self.size, mean, mean)


def dosed(model: Any, gates: Any, layer: int, size: float) -> Intervention:
    model = model_to_edit(model)
    if not isinstance(size, Real) or not math.isfinite(size):
        raise WorkbenchError(f"dose must be a finite number, not {size!r}.")
    if not same_weights(model, gates.provenance):
        raise WorkbenchError(
            f"These gates are of {gates.provenance['model']} in {gates.provenance['dtype']}, and this model "
            "has other weights. Decompose its own gates."
        )
    mean, skip = torch.tensor(gates.direction(layer))[None], gates.provenance["options"]["skip"]
    chosen = where(model, f"blocks.{layer}.{RESID_PRE}", skip=skip)
    return Intervention(model, Dose(mean=mean, size=float(size), **chosen))


def _replace(along: str, x: Stream, to: Directions) -> Stream:
    return x + to.amount(x) * (getattr(to, along) - to.mean)


def _shrink(x: Stream, to: Directions) -> Stream:
    """The norm that removal leaves, with the direction unchanged."""
    return torch.nn.functional.normalize(x, dim=-1) * _norm(x - to.amount(x) * to.mean)


def _level(x: Stream, to: Directions) -> Stream:
    """The same amount of the mean direction at every position."""
    return x + (to.usual - to.amount(x)) * to.mean


def _noise(along: str, x: Stream, to: Directions) -> Stream:
    return x + NOISE * _norm(x) * to.signs * getattr(to, along)


def _norm(x: Tensor) -> Tensor:
    return x.norm(dim=-1, keepdim=True)


REMOVAL = (dose(0.0, "mean"), dose(0.0, "random"))
DOSE_RESPONSE = tuple(dose(size, along) for along in ("mean", "random") for size in DOSES)
PANEL = (
    *DOSE_RESPONSE,
    Trial("direction", "shuffled", partial(_replace, "shuffled")),
    Trial("direction", "random", partial(_replace, "random")),
    Trial("direction", "other layer", partial(_replace, "other")),
    Trial("magnitude", "norm only", _shrink),
    Trial("magnitude", "constant", _level),
    Trial("noise", "mean", partial(_noise, "mean"), NOISE),
    Trial("noise", "random", partial(_noise, "random"), NOISE),
)
