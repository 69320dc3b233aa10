"""From a circuit to gates: which gates the prompts flip, and how much of an edge runs along the mean."""

from dataclasses import astuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from workbench.base.progress import progress
from workbench.edges.engine.batches import PairBatch
from workbench.errors import WorkbenchError, check_count
from workbench.gates.study import choose_layers
from workbench.inputs.windows import TokenizedText, tokenize_corpus
from workbench.models.families import require_neurons
from workbench.models.forward import read_points
from workbench.models.metrics import MetricOption
from workbench.models.model import Model, require_model
from workbench.models.points import RESID_POST, RESID_PRE
from workbench.models.token_batch import Stream, TokenBatch
from workbench.options import (
    Count,
    GateOptions,
    Layers,
    Natural,
    PairOptions,
    PairSource,
    PatchOptions,
    Texts,
    Unequal,
)
from workbench.results.intervals import SHARE, mean_margin, ratio_interval
from workbench.runtime.kernels import upload
from workbench.traces.crossings import Crossings, confirm
from workbench.traces.results import GateTrace
from workbench.traces.routes import Channel, Route, dot
from workbench.traces.setup import POOLED, EdgeChoice, Halves, Key, Values, choose_edges
from workbench.traces.tables import WHOLE, Parts, by_edge, edge_caveats, look_up, pooled_shares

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

    def check(self, batch: PairBatch) -> dict[Key, Tensor]:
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


def trace_gates(
    model: Model,
    pairs: PairSource,
    *,
    edges: EdgeChoice,
    texts: Texts = None,
    test: PairSource = None,
    n_edges: Count = 3,
    n_gates: Count = 20,
    layers: Layers = None,
    controls: Natural = 5,
    steps: Count = 3,
    skip: Natural = GateOptions.skip,
    context: Count | None = None,
    max_tokens: Count | None = None,
    metric: MetricOption | None = None,
    bos: bool | None = None,
    unequal: Unequal = PairOptions.unequal,
    batch_size: Count | None = None,
    seed: Natural = 0,
) -> GateTrace:
    """Find the gates that the clean prompts flip, and each edge's effect along the mean direction.

    Up to `n_gates` gates of `layers` are chosen on `pairs`, for each value of their column `side` in turn,
    and judged on `test` or, without it, on a random half of `pairs`. `edges` is a name, a list of names, or a
    circuit, of which the `n_edges` strongest are traced. The mean direction comes from `texts`, with `skip`,
    `context` and `max_tokens` as in `decompose_gates`. Each patch has `controls` random counterparts,
    and each split of an effect takes `steps` gradients.
    """
    for option, value in (("n_gates", n_gates), ("controls", controls), ("steps", steps)):
        check_count(option, value)
    check_count("skip", skip, 0)
    require_neurons(require_model(model).config)
    searched = choose_layers("layers", layers, model.anatomy.layers)
    chosen = choose_edges(model, edges, n_edges)
    halves = Halves(model, pairs, test, chosen, metric, PatchOptions.of(locals()), seed)
    crossings = Crossings(model.anatomy, searched, halves.fit_sides, n_gates)
    text = tokenize_corpus(model, texts, context=context, max_tokens=max_tokens, bos=bos)
    source = {"text": text.name, "text_data": text.digest, "skip": skip, **text.options}
    record = halves.provenance(**source, gates=n_gates, layers=searched, controls=controls, steps=steps)

    means = mean_directions(model, text, {route.layer for route in chosen.routes}, skip)
    projections = Projections(chosen.routes, means, controls, steps, seed)
    fitted = halves.mean_over_fit("Choosing gates", crossings.survey, record)
    choice = crossings.choose(fitted, controls, np.random.default_rng(seed))
    found = halves.for_each_test(
        "Checking the gates",
        lambda batch: crossings.check(choice, steps, batch) | projections.check(batch),
        record,
    )

    groups, sides = halves.groups, halves.test_sides
    table, rates = confirm(choice, found["gates", "crossings"], groups, sides)
    mean, half = mean_margin(found["gates", "each"], groups)
    table = table.assign(effect=mean, effect_low=mean - half, effect_high=mean + half)
    setting = halves.table(crossings.parts(found))
    parts = {route.name: direction_parts(found, route.name) for route in chosen.routes}
    notes = [*halves.notes, *text.notes, *edge_caveats(parts, groups)]
    if set(halves.fit_sides) == {POOLED}:
        notes.append(
            "The pairs count as one side, so a gate that some turn on and others off cancels and is missed. "
            "If they push in several directions, name each pair's in a column 'side'."
        )
    fewest = min((len(set(groups[sides == side, 0])) for side in table["side"]), default=0)
    if len(table) * 0.5**fewest >= 0.05:
        notes.append(
            f"With {fewest} test groups on a side, none of its gates can be confirmed among "
            f"{len(table)}. Use more pairs, or lower n_gates."
        )
    if (gap := look_up(setting, WHOLE, share=False)).low <= 0 <= gap.high:
        notes.append(
            f"The clean and corrupted prompts differ in the metric by {gap}, which these pairs cannot tell "
            "from zero, so shares of that gap mean little."
        )
    return GateTrace(
        provenance=record,
        notes=tuple(notes),
        estimates=rates
        | {name: look_up(setting, name) for name in ("set", "random set", "advantage")}
        | pooled_shares(parts, groups),
        table=table,
        setting=setting,
        parts=by_edge({edge: halves.table(one) for edge, one in parts.items()}),
        nulls=null_table(found, chosen.routes, groups),
        control_size=choice.selection.size,
    )
