"""A site as a sum of features and an error: an MLP's neurons, or a dictionary's atoms.

A site's nodes are numbered with its error last, and those of all sites one after another.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from workbench.edges.engine.sizes import EdgeJob
from workbench.errors import WorkbenchError
from workbench.features.transcoders import Transcoders
from workbench.models import points as at
from workbench.models.anatomy import wide
from workbench.models.families import require_neurons
from workbench.models.model import Model
from workbench.models.predict import site_device, site_shape
from workbench.models.sites import resolve_site, site_at
from workbench.models.token_batch import TokenBatch
from workbench.runtime.kernels import linear
from workbench.sae.attachment import Attachment, place
from workbench.sae.dictionary import Dictionary
from workbench.sae.saelens import load_sae

Rows = Float[Tensor, "batch position width"]
Code = Float[Tensor, "batch position feature"]
Chosen = Int[Tensor, " feature"] | slice

# The sites that may have features, in the order of the pass, with how their names start.
_LETTERS = {
    at.RESID_PRE: "r",
    at.Z: "z",
    at.ATTN_OUT: "a",
    at.RESID_MID: "mid",
    at.POST: "n",
    at.MLP_OUT: "m",
}
_ORDER = [*_LETTERS, at.RESID_POST]


class Change(NamedTuple):
    """One run's features and error less another's."""

    code: Code
    error: Rows


@dataclass(frozen=True, eq=False)
class Features:
    """Without `directions`, they are the units themselves. `lengths` are those of what each one writes."""

    site: at.Site
    name: str
    lengths: Float[Tensor, " feature"]
    directions: Float[Tensor, "feature width"] | None = None
    attached: Attachment | None = None

    def __len__(self) -> int:
        return len(self.lengths) + 1

    def rows(self, x: Tensor) -> Rows:
        return wide(self.site.part(x)).flatten(2)

    def put(self, x: Tensor, rows: Rows) -> Tensor:
        return self.site.with_part(x, rows.to(x).view_as(self.site.part(x)))

    def code(self, rows: Rows, tokens: TokenBatch) -> Code:
        """Where a dictionary does not apply, as at the first token, all of the site is its error."""
        if self.attached is None:
            return rows[..., : len(self.lengths)]
        where = tokens.place
        assert where.ends is not None
        applies = self.attached.applies(where.positions, where.ends[:, None], tokens.ids)
        return self.attached.dictionary.encode(rows).to(rows) * applies.to(rows.device)[..., None]

    def decode(self, code: Code) -> Rows:
        return code if self.directions is None else linear(code, self.directions.to(code))

    def along(self, slope: Rows, chosen: Chosen = slice(None)) -> Code:
        """The gradient at the features, from that at the site."""
        return (
            slope[..., chosen]
            if self.directions is None
            else linear(slope, self.directions[chosen].to(slope).T)
        )

    def change(self, first: Rows, second: Rows, tokens: TokenBatch) -> Change:
        real = tokens.real.to(first.device)[..., None]
        code = (self.code(first, tokens) - self.code(second, tokens)) * real
        return Change(code, (first - second) * real - self.decode(code))

    def credit(
        self, slope: Rows, change: Change, chosen: Chosen = slice(None)
    ) -> Float[Tensor, "batch node"]:
        """The first-order effect of the change in each chosen feature, and then in the error."""
        features = (self.along(slope, chosen) * change.code[..., chosen]).sum(1)
        return torch.cat([features, (slope * change.error).sum((1, 2))[:, None]], 1)

    def share(self, change: Change, node: int) -> Rows:
        """The part of the site's change that is one node's."""
        if node == len(self.lengths):
            return change.error
        return change.code[..., node, None] * self.units([node]).to(change.code)

    def units(self, chosen: Sequence[int]) -> Float[Tensor, "feature width"]:
        index = torch.tensor(chosen, dtype=torch.long)
        if self.directions is None:
            return torch.nn.functional.one_hot(index, len(self.lengths)).to(self.lengths)
        return self.directions[index]

    @property
    def inside(self) -> str:
        """The node of an edge circuit that holds these features, or the attention layer, or none."""
        layer, head = self.site.layer, "" if self.site.head is None else f".h{self.site.head}"
        if self.site.kind in (at.POST, at.MLP_OUT):
            return f"m{layer}"
        return f"a{layer}{head}" if self.site.kind in (at.Z, at.ATTN_OUT) else ""


class Sites(tuple[Features, ...]):
    """The model's input, as an error without features, and then each site that has some."""

    @property
    def points(self) -> list[at.Point]:
        return list(dict.fromkeys(each.site.point for each in self))

    @property
    def starts(self) -> Int[np.ndarray, " site"]:
        """The number of each site's first node, and then the count of all."""
        return np.cumsum([0, *map(len, self)])

    @property
    def job(self) -> EdgeJob:
        return EdgeJob(
            "gradients", extra=code_bytes(each.attached.dictionary for each in self if each.attached)
        )

    def locate(self, nodes: Int[np.ndarray, " node"]) -> tuple[np.ndarray, np.ndarray]:
        """Each node's site, and its number there."""
        owners = np.searchsorted(self.starts, nodes, side="right") - 1
        return owners, nodes - self.starts[owners]

    def table(self, nodes: Int[np.ndarray, " node"]) -> pd.DataFrame:
        """An error has the feature number -1."""
        rows = []
        for owner, number in zip(*self.locate(nodes), strict=True):
            own = self[owner]
            feature = -1 if number == len(own.lengths) else number
            part = "error" if feature < 0 else f"{'f' if own.attached else 'n'}{feature}"
            rows.append(
                (
                    f"{own.name}.{part}" if owner else "input",
                    own.site.name,
                    own.site.layer,
                    feature,
                    own.inside,
                )
            )
        return pd.DataFrame(rows, columns=["node", "site", "layer", "feature", "inside"])


@torch.no_grad()
def sites_of(model: Model, dictionaries: Any, bos: bool | None) -> Sites:
    """Every MLP's neurons or, if there are any, the dictionaries. One that does not fit is refused."""
    listed = dictionaries if isinstance(dictionaries, list | tuple) else [dictionaries]
    if any(isinstance(each, Transcoders) for each in listed):
        raise WorkbenchError(
            "Transcoders are for wb.attribution_graph. Here, give sparse autoencoders or nothing."
        )
    found = [_atoms(model, place(model, load_sae(each), bos=bos)) for each in listed if each is not None]
    if not found:
        require_neurons(model.config)
        found = [_neurons(model, layer) for layer in range(model.shape.layers)]
    names = [each.name for each in found]
    if clash := next((a for n, a in enumerate(names) for b in names[n + 1 :] if _overlap(a, b)), None):
        raise WorkbenchError(f"Two of the dictionaries are for one site ({clash}). Leave one out.")
    found.sort(key=lambda each: (each.site.layer, _ORDER.index(str(each.site.kind)), each.site.head or 0))
    like = model.anatomy.like.to(model.anatomy.reader(0))
    start = Features(site_at(model, 0, at.RESID_PRE), "input", like[:0], like.new_zeros(0, len(like)))
    return Sites([start, *found])


def _overlap(first: str, second: str) -> bool:
    return first in (second, second.partition(".")[0]) or second == first.partition(".")[0]


def _neurons(model: Model, layer: int) -> Features:
    lengths = wide(model.anatomy.blocks[layer].mlp.down.weight.norm(dim=1))
    return Features(site_at(model, layer, at.POST), f"m{layer}", lengths)


def check_shape(model: Model, dictionary: Dictionary) -> None:
    """What can be refused without a weight of the model."""
    if dictionary.site is None:
        raise WorkbenchError("A dictionary does not say which site it is for. Train or load one that does.")
    if (site := resolve_site(model, dictionary.site)).kind not in _ORDER:
        raise WorkbenchError(
            f"A circuit cannot have features at {site.name}. Use dictionaries of {', '.join(_ORDER)}."
        )
    if dictionary.width != np.prod(site_shape(model, site, 1)):
        raise WorkbenchError(
            f"The dictionary has width {dictionary.width}, which {site.name} has not. It was made for "
            "another site or model."
        )


def code_bytes(dictionaries: Iterable[Dictionary]) -> int:
    """For each token. Every site's dense code is held, and one site's several times over."""
    sizes = [each.latents for each in dictionaries]
    return 4 * (3 * sum(sizes) + 5 * max(sizes, default=0))


def _atoms(model: Model, attached: Attachment) -> Features:
    check_shape(model, attached.dictionary)
    site = attached.site
    assert site.layer is not None
    if model.anatomy.edits().cuts is not None and site.kind in at.SUMS:
        raise WorkbenchError(
            f"With edges cut, each reader has its own {site.name}, so an atom there has no one value. Leave "
            "the circuit's `with` block, or use neurons or dictionaries of MLPs."
        )
    name = f"r{site.layer + 1}" if site.kind == at.RESID_POST else f"{_LETTERS[str(site.kind)]}{site.layer}"
    directions = attached.dictionary.directions.to(site_device(model, site))
    name += "" if site.head is None else f".h{site.head}"
    return Features(site, name, directions.norm(dim=1), directions, attached)
