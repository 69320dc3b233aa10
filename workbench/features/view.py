"""A graph of features as a drawing and as the interactive view."""

from typing import Any

import numpy as np
import pandas as pd

from workbench.edges.results.circuit import MAX_EDGES
from workbench.edges.results.drawing import FILLS, draw_layered
from workbench.show.charts import Figure
from workbench.show.page import Diagram

COLOURS = {"feature": FILLS["m"], "error": "#eceef1", "token": FILLS["i"], "logit": FILLS["l"]}


def account(first: str, node: Any) -> dict[str, list[str]]:
    """What the view says of a node, from its row in a table."""
    lines = [
        first,
        *(f"{verb.title()} {node[verb]}" for verb in ("promotes", "suppresses") if node.get(verb)),
    ]
    return {
        "lines": lines + [f"Active on: {line}" for line in (node.get("examples") or "").split(" | ") if line]
    }


def among(nodes: pd.DataFrame, edges: pd.DataFrame) -> pd.DataFrame:
    """The edges between these nodes, with the places of their ends for the names."""
    places = pd.Index(nodes["name"])
    ends = {end: places.get_indexer(edges[end]) for end in ("source", "target")}
    return edges.assign(**ends)[(ends["source"] >= 0) & (ends["target"] >= 0)].reset_index(drop=True)


def picture(nodes: pd.DataFrame, edges: pd.DataFrame, signs: tuple[str, str]) -> Figure:
    """`nodes` has a `Diagram`'s columns, and `edges` names their ends."""
    edges, rows = among(nodes, edges), np.unique(nodes["row"], return_inverse=True)[1]
    links, scores = edges[["source", "target"]].to_numpy(), edges["score"].to_numpy()
    figure = draw_layered(nodes.assign(row=rows), links, scores, signs=signs)
    figure.axes[0].set_title(f"{len(edges)} of the strongest edges", size=10)
    return figure


def diagram(
    figure: Figure, caption: str, nodes: pd.DataFrame, edges: pd.DataFrame, count: int, signs: tuple[str, str]
) -> Diagram:
    """The view holds the edges between `nodes`, and says how many of all `edges` each node has."""
    degrees = {
        name: edges[end].value_counts().reindex(nodes["name"], fill_value=0).to_numpy()
        for name, end in (("inputs", "target"), ("outputs", "source"))
    }
    held = among(nodes, edges).head(MAX_EDGES // 3).assign(port="")
    shown = nodes[["name", "short", "row", "column", "band", "fill", "account"]].assign(**degrees)
    shown = shown.reset_index(drop=True)
    return Diagram(
        figure, caption, nodes=shown, edges=held, count=min(count, len(held)), total=len(edges), signs=signs
    )
