"""Which inputs an intervention or a fine-tune moved."""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, get_args

import numpy as np
import pandas as pd
from jaxtyping import Float
from torch import Tensor

from workbench.activations.running import features
from workbench.base.hashing import digest
from workbench.damage.interventions import as_change
from workbench.damage.results import RepresentationShift
from workbench.errors import WorkbenchError, check_choice
from workbench.inputs.pairs import holds_pairs, read_pairs
from workbench.inputs.prompts import wants_bos
from workbench.models.model import Model, require_model
from workbench.models.points import FINAL, PATTERN
from workbench.models.sites import feature_site
from workbench.options import Rule
from workbench.results.provenance import provenance

_CHUNK = 2048


def pnka(before: Any, after: Any) -> Float[np.ndarray, " input"]:
    """How alike each input stands to all the others in two [input, width] representations, from -1 to 1.

    With centred columns, it is the cosine between the input's rows of Y Y^T and Z Z^T. Neither matrix is
    formed for many inputs, so memory is linear in them. An input that sits at the mean gets NaN.
    """
    y, z = _matrix(before, "before"), _matrix(after, "after")
    if len(y) != len(z) or len(y) < 3:
        raise WorkbenchError(
            f"PNKA compares the same three or more inputs twice, not {len(y)} with {len(z)}."
        )
    centres = y.mean(0, dtype=np.float64), z.mean(0, dtype=np.float64)

    def chunks() -> Any:
        return (
            (y[at : at + _CHUNK] - centres[0], z[at : at + _CHUNK] - centres[1])
            for at in range(0, len(y), _CHUNK)
        )

    if len(y) <= min(_CHUNK, y.shape[1], z.shape[1]):  # few inputs: the kernels are the smaller matrices
        first, second = (x @ x.T for x in next(chunks()))
        sums = np.stack([(first * second).sum(1), (first**2).sum(1), (second**2).sum(1)])
    else:
        yz = yy = zz = np.zeros(())
        for a, b in chunks():
            yz, yy, zz = yz + a.T @ b, yy + a.T @ a, zz + b.T @ b
        sums = np.hstack(
            [[(a @ yz * b).sum(1), (a @ yy * a).sum(1), (b @ zz * b).sum(1)] for a, b in chunks()]
        )
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.clip(sums[0] / np.sqrt(sums[1]) / np.sqrt(sums[2]), -1, 1)


def _matrix(values: Any, name: str) -> np.ndarray:
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if values.element_size() < 4 else values
    matrix = np.asarray(values)
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf" or not np.isfinite(matrix).all():
        raise WorkbenchError(
            f"{name} has to be finite numbers of shape [input, width]; it is {list(matrix.shape)}."
        )
    return matrix


_SLOT = re.compile(r"\{\w*\}")
Position = Literal["last", "mean"]


def representation_shift(
    model: Model,
    intervention: Any,
    inputs: Annotated[Iterable[str], Rule(reads="text")],
    *,
    template: str | None = None,
    site: str = FINAL,
    position: Position = "last",
    groups: Iterable[Any] | None = None,
    control: Any = None,
    bos: bool | None = None,
) -> RepresentationShift:
    """Each input's PNKA between the intact and the changed model. The lowest moved most.

    `intervention` and `control` are anything that `collateral_damage` takes, such as a second model.
    `inputs` are texts, or words for the `{}` of `template`, and `groups` gives each a label, in order or as
    a dict. An input is represented at `site` by its `"last"` token, or by the `"mean"` of its tokens after
    the first.
    """
    check_choice("position", position, get_args(Position))
    place = feature_site(require_model(model), site)
    words: list[Any] = [] if isinstance(inputs, str) else list(inputs)
    words = [pair.clean for pair in read_pairs(words)] if holds_pairs(words) else words
    if isinstance(groups, Mapping):
        if missing := [word for word in words if word not in groups]:
            raise WorkbenchError(f"groups has no label for {missing[0]!r}. Map each input to its label.")
        groups = [groups[word] for word in words]
    labels = ["all"] * len(words) if groups is None else [str(group) for group in groups]
    if not all(isinstance(word, str) for word in words) or len(set(words)) < 3:
        raise WorkbenchError("PNKA places each input among the others. Give a list of three or more texts.")
    if len(labels) != len(words):
        raise WorkbenchError(f"There are {len(words)} inputs and {len(labels)} groups. Give each input one.")
    if template is not None and len(_SLOT.findall(template)) != 1:
        raise WorkbenchError("A template has one slot for the word, as in 'The {} said that'.")
    if place.kind == PATTERN:
        raise WorkbenchError("Attention patterns differ in size between inputs. Choose another site.")
    texts = words if template is None else [word.join(_SLOT.split(template)) for word in words]
    rows = [model.encode(text, bos=bos, place=f"Input {number}") for number, text in enumerate(texts)]
    model.anatomy.require_no_hooks()
    named = {"pnka": intervention} | ({} if control is None else {"control": control})
    changes = {column: as_change(model, value) for column, value in named.items()}

    def pool(row: int, x: Tensor) -> Tensor:
        return x[-1:] if position == "last" else x[min(1, len(x) - 1) :].mean(0, keepdim=True)

    before = features(model, rows, place.name, pool, "Intact model")
    if np.ptp(before, axis=0).max() <= 1e-5 * np.abs(before).max():
        raise WorkbenchError(
            f"All inputs look the same at {place.name}. Choose a later site, or position='mean'."
        )
    table, notes = pd.DataFrame({"input": words, "group": labels}), []
    for column, change in changes.items():
        with change.block:
            after = features(change.model, rows, place.name, pool, "Changed model")
        table[column] = pnka(before, after)
        if column == "pnka" and np.array_equal(before, after):
            notes.append(f"The intervention changed nothing at {place.name}. Does it act after that site?")
    options: dict[str, Any] = {"template": template, "site": place.name, "position": position}
    options |= {
        "bos": wants_bos(model.tokenizer, bos),
        "intervention": changes["pnka"].record,
        "control": getattr(changes.get("control"), "record", None),
    }
    return RepresentationShift(
        provenance=provenance(model.identity, data=digest([rows, labels]), options=options),
        notes=tuple(notes),
        table=table.sort_values("pnka", kind="stable", ignore_index=True),
    )
