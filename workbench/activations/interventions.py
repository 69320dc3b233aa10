"""Edits for ablation scripts. Each holds inside its `with` block, for ordinary calls and for generation.

They nest, and may be entered again. `positions` count from a row's first real token, and negative ones from
the end of the prompt; without them an edit covers every position from `skip` on, generated ones too. `heads`
chooses among a site's heads, and `units` along its last axis. A node such as `a4.h7` or `m0` is a site too.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.activations.capture import plan
from workbench.activations.store import Store
from workbench.errors import WorkbenchError, warn
from workbench.inputs.corpus import BUILTIN_NOTE
from workbench.kernels import upload
from workbench.models.anatomy import wide
from workbench.models.edits import unedited
from workbench.models.forward import pad, real_tokens
from workbench.models.hooks import Place, Positions, as_positions, edit_site, read_sites
from workbench.models.identity import same_weights
from workbench.models.model import Model
from workbench.models.sites import (
    HEAD_SITES,
    PATTERN,
    AnyModel,
    Site,
    SiteNames,
    node_site,
    resolve_sites,
    split_head,
)
from workbench.options import Natural, Texts

Choice = int | Sequence[int] | None


class Intervention:
    """A context manager that puts an edit on a model."""

    def __init__(
        self,
        model: AnyModel,
        sites: SiteNames,
        edit: Callable[[Tensor, Place], Tensor],
        positions: Positions,
        skip: int,
        heads: Choice = None,
        units: Choice = None,
    ) -> None:
        self._model, self._sites, self._edit = model, resolve_sites(model, sites), edit
        self._positions, self._skip = as_positions(positions), skip
        self._axes = {"heads": (2, as_positions(heads, "heads")), "units": (-1, as_positions(units, "units"))}
        self._open: list[AbstractContextManager[None]] = []
        headless = [site.name for site in self._sites if site.kind not in HEAD_SITES or site.head is not None]
        if heads is not None and headless:
            raise WorkbenchError(f"{headless[0]} has no heads. Use a site such as 'blocks.0.attn.hook_z'.")

    def __enter__(self) -> "Intervention":
        hooks = edit_site(self._model, self._sites, self._apply, positions=self._positions, skip=self._skip)
        hooks.__enter__()
        self._open.append(hooks)
        return self

    def __exit__(self, *error: Any) -> None:
        self._open.pop().__exit__(*error)

    def _apply(self, x: Tensor, place: Place) -> Tensor:
        edited = self._edit(x, place).to(x)
        for name, (axis, chosen) in self._axes.items():
            if chosen is None:
                continue
            if chosen[0] < 0 or chosen[-1] >= x.shape[axis]:
                raise WorkbenchError(f"{place.site.name} has {name} 0 to {x.shape[axis] - 1}, not {chosen}.")
            index = upload(chosen, x.device)
            edited = x.index_copy(axis, index, edited.index_select(axis, index))
        return edited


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
    return Intervention(model, sites, lambda x, _: torch.zeros_like(x), positions, skip, heads, units)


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

    def edit(x: Tensor, place: Place) -> Tensor:
        return upload(means[place.site.name], x.device, x.dtype).expand_as(x)

    return Intervention(model, found, edit, positions, skip, heads, units)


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
    found, wanted, lengths = resolve_sites(model, sites), as_positions(positions), None
    if isinstance(source, Mapping):
        values = {site.name: _given(site, source, source.__getitem__) for site in found}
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

    def edit(x: Tensor, place: Place) -> Tensor:
        return _transplant(x, place, upload(values[place.site.name], x.device, x.dtype), lengths, wanted)

    return Intervention(model, found, edit, positions, skip, heads, units)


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
    return Intervention(model, sites, lambda x, at: x + _fit(vector, x, at.site), positions, skip, heads)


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

    def edit(x: Tensor, place: Place) -> Tensor:
        units = _fit(basis, x, place.site)
        return x - wide(x) @ units.T @ units

    return Intervention(model, sites, edit, positions, skip, heads)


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


def _transplant(
    x: Tensor, place: Place, source: Tensor, lengths: Tensor | None, wanted: list[int] | None
) -> Tensor:
    at, prompts, name = place.positions, place.prompt_lengths, place.site.name
    lead = 1 if at is None else 2
    compared = slice(lead, -1 if place.site.kind == PATTERN else None)
    if source.ndim != x.ndim or len(source) not in (1, len(x)) or source.shape[compared] != x.shape[compared]:
        raise WorkbenchError(
            f"The source gives {name} the shape {list(source.shape)}, and this run {list(x.shape)}. "
            "Give one source, or one for each row."
        )
    source = source.expand(len(x), *source.shape[1:])
    if at is None:
        return source.clone()
    if prompts is None:
        raise WorkbenchError("A patch needs the prompt to run inside the `with` block.")
    ends = (torch.tensor([source.shape[1]]) if lengths is None else lengths).to(at.device)[:, None]
    prompts = prompts.to(at.device)[:, None]
    if wanted is None and (ends != prompts).any():
        raise WorkbenchError(
            f"The prompt has {prompts.flatten().tolist()} tokens and the source {ends.flatten().tolist()}. "
            "Make them equally long, or say which positions to patch; negative ones count from the end."
        )
    if wanted is not None:
        if max(wanted[-1] + 1, -wanted[0]) > ends.min():
            raise WorkbenchError(f"The source has {int(ends.min())} tokens, too few for positions {wanted}.")
        from_end = torch.isin(at - prompts, upload(wanted, at.device)) & (at < prompts)
        at = torch.where(from_end, at - prompts + ends, at)
    inside = at < ends
    if place.site.kind == PATTERN:
        if not inside.any():
            return x
        if source.shape != x.shape or (ends != x.shape[1]).any() or (prompts != ends).any():
            raise WorkbenchError(
                "An attention pattern can be patched only between unpadded prompts of one length."
            )
    taken = source[torch.arange(len(x), device=at.device)[:, None], at.clamp(0, source.shape[1] - 1)]
    return torch.where(inside[(..., *[None] * (x.ndim - 2))], taken, x)
