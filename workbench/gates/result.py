"""The result of `decompose_gates` and `probe_gates`."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from workbench.errors import WorkbenchError, check_choice
from workbench.gates import report
from workbench.gates.figures import FIGURES
from workbench.lineage import traced
from workbench.result import Result, result
from workbench.results.columns import Columns
from workbench.show.figures import Figure
from workbench.show.page import Block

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
            measures="carried norm_bias bias coupling resting* measured spread duty* firing",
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

    def _lines(self) -> list[str]:
        return report.findings(self)

    def _blocks(self) -> list[Block]:
        return report.blocks(self)

    def _csv_tables(self) -> dict[str, pd.DataFrame]:
        return self.tables
