"""The attribution graph of one prompt: explore its rows, score it, prune it, and test it by intervention."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from workbench.base.hashing import digest
from workbench.base.progress import progress
from workbench.errors import WorkbenchError
from workbench.features.describe import DESCRIBED, EXAMPLE_CONTEXT, EXAMPLE_TOKENS, WORDS, examples, written
from workbench.features.graph_result import AttributionGraph
from workbench.features.influence import Rows, effects, influence, leading, prune
from workbench.features.intervening import moved
from workbench.features.linear import Linearised
from workbench.features.loading import load_transcoders
from workbench.features.transcoders import Transcoders
from workbench.features.transcoding import Transcoder, attach, check_shape
from workbench.inputs.windows import TokenizedText, tokenize_corpus
from workbench.models import points as at
from workbench.models.families import cannot_open
from workbench.models.forward import read_points
from workbench.models.model import Model
from workbench.models.precision import exactly
from workbench.models.predict import tokens_a_batch
from workbench.models.sites import site_at
from workbench.models.token_batch import TokenBatch
from workbench.options import Count, GraphOptions, Natural, Share, Texts, TranscoderSource
from workbench.results.provenance import provenance
from workbench.runtime.kernels import upload
from workbench.runtime.memory import MemoryPlan

CHECKED = 10
_ROUNDS = 8  # in which a budget of features is spent


@torch.no_grad()
def attribution_graph(
    model: Model,
    prompt: Any,
    transcoders: TranscoderSource,
    *,
    node_threshold: Share = GraphOptions.node_threshold,
    edge_threshold: Share = GraphOptions.edge_threshold,
    max_features: Count = GraphOptions.max_features,
    texts: Texts = None,
    bos: bool | None = None,
    seed: Natural = 0,
) -> AttributionGraph:
    """How one prompt's tokens lead, through transcoder features and errors, to its likeliest next tokens.

    The graph keeps the nodes that hold `node_threshold` of the influence on the logits, and the edges that
    hold `edge_threshold` of theirs. At most `max_features` are traced back, the most influential first. Each
    feature's examples come from the first 20,000 tokens of `texts`. The ten features that most support the
    likeliest token are then removed from the real model, beside random ones.
    """
    options, transcoders = GraphOptions.of(locals()), load_transcoders(transcoders)
    if not model.shape.opened:
        raise cannot_open(model.config)
    layers, metadata = attach(model, transcoders), transcoders.metadata
    bos = metadata.get("prepend_bos") if bos is None else bos
    encoded, trained = model._prompt(prompt, bos, "The prompt"), metadata.get("context_size") or model.context
    if len(encoded) < 2:
        raise WorkbenchError(
            "The first token has no features, and this prompt has no other. Give a longer one."
        )
    reading: dict[str, Any] = {
        "context": min(trained, EXAMPLE_CONTEXT, model.context),
        "bos": bos,
        "max_tokens": EXAMPLE_TOKENS,
    }
    text = None if texts is None else tokenize_corpus(model, texts, **reading)
    plan_graph(model, len(encoded), transcoders, max_features).check()
    with exactly(model):
        linear = Linearised(model, encoded, layers)
        nodes, start = linear.nodes, np.zeros(len(linear.nodes))
        plan_graph(model, len(encoded), transcoders, max_features, len(nodes)).check()
        start[-len(linear.chances) :] = linear.chances
        graph = _explore(linear, start, max_features)
        first_logit = len(nodes) - len(linear.chances)
        del linear

    kinds, total = nodes["kind"].to_numpy(str), influence(graph, start)
    own, traced, inputs, unexplained = total - start, kinds != "feature", np.full(len(nodes), np.nan), 0.0
    for rows in graph:
        traced[rows.targets], inputs[rows.targets] = True, rows.weights.sum(1, dtype=np.float64)
        unexplained += total[rows.targets] @ rows.shares[:, kinds[rows.sources] == "error"].sum(1)
    kept = leading(own * traced, options.node_threshold) | np.isin(kinds, ("token", "logit"))
    kept, links = prune(graph, start, kinds, kept, options.edge_threshold)
    order = np.argsort(-own, kind="stable")
    nodes = nodes.assign(
        probability=np.where(kinds == "logit", start, np.nan),
        influence=own,
        cumulative=(own[order].cumsum() / (own.sum() or 1))[order.argsort()],
        effect=effects(graph, nodes["activation"].to_numpy(), first_logit),
        bias=nodes["activation"] - inputs,
    )
    places = (np.cumsum(kept) - 1).astype(np.int32)
    tokens, errors, lost = own[kinds == "token"].sum(), own[kinds == "error"].sum(), own[~traced].sum()
    notes = [
        f"The transcoders were made for another model ({first})."
        for first in [metadata.get("workbench_made_for")]
        if first
    ]
    edits = model.anatomy.edits()
    if edits.weights or any("mlp" in kind for _, kind in edits.points):
        notes.append(
            "A transcoder knows nothing of an edit of its MLP. The error node takes up the difference, so "
            "features there may overstate what that MLP does."
        )
    if len(encoded) > trained:
        notes.append(
            f"The transcoders were trained on windows of {trained:,} tokens, so errors may be large past "
            "those."
        )
    recorded = options.keywords() | {
        "transcoders": transcoders.digest,
        "bos": bos,
        "examples": text and text.digest,
    }
    found = AttributionGraph(
        provenance=provenance(model.identity, data=digest(list(encoded)), options=recorded, seed=seed),
        notes=tuple(notes),
        prompt="".join(
            model.token_text([token for token in encoded.marked if token >= 0 and token != model._bos_id])
        ),
        nodes=_described(model, layers, _named(model, nodes[kept].reset_index(drop=True)), text),
        links=links.assign(source=places[links["source"]], target=places[links["target"]]),
        replacement=float(tokens / (tokens + errors)),
        completeness=float(1 - unexplained / total[traced].sum()),
        untraced=float(lost / (tokens + errors + lost)),
        active=int((kinds == "feature").sum()),
        template=tuple(encoded.template),
    )
    support = (
        found.nodes.query("kind == 'feature' and effect > 0").nlargest(CHECKED, "effect")["node"].tolist()
    )
    if support:
        found = replace(found, checked=tuple(support), check=moved(model, found, support, layers, 0, seed))
    vars(found)["_transcoders"] = transcoders
    return found


def plan_graph(
    model: Model, tokens: int, transcoders: Transcoders, most: int, nodes: int | None = None
) -> MemoryPlan:
    """Until the prompt has run, transcoders without a fixed `k` are taken to have 100 features active."""
    check_shape(model, transcoders)
    shape, nodes = model.shape, nodes or tokens * len(transcoders) * (1 + (transcoders.k or 100))
    plan = model.memory_plan(f"{model.name}: a graph of up to {nodes:,} nodes on {tokens:,} tokens")
    plan.fix = "Lower max_features, or shorten the prompt."
    plan.add("the rows of the graph", 4 * 0.6 * min(most, nodes) * nodes)
    plan.add("what each node writes", 4 * nodes * shape.width, model.device)
    plan.add("attention patterns", 4 * 3 * shape.layers * shape.heads * tokens**2, model.device)
    plan.add(
        "a batch of gradients",
        4 * 4 * max(tokens, tokens_a_batch(model, tokens)) * shape.layers * shape.width,
        model.device,
    )
    if model.device.type != "cpu":
        plan.add(
            "transcoders", sum(x.nbytes for own in transcoders.weights for x in own.values()), model.device
        )
    return plan


def _explore(linear: Linearised, start: np.ndarray, budget: int) -> list[Rows]:
    """The logits' rows, and then those of the features that have the most influence so far."""
    nodes, graph = linear.nodes, list(linear.rows(np.flatnonzero(linear.nodes["kind"] == "logit")))
    # Nothing reads the last layer but at the last token.
    idle = (nodes["layer"] == len(linear.layers) - 1) & (nodes["position"] < len(linear.prompt) - 1)
    waiting = np.flatnonzero((nodes["kind"] == "feature") & ~idle)
    size = len(waiting) if len(waiting) <= budget else -(-budget // _ROUNDS)
    with progress(None, "Tracing features", total=(left := min(budget, len(waiting))), unit="feature") as bar:
        while left:
            waiting = waiting[np.argsort(-influence(graph, start)[waiting], kind="stable")]
            chosen, waiting = np.split(waiting, [min(size, left)])
            for rows in linear.rows(chosen):
                graph.append(rows)
                bar.update(len(rows.targets))
            left -= len(chosen)
    return graph


def _named(model: Model, nodes: pd.DataFrame) -> pd.DataFrame:
    """With each node's name, and the `text` of its token."""
    ids, logits = (nodes["feature"][nodes["kind"] == kind].tolist() for kind in ("token", "logit"))
    words, answers = model.token_text(ids), model.token_text(logits)
    texts = [*(words[position] for position in nodes["position"][: -len(logits)]), *answers]
    names = []
    for row, (node, text) in enumerate(zip(nodes.itertuples(), texts, strict=True)):
        word = "".join(text.split()) or "_"
        part = {"token": word, "error": f"m{node.layer}.error", "feature": f"m{node.layer}.f{node.feature}"}
        rank = row - len(nodes) + len(logits) + 1
        names.append(f"{word}#{rank}" if node.kind == "logit" else f"{part[str(node.kind)]}@{node.position}")
    return pd.concat([pd.DataFrame({"node": names, "text": texts}), nodes], axis=1)


def _described(
    model: Model, layers: list[Transcoder], nodes: pd.DataFrame, text: TokenizedText | None
) -> pd.DataFrame:
    chosen = nodes[nodes["kind"] == "feature"].nlargest(DESCRIBED, "influence").sort_index()
    features = {
        int(str(n)): upload(own["feature"].tolist(), layers[int(str(n))].W_dec.device)
        for n, own in chosen.groupby("layer")
    }

    def codes(tokens: TokenBatch) -> Tensor:
        seen, blocks = read_points(tokens, [(n, layers[n].kind) for n in features]), tokens.anatomy.blocks
        parts = (
            layers[n].encode(layers[n].read(seen[n, layers[n].kind], blocks[n]))[..., own]
            for n, own in features.items()
        )
        return torch.cat([part.to(model.device) for part in parts], 2)

    table = pd.DataFrame("", index=nodes.index, columns=WORDS)
    if features:
        directions = torch.cat([layers[n].W_dec[own].to(model.device) for n, own in features.items()])
        table.loc[chosen.index, list(WORDS[:2])] = written(model, site_at(model, 0, at.MLP_OUT), directions)
    if features and text is not None:
        table.loc[chosen.index, "examples"] = examples(model, text, codes)
    return nodes.join(table)
