"""Transcoders as a result: one for each layer, with how their training went and how good they are."""

from dataclasses import field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xxhash

from workbench.errors import WorkbenchError
from workbench.result import Columns, Result, result
from workbench.results.intervals import Estimate
from workbench.sae.results import MEANINGS
from workbench.show.charts import Figure, band, spans, subplots
from workbench.show.page import Block, Details, Picture, Table

if TYPE_CHECKING:
    from workbench.models.model import Model

ALL = "all"  # the `layer` of a measure with every transcoder spliced in


@result("transcoders", "Transcoders")
class Transcoders(Result):
    """For each layer, a sparse code of the MLP's input from which its output is estimated.

    A layer's `weights` are `W_enc` and `W_dec`, each with a row for each feature, `b_enc` and `b_dec`, and
    perhaps a JumpReLU's `threshold` and a skip connection's `W_skip`. With `k`, only that many features fire.
    `to_frame()` has the held-out measures of those that were trained here, by layer and with `all` spliced
    in.
    """

    weights: tuple[dict[str, np.ndarray], ...]
    k: int | None
    metadata: dict[str, Any]
    quality: pd.DataFrame = field(default_factory=pd.DataFrame)
    log: pd.DataFrame = field(default_factory=pd.DataFrame)

    _schema = (
        Columns("quality", keys="layer measure", titled="layer", main="value"),
        Columns("log", keys="step", measures="loss unexplained l0 dead"),
    )
    _unmeasured = ("metadata", "k")

    def __post_init__(self) -> None:
        for layer in self.weights:
            for weight in layer.values():
                weight.flags.writeable = False

    def __len__(self) -> int:
        return len(self.weights)

    @cached_property
    def digest(self) -> str:
        """A hash of the weights and their input. A feature's number means something only within one set."""
        found = xxhash.xxh3_64(str([self.k, sorted(self.metadata["reads"].items())]).encode())
        for layer in self.weights:
            for name in sorted(layer):
                found.update(np.ascontiguousarray(layer[name]).data)
        return found.hexdigest()

    def for_model(self, model: "Model") -> "Transcoders":
        """The same transcoders, declared fit for a model such as a fine-tuned one."""
        from workbench.models.given import as_model

        identity, first = as_model(model).identity, self.metadata.get("model_name") or "not named"
        metadata = self.metadata | {"model_name": identity["model"], "workbench_model": identity}
        return replace(self, metadata={"workbench_made_for": first} | metadata)

    def _measure(self, name: str, layer: str = ALL) -> Estimate:
        return Estimate.from_row(self.quality.set_index(["layer", "measure"]).loc[layer, name], "value", "")

    def _by_layer(self, name: str) -> pd.DataFrame:
        return self.quality[(self.quality["measure"] == name) & (self.quality["layer"] != ALL)]

    def plot(self) -> Figure:
        """Each layer's held-out measures."""
        if self.quality.empty:
            raise WorkbenchError(
                "These transcoders came without measures. Try wb.attribution_graph with them."
            )
        labels = {
            "variance_explained": "variance explained",
            "kl": "KL when spliced (nats)",
            "dead": "share dead",
        }
        figure, grid = subplots(1, 3, size=(9, 2.7))
        for axes, (name, label) in zip(grid, labels.items(), strict=True):
            band(axes, range(len(self)), spans(self._by_layer(name), "value", ""))
            axes.set(xlabel="layer", ylabel=label, xticks=range(0, len(self), 1 + len(self) // 9))
            axes.set_ylim(bottom=min(0, axes.get_ylim()[0]))
        return figure

    def _lines(self) -> list[str]:
        latents, width = self.weights[0]["W_dec"].shape
        size = f"Each of the {len(self)} transcoders has {latents:,} features of width {width:,}."
        if self.quality.empty:
            return [size]
        explained = self._by_layer("variance_explained")["value"]
        return [
            "With all transcoders spliced in, the loss on held-out text goes from "
            f"{self._measure('ce_clean').value:.2f} to {self._measure('ce_spliced'):.2f} nats, against "
            f"{self._measure('ce_mean'):.2f} with every MLP at its mean.",
            f"{size} After {len(self.log):,} steps they explain {explained.min():.0%} to "
            f"{explained.max():.0%} of the variance of their MLPs' outputs, with {self.k} features active a "
            "token.",
        ]

    def _blocks(self) -> list[Block]:
        if self.quality.empty:
            return []
        table = self.quality.assign(
            meaning=self.quality["measure"].map(MEANINGS).str.replace("atom", "feature")
        )
        together = table["layer"] == ALL
        return [
            Picture(self.plot(), "On held-out text, with one transcoder spliced in at a time."),
            Table(
                table[together].drop(columns="layer"), "With all of them spliced in, after the first token."
            ),
            Details("Each layer", [Table(table[~together])]),
        ]
