"""The gates of one model, and of several side by side."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from workbench.base.lineage import traced
from workbench.errors import WorkbenchError, check_choice
from workbench.gates import report
from workbench.gates.figures import FIGURES, scan_figure
from workbench.gates.report import edit_row, shown, verdict_line
from workbench.result import FRAME, Columns, Result, result
from workbench.results.intervals import interval_columns
from workbench.show.charts import Figure
from workbench.show.page import Block, Details, Picture, Table

_LAYERS = Columns(
    "layers",
    keys="layer mechanism",
    measures="gates median_* mean_* *_dominant ratio held_off spearman* release*",
)
_EDITS = Columns("edits", keys="layer test edit", measures="size duty* firing* kl*")
_SOURCES = {
    "layers": "",
    "gates": "",
    "writers": "",
    "edits": "Run probe_gates.",
    "twin": "Run probe_gates with twin=True.",
    "twin-edits": "Run probe_gates with twin=True.",
    "shift": "Pass a second corpus as against=.",
}


@result("gates", "Gate thresholds")
class Gates(Result):
    """What holds each MLP gate at rest, and the evidence for it in each layer."""

    tables: dict[str, pd.DataFrame]
    means: Float[np.ndarray, "layer width"]  # of the residual stream entering each decomposed layer
    depth: int  # the model's number of layers
    documents: int
    positions: int
    sampled_documents: int

    _schema = (
        _LAYERS,
        _EDITS,
        replace(_LAYERS, name="twin"),
        replace(_EDITS, name="twin-edits"),
        Columns(
            "gates",
            keys="layer gate",
            measures="carried norm_bias bias edit coupling resting* measured spread duty* firing",
        ),
        Columns("writers", keys="layer writer kind", measures="share cosine"),
        Columns("shift", keys="layer", measures="cosine* norm_ratio *_shift *_chance resting_spearman"),
    )

    def to_frame(self, table: str = "layers") -> pd.DataFrame:
        """A new DataFrame: `layers`, `gates`, `writers`, `edits`, `twin`, `twin-edits` or `shift`.

        A column's 95% interval is in `<column>_low` and `<column>_high`.
        """
        return self._table(table).copy()

    def direction(self, layer: int) -> Float[np.ndarray, " width"]:
        """The unit mean of the residual stream entering `layer`."""
        layers = self.tables["layers"]["layer"].tolist()
        if layer not in layers:
            raise WorkbenchError(f"Layer {layer!r} was not decomposed. Choose from {layers}.")
        mean = self.means[layers.index(layer)]
        return mean / np.linalg.norm(mean)

    @traced
    def applied(self, model: Any, *, layer: int, dose: float = 0.0) -> Any:
        """A `with` block in which the stream entering `layer` holds `dose` times its mean direction.

        The positions that the decomposition skipped pass untouched.
        """
        from workbench.gates.edits import dosed

        return dosed(model, self, layer, dose)

    def plot(self, table: str = "layers") -> Figure:
        """The figure for `layers`, `writers`, `edits` or `shift`."""
        check_choice("figure", table, FIGURES)
        self._table(table)
        return FIGURES[table](self.tables)

    def _table(self, name: str) -> pd.DataFrame:
        check_choice("table", name, _SOURCES)
        if name not in self.tables:
            raise WorkbenchError(f"This result has no {name!r} table. {_SOURCES[name]}")
        return self.tables[name]

    def _conclusion(self) -> str:
        return report.conclusion(self)

    def _caveat(self) -> str:
        return report.CONVENTION

    def _lines(self) -> list[str]:
        return report.findings(self)

    def _blocks(self) -> list[Block]:
        return report.blocks(self)

    def _csv_tables(self) -> dict[str, pd.DataFrame]:
        return self.tables


# Each column's meaning, and what Tuomi (arXiv 2609.31956) reports for Phi-2's middle layers.
_COLUMNS = {
    "median_coupling": ("Median coupling", "-1.54 to -1.09"),
    "median_bias": ("Median bias", "-0.03 to -0.02"),
    "reference_dominant": ("Share of gates where coupling outweighs bias", "over 0.999"),
    "ratio": ("Coupling over bias", "48 to 56"),
    "spearman": ("Spearman with duty", "0.95"),
    "spearman_random_max": ("The same, best random direction", "at most 0.09"),
    "spearman_null": ("The same, tautology null", ""),
    "mean_fraction": ("Norm of the mean over mean norm", ""),
    "duty_change": ("Removal: change in duty", "+0.24"),
    "control_change": ("Its control: change in duty", ""),
    "firing_multiple": ("Removal: firing multiplied by", "about 9"),
    "firing_over_control": ("Removal: change in firing over control", "23 to 59"),
    "kl_over_control": ("Removal: KL over control", ""),
    "noise_over_control": ("Noise: KL over control", "8 to 42"),
    "twin_median_resting": ("Twin: median resting value", "about 0"),
    "twin_mean_duty": ("Twin: duty", "0.5"),
}


@result("gate-scan", "Gate thresholds across models")
class GateScan(Result):
    """`results` maps each model's name to its own full result."""

    results: dict[str, Gates]

    _schema = (Columns(FRAME, keys="model layer", measures=" ".join(["layers", "present", *_COLUMNS])),)

    def to_frame(self) -> pd.DataFrame:
        """A row for each model, with the figures of its first edited layer."""
        return pd.DataFrame([_summary(name, gates) for name, gates in self.results.items()])

    def plot(self) -> Figure:
        return scan_figure(
            {
                name: gates.to_frame().assign(depth=gates.tables["layers"]["layer"] / max(1, gates.depth - 1))
                for name, gates in self.results.items()
            }
        )

    def _held(self) -> dict[str, Result]:
        return dict(self.results)

    def _comparison(self) -> pd.DataFrame:
        """The table as people read it: a column for each model, and one for the paper."""
        labels, paper = zip(*_COLUMNS.values(), strict=True)
        table = {"": ["Layers with the mechanism", "Figures are for layer", *labels]}
        for _, row in self.to_frame().iterrows():
            cells = [shown(row, name) if name in row else "n/a" for name in _COLUMNS]
            table[row["model"]] = [f"{row['present']} of {row['layers']}", str(row["layer"]), *cells]
        return pd.DataFrame(table | {"Phi-2, as published": ["", "6 to 22 of 32", *paper]})

    def _conclusion(self) -> str:
        name, first = next(iter(self.results.items()))
        return f"In {name}, the first of {len(self.results)} compared, t{first._conclusion()[1:]}"

    def _caveat(self) -> str:
        return report.CONVENTION

    def _lines(self) -> list[str]:
        return [
            f"{name}: the mechanism is {verdict_line(gates.tables['layers'])}."
            for name, gates in self.results.items()
        ]

    def _blocks(self) -> list[Block]:
        caption = (
            "95% intervals over documents. Phi-2's figures are from Tuomi, arXiv 2609.31956, on other text."
        )
        return [
            Table(self._comparison(), caption),
            Picture(self.plot()),
            *(Details(name, [*gates._lines(), *gates._blocks()]) for name, gates in self.results.items()),
        ]


def _summary(name: str, gates: Gates) -> dict[str, Any]:
    layers, edits = gates.tables["layers"], gates.tables["edits"]
    layer = edits["layer"].iloc[0]
    noise = edit_row(edits, layer, "noise").rename(lambda column: column.replace("kl_over", "noise_over"))
    cells = {**noise, **edit_row(edits, layer, "dose"), **layers.set_index("layer").loc[layer]}
    control = edit_row(edits, layer, "dose", "random").filter(like="duty_change")
    cells |= control.rename(lambda column: column.replace("duty", "control"))
    if "twin" in gates.tables:
        cells |= gates.tables["twin"].set_index("layer").loc[layer].add_prefix("twin_")
    columns = [column for name in _COLUMNS for column in interval_columns(name)]
    return {
        "model": name,
        "layers": len(layers),
        "present": int((layers["mechanism"] == "present").sum()),
        "layer": layer,
        **{column: cells[column] for column in columns if column in cells},
    }
