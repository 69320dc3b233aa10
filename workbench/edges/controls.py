"""What a circuit is set against."""

import numpy as np

from workbench.edges.graph import Edges, Graph


def matched(graph: Graph, edges: Edges, draws: int, seed: int) -> list[Edges]:
    """The edges, in their order, after the heads of each layer have traded places at random.

    Size, connectivity, layers and MLP edges stay, so only the choice of heads is left to chance.
    """
    rng, heads = np.random.default_rng(seed), np.tile(np.arange(graph.heads), (graph.layers, 1))
    return [graph._with_heads_moved(edges, rng.permuted(heads, axis=1)) for _ in range(draws)]


def random_rankings(graph: Graph, draws: int, seed: int) -> list[Edges]:
    """MIB's baseline. A few random edges seldom join input to logits, so this is a floor and no test."""
    rng = np.random.default_rng(seed)
    return [rng.permutation(len(graph)) for _ in range(draws)]
