"""The circuit JSON of the EAP-IG library and the MIB benchmark."""

import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from workbench.edges.circuit import Circuit
from workbench.edges.finding import CheckedCircuit, circuit_of, scores_of
from workbench.edges.graph import Graph
from workbench.edges.scores import EdgeScores, require_scores
from workbench.errors import WorkbenchError, warn
from workbench.inputs.text import read_text
from workbench.progress import progress
from workbench.results.files import atomic_file
from workbench.results.provenance import digest, provenance

if TYPE_CHECKING:
    from workbench.models.model import Model

MAX_BYTES = 400 * 2**20
MAX_EDGES = 50_000_000
_AT_ONCE = 20_000  # the format has an object for each edge, so it is written in parts
_SIZES = ("n_layers", "n_heads", "d_model")


class ScoredCircuit(NamedTuple):
    scores: EdgeScores
    circuit: Circuit


def read_mib(
    path: str | os.PathLike[str], *, model: "Model | None" = None, flip_signs: bool = False
) -> ScoredCircuit:
    """Read `(scores, circuit)`: every edge's score, 0 where the file has none, and the edges `in_graph`.

    With `model`, a file for another architecture is refused at once. Published files differ in sign:
    `flip_signs` turns one in which a negative score supports the behaviour.
    """
    path = Path(path).expanduser()
    text = read_text(path, limit=MAX_BYTES)[0]
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise WorkbenchError(f"{path.name} is not valid JSON ({str(error)[:100]}). Copy it again.") from error
    graph, entries = _graph(document, path.name), document["edges"]
    if model is not None:
        Graph.of(model.anatomy).require_same(graph, path.name)
    edges = graph.index(entries)
    for name, entry in entries.items():
        value = entry.get("score", 0) if isinstance(entry, dict) else None
        if (
            not isinstance(value, int | float)
            or not abs(value) <= sys.float_info.max
            or entry.get("in_graph", False) not in (0, 1)
        ):
            raise WorkbenchError(
                f"{path.name}: the edge {name!r} needs a finite 'score' and 'in_graph' true or false."
            )
    score = np.zeros(len(graph))
    score[edges] = [(-1 if flip_signs else 1) * entry.get("score", 0) for entry in entries.values()]
    notes = []
    if len(edges) < len(graph):
        notes.append(f"{path.name} lists {len(edges):,} of {len(graph):,} edges. The others got the score 0.")
    if score[graph.stages[-1].edges].sum() < 0:
        notes.append(
            f"The scores into the logits in {path.name} sum to less than 0, so its signs are probably the "
            f"opposite of ours, which changes CPR. Read it with flip_signs={not flip_signs}."
        )
        warn(notes[-1])
    options = {"method": f"the file {path.name}", "flip_signs": flip_signs}
    record = provenance({} if model is None else model.identity, data=digest(text), options=options)
    scores = EdgeScores(
        provenance=record,
        notes=tuple(notes),
        graph=graph,
        edges=None,
        score=score,
        margin=np.full(len(graph), np.nan, dtype=np.float32),
    )
    inside = Circuit.unique(
        edges[np.array([bool(entry.get("in_graph")) for entry in entries.values()], dtype=bool)]
    )
    return ScoredCircuit(scores, Circuit(provenance=record, graph=graph, edges=inside, score=score[inside]))


def write_mib(
    path: str | os.PathLike[str],
    *,
    scores: EdgeScores | CheckedCircuit | None = None,
    circuit: Circuit | CheckedCircuit | None = None,
    overwrite: bool = False,
) -> None:
    """Write `scores`, `circuit` or both.

    Positive supports the behaviour, and an edge with no score gets 0.
    """
    circuit = None if circuit is None else circuit_of(circuit)
    if scores is not None:
        scores = scores_of(scores)
        require_scores(scores)
    source = circuit if scores is None else scores
    if source is None or not isinstance(circuit, Circuit | None):
        raise WorkbenchError("Give scores= from wb.attribute, circuit= from scores.top(n), or both.")
    graph = source.graph
    score, inside = np.zeros(len(graph)), np.zeros(len(graph), dtype=bool)
    nodes = {"input", "logits"}
    if circuit is not None:
        graph.require_same(circuit.graph, "This circuit")
        inside[circuit.edges], score[circuit.edges] = True, 0 if circuit.score is None else circuit.score
        nodes.update(circuit.nodes)
    if scores is not None:
        score[scores.numbers] = scores.score
    head = {
        "cfg": {
            "n_layers": graph.layers,
            "n_heads": graph.heads,
            "parallel_attn_mlp": graph.parallel,
            "d_model": graph.width,
        },
        "nodes": {name: {"in_graph": name in nodes} for name in graph.nodes},
    }
    with atomic_file(path, overwrite=overwrite) as scratch, scratch.open("w", encoding="utf-8") as file:
        file.write(json.dumps(head)[:-1] + ', "edges": {')
        for start in progress(range(0, len(graph), _AT_ONCE), "Writing edges", unit="part"):
            part = np.arange(start, min(start + _AT_ONCE, len(graph)))
            rows = zip(graph.names(part), score[part].tolist(), inside[part].tolist(), strict=True)
            entries = {name: {"score": value, "in_graph": kept} for name, value, kept in rows}
            file.write((", " if start else "") + json.dumps(entries)[1:-1])
        file.write("}}")


def _graph(document: Any, name: str) -> Graph:
    if not isinstance(document, dict) or not all(
        isinstance(document.get(key), dict) for key in ("cfg", "edges")
    ):
        raise WorkbenchError(
            f"{name} is not an EAP-IG or MIB circuit: it needs the objects 'cfg' and 'edges'."
        )
    config = document["cfg"]
    for key in _SIZES:
        if type(config.get(key)) is not int or config[key] < 1:
            raise WorkbenchError(
                f"{name}: cfg.{key} must be a positive whole number, not {config.get(key)!r}."
            )
    if not isinstance(config.get("parallel_attn_mlp"), bool):
        raise WorkbenchError(f"{name}: cfg.parallel_attn_mlp must be true or false.")
    layers, heads, width = (config[key] for key in _SIZES)
    if 3 * (layers * heads) ** 2 > 2 * MAX_EDGES or width > 2**31:
        raise WorkbenchError(
            f"{name} describes a graph over the limit of {MAX_EDGES:,} edges. Check its cfg."
        )
    return Graph(layers, heads, config["parallel_attn_mlp"], width)
