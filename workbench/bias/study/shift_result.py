"""How circuits, bias and representations differ between two checkpoints."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from workbench.bias.damage.shift_result import RepresentationShift
from workbench.bias.study.wording import interval, with_intervals
from workbench.edges.scores import EdgeScores
from workbench.result import Result
from workbench.show.page import Block, Details, Picture, Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CircuitShift(Result):
    """`table` compares each set-up's circuits, and `scores` has the second model's.

    `bias` is the change on held-out words, `words` each task's PNKA by word, and `training` the record of
    the fine-tune, or None for a checkpoint that the user gave.
    """

    kind = "circuit-shift"
    title = "Circuits before and after"
    name: str
    training: dict[str, Any] | None
    table: pd.DataFrame
    scores: dict[str, EdgeScores]
    bias: pd.DataFrame
    words: dict[str, RepresentationShift]

    @property
    def moved(self) -> pd.Series:
        """For each set-up, whether the circuits differ by more than resampling the words explains."""
        return self.table.drop_low > 0

    def to_frame(self) -> pd.DataFrame:
        return self.table.copy()

    def plot(self) -> "Figure":
        from workbench.bias.study.charts import draw_shift

        return draw_shift(self.table)

    def _lines(self) -> list[str]:
        table, lines = self.table, []
        if done := self.training:
            how = "all weights" if done["lora"] is None else f"LoRA of rank {done['lora']}"
            lines.append(
                f"Fine-tuned {how} on {done['tokens']:,} tokens for {done['epochs']} epochs "
                f"({done['steps']} steps) at a rate of {done['lr']:g}."
            )
            if not np.isnan(done["loss_before"]):
                lines[-1] += (
                    f" The loss on held-out windows went from {done['loss_before']:.2f} to "
                    f"{done['loss_after']:.2f}."
                )
        lines.append(
            f"The circuits before and after overlap by {table.jaccard.mean():.2f} on average, where "
            f"resampling the words alone gives {table.ceiling.mean():.2f}. They differ beyond that in "
            f"{self.moved.sum()} of {len(table)} set-ups."
        )
        lines += [
            f"On held-out words, {row['task']} bias fell by {interval(row, 'fall')}, and the spread of the "
            f"log-odds across words by {interval(row, 'spread_fall', 'spread_')}. A negative fall is a rise."
            for _, row in self.bias.iterrows()
        ]
        if self.provenance["options"].get("metric") in ("m1", "m2"):
            lines.append(
                "That bias counts the first model's top ten tokens, so the spread is the safer measure."
            )
        return lines

    def _blocks(self) -> list[Block]:
        shown = with_intervals(self.table, ".2f", jaccard="", ceiling="ceiling_", drop="drop_")
        return [
            Picture(
                self.plot(), "Circuits of disjoint halves of the words, between and within the two models."
            ),
            Table(
                shown,
                "The column same_words compares circuits that rest on all the words, as the paper does.",
            ),
            *(
                Details(f"Which {task} words moved (PNKA)", [*moved._lines(), *moved._blocks()])
                for task, moved in self.words.items()
            ),
        ]
