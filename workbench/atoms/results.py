"""What atoms do on a task: their ranking, ablations, doses and cards, and the study that holds them all."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import workbench
from workbench.base.lineage import traced
from workbench.errors import WorkbenchError, check_count, warn
from workbench.options import Natural
from workbench.result import FRAME, Columns, Result, result
from workbench.results.intervals import POSITIVE, Estimate, within
from workbench.results.records import Record
from workbench.sae.dictionary import Dictionary
from workbench.sae.results import SaeEvaluation
from workbench.show import charts
from workbench.show.charts import BLUE, GREEN, GREY, ORANGE, Figure, band, dots, name_rows, spans, subplots
from workbench.show.page import Block, Heading, Highlight, Picture, Table


def movement(effect: Estimate) -> str:
    """An effect, which is a fall in the metric, in words that need no sign."""
    if effect.value < 0:
        return f"a rise of {Estimate(-effect.value, -effect.high, -effect.low)}"
    return f"a fall of {effect}"


@result("atom-ranking", "Atoms ranked by attribution")
class AtomRanking(Result):
    """Atoms by the size of their score: the first-order estimate of the metric's fall on ablation.

    `to_frame()` has columns atom, score, low, high, activation (its mean size) and active (its share of
    positions).
    """

    table: pd.DataFrame
    metric: str
    baseline: Estimate
    examples: int

    _schema = (Columns("table", keys="atom", main="score", measures="activation active"),)

    @traced
    def top(self, n: Natural = 10, *, sign: int = 1) -> list[int]:
        """The atoms that most support the behaviour; with `sign=-1` oppose it, and with `sign=0` either.

        Atoms of both signs cancel when they are ablated together.
        """
        check_count("n", n)
        if sign not in (-1, 0, 1):
            raise WorkbenchError(f"sign is 1, -1 or 0, not {sign!r}.")
        score = self.table["score"]
        atoms = self.table["atom"][score * sign > 0 if sign else score != 0].head(n).tolist()
        if len(atoms) < n:
            warn(f"Only {len(atoms)} atoms have a score of that sign, not {n}.")
        return atoms

    def plot(self) -> Figure:
        shown = self.table.head(15)
        figure, axes = subplots(size=(7, 0.9 + 0.22 * len(shown)))
        dots(axes, spans(shown, "score", ""))
        names = [f"atom {atom}" for atom in shown["atom"]]
        name_rows(axes, names, f"estimated fall in the {self.metric}, with 95% intervals")
        return figure

    def _conclusion(self) -> str:
        first = self.table.iloc[0]
        return (
            f"Of {len(self.table):,} atoms, ablating atom {int(first['atom'])} is estimated to move the "
            f"{self.metric} most: {movement(Estimate.from_row(first, 'score', ''))}."
        )

    def _caveat(self) -> str:
        return (
            "Scores are first-order estimates on the examples that ranked them: check the leaders with "
            "ablate_atoms on others."
        )

    def _lines(self) -> list[str]:
        first, live = self.table.iloc[0], int((self.table["active"] > 0).sum())
        score = Estimate.from_row(first, "score", "")
        return [
            f"The mean {self.metric} over {self.examples:,} examples is {self.baseline}. "
            f"{live:,} of {len(self.table):,} atoms take part.",
            f"Atom {int(first['atom'])} has the largest score, {score}. {self._caveat()}",
        ]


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

    def _outcome(self) -> str:
        options = self.provenance["options"]
        how = "to the corrupted value" if options.get("replacement") == "counterfactual" else "to zero"
        how = how if options["alpha"] == 1 else f"{options['alpha']:g} times the way {how}"
        how = how if options["positions"] is None else f"{how} at positions {options['positions']}"
        which = f"atom {self.atoms[0]}" if len(self.atoms) == 1 else f"{len(self.atoms)} atoms together"
        return f"Ablating {which}, {how}, gives {movement(self.effect)}"

    @traced
    def applied(self, model: Any, *, dictionary: Any = None) -> AbstractContextManager[Any]:
        """Within a `with` block, ablate these atoms in ordinary calls and in generation."""
        from workbench.sae.saelens import load_sae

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
        return workbench.edit_atoms(model, used, atoms=self.atoms, **where)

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
        charts.legend(figure)
        return figure

    def _conclusion(self) -> str:
        said, controls = f"{self._outcome()} in the {self.metric}", self.together[1:].dropna(subset="effect")
        if len(controls):
            row = controls.loc[controls["effect"].abs().idxmax()]
            effect = movement(Estimate.from_row(row, "effect", ""))
            said += f", and the strongest control, {_KINDS[row['ablated']][0]}, gives {effect}"
        return f"{said}."

    def _caveat(self) -> str:
        controls = self.together.iloc[1:]
        ahead = controls["advantage_high"] < 0 if self.effect.value < 0 else controls["advantage_low"] > 0
        level = " or ".join(_KINDS[kind][0] for kind in controls["ablated"][~ahead])
        return level and f"These examples do not show that the atoms do more than {level}."

    def _lines(self) -> list[str]:
        other = "" if self.corrupted is None else f", and {self.corrupted} on the corrupted prompts"
        own = "" if self.provenance["options"].get("held_out", True) else ", which also chose the atoms,"
        lines = [
            f"The mean {self.metric} over {len(self.effects):,} examples{own} is {self.baseline}{other}.",
            f"{self._outcome()}, with an edit of size {self.together['size'].iloc[0]:.3g}.",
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


@result("atom-doses", "Dose curve of atoms")
class AtomDoses(Result):
    """At each dose: the metric's `value`, its fall (`effect`), and its fall under `random` atoms.

    `random` is the mean of the draws, and `random_strongest` the one that does most.
    """

    table: pd.DataFrame
    metric: str

    _schema = (Columns("table", main="effect", measures="dose value random random_strongest"),)

    def plot(self) -> Figure:
        figure, axes = subplots(size=(5.6, 3.2))
        band(axes, self.table["dose"], spans(self.table, "effect", ""), BLUE, "the atoms")
        band(axes, self.table["dose"], spans(self.table, "random"), GREY, "random atoms")
        steered = self.provenance["options"]["mode"] == "steer"
        axes.set_xlabel("amount of each direction added" if steered else "share of the atoms removed (alpha)")
        axes.set_ylabel(f"fall in the {charts.literal(self.metric)}")
        charts.legend(figure)
        return figure

    def _conclusion(self) -> str:
        row = self.table.loc[self.table["dose"].abs().idxmax()]
        effect, random = Estimate.from_row(row, "effect", ""), Estimate.from_row(row, "random")
        control = f", and random atoms give {movement(random)}" * bool(pd.notna(random.value))
        edit = f"{self._lines()[0][:-1]}, at a dose of {row['dose']:g},"
        return f"{edit} gives {movement(effect)} in the {self.metric}{control}."

    def _lines(self) -> list[str]:
        options = self.provenance["options"]
        verb = "Steering with" if options["mode"] == "steer" else "Ablating"
        goal = ", towards their corrupted values" if options.get("replacement") == "counterfactual" else ""
        lines = [f"{verb} atoms {options['atoms']}{goal}."]
        for _, row in self.table.iloc[sorted({0, len(self.table) - 1})].iterrows():
            effect, random = Estimate.from_row(row, "effect", ""), Estimate.from_row(row, "random")
            lines.append(f"A dose of {row['dose']:g} gives {movement(effect)} in the {self.metric}.")
            if pd.notna(random.value):
                lines[-1] += f" Random atoms give {movement(random)} on average"
                if "random_strongest" in row:  # version 1 of the format has none
                    lines[-1] += f", and the strongest of them moves it by {abs(row['random_strongest']):.3g}"
                lines[-1] += "."
        return lines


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
        figure, grid = charts.panels(min(12, len(self.cards)), 3, (3.2, 2))
        for card, axes in zip(self.cards, grid, strict=False):
            card.draw(axes)
        return figure

    def _lines(self) -> list[str]:
        atoms = ", ".join(str(card.atom) for card in self.cards)
        return [f"Cards of atoms {atoms} at {self.provenance['options']['site']}."]

    def _conclusion(self) -> str:
        if not (firing := [card for card in self.cards if card.contexts]):
            return "None of these atoms fires on this data."
        card = max(firing, key=lambda card: float(card.effect or 0))
        return f"Of the atoms shown, atom {card.atom} does most where it is strongest: {self._against(card)}."

    def _against(self, card: AtomCard) -> str:
        effect, control = (one and within(one, POSITIVE) for one in (card.effect, card.control))
        return (
            f"ablated at its {len(card.contexts)} strongest examples, the {self.measure} is {effect}, "
            f"against {control} for an edit of the same length along other atoms"
        )

    def _blocks(self) -> list[Block]:
        return [
            "An atom's number is only its place in the dictionary. Each line on its card is one of its "
            "strongest examples, and the bold number is the atom's peak activation there. The darker a "
            "token's shading, the stronger the activation on it, up to the strongest on the card.",
            *(block for card in self.cards for block in self._card(card)),
        ]

    def _card(self, card: AtomCard) -> list[Block]:
        fires = "It never fires on this data."
        if card.contexts:
            fires = f"It fires on {100 * card.density:.3g}% of the rows; {self._against(card)}."
        blocks: list[Block] = [Heading(f"Atom {card.atom}"), fires]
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
            blocks.append(Picture(figure, "How many rows have each activation."))
        return blocks


def _peak_tokens(card: AtomCard) -> list[str]:
    """The distinct tokens at which the atom's strongest examples peak."""
    peaks = (each["tokens"][np.abs(each["values"]).argmax()] for each in card.contexts if each["tokens"])
    return list(dict.fromkeys(peaks))[:5]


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

    def _conclusion(self) -> str:
        return (self.ablation or self.evaluation)._conclusion()

    def _caveat(self) -> str:
        return (self.ablation or self.evaluation)._caveat()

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
