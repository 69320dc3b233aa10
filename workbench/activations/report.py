"""What a store holds, as a result that opens without the activations or torch."""

import math
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from workbench.progress import size_text
from workbench.result import Result, result
from workbench.results.columns import Columns
from workbench.show.charts import dots, name_rows
from workbench.show.figures import BLUE, INK, Figure, subplots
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
