"""Held-out variance explained at equal tokens: our TopK trainer against SAELens's, on GPT-2's activations.

python benchmarks/sae_quality.py wiki.test.raw wiki.valid.raw --activations acts.safetensors
python benchmarks/sae_quality.py --random    # random weights and tokens: no download

Every trainer sees the same batches in the same order. SAELens runs once with its defaults, and then with our
centring, schedule and dead-latent window at each of `--rates`, so that it is not judged on defaults alone.
The activations come from plain transformers, and are kept in `--activations` for the next run.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
from common import random_plain
from sae_lens import TopKTrainingSAE, TopKTrainingSAEConfig
from sae_lens.config import SAETrainerConfig
from sae_lens.training.sae_trainer import SAETrainer
from safetensors.torch import load_file, save_file

from workbench.sae.evaluation import variance_explained
from workbench.sae.feeds import TensorFeed
from workbench.sae.train import train_sae

CONTEXT = 128


@torch.no_grad()
def residuals(text: Path | None, tokens: int, layer: int) -> torch.Tensor:
    """The input of block `layer` at the first `tokens` tokens of a text, without the BOS of each window."""
    from transformers import AutoModel, AutoTokenizer

    if text is None:
        model = random_plain("gpt2").base_model
        ids = torch.randint(1000, (tokens,), generator=torch.Generator().manual_seed(tokens))
    else:
        tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
        model = AutoModel.from_pretrained("openai-community/gpt2").eval()
        ids = torch.tensor(tokenizer(text.read_text(encoding="utf-8"), verbose=False).input_ids[:tokens])
    model.h, model.ln_f = model.h[:layer], torch.nn.Identity()
    windows = torch.nn.functional.pad(
        ids.unfold(0, CONTEXT, CONTEXT), (1, 0), value=model.config.bos_token_id
    )
    states = [
        model(rows, use_cache=False).last_hidden_state[:, 1:].cpu()
        for rows in windows.to(model.device).split(8)
    ]
    return torch.cat(states).flatten(0, 1)


def activations(args: argparse.Namespace) -> dict[str, torch.Tensor]:
    if args.activations and args.activations.exists():
        return load_file(args.activations)
    parts = {"train": (args.train, args.tokens), "held_out": (args.held_out, args.tokens // 8)}
    found = {name: residuals(*part, layer=6) for name, part in parts.items()}
    if args.activations:
        save_file(found, args.activations)
    return found


def saelens(train: torch.Tensor, args: argparse.Namespace, rate: float | None) -> Callable:
    """SAELens's own `fit`, with its default settings where `rate` is None."""
    mean = train.mean(0) * (rate is not None)
    spread = (train - mean).square().mean().sqrt()
    run = {"lr_end": 3e-4}
    if rate is not None:
        run = {"lr": rate, "lr_end": 0.0, "dead_feature_window": args.steps // 10}
        run |= {"lr_warm_up_steps": args.steps // 20, "lr_decay_steps": args.steps * 3 // 10}
    torch.manual_seed(0)
    sae = TopKTrainingSAE(TopKTrainingSAEConfig(d_in=train.shape[1], d_sae=args.latents, k=args.k))
    batches = ((rows - mean) / spread for rows in TensorFeed(train, None).batches(args.batch_size, 0, 0))
    SAETrainer(SAETrainerConfig(args.steps * args.batch_size, args.batch_size, **run), sae, batches).fit()
    return lambda h: sae((h - mean) / spread) * spread + mean


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, nargs="?")
    parser.add_argument("held_out", type=Path, nargs="?")
    parser.add_argument("--activations", type=Path)
    parser.add_argument("--random", action="store_true", help="in place of the two texts")
    parser.add_argument("--tokens", type=int, default=128_000, help="to train on")
    sizes = {"latents": 3072, "k": 32, "batch_size": 1024, "steps": 300}
    for name, default in sizes.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=default)
    parser.add_argument("--rates", type=float, nargs="*", default=[1e-3, 3e-3, 6e-3])
    args = parser.parse_args()
    if (args.train is None, args.held_out is None) != (args.random, args.random):
        parser.error("give two texts, or --random")
    data = activations(args)

    @torch.no_grad()
    def report(name: str, reconstruct: Callable) -> None:
        held_out = data["held_out"]
        print(f"| {name} | {variance_explained(held_out, reconstruct(held_out)):.3f} |", flush=True)

    print(f"{args.steps * args.batch_size:,} tokens\n| Trainer | Held-out variance explained |")
    report("ours", train_sae(data["train"], **{name: getattr(args, name) for name in sizes}).reconstruct)
    for rate in [*args.rates, None]:
        report(f"SAELens, {f'lr {rate:g}' if rate else 'defaults'}", saelens(data["train"], args, rate))


if __name__ == "__main__":
    main()
