"""A causal graph of features and a prediction, with how often each verdict recurs."""

import numpy as np
import pandas as pd

from workbench.result import Columns, Result, result
from workbench.results.intervals import Estimate, share_interval
from workbench.show import charts
from workbench.show.charts import BLUE, GREY, INK, ORANGE, SKY, Figure, spans
from workbench.show.page import Block, Heading, Picture, Table

VERDICTS = ("cause", "possible cause", "confounded", "none")
_COLOURS = dict(zip(VERDICTS, (BLUE, SKY, ORANGE, GREY), strict=True))


@result("causal-graph", "Causal graph")
class CausalGraph(Result):
    """`to_frame()` has each feature's `verdict`, and how often that and each other one recurs.

    `edges` has the whole graph, with a `tail`, an `arrow` or an undecided `circle` at each end. `shuffled` is
    the share of features that get an edge to a shuffled outcome. For atoms, `effect` is the metric's fall
    under ablation, `control` the size of matched atoms' effects, and `confirmed` whether those agree with the
    verdict.
    """

    table: pd.DataFrame
    edges: pd.DataFrame
    shuffled: Estimate

    _schema = (
        Columns(
            "table",
            keys="feature verdict",
            main="frequency",
            measures="cause possible_cause confounded none correlation effect control confirmed",
        ),
        Columns("edges", keys="first second first_mark second_mark"),
    )

    def plot(self) -> Figure:
        """The graph, with the outcome at the top."""
        names = [self.provenance["options"]["outcome"], *self.table["feature"]]
        angles = 2 * np.pi * np.arange(len(names)) / len(names)
        places = dict(zip(names, np.stack([np.sin(angles), np.cos(angles)], 1), strict=True))
        verdicts = dict(zip(self.table["feature"], self.table["verdict"], strict=True))
        figure, axes = charts.subplots(size=(6.2, 5))
        for first, second, *marks in self.edges.itertuples(index=False):
            step = (places[second] - places[first]) / np.linalg.norm(places[second] - places[first])
            ends = places[first] + 0.13 * step, places[second] - 0.13 * step
            verdict = verdicts[first] if second == names[0] else None
            colour, width = (_COLOURS[verdict], 2.0) if verdict else (GREY, 1.0)
            axes.plot(
                *np.transpose(ends),
                color=colour,
                lw=width,
                ls="--" if verdict == "confounded" else "-",
                label=verdict,
            )
            for end, mark, outward in zip(ends, marks, (-step, step), strict=True):
                if mark == "circle":
                    axes.plot(*end, "o", color=colour, mfc="white", ms=6)
                elif mark == "arrow":
                    head = {
                        "arrowstyle": "-|>",
                        "color": colour,
                        "mutation_scale": 15,
                        "shrinkA": 0,
                        "shrinkB": 0,
                    }
                    axes.annotate("", end + 0.03 * outward, end - 0.04 * outward, arrowprops=head)
        for name, (x, y) in places.items():
            axes.plot(x, y, "o", color=INK if name == names[0] else "#d8dce2", ms=11)
            side = "center" if abs(x) < 0.05 else "left" if x > 0 else "right"
            axes.text(1.12 * x, 1.14 * y, charts.literal(name, 20), ha=side, va="center", size=9)
        axes.set(xlim=(-1.7, 1.7), ylim=(-1.25, 1.25), aspect="equal")
        axes.axis("off")
        charts.legend(figure)
        return figure

    def _conclusion(self) -> str:
        table, outcome = self.table, self.provenance["options"]["outcome"]
        counts = [int((table["verdict"] == verdict).sum()) for verdict in VERDICTS]
        first = table.loc[
            table.assign(rank=table["verdict"].map(VERDICTS.index))
            .sort_values(["rank", "frequency"], ascending=[True, False])
            .index[0]
        ]
        return (
            f"Of {len(table)} features, FCI finds {counts[0]} to be a cause of {outcome!r}, {counts[1]} a "
            f"possible cause and {counts[2]} only confounded with it; the verdict “{first['verdict']}” on "
            f"{first['feature']!r} recurs in {Estimate.from_row(first, 'frequency', ''):.0%} of bootstrap "
            "samples."
        )

    def _caveat(self) -> str:
        if len(shaky := self.table["feature"][self.table["frequency"] < 0.5]):
            return f"These verdicts recur in under half of the samples: {', '.join(shaky)}."
        linear = " and sees only linear dependence" * (self.provenance["options"]["test"] == "fisherz")
        return f"FCI takes the rows to be independent{linear}. A feature with no edge may act through others."

    def _lines(self) -> list[str]:
        lines = [
            self._conclusion(),
            f"As a control, {self.shuffled:.0%} of features get an edge to a shuffled outcome.",
        ]
        if "confirmed" in self.table:
            agrees = self.table["confirmed"].to_numpy()
            lines.append(
                f"Ablation confirms {agrees.sum()} of the {len(agrees)} verdicts, or "
                f"{share_interval(agrees):.0%}."
            )
        return [*lines, self._caveat()]

    def _draw_frequencies(self) -> Figure:
        figure, axes = charts.subplots(size=(5.6, 0.9 + 0.3 * len(self.table)))
        shares = self.table.set_index("feature")[[verdict.replace(" ", "_") for verdict in VERDICTS]]
        charts.heatmap(axes, shares.set_axis(VERDICTS, axis=1), 1, spec=".0%")
        axes.set_xlabel("share of bootstrap samples with each verdict")
        return figure

    def _draw_ablation(self) -> Figure:
        figure, axes = charts.subplots(size=(6.4, 1.2 + 0.32 * len(self.table)))
        charts.dots(axes, spans(self.table, "effect"), BLUE, "the atom", shift=-0.15)
        charts.dots(
            axes,
            spans(self.table, "control") * np.sign(self.table["effect"].to_numpy()),
            ORANGE,
            "size for matched atoms",
            "s",
            shift=0.15,
        )
        charts.name_rows(
            axes,
            self.table["feature"] + ": " + self.table["verdict"],
            "fall in the metric when it is ablated",
        )
        charts.legend(figure)
        return figure

    def _blocks(self) -> list[Block]:
        caption = "A plain end is a cause of the other end, an arrowhead is none, and a circle is undecided."
        blocks: list[Block] = [Picture(self.plot(), caption), Picture(self._draw_frequencies())]
        if "confirmed" in self.table:
            rule = "An atom acts if its whole interval lies beyond the mean size for matched atoms."
            blocks += [Heading("Check by ablation"), Picture(self._draw_ablation(), rule)]
        shown = ["feature", "verdict", "frequency", "low", "high", "correlation", "effect", "confirmed"]
        return [*blocks, Table(self.table.filter(shown))]
