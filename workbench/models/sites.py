"""Names for the places where activations are read and edited."""

import re
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import torch

from workbench.errors import WorkbenchError, suggest
from workbench.models.families import cannot_open, family_of
from workbench.models.model import Model
from workbench.models.points import EMBED, FINAL, HEAD_SITES, RESID_POST, RESID_PRE, Site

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
# Within a block, the bridge's point for the output of each of transformers' modules.
_MODULES = {
    "": "hook_out",
    "ln_1|input_layernorm|self_attn_layer_norm": "ln1.hook_out",
    "self_attn.q_proj": "attn.q.hook_out",
    "self_attn.k_proj": "attn.k.hook_out",
    "self_attn.v_proj": "attn.v.hook_out",
    "(attn|attention|self_attn)(.(c_proj|o_proj|out_proj|dense))?": "attn.hook_out",
    "ln_2|post_attention_layernorm|pre_feedforward_layernorm|final_layer_norm": "ln2.hook_out",
    "mlp.gate_proj": "mlp.gate.hook_out",
    "(mlp.)?(c_fc|dense_h_to_4h|fc1|up_proj)": "mlp.in.hook_out",
    "(mlp.)?(act|activation_fn)": "mlp.out.hook_in",
    "mlp|(mlp.)?(c_proj|dense_4h_to_h|fc2|down_proj)": "mlp.hook_out",
}
_POST_NORMS = {
    "post_attention_layernorm": "ln1_post.hook_out",
    "post_feedforward_layernorm": "ln2_post.hook_out",
}
_BODY = r"(?:(?:transformer|gpt_neox|model|backbone)\.)?(?:decoder\.)?"
_IN_BLOCK = re.compile(_BODY + r"(?:h|layers)\.(\d+)(?:\.(.+))?")
EMBEDDING_MODULE = re.compile(_BODY + "(?:wte|embed_in|embed_tokens)")
_FINAL_MODULE = re.compile(_BODY + "(?:ln_f|norm|final_layer_?norm)")
_NUMBERS = re.compile(r"\[(?=\d+ *[-,])(\d{1,4}(?: *- *\d{1,4})?(?: *, *\d{1,4}(?: *- *\d{1,4})?)*)\]")


SiteNames = str | Sequence[str] | Sequence[Site]


def node_site(name: str) -> str:
    """The site of a node of the graph: `input`, `m0` or `a4.h7`. Any other name stays as it is."""
    name = re.sub(r"^m(\d+)$", r"blocks.\1.hook_mlp_out", name)
    name = re.sub(r"^a(\d+)(\.h\d+)$", r"blocks.\1.attn.hook_z\2", name)
    return "blocks.0.hook_resid_pre" if name == "input" else name


def is_module_name(name: str) -> bool:
    """Whether it is a path within a transformers language model, such as `layers.3.mlp`."""
    return any(paths.fullmatch(name) for paths in (_IN_BLOCK, EMBEDDING_MODULE, _FINAL_MODULE))


def split_head(name: str) -> tuple[str, int | None]:
    """`blocks.4.attn.hook_z.h7` as the site of all the heads, and 7."""
    parts = re.fullmatch(r"(blocks\..+)\.h(\d+)", name)
    return (parts[1], int(parts[2])) if parts else (name, None)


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
    """The sites that names or patterns such as `blocks.*.hook_mlp_out` mean, each once and in order.

    A language model also takes its nodes, a circuit for its heads and MLPs, and transformers' module names.
    """
    if (nodes := getattr(getattr(names, "circuit", names), "nodes", None)) is not None:
        names = [node for node in nodes if node != "input"]
    asked: list[Any] = list(names) if isinstance(names, list | tuple) else [names]
    if asked and all(isinstance(name, Site) for name in asked):
        return asked
    if not asked or not all(isinstance(name, str) for name in asked):
        raise WorkbenchError("Name at least one site, such as 'blocks.0.hook_resid_post'.")
    known = _sites(model)
    # The bridge's own name for a point means the site that is that point.
    points = {site.path: site for site in reversed(known.values()) if site.kind != "hook_resid_mid"}
    found: list[Site] = []
    if isinstance(model, Model) and model.shape.opened:
        points[EMBED] = points["embed.hook_out"] = Site(EMBED, "embed.hook_out", EMBED)
        # A circuit's nodes end in the logits, which write nothing.
        asked = [name for name in asked if name != "logits"] or asked
    for name in asked:
        whole, head = split_head(_own_name(model, name)) if isinstance(model, Model) else (name, None)
        matches = [site for pattern in _spelt_out(whole) for site in _matches(pattern, known, points)]
        if not matches:
            raise WorkbenchError(f"This model has no site {name!r}.{_hint(model, name, known)}")
        found += matches if head is None else [_one_head(model, site, head) for site in matches]
    return list(dict.fromkeys(found))


def feature_site(model: Model, name: str) -> Site:
    """`resolve_site`. Where the final norm is not known, the last stream stands for it."""
    closed = name == FINAL and not model.shape.opened
    return site_at(model, model.shape.layers - 1, RESID_POST) if closed else resolve_site(model, name)


def resolve_site(model: AnyModel, name: str) -> Site:
    sites = resolve_sites(model, name)
    if len(sites) > 1:
        raise WorkbenchError(f"{name!r} means {len(sites)} sites. Name one, such as {sites[0].name!r}.")
    return sites[0]


def _own_name(model: Model, name: str) -> str:
    """A node or a module of the transformers model as a site's name, or as the bridge's point."""
    if parts := _IN_BLOCK.fullmatch(name):
        if model.shape.gated and str(parts[2]).endswith(
            "activation_fn"
        ):  # the gate's alone, which is no site
            return name
        for modules, point in [*(_POST_NORMS.items() if _post_normed(model) else ()), *_MODULES.items()]:
            if re.fullmatch(modules, parts[2] or ""):
                return f"blocks.{parts[1]}.{point}"
    if _FINAL_MODULE.fullmatch(name):
        return FINAL
    return EMBED if EMBEDDING_MODULE.fullmatch(name) else node_site(name)


def _one_head(model: AnyModel, site: Site, head: int) -> Site:
    if not isinstance(model, Model) or site.kind not in HEAD_SITES:
        raise WorkbenchError(f"{site.name} has no heads. Use a site such as 'blocks.0.attn.hook_z'.")
    heads = model.shape.kv_heads if site.kind in ("attn.hook_k", "attn.hook_v") else model.shape.heads
    if head >= heads:
        raise WorkbenchError(f"{site.name} has heads 0 to {heads - 1}, not {head}.")
    return replace(site, name=f"{site.name}.h{head}", head=head)


def _post_normed(model: Model) -> bool:
    return family_of(model.config).post_norms


def input_point(model: Model, layer: int, branch: str) -> str:
    """The bridge's point at which `attn` or `mlp` reads the stream, before any norm."""
    norm = {"attn": "ln1", "mlp": "ln2"}[branch]
    return f"blocks.{layer}.{norm if family_of(model.config).pre_norms else branch}.hook_in"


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
    shape = model.shape
    if not shape.opened:
        ends = [
            site_at(model, layer, kind) for layer in range(shape.layers) for kind in (RESID_PRE, RESID_POST)
        ]
        return {site.name: site for site in ends}
    family = family_of(model.config)
    absent = {
        "hook_resid_mid": shape.parallel,
        "ln1.hook_out": not family.pre_norms,
        "ln2.hook_out": family.shared_norm or not family.pre_norms,
        "mlp.hook_pre": shape.experts,
        "mlp.hook_pre_linear": shape.experts or not shape.gated,
        "mlp.hook_post": shape.experts,
    }
    kinds = [kind for kind in BLOCK_SITES if not absent.get(kind)]
    sites = [site_at(model, layer, kind) for layer in range(shape.layers) for kind in kinds]
    return {site.name: site for site in [*sites, Site(FINAL, FINAL, FINAL)]}


def site_at(model: Model, layer: int, kind: str) -> Site:
    path = (model.shape.gated and _GATED.get(kind)) or (_post_normed(model) and _POST_NORMED.get(kind))
    return Site(f"blocks.{layer}.{kind}", f"blocks.{layer}.{path or BLOCK_SITES[kind]}", kind, layer)


def _hint(model: AnyModel, name: str, known: dict[str, Site]) -> str:
    hint = suggest(name, known) or f" Its sites include {', '.join(map(repr, list(known)[:3]))}."
    if isinstance(model, Model):
        if not model.shape.opened:
            return f" {cannot_open(model.config)}{hint}"
        if model.shape.experts and ".mlp." in name:
            return " Its MLP is a mixture of experts, which is one node. Use a site such as 'm0'."
        if name == "logits":
            return f" The logits write nothing; what they read is {FINAL!r}."
        if "->" in name:
            return " That is an edge. Name a node, or ablate edges with circuit.applied(model)."
        if _IN_BLOCK.fullmatch(name):
            hint = " A module's name stands for the site that its output is, and this one's is none."
            hint += " Use a whole block, or a site that docs/caching.md lists."
        hint += f" Its layers are 0 to {model.config.num_hidden_layers - 1}."
        if name.endswith("hook_resid_mid") and model.shape.parallel:
            hint += " They run attention and the MLP side by side, with no stream in between."
    return hint
