"""The gates that prompts flip, and edges' effects along the mean direction."""

import pandas as pd

from workbench.across.charts import (
    SHOWN_EDGES,
    SHOWN_GATES,
    caption,
    draw_crossings,
    draw_patches,
    judges,
    printed,
    split_by,
)
from workbench.across.tables import WHOLE, look_up
from workbench.result import Result, result
from workbench.results.columns import Columns
from workbench.results.intervals import Estimate
from workbench.show.figures import Figure, subplots
from workbench.show.page import Block, Details, Heading, Picture, Table

_SETTING = {WHOLE: "the corrupted prompt", "set": "the chosen gates", "random set": "matched random gates"}
_SUM = {
    "along": "along the mean direction",
    "across": "across it",
    "missed": "missed by the split",
    WHOLE: "exact effect",
}
_PATCHES = {
    WHOLE: "the whole edge",
    "patched": "only along the mean",
    "rest patched": "only across the mean",
    "random patched": "only along a random direction",
}


@result("gate-trace", "Edges traced to gates")
class GateTrace(Result):
    """What `trace_gates` returns. An effect is how far the metric falls on held-out pairs.

    `setting` has the effect of giving the chosen gates (`set`) or matched ones (`random set`) their corrupted
    values, beside the gap between the prompts (`whole`). In `parts`, each edge's `along`, `across` and
    `missed` add up to its `whole`; `patched`, `rest patched` and `random patched` are real interventions.
    `nulls` sets `along` against many random directions. `estimates` has the mean rates (`crossing`,
    `random crossing` and, given sides, `other sides crossing`), `setting` as shares of the gap, and `parts`
    as shares of the edges' summed effects.

    `to_frame()` has a row for each chosen gate: its side, the way it is turned, how often, and its effect.
    """

    estimates: dict[str, Estimate]
    table: pd.DataFrame
    setting: pd.DataFrame
    parts: pd.DataFrame
    nulls: pd.DataFrame
    control_size: float  # the length of the random gates' change, as a share of the chosen gates'

    _schema = (
        Columns(
            "table",
            keys="layer gate side turned",
            main="rate",
            measures="fit p other_sides contrast confirmed effect",
        ),
        Columns("setting", keys="side part", main="effect", measures="share"),
        Columns("parts", keys="edge side part", main="effect", measures="share"),
        Columns("nulls", keys="edge layer", measures="energy random_95 p sized_95 sized_p"),
    )

    def plot(self) -> Figure:
        """The real interventions on the gates and on the edges, beside their controls."""
        sides, edges = split_by(self.setting, "side"), split_by(self.parts, "edge")
        heights = [0.7 + 0.5 * min(len(rows), SHOWN_EDGES) for rows in (sides, edges)]
        figure, (above, below) = subplots(2, size=(7.5, 0.8 + sum(heights)), height_ratios=heights)
        metric = self.provenance["options"]["metric"]
        draw_patches(above, sides, _SETTING, "Gates set to their corrupted values, by side", metric)
        draw_patches(below, edges, _PATCHES, "Edges patched along the mean direction", metric)
        return figure

    def _lines(self) -> list[str]:
        options, found = self.provenance["options"], self.estimates
        lines = ["No gate crosses its threshold on the fitting pairs in a way that is particular to a side."]
        if len(self.table):
            others = found.get("other sides crossing")
            whose, elsewhere = "the pairs", ""
            if others is not None:
                whose, elsewhere = "their side's pairs", f" On other sides their net rate is {others:z.0%}."
            lines = [
                f"Gates were chosen on {options['fit_pairs']:,} pairs for crossing their threshold, and "
                f"{options['pairs']:,} {judges(options)} pairs confirm {self.table['confirmed'].sum()} of "
                f"{len(self.table)}. All {len(self.table)} cross in a net {found['crossing']:z.0%} of "
                f"{whose}, and matched random gates in {found['random crossing']:z.0%}.{elsewhere} A "
                "negative rate is a crossing the other way. Brackets are 95% intervals.",
                f"Setting all {len(self.table)} to their corrupted values removes {found['set']:z.1%} of the "
                f"gap of {look_up(self.setting, WHOLE, share=False):z.3g} in the metric "
                f"({options['metric']}), and setting matched random gates {found['random set']:z.1%}.",
            ]
            best = self.table.loc[self.table["effect"].abs().nlargest(3).index]
            doubts = {True: "", False: ", not confirmed"}
            listed = ", ".join(
                f"m{row.layer} gate {row.gate} ({row.effect:z.2g}{doubts[row.confirmed]})"
                for row in best.itertuples()
            )
            lines[-1] += f" The largest parts are those of {listed}."
        strict = self.nulls.set_index("edge")["sized_p"]
        for edge, table in split_by(self.parts, "edge").items():
            lines.append(
                f"{edge} has an effect of {look_up(table, WHOLE, share=False):z.3g}, of which "
                f"{look_up(table, 'along'):z.1%} runs along the mean direction. Patching only that component "
                f"gives {look_up(table, 'patched'):z.1%}, and only that along a random direction "
                f"{look_up(table, 'random patched'):z.1%}. Against random directions that are sent the same "
                f"amount, p = {strict[edge]:.2g}."
            )
        if len(self.nulls) > 1:
            lines.append(
                f"Over the {len(self.nulls)} edges, {found['along']:z.1%} of the summed effects runs along "
                "the mean direction."
            )
        return lines

    def _blocks(self) -> list[Block]:
        options = self.provenance["options"]
        blocks: list[Block] = [
            Picture(
                self.plot(),
                caption(
                    options,
                    f"Lines are 95% intervals. A random mark is the mean of {options['controls']} draws.",
                    len(self.nulls),
                ),
            )
        ]
        if len(self.table):
            blocks += self._gate_blocks()
        patches = {part: f"patched: {label}" for part, label in _PATCHES.items() if part != WHOLE}
        return [
            *blocks,
            Heading("Edges along the mean direction"),
            "An edge's message is what its source writes on the corrupted prompt, less what it writes on the "
            "clean one. The mean direction is that of the residual stream entering the destination's layer, "
            f"on {options['text']}. The mean gradient along the message splits the edge's effect between "
            "the component along that direction and the rest.",
            *(
                block
                for edge, table in split_by(self.parts, "edge").items()
                for block in (Heading(edge, level=3), Table(printed(table, _SUM | patches)))
            ),
            Table(
                self.nulls,
                "Energy is the share of the message's squared length that lies along the mean. 95% of random "
                "directions carry an effect smaller than random_95, and p is the share that carry as much as "
                "the mean direction, of either sign. The sized columns are the stricter control: the amount "
                "that lies along the mean is sent along each random direction.",
            ),
            Details("The numbers", [Table(self.setting, "Setting gates."), Table(self.parts, "Edges.")]),
        ]

    def _gate_blocks(self) -> list[Block]:
        return [
            Heading("Gates that cross their threshold"),
            "A gate is on where its pre-activation is above zero. A pair turns it on if it is on at more "
            "positions of the clean prompt than of the corrupted one. Where the pairs have sides, each side "
            "chose the gates that cross for it and not for the others. The mean gradient on the way to their "
            "corrupted values splits the gates' joint effect among them.",
            Picture(
                draw_crossings(self.table, self.provenance["options"]["metric"]),
                caption(self.provenance["options"], "Lines are 95% intervals.", len(self.table), SHOWN_GATES),
            ),
            Table(
                printed(self.setting, _SETTING | {"advantage": "chosen less random"}),
                "The effect of setting gates to their corrupted values. Random gates are of the same layers, "
                f"and their change is {self.control_size:.0%} as long as the chosen gates'.",
            ),
            Details(
                "The gates",
                [
                    Table(
                        self.table,
                        "Rates count in the direction of turned. Fit is the rate on the pairs that chose the "
                        "gate. p is from a sign test over the test's groups, times the number of gates. A "
                        "gate is confirmed if p is under 0.05 and, given other sides, the interval of its "
                        "contrast with them lies above zero.",
                    )
                ],
            ),
        ]
