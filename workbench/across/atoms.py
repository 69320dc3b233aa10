"""From edges to atoms: which atoms of a dictionary carry an edge's effect, and what they leave over."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from workbench.across.atoms_result import AtomTrace
from workbench.across.matching import Selection, with_controls
from workbench.across.passes import Key, Values, for_each_pair, mean_over_pairs
from workbench.across.routes import Channel, Route, dot
from workbench.across.setup import POOLED, EdgeChoice, Halves, choose_edges
from workbench.across.sites import Lens
from workbench.across.tables import WHOLE, Parts, by_edge, edge_caveats, part_table, pooled_shares
from workbench.atoms.placement import place
from workbench.edges.batches import Batch
from workbench.errors import WorkbenchError, check_count
from workbench.kernels import linear, upload
from workbench.models.metrics import MetricOption
from workbench.models.model import Model, require_model
from workbench.models.token_batch import Stream
from workbench.options import Count, DictionarySource, Natural, PairOptions, PairSource, PatchOptions, Unequal
from workbench.results.intervals import mean_margin


def trace_atoms(
    model: Model,
    dictionary: DictionarySource,
    pairs: PairSource,
    *,
    edges: EdgeChoice,
    test: PairSource = None,
    n_edges: Count = 3,
    n_atoms: Count = 10,
    controls: Natural = 5,
    steps: Count = 3,
    site: str | None = None,
    metric: MetricOption | None = None,
    bos: bool | None = None,
    unequal: Unequal = PairOptions.unequal,
    batch_size: Count | None = None,
    seed: Natural = 0,
) -> AtomTrace:
    """Split each edge's exact effect over a dictionary's atoms and its error, and check that by patching.

    `edges` is a name, a list of names, or a circuit, of which the `n_edges` strongest edges that pass the
    dictionary's site are traced. Up to `n_atoms` atoms an edge are chosen on `pairs` and judged on `test`
    or, without it, on a random half of `pairs`, against `controls` sets of matched random atoms. The split
    takes `steps` gradients along the edge's message. `site` is for a dictionary that does not name its own.
    """
    for option, value in (("n_atoms", n_atoms), ("controls", controls), ("steps", steps)):
        check_count(option, value)
    at = place(require_model(model), dictionary, site, bos=bos)
    lens = Lens(at, model.anatomy)
    if n_atoms > (most := at.dictionary.latents // 2):
        raise WorkbenchError(
            f"n_atoms={n_atoms} leaves too few for the random control. Choose at most {most}."
        )
    chosen = choose_edges(model, edges, n_edges, lens.objection)
    halves = Halves(model, pairs, test, chosen, metric, PatchOptions.of(locals(), bos=at.bos), seed)
    at.check_length(
        max(len(row.clean) for half in (halves.fit, halves.test) for row in half.metric.pairs.rows)
    )
    notes = [*halves.notes, *at.dictionary.caveats]
    where = {"dictionary": at.dictionary.digest, "latents": at.dictionary.latents, "site": at.site.name}
    record = halves.provenance(**where, atoms=n_atoms, controls=controls, steps=steps)

    tracer = _Tracer(lens, chosen.routes, steps)
    fitted = mean_over_pairs(halves.fit, "Choosing atoms", tracer.survey, record)
    selections = {
        route.name: _select(
            fitted, route, n_atoms, controls, np.random.default_rng([seed, route.edge - route.node])
        )
        for route in chosen.routes
    }
    found = for_each_pair(halves.test, "Checking the atoms", partial(tracer.check, selections), record)

    parts = {edge: _parts(found, edge) for edge in selections}
    notes += edge_caveats(parts, halves.groups)
    notes += [f"No atom carries any of {edge}." for edge, one in selections.items() if not len(one.chosen)]
    return AtomTrace(
        provenance=record,
        notes=tuple(notes),
        estimates=pooled_shares(parts, halves.groups),
        table=by_edge(
            {
                edge: _atom_table(one, fitted[edge, "atoms"], found[edge, "each"], halves)
                for edge, one in selections.items()
            }
        ),
        parts=by_edge(
            {edge: part_table(one, halves.groups, halves.test_sides, POOLED) for edge, one in parts.items()}
        ),
        control_sizes={edge: one.size for edge, one in selections.items()},
    )


@dataclass(frozen=True)
class _Split:
    """One edge's message in one batch, as the atoms' moves along their directions and a remainder."""

    channel: Channel
    slope: Stream
    moves: Float[Tensor, "batch position latents"]
    directions: Float[Tensor, "latents width"]

    def effects(self) -> Float[Tensor, "batch latents"]:
        return (self.moves * linear(self.slope.to(self.moves), self.directions.T)).sum(1).to(self.slope)

    def part(self, atoms: np.ndarray) -> Stream:
        index = upload(atoms, self.moves.device)
        return (self.moves[..., index] @ self.directions[index]).to(self.slope)


class _Tracer:
    def __init__(self, lens: Lens, routes: list[Route], steps: int) -> None:
        self.lens, self.routes, self.steps = lens, routes, steps
        by_source = {route.source: route for route in routes}
        self._directions = {source: lens.directions(route) for source, route in by_source.items()}

    def split(self, batch: Batch, route: Route) -> _Split:
        batch.watch([self.lens.at.site.point])
        channel = Channel(batch, route, self.lens.at.site.point)
        return _Split(
            channel, channel.slope(self.steps), self.lens.moves(channel), self._directions[route.source]
        )

    def survey(self, batch: Batch) -> dict[Key, Tensor]:
        found: dict[Key, Tensor] = {}
        for route in self.routes:
            split = self.split(batch, route)
            found[route.name, WHOLE] = dot(split.slope, split.channel.message)
            found[route.name, "atoms"] = split.effects()
            found[route.name, "energy"] = split.moves.square().sum(1) * split.directions.square().sum(1)
        return found

    def check(self, selections: dict[str, Selection], batch: Batch) -> dict[Key, Tensor]:
        found: dict[Key, Tensor] = {}
        for route in self.routes:
            split, selection = self.split(batch, route), selections[route.name]
            channel, message = split.channel, split.channel.message
            effects, own = split.effects(), split.part(selection.chosen)
            values = {
                WHOLE: channel.effect(message),
                "linear": dot(split.slope, message),
                "covered": dot(split.slope, message * self.lens.covered(batch)[..., None].to(message)),
                "all atoms": effects.sum(1),
                "each": effects[:, upload(selection.chosen, effects.device)],
                "patched": channel.effect(own),
                "rest patched": channel.effect(message - own),
                "random patched": torch.stack([channel.effect(split.part(s)) for s in selection.random], 1),
            }
            found |= {(route.name, name): value for name, value in values.items()}
        return found


def _select(fitted: Values, route: Route, count: int, draws: int, rng: np.random.Generator) -> Selection:
    """The atoms that push furthest the way that the edge does."""
    support = fitted[route.name, "atoms"] * (-1 if fitted[route.name, WHOLE] < 0 else 1)
    best = np.argsort(-support, kind="stable")[:count]
    return with_controls(best[support[best] > 0], fitted[route.name, "energy"], draws, rng)


def _parts(found: Values, edge: str) -> Parts:
    values = {name: value for (owner, name), value in found.items() if owner == edge}
    own = values["each"].sum(1)
    return {
        WHOLE: values[WHOLE],
        "atoms": own,
        "other atoms": values["all atoms"] - own,
        "error": values["covered"] - values["all atoms"],
        "uncovered": values["linear"] - values["covered"],
        "missed": values[WHOLE] - values["linear"],
        **{name: values[name] for name in ("patched", "rest patched", "random patched")},
        "advantage": values["patched"][:, None] - values["random patched"],
    }


def _atom_table(
    selection: Selection, fitted: np.ndarray, effects: Float[np.ndarray, "pair atom"], halves: Halves
) -> pd.DataFrame:
    pairs, sides, fitted = halves.test.metric.pairs, halves.test_sides, fitted[selection.chosen]
    mean, half = mean_margin(effects, halves.groups)
    columns = {
        "atom": selection.chosen,
        "fit": fitted,
        "effect": mean,
        "low": mean - half,
        "high": mean + half,
    }
    if len(names := np.unique(sides)) > 1:
        columns |= {f"effect ({side})": effects[sides == side].mean(0) for side in names}
    support = effects * np.sign(fitted)
    prompts = (pairs.rows[row].source.clean for row in support.argmax(0))
    texts = [text if isinstance(text, str) else "".join(pairs.model.token_text(text)) for text in prompts]
    return pd.DataFrame(columns | {"strongest_on": np.where(support.max(0) > 0, texts, "").astype(object)})
