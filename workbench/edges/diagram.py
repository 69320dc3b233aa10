"""A circuit as the report's interactive view."""

from collections.abc import Mapping

import pandas as pd

from workbench.edges.circuit import Circuit
from workbench.edges.sketch import FILLS, SIGNS, Sketch, by_strength
from workbench.show.page import Diagram

MAX_EDGES = 3000
_OPENING = 30


def circuit_diagram(
    circuit: Circuit, *, total: int | None = None, notes: Mapping[str, str] | None = None, remark: str = ""
) -> Diagram:
    """The view of up to `MAX_EDGES` edges. It opens on the strongest few, for which it is laid out.

    `total` is the number of edges that the circuit's were the best of, if the view stands for all of them.
    `notes` are shown on hovering, by edge name, and `remark` ends the caption.
    """
    graph, score = circuit.graph, circuit.score
    opening = Sketch.of(graph, circuit.edges, by_strength(circuit.edges, score, _OPENING))
    sketch = opening.grown(circuit.edges, by_strength(circuit.edges, score, MAX_EDGES))
    names, layers = graph.nodes[sketch.nodes], graph.node_layers[sketch.nodes]
    nodes = {
        "name": names,
        "short": [_short(name) for name in names],
        "row": sketch.rows,
        "column": sketch.x,
        "band": [f"layer {layer}" if 0 <= layer < graph.layers else "" for layer in layers],
        "fill": [FILLS[name[0]] for name in names],
    }
    edges = {
        "source": sketch.links[:, 0],
        "target": sketch.links[:, 1],
        "port": [port.strip("<>") for port in graph.ports[graph.ends(sketch.edges)[1]]],
        **{name: values[sketch.places] for name, values in circuit._numbers().items()},
    }
    if notes:
        edges["note"] = [notes.get(name, "") for name in graph.names(sketch.edges)]
    caption = "The strongest edges, read upwards. Wider lines have larger scores, and dashed ones oppose."
    return Diagram(
        circuit.plot(_OPENING),
        f"{'The edges, read upwards.' if score is None else caption} {remark}".strip(),
        nodes=pd.DataFrame(nodes),
        edges=pd.DataFrame(edges),
        count=len((sketch if score is None else opening).edges),
        total=total or len(circuit),
        ports=("q", "k", "v"),
        signs=SIGNS,
    )


def _short(name: str) -> str:
    """A node's label where only its layer's band has room for the layer."""
    return {"input": "in", "logits": "out"}.get(name) or name.partition(".h")[2] or "m"
