"""Plain versions, written with hooks on an unwrapped transformers model, and models with a planted answer."""

import torch

import workbench as wb
from tests import tiny

SKIP = 4
_GATES = ("mlp.c_fc", "mlp.dense_h_to_4h", "mlp.gate_proj", "fc1", "mlp.gate_up_proj")


def documents(count=12, seed=0, low=1, high=400, longest=20):
    """Token ids of mixed lengths, without BOS."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(SKIP + 6, longest + 1, (count,), generator=generator)
    return [torch.randint(low, high, (int(n),), generator=generator).tolist() for n in lengths]


def share(flags):
    return float(flags.double().mean())


def block_of(hf, layer):
    return next(module for module in hf.modules() if isinstance(module, torch.nn.ModuleList))[layer]


def gate_of(hf, layer):
    return next(module for name, module in block_of(hf, layer).named_modules() if name.endswith(_GATES))


@torch.no_grad()
def read(hf, ids, layer, edit=lambda x: x):
    """The block's input, the gate's input and output, and log-probabilities, from position SKIP on."""
    seen = {}

    def enter(_, arguments):
        x = arguments[0].clone()
        seen["stream"] = x[0].clone()
        x[0, SKIP:] = edit(x[0, SKIP:])
        return (x, *arguments[1:])

    def gate(_, arguments, out):  # OPT flattens batch and position
        out = out.chunk(2, -1)[0] if hf.config.model_type == "phi3" else out
        seen.update(normed=arguments[0].reshape(len(ids), -1), pre=out.reshape(len(ids), -1))

    hooks = [
        block_of(hf, layer).register_forward_pre_hook(enter),
        gate_of(hf, layer).register_forward_hook(gate),
    ]
    seen["log_probs"] = hf(torch.tensor([ids])).logits[0].log_softmax(-1)
    for hook in hooks:
        hook.remove()
    return {name: values[SKIP:] for name, values in seen.items()}


def read_all(hf, rows, layer, edit=lambda x: x):
    runs = [read(hf, ids, layer, edit) for ids in rows]
    return {name: torch.cat([run[name] for run in runs]) for name in runs[0]}


@torch.no_grad()
def planted(carrier="mlp", holder="mean"):
    """A GPT-2 where `carrier` writes a large constant in layer 0, and `holder` keeps layer 1's gates off."""
    hf = tiny.hf_model("gpt2", hidden_size=128)
    first, second = hf.transformer.h
    for weight in hf.parameters():
        weight *= 0.3 if weight.ndim == 2 else 1
    direction = torch.tensor([1.0, -1.0]).repeat(64) / 128**0.5
    if carrier == "mlp":
        first.mlp.c_proj.bias += 25 * direction
    else:  # head 2 reads a constant value, whatever it attends to
        first.attn.c_attn.bias[2 * 128 + 2 * 32] = 5
        first.attn.c_proj.weight[2 * 32] = 5 * direction
    second.ln_2.weight.fill_(1)
    second.ln_2.bias.zero_()
    second.mlp.c_fc.bias.zero_()
    if holder == "mean":
        second.mlp.c_fc.weight -= 0.12 * direction[:, None]
    elif holder == "bias":
        second.mlp.c_fc.bias -= 2
    elif holder == "norm":
        second.ln_2.bias += 2  # the standardised stream sums to zero, so these weights read only this
        second.mlp.c_fc.weight -= second.mlp.c_fc.weight.mean(0) + 1 / 128
    return wb.load_model(hf, tokenizer=tiny.tokenizer(), device="cpu"), direction.numpy()
