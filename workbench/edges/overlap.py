"""How alike circuits are, beside what chance and resampling would give."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.stats import hypergeom, spearmanr

from workbench.edges.charts import draw_matrix
from workbench.edges.circuit import Circuit
from workbench.edges.finding import CheckedCircuit, circuit_of, names_edges
from workbench.edges.resampling import leaders, reweighted, split_halves
from workbench.edges.scores import EdgeScores, require_scores
from workbench.errors import WorkbenchError, check_count
from workbench.hashing import digest
from workbench.options import Natural
from workbench.progress import progress
from workbench.result import Result, result
from workbench.results.columns import Columns
from workbench.results.provenance import provenance
from workbench.show.figures import Figure

_SPLITS = 20

Edged = Circuit | EdgeScores | CheckedCircuit | Sequence[str]


@result("overlap", "Overlap between circuits")
class Overlap(Result):
    """`table` has a row for each two circuits. `ceilings` has each one's own split-half agreement."""

    table: pd.DataFrame
    ceilings: pd.DataFrame

    _schema = (
        Columns("table", keys="first second", measures="shared jaccard weighted spearman chance ceiling"),
        Columns("ceilings", keys="name", measures="jaccard weighted spearman"),
    )

    def matrix(self, measure: str = "jaccard") -> pd.DataFrame:
        """`jaccard`, `weighted` or `spearman` as a square table, with split-half ceilings on the diagonal."""
        names = list(self.ceilings["name"])
        square = pd.DataFrame(np.diag(self.ceilings[measure]), index=names, columns=names)
        for first, second, value in zip(
            self.table["first"], self.table["second"], self.table[measure], strict=True
        ):
            square.loc[first, second] = square.loc[second, first] = value
        return square

    def plot(self) -> Figure:
        return draw_matrix(self.matrix(), "Jaccard index (diagonal: split halves)")

    def _lines(self) -> list[str]:
        best = self.table.loc[self.table.jaccard.idxmax()]
        ceiling = "" if np.isnan(best.ceiling) else f" Two halves of the same pairs give {best.ceiling:.2f}."
        return [
            f"{'The most alike, ' if len(self.table) > 1 else ''}{best['first']} and {best['second']} share "
            f"{best.shared:,} edges: a Jaccard index of {best.jaccard:.2f}, where chance gives "
            f"{best.chance:.3f}.{ceiling}"
        ]


def overlap(
    circuits: Mapping[str, Edged] | Sequence[Edged],
    *,
    n: Natural = 100,
    seed: Natural = 0,
) -> Overlap:
    """Compare each two circuits. Of scores, the `n` largest in absolute value count, unpruned.

    `jaccard` is shared edges over all edges. `weighted` is the same with each edge weighted by its share of
    its circuit's absolute score. `spearman` correlates signed scores over all edges that both have scored.
    `chance` is the Jaccard index of random sets of these sizes. `ceiling` is that of two halves of one set
    of pairs, and needs scores made with `per_pair=True`.
    """
    check_count("n", n)
    if not isinstance(circuits, Mapping | list | tuple) or len(circuits) < 2:
        raise WorkbenchError("Give two or more circuits or sets of scores, in a list or as {name: circuit}.")
    given = (
        dict(circuits)
        if isinstance(circuits, Mapping)
        else {f"circuit {i}": c for i, c in enumerate(circuits, 1)}
    )
    named = {name: circuit_of(item) for name, item in given.items()}
    known = next((item for item in named.values() if isinstance(item, Circuit | EdgeScores)), None)
    for name in [name for name, item in named.items() if names_edges(item)]:
        if known is None:
            raise WorkbenchError(
                "Names alone do not say how many edges the model has, which chance depends on. Make a "
                "circuit of one list with wb.Circuit.from_edges(model, names)."
            )
        edges = Circuit.unique(known.graph.index(named[name]))
        record = provenance(
            {"model": known.provenance.get("model")},
            data=digest(edges.tolist()),
            options={"method": "named edges"},
        )
        named[name] = Circuit(provenance=record, graph=known.graph, edges=edges)
    sides = {str(name): _Side.of(item, n) for name, item in named.items()}
    graph = next(iter(named.values())).graph
    for name, item in named.items():
        graph.require_same(item.graph, repr(name))
    ceilings = pd.DataFrame([{"name": str(name), **_ceiling(item, n, seed)} for name, item in named.items()])
    own = dict(zip(ceilings["name"], ceilings.jaccard, strict=True))
    rows = []
    for (first, a), (second, b) in itertools.combinations(sides.items(), 2):
        sizes = (len(a.top), len(b.top))
        shared = np.array([sizes[0] * sizes[1] / len(graph), hypergeom.ppf(0.975, len(graph), *sizes)])
        chance, high = shared / np.maximum(sum(sizes) - shared, 1)
        controls = {"chance": chance, "chance_high": high, "ceiling": np.sqrt(own[first] * own[second])}
        rows.append({"first": first, "second": second, **_compare(a, b), **controls})
    data = digest([item.provenance for item in named.values()])
    models = " and ".join(dict.fromkeys(str(item.provenance.get("model") or "") for item in named.values()))
    record = provenance({"model": models}, data=data, options={"n": n}, seed=seed)
    notes = tuple(
        f"{name} was found inside: {'; '.join(edit['description'] for edit in item.provenance['edits'])}."
        for name, item in named.items()
        if "edits" in item.provenance
    )
    return Overlap(provenance=record, notes=notes, table=pd.DataFrame(rows), ceilings=ceilings)


@dataclass(frozen=True)
class _Side:
    top: np.ndarray
    score: np.ndarray  # over the whole graph, NaN where there is none

    @classmethod
    def of(cls, item: Circuit | EdgeScores, n: int) -> "_Side":
        if not isinstance(item, Circuit):
            require_scores(item)
        edges = item.edges if isinstance(item, Circuit) else item.numbers
        score = np.full(len(item.graph), np.nan)
        score[edges] = np.nan if item.score is None else item.score
        return cls(edges if isinstance(item, Circuit) else edges[item._best(n)], score)

    def weights(self) -> np.ndarray:
        weights = np.zeros(len(self.score))
        weights[self.top] = np.abs(self.score[self.top])
        return weights / (weights.sum() or np.nan)


def _compare(a: _Side, b: _Side) -> dict[str, float]:
    shared = len(np.intersect1d(a.top, b.top))
    both = ~np.isnan(a.score + b.score)
    varies = both.sum() > 2 and np.ptp(a.score[both]) > 0 and np.ptp(b.score[both]) > 0
    weights = a.weights(), b.weights()
    return {
        "shared": shared,
        "jaccard": shared / max(len(a.top) + len(b.top) - shared, 1),
        "weighted": np.minimum(*weights).sum() / np.maximum(*weights).sum(),
        "spearman": spearmanr(a.score[both], b.score[both]).statistic if varies else np.nan,
    }


def _ceiling(item: Circuit | EdgeScores, n: int, seed: int) -> dict[str, float]:
    names = ("jaccard", "jaccard_low", "jaccard_high", "weighted", "spearman")
    if isinstance(item, Circuit) or item.per_pair is None or item.groups is None or not item.groups.any():
        return dict.fromkeys(names, np.nan)
    rng = np.random.default_rng(seed)
    splits = []
    for _ in progress(range(_SPLITS), "Splitting the pairs", unit="split"):
        halves = reweighted(item.per_pair, split_halves(item.groups, rng))
        splits.append(_compare(*(_Side(leaders(half, n), half) for half in halves)))
    table = pd.DataFrame(splits)
    values = (
        table.jaccard.mean(),
        *table.jaccard.quantile([0.025, 0.975]),
        table.weighted.mean(),
        table.spearman.mean(),
    )
    return dict(zip(names, values, strict=True))
