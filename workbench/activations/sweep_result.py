"""The result of a patching sweep, and its heat map."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from workbench.result import Result
from workbench.results.intervals import mean_interval, mean_margin
from workbench.show.page import Block, Picture, Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PatchingSweep(Result):
    """Each pair's effect at each layer and `axis` (head or position); NaN where its prompt is too short.

    `clean` and `corrupted` are each pair's unpatched metric, and `tokens` is the longest prompt.
    """

    kind = "patching-sweep"
    title = "Patching sweep"
    axis: str
    metric: str
    effects: Float[np.ndarray, "pair layer column"]
    clean: Float[np.ndarray, " pair"]
    corrupted: Float[np.ndarray, " pair"]
    groups: Int[np.ndarray, " pair"]
    tokens: tuple[str, ...]

    def to_frame(self) -> pd.DataFrame:
        """A row a cell: its mean effect, the 95% interval, and how many pairs have that cell."""
        rows = []
        for column, label in enumerate(self._columns()):
            present = ~np.isnan(self.effects[:, 0, column])
            means, halves = mean_margin(self.effects[present, :, column], self.groups[present])
            for layer, (mean, half) in enumerate(zip(means, halves, strict=True)):
                rows.append((layer, label, mean, mean - half, mean + half, int(present.sum())))
        return pd.DataFrame(sorted(rows), columns=["layer", self.axis, "effect", "low", "high", "pairs"])

    def plot(self) -> "Figure":
        from workbench.show.figures import DIVERGING, literal, subplots

        means, columns = np.nanmean(self.effects, 0), self._columns()
        width, height = min(14, 2.8 + 0.3 * len(columns)), min(10, 1.6 + 0.24 * len(means))
        figure, axes = subplots(size=(max(5, width), max(3, height + 0.6 * bool(self.tokens))))
        most = float(np.abs(means).max()) or 1.0
        image = axes.imshow(means, cmap=DIVERGING, vmin=-most, vmax=most, aspect="auto", origin="lower")
        options = self.provenance["options"]
        change = "Rise in {}\nwhen restored" if options["mode"] == "restore" else "Fall in {}\nwhen corrupted"
        figure.colorbar(image, label=change.format(literal(self.metric, 24)))
        ticks = range(len(columns))[:: -(-len(columns) // 48)]
        if self.tokens:
            axes.set_xticks(
                ticks, [f"{literal(self.tokens[at], 14)} ({columns[at]})" for at in ticks], rotation=90
            )
        else:
            axes.set_xticks(ticks)
        axes.set_yticks(range(len(means))[:: -(-len(means) // 32)])
        axes.set(xlabel="Position, with one prompt's tokens" if self.tokens else "Head", ylabel="Layer")
        axes.set_title(options["site"], fontsize=10)
        return figure

    def _columns(self) -> range:
        count = self.effects.shape[2]
        return range(count) if self.axis == "head" else range(-count, 0)

    def _lines(self) -> list[str]:
        clean, corrupted = (mean_interval(values, self.groups) for values in (self.clean, self.corrupted))
        lines = [f"On {len(self.clean)} pairs the {self.metric} is {clean} clean and {corrupted} corrupted."]
        if mean_interval(self.clean - self.corrupted, self.groups).low <= 0:
            lines.append(
                "The clean prompts do not score clearly higher, so there may be no behaviour to find."
            )
        return [*lines, self._strongest()]

    def _strongest(self) -> str:
        """The cell that half of the groups pick, measured on the other half against the rest of its layer."""
        names = np.unique(self.groups)
        if len(names) < 4:
            return "With under four independent pairs, no cell can be chosen on some and checked on others."
        shuffled = np.random.default_rng(self.provenance["seed"]).permutation(names)
        choosing = np.isin(self.groups, shuffled[: len(names) // 2])
        effects, groups = np.nan_to_num(self.effects), self.groups[~choosing]
        layer, column = np.unravel_index(np.abs(effects[choosing].mean(0)).argmax(), effects.shape[1:])
        held_out = self.effects[~choosing, layer]
        present = ~np.isnan(held_out[:, column])
        label = f"layer {layer}, {self.axis} {self._columns()[column]}"
        cell = f"The strongest cell on half of the pairs is {label}."
        if not present.any():
            return f"{cell} No prompt of the other half is that long."
        held_out, groups = held_out[present], groups[present]
        line = f"{cell} On the other half its effect is {mean_interval(held_out[:, column], groups)}"
        # Tokens that both prompts start with are zero by construction, and would flatter the comparison.
        differing = (self.effects[~choosing][present] != 0).any(1)
        others = np.delete(np.where(differing, held_out, np.nan), column, 1)
        if np.isnan(others).all(1).any():
            return f"{line}."
        control = mean_interval(np.nanmean(others, 1), groups)
        return f"{line}, against {control} for the average other {self.axis} of that layer."

    def _blocks(self) -> list[Block]:
        frame = self.to_frame().sort_values("effect", key=abs, ascending=False)
        caption = "The largest effects on all pairs. Each interval is for its cell alone, not for the search."
        return [Picture(self.plot()), Table(frame, caption, limit=15)]
