"""What `workbench sae` saves: a dictionary with everything that was measured on it."""

from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.atoms.ablation_result import AtomAblation
from workbench.atoms.cards_result import AtomCards
from workbench.atoms.dictionary import Dictionary
from workbench.atoms.doses_result import AtomDoses
from workbench.atoms.evaluation_result import SaeEvaluation
from workbench.atoms.ranking_result import AtomRanking
from workbench.errors import WorkbenchError
from workbench.lineage import traced
from workbench.result import Result, result
from workbench.results.columns import FRAME
from workbench.show.figures import Figure
from workbench.show.page import Block, Heading


@result("sae-study", "SAE study")
class SaeStudy(Result):
    """Each part is a result of its own. The study can be passed wherever a dictionary is wanted."""

    dictionary: Dictionary
    evaluation: SaeEvaluation
    cards: AtomCards
    ranking: AtomRanking | None = None
    ablation: AtomAblation | None = None
    doses: AtomDoses | None = None

    _schema = (replace(SaeEvaluation._schema[0], name=FRAME),)

    @property
    def sae(self) -> Any:
        """The `sae_lens.SAE`."""
        return self.dictionary.sae

    @traced
    def applied(self, model: Any) -> AbstractContextManager[Any]:
        """Within a `with` block, ablate the task's leading atoms in ordinary calls and in generation."""
        if self.ablation is None:
            raise WorkbenchError(
                "This study ablated no atoms. Name some with wb.edit_atoms(model, study, ...)."
            )
        return self.ablation.applied(model, dictionary=self.dictionary)

    def to_frame(self) -> pd.DataFrame:
        """The evaluation's table."""
        return self.evaluation.to_frame()

    def plot(self) -> Figure:
        return (self.ablation or self.evaluation).plot()

    def _lines(self) -> list[str]:
        parts = (self.dictionary, self.evaluation, self.ablation)
        return [line for part in parts if part is not None for line in part._lines()]

    def _blocks(self) -> list[Block]:
        text = {True: "Held-out text", False: "Training text", None: "Evaluation"}[self.evaluation.held_out]
        apart = self.ablation is None or self.ablation.provenance["options"].get("held_out", True)
        judges = "the other half" if apart else "prompts that chose them"
        sections = {
            "Training": self.dictionary,
            text: self.evaluation,
            "Atoms ranked on half of the pairs": self.ranking,
            f"The leaders, ablated on {judges}": self.ablation,
            "Dose curve": self.doses,
        }
        blocks: list[Block] = []
        for heading, part in sections.items():
            if part is not None and (shown := part._blocks()):
                blocks += [Heading(heading), *shown]
        return blocks + self.cards._blocks()

    def _write_extras(self, folder: Path) -> None:
        self.dictionary._write_extras(folder)
