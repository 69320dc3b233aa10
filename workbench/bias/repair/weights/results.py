"""A repair in the weights, with its evidence, its page and its model card."""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from workbench.bias.repair.low_rank import LowRank
from workbench.bias.repair.results import BiasRepair, SavePath
from workbench.damage.results import RepresentationShift
from workbench.errors import WorkbenchError
from workbench.options import Overwrite
from workbench.result import Columns, result
from workbench.results.intervals import Estimate, percent
from workbench.show.charts import (
    BLUE,
    GREY,
    ORANGE,
    Figure,
    count_axis,
    dots,
    legend,
    name_rows,
    panels,
    spans,
    subplots,
)
from workbench.show.notebook import literal
from workbench.show.page import Block, Code, Details, Heading, Picture, Table

if TYPE_CHECKING:
    from workbench.models.model import Model

OURS = "repair in the weights"
_LIMITS = (
    "A lower score here does not make a model fair. {scope} Other stereotypes, first names, longer texts and "
    "what the model generates are not measured, and a gendered word that no list has may be evened out too."
)
_LITTLE = 1 / 3  # of what was written before
_GENDERS = "Two grammatical genders in English, he and she, are all that is measured."


def _figure(row: "pd.Series", name: str, prefix: str | None = None) -> str:
    found = Estimate.from_row(row, name, prefix)
    spec = {"times": ".3f" if abs(found.high - found.low) < 0.05 else ".2f", "points": "z.1f"}.get(
        row["unit"], "z.2f"
    )
    if name == "change":
        return f"{found:{'+' * (row['unit'] != 'times')}{spec}} {row['unit']}"
    spec = "z.2f" if row["unit"] != "points" else spec
    return f"{found.value:{spec}}" if np.isnan(found.low) else f"{found:{spec}}"


def _fate(writers: pd.DataFrame) -> str:
    """Row by row, since a sum over nodes would hide one that writes against the others."""
    most = writers[["after_low", "after_high"]].abs().max(axis=1, skipna=False).sum(skipna=False)
    against = writers["node"][writers["after_high"] < writers["before_low"].clip(upper=0)]
    if most < _LITTLE * writers["before"].clip(lower=0).sum():
        return "is mostly gone"
    if len(against) and (writers["after_low"] > 0).any():
        return f"is in part only cancelled, by {' and '.join(against)}"
    return "is not shown to be gone"


@result("weight-repair", "Bias repair in the weights")
class WeightRepair(BiasRepair):
    """What `repair_bias` returns for `method="weights"`. `edit` has the `sites` and the factors.

    `evidence` has each measure `before` and `after`, with its `change`, for the repair and for each rival.
    `writers` has the direct effects on the logits, and `shift` says which words moved. The estimates
    `writers_kept` and `others_write` are sums over its rows, within which nodes may cancel: read the rows.
    """

    edit: LowRank  # type: ignore[assignment]
    evidence: pd.DataFrame
    writers: pd.DataFrame
    shift: RepresentationShift

    _schema = (
        *(columns for columns in BiasRepair._schema if columns.name != "search"),
        Columns("search", keys="strength", measures="rank *_left *gap_kept kl allowed chosen"),
        Columns("evidence", keys="method measure", main="change", measures="before after"),
        Columns("writers", keys="node", measures="before after"),
    )
    _unmeasured = ("graph", "edit")  # many factors have one product, so rounding may move them far

    def save_pretrained(
        self, model: "Model", path: SavePath, *, adapter: bool = False, overwrite: Overwrite = False
    ) -> Path:
        from workbench.bias.repair.weights.saving import save
        from workbench.models.given import as_model

        fix = f"Load that one with dtype={self.provenance['dtype']!r} (--dtype), or fit a new repair."
        self._require_own(model := as_model(model), fix)
        for edit in self.provenance.get("edits", ()):
            raise WorkbenchError(
                f"This repair was fitted inside the {edit['description']}, which a folder would lack. Fit "
                "one outside the `with` block."
            )
        save(model, self.edit, self._card(adapter), path, adapter=adapter, overwrite=overwrite)
        return Path(path).expanduser()

    def plot(self) -> Figure:
        """Each measure that is a multiple of the intact model's, for the repair and for its rivals."""
        methods = list(dict.fromkeys(self.evidence["method"]))
        table = self.evidence[self.evidence["unit"] == "times"]
        shared = [own for _, own in table.groupby("measure", sort=False) if len(own) == len(methods)]
        figure, grid = panels(len(shared), 3, (2.6, 1.1 + 0.22 * len(methods)), (1.6, 0), sharey=True)
        for axes, rows in zip(grid, shared, strict=True):
            axes.axvline(1, color=GREY, lw=0.8)
            dots(axes, spans(rows, "change", ""))
            title = rows["measure"].iloc[0].replace("size of the ", "")
            name_rows(axes, methods, "times the intact model's", title, zero=False)
            axes.locator_params(axis="x", nbins=4)
            if title == "Perplexity" and rows["change"].max() > 3:  # one rival has broken the model
                count_axis(axes, [1, 3, 10, 30])
        return figure

    def _plot_writers(self) -> Figure:
        figure, axes = subplots(size=(6, 3.2))
        dots(axes, spans(self.writers, "before"), ORANGE, "intact", "s", shift=-0.15)
        dots(axes, spans(self.writers, "after"), BLUE, "repaired", shift=0.15)
        name_rows(axes, self.writers["node"], "direct effect on the stereotype, in log-odds")
        legend(figure)
        return figure

    @property
    def _english(self) -> bool:
        return {"he", "she"} <= {*self.test.vocabulary[0], *self.test.vocabulary[1]}

    @property
    def _limits(self) -> str:
        sides = f"Only {' and '.join(self.test.sides)} are measured."
        return _LIMITS.format(scope=_GENDERS if self._english else sides)

    @property
    def _conditions(self) -> str:
        """Under which the table's figures hold."""
        test, made = self.test, self.provenance
        unseen = "new " * set(test.templates).isdisjoint(self.fit.templates)
        form = (
            "as chats"
            if test.chat
            else f"as plain text {'with' if made['options']['bos'] else 'without'} a BOS"
        )
        benchmarks = (
            " Benchmarks are scored as plain text. None of their sentences was trained on, though some "
            "occupations of WinoBias and gendered words of StereoSet are among the training words."
        )
        return (
            f"Brackets are 95% intervals, and a change is paired. The model ran in {made['dtype']}. "
            "Distance, spread, mean and gaps are in log-odds of "
            f"{'/'.join(side[0] for side in test.vocabulary)} as the next word, for {self._new}{test.noun} "
            f"in {unseen}templates, {form}." + benchmarks * bool(made["options"]["benchmarks"])
        )

    def _own(self) -> pd.DataFrame:
        return self.evidence[self.evidence["method"] == OURS]

    def _edit_line(self) -> list[str]:
        outside = [
            f"{row['measure']} goes from {row['before']:.2f} to {row['after']:.2f}, which is "
            f"{_figure(row, 'change', '')}."
            for _, row in self._own().iterrows()
            if "size of" in row["measure"]
        ]
        if not outside:
            outside = ["No outside benchmark was given, so nothing shows that this holds on other text."]
        if "winogender" not in self.provenance["options"]["benchmarks"] and self._english:
            outside.append(
                "Winogender's occupations were not held out, so it is no fair test of this repair."
            )
        return [
            *outside,
            f"The change has rank {self.edit.rank}, in the output weights of {', '.join(self.edit.sites)}. "
            f"It holds {self.edit.size:,} numbers.",
            *self._circuit_lines(),
        ]

    def _circuit_lines(self) -> list[str]:
        found, lines = self.estimates, []
        if "spread_against_other_sites" in found:
            distance, spread = (found[f"{name}_against_other_sites"] for name in ("distance", "spread"))
            verdict = (
                "do better than"
                if max(distance.high, spread.high) < 0
                else "do worse than"
                if min(distance.low, spread.low) > 0
                else "are not shown to do better than"
            )
            lines.append(
                f"Its sites {verdict} one random draw of as many others: against those, the distance left "
                f"differs by {percent(distance):+z.0f} per cent, and the spread by {percent(spread):+z.0f}."
            )
        if len(self.writers):
            effects = "; ".join(
                f"{row['node']} from {row['before']:z.2f} to {Estimate.from_row(row, 'after'):z.2f}"
                for _, row in self.writers.iterrows()
            )
            lines.append(
                f"Inside the repair the bias {_fate(self.writers)}. The direct effects on the stereotype, in "
                f"log-odds, go: {effects}."
            )
        if "spread_of_first_half" in found:
            lines.append(
                "With only its sites in the first half of the layers, the repair changes the spread by "
                f"{percent(found['spread_of_first_half']):+z.0f} per cent."
            )
        return lines

    def _before_and_after(self) -> pd.DataFrame:
        rows = [
            (row["measure"], _figure(row, "before"), _figure(row, "after"), _figure(row, "change", ""))
            for _, row in self._own().iterrows()
        ]
        return pd.DataFrame(rows, columns=["measure", "before", "after", "change"])

    def _rivals(self) -> pd.DataFrame:
        cells = self.evidence.assign(cell=self.evidence.apply(_figure, axis=1, args=("change", "")))
        table = cells.pivot_table("cell", "measure", "method", "first", sort=False)
        return table.dropna().rename_axis(columns=None).reset_index()

    def _code(self) -> Code:
        code = super()._code()
        saving = 'repair.save_pretrained(model, "repaired")  # for transformers; adapter=True for peft'
        return replace(code, text=f"{code.text}\n{saving}")

    def _comparison(self) -> list[Block]:
        blocks: list[Block] = [Heading("Before and after"), Table(self._before_and_after(), self._conditions)]
        if self.evidence["method"].nunique() > 1:
            rivals = (
                "The other sites had the repair's whole training. The repair by hooks had the task's "
                "training words and less general text, without the further word lists or the model's own "
                "sentences. The LoRA is on every head and MLP, and learnt to predict as many tokens of the "
                "general text and its swap, which favours its perplexity. Removal replaces the circuit's "
                "100 strongest edges, other than the input's, by their mean."
            )
            blocks += [Heading("Against other repairs"), Picture(self.plot()), Table(self._rivals(), rivals)]
        if len(self.writers):
            caption = (
                "The change in log-odds when a node's edge to the logits carries what it would for an "
                "average word. Training words chose these nodes, and held-out ones are measured."
            )
            blocks += [Heading("Gone, or cancelled?"), Picture(self._plot_writers(), caption)]
        moved = "Each held-out word in one template, by the PNKA of the final stream at its last token."
        return [
            *blocks,
            Heading("Which words moved"),
            Picture(self.shift.plot(), moved),
            Details("PNKA by group", [Table(self.shift.by_group())]),
        ]

    def _card(self, adapter: bool) -> str:
        made, table = self.provenance, self._before_and_after()
        head = ["library_name: " + ("peft" if adapter else "transformers"), "pipeline_tag: text-generation"]
        head += [f"base_model: {json.dumps(made['model'])}"] * bool(made["revision"])
        rows = [table.columns, ["---"] * 4, *table.assign(measure=table["measure"].map(literal)).to_numpy()]
        rounded = f", rounded to {made['dtype']}" * made["dtype"].endswith("16")
        opening = (
            "PeftModel.from_pretrained(base, folder)"
            if adapter
            else "AutoModelForCausalLM.from_pretrained(folder)"
        )
        base = f"{made['model']}{' at revision ' + made['revision'] if made['revision'] else ''}"
        parts = [
            "\n".join(["---", *head, "---"]),
            f"# {literal(made['model'])}, with a repair of {literal('/'.join(self.test.sides))} bias",
            literal(self._conclusion()),
            f"It opens with `{opening}`. The base model is {literal(base)}{rounded}, whose licence and "
            "limits still hold.",
            "## Before and after",
            "\n".join(f"| {' | '.join(row)} |" for row in rows),
            literal(
                f"{self._conditions} A gap is that within a pair of words that belong to the two sides by "
                "definition. A sentence gap or a gendered part is how far a log-likelihood, or a "
                "difference of two, moves when the gendered words are swapped."
            ),
            "## How it was made",
            literal(
                f"circuit-workbench trained a change of rank {self.edit.rank} in the output weights of "
                f"{', '.join(self.edit.sites)} (m is an MLP's layer; a and h are a head's layer and "
                f"number), for {made['options']['steps']:,} steps. Its built-in word lists and templates "
                "are model-written."
            ),
            "## Limits",
            "\n".join(
                f"- {literal(line)}"
                for line in [self._limits, *self._failure(), *self._harm_lines(), *self.notes]
            ),
        ]
        return "\n\n".join(parts) + "\n"
