"""The measured effects of ablating atoms, beside their controls."""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from workbench.atoms.dictionary import Dictionary
from workbench.atoms.wording import movement
from workbench.errors import WorkbenchError
from workbench.lineage import traced
from workbench.result import Result, result
from workbench.results.columns import Columns
from workbench.results.intervals import Estimate
from workbench.show.charts import dots, legend, name_rows, spans
from workbench.show.figures import BLUE, GREEN, GREY, ORANGE, Figure, subplots
from workbench.show.page import Block, Picture, Table

ALONE = Columns("table", keys="atom", main="effect", measures="random random_strongest pca ica")
_KINDS = {
    "atoms": ("the atoms", BLUE, "o"),
    "random": ("matched random atoms", GREY, "s"),
    "pca": ("PCA directions", ORANGE, "^"),
    "ica": ("ICA directions", GREEN, "D"),
}


@result("atom-ablation", "Atom ablation")
class AtomAblation(Result):
    """An effect is how far the metric falls: positive means that what was ablated supports the behaviour.

    `to_frame()` has each atom alone: columns atom, effect, low, high, and the same for its controls random,
    pca and ica. `together` has them all at once, with a row for each control, and `effects` has that joint
    effect on each example.
    """

    table: pd.DataFrame
    together: pd.DataFrame
    metric: str
    baseline: Estimate
    corrupted: Estimate | None
    effects: np.ndarray
    dictionary: Dictionary | None

    _schema = (
        ALONE,
        Columns("together", keys="ablated", main="effect", measures="directions strongest size advantage"),
    )

    @property
    def atoms(self) -> list[int]:
        return self.table["atom"].tolist()

    @property
    def effect(self) -> Estimate:
        """The effect of ablating all the atoms together."""
        return Estimate.from_row(self.together.iloc[0], "effect", "")

    @property
    def _how(self) -> str:
        options = self.provenance["options"]
        how = "to the corrupted value" if options.get("replacement") == "counterfactual" else "to zero"
        how = how if options["alpha"] == 1 else f"{options['alpha']:g} times the way {how}"
        return how if options["positions"] is None else f"{how} at positions {options['positions']}"

    @traced
    def applied(self, model: Any, *, dictionary: Any = None) -> AbstractContextManager[Any]:
        """Within a `with` block, ablate these atoms in ordinary calls and in generation."""
        from workbench.atoms.edits import edit_atoms
        from workbench.atoms.lens import load_sae

        options = self.provenance["options"]
        if options.get("replacement") == "counterfactual":
            raise WorkbenchError(
                "This ablation took its values from corrupted prompts, which an ordinary call does not have. "
                "Use wb.edit_atoms(model, dictionary, atoms=result.atoms) to set them to zero."
            )
        if dictionary is None and self.dictionary is None:
            raise WorkbenchError("This result was saved without its dictionary. Pass it as dictionary=.")
        used = load_sae(self.dictionary if dictionary is None else dictionary)
        if used.digest != options["dictionary"]:
            raise WorkbenchError(
                "These atom numbers belong to another dictionary. Pass the one that was ablated."
            )
        where = {name: options[name] for name in ("alpha", "positions", "site")}
        return edit_atoms(model, used, atoms=self.atoms, **where)

    def without_dictionary(self) -> "AtomAblation":
        """A copy that saves without the dictionary's weights."""
        return replace(self, dictionary=None)

    def plot(self) -> Figure:
        shown = self.table.head(15)
        figure, (alone, joint) = subplots(1, 2, size=(8.4, 2 + 0.24 * len(shown)), width_ratios=(3, 2))
        for at, (kind, (label, colour, marker)) in enumerate(_KINDS.items()):
            if kind == "atoms" or kind in shown:
                found = spans(shown, "effect", "") if kind == "atoms" else spans(shown, kind)
                dots(alone, found, colour, label, marker, shift=0.18 * (at - 1.5))
            together = self.together[self.together["ablated"] == kind]
            dots(joint, spans(together, "effect", ""), colour, marker=marker, shift=at)
        fall = f"fall in the {self.metric}"
        name_rows(alone, [f"atom {atom}" for atom in shown["atom"]], fall, "One at a time")
        name_rows(joint, ["atoms", "random", "PCA", "ICA"], fall, "All together")
        legend(figure)
        return figure

    def _lines(self) -> list[str]:
        other = "" if self.corrupted is None else f", and {self.corrupted} on the corrupted prompts"
        which = f"atom {self.atoms[0]}" if len(self.atoms) == 1 else f"{len(self.atoms)} atoms together"
        size = self.together["size"].iloc[0]
        own = "" if self.provenance["options"].get("held_out", True) else ", which also chose the atoms,"
        lines = [
            f"The mean {self.metric} over {len(self.effects):,} examples{own} is {self.baseline}{other}.",
            f"Ablating {which}, {self._how}, gives {movement(self.effect)}, with an edit of size {size:.3g}.",
        ]
        for _, row in self.together.iloc[1:].iterrows():
            control, effect = _KINDS[row["ablated"]][0], Estimate.from_row(row, "effect", "")
            lines.append(f"Control, {control}: {movement(effect)}, size {row['size']:.3g}.")
        return lines

    def _blocks(self) -> list[Block]:
        return [
            Picture(self.plot(), "Measured effects, with 95% intervals over the examples."),
            Table(
                self.together,
                "All together. Size is the root mean square length of the edit. Advantage is the atoms' "
                "effect less the control's. Strongest is the largest effect among the random draws.",
            ),
            Table(
                self.table[[name for name in self.table if not name.endswith(("_low", "_high"))]],
                "One at a time. The nth atom stands against the nth strongest PCA and ICA direction.",
            ),
        ]
