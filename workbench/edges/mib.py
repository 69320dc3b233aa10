"""The circuit JSON of the EAP-IG library and the MIB benchmark."""

import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from workbench.base.files import atomic_file
from workbench.base.hashing import digest
from workbench.base.progress import progress
from workbench.edges.graph import Graph
from workbench.edges.results.checked import CheckedCircuit
from workbench.edges.results.checks import VerifiedTop
from workbench.edges.results.circuit import Circuit, EdgeScores
from workbench.errors import WorkbenchError
from workbench.inputs.text import read_text
from workbench.results.provenance import provenance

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
    path: str | os.PathLike[str], *, model: "Model | None" = None, flip_signs: bool | None = None
) -> ScoredCircuit:
    """Read `(scores, circuit)`: every edge's score, 0 where the file has none, and the edges `in_graph`.

    With `model`, a file for another architecture is refused at once. Published files differ in sign:
    `flip_signs` turns one in which a negative score supports the behaviour. One that seems so is refused
    until `flip_signs` is given, either way. So is a file that scores nodes or picks neurons instead of edges.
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
    _check_about_edges(document, bool(score.any()), path.name)
    if flip_signs is None and score[graph.stages[-1].edges].sum() < 0:
        raise WorkbenchError(
            f"The scores into the logits in {path.name} sum to less than 0, so its signs are probably the "
            "opposite of ours, in which a positive score supports the behaviour. Pass flip_signs=True to "
            "turn them, or flip_signs=False to keep them."
        )
    notes = []
    if len(edges) < len(graph):
        notes.append(f"{path.name} lists {len(edges):,} of {len(graph):,} edges. The others got the score 0.")
    options = {"method": f"the file {path.name}", "flip_signs": bool(flip_signs)}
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
    scores: EdgeScores | Circuit | CheckedCircuit | VerifiedTop | ScoredCircuit | None = None,
    circuit: Circuit | CheckedCircuit | VerifiedTop | Iterable[str] | None = None,
    *,
    overwrite: bool = False,
) -> None:
    """Write scores, a circuit or both, such as what `find_circuit` or `read_mib` returns.

    Beside scores, `circuit` may be the names of edges. Positive supports the behaviour, and an edge with no
    score gets 0.
    """
    if not isinstance(path, str | os.PathLike):
        raise WorkbenchError("Name the file first, as in write_mib('circuit.json', scores).")
    scores, circuit = _to_write(scores, circuit)
    source = circuit if scores is None else scores
    if source is None:
        raise WorkbenchError("Give scores from wb.attribute, a circuit from scores.top(n), or both.")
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


def _to_write(*given: Any) -> tuple[EdgeScores | None, Circuit | None]:
    """The scores of the first that has any, and the circuit of the last."""
    scores = circuit = None
    for item in given:
        for part in (getattr(item, "scores", None), getattr(item, "circuit", item)):
            if isinstance(part, EdgeScores):
                scores = part if scores is None else scores
            elif isinstance(part, Circuit):
                circuit = part
            elif scores is not None and isinstance(part, Iterable):
                edges = Circuit.unique(scores.graph.index(part))
                circuit = Circuit(provenance=scores.provenance, graph=scores.graph, edges=edges)
            elif part is not None:
                raise WorkbenchError(
                    f"Cannot write a {type(part).__name__}. Give scores from wb.attribute, or a circuit from "
                    "scores.top(n) or wb.Circuit.from_edges(model, names)."
                )
    return scores, circuit


def _check_about_edges(document: dict[str, Any], scored: bool, name: str) -> None:
    """The format also holds circuits of nodes and of neurons, of which the edges say little or nothing."""
    listed = document["nodes"] if isinstance(document.get("nodes"), dict) else {}
    nodes = {key: node for key, node in listed.items() if isinstance(node, dict) and key != "logits"}
    for key, node in nodes.items():
        if (
            node.get("in_graph")
            and isinstance(mask := node.get("neurons"), list)
            and any(mask)
            and not all(mask)
        ):
            raise WorkbenchError(
                f"{name} keeps only some neurons of {key[:40]!r}, and a circuit here keeps whole edges. To "
                "read its edges with all their neurons, delete each 'neurons'."
            )
    if scored:
        return
    if any(node.get("score") or node.get("neurons_scores") for node in nodes.values()):
        raise WorkbenchError(
            f"{name} scores nodes or neurons and no edges, and only edge scores can be read. Score the "
            "edges, or delete those scores to read the circuit alone."
        )
    kept = any(node.get("in_graph") for key, node in nodes.items() if key != "input")
    if kept and not any(edge.get("in_graph") for edge in document["edges"].values()):
        raise WorkbenchError(f"{name} keeps nodes but no edges. Set 'in_graph' on the edges between them.")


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
