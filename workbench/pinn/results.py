"""The result of the PhysSAE protocol: its tables and its fields."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from workbench.atoms.alignment_results import LINEAR_NOTE
from workbench.errors import WorkbenchError
from workbench.result import FRAME, Columns, Result, result
from workbench.results.intervals import ANY, POSITIVE, SHARE, Estimate, mean_interval
from workbench.results.records import Record
from workbench.show.charts import (
    BLUE,
    ORANGE,
    PALETTE,
    SKY,
    Figure,
    dots,
    heatmap,
    legend,
    name_rows,
    spans,
    subplots,
)
from workbench.show.page import Block, Details, Picture, Table

CONTROLS = ("pca", "ica", "matched")
_WITH_INTERVALS = ("max_r", "esf80", "pca_ratio", "ica_ratio", "advantage", "gain")


@dataclass(frozen=True, eq=False, repr=False)
class Fields(Record):
    """One run as [concept, (concept, atom, footprint, PCA footprint), t, x], each image scaled to 127."""

    kind = "physsae-fields"
    family: str
    layer: int
    pinn_seed: int
    sae_seed: int
    converged: bool
    half_width: float
    images: np.ndarray


@result("physsae", "PhysSAE")
class PinnStudy(Result):
    """`pinns` has a row for each PINN, `dictionaries` for each SAE, and `runs` for each SAE and concept."""

    pinns: pd.DataFrame
    dictionaries: pd.DataFrame
    runs: pd.DataFrame
    fields: tuple[Fields, ...]

    _schema = (
        Columns(
            FRAME,
            keys="family layer",
            measures="pinns converged error *_r null significant *esf80 advantage *gain *_ratio",
        ),
        Columns("pinns", keys="family pinn_seed", measures="error converged", unjudged="seconds"),
        Columns(
            "dictionaries",
            keys="family layer pinn_seed sae_seed",
            measures="variance_explained l0 dead seed_match",
            unjudged="seconds",
        ),
        Columns(
            "runs",
            keys="family layer pinn_seed sae_seed concept atom",
            main="r",
            measures="r_* null p *esf80 linear r2_* *gain converged",
        ),
    )

    def to_frame(self) -> pd.DataFrame:
        """A row for each family and layer: means over seeds, with 95% intervals over PINN seeds.

        `max_r` is the largest held-out |r| among the concepts; the other figures are means over them. PINNs
        that did not converge are left out, unless no PINN of the family did: `converged` is then 0.
        """
        rows = []
        for (family, layer), runs in self._counted().groupby(["family", "layer"], sort=False):
            pinns = self.pinns[self.pinns["family"] == family]
            row = {
                "family": family,
                "layer": layer,
                "pinns": len(pinns),
                "converged": pinns["converged"].sum(),
            }
            row["error"] = pinns["error"][pinns["pinn_seed"].isin(runs["pinn_seed"])].mean()
            each = _per_dictionary(runs)
            for name, values in each.items():
                found = _over_seeds(str(name), values)
                row |= found.cells(name) if name in _WITH_INTERVALS else {name: found.value}
            rows.append(row)
        return pd.DataFrame(rows)

    def by_concept(self) -> pd.DataFrame:
        """Means over the same seeds for each concept. `significant` is the share of runs with p <= 0.05."""
        columns = ["mean_r", "null", "significant", "esf80", *(f"{name}_esf80" for name in CONTROLS), "gain"]
        return (
            self._counted().groupby(["family", "layer", "concept"], sort=False)[columns].mean().reset_index()
        )

    def plot(self) -> Figure:
        """Each family's alignment against the null, and its footprints against the controls."""
        table = self.to_frame()
        figure, (left, right) = subplots(1, 2, size=(8, 1.6 + 0.35 * len(table)), sharey=True)
        dots(left, table["mean_r"], BLUE, "best atom")
        dots(left, table["null"], SKY, "95% of the null's maximum", "x")
        dots(right, spans(table, "esf80"), BLUE, "best atom")
        for name, colour, marker in zip(CONTROLS, PALETTE[1:], "s^D", strict=False):
            dots(right, table[f"{name}_esf80"], colour, name, marker)
        names = [_name(row.family, row.layer, row.converged) for row in table.itertuples()]
        for axes, label, most in (
            (left, "|r|, mean over concepts", 1.02),
            (right, "ESF80, mean over concepts (low is local)", 0.8),
        ):
            name_rows(axes, names, label, limit=60)
            axes.set_xlim(0, most)
            legend(axes, columns=2)
        return figure

    def plot_fields(self, family: str | None = None, *, layer: int | None = None) -> Figure:
        """Each concept, its atom, the atom's footprint and the PCA control's, from a family's first run."""
        shown = next(
            (f for f in self.fields if family in (None, f.family) and layer in (None, f.layer)), None
        )
        if shown is None:
            known = ", ".join(f"{f.family} (layer {f.layer})" for f in self.fields)
            raise WorkbenchError(f"This study has no fields for {family=}, {layer=}. It has {known}.")
        keys = ["family", "layer", "pinn_seed", "sae_seed"]
        run = self.runs[(self.runs[keys] == [getattr(shown, key) for key in keys]).all(axis=1)]
        figure, grid = subplots(len(run), 4, size=(8.4, 0.7 + 1.3 * len(run)), sharex=True, sharey=True)
        extent = (-shown.half_width, shown.half_width, 0, 1)
        for row, images, line in zip(run.itertuples(), shown.images, grid, strict=True):
            titles = (
                row.concept,
                f"atom {row.atom}: r {row.r:.2f}, p {row.p:.2g}",
                f"its footprint: ESF80 {row.esf80:.3f}",
                f"PCA footprint: ESF80 {row.pca_esf80:.3f}",
            )
            for axes, image, title in zip(line, images, titles, strict=True):
                heatmap(axes, image, 127, signed=True, origin="lower", extent=extent)
                axes.set_title(title, fontsize=9)
            line[0].set_ylabel("t")
        for axes in grid[-1]:
            axes.set_xlabel("x")
        name = _name(shown.family, shown.layer, shown.converged)
        figure.suptitle(
            f"{name}, PINN seed {shown.pinn_seed}, SAE seed {shown.sae_seed}\n"
            "Each panel has its own scale: blue is positive, white zero and red negative.",
            fontsize=10,
            **({} if shown.converged else {"color": ORANGE}),
        )
        return figure

    def _counted(self) -> pd.DataFrame:
        runs = self.runs[self.runs["converged"] | ~self.runs.groupby("family")["converged"].transform("any")]
        return runs.assign(
            mean_r=runs["r"]
            * np.sign(runs["r_chosen"]),  # a sign that flips on held-out tiles counts against it
            significant=runs["p"] <= 0.05,
            advantage=runs["matched_esf80"] - runs["esf80"],
        )

    def _conclusion(self) -> str:
        row = self.to_frame().iloc[0]
        r, advantage = (Estimate.from_row(row, name) for name in ("max_r", "advantage"))
        local = "more local than" if advantage.low > 0 else "not shown to be more local than"
        return (
            f"In layer {row['layer']} of networks trained on the {row['family']} equation, the best atom "
            f"tracks a physical quantity with a correlation of {r:.2f}, and the atoms' effects are {local} "
            "those of matched random atoms."
        )

    def _caveat(self) -> str:
        converged = self.pinns.groupby("family")["converged"].any()
        if failed := ", ".join(converged.index[~converged]):
            return f"No PINN of {failed} converged, so its figures describe networks that do not solve it."
        return LINEAR_NOTE if self.runs["linear"].any() else ""

    def _lines(self) -> list[str]:
        lines = []
        for row in self.to_frame().to_dict("records"):
            found = {name: Estimate.from_row(row, name) for name in _WITH_INTERVALS}
            lines.append(
                f"{_name(row['family'], row['layer'], row['converged'])}: {row['converged']} of "
                f"{row['pinns']} PINNs converged, error {row['error']:.1e}. Max |r| {found['max_r']:.2f}; "
                f"{row['significant']:.0%} of concepts beat the null. PCA's ESF80 over the atoms' "
                f"{found['pca_ratio']:.1f}; advantage over matched atoms {found['advantage']:+.3f}; "
                f"gain of pairs in R² {found['gain']:.2f}."
            )
        return [*lines, LINEAR_NOTE] if self.runs["linear"].any() else lines

    def _blocks(self) -> list[Block]:
        table = self.to_frame()
        plain = table.drop(columns=table.filter(regex="_low$|_high$").columns).set_index(["family", "layer"])
        alignment = "converged error max_r mean_r null significant gain random_gain partner_gain"
        footprints = ["esf80", *(f"{name}_esf80" for name in CONTROLS), "pca_ratio", "ica_ratio", "advantage"]
        pictures = [
            Details(f"Fields: {_name(f.family, f.layer, f.converged)}", [Picture(figure, raster=True)])
            for f in self.fields
            for figure in [self.plot_fields(f.family, layer=f.layer)]
        ]
        tables = {"Concepts": self.by_concept(), "PINNs": self.pinns, "Dictionaries": self.dictionaries}
        return [
            Picture(self.plot()),
            Table(
                plain[alignment.split()].reset_index(), "Alignment and bilateral pairs, on held-out tiles."
            ),
            Table(plain[footprints].reset_index(), "Footprints, on held-out tiles."),
            *pictures,
            *(Details(title, [Table(frame, limit=200)]) for title, frame in tables.items()),
        ]


def _per_dictionary(runs: pd.DataFrame) -> pd.DataFrame:
    """Each SAE's figures, indexed by PINN seed and SAE seed. Ratios are of mean ESF80s."""
    seeds = runs.groupby(["pinn_seed", "sae_seed"])
    footprints = ["esf80", *(f"{name}_esf80" for name in CONTROLS), "advantage"]
    each = seeds[["mean_r", "null", "significant", *footprints, "gain", "random_gain", "partner_gain"]].mean()
    each.insert(0, "max_r", seeds["mean_r"].max())
    return each.assign(
        pca_ratio=each["pca_esf80"] / each["esf80"], ica_ratio=each["ica_esf80"] / each["esf80"]
    )


def _over_seeds(name: str, values: pd.Series) -> Estimate:
    """SAEs of one PINN are not independent, so the PINN is the unit of observation."""
    means = values.groupby("pinn_seed").mean().dropna()
    bounds = SHARE if name.endswith(("esf80", "_r", "null", "significant")) else ANY
    bounds = POSITIVE if name.endswith("ratio") else (-1, 1) if name == "advantage" else bounds
    return mean_interval(means.to_numpy(), bounds=bounds) if len(means) else Estimate(np.nan, np.nan, np.nan)


def _name(family: str, layer: int, converged: int) -> str:
    return f"{family}, layer {layer}" + ("" if converged else ", NOT CONVERGED")
