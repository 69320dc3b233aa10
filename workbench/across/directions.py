"""How much of an edge's effect runs along the mean direction at its destination."""

from dataclasses import astuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from workbench.across.passes import Key, Values
from workbench.across.routes import Channel, Route, dot
from workbench.across.tables import WHOLE, Parts
from workbench.edges.batches import Batch
from workbench.errors import WorkbenchError
from workbench.inputs.corpus_tokens import TokenizedText
from workbench.kernels import upload
from workbench.models.forward import read_points
from workbench.models.model import Model
from workbench.models.points import RESID_POST, RESID_PRE
from workbench.models.token_batch import Stream, TokenBatch
from workbench.progress import progress
from workbench.results.intervals import SHARE, ratio_interval

NULL_DIRECTIONS = 999


@torch.no_grad()
def mean_directions(
    model: Model, text: TokenizedText, layers: set[int], skip: int
) -> dict[int, Float[Tensor, " width"]]:
    """The unit mean of the stream that enters each layer, as `Gates.direction` gives it.

    The logits count as one more layer. Their direction is the mean of the final stream.
    """
    anatomy = model.anatomy
    points = {n: (n, RESID_PRE) if n < anatomy.layers else (n - 1, RESID_POST) for n in layers}
    totals: dict[int, Tensor] = {}
    with progress(None, "Mean directions", total=text.tokens, unit="token") as bar:
        for batch in text.batches():
            if (kept := batch.keep(skip=skip)).any():
                streams = read_points(TokenBatch.of(anatomy, batch.rows), points.values())
                for layer, point in points.items():
                    weights = upload(kept.ravel(), streams[point].device, streams[point].dtype)
                    totals[layer] = totals.get(layer, 0) + weights @ streams[point].flatten(0, 1)
            bar.update(int(batch.lengths.sum()))
    if not totals:
        raise WorkbenchError(
            f"No document in {text.name} has text past the {skip} tokens that are skipped (the longest has "
            f"{text.lengths.max()}). Give longer documents, or lower skip."
        )
    for total in totals.values():
        model.require_finite(total, f"The activations on {text.name}")
    return {layer: normalize(total, dim=0) for layer, total in totals.items()}


class Projections:
    """Real patches go along the mean and the first `draws` random directions. The split covers them all."""

    def __init__(
        self, routes: list[Route], means: dict[int, Tensor], draws: int, steps: int, seed: int
    ) -> None:
        self.routes, self.means, self.draws, self.steps = routes, means, draws, steps
        like = next(iter(means.values()))
        random = np.random.default_rng([seed, 1]).standard_normal((max(NULL_DIRECTIONS, draws), len(like)))
        self.random = normalize(torch.as_tensor(random).to(like), dim=1)

    def check(self, batch: Batch) -> dict[Key, Tensor]:
        found: dict[Key, Tensor] = {}
        for route in self.routes:
            channel = Channel(batch, route)
            message, slope = channel.message, channel.slope(self.steps)
            mean, random = self.means[route.layer].to(message), self.random.to(message)
            along, slopes = _component(message, mean), slope @ random.T
            values = {
                WHOLE: channel.effect(message),
                "along": dot(slope, along),
                "across": dot(slope, message - along),
                "patched": channel.effect(along),
                "rest patched": channel.effect(message - along),
                "random patched": torch.stack(
                    [channel.effect(_component(message, one)) for one in random[: self.draws]], 1
                ),
                "null": (slopes * (message @ random.T)).sum(1),
                "sized null": (slopes * (message @ mean)[..., None]).sum(1),
                "energy": dot(message, message),
                "energy along": dot(along, along),
            }
            found |= {(route.name, name): value for name, value in values.items()}
        return found


def direction_parts(found: Values, edge: str) -> Parts:
    parts = {name: found[edge, name] for name in (WHOLE, "along", "across")}
    parts["missed"] = parts[WHOLE] - parts["along"] - parts["across"]
    return parts | {name: found[edge, name] for name in ("patched", "rest patched", "random patched")}


def null_table(found: Values, routes: list[Route], groups: np.ndarray) -> pd.DataFrame:
    """For each edge, the message's squared length along the mean, and the effect beside two nulls."""
    rows = []
    for route in routes:
        edge, size = route.name, abs(found[route.name, "along"].mean())
        row = [edge, route.layer]
        row += astuple(ratio_interval(found[edge, "energy along"], found[edge, "energy"], groups, SHARE))
        for name in ("null", "sized null"):
            null = np.abs(found[edge, name].mean(0))
            row += [np.quantile(null, 0.95), (1 + (null >= size).sum()) / (1 + len(null))]
        rows.append(row)
    columns = ["energy", "energy_low", "energy_high", "random_95", "p", "sized_95", "sized_p"]
    return pd.DataFrame(rows, columns=["edge", "layer", *columns])


def _component(message: Stream, direction: Float[Tensor, " width"]) -> Stream:
    return (message @ direction)[..., None] * direction
