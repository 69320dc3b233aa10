"""Ranking and naming millions of edges, with no Python object for each."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Float, Int

from workbench.edges.graph import Edges, Graph
from workbench.models.bounds import fall_bounds
from workbench.results.intervals import ends


def largest(values: Float[np.ndarray, " edge"], n: int) -> Int[np.ndarray, " n"]:
    """The places of the `n` largest values, largest first and ties in their order, sorting only those."""
    key = -values
    if not 0 < n < len(key) // 2:
        return np.argsort(key, kind="stable")[:n]
    candidates = np.flatnonzero(~(key > np.partition(key, n - 1)[n - 1]))
    return candidates[np.argsort(key[candidates], kind="stable")[:n]]


def name_column(graph: Graph, edges: Edges) -> pd.Series:
    """`graph.names` as a column of a table. From pandas 3 on, the text stays in one Arrow buffer."""
    sources, destinations = graph.ends(edges)
    starts = pa.array(graph.nodes + "->", pa.large_string()).take(sources)
    ends = pa.array(graph.nodes[graph.destination_nodes] + graph.ports, pa.large_string()).take(destinations)
    return pc.binary_join_element_wise(starts, ends, pa.scalar("", pa.large_string())).to_pandas()


def score_ends(provenance: dict[str, Any], score: np.ndarray, margin: np.ndarray) -> dict[str, np.ndarray]:
    """The columns `low` and `high`. Only an exact effect is held to the bounds of a fall in the metric."""
    options = provenance["options"]
    exact = options.get("method") in ("exact", "verified")
    return ends(score, margin, fall_bounds(options.get("metric") if exact else None))
