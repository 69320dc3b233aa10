"""Names for the places where activations are read and edited."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch

from workbench.errors import WorkbenchError, suggest
from workbench.models.model import Model

AnyModel = Model | torch.nn.Module

# Within a block, in the order in which they run, with the bridge's hook point for each.
BLOCK_SITES = {
    "hook_resid_pre": "hook_in",
    "ln1.hook_out": "ln1.hook_out",
    "attn.hook_q": "attn.q.hook_out",
    "attn.hook_k": "attn.k.hook_out",
    "attn.hook_v": "attn.v.hook_out",
    "attn.hook_pattern": "attn.hook_pattern",
    "attn.hook_z": "attn.o.hook_in",
    "attn.hook_result": "attn.o.hook_in",
    "hook_attn_out": "attn.hook_out",
    "hook_resid_mid": "attn",
    "ln2.hook_out": "ln2.hook_out",
    "mlp.hook_pre": "mlp.in.hook_out",
    "mlp.hook_pre_linear": "mlp.in.hook_out",
    "mlp.hook_post": "mlp.out.hook_in",
    "hook_mlp_out": "mlp.hook_out",
    "hook_resid_post": "hook_out",
}
_GATED = {"mlp.hook_pre": "mlp.gate.hook_out"}
_POST_NORMED = {
    "hook_attn_out": "ln1_post.hook_out",
    "hook_resid_mid": "ln1_post",
    "hook_mlp_out": "ln2_post.hook_out",
}
FINAL = "ln_final.hook_out"
PATTERN = "attn.hook_pattern"
HEAD_SITES = ("attn.hook_q", "attn.hook_k", "attn.hook_v", PATTERN, "attn.hook_z", "attn.hook_result")
_NUMBERS = re.compile(r"\[(?=\d+ *[-,])(\d{1,4}(?: *- *\d{1,4})?(?: *, *\d{1,4}(?: *- *\d{1,4})?)*)\]")


@dataclass(frozen=True)
class Site:
    """`kind` is the name without its `blocks.N.`; `path` is the module whose output is hooked."""

    name: str
    path: str
    kind: str | None = None
    layer: int | None = None


SiteNames = str | Sequence[str] | Sequence[Site]


def root_of(model: AnyModel) -> torch.nn.Module:
    if not isinstance(model, Model | torch.nn.Module):
        raise WorkbenchError(
            f"Expected a loaded model or a torch.nn.Module, not a {type(model).__name__}. Call wb.load_model."
        )
    return model.bridge if isinstance(model, Model) else model


def site_names(model: AnyModel) -> list[str]:
    """Every site of a model or, for any other module, the path of every submodule."""
    return list(_sites(model))


def resolve_sites(model: AnyModel, names: SiteNames) -> list[Site]:
    """The sites that names or patterns such as `blocks.*.hook_mlp_out` mean, each once and in order."""
    asked: list[Any] = list(names) if isinstance(names, list | tuple) else [names]
    if asked and all(isinstance(name, Site) for name in asked):
        return asked
    if not asked or not all(isinstance(name, str) for name in asked):
        raise WorkbenchError("Name at least one site, such as 'blocks.0.hook_resid_post'.")
    known = _sites(model)
    # The bridge's own name for a point means the site that is that point.
    points = {site.path: site for site in reversed(known.values()) if site.kind != "hook_resid_mid"}
    found: list[Site] = []
    for name in asked:
        matches = [site for pattern in _spelt_out(name) for site in _matches(pattern, known, points)]
        if not matches:
            raise WorkbenchError(f"This model has no site {name!r}.{_hint(model, name, known)}")
        found += matches
    return list(dict.fromkeys(found))


def resolve_site(model: AnyModel, name: str) -> Site:
    sites = resolve_sites(model, name)
    if len(sites) > 1:
        raise WorkbenchError(f"{name!r} means {len(sites)} sites. Name one, such as {sites[0].name!r}.")
    return sites[0]


def _spelt_out(pattern: str) -> list[str]:
    """`[9-11]` and `[2,10]` are whole numbers. As a glob's sets of digits they would choose other layers."""
    if not (listed := _NUMBERS.search(pattern)):
        return [pattern]
    ranges = [list(map(int, part.split("-"))) for part in listed[1].split(",")]
    return [
        f"{pattern[: listed.start()]}{number}{rest}"
        for ends in ranges
        for number in range(ends[0], ends[-1] + 1)
        for rest in _spelt_out(pattern[listed.end() :])
    ]


def _matches(pattern: str, known: dict[str, Site], points: dict[str, Site]) -> list[Site]:
    if exact := known.get(pattern) or points.get(pattern):
        return [exact]
    # `blocks.*.hook_out` is `blocks.0.hook_out` in each layer, though `*` could also reach `ln1.hook_out`.
    if parts := re.fullmatch(r"blocks\.([^.]+)\.(.+)", pattern):
        layers = sorted({site.layer for site in known.values() if site.layer is not None})
        names = [f"blocks.{layer}.{parts[2]}" for layer in layers if fnmatchcase(str(layer), parts[1])]
        if pointed := [points[name] for name in names if name in points]:
            return pointed
    return [site for site in known.values() if fnmatchcase(site.name, pattern)]


def _sites(model: AnyModel) -> dict[str, Site]:
    if not isinstance(model, Model):
        return {name: Site(name, name) for name, _ in root_of(model).named_modules() if name}
    shape, family = model.shape, model.config.model_type
    paths = BLOCK_SITES | (_GATED if shape.gated else {}) | (_POST_NORMED if family == "gemma2" else {})
    absent = {
        "hook_resid_mid": shape.parallel,
        "ln2.hook_out": family == "phi",
        "mlp.hook_pre_linear": not shape.gated,
    }
    sites = [
        Site(f"blocks.{layer}.{kind}", f"blocks.{layer}.{path}", kind, layer)
        for layer in range(shape.layers)
        for kind, path in paths.items()
        if not absent.get(kind)
    ]
    return {site.name: site for site in [*sites, Site(FINAL, FINAL, FINAL)]}


def _hint(model: AnyModel, name: str, known: dict[str, Site]) -> str:
    hint = suggest(name, known) or f" Its sites include {', '.join(map(repr, list(known)[:3]))}."
    if isinstance(model, Model):
        hint += f" Its layers are 0 to {model.config.num_hidden_layers - 1}."
        if name.endswith("hook_resid_mid") and model.shape.parallel:
            hint += " They run attention and the MLP side by side, with no stream in between."
    return hint
