"""Edges' effects, split over a dictionary's atoms."""

import pandas as pd

from workbench.across.charts import SHOWN_EDGES, caption, draw_patches, draw_sums, judges, printed, split_by
from workbench.across.tables import WHOLE, look_up
from workbench.result import Result, result
from workbench.results.columns import Columns
from workbench.results.intervals import Estimate
from workbench.show.figures import Figure, subplots
from workbench.show.page import Block, Details, Heading, Picture, Table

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
            "An edge's message is what its source writes on the corrupted prompt, less what it writes on the "
            "clean one. The dictionary splits it into moves of its atoms, and a change in its error: the "
            "part that no atom describes. The mean gradient along the message gives each part its effect.",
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
