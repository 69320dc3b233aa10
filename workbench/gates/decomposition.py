"""The exact split of each gate's resting pre-activation, and its summary for a layer.

With b the mean of the gate's input and beta the bias of the norm before it:

    resting = w . (b - beta) + w . beta + bias = carried + norm_bias + bias
    coupling = w . b = carried + norm_bias

Inside an edit of the pre-activations themselves, what it adds on average is one more term, `edit`.
"""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float

from workbench.gates import resampling
from workbench.gates.resampling import divide, spearman
from workbench.gates.survey import Survey
from workbench.kernels import linear
from workbench.models.anatomy import wide
from workbench.models.points import PRE
from workbench.results.bootstrap import Bootstrap
from workbench.results.intervals import CORRELATION, SHARE

RANDOM_DIRECTIONS = 50
DRAWS = 100


@dataclass(frozen=True)
class LayerGates:
    """One layer's gates. Arrays with a `draw` axis hold the data's own values first."""

    survey: Survey
    layer: int
    bootstrap: Bootstrap

    @cached_property
    def coupling(self) -> Float[np.ndarray, "draw gate"]:
        sums = self._read(self.survey.grouped("normed", self.layer))
        return self.bootstrap.means(sums, self.survey.counts)

    @cached_property
    def bias(self) -> Float[np.ndarray, " gate"]:
        bias = self.survey.anatomy.blocks[self.layer].gate.bias
        return np.zeros_like(self.coupling[0]) if bias is None else to_numpy(bias)

    @cached_property
    def norm_bias(self) -> Float[np.ndarray, " gate"]:
        beta = self.survey.anatomy.blocks[self.layer].mlp_norm.bias
        return np.zeros_like(self.bias) if beta is None else self._read(to_numpy(beta)[None])[0]

    @cached_property
    def resting(self) -> Float[np.ndarray, "draw gate"]:
        return self.coupling + self.bias + (0 if self.edit is None else self.edit)

    @cached_property
    def edit(self) -> Float[np.ndarray, "draw gate"] | None:
        if (self.layer, PRE) not in self.survey.edited:
            return None
        return self.bootstrap.means(self.survey.grouped(PRE, self.layer), self.survey.counts)

    @cached_property
    def duty(self) -> Float[np.ndarray, "draw gate"]:
        # Whole counts are added before dividing, so that gates with equal counts stay tied in rank.
        weights = self.bootstrap.weights
        return weights @ self.survey.grouped("duty", self.layer) / (weights @ self.survey.counts)[:, None]

    @cached_property
    def spread(self) -> Float[np.ndarray, " gate"]:
        mean, squares = (self.survey.mean(name, self.layer) for name in ("pre", "squares"))
        return np.sqrt(np.maximum(squares - mean**2, 0))

    def table(self) -> pd.DataFrame:
        half, edited = self.bootstrap.margin(self.resting), any(kind == PRE for _, kind in self.survey.edited)
        return pd.DataFrame(
            {
                "layer": self.layer,
                "gate": np.arange(len(self.bias)),
                "carried": self.coupling[0] - self.norm_bias,
                "norm_bias": self.norm_bias,
                "bias": self.bias,
                **({"edit": 0.0 if self.edit is None else self.edit[0]} if edited else {}),
                "coupling": self.coupling[0],
                "resting": self.resting[0],
                "resting_low": self.resting[0] - half,
                "resting_high": self.resting[0] + half,
                "measured": self.survey.mean("pre", self.layer),
                "spread": self.spread,
                "duty": self.duty[0],
                "firing": self.survey.mean("firing", self.layer),
            }
        )

    def summary(self) -> dict[str, float]:
        columns, mean, size = (
            partial(resampling.columns, self.bootstrap),
            self.survey.mean,
            np.abs(self.coupling),
        )
        carried = self.coupling - self.norm_bias
        return {
            "layer": self.layer,
            **columns("median_coupling", np.median(self.coupling, 1)),
            "median_bias": np.median(self.bias),
            **columns("median_resting", np.median(self.resting, 1)),
            **columns("reference_dominant", (size > np.abs(self.bias)).mean(1), SHARE),
            **columns("ratio", divide(np.median(size, 1), np.median(np.abs(self.bias))), (0, np.inf)),
            **columns("spearman", spearman(self.resting, self.duty), CORRELATION),
            **columns("mean_duty", self.duty.mean(1), SHARE),
            **columns("median_carried", np.median(carried, 1)),
            "median_norm_bias": np.median(self.norm_bias),
            **columns(
                "carried_dominant", (np.abs(carried) > np.abs(self.norm_bias + self.bias)).mean(1), SHARE
            ),
            **columns("held_off", (self.resting < 0).mean(1), SHARE),
            "mean_firing": mean("firing", self.layer).mean(),
            "mean_fraction": np.linalg.norm(mean("stream", self.layer)) / mean("norm", self.layer)[0],
            **self._nulls(),
            "gates": len(self.bias),
        }

    def _nulls(self) -> dict[str, float]:
        """What `spearman` is for random directions, and for gates whose resting values are dealt at random.

        The second takes duty to follow resting value over spread, which is all that a high `spearman` needs.
        """
        rng = np.random.default_rng([self.survey.settings.seed, self.layer])
        mean = self.survey.mean("normed", self.layer)
        directions = rng.standard_normal((RANDOM_DIRECTIONS, len(mean)))
        directions *= np.linalg.norm(mean) / np.linalg.norm(directions, axis=1, keepdims=True)
        random = spearman(self._read(directions) + self.bias, self.duty[0])
        dealt = rng.permuted(np.tile(self.resting[0], (10, 1)), axis=1)
        return {
            "spearman_random": random.mean(),
            "spearman_random_max": np.abs(random).max(),
            "spearman_null": spearman(dealt, dealt / np.maximum(self.spread, 1e-30)).mean(),
        }

    def _read(self, inputs: Float[np.ndarray, "row width"]) -> Float[np.ndarray, "row gate"]:
        weight = wide(self.survey.anatomy.blocks[self.layer].gate.weight)
        return to_numpy(linear(torch.as_tensor(inputs).to(weight), weight))


def to_numpy(values: torch.Tensor) -> np.ndarray:
    return values.detach().cpu().double().numpy()
