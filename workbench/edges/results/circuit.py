"""Edge scores, and the circuits made from the best of them."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, get_args

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from workbench.base.lineage import traced
from workbench.edges.graph import Edges, Graph, largest, name_column, score_ends
from workbench.edges.results.drawing import SIGNS, Sketch, by_strength, draw_circuit
from workbench.errors import WorkbenchError, check_choice, check_count, warn
from workbench.options import GradientMethod, Natural
from workbench.result import FRAME, Columns, Result, result
from workbench.results.intervals import Estimate
from workbench.results.provenance import provenance
from workbench.show.charts import Figure
from workbench.show.page import Block, Diagram, Table

if TYPE_CHECKING:
    from workbench.models.model import Model


@result("circuit", "Circuit")
class Circuit(Result):
    """Edges of one model, with their scores if they have any. Iterating gives their names."""

    graph: Graph
    edges: Edges
    score: Float[np.ndarray, " edge"] | None = None
    margin: Float[np.ndarray, " edge"] | None = None  # half the width of each score's 95% interval
    prompts: np.ndarray | None = None  # hashes of the prompts that selected the edges

    _schema = (
        Columns(FRAME, keys="edge source destination", main="score"),
        Columns("edges", keys="edge", measures="score margin"),
    )

    @classmethod
    def from_edges(cls, model: "Model", names: Iterable[str]) -> "Circuit":
        """The circuit of named edges, such as `m0->a3.h1<q>`. Nothing is pruned."""
        from workbench.models.given import as_model

        model = as_model(model)
        graph = Graph.of(model.anatomy)
        intact = {name: value for name, value in model.identity.items() if name != "edits"}
        record = provenance(intact, data=None, options={"method": "named edges"})
        return cls(provenance=record, graph=graph, edges=cls.unique(graph.index(names)))

    @staticmethod
    def unique(edges: Edges) -> Edges:
        return edges[np.sort(np.unique(edges, return_index=True)[1])]

    def __len__(self) -> int:
        return len(self.edges)

    def __iter__(self) -> Iterator[str]:
        return iter(self.graph.names(self.edges))

    @property
    def nodes(self) -> list[str]:
        """The nodes that the edges touch, in the order in which they run."""
        return list(self.graph.nodes[np.union1d(*self.graph.node_ends(self.edges))])

    @property
    def connected(self) -> bool:
        """Whether some path leads from the input to the logits."""
        return len(self.graph.prune(self.edges)) > 0

    def pruned(self) -> "Circuit":
        """Without the edges that lie on no path from the input to the logits."""
        kept = np.isin(self.edges, self.graph.prune(self.edges))
        score, margin = (None if values is None else values[kept] for values in (self.score, self.margin))
        return replace(self, edges=self.edges[kept], score=score, margin=margin)

    @traced
    def applied(
        self, model: "Model", *, replacement: str = "mean", texts: Any = None, skip: int = 1
    ) -> AbstractContextManager[Any]:
        """Ablate these edges in ordinary calls and in generation, for the length of a `with` block.

        Each carries its source's mean over `texts` (the built-in text by default), or `replacement="zero"`.
        The first `skip` positions and any BOS hold the model's attention sink, and pass untouched.
        """
        from workbench.edges.engine.applied import ablated
        from workbench.models.given import model_to_edit

        return ablated(model_to_edit(model), self, replacement=replacement, texts=texts, skip=skip)

    def to_frame(self) -> pd.DataFrame:
        """Columns edge, source and destination and, where the edges have them, score, low and high."""
        sources, destinations = self.graph.node_ends(self.edges)
        nodes = pd.Series(self.graph.nodes.tolist()).array
        columns = {
            "edge": name_column(self.graph, self.edges),
            "source": nodes.take(sources),
            "destination": nodes.take(destinations),
        }
        return pd.DataFrame(columns | self._numbers())

    def _numbers(self) -> dict[str, np.ndarray]:
        if self.score is None:
            return {}
        if self.margin is None or np.isnan(self.margin).all():
            return {"score": self.score}
        return {"score": self.score} | score_ends(self.provenance, self.score, self.margin)

    def plot(self, edges: int = 30) -> Figure:
        """A layered drawing of up to `edges` edges: the strongest, and those that complete their paths."""
        return draw_circuit(self.graph, self.edges, self.score, edges)

    def _measured(self) -> dict[str, Any]:
        known = {name: part for name in ("score", "margin") if (part := getattr(self, name)) is not None}
        return {"edges": pd.DataFrame(known | {"edge": self.graph.names(self.edges)})}

    def _headline(self) -> dict[str, Any]:
        return {"edges": len(self)}

    def _lines(self) -> list[str]:
        path = "" if self.connected else " They do not connect the input to the logits."
        return [f"{len(self):,} of {len(self.graph):,} edges, between {len(self.nodes)} nodes.{path}"]

    def _conclusion(self) -> str:
        size = f"This circuit holds {len(self):,} of the model's {len(self.graph):,} edges"
        if self.score is None or not len(self):
            return f"{size}."
        best = self.to_frame().iloc[by_strength(self.edges, self.score, 1)[0]]
        return f"{size}, and its strongest is {_scored(best)}."

    def _caveat(self) -> str:
        untested = "This result does not test whether these edges carry the behaviour: wb.evaluate does."
        return untested if self.score is None else f"{_limit_of_scores(self.provenance)} {untested}"

    def _blocks(self) -> list[Block]:
        return [circuit_diagram(self), Table(self.to_frame(), limit=20)]


def _scored(row: pd.Series) -> str:
    score = Estimate(row.score, row.get("low", np.nan), row.get("high", np.nan))
    return f"{row.edge}, with a score of {score}"


def _limit_of_scores(record: dict[str, Any]) -> str:
    method = record["options"].get("method")
    if method in ("exact", "verified"):
        return "Each score is the effect of patching one edge alone, so scores need not add up."
    if method in get_args(GradientMethod):
        return (
            "The scores are estimates from gradients, which this result does not check on held-out pairs. "
            "Their intervals cover the choice of pairs, not the error of the estimate: wb.verify_top "
            "measures that."
        )
    return "Read the scores only as a ranking, which this result does not check on held-out pairs."


MAX_EDGES = 15_000  # about 1 MB of a page
_RANKED = 3000  # the edges that stand for the scores of a whole graph
_OPENING = 30


def circuit_diagram(
    circuit: Circuit,
    *,
    total: int | None = None,
    notes: Mapping[str, str] | None = None,
    remark: str = "",
    accounts: Mapping[str, Mapping[str, Any]] | None = None,
) -> Diagram:
    """The view of up to `MAX_EDGES` edges. It opens on the strongest few, for which it is laid out.

    `total` is the graph's number of edges, if the circuit's are the best of them and stand for them all.
    `notes` are shown on hovering, by edge name, and `remark` ends the caption. `accounts` are shown on
    choosing a node, by its name; `workbench.show.diagram` gives their form.
    """
    graph, score = circuit.graph, circuit.score
    opening = Sketch.of(graph, circuit.edges, by_strength(circuit.edges, score, _OPENING))
    sketch = opening.grown(circuit.edges, by_strength(circuit.edges, score, MAX_EDGES))
    outputs, inputs = _degrees(graph, None if total == len(graph) else circuit.edges)[:, sketch.nodes]
    nodes = sketch.table().assign(inputs=inputs, outputs=outputs)
    nodes.insert(1, "short", [_short(name) for name in nodes["name"]])
    nodes["account"] = [(accounts or {}).get(name) for name in nodes["name"]]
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
        nodes=nodes,
        edges=pd.DataFrame(edges),
        count=len((sketch if score is None else opening).edges),
        total=total or len(circuit),
        ports=("q", "k", "v"),
        signs=SIGNS,
    )


def _degrees(graph: Graph, edges: Edges | None) -> Int[np.ndarray, "2 node"]:
    """How many of `edges`, or of the whole graph's, leave each node, and how many enter it."""
    count = len(graph.nodes)
    if edges is not None:
        return np.stack([np.bincount(ends, minlength=count) for ends in graph.node_ends(edges)])
    sources, destinations = np.array([(stage.sources, stage.destinations) for stage in graph.stages]).T
    entering = np.bincount(graph.destination_nodes, sources.repeat(destinations)).astype(int)
    return np.stack([(np.arange(count)[:, None] < sources) @ destinations, entering])


def _short(name: str) -> str:
    """A node's label where only its layer's band has room for the layer."""
    return {"input": "in", "logits": "out"}.get(name) or name.partition(".h")[2] or "m"


@result("edge-scores", "Edge scores")
class EdgeScores(Result):
    """A score for each of `edges` or, if that is None, for every edge of the graph in its order.

    `margin` is half the width of each score's 95% interval. `per_pair` has the same columns as `score`.
    """

    graph: Graph
    edges: Edges | None
    score: Float[np.ndarray, " edge"]
    margin: Float[np.ndarray, " edge"]
    per_pair: Float[np.ndarray, "pair edge"] | None = None
    groups: Int[np.ndarray, " pair"] | None = None
    prompts: np.ndarray | None = None  # hashes of the prompts that were scored

    _schema = (
        Columns(FRAME, keys="edge", main="score"),
        Columns("edges", keys="edge", measures="score margin"),
    )

    def __len__(self) -> int:
        return len(self.score)

    def __getitem__(self, edge: str) -> float:
        """One edge's score, by name."""
        found = np.flatnonzero(self.numbers == self.graph.index([edge])[0])
        if not len(found):
            raise WorkbenchError(f"The edge {edge!r} was not scored. Add it to edges=.")
        return float(self.score[found[0]])

    @property
    def numbers(self) -> Edges:
        return np.arange(len(self.graph)) if self.edges is None else self.edges

    @property
    def _ranking(self) -> str:
        return "signed" if self.provenance["options"].get("objective") == "maximise" else "absolute"

    def order(self, by: str | None = None) -> Int[np.ndarray, " edge"]:
        """Places in `score`, best first."""
        return self._best(len(self), by)

    def _best(self, n: int, by: str | None = None) -> Int[np.ndarray, " n"]:
        by = by or self._ranking
        check_choice("ranking", by, ("absolute", "signed"))
        return largest(np.abs(self.score) if by == "absolute" else self.score, n)

    @traced
    def top(self, n: Natural, *, by: str | None = None, prune: bool = True) -> Circuit:
        """The circuit of the `n` edges with the largest `absolute` or `signed` score.

        The default is `absolute`, except for scores that were learned to maximise the metric.
        Pruning then drops those that lie on no path from the input to the logits, so fewer may be left.
        """
        check_count("n", n, least=0)
        best = self._best(n, by)
        circuit = Circuit(
            provenance=self.provenance | {"selection": {"top": int(n), "by": by or self._ranking}},
            graph=self.graph,
            edges=self.numbers[best],
            score=self.score[best],
            margin=self.margin[best],
            prompts=self.prompts,
        )
        if prune and n and not circuit.connected:
            warn(
                f"The top {n} edges do not connect the input to the logits, so pruning leaves none. "
                "Take more edges, or pass prune=False."
            )
        return circuit.pruned() if prune else circuit

    def to_frame(self) -> pd.DataFrame:
        """Columns edge, score, low and high: largest absolute score first, or chosen edges in their order."""
        return self.rows(self.order() if self.edges is None else np.arange(len(self)))

    def rows(self, places: Int[np.ndarray, " edge"]) -> pd.DataFrame:
        score, margin = self.score[places], self.margin[places]
        names = name_column(self.graph, self.numbers[places])
        return pd.DataFrame({"edge": names, "score": score} | score_ends(self.provenance, score, margin))

    def plot(self, edges: int = 30) -> Figure:
        """A layered drawing of the strongest edges."""
        check_count("edges", edges)
        return self.top(100 * edges, prune=False).plot(edges)

    def _measured(self) -> dict[str, Any]:
        edges = {"edge": self.graph.names(self.numbers), "score": self.score, "margin": self.margin}
        return {"per_pair": self.per_pair, "edges": pd.DataFrame(edges)}

    def _lines(self) -> list[str]:
        options, best = self.provenance["options"], self.rows(self._best(1)).iloc[0]
        source = (
            f"{options['method']} on {options['pairs']:,} pairs" if "pairs" in options else options["method"]
        )
        return [
            f"{len(self):,} edges, scored by {source}. A positive score supports the behaviour.",
            f"The largest is {best.edge}, at {best.score:.3g}.",
        ]

    def _conclusion(self) -> str:
        return f"Of {len(self):,} scored edges, the leader is {_scored(self.rows(self._best(1)).iloc[0])}."

    def _caveat(self) -> str:
        return _limit_of_scores(self.provenance)

    def _blocks(self) -> list[Block]:
        leaders = self.rows(self._best(20))
        if leaders.low.isna().all():
            table = Table(leaders[["edge", "score"]], "The largest scores. They have no intervals.")
        else:
            table = Table(leaders, "The largest scores, with 95% intervals over pairs.")
        best = self.top(_RANKED if len(self) == len(self.graph) else len(self), prune=False)
        return [circuit_diagram(best, total=len(self)), table]


def require_scores(scores: object, *, whole: bool = False) -> None:
    if not isinstance(scores, EdgeScores):
        raise WorkbenchError(f"Expected the scores that wb.attribute returns, not a {type(scores).__name__}.")
    if whole and not scores.score.any():
        raise WorkbenchError("Every score is 0, so they rank nothing. Score the edges with wb.attribute.")
    if whole and scores.edges is not None:
        raise WorkbenchError("This needs a score for every edge. Use a method other than 'exact'.")
