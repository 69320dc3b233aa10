"""Which gates the clean prompts push across their threshold, and what setting those gates back does.

A gate is on where its pre-activation is above zero. A pair's crossing is +1 if the gate is on at more
positions of the clean prompt than of the corrupted one, -1 if at fewer, and 0 otherwise.
"""

from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from scipy.special import bdtrc
from torch import Tensor

from workbench.across.matching import Selection, with_controls
from workbench.across.routes import mlp_input
from workbench.across.setup import Halves
from workbench.across.tables import WHOLE, Parts, mean_of
from workbench.edges.batches import Batch
from workbench.errors import WorkbenchError
from workbench.models.anatomy import Anatomy, wide
from workbench.models.forward import run
from workbench.results.intervals import Estimate, group_codes

Gates = Float[Tensor, "batch position gate"]


@dataclass(frozen=True)
class Choice:
    """Gates, numbered through the searched layers, each with the side on which it was chosen."""

    selection: Selection
    sides: Int[np.ndarray, " member"]
    rates: Float[np.ndarray, "side gate"]  # the mean crossing on the fitting pairs


class Crossings:
    def __init__(self, anatomy: Anatomy, layers: tuple[int, ...], halves: Halves, count: int) -> None:
        self.anatomy, self.layers, self.halves, self.count = anatomy, layers, halves, count
        self.width = anatomy.blocks[0].gate.weight.shape[1]
        if count > (most := len(layers) * self.width // 2):
            raise WorkbenchError(
                f"gates={count} leaves too few for the random control. Choose at most {most}."
            )
        self.sides, self._fit_sides = np.unique(halves.fit_sides, return_inverse=True)
        self._reach = {n: wide(anatomy.blocks[n].down.weight).square().sum(1) for n in layers}

    def survey(self, batch: Batch) -> dict[Any, Tensor]:
        """For each layer, every gate's crossings on each side, and the squared length of what it changes."""
        sums, members = {}, np.arange(len(self.sides))[:, None] == self._fit_sides[batch.rows]
        for layer in self.layers:
            block, (clean, other) = self.anatomy.blocks[layer], self._gates(batch, layer)
            change = wide(block.activation(other)) - block.activation(clean)
            if block.up is not None:
                change = change * block.up(block.mlp_norm(mlp_input(self.anatomy, batch.clean, layer)))
            real = batch.span.real[..., None].to(change.device)
            sums["energy", layer] = (change * real).square().sum((0, 1)) * self._reach[layer]
            crossings = _crossings(batch, clean, other)
            sums["rate", layer] = torch.as_tensor(members).to(crossings) @ crossings
        return sums

    def choose(self, fitted: dict[Any, np.ndarray], draws: int, rng: np.random.Generator) -> Choice:
        """The sides take turns to pick the gate that crosses most consistently, so none cancels another."""
        energy, rates = (
            np.concatenate([fitted[name, layer] for layer in self.layers], -1) for name in ("energy", "rate")
        )
        rates = rates * len(self._fit_sides) / np.bincount(self._fit_sides)[:, None]
        rankings = [np.lexsort((-energy, -np.abs(rate)))[: self.count] for rate in rates]
        queues = [list(ranking[rate[ranking] != 0]) for ranking, rate in zip(rankings, rates, strict=True)]
        picked: dict[int, int] = {}
        while any(queues):
            for side, queue in enumerate(queues):
                while queue and queue[0] in picked:
                    queue.pop(0)
                if queue:
                    picked[queue.pop(0)] = side
        gates, sides = np.array(list(picked.items())[: self.count], dtype=np.int64).reshape(-1, 2).T
        layers = np.arange(len(energy)) // self.width
        return Choice(with_controls(gates, energy, draws, rng, layers), sides, rates)

    def check(self, choice: Choice, batch: Batch) -> dict[Any, Tensor]:
        """For the chosen set and then each random one: the crossings, and the effect of setting it back."""
        sets = np.vstack([choice.selection.chosen, choice.selection.random])
        intact = batch.measure(batch.clean_end)
        crossings = intact.new_zeros(len(intact), sets.size)
        edited = [list(self.anatomy.blocks) for _ in sets]
        for layer, here in self._by_layer(sets):
            block, (clean, other) = self.anatomy.blocks[layer], self._gates(batch, layer)
            own = _crossings(batch, clean, other).to(crossings)
            crossings[:, np.flatnonzero(here)] = own[:, sets[here] % self.width]
            for blocks, members, inside in zip(edited, sets, here, strict=True):
                index = torch.as_tensor(members[inside] % self.width, device=other.device)
                held = partial(_hold, block.activation, index, other[..., index])
                blocks[layer] = replace(block, activation=held)
        spans = (replace(batch.span, anatomy=replace(self.anatomy, blocks=tuple(one))) for one in edited)
        values = [batch.measure(span.last(run(span).streams[-1])) for span in spans]
        return {
            "gap": intact - batch.measure(batch.span.last(batch.corrupted.streams[-1])),
            "set": intact[:, None] - torch.stack(values, 1),
            "crossings": crossings.unflatten(1, sets.shape),
        }

    def parts(self, found: dict[Any, np.ndarray]) -> Parts:
        own, random = found["set"][:, 0], found["set"][:, 1:]
        return {WHOLE: found["gap"], "set": own, "random set": random, "advantage": own[:, None] - random}

    def judge(
        self, choice: Choice, crossings: Float[np.ndarray, "pair set member"]
    ) -> tuple[pd.DataFrame, dict[str, Estimate]]:
        """A row for each chosen gate, and the mean held-out rate of the chosen and of the random gates."""
        sets, groups = np.vstack([choice.selection.chosen, choice.selection.random]), self.halves.groups
        fitted = choice.rates[choice.sides, sets]
        # Each gate, random ones too, counts in the direction that it took on the fitting pairs.
        forward = crossings * np.where(fitted < 0, -1, 1)
        own = self.halves.test_sides[:, None] == self.sides[choice.sides]
        rows = []
        for member, gate in enumerate(sets[0]):
            kept, values = own[:, member], forward[:, 0, member]
            rows.append(
                (
                    self.layers[gate // self.width],
                    gate % self.width,
                    str(self.sides[choice.sides[member]]),
                    "on" if fitted[0, member] > 0 else "off",
                    abs(fitted[0, member]),
                    *astuple(_rate(values[kept], groups[kept])),
                    _rate(values[~kept], groups[~kept]).value,
                    min(1.0, len(sets[0]) * _sign_test(values[kept], groups[kept])),
                )
            )
        columns = ["layer", "gate", "side", "turned", "fit", "rate", "low", "high", "other_sides", "p"]
        table = pd.DataFrame(rows, columns=columns)
        used = own.any(1)
        means = (forward * own[:, None]).sum(2)[used] / own.sum(1)[used, None]
        rates = {"crossing": means[:, 0], "random crossing": means[:, 1:]}
        return (
            table.assign(confirmed=table["p"] < 0.05),
            {name: _rate(values, groups[used]) for name, values in rates.items()},
        )

    def _by_layer(self, sets: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        return ((self.layers[n], sets // self.width == n) for n in np.unique(sets // self.width))

    def _gates(self, batch: Batch, layer: int) -> tuple[Gates, Gates]:
        block, traces = self.anatomy.blocks[layer], (batch.clean, batch.corrupted)
        clean, other = (block.gate(block.mlp_norm(mlp_input(self.anatomy, x, layer))) for x in traces)
        return clean, other


def _crossings(batch: Batch, clean: Gates, other: Gates) -> Float[Tensor, "batch gate"]:
    real = batch.span.real[..., None].to(clean.device)
    return (((clean > 0) & real).sum(1) - ((other > 0) & real).sum(1)).sign().float()


def _hold(activation: Callable[[Tensor], Tensor], index: Tensor, values: Tensor, pre: Gates) -> Gates:
    return activation(pre.index_copy(-1, index, values))


def _rate(values: np.ndarray, groups: np.ndarray) -> Estimate:
    if not len(values):
        return Estimate(np.nan, np.nan, np.nan)
    return Estimate(*map(float, np.clip(astuple(mean_of(values, groups)), -1, 1)))


def _sign_test(values: np.ndarray, groups: np.ndarray) -> float:
    """The chance that at least as many groups would cross this way, if either way were as likely."""
    net = np.bincount(group_codes(groups, len(groups)), values)
    forward = int((net > 0).sum())
    return float(bdtrc(forward - 1, int((net != 0).sum()), 0.5)) if forward else 1.0
