"""The graph of a transformer: every output that writes to the residual stream, to every later input.

Sources are `input`, heads (`a9.h6`) and MLPs (`m0`). Destinations are a head's `<q>`, `<k>` and `<v>`, MLPs
and `logits`. An edge is a number: destinations in order and, within one, its sources in order. So the
edges into one stage are a [destination, source] block of any vector over edges.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Float, Int

from workbench.errors import WorkbenchError, suggest
from workbench.results.intervals import ends, fall_bounds
from workbench.results.records import Record

if TYPE_CHECKING:
    from workbench.models.anatomy import Anatomy

Edges = Int[np.ndarray, " edge"]


@dataclass(frozen=True)
class Stage:
    """Destinations that read the stream at the same point: a layer's attention, its MLP, or the logits."""

    start: int
    destinations: int
    sources: int

    @property
    def edges(self) -> slice:
        return slice(self.start, self.start + self.destinations * self.sources)


@dataclass(frozen=True)
class Graph(Record):
    kind = "graph"
    layers: int
    heads: int
    parallel: bool
    width: int

    @classmethod
    def of(cls, anatomy: "Anatomy") -> "Graph":
        return cls(anatomy.layers, anatomy.heads, anatomy.parallel, anatomy.width)

    def __len__(self) -> int:
        return self.stages[-1].edges.stop

    def __str__(self) -> str:
        blocks = "parallel" if self.parallel else "serial"
        return f"{self.layers} {blocks} layers of {self.heads} heads and width {self.width}"

    @cached_property
    def stages(self) -> tuple[Stage, ...]:
        """Stage `2 * layer` is that layer's attention, the next is its MLP, and the last is the logits."""
        shapes = []
        for layer in range(self.layers):
            before = self.first_head(layer)
            shapes += [(3 * self.heads, before), (1, before if self.parallel else before + self.heads)]
        shapes.append((1, self.first_head(self.layers)))
        starts = np.cumsum([0] + [rows * columns for rows, columns in shapes])
        return tuple(Stage(int(start), *shape) for start, shape in zip(starts, shapes, strict=False))

    def first_head(self, layer: int) -> int:
        """The node number of a layer's first head. Its other heads follow, then its MLP."""
        return 1 + layer * (self.heads + 1)

    @cached_property
    def nodes(self) -> np.ndarray:
        """Every node's name. All but the last, `logits`, are sources."""
        layers = ([*(f"a{n}.h{h}" for h in range(self.heads)), f"m{n}"] for n in range(self.layers))
        return np.array(["input", *(name for layer in layers for name in layer), "logits"], dtype=object)

    @cached_property
    def node_layers(self) -> Int[np.ndarray, " node"]:
        """-1 for the input, and the number of layers for the logits."""
        return (np.arange(len(self.nodes)) - 1) // (self.heads + 1)

    @cached_property
    def destination_nodes(self) -> Int[np.ndarray, " destination"]:
        within = np.array([*range(self.heads)] * 3 + [self.heads])
        layers = [self.first_head(layer) + within for layer in range(self.layers)]
        return np.concatenate([*layers, [len(self.nodes) - 1]])

    @cached_property
    def ports(self) -> np.ndarray:
        """`<q>`, `<k>`, `<v>` or nothing, for each destination."""
        layer = [f"<{port}>" for port in "qkv" for _ in range(self.heads)] + [""]
        return np.array(layer * self.layers + [""], dtype=object)

    @cached_property
    def _starts(self) -> Int[np.ndarray, " destination"]:
        return np.concatenate([s.start + s.sources * np.arange(s.destinations) for s in self.stages])

    def ends(self, edges: Edges) -> tuple[Edges, Edges]:
        """The source and the destination of each edge."""
        destinations = np.searchsorted(self._starts, edges, side="right") - 1
        return edges - self._starts[destinations], destinations

    def node_ends(self, edges: Edges) -> tuple[Edges, Edges]:
        sources, destinations = self.ends(edges)
        return sources, self.destination_nodes[destinations]

    def _with_heads_moved(self, edges: Edges, places: Int[np.ndarray, "layer head"]) -> Edges:
        """What the edges become when each head goes to `places[layer, head]` of its layer."""
        shift, still = places - np.arange(self.heads), np.zeros((self.layers, 1), dtype=np.int64)
        of_source = np.pad(np.hstack([shift, still]).ravel(), (1, 0))
        of_destination = np.pad(np.hstack([shift, shift, shift, still]).ravel(), (0, 1))
        sources, destinations = self.ends(edges)
        return self._starts[destinations + of_destination[destinations]] + sources + of_source[sources]

    def names(self, edges: Edges) -> np.ndarray:
        sources, destinations = self.ends(edges)
        return (self.nodes + "->")[sources] + (self.nodes[self.destination_nodes] + self.ports)[destinations]

    def index(self, names: Iterable[str]) -> Edges:
        """The numbers of named edges, in the order given."""
        sources = {name: number for number, name in enumerate(self.nodes[:-1])}
        labels = self.nodes[self.destination_nodes] + self.ports
        destinations = {name: number for number, name in enumerate(labels)}
        fan_in = np.diff(self._starts, append=len(self))
        edges = []
        for name in [names] if isinstance(names, str) else names:
            source, arrow, destination = re.sub(r"\s", "", str(name)).partition("->")
            if not arrow:
                raise WorkbenchError(
                    f"{name!r} is not an edge. Write one as 'm0->a3.h1<q>' or 'a9.h6->logits'."
                )
            for end, known in ((source, sources), (destination, destinations)):
                if end not in known:
                    raise WorkbenchError(
                        f"Unknown edge {name!r}: a model with {self} has no such end as {end!r}."
                        + suggest(end, known)
                    )
            if sources[source] >= fan_in[destinations[destination]]:
                raise WorkbenchError(
                    f"Unknown edge {name!r}: {source} does not run before {destination} in this model."
                )
            edges.append(self._starts[destinations[destination]] + sources[source])
        return np.array(edges, dtype=np.int64)

    def prune(self, edges: Edges) -> Edges:
        """Drop, until none is left, the edges of nodes that have no input or no output."""
        sources, destinations = self.node_ends(edges)
        kept = np.ones(len(edges), dtype=bool)
        while True:
            fed, read = np.zeros((2, len(self.nodes)), dtype=bool)
            fed[destinations[kept]] = read[sources[kept]] = fed[0] = read[-1] = True
            alive = kept & fed[sources] & read[destinations]
            if alive.sum() == kept.sum():
                return edges[kept]
            kept = alive

    def require_same(self, other: "Graph", what: str) -> None:
        if self != other:
            raise WorkbenchError(
                f"{what} belongs to a model with {other}, not {self}. Use the model it was made for."
            )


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
