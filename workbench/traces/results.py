"""Edges' effects, split over a dictionary's atoms, or along the mean direction and over gates."""

import pandas as pd

from workbench.result import Columns, Result, result
from workbench.results.intervals import Estimate
from workbench.show.charts import Figure, subplots
from workbench.show.page import Block, Details, Heading, Picture, Table
from workbench.traces.tables import (
    SHOWN_EDGES,
    SHOWN_GATES,
    WHOLE,
    caption,
    draw_crossings,
    draw_patches,
    draw_sums,
    judges,
    look_up,
    printed,
    split_by,
)

_SUM = {
    "atoms": "chosen atoms",
    "other atoms": "other atoms",
    "error": "dictionary's error",
    "uncovered": "uncovered positions",
    "missed": "missed by the split",
    WHOLE: "exact effect",
}
_PATCHES = {
    WHOLE: "the whole edge",
    "patched": "only the chosen atoms",
    "rest patched": "all but the chosen atoms",
    "random patched": "only matched random atoms",
}


@result("atom-trace", "Edges traced to atoms")
class AtomTrace(Result):
    """What `trace_atoms` returns. An effect is how far the metric falls on held-out pairs.

    `parts` has each edge's parts, on all pairs and on each side. `atoms`, `other atoms`, `error`, `uncovered`
    and `missed` add up to `whole`. `patched`, `rest patched` and `random patched` are real interventions, and
    `advantage` is the first less the last. `estimates` has each part as a share of the edges' summed effects.
    `control_sizes` has the length of the random atoms' change, as a share of the chosen atoms'.

    `to_frame()` has a row for each chosen atom of each edge: its effect on the fitting pairs, and held out.
    """

    estimates: dict[str, Estimate]
    table: pd.DataFrame
    parts: pd.DataFrame
    control_sizes: dict[str, float]

    _schema = (
        Columns("table", keys="edge atom strongest_on", main="effect", measures="fit effect?(*)"),
        Columns("parts", keys="edge side part", main="effect", measures="share"),
    )

    @property
    def atoms(self) -> dict[str, list[int]]:
        """Each edge's chosen atoms, the strongest on the fitting pairs first."""
        return {edge: self.table["atom"][self.table["edge"] == edge].tolist() for edge in self.control_sizes}

    def plot(self) -> Figure:
        """How the parts add up to each edge's exact effect."""
        return draw_sums(self.parts, self.table, _SUM, self.provenance["options"]["metric"])

    def _conclusion(self) -> str:
        found, count = self.estimates, len(self.atoms)
        return (
            f"Patching only the chosen atoms gives {found['patched']:z.0%} of the effect of {count} "
            f"edge{'s' * (count > 1)} on {judges(self.provenance['options'])} pairs, and patching only "
            f"matched random atoms gives {found['random patched']:z.0%}."
        )

    def _caveat(self) -> str:
        error = self.estimates["error"]
        missing = f"Of the edges' effect, {error:z.0%} runs through a part that no atom describes."
        return missing if abs(error.value) >= 0.1 else ""

    def _lines(self) -> list[str]:
        options = self.provenance["options"]
        lines = [
            f"Atoms of a dictionary of {options['latents']:,} at {options['site']} were chosen on "
            f"{options['fit_pairs']:,} pairs and judged on {options['pairs']:,} {judges(options)} pairs. An "
            f"effect is a fall in the metric ({options['metric']}). Brackets are 95% intervals."
        ]
        for edge, table in split_by(self.parts, "edge").items():
            share = {part: look_up(table, part) for part in table["part"].unique()}
            count, outside = len(self.atoms[edge]), share["uncovered"].value
            uncovered = f"positions that it does not cover {outside:z.0%}, " if abs(outside) > 0 else ""
            lines.append(
                f"{edge} has an effect of {look_up(table, WHOLE, share=False):z.3g}. "
                + ("One atom carries" if count == 1 else f"{count} atoms carry")
                + f" {share['atoms']:z.0%} of it, the other atoms {share['other atoms']:z.0%}, the "
                f"dictionary's error {share['error']:z.0%}, {uncovered}and the linear split misses "
                f"{share['missed']:z.0%}. Patching only the chosen atoms gives {share['patched']:z.0%}, and "
                f"only matched random atoms {share['random patched']:z.0%}."
            )
        if len(self.atoms) > 1:
            found = self.estimates
            lines.append(
                f"Over the {len(self.atoms)} edges, the chosen atoms carry {found['atoms']:z.0%} of the "
                f"summed effects, and the dictionary's error {found['error']:z.0%}."
            )
        return lines

    def _blocks(self) -> list[Block]:
        options, edges = self.provenance["options"], split_by(self.parts, "edge")
        figure, axes = subplots(size=(7.5, 1.3 + 0.6 * min(len(edges), SHOWN_EDGES)))
        draw_patches(axes, edges, _PATCHES, "", options["metric"])
        blocks: list[Block] = [
            Heading("What each edge's effect is made of"),
            "The dictionary splits an edge's message into moves of its atoms, and a change in its error. The "
            "mean gradient along the message gives each part its effect.",
            Picture(
                self.plot(), caption(options, "Each bar starts where the one above it ends.", len(edges))
            ),
            Heading("The check by patching"),
            "The destination receives only a part of the message, and the model runs on from there. Random "
            "atoms are matched in how far the edge moves them; their mark is the mean of "
            f"{options['controls']} draws. Real patches need not add up.",
            Picture(figure, caption(options, "Lines are 95% intervals.", len(edges))),
        ]
        patches = {part: f"patched: {label}" for part, label in _PATCHES.items() if part != WHOLE}
        for edge, table in edges.items():
            atoms = self.table[self.table["edge"] == edge].drop(columns="edge")
            size = f"The random atoms' change is {self.control_sizes[edge]:.0%} as long as the chosen atoms'."
            about = (
                f"Fit is the effect on the pairs that chose the atom. All else is on {judges(options)} pairs."
            )
            shown = printed(table, _SUM | patches | {"advantage": "chosen less random"}, "z.0%")
            inside = [Table(shown, size), Table(atoms, about)] if len(atoms) else [Table(shown)]
            blocks += [Heading(edge), *inside] if len(edges) <= 3 else [Details(edge, inside)]
        return [*blocks, Details("The numbers", [Table(self.parts, "Every part of every edge.")])]


_SETTING = {WHOLE: "the corrupted prompt", "set": "the chosen gates", "random set": "matched random gates"}
_GATE_SUM = {
    "along": "along the mean direction",
    "across": "across it",
    "missed": "missed by the split",
    WHOLE: "exact effect",
}
_GATE_PATCHES = {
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
        draw_patches(below, edges, _GATE_PATCHES, "Edges patched along the mean direction", metric)
        return figure

    def _conclusion(self) -> str:
        found, gates = self.estimates, "No gate was found that the prompts switch for one side alone"
        if len(self.table):
            gates = (
                f"Giving the chosen gates their corrupted values removes {found['set']:z.1%} of the "
                f"behaviour (random gates: {found['random set']:z.1%})"
            )
        return f"{gates}, and {found['along']:z.1%} of the edges' effect runs along the mean direction."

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
        patches = {part: f"patched: {label}" for part, label in _GATE_PATCHES.items() if part != WHOLE}
        return [
            *blocks,
            Heading("Edges along the mean direction"),
            f"The mean direction is that of the destination's layer, on {options['text']}. The mean gradient "
            "along an edge's message splits its effect between the part along it and the rest.",
            *(
                block
                for edge, table in split_by(self.parts, "edge").items()
                for block in (Heading(edge, level=3), Table(printed(table, _GATE_SUM | patches)))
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
            "Where the pairs have sides, each side chose the gates that cross for it and not for the others. "
            "The mean gradient on the way to their corrupted values splits their joint effect among them.",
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
