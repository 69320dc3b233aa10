"""The exact split of each gate's resting pre-activation, who writes the mean, and how two corpora differ.

With b the mean of the gate's input and beta the bias of the norm before it:

    resting = w . (b - beta) + w . beta + bias = carried + norm_bias + bias
    coupling = w . b = carried + norm_bias

Inside an edit of the pre-activations themselves, what it adds on average is one more term, `edit`.

The stream is a sum of writes, so its mean is the sum of their means, and the shares add up to one.
What an edit adds to the stream is one more writer.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float

from workbench.gates.survey import Survey
from workbench.models.anatomy import wide
from workbench.models.points import PRE, RESID_PRE, SUMS
from workbench.results.bootstrap import FEWEST_GROUPS, Bootstrap, Draws
from workbench.results.intervals import ANY, CORRELATION, POSITIVE, SHARE, Bounds, within
from workbench.runtime.kernels import linear


def columns(bootstrap: Bootstrap, name: str, values: Draws, bounds: Bounds = ANY) -> dict[str, float]:
    return bootstrap.estimate(values, bounds).cells(name)


def ratio_columns(
    bootstrap: Bootstrap, name: str, top: Draws, bottom: Draws, bounds: Bounds = ANY
) -> dict[str, float]:
    """`top / |bottom|`."""
    return within(bootstrap.ratio(top, np.copysign(1, bottom[0]) * bottom), bounds).cells(name)


def divide(top: np.ndarray, bottom: np.ndarray | float) -> np.ndarray:
    """NaN, and no warning, where `bottom` is zero."""
    return top / np.where(bottom == 0, np.nan, bottom)


def cosine(a: Float[np.ndarray, "*rows size"], b: Float[np.ndarray, "*others size"]) -> np.ndarray:
    return divide((a * b).sum(-1), np.sqrt((a * a).sum(-1) * (b * b).sum(-1)))


def spearman(a: Float[np.ndarray, "*rows gate"], b: Float[np.ndarray, "*others gate"]) -> np.ndarray:
    """Spearman's correlation along the last axis; NaN where either side is constant."""
    from scipy.stats import rankdata

    middle = (a.shape[-1] + 1) / 2
    return cosine(rankdata(a, axis=-1) - middle, rankdata(b, axis=-1) - middle)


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
        bias = self.survey.anatomy.blocks[self.layer].mlp.gate.bias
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
        cells = partial(columns, self.bootstrap)
        mean = self.survey.mean
        size = np.abs(self.coupling)
        carried = self.coupling - self.norm_bias
        return {
            "layer": self.layer,
            **cells("median_coupling", np.median(self.coupling, 1)),
            "median_bias": np.median(self.bias),
            **cells("median_resting", np.median(self.resting, 1)),
            **cells("reference_dominant", (size > np.abs(self.bias)).mean(1), SHARE),
            **cells("ratio", divide(np.median(size, 1), np.median(np.abs(self.bias))), (0, np.inf)),
            **cells("spearman", spearman(self.resting, self.duty), CORRELATION),
            **cells("mean_duty", self.duty.mean(1), SHARE),
            **cells("median_carried", np.median(carried, 1)),
            "median_norm_bias": np.median(self.norm_bias),
            **cells(
                "carried_dominant", (np.abs(carried) > np.abs(self.norm_bias + self.bias)).mean(1), SHARE
            ),
            **cells("held_off", (self.resting < 0).mean(1), SHARE),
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
        weight = wide(self.survey.anatomy.blocks[self.layer].mlp.gate.weight)
        return to_numpy(linear(torch.as_tensor(inputs).to(weight), weight))


def to_numpy(values: torch.Tensor) -> np.ndarray:
    return values.detach().cpu().double().numpy()


def writer_table(survey: Survey, bootstrap: Bootstrap) -> pd.DataFrame:
    """A row for each layer and each writer before it. Intervals hold the direction fixed."""
    layers = survey.settings.layers
    means = np.array([survey.mean("stream", layer) for layer in layers])
    units = divide(means, np.linalg.norm(means, axis=1, keepdims=True))
    names, kinds, starts, along, norms = map(np.array, zip(*_writes(survey, units), strict=True))
    tables = []
    for index, layer in enumerate(layers):
        before = starts <= layer
        amounts = bootstrap.means(along[before, :, index].T, survey.counts)
        length = bootstrap.means(survey.grouped("stream", layer) @ units[index], survey.counts)
        shares = amounts / length[:, None]
        half = bootstrap.margin(shares)
        table = {
            "layer": layer,
            "writer": names[before],
            "kind": kinds[before],
            "share": shares[0],
            "share_low": shares[0] - half,
            "share_high": shares[0] + half,
            "cosine": divide(amounts[0], norms[before]),
        }
        tables.append(pd.DataFrame(table).sort_values("share", ascending=False, kind="stable"))
    return pd.concat(tables, ignore_index=True)


def _writes(
    survey: Survey, units: Float[np.ndarray, "target width"]
) -> Iterator[tuple[str, str, int, Float[np.ndarray, "group target"], float]]:
    """Each writer's name, kind, first layer reached, sums along `units`, and the norm of its mean."""
    anatomy, counts = survey.anatomy, survey.counts

    def measure(sums: np.ndarray) -> tuple[np.ndarray, float]:
        return sums @ units.T, float(np.linalg.norm(sums.sum(0)) / counts.sum())

    embedded = survey.grouped("stream", 0)
    for layer, kind in (point for point in survey.edited if point[1] in SUMS):
        added, start = survey.grouped(kind, layer), layer + (kind != RESID_PRE)
        yield f"edit at blocks.{layer}.{kind}", "edit", start, *measure(added)
        embedded = embedded if start else embedded - added
    if anatomy.learned_positions is not None:
        yield "positions", "embedding", 0, *measure(survey.grouped("positions", 0))
        embedded = embedded - survey.grouped("positions", 0)
    yield "tokens", "embedding", 0, *measure(embedded)
    for layer, block in enumerate(anatomy.blocks[: max(survey.settings.layers)]):
        z = np.split(survey.grouped("z", layer), anatomy.heads, axis=1)
        for head, weight in enumerate(to_numpy(block.head_weights(anatomy.heads))):
            norm = float(np.linalg.norm(z[head].sum(0) @ weight) / counts.sum())
            yield f"a{layer}.h{head}", "head", layer + 1, z[head] @ (weight @ units.T), norm
        if block.o.bias is not None:
            bias = np.outer(counts, to_numpy(block.o.bias))
            yield f"a{layer}.bias", "attention bias", layer + 1, *measure(bias)
        yield f"m{layer}", "mlp", layer + 1, *measure(survey.grouped("mlp", layer))


def shift_summary(first: LayerGates, second: LayerGates) -> dict[str, float]:
    """`*_chance` is what samples of these sizes pass one time in twenty when there is no real shift."""
    fewer = min(first.bootstrap, second.bootstrap, key=lambda bootstrap: bootstrap.groups)
    a, b = (
        side.bootstrap.means(side.survey.grouped("stream", side.layer), side.survey.counts)
        for side in (first, second)
    )
    moved = second.resting - first.resting
    size = np.median(np.abs(moved), 1)
    middle = (a[0] + b[0]) / 2
    nulls = cosine(middle + a - a[0], middle + b - b[0]), np.median(np.abs(moved - moved[0]), 1)
    chance = (np.percentile(nulls[0][1:], 5), np.percentile(nulls[1][1:], 95))
    return {
        "layer": first.layer,
        **columns(fewer, "cosine", cosine(a, b), CORRELATION),
        "cosine_chance": chance[0] if fewer.groups >= FEWEST_GROUPS else np.nan,
        **columns(
            fewer, "norm_ratio", divide(np.linalg.norm(b, axis=1), np.linalg.norm(a, axis=1)), POSITIVE
        ),
        **columns(fewer, "median_shift", np.median(moved, 1)),
        **columns(fewer, "typical_shift", size, POSITIVE),
        "typical_shift_chance": chance[1] if fewer.groups >= FEWEST_GROUPS else np.nan,
        **columns(fewer, "resting_spearman", spearman(first.resting, second.resting), CORRELATION),
        **columns(fewer, "duty_shift", second.duty.mean(1) - first.duty.mean(1)),
    }
