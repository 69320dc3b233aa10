"""From a circuit to gates: which gates the prompts flip, and how much of an edge runs along the mean."""

import numpy as np

from workbench.across.confirming import confirm
from workbench.across.crossings import Crossings
from workbench.across.directions import Projections, direction_parts, mean_directions, null_table
from workbench.across.gates_result import GateTrace
from workbench.across.passes import for_each_pair, mean_over_pairs
from workbench.across.setup import POOLED, EdgeChoice, Halves, choose_edges
from workbench.across.tables import WHOLE, by_edge, edge_caveats, look_up, part_table, pooled_shares
from workbench.errors import check_count
from workbench.gates.study import choose_layers
from workbench.inputs.corpus_tokens import tokenize_corpus
from workbench.models.metrics import MetricOption
from workbench.models.model import Model, require_model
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
from workbench.results.intervals import mean_margin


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
    searched = choose_layers("layers", layers, require_model(model).anatomy.layers)
    chosen = choose_edges(model, edges, n_edges)
    halves = Halves(model, pairs, test, chosen, metric, PatchOptions.of(locals()), seed)
    crossings = Crossings(model.anatomy, searched, halves.fit_sides, n_gates)
    text = tokenize_corpus(model, texts, context=context, max_tokens=max_tokens, bos=bos)
    source = {"text": text.name, "text_data": text.digest, "skip": skip, **text.options}
    record = halves.provenance(**source, gates=n_gates, layers=searched, controls=controls, steps=steps)

    means = mean_directions(model, text, {route.layer for route in chosen.routes}, skip)
    projections = Projections(chosen.routes, means, controls, steps, seed)
    fitted = mean_over_pairs(halves.fit, "Choosing gates", crossings.survey, record)
    choice = crossings.choose(fitted, controls, np.random.default_rng(seed))
    found = for_each_pair(
        halves.test,
        "Checking the gates",
        lambda batch: crossings.check(choice, steps, batch) | projections.check(batch),
        record,
    )

    groups, sides = halves.groups, halves.test_sides
    table, rates = confirm(choice, found["gates", "crossings"], groups, sides)
    mean, half = mean_margin(found["gates", "each"], groups)
    table = table.assign(effect=mean, effect_low=mean - half, effect_high=mean + half)
    setting = part_table(crossings.parts(found), groups, sides, POOLED)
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
        parts=by_edge({edge: part_table(one, groups, sides, POOLED) for edge, one in parts.items()}),
        nulls=null_table(found, chosen.routes, groups),
        control_size=choice.selection.size,
    )
