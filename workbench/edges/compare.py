"""How alike circuits are, to each other and to what other samples of the pairs would give."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy.stats import hypergeom, spearmanr

from workbench.base.hashing import digest
from workbench.base.progress import progress
from workbench.edges.results.charts import draw_matrix
from workbench.edges.results.checked import CheckedCircuit, circuit_of, names_edges, scores_of
from workbench.edges.results.circuit import Circuit, EdgeScores, require_scores
from workbench.errors import WorkbenchError, check_count
from workbench.options import Natural
from workbench.result import Columns, Result, result
from workbench.results.bootstrap import resample
from workbench.results.provenance import provenance
from workbench.show.charts import GREY, INK, Figure, band, legend, subplots


def split_halves(groups: Int[np.ndarray, " pair"], rng: np.random.Generator) -> Int[np.ndarray, "2 pair"]:
    first = (rng.permutation(groups.max() + 1) % 2)[groups]
    return np.stack([first, 1 - first])


def reweighted(
    per_pair: Float[np.ndarray, "pair edge"], counts: Int[np.ndarray, "draw pair"]
) -> Float[np.ndarray, "draw edge"]:
    return (counts / counts.sum(1, keepdims=True)).astype(per_pair.dtype) @ per_pair


def leaders(score: Float[np.ndarray, " edge"], n: int) -> Int[np.ndarray, " n"]:
    """The places of the `n` largest absolute scores, in no order."""
    return np.argpartition(-np.abs(score), min(n, len(score)) - 1)[:n]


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


_STABLE = 0.9
_DRAWS_AT_ONCE = 20


@result("stability", "Stability of the top edges")
class Stability(Result):
    """`chance` is how often an edge would be selected at random.

    `to_frame()` has each edge that was ever selected: its rank and score on all pairs, and its `frequency`.
    """

    table: pd.DataFrame
    chance: float

    _schema = (Columns("table", keys="edge", main="score", measures="rank frequency"),)

    def plot(self) -> Figure:
        n = self.provenance["options"]["n"]
        shown = self.table[self.table["rank"] <= 3 * n]
        figure, axes = subplots()
        band(axes, shown["rank"], shown.frequency, style="o")
        axes.axvline(n + 0.5, color=INK, lw=0.8, ls="--", label=f"top {n:,}")
        axes.axhline(self.chance, color=GREY, lw=0.8, label="chance")
        axes.set(xlabel="rank on all pairs", ylabel="share of resamples that select the edge")
        legend(figure)
        return figure

    def _lines(self) -> list[str]:
        options = self.provenance["options"]
        top = self.table[self.table["rank"] <= options["n"]].frequency
        return [
            f"Of the top {len(top):,} edges, {int((top >= _STABLE).sum()):,} are selected in at least "
            f"{_STABLE:.0%} of {options['draws']} resamples of the pairs, and {int((top < 0.5).sum()):,} in "
            f"fewer than half. Chance is {self.chance:.2%}."
        ]


def stability(
    scores: EdgeScores | CheckedCircuit, *, n: Natural = 100, draws: Natural = 200, seed: Natural = 0
) -> Stability:
    """Resample the pairs with replacement, and count how often each edge is among the top `n`."""
    scores = scores_of(scores)
    require_scores(scores)
    check_count("n", n)
    check_count("draws", draws)
    if scores.per_pair is None or scores.groups is None:
        raise WorkbenchError("Resampling needs each pair's scores. Call wb.attribute with per_pair=True.")
    if not scores.groups.any():
        raise WorkbenchError("These scores rest on one pair or group, which cannot be resampled. Use more.")
    counts = resample(scores.groups.max() + 1, draws, seed)[:, scores.groups]
    selected = np.zeros(len(scores))
    for start in progress(range(0, draws, _DRAWS_AT_ONCE), "Resampling", unit="batch"):
        for sample in reweighted(scores.per_pair, counts[start : start + _DRAWS_AT_ONCE]):
            selected[leaders(sample, n)] += 1
    order = scores.order()
    ranks = np.flatnonzero((selected[order] > 0) | (np.arange(len(order)) < n))
    table = scores.rows(order[ranks]).assign(rank=ranks + 1, frequency=selected[order[ranks]] / draws)
    record = scores.provenance | {
        "options": scores.provenance["options"] | {"n": n, "draws": draws},
        "seed": seed,
    }
    return Stability(provenance=record, notes=scores.notes, table=table, chance=min(n / len(scores), 1))
