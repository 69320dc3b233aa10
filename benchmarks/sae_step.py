"""Tokens a second of one TopK training step: ours against SAELens's trainer, with the auxiliary loss active.

python benchmarks/sae_step.py [--device cuda] [--dead 0.1 0.5]

Each step is whole: forward, backward, clipping and Adam. Before every step the same latents are marked dead
in every trainer. The trainers take turns, and each one's median step is reported.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from sae_lens import TopKTrainingSAE, TopKTrainingSAEConfig
from sae_lens.config import SAETrainerConfig
from sae_lens.training.sae_trainer import SAETrainer

from workbench.atoms.learners import TopKLearner
from workbench.atoms.settings import Settings

Step = Callable[[torch.Tensor, torch.Tensor], None]
LONG_AGO = 10_000


def ours(args: argparse.Namespace, onednn: bool) -> Step:
    settings = Settings(
        architecture="topk",
        width=args.width,
        latents=args.latents,
        k=args.k,
        sparsity=None,
        batch_size=args.batch_size,
        steps=1,
        lr=3e-4,
        dead_after=1000,
        normalize="scale",
        outlier_ratio=None,
        seed=0,
    )
    learner = TopKLearner(settings, torch.device(args.device))

    def step(batch: torch.Tensor, dead: torch.Tensor) -> None:
        learner.idle.copy_(dead * LONG_AGO)
        torch.backends.mkldnn.enabled = onednn
        loss, unexplained, _, _ = learner.step(batch, 0)
        torch.backends.mkldnn.enabled = True
        assert loss > 1.001 * unexplained * args.width, "the auxiliary loss was not active"

    return step


def saelens(args: argparse.Namespace, sparse: bool) -> Step:
    config = TopKTrainingSAEConfig(
        d_in=args.width, d_sae=args.latents, k=args.k, use_sparse_activations=sparse, device=args.device
    )
    run = SAETrainerConfig(100 * args.batch_size, args.batch_size, lr_end=3e-4, device=args.device)
    trainer = SAETrainer(run, TopKTrainingSAE(config), iter(()))

    def step(batch: torch.Tensor, dead: torch.Tensor) -> None:
        trainer.n_forward_passes_since_fired.copy_(dead * LONG_AGO)
        losses = trainer.step(batch).losses
        assert losses["auxiliary_reconstruction_loss"] > 0, "the auxiliary loss was not active"

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"width": 768, "latents": 12288, "k": 32, "batch-size": 4096, "repeats": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--dead", type=float, nargs="+", default=[0.1, 0.5], help="shares of dead latents")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    torch.manual_seed(0)
    steps = {"SAELens default": saelens(args, False), "SAELens sparse": saelens(args, True)}
    steps["ours"] = ours(args, True)
    if args.device == "cpu":
        steps["ours, oneDNN off"] = ours(args, False)

    def one_round(share: float) -> dict[str, float]:
        batch = torch.randn(args.batch_size, args.width, device=args.device)
        dead = torch.randperm(args.latents, device=args.device) < share * args.latents
        seconds = {}
        for name, step in steps.items():
            start = time.perf_counter()
            step(batch, dead)  # its assertion reads the loss, which waits for the device
            seconds[name] = time.perf_counter() - start
        return seconds

    one_round(args.dead[0])
    print(f"{args.width} x {args.latents}, k={args.k}, batch {args.batch_size}, on {args.device}", end=", ")
    print(f"{torch.get_num_threads()} threads")
    print("| Dead | Trainer | Seconds a step | Tokens a second | x default | x sparse |")
    for share in args.dead:
        rounds = [one_round(share) for _ in range(args.repeats)]
        median = {name: statistics.median(seconds[name] for seconds in rounds) for name in steps}
        for name, taken in median.items():
            ratios = " | ".join(f"{median[f'SAELens {mode}'] / taken:.1f}" for mode in ("default", "sparse"))
            print(f"| {share:.0%} | {name} | {taken:.3f} | {args.batch_size / taken:,.0f} | {ratios} |")


if __name__ == "__main__":
    main()
