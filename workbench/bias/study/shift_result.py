"""How circuits, bias and representations differ between two checkpoints."""

from typing import Any

import numpy as np
import pandas as pd

from workbench.bias.damage.shift_result import RepresentationShift
from workbench.bias.study.charts import draw_shift
from workbench.bias.study.wording import with_intervals
from workbench.edges.scores import EdgeScores
from workbench.result import Result, result
from workbench.results.columns import Columns
from workbench.results.intervals import Estimate
from workbench.show.figures import Figure
from workbench.show.page import Block, Details, Picture, Table


@result("circuit-shift", "Circuits before and after")
class CircuitShift(Result):
    """`table` compares each set-up's circuits, and `scores` has the second model's.

    `bias` is the change on held-out words, `words` each task's PNKA by word, and `training` the record of
    the fine-tune, or None for a checkpoint that the user gave.
    """

    name: str
    training: dict[str, Any] | None
    table: pd.DataFrame
    scores: dict[str, EdgeScores]
    bias: pd.DataFrame
    words: dict[str, RepresentationShift]

    _schema = (
        Columns("table", keys="setup", main="jaccard", measures="ceiling drop same_words chance"),
        Columns("bias", keys="task", main="fall", measures="words spread_fall spread_low spread_high"),
    )

    @property
    def moved(self) -> pd.Series:
        """For each set-up, whether the circuits differ by more than resampling the words explains."""
        return self.table.drop_low > 0

    def plot(self) -> Figure:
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
            f"On held-out words, {row['task']} bias fell by {Estimate.from_row(row, 'fall', ''):.0%}, and "
            "the spread of the log-odds across words by "
            f"{Estimate.from_row(row, 'spread_fall', 'spread_'):.0%}. A negative fall is a rise."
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
