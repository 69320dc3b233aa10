"""Edits for ablation scripts. Each holds inside its `with` block: in calls, generation and every analysis.

They nest, and may be entered again. `positions` count from a row's first real token, and negative ones from
the end of the prompt; without them an edit covers every position from `skip` on, generated ones too. `heads`
chooses among a site's heads, and `units` along its last axis. A node such as `a4.h7` or `m0` is a site too.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from workbench.activations.capture import plan
from workbench.activations.store import Store
from workbench.errors import WorkbenchError, warn
from workbench.inputs.corpus import BUILTIN_NOTE
from workbench.inputs.prompts import Row
from workbench.models.anatomy import wide
from workbench.models.edits import Place, SiteEdit, given_rows, per_token, unedited
from workbench.models.hooks import Intervention, Positions, read_sites, where
from workbench.models.identity import same_weights
from workbench.models.model import Model
from workbench.models.points import PATTERN, Site
from workbench.models.sites import AnyModel, SiteNames, node_site, resolve_sites, split_head
from workbench.models.token_batch import pad, real_tokens
from workbench.options import Natural, Texts
from workbench.runtime.kernels import upload

Choice = int | Sequence[int] | None


@dataclass(frozen=True, eq=False, kw_only=True)
class Zero(SiteEdit):
    label = "zero ablation of"
    causal = True

    def change(self, x: Tensor, site: Site, place: Place | None) -> Tensor:
        return torch.zeros_like(x)


@dataclass(frozen=True, eq=False, kw_only=True)
class Mean(SiteEdit):
    label = "mean ablation of"
    means: dict[str, Tensor]

    def change(self, x: Tensor, site: Site, place: Place | None) -> Tensor:
        return upload(self.means[site.name], x.device, x.dtype).expand_as(x)


@dataclass(frozen=True, eq=False, kw_only=True)
class Addition(SiteEdit):
    label = "direction added to"
    vector: Float[Tensor, " width"]

    def change(self, x: Tensor, site: Site, place: Place | None) -> Tensor:
        return x + _fit(self.vector, x, site)


@dataclass(frozen=True, eq=False, kw_only=True)
class Projection(SiteEdit):
    label = "direction projected out of"
    basis: Float[Tensor, "direction width"]

    def change(self, x: Tensor, site: Site, place: Place | None) -> Tensor:
        units = _fit(self.basis, x, site)
        return x - wide(x) @ units.T @ units


@dataclass(frozen=True, eq=False, kw_only=True)
class Transplant(SiteEdit):
    """`values` has one source for all rows, or one for each. `lengths` are theirs, if they are padded."""

    label = "patch of"
    values: dict[str, Tensor]
    lengths: Int[Tensor, " source"] | None

    @property
    def causal(self) -> bool:
        return self.lengths is not None  # a tensor of the user's may hold anything

    @property
    def by_row(self) -> bool:
        return any(len(source) > 1 for source in self.values.values())

    def change(self, x: Tensor, site: Site, place: Place | None) -> Tensor:
        source = upload(self.values[site.name], x.device, x.dtype)
        compared = slice(1 if place is None else 2, -1 if site.kind == PATTERN else None)
        if source.ndim != x.ndim or source.shape[compared] != x.shape[compared]:
            raise WorkbenchError(
                f"The source gives {site.name} the shape {list(source.shape)}, and this run {list(x.shape)}. "
                "Give a source of the same model and site."
            )
        rows = upload(
            _source_rows(len(source), len(x), given_rows() if place is None else place.rows), x.device
        )
        return source[rows] if place is None else self._by_position(x, site, place, source, rows)

    def _by_position(self, x: Tensor, site: Site, place: Place, source: Tensor, rows: Tensor) -> Tensor:
        if place.ends is None:
            raise WorkbenchError("A patch needs the prompt to run inside the `with` block.")
        at, prompts, wanted = place.positions.to(x.device), place.ends.to(x.device)[:, None], self.positions
        lengths = rows.new_full((len(source),), source.shape[1]) if self.lengths is None else self.lengths
        ends = lengths.to(x.device)[rows, None]
        if wanted is None and (unequal := (ends != prompts).flatten()).any():
            raise WorkbenchError(
                f"The prompt has {int(prompts[unequal][0])} tokens and the source {int(ends[unequal][0])}. "
                "Make them equally long, or say which positions to patch; negative ones count from the end."
            )
        if wanted is not None:
            if max(wanted[-1] + 1, -wanted[0]) > ends.min():
                raise WorkbenchError(
                    f"The source has {int(ends.min())} tokens, too few for positions {list(wanted)}."
                )
            from_end = torch.isin(at - prompts, upload(wanted, at.device)) & (at < prompts)
            at = torch.where(from_end, at - prompts + ends, at)
        inside = at < ends
        if site.kind == PATTERN:
            if not inside.any():
                return x
            if source.shape[-1] != x.shape[-1] or (ends != x.shape[-1]).any() or (prompts != ends).any():
                raise WorkbenchError(
                    "An attention pattern can be patched only between unpadded prompts of one length."
                )
        return torch.where(per_token(inside, x), source[rows[:, None], at.clamp(0, source.shape[1] - 1)], x)


def zero_ablate(
    model: AnyModel,
    sites: SiteNames,
    *,
    positions: Positions = None,
    skip: Natural = 0,
    heads: Choice = None,
    units: Choice = None,
) -> Intervention:
    """Set the sites to zero."""
    return Intervention(model, Zero(**where(model, sites, positions, skip, heads, units)))


def mean_ablate(
    model: AnyModel,
    sites: SiteNames,
    reference: Texts = None,
    *,
    positions: Positions = None,
    skip: Natural | None = None,
    heads: Choice = None,
    units: Choice = None,
) -> Intervention:
    """Set the sites to their mean over `reference`: a store, or anything that `cache` takes as text.

    The first position is left out of the mean, and so by default is left unedited. With a store, the mean is
    over its rows and `skip` defaults to its own.
    """
    found = resolve_sites(model, sites)
    if any(site.kind == PATTERN for site in found):
        raise WorkbenchError("Attention patterns of different lengths have no mean. Use attn.hook_z.")
    if isinstance(reference, Store):
        if not same_weights(model, reference.provenance):
            raise WorkbenchError(
                f"This store came from other weights ({reference.provenance['model']}). Cache this model."
            )
        means = {
            site.name: _given(site, reference.sites, lambda name: reference.statistics(name).mean[None, None])
            for site in found
        }
        left_out, notes = reference.provenance["options"]["skip"], reference.notes
    else:
        with unedited():
            capture = plan(model, reference, found, {})
            total, means = capture.counts.sum(), {site.name: torch.zeros(()) for site in found}
            parts = np.array_split(np.arange(len(capture.text)), -(-total * capture.row_bytes // 2**26))
            for windows in parts:
                for name, rows in capture.run(windows)[0].items():
                    means[name] = means[name] + rows.sum(0, dtype=torch.float64) / int(total)
        left_out, notes = capture.skip, capture.text.notes
    if BUILTIN_NOTE in notes:
        warn(BUILTIN_NOTE)
    if skip is None:
        skip = 1 if left_out is None else left_out
    return Intervention(model, Mean(means=means, **where(model, found, positions, skip, heads, units)))


def patch(
    model: AnyModel,
    sites: SiteNames,
    source: Texts,
    *,
    positions: Positions = None,
    skip: Natural = 0,
    heads: Choice = None,
    units: Choice = None,
    bos: bool | None = None,
) -> Intervention:
    """Give the sites the values that they take on `source`, in a run with no intervention.

    `source` is one prompt or one for each row, as text or ids; for a plain module, its input. A dict
    gives each site's [batch, position, ...] values directly. Position p takes the source's position p, and a
    negative one counts from the end of each. Without `positions`, prompt and source must be equally long.
    """
    found, lengths = resolve_sites(model, sites), None
    if isinstance(source, Mapping):
        values = {site.name: _given(site, source, source.__getitem__).clone() for site in found}
    else:
        if isinstance(model, Model):
            source = source.tolist() if hasattr(source, "tolist") else source
            if not isinstance(source, Sequence):
                raise WorkbenchError(
                    "A source is a prompt, a list of prompts or a dict of site to tensor, "
                    f"not a {type(source).__name__}."
                )
            single = isinstance(source, str) or not source or isinstance(source[0], Integral)
            prompts = [model.encode(p, bos=bos, place="The source") for p in ([source] if single else source)]
            source, lengths = pad(prompts, model.device)
        with unedited():
            real: dict[str, Any] = {} if lengths is None else {"attention_mask": real_tokens(source, lengths)}
            values = read_sites(model, source, found, **real)
    chosen = where(model, found, positions, skip, heads, units)
    return Intervention(model, Transplant(values=values, lengths=lengths, **chosen))


def add_direction(
    model: AnyModel,
    sites: SiteNames,
    direction: Any,
    *,
    scale: float = 1.0,
    positions: Positions = None,
    skip: Natural = 0,
    heads: Choice = None,
) -> Intervention:
    """Add `scale * direction`, a vector along the site's last axis. It is not normalised."""
    vector = _vectors(direction, 1) * scale
    return Intervention(model, Addition(vector=vector, **where(model, sites, positions, skip, heads)))


def project_out(
    model: AnyModel,
    sites: SiteNames,
    direction: Any,
    *,
    positions: Positions = None,
    skip: Natural = 0,
    heads: Choice = None,
) -> Intervention:
    """Remove the component along a direction or, given several as rows, in the space that they span."""
    vectors = torch.atleast_2d(_vectors(direction, 2)).detach().cpu().double()
    if not vectors.any(-1).all():
        raise WorkbenchError("A direction to project out is all zeros. Give one that has a length.")
    _, strengths, basis = torch.linalg.svd(vectors / vectors.norm(dim=-1, keepdim=True), full_matrices=False)
    basis = basis[strengths > 1e-5 * strengths[0]]
    return Intervention(model, Projection(basis=basis, **where(model, sites, positions, skip, heads)))


def _given(site: Site, names: Iterable[str], read: Callable[[str], Any]) -> Tensor:
    """A site's values from a store or a dict, which may name its node, or hold all the heads of its layer."""
    held = {node_site(name) if site.kind else name: name for name in names}
    if site.name in held:
        return torch.as_tensor(read(held[site.name]))
    if (whole := split_head(site.name)[0]) not in held:
        raise WorkbenchError(f"The given values lack {site.name!r}. Add it.")
    return site.part(torch.as_tensor(read(held[whole])))


def _vectors(direction: Any, most_axes: int) -> Tensor:
    vectors = wide(torch.as_tensor(direction))
    if not 1 <= vectors.ndim <= most_axes or not vectors.numel() or not vectors.isfinite().all():
        raise WorkbenchError(
            f"A direction is a vector of finite numbers; this has the shape {list(vectors.shape)}."
        )
    return vectors


def _fit(vectors: Tensor, x: Tensor, site: Site) -> Tensor:
    if vectors.shape[-1] != x.shape[-1]:
        raise WorkbenchError(
            f"The direction has {vectors.shape[-1]} values, and {site.name} has {x.shape[-1]}."
            + (" For a direction of the stream, use hook_attn_out." if site.kind == "attn.hook_z" else "")
        )
    return upload(vectors, x.device, torch.promote_types(x.dtype, torch.float32))


def _source_rows(sources: int, batch: int, rows: Sequence[Row | None] | None) -> list[int]:
    """Analyses sort, halve and share out their prompts, so a source goes by its prompt's original number."""
    if sources == 1:
        return [0] * batch
    rows = [Row(number, batch) for number in range(batch)] if rows is None else rows
    if wrong := [row for row in rows if row is None or row.count != sources]:
        found = "makes its own prompts" if wrong[0] is None else f"has {wrong[0].count:,} rows"
        raise WorkbenchError(
            f"The patch has {sources:,} sources, and this run {found}. Give one source, or one for each row."
        )
    return [row.number for row in rows if row is not None]
