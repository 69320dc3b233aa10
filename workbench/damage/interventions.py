"""The many ways to name a changed model, brought to one."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from workbench.edges.engine.applied import ablated, source_means
from workbench.edges.results.checked import circuit_of
from workbench.edges.results.circuit import Circuit
from workbench.errors import WorkbenchError
from workbench.models.given import as_model, is_language_model
from workbench.models.hooks import Intervention
from workbench.models.loading import load_like
from workbench.models.model import Model
from workbench.sae.attachment import window_of
from workbench.sae.dictionary import Dictionary


@dataclass(frozen=True)
class Change:
    """Inside `block`, `model` is the changed model. `record` goes into the result's provenance."""

    model: Model
    block: AbstractContextManager[Any]
    record: dict[str, Any]


def as_change(model: Model, intervention: Any, means: Callable[[], Tensor] | None = None) -> Change:
    """`means` gives the sources' means for a circuit, from a caller that keeps them."""
    intervention = circuit_of(intervention, model)
    if isinstance(intervention, str | os.PathLike):
        intervention = load_like(model, intervention)
    elif is_language_model(intervention):
        intervention = as_model(intervention)
    if isinstance(intervention, Model):
        theirs, ours = intervention.tokenizer, model.tokenizer
        if theirs is not None and ours is not None and theirs.get_vocab() != ours.get_vocab():
            raise WorkbenchError(
                f"{intervention.name} and {model.name} have different tokenizers, so their scores cannot be "
                "paired. Compare checkpoints of one model."
            )
        return Change(intervention, nullcontext(), intervention.identity)
    record: dict[str, Any] = {"type": getattr(intervention, "__name__", type(intervention).__name__)}
    if isinstance(intervention, Circuit):
        block: Any = ablated(model, intervention, replacement=means() if means else source_means(model))
        record["replacement"] = "mean over the built-in text"
    elif hasattr(intervention, "applied"):
        block = intervention.applied(model)
        record["provenance"] = getattr(intervention, "provenance", None)
    elif callable(intervention) and not hasattr(intervention, "__enter__"):
        block = None if hasattr(intervention, "state_dict") else intervention(model)
    else:
        block = intervention
    if not isinstance(block, AbstractContextManager):
        raise WorkbenchError(
            f"A {type(intervention).__name__} is no intervention. Give a circuit, a result with "
            ".applied(model), a `with` block or a function of the model that returns one, or a second "
            "model from wb.load_model."
        )
    if hasattr(block, "gen") and not hasattr(block, "args"):
        raise WorkbenchError(
            "This `with` block works once and has been used. Pass `lambda model: ...` instead."
        )
    if getattr(block, "model", model) is not model:
        raise WorkbenchError("This intervention was made for another loaded model. Make it for this one.")
    if isinstance(block, Intervention):
        record |= {"description": block.edit.description, "digest": block.edit.digest}
    return Change(model, block, record)


def window_for(intervention: Any) -> int | None:
    """The most tokens that an edit of a dictionary's atoms takes."""
    if isinstance(dictionary := getattr(intervention, "dictionary", intervention), Dictionary):
        return window_of(dictionary.config["metadata"])
    edit = getattr(intervention, "edit", None)
    return getattr(getattr(edit, "reach", None), "window", None)
