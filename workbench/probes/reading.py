"""Labelled texts as token ids, and as their activations at some sites."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from workbench.activations.reading import Capture
from workbench.base.progress import progress
from workbench.errors import WorkbenchError
from workbench.inputs.labelled import DEV_FIRST, LabelledSet, read_classes, read_set, read_splits
from workbench.inputs.prompts import EncodedPrompt
from workbench.inputs.windows import TokenizedText, sample_rows
from workbench.models.model import Model
from workbench.models.points import Site
from workbench.probes.linear import Labels

_TEXTS_AT_ONCE = 256


def read_labelled(labelled: Any, test: Any, seed: int) -> tuple[LabelledSet, LabelledSet]:
    """Without `test`, a folder's or a dataset's own splits, or else a random fifth."""
    source = as_table(labelled) if test is None else (as_table(labelled), as_table(test))
    if isinstance(source, list) and len(source) == 2:
        raise WorkbenchError("Two rows are too few for a probe. Give at least ten of each label.")
    return read_splits(source, read_classes, DEV_FIRST, seed)


def read_one(labelled: Any) -> LabelledSet:
    return read_set(as_table(labelled), read_classes)


def as_table(source: Any) -> Any:
    """Rows may also be tuples of a text, a label and perhaps a group."""
    if isinstance(source, np.ndarray):
        source = source.tolist()
    elif isinstance(source, zip):
        source = list(source)
    if isinstance(source, list | tuple) and all(isinstance(row, list | tuple) for row in source):
        if any(len(row) > 3 for row in source):
            raise WorkbenchError(
                "A row has a text, a label and perhaps a group. For two lists, give zip(texts, labels)."
            )
        return [dict(zip(("text", "label", "group"), row, strict=False)) for row in source]
    return dict(source) if isinstance(source, Mapping) else source


@dataclass(frozen=True)
class Texts:
    """`labels` are places in the probe's classes."""

    prompts: list[EncodedPrompt]
    labels: Labels
    groups: np.ndarray

    @classmethod
    def of(
        cls,
        model: Model,
        found: LabelledSet,
        classes: Sequence[str],
        bos: bool | None,
        most: int | None,
        seed: int,
    ) -> "Texts":
        strata = [f"{each.label} {each.group}" for each in found.examples]
        examples = [found.examples[row] for row in sample_rows(strata, most, seed)]
        if unknown := sorted({each.label for each in examples} - set(classes)):
            raise WorkbenchError(
                f"{found.name} has the label {unknown[0]!r}, which no training text has. Check it."
            )
        prompts = [
            model._prompt(each.text, bos, f"The text {each.text[:30]!r} of {found.name}") for each in examples
        ]
        if short := [
            each.text for each, ids in zip(examples, prompts, strict=True) if not _content(ids).any()
        ]:
            raise WorkbenchError(
                f"{short[0]!r} has no token after the first, which a probe skips. Pass bos=True."
            )
        labels = np.array([classes.index(each.label) for each in examples])
        return cls(prompts, labels, np.array([each.group for each in examples], dtype=object))

    @cached_property
    def copies(self) -> Int[np.ndarray, " text"]:
        """A number that equal texts share, so that they count once."""
        numbers: dict[tuple[int, ...], int] = {}
        return np.array([numbers.setdefault(tuple(ids), len(numbers)) for ids in self.prompts])


def _content(prompt: EncodedPrompt) -> Bool[np.ndarray, " position"]:
    return ~np.isin(np.arange(len(prompt)), [0, *prompt.structural])


@dataclass(frozen=True)
class States:
    """Each site's activations: `pooled` for each text and, if kept, at its `sizes` tokens in a row."""

    pooled: list[Float[np.ndarray, "text width"]]
    tokens: list[Float[Tensor, "token width"]]
    sizes: Int[np.ndarray, " text"]
    positions: Int[np.ndarray, " token"]

    @classmethod
    def of(
        cls,
        model: Model,
        prompts: Sequence[Sequence[int]],
        sites: list[Site],
        pool: str,
        *,
        keep: bool,
        bos_id: int | None,
    ) -> "States":
        """The first token and any BOS are left out."""
        capture = Capture(
            model, TokenizedText(enumerate(prompts), "the texts", bos_id, {}), sites, dtype="float32"
        )
        sizes, ends = capture.counts, capture.counts.cumsum()
        widths = [int(np.prod(capture.shapes[site.name])) for site in sites]
        pooled = [np.empty((len(sizes), width), np.float32) for width in widths]
        tokens, positions = [torch.empty(int(ends[-1]) * keep, width) for width in widths], []
        with progress(None, "Reading the texts", total=len(sizes), unit="text") as bar:
            for part in np.array_split(np.arange(len(sizes)), -(-len(sizes) // _TEXTS_AT_ONCE)):
                (values, index), first = capture.run(part), ends[part[0]] - sizes[part[0]]
                positions.append(index["position"].numpy())
                for number, site in enumerate(sites):
                    rows, stops = values[site.name].flatten(1), ends[part] - first
                    sums = np.add.reduceat(rows.numpy(), stops - sizes[part])
                    pooled[number][part] = (
                        rows.numpy()[stops - 1] if pool == "last" else sums / sizes[part, None]
                    )
                    if keep:
                        tokens[number][first : first + len(rows)] = rows
                bar.update(len(part))
        return cls(pooled, tokens, sizes, np.concatenate(positions))

    def padded(
        self, site: int, rows: np.ndarray
    ) -> tuple[Float[Tensor, "text token width"], Bool[Tensor, "text token"]]:
        order, starts = np.arange(self.sizes[rows].max()), (self.sizes.cumsum() - self.sizes)[rows, None]
        real = order < self.sizes[rows, None]
        return self.tokens[site][torch.from_numpy(starts + order * real)], torch.from_numpy(real)
