"""Edge patching done the slow, obvious way: one pair, and one run of the real model for every input.

It shares no code with the engine, and takes every number from the bridge's hooks.
"""

import torch


def _run(model, ids, read, edits):
    found = {}
    hooks = [(name, lambda x, hook, new=new: new.to(x.dtype).reshape(x.shape)) for name, new in edits.items()]
    hooks += [(name, lambda x, hook, name=name: found.update({name: x.clone()})) for name in read]
    logits = model.bridge.run_with_hooks(torch.tensor([ids]), fwd_hooks=hooks)
    return [found[name] for name in read] or logits


@torch.no_grad()
def plain_run(model, ids, shares=None, other=None):
    """The last logits and every source's output, when edge `name` reads `shares[name]` of `other[source]`."""
    heads = model.config.num_attention_heads
    parallel = model.config.model_type == "phi" or getattr(model.config, "use_parallel_residual", False)
    (stream,) = _run(model, ids, ["blocks.0.hook_in"], {})
    outputs = {"input": stream}

    def seen_by(destination, base):
        for source, output in outputs.items():
            if share := (shares or {}).get(f"{source}->{destination}"):
                base = base + share * (other[source] - output)
        return base

    for layer in range(model.config.num_hidden_layers):
        at = f"blocks.{layer}."
        z = []
        for head in range(heads):
            own = {}
            for port in "qkv":
                site = f"{at}attn.hook_{port}"
                (own[site],) = _run(
                    model, ids, [site], {at + "hook_in": seen_by(f"a{layer}.h{head}<{port}>", stream)}
                )
            z.append(_run(model, ids, [at + "attn.hook_z"], own)[0][:, :, head])
        z = torch.stack(z, 2)
        sites = [at + "attn.hook_out", at + "hook_attn_out"]
        raw, written = _run(model, ids, sites, {at + "attn.hook_z": z})
        bias = _run(model, ids, sites, {at + "attn.hook_z": 0 * z})[0]
        mlp_input = seen_by(f"m{layer}", stream) if parallel else None
        for head in range(heads):
            alone = _run(model, ids, sites, {at + "attn.hook_z": z * (torch.arange(heads) == head)[:, None]})[
                0
            ]
            outputs[f"a{layer}.h{head}"] = (alone - bias) * written / raw
        if not parallel:
            mlp_input = seen_by(f"m{layer}", stream + written)
        edits = {at + "hook_in": mlp_input, at + "hook_attn_out": 0 * stream}
        (outputs[f"m{layer}"],) = _run(model, ids, [at + "hook_mlp_out"], edits)
        stream = stream + written + outputs[f"m{layer}"]
    return _run(model, ids, [], {at + "hook_out": seen_by("logits", stream)})[0, -1], outputs


def counterfactual(model, pair):
    """The corrupted prompt's source outputs at the clean prompt's positions."""
    return {name: x[:, pair.counterparts()] for name, x in plain_run(model, pair.corrupted)[1].items()}


def plain_metric(model, pair, shares, other):
    logits = plain_run(model, pair.clean, shares, other)[0]
    return float(logits[pair.answer[0]] - logits[pair.wrong[0]])
