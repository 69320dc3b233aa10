"""What a store holds and what a patching sweep found. Both open without torch."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from workbench.base.progress import size_text
from workbench.errors import check_count
from workbench.result import FRAME, Columns, Result, result
from workbench.results.intervals import (
    ANY,
    Bounds,
    ends,
    fall_bounds,
    mean_interval,
    mean_margin,
    metric_bounds,
)
from workbench.show.charts import BLUE, INK, Figure, dots, heatmap, literal, name_rows, panels, subplots
from workbench.show.page import Block, Heading, Picture, Table

if TYPE_CHECKING:
    from workbench.activations.store import Store

OUTLIER_FACTOR = 10
FILES = ("arrays.safetensors", "report.html", "result.json")
_QUANTILES = {"least": 0, "low": 0.05, "median": 0.5, "high": 0.95, "most": 1}


@result("cache-report", "Cached activations")
class CacheReport(Result):
    """`sites` has each site's row shape and norms; `outliers` has the rows with the most extreme norms."""

    rows: int
    size: int
    sites: pd.DataFrame
    outliers: pd.DataFrame

    _schema = (
        Columns("sites", keys="site shape", measures="norm_* outliers"),
        Columns("outliers", keys="site position", measures="row times_median document window token"),
    )

    def plot(self) -> Figure:
        shown = self.sites.iloc[:: math.ceil(len(self.sites) / 40)]
        figure, axes = subplots(size=(7, 1 + 0.24 * len(shown)))
        dots(axes, shown[["norm_median", "norm_least", "norm_most"]].T, INK, marker="|")
        axes.hlines(range(len(shown)), shown["norm_low"], shown["norm_high"], color=BLUE, linewidth=5)
        if shown["norm_most"].max() > 10 * shown["norm_least"].min() > 0:
            axes.set_xscale("log")
        name_rows(axes, shown["site"], "Norm of a row: range, middle 90% and median", zero=False)
        return figure

    def _conclusion(self) -> str:
        return f"The store holds {self._lines()[0]}"

    def _lines(self) -> list[str]:
        count = len(self.sites)
        where = self.sites["site"].iloc[0] if count == 1 else f"{count} sites"
        text = self.provenance["options"]["text"]
        lines = [f"{self.rows:,} rows at {where}, from {text}: {size_text(self.size)}."]
        if len(self.outliers):
            worst = self.sites.loc[self.sites["outliers"].idxmax()]
            lines.append(
                f"{worst['outliers']:,} rows of {worst['site']} have over {OUTLIER_FACTOR} times the median "
                "norm, and can dominate a mean or a variance. store.outliers() marks them."
            )
        return lines

    def _blocks(self) -> list[Block]:
        columns = ["site", "shape", "norm_median", "norm_most", "outliers"]
        blocks: list[Block] = [Picture(self.plot()), Table(self.sites[columns], limit=200)]
        return [*blocks, Heading("Outliers"), Table(self.outliers)] if len(self.outliers) else blocks

    def write_into(self, folder: Path) -> None:
        """Save beside the shards. The file that marks a result arrives last."""
        scratch = self.save(folder / ".report.partial", overwrite=True)
        for name in FILES:
            (scratch / name).replace(folder / name)
        scratch.rmdir()


def describe(store: "Store") -> CacheReport:
    sites, found = [], []
    for site in store.sites:
        norms, odd = store.norms(site), np.flatnonzero(store.outliers(site))
        spread = {f"norm_{name}": float(np.quantile(norms, share)) for name, share in _QUANTILES.items()}
        shape = " x ".join(map(str, store.shape(site)))
        sites.append({"site": site, "shape": shape, **spread, "outliers": len(odd)})
        for row in odd[np.argsort(-norms[odd], kind="stable")[:10]]:
            found.append((site, int(row), float(norms[row] / spread["norm_median"])))
    worst = sorted(found, key=lambda entry: -entry[2])[:20]
    outliers = pd.DataFrame(worst, columns=["site", "row", "times_median"])
    places = store.index([row for _, row, _ in worst]).reset_index(drop=True)
    return CacheReport(
        provenance=store.provenance,
        notes=store.notes,
        rows=len(store),
        size=len(store) * sum(math.prod(store.shape(site)) for site in store.sites) * store.dtype.itemsize,
        sites=pd.DataFrame(sites),
        outliers=pd.concat([outliers, places], axis=1),
    )


_PANELS = 6
_NO_GAP = "The clean prompts do not score clearly higher, so there may be no behaviour to find."


@result("patching-sweep", "Patching sweep")
class PatchingSweep(Result):
    """Each pair's effect at each layer and `axis` (head or position); NaN where its prompt is too short.

    `clean` and `corrupted` are each pair's unpatched metric, and `tokens` is the longest prompt. A position
    means the same only in pairs of one shape, so means are taken within `shapes`. `labels` has each shape's
    tokens, with a role in brackets where its pairs vary. The last `after` columns are the tokens of long
    answers.
    """

    axis: str
    metric: str
    effects: Float[np.ndarray, "pair layer column"]
    clean: Float[np.ndarray, " pair"]
    corrupted: Float[np.ndarray, " pair"]
    groups: Int[np.ndarray, "pair ..."]
    tokens: tuple[str, ...]
    shapes: Int[np.ndarray, " pair"] | None = None
    labels: tuple[tuple[str, ...], ...] = ()
    after: int = 0

    _schema = (Columns(FRAME, keys="layer head position token", main="effect", measures="shape pairs"),)
    _unmeasured = ("groups", "after")

    def to_frame(self) -> pd.DataFrame:
        """A row a cell: its mean effect, the 95% interval, and how many pairs have that cell.

        A sweep of positions has these cells for each `shape`, with their `token`.
        """
        rows = []
        for shape, members in enumerate(self._members()):
            for column, label in enumerate(self._columns()):
                present = members & ~np.isnan(self.effects[:, 0, column])
                if not present.any():
                    continue
                means, halves = mean_margin(self.effects[present, :, column], self.groups[present])
                token = self.labels[shape][label - self.after] if self.labels else ""
                cells = zip(means, *ends(means, halves, self._bounds()).values(), strict=True)
                rows += [(shape, n, label, token, *cell, int(present.sum())) for n, cell in enumerate(cells)]
        names = ["shape", "layer", self.axis, "token", "effect", "low", "high", "pairs"]
        frame = pd.DataFrame(sorted(rows), columns=names)
        return frame if self.labels else frame.drop(columns=["shape", "token"])

    def plot(self, shapes: int = _PANELS) -> Figure:
        """A heat map for each of the commonest `shapes`, on one scale."""
        check_count("shapes", shapes)
        everyone, options = self._members(), self.provenance["options"]
        maps = [
            self._mean(self.effects[members, :, -len(self.labels[at]) if self.labels else 0 :])
            for at, members in enumerate(everyone[:shapes])
        ]
        width = min(14, 2.8 + 0.3 * max(means.shape[1] for means in maps))
        height = max(3, min(10, 1.6 + 0.24 * len(maps[0])) + 0.6 * bool(self.labels))
        figure, grid = panels(len(maps), 2 if len(maps) > 2 else 1, (max(5, width), height))
        most = max(float(np.nanmax(np.abs(means))) for means in maps) or 1.0
        for at, (axes, means) in enumerate(zip(grid, maps, strict=True)):
            names: list[Any] = list(self._columns()[-means.shape[1] :])
            if self.labels:
                names = [f"{self.labels[at][place - self.after][:14]} ({place})" for place in names]
            table, turn = pd.DataFrame(means, columns=names), 90 * bool(self.labels)
            image = heatmap(axes, table, most, signed=True, turn=turn, origin="lower")
            axes.set(xlabel=self.axis.capitalize(), ylabel="Layer")
            share = f", shape {at}: {everyone[at].sum():,} of {len(self.clean):,} pairs"
            axes.set_title(options["site"] + share * (len(everyone) > 1), fontsize=10)
        change = "Rise in {}\nwhen restored" if options["mode"] == "restore" else "Fall in {}\nwhen corrupted"
        shrink = height / figure.get_figheight()
        figure.colorbar(image, ax=grid, label=change.format(literal(self.metric, 24)), shrink=shrink)
        return figure

    @staticmethod
    def _mean(effects: Float[np.ndarray, "pair layer column"]) -> Float[np.ndarray, "layer column"]:
        return np.ma.masked_invalid(effects).mean(0).filled(np.nan)

    def _members(self) -> list[Bool[np.ndarray, " pair"]]:
        """The pairs of each shape."""
        if self.shapes is None:
            return [np.ones(len(self.clean), bool)]
        return [self.shapes == shape for shape in range(len(self.labels))]

    def _bounds(self) -> Bounds:
        options = self.provenance["options"]
        return ANY if options["mode"] == "restore" else fall_bounds(options.get("metric"))

    def _columns(self) -> range:
        count = self.effects.shape[2]
        return range(count) if self.axis == "head" else range(self.after - count, self.after)

    def _lines(self) -> list[str]:
        bounds = metric_bounds(self.provenance["options"].get("metric"))
        clean, corrupted = (
            mean_interval(values, self.groups, bounds) for values in (self.clean, self.corrupted)
        )
        lines = [f"On {len(self.clean)} pairs the {self.metric} is {clean} clean and {corrupted} corrupted."]
        if mean_interval(self.clean - self.corrupted, self.groups).low <= 0:
            lines.append(_NO_GAP)
        if len(self.labels) > 1:
            lines.append(f"The prompts have {len(self.labels):,} shapes, and each is averaged by itself.")
        return [*lines, self._strongest()]

    def _conclusion(self) -> str:
        said, joined = self._strongest(), ", and on the other half"
        return said.replace(". On the other half", joined) if "its effect" in said else self._lines()[0]

    def _caveat(self) -> str:
        return _NO_GAP * (_NO_GAP in self._lines())

    def _strongest(self) -> str:
        """The cell that half of the groups pick, measured on the other half against the rest of its layer."""
        first = self.groups.reshape(len(self.groups), -1)[:, 0]
        names = np.unique(first)
        if len(names) < 4:
            return "With under four independent pairs, no cell can be chosen on some and checked on others."
        shuffled = np.random.default_rng(self.provenance["seed"]).permutation(names)
        choosing = np.isin(first, shuffled[: len(names) // 2])
        members, groups = self._members(), self.groups[~choosing]
        # By the sum, so that a shape of few pairs does not win by its noise.
        totals = np.abs([np.nansum(self.effects[choosing & rows], 0) for rows in members])
        shape, layer, column = np.unravel_index(totals.argmax(), totals.shape)
        held_out = self.effects[~choosing, layer]
        present = ~np.isnan(held_out[:, column]) & members[shape][~choosing]
        label = f"layer {layer}, {self.axis} {self._columns()[column]}"
        label += f" of shape {shape}" * (len(members) > 1)
        cell = f"The strongest cell on half of the pairs is {label}."
        if not present.any():
            return f"{cell} No prompt of the other half has that shape."
        held_out, groups = held_out[present], groups[present]
        effect = mean_interval(held_out[:, column], groups, self._bounds())
        line = f"{cell} On the other half its effect is {effect}"
        # Tokens that both prompts start with are zero by construction, and would flatter the comparison.
        differing = (self.effects[~choosing][present] != 0).any(1)
        others = np.delete(np.where(differing, held_out, np.nan), column, 1)
        if np.isnan(others).all(1).any():
            return f"{line}."
        control = mean_interval(np.nanmean(others, 1), groups, self._bounds())
        return f"{line}, against {control} for the average other {self.axis} of that layer."

    def _blocks(self) -> list[Block]:
        frame = self.to_frame().sort_values("effect", key=abs, ascending=False)
        caption = "The largest effects on all pairs. Each interval is for its cell alone, not for the search."
        return [Picture(self.plot(), "Each cell's mean effect."), Table(frame, caption, limit=15)]
