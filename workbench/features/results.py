"""A circuit of features, with its checks."""

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.ticker import PercentFormatter

from workbench.base.lineage import traced
from workbench.edges.results import drawing
from workbench.edges.results.charts import FALL, against_matched
from workbench.edges.results.checked import circuit_of
from workbench.edges.results.circuit import Circuit
from workbench.errors import WorkbenchError
from workbench.features import view
from workbench.result import Columns, Result, result
from workbench.results.intervals import Estimate
from workbench.show import charts
from workbench.show.charts import BLUE, GREY, ORANGE, Figure, spans
from workbench.show.page import Block, Details, Heading, Picture, Table

if TYPE_CHECKING:
    from workbench.models.model import Model

_DRAWN = 30  # edges


@result("feature-circuit", "Circuit of features")
class FeatureCircuit(Result):
    """Features that carry a behaviour. `to_frame()` has a row for each, and `edges` one for each edge.

    A `score` estimates how far the metric falls when the node or edge takes its corrupted value. `change` is
    a feature's clean activation less its corrupted one, summed over positions. `leaders` has the exact
    effects of the leading edges. In `estimates`, `kept` and `removed` are shares of the effect of all
    features, and `covered` is the share of the gap between the clean and the corrupted prompts which that
    effect is.
    """

    nodes: pd.DataFrame
    edges: pd.DataFrame
    estimates: dict[str, Estimate]
    curve: pd.DataFrame
    leaders: pd.DataFrame
    candidates: int
    behaviour: str
    within: pd.DataFrame | None = None

    _schema = (
        Columns("nodes", keys="node", main="score", measures="change layer feature"),
        Columns("edges", keys="source target", main="score"),
        Columns("curve", keys="nodes", main="kept", measures="matched"),
        Columns("leaders", keys="source target", main="score", measures="exact matched"),
        Columns("within", keys="node", measures="in_circuit features score"),
    )

    @property
    def faithfulness(self) -> float:
        """The share of the effect that these features alone reproduce on held-out pairs."""
        return self.estimates["kept"].value

    @property
    def completeness(self) -> float:
        """The share of the effect that goes when they are replaced, and all others stay."""
        return 1 - self.estimates["removed"].value

    @traced
    def applied(
        self, model: "Model", *, nodes: Any = None, dictionaries: Any = None
    ) -> AbstractContextManager[Any]:
        """Set the features, or the `nodes` among them, to zero after the first token, in a `with` block.

        Error nodes stay. A circuit of atoms that was loaded from a folder needs its `dictionaries` again.
        """
        from workbench.features.edit import ablated
        from workbench.models.given import model_to_edit

        return ablated(model_to_edit(model), self, nodes, dictionaries)

    def inside(self, circuit: Any) -> pd.DataFrame:
        """For each head, attention layer or MLP with features here: which, and whether `circuit` has it.

        Features of the residual stream lie in no node, and are left out.
        """
        if not isinstance(circuit := circuit_of(circuit), Circuit):
            raise WorkbenchError(
                f"Expected a circuit, not a {type(circuit).__name__}. See wb.Circuit.from_edges."
            )
        if (layers := circuit.graph.layers) != self.provenance["options"]["layers"]:
            raise WorkbenchError(
                f"That circuit is of a model with {layers} layers, and these features are not."
            )
        theirs = {part for node in circuit.nodes for part in (node, node.partition(".")[0])}
        held = self.nodes[self.nodes["inside"] != ""]
        table = held.groupby(held["inside"].rename("node"), sort=False).agg(
            features=("node", "size"), score=("score", "sum"), names=("node", " ".join)
        )
        table.insert(0, "in_circuit", table.index.isin(theirs))
        return table.reset_index()

    def plot(self) -> Figure:
        """The strongest edges, read upwards."""
        edges = self.edges.head(_DRAWN)
        return view.picture(self._laid_out(edges), edges, drawing.SIGNS)

    def _laid_out(self, edges: pd.DataFrame) -> pd.DataFrame:
        """The ends of `edges`, with a row for each site. Those of the first few get the best places."""
        table = self.nodes[self.nodes["node"].isin(edges[["source", "target"]].to_numpy().ravel())]
        sites = self.provenance["options"]["sites"]
        rows = [{"name": "input", "short": "in", "row": 0}]
        for _, node in table.iterrows():
            score = f"Score {Estimate.from_row(node, 'score', '')}, at {node['site']}."
            rows.append(
                {
                    "name": node["node"],
                    "short": node["node"].rpartition(".")[2],
                    "row": 1 + sites.index(node["site"]),
                }
                | {"band": f"layer {node['layer']}", "account": view.account(score, node)}
                | {"fill": view.COLOURS["error" if node["feature"] < 0 else "feature"]}
            )
        rows.append({"name": "logits", "short": "out", "row": 1 + len(sites)})
        nodes = pd.DataFrame(
            [{"band": "", "fill": view.COLOURS["token"], "account": None} | row for row in rows]
        )
        links = view.among(nodes, edges)[["source", "target"]].to_numpy()
        levels, first = nodes["row"].to_numpy(), np.union1d([0, len(nodes) - 1], links[:_DRAWN]).astype(int)
        x = np.full(len(nodes), np.nan)
        x[first] = drawing.place(
            np.unique(levels[first], return_inverse=True)[1], np.searchsorted(first, links[:_DRAWN])
        )
        return nodes.assign(column=drawing.extend(x, levels, links))

    @property
    def _noun(self) -> str:
        return "atoms" if self.provenance["options"]["dictionaries"] else "neurons"

    def _conclusion(self) -> str:
        errors = int((self.nodes["feature"] < 0).sum())
        also = f", with {errors} error node{'s' * (errors > 1)}," if errors else ""
        return (
            f"{len(self.nodes) - errors:,} of {self.candidates:,} {self._noun}{also} reproduce "
            f"{self.estimates['kept']:z.0%} of the effect of all of them on held-out pairs, such as "
            f"{self.behaviour}."
        )

    def _caveat(self) -> str:
        errors = self.nodes["score"][self.nodes["feature"] < 0].abs().sum() / self.nodes["score"].abs().sum()
        if errors > 0.25:
            return f"Error nodes hold {errors:.0%} of the circuit's scores, which no atom explains."
        if self.estimates["covered"].high < 0.8:
            return (
                f"All {self._noun} together carry only {self.estimates['covered']:z.0%} of the gap between "
                "the clean and the corrupted prompts. The rest goes around their sites."
            )
        return ""

    def _lines(self) -> list[str]:
        found, leaders = self.estimates, self.leaders
        lines = [
            self._conclusion(),
            f"Matched random features reproduce {found['matched kept']:z.0%}: "
            f"{against_matched(found, 'kept')}.",
            f"With the circuit replaced, {found['removed']:z.0%} of the effect is left, and with matched "
            f"features replaced, {found['matched removed']:z.0%}: {against_matched(found, 'removed')}.",
            f"That effect is {found['covered']:z.0%} of the gap between the clean and the corrupted prompts.",
        ]
        if len(leaders):
            sure = np.where(leaders["score"] > 0, leaders["exact_low"] > 0, leaders["exact_high"] < 0).sum()
            lines.append(
                f"Patched alone, {sure} of the {len(leaders)} leading edges have a clear effect of their "
                "score's sign."
            )
        if target := self.provenance["options"]["faithfulness"]:
            lines.insert(
                1, f"Its size is the smallest that was found to reach {target:.0%} on the fitting pairs."
            )
        if self.within is not None and len(self.within):
            inside, held = (
                self.within["features"][self.within["in_circuit"]].sum(),
                self.within["features"].sum(),
            )
            parts = f"{self.within['in_circuit'].sum()} of the {len(self.within)} parts that hold any"
            lines.append(
                f"Of its {held:,} nodes in heads and MLPs, {inside:,} lie inside the edge circuit, which "
                f"has {parts}."
            )
        return [*lines, *filter(None, [self._caveat()])]

    def _draw_curve(self) -> Figure:
        figure, axes = charts.subplots(size=(6, 3.2))
        axes.axhline(1, color=GREY, lw=0.8)
        charts.band(axes, self.curve["nodes"], spans(self.curve, "kept", ""), BLUE, "top features")
        charts.band(
            axes, self.curve["nodes"], spans(self.curve, "matched"), ORANGE, "matched features", "s--"
        )
        charts.count_axis(axes, self.curve["nodes"])
        axes.set(xlabel="features kept", ylabel="faithfulness")
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        charts.legend(figure)
        return figure

    def _draw_leaders(self) -> Figure:
        table = self.leaders
        figure, axes = charts.subplots(size=(7.5, 1.1 + 0.3 * len(table)))
        charts.dots(axes, spans(table, "score", ""), GREY, "estimate (fitting pairs)", "s", shift=-0.22)
        charts.dots(axes, spans(table, "exact"), BLUE, "exact (held-out pairs)")
        charts.dots(axes, spans(table, "matched"), ORANGE, "from a matched feature", "^", shift=0.22)
        charts.name_rows(axes, table["source"] + "->" + table["target"], FALL)
        charts.legend(figure)
        return figure

    def _blocks(self) -> list[Block]:
        caption = "The strongest edges, read upwards. Choose a feature to see what it reads and writes."
        drawn = view.diagram(
            self.plot(), caption, self._laid_out(self.edges), self.edges, _DRAWN, drawing.SIGNS
        )
        words = self.nodes[["node", "score", "low", "high", "change", "promotes", "examples"]]
        blocks: list[Block] = [
            drawn,
            Heading("What each feature reads and writes"),
            Table(
                words,
                "Examples mark the token on which it is largest. Promoted tokens are by the direct path.",
                15,
            ),
            Heading("Checks"),
            Picture(
                self._draw_curve(), "On held-out pairs, with every other feature at its corrupted value."
            ),
        ]
        if len(self.leaders):
            blocks.append(
                Picture(self._draw_leaders(), "Each edge patched alone, with the sites between held clean.")
            )
        if self.within is not None and len(self.within):
            held = self.within.assign(names=self.within["names"].str.split().str[:6].str.join(" "))
            blocks += [
                Heading("Inside the edge circuit"),
                Table(held, "The leading features that each node holds."),
            ]
        return [
            *blocks,
            Details(
                "All edges",
                [Table(self.edges, "Between the 100 leading nodes, on up to 64 fitting pairs.", 20)],
            ),
        ]
