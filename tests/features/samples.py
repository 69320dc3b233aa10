"""Random transcoders in the published layouts, and a model's frozen run on the bridge's hooks."""

import json

import torch
from safetensors.torch import save_file

from workbench.features.loading import by_norm
from workbench.features.transcoders import Transcoders

PROMPT = "When Mary and John met John gave a book to the nurse because"


def weights(layer, skip=False):
    shapes = {"W_enc": (24, 32), "W_dec": (24, 32), "b_enc": (24,), "b_dec": (32,)} | (
        {"W_skip": (32, 32)} if skip else {}
    )
    generator = torch.Generator().manual_seed(layer)
    return {name: torch.randn(size, generator=generator) / 6 for name, size in shapes.items()}


def transcoders(skip=False, reads="input"):
    """They have seen no model, so they fit every tiny one."""
    layers = tuple({name: x.numpy() for name, x in weights(layer, skip).items()} for layer in range(2))
    return Transcoders(
        provenance={"options": {}}, weights=layers, k=3, metadata={"reads": by_norm(reads, reads)}
    )


def tracer_folder(folder, **config):
    folder.mkdir(exist_ok=True)
    hooks = {"feature_input_hook": "mlp.hook_in", "feature_output_hook": "hook_mlp_out"}
    lines = (
        f"{name}: {value}\n" for name, value in ({"model_kind": "transcoder_set"} | hooks | config).items()
    )
    (folder / "config.yaml").write_text("".join(lines))
    for layer in range(2):
        jump = {"activation_function.threshold": torch.full((24,), 0.7)}
        save_file(
            {name: x.bfloat16() for name, x in (weights(layer, True) | jump).items()},
            folder / f"layer_{layer}.safetensors",
        )
    return folder


def rewrite(file, **changes):
    config = json.loads(file.read_text())
    file.write_text(json.dumps(config | {"metadata": config["metadata"] | changes}))


class Frozen:
    """Queries, keys and the norms' divisors keep their values, and each MLP writes what it is given."""

    def __init__(self, model, ids, skips=None):
        self.model, self.ids, self.skips = model, torch.tensor([ids]), skips
        self.norms = [name.removesuffix(".hook_in") for name in model.bridge.hook_dict if _is_norm(name)]
        self.clean = model.bridge.run_with_cache(self.ids)[1]

    def run(self, added):
        """With `added[layer]` on top of each MLP's output, and `added[-1]` on the embedding."""
        seen, clean, hooks = {}, self.clean, []
        for name in self.norms:
            module = self.model.bridge.get_submodule(name).original_component
            centred, bias = isinstance(module, torch.nn.LayerNorm), getattr(module, "bias", None)
            eps, bias = getattr(module, "eps", None) or module.variance_epsilon, 0 if bias is None else bias

            def size(x, centred=centred, eps=eps):
                return ((x - centred * x.mean(-1, keepdim=True)).square().mean(-1, keepdim=True) + eps).sqrt()

            def frozen(x, hook, name=name, size=size, bias=bias):
                seen[name] = (x - bias) * size(seen[name]) / size(clean[f"{name}.hook_in"]) + bias
                return seen[name]

            hooks += [
                (f"{name}.hook_in", lambda x, hook, name=name: seen.update({name: x})),
                (f"{name}.hook_out", frozen),
            ]
        for layer in range(2):
            for name in (f"blocks.{layer}.attn.hook_{port}" for port in "qk"):
                hooks.append((name, lambda x, hook, name=name: clean[name].view_as(x)))

            def written(x, hook, layer=layer):
                norm, out = f"blocks.{layer}.ln2", clean[f"blocks.{layer}.hook_mlp_out"] + added.get(layer, 0)
                return out + (
                    (seen[norm] - clean[f"{norm}.hook_out"]) @ self.skips[layer].T.to(x) if self.skips else 0
                )

            hooks.append((f"blocks.{layer}.hook_mlp_out", written))
        hooks.append(("embed.hook_out", lambda x, hook: x + added.get(-1, 0)))
        with torch.no_grad():
            self.model.bridge.run_with_hooks(self.ids, fwd_hooks=hooks)
        return seen


def _is_norm(name):
    return name.split(".")[-2:] in ([norm, "hook_in"] for norm in ("ln1", "ln2", "ln1_post", "ln_final"))
