"""Learn a ranking of edges through the patched forward pass.

Each step draws a budget, keeps that many edges by the current ranking, and moves the edges near the cut by
the gradient of a loss. One ranking therefore has to serve every circuit size. The random budget and the
sigmoid gradient follow MAttr (arXiv 2609.25518). Several ranks share the pairs of each step.
"""

import hashlib
import math

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from workbench.base.progress import progress
from workbench.edges.engine.batches import PairBatch, PairBatches
from workbench.edges.engine.patching import patched
from workbench.edges.engine.plans import PatchPlan
from workbench.edges.engine.sizes import EdgeJob
from workbench.edges.graph import Graph
from workbench.errors import WorkbenchError
from workbench.runtime import ranks
from workbench.runtime.checkpoints import Arrays
from workbench.runtime.kernels import upload, wide_sums
from workbench.runtime.memory import is_out_of_memory

STEPS = 400
_TEMPERATURE = 0.5
_RATE = 0.1
_NOISE = 0.3
_LOSS_WEIGHTS = (1.0, 1.0, 2.0)  # the metric on each pair, its mean, and KL
_BUDGETS = (0.001, 0.5)
_LABEL = "Learning the ranking"


@wide_sums()
def learn(
    batches: PairBatches,
    start: Float[np.ndarray, " edge"],
    margin: Float[np.ndarray, " edge"],
    *,
    objective: str,
    steps: int,
    seed: int,
) -> Float[np.ndarray, " edge"]:
    """Scores between -1 and 1 whose order is the learned one, from EAP-IG's scores `start`.

    For `match`, the order is by absolute value and the sign is EAP-IG's. For `maximise`, it is signed.
    """
    size = np.abs(start) + np.nan_to_num(margin)
    if not size.any():
        raise WorkbenchError("No edge has any effect on these pairs. Check that the two prompts differ.")
    floor = np.quantile(size[size > 0], 0.25)
    first = np.log(size + floor) if objective == "match" else np.arcsinh(start / (4 * floor))
    with ranks.together(_LABEL):
        try:
            learned = _train(batches, first, objective, steps, seed)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise WorkbenchError(
                "A step of learning ran out of memory. Lower batch_size. It is not halved for you, since "
                "the learned ranking depends on it."
            ) from None
    if objective == "match":
        return np.exp(learned - learned.max()) * np.where(start < 0, -1, 1)
    return learned / np.abs(learned).max()


def _train(
    batches: PairBatches, first: Float[np.ndarray, " edge"], objective: str, steps: int, seed: int
) -> Float[np.ndarray, " edge"]:
    model, graph, groups = (
        batches.metric.pairs.model,
        Graph.of(batches.metric.anatomy),
        batches.groups(EdgeJob()),
    )
    options = {"objective": objective, "steps": steps, "seed": seed, "batch_size": len(groups[0])}
    checkpoint = batches.agree(
        _LABEL,
        lambda: options | {"start": hashlib.sha256(first.tobytes()).hexdigest(), "device": model.device.type},
    )
    weights = upload(first, model.device, torch.float32).requires_grad_()
    optimiser = torch.optim.Adam([weights], lr=_RATE, eps=1e-12)
    rng, generator = np.random.default_rng(seed), torch.Generator(model.device).manual_seed(seed)
    order = np.concatenate([rng.permutation(len(groups)) for _ in range(math.ceil(steps / len(groups)))])
    low, high = (math.log(max(share * len(graph), 1)) for share in _BUDGETS)
    offset, done = rng.random(), 0
    if saved := checkpoint.read():
        done = _restore(saved, weights, optimiser, generator)
    loss = _Loss(batches, groups, objective)
    with torch.enable_grad():
        for step in progress(range(done, steps), _LABEL, unit="step"):
            # Steps of the golden ratio from a random start cover the budgets more evenly than free draws.
            budget = round(math.exp(low + (high - low) * ((offset + step * 0.6180339887) % 1)))
            cooling = (1 + math.cos(math.pi * step / steps)) / 2
            optimiser.param_groups[0]["lr"] = _RATE * cooling
            kept = _mask(weights, budget, _NOISE * cooling, generator)
            weights.grad = loss.gradient(groups[order[step]], PatchPlan.dense(graph, 1 - kept), weights)
            optimiser.step()
            if batches.checkpoint and (step + 1 == steps or ranks.broadcast(checkpoint.due(), _LABEL)):
                checkpoint.write(_state(weights, optimiser, generator))
    model.require_finite(weights, "The learned scores")
    learned = weights.detach().cpu().double().numpy()
    return ranks.gather_rows(learned if ranks.is_main() else None, _LABEL)  # unlike GPUs round differently


def _state(weights: Tensor, optimiser: torch.optim.Adam, generator: torch.Generator) -> Arrays:
    tensors = optimiser.state[weights] | {"weights": weights.detach(), "noise": generator.get_state()}
    return {name: values.cpu().numpy() for name, values in tensors.items()}


def _restore(saved: Arrays, weights: Tensor, optimiser: torch.optim.Adam, generator: torch.Generator) -> int:
    """Returns how many steps are done."""
    tensors = {name: torch.from_numpy(values) for name, values in saved.items()}
    weights.detach().copy_(tensors.pop("weights"))
    generator.set_state(tensors.pop("noise"))
    optimiser.load_state_dict(optimiser.state_dict() | {"state": {0: tensors}})
    return int(saved["step"])


def _mask(
    weights: Float[Tensor, " edge"], budget: int, noise: float, generator: torch.Generator
) -> Float[Tensor, " edge"]:
    """Exactly `budget` ones, as in a real circuit, with the gradient of a sigmoid around the cut.

    A little noise lets edges near the cut be tried on both sides of it. It has to fade out, or the
    ranking makes up for it and the real circuits overshoot.
    """
    noisy = weights + noise * torch.randn(weights.shape, generator=generator, device=weights.device)
    cut = noisy.detach().topk(budget, sorted=False).values.min()
    near = torch.sigmoid((noisy.detach() - cut) / _TEMPERATURE)
    slope = near * (1 - near)
    # Raising one edge raises the cut, so only differences between edges near it count.
    soft = slope * (weights - (slope * weights).sum() / slope.sum())
    return (noisy >= cut) + (soft - soft.detach())


class _Loss:
    """`match`: how far the metric and the next-token distribution are from the intact model's, each against
    the empty circuit's distance. Roots keep the small errors of large circuits from being drowned out.
    """

    @torch.no_grad()
    def __init__(self, batches: PairBatches, groups: list[list[int]], objective: str) -> None:
        self._batches, self._match = batches, objective == "match"
        gain = batches.metric.anatomy.final_norm.gain
        self._weights = upload(_LOSS_WEIGHTS, gain.device, gain.dtype)
        means = gain.new_zeros(len(groups), 3)
        for number, rows in enumerate(groups):
            if mine := ranks.shard(rows):
                batch = batches.batch(mine)
                means[number] = self._sums(batch, batch.replacement.end) / len(rows)
        self._scale = self._errors(ranks.total(means, _LABEL)).mean(0).clamp(min=1e-12)

    def gradient(
        self, rows: list[int], plan: PatchPlan, weights: Float[Tensor, " edge"]
    ) -> Float[Tensor, " edge"]:
        """The loss is a function of means over all of `rows`, to which each rank adds its own pairs."""
        part = torch.zeros_like(self._scale)
        if mine := ranks.shard(rows):
            batch = self._batches.batch(mine)
            end = patched(batch, plan)
            part = (self._sums(batch, end) if self._match else batch.measure(end).sum().expand(3)) / len(rows)
        means = ranks.total(part.detach().clone(), _LABEL) + (part - part.detach())
        if self._match:
            loss = ((self._errors(means) / self._scale).clamp(min=0) + 1e-5).sqrt() @ self._weights
        else:
            loss = -means[0] / self._scale[0].sqrt()
        return ranks.total(
            torch.autograd.grad(loss, weights)[0] if mine else torch.zeros_like(weights), _LABEL
        )

    @staticmethod
    def _sums(batch: PairBatch, end: Float[Tensor, "batch width"]) -> Float[Tensor, " 3"]:
        gap = batch.measure(end) - batch.measure(batch.clean.end)
        divergence = batch.divergence(end)
        return torch.stack([gap.square().sum(), gap.sum(), divergence.sum()])

    @staticmethod
    def _errors(means: Float[Tensor, "*batch 3"]) -> Float[Tensor, "*batch 3"]:
        squares, gap, divergence = means.unbind(-1)
        return torch.stack([squares, gap.square(), divergence], -1)
