"""Compare a study's circuits with those of a second checkpoint, on the very same pairs."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from workbench.bias.damage.shift import representation_shift
from workbench.bias.study.comparisons import chance_overlap
from workbench.bias.study.halves import Scored, across, columns, estimate, jaccard, score
from workbench.bias.study.remaining import bias_change, held_out_bias
from workbench.bias.study.setups import Design, Setup, Survey, is_held_out
from workbench.bias.study.shift_result import CircuitShift
from workbench.edges.graph import Graph
from workbench.errors import WorkbenchError
from workbench.models.model import Model
from workbench.results.provenance import provenance


def check_comparable(model: Model, other: Model) -> None:
    ours, theirs = Graph.of(model.anatomy), Graph.of(other.anatomy)
    if ours != theirs:
        raise WorkbenchError(
            f"{other.name} has {theirs}, and {model.name} has {ours}, so their edges do not correspond. "
            "Give a checkpoint of the same architecture."
        )
    same_tokens = other.tokenizer is not None and other.tokenizer.bos_token_id == model.tokenizer.bos_token_id
    if not same_tokens or not model.tokenizer.get_vocab().items() <= other.tokenizer.get_vocab().items():
        raise WorkbenchError(
            f"{other.name} does not have the tokens and the BOS of {model.name}, so the same prompts cannot "
            "be compared. Load it with the first model's tokenizer, if it was trained with that one."
        )


def circuit_shift(
    model: Model,
    other: Model,
    name: str,
    surveys: Sequence[Survey],
    setups: Sequence[Setup],
    scored: Mapping[str, Scored],
    intact: pd.DataFrame,
    design: Design,
    training: dict[str, Any] | None,
) -> CircuitShift:
    """The words, groups and counted tokens stay the first model's, so only the weights differ."""
    again = {setup.name: score(other, setup, design) for setup in setups}
    rows = [{"setup": key} | compare(scored[key], found, design) for key, found in again.items()]
    words = {
        found.task.name: representation_shift(
            model,
            other,
            found.task.words,
            template=found.task.templates[0],
            groups=np.where(is_held_out(found.folds), "held out", "not held out"),
            bos=design.bos,
        )
        for found in surveys
        if len(found.task.words) > 2
    }
    options = asdict(design) | {"second": other.identity}
    return CircuitShift(
        provenance=provenance(model.identity, data=None, options=options, seed=design.seed),
        name=name,
        training=training,
        table=pd.DataFrame(rows),
        scores={key: found.scores for key, found in again.items()},
        bias=bias_change(intact, held_out_bias(other, setups, design), design.seed),
        words=words,
    )


def compare(before: Scored, after: Scored, design: Design) -> dict[str, float]:
    """`drop` is how far the overlap between the models lies below the lower of their own ceilings.

    So a model whose scores are merely noisier does not pass for a changed one.
    """
    old, new = (found.circuits(design.top, design.seed) for found in (before, after))
    between = across(old, new)
    ceiling = min(across(old, old), across(new, new), key=lambda draws: estimate(draws).value)
    whole = (found.scores.order()[: design.top] for found in (before, after))
    return (
        columns(estimate(between), "jaccard", "")
        | columns(estimate(ceiling), "ceiling")
        | columns(estimate(ceiling - between, -1), "drop")
        | {"same_words": jaccard(*whole), "chance": chance_overlap(before.scores.graph, design.top)}
    )
