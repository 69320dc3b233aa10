"""Tokens a second of one TopK training step: ours against SAELens's, with the auxiliary loss active.

python benchmarks/sae_step.py [--device cuda] [--dead 0.1 0.5]

Each step is whole: forward, backward, clipping and Adam. Before every step the same latents are marked dead
in every trainer. The trainers take turns, and each one's median turn is reported. On a GPU a turn is many
steps, and SAELens gets what we use there: bfloat16 autocast and fused Adam. So does sparsify, which
takes part if it is installed. With --learn, each also trains on the same planted features, and its
held-out error is reported. Nothing is downloaded.
"""

import argparse
import os
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import torch
from common import seconds
from sae_lens import TopKTrainingSAE, TopKTrainingSAEConfig
from sae_lens.config import SAETrainerConfig
from sae_lens.training.sae_trainer import SAETrainer
from torch.nn.functional import embedding_bag

from workbench.models.placement import pick_device
from workbench.sae.learners import TopKLearner, TrainSettings
from workbench.sae.train import has_bfloat16

# From batches and the mask of dead latents to the last step's auxiliary loss, as a share of its error.
Turn = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
LONG_AGO = 10_000


class Trainer(NamedTuple):
    turn: Turn
    reconstruct: Callable[[torch.Tensor], torch.Tensor]


def ours(args: argparse.Namespace, onednn: bool) -> Trainer:
    settings = TrainSettings(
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
    learner = TopKLearner(settings, args.device, args.autocast)

    def turn(batches: torch.Tensor, dead: torch.Tensor) -> torch.Tensor:
        learner.foreseen, torch.backends.mkldnn.enabled = 0, onednn  # other latents are dead in each turn
        for batch in batches:
            learner.idle.copy_(dead * LONG_AGO)
            loss, unexplained, _, _ = learner.step(batch, 0)
        torch.backends.mkldnn.enabled = True
        return loss / (unexplained * args.width) - 1

    def reconstruct(x: torch.Tensor) -> torch.Tensor:
        own = learner.module
        values, indices = torch.addmm(own.b_enc, x - own.b_dec, own.encoder.T).topk(args.k)
        return embedding_bag(indices, own.decoder, per_sample_weights=values.relu(), mode="sum") + own.b_dec

    return Trainer(turn, reconstruct)


def saelens(args: argparse.Namespace, sparse: bool) -> Trainer:
    device = str(args.device)
    config = TopKTrainingSAEConfig(
        d_in=args.width, d_sae=args.latents, k=args.k, use_sparse_activations=sparse, device=device
    )
    run = SAETrainerConfig(
        10**4 * args.batch_size, args.batch_size, lr_end=3e-4, device=device, autocast=args.autocast
    )
    trainer = SAETrainer(run, TopKTrainingSAE(config), iter(()))
    for group in trainer.optimizer.param_groups if args.device.type == "cuda" else ():
        group["fused"] = True

    def turn(batches: torch.Tensor, dead: torch.Tensor) -> torch.Tensor:
        for batch in batches:
            trainer.n_forward_passes_since_fired.copy_(dead * LONG_AGO)
            losses = trainer.step(batch).losses
        return losses["auxiliary_reconstruction_loss"] / losses["mse_loss"]

    return Trainer(turn, trainer.sae)


def sparsify(args: argparse.Namespace) -> Trainer:
    """Its trainer runs a language model too, so this is its step on one batch of activations."""
    if args.device.type != "cuda":
        os.environ["SPARSIFY_DISABLE_TRITON"] = "1"
    from sparsify import SparseCoder, SparseCoderConfig

    coder = SparseCoder(args.width, SparseCoderConfig(num_latents=args.latents, k=args.k), args.device)
    optimizer = torch.optim.Adam(coder.parameters(), lr=3e-4, fused=True)

    def turn(batches: torch.Tensor, dead: torch.Tensor) -> torch.Tensor:
        for batch in batches:
            coder.set_decoder_norm_to_unit_norm()
            out = coder(batch, dead_mask=dead)
            (out.fvu + out.auxk_loss / 32).backward()
            coder.remove_gradient_parallel_to_decoder_directions()
            optimizer.step()
            optimizer.zero_grad()
        return out.auxk_loss / 32 / out.fvu

    return Trainer(turn, lambda x: coder(x).sae_out)


def trainers(args: argparse.Namespace) -> dict[str, Callable[[], Trainer]]:
    """What builds each trainer that can take part here."""
    makers = {
        "SAELens default": partial(saelens, args, False),
        "SAELens sparse": partial(saelens, args, True),
    }
    if find_spec("sparsify"):
        makers["sparsify"] = partial(sparsify, args)
    makers["ours"] = partial(ours, args, True)
    if args.device.type == "cpu":
        makers["ours, oneDNN off"] = partial(ours, args, False)
    return makers


def draw(args: argparse.Namespace, share: float) -> tuple[torch.Tensor, torch.Tensor]:
    """A turn's batches, and a mask of that share of the latents."""
    batches = torch.randn(args.steps, args.batch_size, args.width, device=args.device)
    return batches, torch.randperm(args.latents, device=args.device) < share * args.latents


def checked(turn: Turn, batches: torch.Tensor, dead: torch.Tensor) -> None:
    assert turn(batches, dead) > 0.001, "the auxiliary loss was not active"


def unexplained(trainer: Trainer, args: argparse.Namespace, steps: int) -> float:
    """The share of held-out variance that is left after `steps` on sums of k / 2 planted features."""
    generator = torch.Generator(args.device).manual_seed(0)
    planted = torch.randn(args.latents // 8, args.width, generator=generator, device=args.device)

    def batch() -> torch.Tensor:
        size = args.batch_size, args.k // 2
        chosen = torch.randint(len(planted), size, generator=generator, device=args.device)
        return embedding_bag(chosen, planted, mode="sum") / size[1] ** 0.5

    for _ in range(steps):
        trainer.turn(batch()[None], torch.zeros(args.latents, dtype=torch.bool, device=args.device))
    with torch.no_grad():
        x = batch()
        return float((trainer.reconstruct(x) - x).square().mean() / x.var(0).mean())


def sparse_products(args: argparse.Namespace) -> dict[str, tuple[float, float]]:
    """The seconds of the step's three sparse products: by `embedding_bag`, as it takes them, and by CSR."""
    rows, latents, k = args.batch_size, args.latents, args.k
    with args.device:
        decoder, error = torch.randn(latents, args.width), torch.randn(rows, args.width)
        values, indices = torch.rand(rows, k), torch.rand(rows, latents).topk(k).indices.sort().values
        latent, order = indices.flatten().sort(stable=True)
        by_row, by_latent = torch.arange(rows + 1) * k, torch.searchsorted(latent, torch.arange(latents + 1))
    csr = partial(torch.sparse_csr_tensor, check_invariants=False)
    code = csr(by_row, indices.flatten(), values.flatten(), (rows, latents))
    turned = csr(by_latent, order // k, values.flatten()[order], (latents, rows))
    bag = partial(embedding_bag, mode="sum")
    decoded = bag(indices, decoder, per_sample_weights=values.requires_grad_())
    both = {
        "decoding": (
            lambda: bag(indices, decoder, per_sample_weights=values.detach()),
            lambda: code @ decoder,
        ),
        "the code's gradient": (
            lambda: torch.autograd.grad(decoded, values, error, retain_graph=True)[0].flatten(),
            lambda: torch.sparse.sampled_addmm(code, error, decoder.T, beta=0).values(),
        ),
        "a matrix's gradient": (
            lambda: bag(order // k, error, by_latent[:-1], per_sample_weights=turned.values()),
            lambda: turned @ error,
        ),
    }
    for ours, other in both.values():
        torch.testing.assert_close(ours(), other(), atol=1e-2, rtol=1e-3)
    return {name: (seconds(ours), seconds(other)) for name, (ours, other) in both.items()}


def parse(flags: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"width": 768, "latents": 12288, "k": 32, "batch-size": 4096, "repeats": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--dead", type=float, nargs="+", default=[0.1, 0.5], help="shares of dead latents")
    parser.add_argument("--steps", type=int, help="in a turn; default: 1 on a CPU and 50 on a GPU")
    parser.add_argument("--learn", type=int, default=0, help="steps on planted features")
    parser.add_argument("--autocast", action=argparse.BooleanOptionalAction, help="default: on a GPU")
    parser.add_argument("--device", help="default: the best one present")
    args = parser.parse_args(flags)
    args.device = pick_device(args.device)
    args.autocast = has_bfloat16(args.device) if args.autocast is None else args.autocast
    args.steps = args.steps or (1 if args.device.type == "cpu" else 50)
    return args


def main() -> None:
    args = parse()
    torch.manual_seed(0)
    turns = {name: make().turn for name, make in trainers(args).items()}
    for name, turn in list(turns.items()):
        try:
            checked(turn, *draw(args, args.dead[0]))
        except RuntimeError as error:
            if name != "SAELens sparse":
                raise
            print(f"{name} does not run here, and is left out: {str(error).splitlines()[0]}")
            del turns[name]
    rivals = [name for name in turns if not name.startswith("ours")]
    print(f"{args.width} x {args.latents}, k={args.k}, batch {args.batch_size}, on {args.device}", end=", ")
    print(f"autocast {'on' if args.autocast else 'off'}, {torch.get_num_threads()} threads")
    print(f"| Dead | Trainer | Seconds a step | Tokens a second | x {' | x '.join(rivals)} |")
    for share in args.dead:
        rounds = [
            {name: seconds(partial(checked, turn, *given), 1, warm_up=False) for name, turn in turns.items()}
            for given in (draw(args, share) for _ in range(args.repeats))
        ]
        median = {name: statistics.median(taken[name] for taken in rounds) / args.steps for name in turns}
        for name, taken in median.items():
            ratios = " | ".join(f"{median[rival] / taken:.1f}" for rival in rivals)
            print(f"| {share:.0%} | {name} | {taken:.4f} | {args.batch_size / taken:,.0f} | {ratios} |")
    for name, (bag, csr) in sparse_products(args).items():
        print(f"{name}: {1000 * bag:.3g} ms by embedding_bag, {1000 * csr:.3g} ms by CSR")
    for name in turns if args.learn else ():
        print(f"{name}: {unexplained(trainers(args)[name](), args, args.learn):.3f} of the variance is left")


if __name__ == "__main__":
    main()
