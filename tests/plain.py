"""A model run the slow, obvious way: one prompt at a time, on the bridge's hooks, with autograd.

It shares no code with the pass or the edge engine. An edit is a site with a function of its activation and
the token ids, and a cut edge is a name with the vector that it carries.
"""

from dataclasses import dataclass, field

import torch

SUMS = ("hook_resid_pre", "hook_attn_out", "hook_resid_mid", "hook_resid_post")


def content(ids):
    """Neither the first token nor a BOS."""
    return torch.tensor([at > 0 and token != 0 for at, token in enumerate(ids)])[:, None]


@dataclass
class ByReader:
    """A change of a sum that is told which destination's it is."""

    function: object


@dataclass
class Plain:
    model: object
    edits: list = field(default_factory=list)
    cuts: dict = field(default_factory=dict)

    def __post_init__(self):
        config = self.model.config
        self.heads, self.layers = config.num_attention_heads, config.num_hidden_layers
        self.parallel = config.model_type == "phi" or getattr(config, "use_parallel_residual", False)

    def edited(self, site, x, ids):
        for name, function in self.edits:
            x = function(x, ids) if name == site else x
        return x

    def hooked(self, ids, read=(), given=None, rows=1):
        """One run of the real model with the edits inside its nodes, in which sites take `given` values."""
        found = {}
        inside = {name for name, _ in self.edits if not name.endswith(SUMS)}
        hooks = [(name, lambda x, hook, name=name: self.edited(name, x, ids)) for name in inside]
        hooks += [
            (name, lambda x, hook, new=new: new.to(x.dtype).expand_as(x))
            for name, new in (given or {}).items()
        ]
        hooks += [(name, lambda x, hook, name=name: found.update({name: x})) for name in read]
        hooks = [("embed.hook_out" if name == "hook_embed" else name, hook) for name, hook in hooks]
        logits = self.model.bridge.run_with_hooks(torch.tensor([list(ids)] * rows), fwd_hooks=hooks)
        return [found[name] for name in read] or logits

    def run(self, ids, shares=None, other=None, change=None):
        """Edge `name` reads `shares[name]` of `other[source]`. `change` maps a site or a destination to a
        function of its value.
        """
        return Run(self, ids, shares or {}, other, change or {})

    def counterfactual(self, pair):
        """The corrupted prompt's source outputs at the clean prompt's positions."""
        return {name: x[:, pair.counterparts()] for name, x in self.run(pair.corrupted).outputs.items()}


class Run:
    """Every destination adds up its own sources, and every edit of a sum acts on that destination's sum."""

    def __init__(self, plain, ids, shares, other, change):
        self.plain, self.ids, self.other, self.change = plain, ids, other, change
        self.outputs, self.sites, self.biases, self.shares = {}, {}, [], shares
        first = plain.edited("blocks.0.hook_resid_pre", plain.hooked(ids, ["blocks.0.hook_in"])[0], ids)
        self.outputs["input"] = self.site("blocks.0.hook_resid_pre", first)
        for layer in range(plain.layers):
            self.attention(layer)
            self.mlp(layer)
        last, final = {f"blocks.{layer}.hook_out": self.reads("logits")}, "ln_final.hook_out"
        self.logits = plain.hooked(ids, [], {final: self.site(final, plain.hooked(ids, [final], last)[0])})[0]
        for layer in range(1, plain.layers + 1):
            self.sites[f"blocks.{layer - 1}.hook_resid_post"] = self.stream("", layer, leaving=True)
            self.sites[f"blocks.{layer}.hook_resid_pre"] = self.stream("", layer)

    def site(self, name, x):
        self.sites[name] = self.change.get(name, lambda x: x)(x)
        return self.sites[name]

    def attention(self, layer):
        plain, ids, at, heads = self.plain, self.ids, f"blocks.{layer}.", range(self.plain.heads)
        inputs = torch.cat([self.reads(f"a{layer}.h{head}<{port}>") for port in "qkv" for head in heads])
        names = [f"{at}attn.hook_{port}" for port in "qkv"]
        projected = plain.hooked(ids, names, {at + "hook_in": inputs}, len(inputs))
        own = {name: x.chunk(3)[port] for port, (name, x) in enumerate(zip(names, projected, strict=True))}
        if plain.model.config.model_type in ("olmo2", "olmo3"):
            own |= self.normed_together(layer, own)
        (z,) = plain.hooked(ids, [at + "attn.hook_z"], own, len(heads))
        z = self.site(at + "attn.hook_z", torch.stack([z[head, :, head] for head in heads], 1)[None])
        # With all heads, with none, and with each alone.
        present = torch.cat([torch.ones(1, len(heads)), torch.zeros(1, len(heads)), torch.eye(len(heads))])
        sites = [at + "attn.hook_out", at + "hook_attn_out"]
        raw, written = plain.hooked(
            ids, sites, {at + "attn.hook_z": z * present[:, None, :, None]}, len(present)
        )
        for head in heads:
            self.outputs[f"a{layer}.h{head}"] = (
                (raw[2 + head] - raw[1]) * (written[0] / raw[0]).nan_to_num()
            )[None]
        self.biases.append(written[1:2])

    def normed_together(self, layer, own):
        """OLMo-2's norm takes each head's own query, or key, side by side. Run h is then right for head h."""
        plain, found = self.plain, {}
        for port in "qk":
            x = own[f"blocks.{layer}.attn.hook_{port}"]
            slices = [x[head, :, head * x.shape[2] // plain.heads] for head in range(plain.heads)]
            square = torch.cat(slices, -1).square().mean(-1)[:, None, None]
            norm = plain.model.bridge.blocks[layer].attn._modules[f"{port}_norm"].original_component
            scaled = (x * torch.rsqrt(square + norm.variance_epsilon)).flatten(2)
            found[f"blocks.{layer}.attn.{port}_norm.hook_out"] = scaled * norm.weight
        return found

    def mlp(self, layer):
        plain, at, stream = self.plain, f"blocks.{layer}.", self.reads(f"m{layer}")
        given = {at + "hook_in": stream, at + "hook_attn_out": 0 * stream}
        inside = () if plain.model.shape.experts else (at + "mlp.hook_pre", at + "mlp.hook_post")
        for name in (*inside, at + "hook_mlp_out"):
            if name in self.change or not name.endswith("hook_post"):
                given[name] = self.site(name, plain.hooked(self.ids, [name], given)[0])
        self.outputs[f"m{layer}"] = given[at + "hook_mlp_out"]

    def reads(self, destination, shares=None):
        if destination == "logits":
            x = self.stream(destination, self.plain.layers, shares)
        else:
            layer, after = int(destination[1]), destination[0] == "m" and not self.plain.parallel
            x = self.stream(destination, layer, shares, middle=after)
        return x if shares else self.change.get(destination, lambda x: x)(x)

    def stream(self, destination, stop, shares=None, *, middle=False, leaving=False):
        """A destination's own stream as it enters the layer `stop`, or after that layer's attention."""

        def sent(source):
            edge, x = f"{source}->{destination}", self.outputs[source]
            if share := (shares or self.shares).get(edge):
                x = x + share * (self.other[source] - x)
            return torch.where(content(self.ids), self.plain.cuts[edge], x) if edge in self.plain.cuts else x

        def edited(layer, kind, x):
            name = f"blocks.{layer}.{kind}"
            x, change = self.plain.edited(name, x, self.ids), self.change.get(name, lambda x: x)
            return change.function(x, destination) if isinstance(change, ByReader) else change(x)

        x = sent("input")
        for layer in range(stop + middle):
            heads = sum(sent(f"a{layer}.h{head}") for head in range(self.plain.heads))
            x = edited(
                layer, "hook_resid_mid", x + edited(layer, "hook_attn_out", heads + self.biases[layer])
            )
            if layer < stop:
                x = edited(layer, "hook_resid_post", x + sent(f"m{layer}"))
                x = x if leaving and layer + 1 == stop else edited(layer + 1, "hook_resid_pre", x)
        return x

    def metric(self, pair):
        return self.logits[-1, pair.answer[0]] - self.logits[-1, pair.wrong[0]]


@torch.no_grad()
def plain_run(model, ids, shares=None, other=None):
    run = Plain(model).run(ids, shares, other)
    return run.logits[-1], run.outputs


@torch.no_grad()
def counterfactual(model, pair):
    return Plain(model).counterfactual(pair)


@torch.no_grad()
def plain_metric(model, pair, shares, other):
    return float(Plain(model).run(pair.clean, shares, other).metric(pair))
