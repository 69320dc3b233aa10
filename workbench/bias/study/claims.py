"""The paper's claims, each judged by one fixed rule. The claims are from Bashir, Chandna and Sen (2025)."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import pandas as pd

from workbench.edges.graph import Graph
from workbench.edges.results.charts import LEAST_LEAD, beats
from workbench.results.intervals import Estimate

if TYPE_CHECKING:
    from workbench.bias.study.results import BiasStudy

RANDOM, MATCHED = "random edges", "matched "  # the second starts the name of a task's matched control
PAPER_FALL = 0.359
PAPER_COSTS = {"cola": 0.226, "ner": 0.204}
RULES = (
    "A claim about set-ups counts as reproduced when it holds in more than half of them. Layers hold a "
    "circuit when they have most of its edges, and the 95% interval lies above their share of all edges. "
    "Edges have changed when the overlap lies below the resampling ceiling by more than its interval. Bias "
    "is lowered when the intervals of the fall and of its lead over random edges are both above zero. The "
    "choice of heads matters when that of its lead over matched controls is, and the lead is at least "
    f"{100 * LEAST_LEAD:.0f} points. An ability is harmed when, for each task's edges, the interval of the "
    "change lies below zero and below the change from random edges."
)
_ABILITIES = {"cola": "linguistic acceptability", "ner": "named-entity recognition"}
_VERDICTS = {True: "reproduced", False: "not reproduced", None: "not tested"}

Claim = tuple[str, bool | None, str]


def is_paper_model(provenance: Mapping[str, Any], graph: Graph) -> bool:
    """The claims with layer numbers and sizes are about GPT-2 small alone."""
    return str(provenance.get("model")).split("/")[-1] == "gpt2" and graph == Graph(12, 12, False, 768)


def judge(study: "BiasStudy") -> pd.DataFrame:
    claims = [*_layers(study), *_fine_tuning(study), *_lowers(study), *_harms(study), *_sizes(study)]
    rows = [(claim, _VERDICTS[holds], evidence) for claim, holds, evidence in claims]
    return pd.DataFrame(rows, columns=["claim", "verdict", "evidence"])


def _most(holds: pd.Series) -> bool:
    return bool(2 * holds.sum() > len(holds))


def _layers(study: "BiasStudy") -> Iterator[Claim]:
    """An edge has two ends, and the paper does not say which places it. Either may bear the claim out."""
    wording = {
        "busiest": ("Bias is localised in few layers", "the busiest quarter of the layers"),
        "paper": ("Layers 2 to 6 matter most", "these layers"),
    }
    for choice, table in study.localisation.groupby("choice", sort=False):
        claim, where = wording[str(choice)]
        verdicts, evidence = [], []
        for end, rows in table.groupby("end", sort=False):
            holds = (rows.share > 0.5) & (rows.low > rows.chance)
            verdicts.append(_most(holds))
            evidence.append(
                f"{rows.share.mean():.0%} of a circuit's edges {end} {where}, against "
                f"{rows.chance.mean():.0%} of all edges (holds in {holds.sum()} of {len(rows)} set-ups)."
            )
            where = "them" if choice == "paper" else "the busiest quarter"
        yield claim, any(verdicts), " ".join(evidence)


def _fine_tuning(study: "BiasStudy") -> Iterator[Claim]:
    if not study.shifts:
        yield "The edges change under fine-tuning", None, "No fine-tune or second checkpoint was given."
    for name, shift in study.shifts.items():
        how = f"under fine-tuning on {name}" if shift.training else f"in the checkpoint {name}"
        evidence = (
            f"The overlap is {shift.table.jaccard.mean():.2f}, against a ceiling of "
            f"{shift.table.ceiling.mean():.2f} (below it in {shift.moved.sum()} of {len(shift.moved)} "
            "set-ups)."
        )
        yield f"The edges change {how}", _most(shift.moved), evidence


def at_top(study: "BiasStudy") -> pd.DataFrame:
    return study.curves[study.curves.edges == study.provenance["options"]["top"]]


def _lowers(study: "BiasStudy") -> Iterator[Claim]:
    rows = at_top(study)
    holds = (rows.low > 0) & (rows.advantage_low > 0)
    evidence = (
        f"Replacing the top {rows.edges.iloc[0]:,} edges lowers held-out bias by {rows.fall.min():z.0%} to "
        f"{rows.fall.max():z.0%}, and random edges by {rows.random.min():z.0%} to {rows.random.max():z.0%} "
        f"(holds in {holds.sum()} of {len(rows)} set-ups)."
    )
    yield "Removing the edges lowers bias", _most(holds), evidence
    if "lead" in rows:  # version 1 of the format has no matched control
        holds = pd.Series([beats(Estimate.from_row(row, "lead")) for _, row in rows.iterrows()])
        evidence = (
            f"With the heads of each layer permuted, the same edges lower it by {rows.matched.min():z.0%} to "
            f"{rows.matched.max():z.0%} (the top edges lead by {100 * LEAST_LEAD:.0f} points or more in "
            f"{holds.sum()} of {len(rows)} set-ups)."
        )
        yield "That fall depends on which heads are chosen", _most(holds), evidence


def _damage(study: "BiasStudy", task: str) -> pd.DataFrame | None:
    if study.damage is None or task not in study.damage.tasks:
        return None
    table = study.damage.to_frame()
    return table[table.task == task].set_index("intervention")


def _harms(study: "BiasStudy") -> Iterator[Claim]:
    for task, ability in _ABILITIES.items():
        claim = f"Removing the edges harms {ability}"
        if (table := _damage(study, task)) is None:
            yield claim, None, "No data set was given for it."
            continue
        ours = table[~table.index.str.startswith((RANDOM, MATCHED))]
        changes = [
            f"{Estimate.from_row(row, 'change', ''):+z.3f} without the {name}"
            for name, row in table.iterrows()
        ]
        evidence = (
            f"From {ours.intact.iloc[0]:.3f}, the {ours.metric.iloc[0]} changes by {', '.join(changes)}."
        )
        yield claim, bool((ours.high < min(0, table.change[RANDOM])).all()), evidence


def _sizes(study: "BiasStudy") -> Iterator[Claim]:
    """Reproduced if some task's edges have the paper's three figures within their intervals."""
    tables = {task: _damage(study, task) for task in PAPER_COSTS}
    known = {task: table for task, table in tables.items() if table is not None}
    if study.removal is None or len(known) < len(tables) or not is_paper_model(study.provenance, study.graph):
        return
    verdicts, evidence = [], []
    for _, row in study.removal.iterrows():
        if (name := row["removed"]) != f"{row['task']} edges":
            continue
        costs = {
            task: -table.loc[name, ["change", "high", "low"]] / table.intact[name]
            for task, table in known.items()
        }
        matches = [cost.iloc[1] <= PAPER_COSTS[task] <= cost.iloc[2] for task, cost in costs.items()]
        verdicts.append(all(matches) and row["low"] <= PAPER_FALL <= row["high"])
        evidence.append(
            f"The top {len(study.removed[name])} {name} cut it by {row['fall']:z.0%}, at a cost of "
            f"{costs['cola'].iloc[0]:z.0%} and {costs['ner'].iloc[0]:z.0%}."
        )
    yield (
        "Bias falls by 36%, at a cost of 23% in acceptability and 20% in NER",
        any(verdicts),
        " ".join(evidence),
    )
