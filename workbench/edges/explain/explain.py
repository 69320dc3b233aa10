"""`explain`: choose where each node acts on some pairs, and test that by intervention on the others."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from workbench.base.progress import progress
from workbench.edges.engine.batches import PairBatch, PairBatches
from workbench.edges.engine.gradients import edge_scores
from workbench.edges.engine.setup import batches_of, describe, encode, over_pairs, own_metric
from workbench.edges.engine.sizes import EdgeJob
from workbench.edges.explain.accounts import LEAST_ATTENTION, TABLES, TESTS, Account, Sample
from workbench.edges.explain.runs import RELATIONS, TOKENS, Choice, Node, Trials, Watched
from workbench.edges.graph import Graph
from workbench.edges.places import Spans
from workbench.edges.results.checked import CheckedCircuit, circuit_of, names_edges
from workbench.edges.results.checks import VerifiedTop
from workbench.edges.results.circuit import Circuit
from workbench.edges.results.explanation import Explanation
from workbench.errors import WorkbenchError, check_count, suggest
from workbench.models.metrics import Metric, MetricOption, require_direction
from workbench.models.model import Model
from workbench.models.pairs import EncodedPairs
from workbench.options import (
    Count,
    Natural,
    PairOptions,
    PairSource,
    PatchOptions,
    Unequal,
    WorkFolder,
)
from workbench.results.intervals import mean_margin
from workbench.runtime.kernels import upload
from workbench.runtime.mapping import Found

NEURONS = 10
_LINK_STEPS = 3
_PORTS = ("", "<q>", "<k>", "<v>")


def explain(
    model: Model,
    pairs: PairSource,
    *,
    nodes: Circuit | CheckedCircuit | VerifiedTop | str | Iterable[str],
    n_nodes: Count | None = None,
    template: str | Sequence[str] = (),
    metric: MetricOption | None = None,
    bos: bool | None = None,
    unequal: Unequal = PairOptions.unequal,
    batch_size: Count | None = None,
    seed: Natural = 0,
    checkpoint: WorkFolder = None,
) -> Explanation:
    """Say what each of `nodes` computes: names such as `a9.h9` and `m0`, or a circuit, strongest node first.

    `n_nodes` takes only the first few. Each costs about five runs over the pairs. Positions are the slots of
    `template`, by default of the pairs' `template` column, or else the changed tokens and any mentions of the
    answers. A third of the pairs choose each node's position, sources, neurons and tokens, and the others
    judge those. The metric is by default the circuit's, or `logit-diff`.
    """
    options, graph = PatchOptions.of(locals()), Graph.of(model.anatomy)
    if n_nodes is not None:
        check_count("n_nodes", n_nodes)
    circuit = circuit_of(nodes, model) if not names_edges(nodes) or "->" in str(nodes) else nodes
    encoded = encode(model, pairs, options.encoding)
    if isinstance(circuit, Circuit):
        graph.require_same(circuit.graph, "This circuit")
        metric, encoded = metric or own_metric(circuit), encoded.held_out(circuit.prompts)
    numbers = leading_nodes(circuit) if isinstance(circuit, Circuit) else _named(graph, nodes)
    if not len(numbers):
        raise WorkbenchError("There is no head or MLP to explain. Name one, as in nodes=['a1.h0', 'm0'].")
    return explain_nodes(encoded, numbers[:n_nodes], metric or "logit-diff", options, seed, template)


def leading_nodes(circuit: Circuit) -> list[int]:
    """A circuit's heads and MLPs, by the summed size of the scores of the edges that leave them."""
    sources, destinations = circuit.graph.node_ends(circuit.edges)
    sizes = np.zeros(len(sources)) if circuit.score is None else np.abs(circuit.score)
    strength = np.bincount(sources, sizes, len(circuit.graph.nodes))
    inner = np.setdiff1d(np.union1d(sources, destinations), [0, len(strength) - 1])
    return inner[np.argsort(-strength[inner], kind="stable")].tolist()


def _named(graph: Graph, nodes: Any) -> list[int]:
    known = {name: number for number, name in enumerate(graph.nodes)}
    listed = list(nodes) if isinstance(nodes, list | tuple | set | np.ndarray | pd.Series) else [nodes]
    for name in listed:
        if not isinstance(name, str) or name not in known:
            given = repr(name) if isinstance(name, str) else f"a {type(name).__name__}"
            raise WorkbenchError(
                f"A model with {graph} has no such node as {given}. Give a circuit, or names such as "
                f"'a1.h0' for head 0 of layer 1 and 'm0' for the MLP of layer 0.{suggest(str(name), known)}"
            )
    numbers = [known[name] for name in listed if name != "logits"]  # which write nothing
    return sorted(numbers) if isinstance(nodes, set) else list(dict.fromkeys(numbers))


@torch.no_grad()
def explain_nodes(
    pairs: EncodedPairs,
    numbers: Sequence[int],
    metric: MetricOption,
    options: PatchOptions,
    seed: int,
    template: str | Sequence[str] = (),
) -> Explanation:
    require_direction(metric)
    check_count("seed", seed, 0)
    batches = batches_of(pairs, metric, options, probes=False)
    job = _Job(batches, numbers, Spans.of(pairs, template), options, seed)
    surveys = job.survey()
    choices = [_choose(job.spans, *(means for means, _, _ in survey)) for survey in surveys]
    ends, parts, measures, terms = job.measure(choices)
    sample = Sample(job.spans, job.judging, ends[:, 0] - ends[:, 1])
    accounts = [
        Account(sample, node, choice, measures[:, at], terms.get(node), surveys[at][1:])
        for at, (node, choice) in enumerate(zip(job.nodes, choices, strict=True))
    ]
    rows: list[dict[str, Any]] = [
        {"node": node.name} | sample.mean(parts[:, node.number]).cells("direct", "") | account.row()
        for node, account in zip(job.nodes, accounts, strict=True)
    ]
    tables = {
        name: pd.DataFrame(
            [(each.node.name, *row) for each in accounts for row in getattr(each, name)()],
            columns=["node", *columns.split()],
        )
        for name, columns in TABLES.items()
    }
    record = describe(batches, seed=seed, nodes=[node.name for node in job.nodes], template=template or None)
    if len(job.judging) == len(pairs):
        record["notes"] += ("The pairs are one group, so there are no intervals, and nothing is claimed.",)
    record["provenance"]["options"]["judging_pairs"] = len(job.judging)
    return Explanation(
        **record,
        table=pd.DataFrame(rows),
        **tables,
        parts=_direct_table(batches.metric, parts, sample),
        links=job.links([row["group"] for row in rows]),
        spans=job.spans.to_frame(),
        estimates={"clean": sample.mean(ends[:, 0]), "corrupted": sample.mean(ends[:, 1])}
        | {"gap": sample.gap},
    )


class _Job:
    """The passes over the pairs. `choosing` and `judging` are rows of different groups, if there are two."""

    def __init__(
        self, batches: PairBatches, numbers: Sequence[int], spans: Spans, options: PatchOptions, seed: int
    ) -> None:
        self.batches, self.spans, pairs = batches, spans, batches.metric.pairs
        self.nodes = [Node.of(batches.metric.anatomy, number) for number in numbers]
        self.graph = Graph.of(batches.metric.anatomy)
        self._whole = batches_of(pairs.whole, batches.metric.option, options)
        turns = np.random.default_rng(seed).permutation(pairs.groups.max() + 1)[pairs.groups]
        self.choosing = np.flatnonzero(turns % 3 == 0)
        self.judging = np.flatnonzero(turns % 3 > 0) if turns.any() else self.choosing

    def _both(
        self,
        work: Callable[[Watched], Found],
        shapes: Sequence[tuple[int, ...]],
        label: str,
        facts: Any,
        lead: int = 0,
    ) -> tuple[np.ndarray, list[tuple[np.ndarray, ...]]]:
        """Each pair's kept values. For each of `shapes`, the mean on the choosing pairs, and the mean and
        margin on the judging ones. Work that intervenes starts with `lead` effects, on which a 16-bit model
        is judged.
        """
        facts, kept, found = (
            {"nodes": [n.name for n in self.nodes], "spans": self.spans.codes, "of": facts},
            [],
            [],
        )
        for rows in (self.choosing, self.judging):

            def watched(batch: PairBatch, rows: np.ndarray = rows) -> Found:
                return work(Watched(batch, rows[batch.rows].tolist(), self.spans, self.nodes))

            job = EdgeJob("patching" if lead else "gradients", patterns=True)
            reported = (lambda values: values[:lead]) if lead else None
            table, moments = over_pairs(self._whole.only(rows), job, watched, label, facts.copy, reported)
            kept.append(table)
            found.append(moments.result())
        table = np.empty((len(self.spans.codes), kept[0].shape[1]))
        table[self.choosing], table[self.judging] = kept
        cuts = np.cumsum([lead, *map(np.prod, shapes)]).astype(int)
        split = [np.split(values, cuts)[1:-1] for values in (found[0][0], *found[1])]
        return table, [tuple(part[at].reshape(shape) for part in split) for at, shape in enumerate(shapes)]

    def _joined(self, parts: Any) -> Float[Tensor, "batch column"]:
        return torch.cat([part.flatten(1).to(self.batches.metric.anatomy.like) for part in parts], 1)

    def survey(self) -> list[list[tuple[np.ndarray, ...]]]:
        """For each node, what `Watched.survey` yields."""
        count = len(self.spans.names)
        shapes = [[(4, count, count), (2, node.neurons)][: 1 + bool(node.neurons)] for node in self.nodes]

        def work(watched: Watched) -> Found:
            values = self._joined(watched.survey(self.nodes))
            return values.sum(1, keepdim=True), values

        found = iter(
            self._both(work, [shape for own in shapes for shape in own], "Finding positions", None)[1]
        )
        return [[next(found) for _ in own] for own in shapes]

    def measure(self, choices: list[Choice]) -> tuple[np.ndarray, np.ndarray, np.ndarray, dict[Node, Any]]:
        """For each pair the clean and corrupted metric, the direct effects, and what `Account` takes of each
        node. Then each head's QK terms.
        """
        plan = list(zip(self.nodes, choices, strict=True))
        heads = [(node, choice) for node, choice in plan if node.head is not None]
        blank = 2 * len(self.spans.names) + 2 * len(RELATIONS) + 1

        def effects(watched: Watched) -> Iterator[Tensor]:
            trials = Trials(self.batches.metric, watched.rows, self.nodes)
            for node, choice in progress(plan, "This batch", unit="node"):
                changes, zero = watched.changes(node, choice), 0 * trials.intact
                paths = trials.total, trials.direct
                found = [zero if x is None else path(node, x) for x in changes for path in paths]
                frozen = zero if choice.direct else trials.total(node, watched.change(node), frozen=True)
                yield torch.stack([*found, frozen, zero], 1)

        def work(watched: Watched) -> Found:
            batch, tested = watched.batch, list(effects(watched))
            parts = [torch.stack([batch.measure(run.end) for run in (batch.clean, batch.corrupted)], 1)]
            parts.append(watched.direct.effects())
            for (node, choice), own, ids in zip(plan, tested, watched.promoted(plan), strict=True):
                looks = [own.new_zeros(len(own), blank)] if node.head is None else watched.looks(node, choice)
                parts += [own, *looks, ids]
            return self._joined(parts), self._joined([*tested, *(watched.qk(*head) for head in heads)])

        shapes = [(self.graph.first_head(node.layer) + 3,) * 2 for node, _ in heads]
        facts, lead = list(map(astuple, choices)), 2 * len(TESTS) * len(plan)
        table, terms = self._both(work, shapes, "Explaining nodes", facts, lead)
        ends, parts, measures = np.split(table, [2, len(self.graph.nodes) + 4], 1)
        measures = measures.reshape(len(table), len(plan), 2 * len(TESTS) + blank + 2 * TOKENS)
        return ends, parts, measures, {node: own for (node, _), own in zip(heads, terms, strict=True)}

    def links(self, groups: list[str]) -> pd.DataFrame:
        """The summed EAP-IG scores of the edges from each group to each other one, on the judging pairs."""
        graph, names = self.graph, ["input", *dict.fromkeys(filter(None, groups)), "logits"]
        boxes = np.full(len(graph.nodes), -1)
        boxes[[node.number for node in self.nodes]] = [
            names.index(group) if group else -1 for group in groups
        ]
        boxes[[0, -1]] = 0, len(names) - 1
        every = np.arange(len(graph))
        sources, targets = (boxes[end] for end in graph.node_ends(every))
        edges = every[(sources >= 0) & (targets >= 0) & (sources != targets)]
        ports = pd.Categorical(graph.ports, _PORTS).codes[graph.ends(edges)[1]]
        links, index = np.unique(
            np.stack([sources[edges], targets[edges], ports], 1), axis=0, return_inverse=True
        )

        def work(batch: PairBatch) -> Found:
            scores = edge_scores(batch, graph, _LINK_STEPS)
            sums = scores.new_zeros(len(scores), len(links))
            return sums.index_add(1, upload(index, sums.device), scores[:, upload(edges, sums.device)]), None

        judging, facts = self.batches.only(self.judging), {"boxes": boxes.tolist()}
        each, _ = over_pairs(judging, EdgeJob("scoring", _LINK_STEPS), work, "Joining groups", facts.copy)
        score, half = mean_margin(each, judging.metric.pairs.factors)
        ends = [(names[source], names[target], _PORTS[port].strip("<>")) for source, target, port in links]
        table = pd.DataFrame(ends, columns=["source", "target", "port"])
        return table.assign(score=score, low=score - half, high=score + half)


def _choose(
    spans: Spans, tables: Float[np.ndarray, "4 position source"], neurons: np.ndarray | None = None
) -> Choice:
    """By the direct effect, unless that is under half of the total one."""
    total, direct, *attention = tables
    straight = bool(2 * abs(direct.sum()) >= abs(total.sum()) and direct.any())
    effects = direct if straight else total
    positions = _leading(effects.sum(1))
    if neurons is not None:
        count = min(NEURONS, neurons.shape[1] // 2)
        best = np.argsort(-np.sign(total.sum()) * neurons[0], kind="stable")[:count].tolist()
        others = [at for at in np.argsort(-neurons[1], kind="stable").tolist() if at not in best]
        return Choice(straight, tuple(positions), neurons=tuple(best), control=tuple(others[:count]))
    clean, corrupted = (each[positions].sum(0) / (each[positions].sum() or 1) for each in attention)
    # The changed span leads, as the cause is there, and otherwise that with the most attention.
    sources = sorted(_leading(effects[positions].sum(0)), key=lambda at: (at != spans.changed, -clean[at]))
    # Attention that moves has two ends, of which a gradient may see only one. Neither is the first token.
    lost = (clean - corrupted) * (np.arange(len(clean)) > 0)
    ends = int(lost.argmax()), int(lost.argmin())
    if {*sources} & {*ends} and min(lost.max(), -lost.min()) > max(LEAST_ATTENTION, clean[ends[0]] / 3):
        sources = list(dict.fromkeys([*ends, *sources]))
    return Choice(straight, tuple(positions), tuple(sources))


def _leading(effects: Float[np.ndarray, " span"]) -> list[int]:
    """The span with the largest effect, and the next if it adds a third as much or more."""
    shares = effects * np.sign(effects[np.abs(effects).argmax()])
    first, *others = np.argsort(-shares, kind="stable")[:2].tolist()
    return [first, *(at for at in others if 3 * shares[at] > shares[first])]


def _direct_table(metric: Metric, parts: Float[np.ndarray, "pair part"], sample: Sample) -> pd.DataFrame:
    """The logit difference is linear, so what the read-out adds to it is the unembedding's bias."""
    table = pd.DataFrame(parts, columns=[*Graph.of(metric.anatomy).nodes[:-1], "biases", "edits", "read-out"])
    if metric.option == "logit-diff" and not metric.long:
        table["biases"] += table.pop("read-out")
    table = table if metric.anatomy.edits().between_nodes else table.drop(columns="edits")
    direct, half = mean_margin(table.to_numpy(), sample.factors)
    return pd.DataFrame(
        {"part": table.columns, "direct": direct, "low": direct - half, "high": direct + half}
    )
