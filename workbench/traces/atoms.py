"""From edges to atoms: which atoms of a dictionary carry an edge's effect, and what they leave over.

With h the site's clean value and u the change that this edge's source alone makes to it, the atoms move by
`encode(h + u) - encode(h)`. On the source's own output, h + u is its corrupted output. On the stream it is
not the corrupted stream, whose change comes from every earlier source and not from this edge.
"""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from workbench.edges.engine.batches import PairBatch
from workbench.errors import WorkbenchError, check_count
from workbench.models.anatomy import Anatomy, wide
from workbench.models.metrics import MetricOption
from workbench.models.model import Model, require_model
from workbench.models.points import EMBED, POST, Z
from workbench.models.token_batch import Stream
from workbench.options import Count, DictionarySource, Natural, PairOptions, PairSource, PatchOptions, Unequal
from workbench.results.intervals import mean_margin
from workbench.runtime.kernels import linear, upload
from workbench.sae.attachment import Attachment, place
from workbench.sae.saelens import load_sae
from workbench.traces.results import AtomTrace
from workbench.traces.routes import Channel, Route, dot
from workbench.traces.setup import EdgeChoice, Halves, Key, Selection, Values, choose_edges, with_controls
from workbench.traces.tables import WHOLE, Parts, by_edge, edge_caveats, pooled_shares

_STREAM = {"hook_resid_pre": 0, "hook_resid_mid": 1, "hook_resid_post": 2}
_OUTPUTS = {EMBED: "input", "hook_attn_out": "heads", "hook_mlp_out": "MLP"}
_INSIDE = {"attn.hook_z": "heads", "mlp.hook_post": "MLP"}  # one linear map before the output


class AtomView:
    """A dictionary at its site."""

    def __init__(self, at: Attachment, anatomy: Anatomy) -> None:
        self.at, self.anatomy, self.kind = at, anatomy, at.site.kind or ""
        if self.kind not in _STREAM | _OUTPUTS | _INSIDE:
            raise WorkbenchError(
                f"No edge's message passes {at.site.name} as a term of a sum, so atoms there cannot split "
                f"it. Use a dictionary at one of: {', '.join(_STREAM | _OUTPUTS | _INSIDE)}."
            )
        self.layer, self.head = at.site.layer or 0, at.site.head
        self.block = anatomy.blocks[self.layer]
        if self.kind in _INSIDE and self.block.attn_post_norm is not None:
            raise WorkbenchError(
                f"In this model a norm lies between {at.site.name} and the residual stream, so its atoms do "
                f"not add up to a message. Use a dictionary at one of: {', '.join(_STREAM | _OUTPUTS)}."
            )
        inner = self.block.mlp.down if self.kind == POST else self.block.o if self.kind == Z else None
        width = anatomy.width if inner is None else len(inner.weight) if self.head is None else anatomy.d_head
        if width != at.dictionary.width:
            raise WorkbenchError(
                f"The dictionary has width {at.dictionary.width}, and {at.site.name} has {width}. "
                "It was made for another site or model."
            )

    def objection(self, route: Route) -> str | None:
        """Why this edge does not pass the site, if it does not."""
        if self.kind in _STREAM:
            if route.start <= self._point <= route.end:
                return None
            reason = (
                f"{route.source} has not written to the stream yet"
                if self._point < route.start
                else "its destination has read the stream before that"
            )
        elif self.kind == EMBED or self.head is not None:
            source = "input" if self.head is None else f"a{self.layer}.h{self.head}"
            if route.source == source:
                return None
            reason = f"that site holds only the output of {source}"
        else:
            holds = (_OUTPUTS | _INSIDE)[self.kind]
            if route.source_layer == self.layer and (route.head is None) == (holds == "MLP"):
                return None
            reason = f"that site holds only the output of layer {self.layer}'s {holds}"
        first = f"blocks.{route.source_layer}.hook_{'mlp' if route.head is None else 'attn'}_out"
        return (
            f"The edge {route.name} does not pass {self.at.site.name}: {reason}. Use a dictionary at "
            f"{_stream_name(0) if route.source_layer < 0 else first}, or on the stream from there up to "
            f"{_stream_name(route.end)}."
        )

    def directions(self, route: Route) -> Float[Tensor, "latents width"]:
        """What one unit of each atom adds to this edge's message."""
        if self.kind == "attn.hook_z":
            assert route.head is not None
            weight = wide(self.block.head_weights(self.anatomy.heads)[route.head])
            by_head = self._decoder.unflatten(1, (-1, self.anatomy.d_head))
            return by_head[:, route.head if self.head is None else 0] @ weight
        return (
            self._decoder @ wide(self.block.mlp.down.weight)
            if self.kind == "mlp.hook_post"
            else self._decoder
        )

    def covered(self, batch: PairBatch) -> Bool[Tensor, "batch position"]:
        """The positions of the batch at which the dictionary applies."""
        tokens = batch.tokens
        whole = upload(self.at.chosen_in(tokens.prompts, template=True), tokens.ids.device)
        return (whole.gather(1, tokens.columns) & tokens.real).to(self._decoder.device)

    def moves(self, channel: Channel) -> Float[Tensor, "batch position latents"]:
        """How each atom's activation changes when the edge's source gives its corrupted output."""
        clean, moved = (self.at.dictionary.encode(h.to(self._decoder.device)) for h in self._values(channel))
        return (moved - clean).to(self._decoder) * self.covered(channel.batch)[..., None]

    @property
    def _point(self) -> int:
        return 2 * self.layer + _STREAM[self.kind]

    @cached_property
    def _decoder(self) -> Float[Tensor, "latents site"]:
        return self.at.dictionary.directions.to(self.block.attn_norm.gain)

    def _values(self, channel: Channel) -> tuple[Tensor, Tensor]:
        point = self.at.site.point
        h, other = (seen[point] for seen in channel.batch.watch([point]))
        if self.kind == "attn.hook_z":
            assert channel.route.head is not None
            source = torch.arange(self.anatomy.heads, device=h.device)[:, None] == channel.route.head
            own, theirs = (self.at.site.part(x) for x in (h, torch.where(source, other, h)))
            return own.flatten(2), theirs.flatten(2)
        # At the embedding, the message may also hold a change of learned position, which no atom sees.
        whole = self.kind in ("hook_mlp_out", "mlp.hook_post", EMBED)
        return h, other if whole else h + channel.message.to(h)


def _stream_name(point: int) -> str:
    layer, after_attention = divmod(point, 2)
    if after_attention:
        return f"blocks.{layer}.hook_resid_mid"
    return f"blocks.{layer - 1}.hook_resid_post" if layer else "blocks.0.hook_resid_pre"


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
    at = place(require_model(model), load_sae(dictionary), site, bos=bos)
    lens = AtomView(at, model.anatomy)
    if n_atoms > (most := at.dictionary.latents // 2):
        raise WorkbenchError(
            f"n_atoms={n_atoms} leaves too few for the random control. Choose at most {most}."
        )
    chosen = choose_edges(model, edges, n_edges, lens.objection)
    halves = Halves(model, pairs, test, chosen, metric, PatchOptions.of(locals(), bos=at.bos), seed)
    at.check_length(
        max(max(row.clean.places) + 1 for half in (halves.fit, halves.test) for row in half.metric.pairs.rows)
    )
    notes = [*halves.notes, *at.dictionary.caveats]
    where = {"dictionary": at.dictionary.digest, "latents": at.dictionary.latents, "site": at.site.name}
    record = halves.provenance(**where, atoms=n_atoms, controls=controls, steps=steps)

    tracer = _Tracer(lens, chosen.routes, steps)
    fitted = halves.mean_over_fit("Choosing atoms", tracer.survey, record)
    selections = {
        route.name: _select(
            fitted, route, n_atoms, controls, np.random.default_rng([seed, route.edge - route.node])
        )
        for route in chosen.routes
    }
    found = halves.for_each_test("Checking the atoms", partial(tracer.check, selections), record)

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
        parts=by_edge({edge: halves.table(one) for edge, one in parts.items()}),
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
    def __init__(self, lens: AtomView, routes: list[Route], steps: int) -> None:
        self.lens, self.routes, self.steps = lens, routes, steps
        by_source = {route.source: route for route in routes}
        self._directions = {source: lens.directions(route) for source, route in by_source.items()}

    def split(self, batch: PairBatch, route: Route) -> _Split:
        batch.watch([self.lens.at.site.point])
        channel = Channel(batch, route, self.lens.at.site.point)
        return _Split(
            channel, channel.slope(self.steps), self.lens.moves(channel), self._directions[route.source]
        )

    def survey(self, batch: PairBatch) -> dict[Key, Tensor]:
        found: dict[Key, Tensor] = {}
        for route in self.routes:
            split = self.split(batch, route)
            found[route.name, WHOLE] = dot(split.slope, split.channel.message)
            found[route.name, "atoms"] = split.effects()
            found[route.name, "energy"] = split.moves.square().sum(1) * split.directions.square().sum(1)
        return found

    def check(self, selections: dict[str, Selection], batch: PairBatch) -> dict[Key, Tensor]:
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
    texts = [
        "".join(pairs.model.token_text(text)) if isinstance(text, tuple) else str(text) for text in prompts
    ]
    return pd.DataFrame(columns | {"strongest_on": np.where(support.max(0) > 0, texts, "").astype(object)})
