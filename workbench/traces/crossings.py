"""Which gates the clean prompts push across their threshold, and whether they do so on held-out pairs.

A gate is on where its pre-activation is above zero. A pair's crossing is +1 if the gate is on at more
positions of the clean prompt than of the corrupted one, -1 if at fewer, and 0 otherwise.
"""

from dataclasses import astuple, dataclass
from functools import partial

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from scipy.special import bdtrc
from torch import Tensor

from workbench.edges.engine.batches import PairBatch
from workbench.errors import WorkbenchError
from workbench.models.anatomy import Anatomy, wide
from workbench.models.forward import run
from workbench.models.points import BEFORE, POST, PRE, UP
from workbench.results.intervals import Estimate, codings, contrast_interval
from workbench.runtime.kernels import upload
from workbench.traces.routes import mean_slope
from workbench.traces.setup import Key, Selection, Values, with_controls
from workbench.traces.tables import WHOLE, Parts, mean_of

Gates = Float[Tensor, "batch position gate"]


@dataclass(frozen=True)
class Choice:
    """Gates, numbered through the searched layers, each with the side on which it was chosen."""

    selection: Selection
    layers: Int[np.ndarray, " member"]
    gates: Int[np.ndarray, " member"]  # within their layers
    sides: np.ndarray
    rates: Float[np.ndarray, "set member"]  # on that side's fitting pairs: the chosen, then each random set


@dataclass(frozen=True)
class _Hold:
    """The gates of one set that lie in one layer, with their corrupted pre-activations."""

    members: Int[Tensor, " held"]
    gates: Int[Tensor, " held"]
    values: Float[Tensor, "batch position held"]

    def __call__(self, shares: Tensor, pre: Gates) -> Gates:
        moved = pre[..., self.gates].lerp(self.values, shares.to(pre)[:, None, self.members])
        return pre.index_copy(-1, self.gates, moved)


class Crossings:
    def __init__(self, anatomy: Anatomy, layers: tuple[int, ...], fit_sides: np.ndarray, count: int) -> None:
        self.anatomy, self.layers, self.count = anatomy, layers, count
        self.width = anatomy.blocks[0].mlp.gate.weight.shape[1]
        if count > (most := len(layers) * self.width // 2):
            raise WorkbenchError(
                f"n_gates={count} leaves too few for the random control. Choose at most {most}."
            )
        self.sides, self._fit_sides = np.unique(fit_sides, return_inverse=True)
        kinds = [PRE] if anatomy.blocks[0].mlp.up is None else [PRE, UP]
        self._points = [(layer, kind) for layer in layers for kind in kinds]
        edited = [layer for layer in layers if (layer, POST) in anatomy.edits().points]
        self._points += [(layer, kind) for layer in edited for kind in (BEFORE + POST, POST)]
        self._reach = {n: wide(anatomy.blocks[n].mlp.down.weight).square().sum(1) for n in layers}

    def survey(self, batch: PairBatch) -> dict[Key, Tensor]:
        """For each layer, every gate's crossings on each side, and the squared length of what it changes."""
        found, members = {}, self._fit_sides[batch.rows, None] == np.arange(len(self.sides))
        for layer in self.layers:
            block, (clean, other) = self.anatomy.blocks[layer], self._gates(batch, layer)
            change = wide(block.mlp.activation(other)) - block.mlp.activation(clean)
            if block.mlp.up is not None:
                change = change * batch.clean.seen[layer, UP]
            if (before := batch.clean.seen.get((layer, BEFORE + POST))) is not None:  # what its edits let by
                change = batch.tokens.edited((layer, POST), before + change) - batch.clean.seen[layer, POST]
            real = batch.tokens.real[..., None].to(change.device)
            found[f"m{layer}", "energy"] = (change * real).square().sum(1) * self._reach[layer]
            crossings = _crossings(batch, clean, other)[:, None]
            found[f"m{layer}", "rate"] = upload(members[..., None], crossings.device) * crossings
        return found

    def choose(self, fitted: Values, draws: int, rng: np.random.Generator) -> Choice:
        """The sides take turns to pick the gate that crosses most often for them and not for the others.

        Pooling would cancel a gate that one side turns on and another off. And a gate that all sides move
        alike tells their words from the counterfactual ones, which has nothing to do with the side.
        """
        energy, rates = (
            np.concatenate([fitted[f"m{n}", name] for n in self.layers], -1) for name in ("energy", "rate")
        )
        total, sizes = len(self._fit_sides), np.bincount(self._fit_sides)[:, None]
        sums = np.rint(rates * total)
        rates, others = sums / sizes, (sums.sum(0) - sums) / np.maximum(total - sizes, 1)
        scores = np.abs(rates) - np.maximum(np.sign(rates) * others, 0)
        rankings = [np.lexsort((-energy, -score))[: self.count] for score in scores]
        queues = [list(ranking[score[ranking] > 0]) for ranking, score in zip(rankings, scores, strict=True)]
        picked: dict[int, int] = {}
        while any(queues):
            for side, queue in enumerate(queues):
                while queue and queue[0] in picked:
                    queue.pop(0)
                if queue:
                    picked[queue.pop(0)] = side
        gates, sides = np.array(list(picked.items())[: self.count], dtype=np.int64).reshape(-1, 2).T
        layers = np.repeat(self.layers, self.width)
        selection = with_controls(gates, energy, draws, rng, layers)
        return Choice(
            selection, layers[gates], gates % self.width, self.sides[sides], rates[sides, selection.sets]
        )

    def check(self, choice: Choice, steps: int, batch: PairBatch) -> dict[Key, Tensor]:
        """For the chosen set and then each random one: the crossings, and the effect of setting it back."""
        batch.watch(self._points)
        sets, intact = choice.selection.sets, batch.measure(batch.clean.end)
        crossings = intact.new_zeros(len(intact), sets.size)
        holds: list[dict[int, _Hold]] = [{} for _ in sets]
        for number in np.unique(sets // self.width):
            layer, here = self.layers[number], sets // self.width == number
            clean, other = self._gates(batch, layer)
            own = _crossings(batch, clean, other).to(crossings)
            places, gates = (upload(x, own.device) for x in (np.flatnonzero(here), sets[here] % self.width))
            crossings.index_copy_(1, places, own[:, gates])
            for held, members, inside in zip(holds, sets, here, strict=True):
                index = upload(members[inside] % self.width, other.device)
                held[layer] = _Hold(upload(np.flatnonzero(inside), other.device), index, other[..., index])
        fully = intact.new_ones(len(intact), sets.shape[1])
        values = [self._metric(batch, held, fully) for held in holds]
        return {
            ("gates", "gap"): intact - batch.measure(batch.corrupted.end),
            ("gates", "set"): intact[:, None] - torch.stack(values, 1),
            ("gates", "each"): mean_slope(partial(self._metric, batch, holds[0]), fully, steps)
            if sets.size
            else fully,
            ("gates", "crossings"): crossings.unflatten(1, sets.shape),
        }

    def parts(self, found: Values) -> Parts:
        own, random = found["gates", "set"][:, 0], found["gates", "set"][:, 1:]
        return {
            WHOLE: found["gates", "gap"],
            "set": own,
            "random set": random,
            "advantage": own[:, None] - random,
        }

    def _metric(
        self, batch: PairBatch, holds: dict[int, _Hold], shares: Float[Tensor, "batch member"]
    ) -> Float[Tensor, " batch"]:
        """The metric when each gate of a set goes this share of the way to its corrupted value."""

        def tap(layer: int, kind: str, x: Tensor) -> Tensor:
            return holds[layer](shares, x) if kind == PRE and layer in holds else x

        return batch.measure(batch.tokens.read(run(batch.tokens, tap)))

    def _gates(self, batch: PairBatch, layer: int) -> tuple[Gates, Gates]:
        clean, other = batch.watch(self._points)
        return clean[layer, PRE], other[layer, PRE]


def _crossings(batch: PairBatch, clean: Gates, other: Gates) -> Float[Tensor, "batch gate"]:
    real = batch.tokens.real[..., None].to(clean.device)
    return (((clean > 0) & real).sum(1) - ((other > 0) & real).sum(1)).sign().float()


_UNKNOWN = Estimate(np.nan, np.nan, np.nan)
_COLUMNS = ["rate", "low", "high", "p", "other_sides", "contrast", "contrast_low", "contrast_high"]


def confirm(
    choice: Choice, crossings: Float[np.ndarray, "pair set member"], groups: np.ndarray, sides: np.ndarray
) -> tuple[pd.DataFrame, dict[str, Estimate]]:
    """A row for each chosen gate, and the mean rates of the chosen and of the random gates."""
    # Each gate, random ones too, counts in the direction that it took on the fitting pairs.
    forward = crossings * np.where(choice.rates < 0, -1, 1)
    own = sides[:, None] == choice.sides
    rows = [
        (
            *astuple(_rate(values[kept], groups[kept])),
            min(1.0, len(choice.gates) * _sign_test(values[kept], groups[kept])),
            _rate(values[~kept], groups[~kept]).value,
            *astuple(contrast_interval(values, kept, groups)),
        )
        for values, kept in zip(forward[:, 0].T, own.T, strict=True)
    ]
    table = pd.DataFrame(
        {
            "layer": choice.layers,
            "gate": choice.gates,
            "side": choice.sides.astype(object),
            "turned": np.where(choice.rates[0] > 0, "on", "off").astype(object),
            "fit": np.abs(choice.rates[0]),
        }
    ).join(pd.DataFrame(rows, columns=_COLUMNS, dtype=float))
    table["confirmed"] = (table["p"] < 0.05) & (own.all(0) | (table["contrast_low"] > 0))

    def mean_rate(counted: Bool[np.ndarray, "pair member"], sets: int | slice) -> Estimate:
        used = counted.any(1)
        means = (forward * counted[:, None]).sum(2)[used] / counted.sum(1)[used, None]
        return _rate(means[:, sets], groups[used])

    rates = {"crossing": mean_rate(own, 0), "random crossing": mean_rate(own, slice(1, None))}
    return table, rates if own.all() else rates | {"other sides crossing": mean_rate(~own, 0)}


def _rate(values: np.ndarray, groups: np.ndarray) -> Estimate:
    if not len(values):
        return _UNKNOWN
    return Estimate(*map(float, np.clip(astuple(mean_of(values, groups)), -1, 1)))


def _sign_test(values: np.ndarray, groups: np.ndarray) -> float:
    """The chance that at least as many groups would cross this way, if either way were as likely."""
    net = np.bincount(codings(groups, len(groups))[0], values)
    forward = int((net > 0).sum())
    return float(bdtrc(forward - 1, int((net != 0).sum()), 0.5)) if forward else 1.0
