"""Cards that describe atoms."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from workbench.atoms.ablation_result import ALONE
from workbench.atoms.wording import movement
from workbench.result import Result, result
from workbench.results.columns import FRAME, Columns
from workbench.results.intervals import Estimate
from workbench.results.records import Record
from workbench.show.charts import panels
from workbench.show.figures import BLUE, Figure, subplots
from workbench.show.page import Block, Heading, Highlight, Picture, Table


@dataclass(frozen=True, eq=False, kw_only=True)
class AtomCard(Record):
    """One atom. `contexts` are its strongest examples: example, peak, tokens, and a value for each token."""

    kind = "atom-card"

    atom: int
    density: float
    counts: np.ndarray
    edges: np.ndarray
    contexts: list[dict[str, Any]]
    tokens: pd.DataFrame | None
    effect: Estimate | None
    control: Estimate | None

    def draw(self, axes: Any) -> None:
        axes.stairs(self.counts, self.edges, fill=True, color=BLUE)
        axes.set(xlabel=f"activation of atom {self.atom}, where it fires", ylabel="rows")
        if self.counts.any():
            axes.set(yscale="log", ylim=(0.7, max(11, 1.3 * self.counts.max())))
            axes.minorticks_off()


@result("atom-cards", "Atom cards")
class AtomCards(Result):
    """Shows itself in a notebook. `cards` holds the data of each atom, in the order asked for."""

    cards: tuple[AtomCard, ...]
    measure: str
    task: pd.DataFrame | None
    metric: str | None

    _schema = (
        Columns(FRAME, keys="atom fires_on promotes", main="effect", measures="density peak control"),
        replace(ALONE, name="task"),
        Columns("tokens", keys="promoted suppressed", measures="promoted_by suppressed_by"),
    )

    def to_frame(self) -> pd.DataFrame:
        """A row for each atom: where it fires, its effect beside the control, and what it promotes."""
        rows = []
        for card in self.cards:
            effect, control = (
                each or Estimate(np.nan, np.nan, np.nan) for each in (card.effect, card.control)
            )
            rows.append(
                {"atom": card.atom, "density": card.density}
                | {"peak": card.contexts[0]["peak"] if card.contexts else 0.0}
                | effect.cells("effect", "")
                | control.cells("control")
                | {"fires_on": "|".join(_peak_tokens(card))}
                | {"promotes": "" if card.tokens is None else "|".join(card.tokens["promoted"][:5])}
            )
        return pd.DataFrame(rows)

    def plot(self) -> Figure:
        """The histograms of the first twelve atoms."""
        figure, grid = panels(min(12, len(self.cards)), 3, (3.2, 2))
        for card, axes in zip(self.cards, grid, strict=False):
            card.draw(axes)
        return figure

    def _lines(self) -> list[str]:
        atoms = ", ".join(str(card.atom) for card in self.cards)
        return [f"Cards of atoms {atoms} at {self.provenance['options']['site']}."]

    def _blocks(self) -> list[Block]:
        return [block for card in self.cards for block in self._card(card)]

    def _card(self, card: AtomCard) -> list[Block]:
        blocks: list[Block] = [Heading(f"Atom {card.atom}")]
        if card.contexts:
            blocks.append(
                f"It fires on {100 * card.density:.3g}% of the rows. Ablated at its {len(card.contexts)} "
                f"strongest examples, the {self.measure} is {card.effect}, against {card.control} for an "
                "edit of the same length along other atoms."
            )
        else:
            blocks.append("It never fires on this data.")
        for _, row in [] if self.task is None else self.task[self.task["atom"] == card.atom].iterrows():
            effect, random = Estimate.from_row(row, "effect", ""), Estimate.from_row(row, "random")
            blocks.append(
                f"On the task, ablating it gives {movement(effect)} in the {self.metric}; matched random "
                f"atoms give {movement(random)}."
            )
        for context in card.contexts:
            shades = [min(1.0, abs(value / card.contexts[0]["peak"])) for value in context["values"]]
            tokens = context["tokens"] or [f"example {context['example']}"]
            blocks.append(Highlight(tokens, shades or [0.0], f"{context['peak']:.3g}"))
        if card.tokens is not None:
            sides = [(side, "  ".join(map(repr, card.tokens[side]))) for side in ("promoted", "suppressed")]
            caption = "By the direct path to the logits, which leaves out what later layers do."
            blocks.append(Table(pd.DataFrame(sides, columns=["", "tokens"]), caption))
        if card.contexts:
            figure, axes = subplots(size=(4.4, 1.6))
            card.draw(axes)
            blocks.append(Picture(figure))
        return blocks


def _peak_tokens(card: AtomCard) -> list[str]:
    """The distinct tokens at which the atom's strongest examples peak."""
    peaks = (each["tokens"][np.abs(each["values"]).argmax()] for each in card.contexts if each["tokens"])
    return list(dict.fromkeys(peaks))[:5]
