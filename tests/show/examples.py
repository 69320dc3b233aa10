"""Edge results that need no model."""

import numpy as np

from workbench.edges.graph import Graph
from workbench.edges.results.circuit import Circuit, EdgeScores

GPT2 = Graph(12, 12, False, 768)
LLAMA = Graph(32, 32, False, 4096)
RECORD = {"options": {"method": "random numbers"}}
SCORES = {
    "input->m0": 0.9,
    "m0->a1.h2<v>": 0.8,
    "a1.h2->logits": 0.7,
    "m0->m1": -0.6,
    "m1->a10.h3<q>": 0.5,
    "a10.h3->logits": 0.4,
    "input->m10": 0.3,
    "m10->logits": -0.2,
    "a4.h4->m10": 0.1,
}


def small(**changes):
    """`SCORES`, each with a margin of 0.25."""
    score = np.array(list(SCORES.values()))
    fields = {"edges": GPT2.index(SCORES), "score": score, "margin": np.full(len(score), 0.25)}
    return Circuit(provenance=RECORD, graph=GPT2, **fields | changes)


def random_scores(graph=GPT2, seed=0, spread=1.0):
    """Scores of both signs. With `spread`, a few nodes carry most of the weight, as in a real model."""
    rng = np.random.default_rng(seed)
    weight = np.exp(spread * np.r_[3, rng.normal(size=len(graph.nodes) - 2), 3])
    sources, destinations = graph.node_ends(np.arange(len(graph)))
    score = rng.normal(0.5, 1, len(graph)) * weight[sources] * weight[destinations] / 1000
    return EdgeScores(provenance=RECORD, graph=graph, edges=None, score=score, margin=np.abs(score) / 4)
