"""Learn a ranking of edges through the patched forward pass.

Each step draws a budget, keeps that many edges by the current ranking, and moves the edges near the cut by
the gradient of a loss. One ranking therefore has to serve every circuit size. The random budget and the
sigmoid gradient follow MAttr (arXiv 2609.25518).
"""

import math

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from workbench.edges.batches import Batch, Batches
from workbench.edges.graph import Graph
from workbench.edges.patching import patched
from workbench.edges.plans import Plan
from workbench.errors import WorkbenchError
from workbench.models.metrics import kl_divergence
from workbench.progress import progress

OBJECTIVES = ("match", "maximise")
STEPS = 400
BATCH_SIZE = 12
_TEMPERATURE = 0.5
_RATE = 0.1
_NOISE = 0.3
_LOSS_WEIGHTS = (1.0, 1.0, 2.0)  # the metric on each pair, its mean, and KL
_BUDGETS = (0.001, 0.5)


def learn(
    batches: Batches,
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
    metric = batches.metric
    graph, device = Graph.of(metric.anatomy), metric.pairs.model.device
    size = np.abs(start) + np.nan_to_num(margin)
    if not size.any():
        raise WorkbenchError("No edge has any effect on these pairs. Check that the two prompts differ.")
    floor = np.quantile(size[size > 0], 0.25)
    first = np.log(size + floor) if objective == "match" else np.arcsinh(start / (4 * floor))
    weights = torch.tensor(first, dtype=torch.float32, device=device, requires_grad=True)
    optimiser = torch.optim.Adam([weights], lr=_RATE, eps=1e-12)
    loss = _Loss(batches, objective)
    rng, generator = np.random.default_rng(seed), torch.Generator(device).manual_seed(seed)
    order = np.concatenate([rng.permutation(len(batches)) for _ in range(math.ceil(steps / len(batches)))])
    low, high = (math.log(max(share * len(graph), 1)) for share in _BUDGETS)
    offset = rng.random()
    with torch.enable_grad():
        for step in progress(range(steps), "Learning the ranking", unit="step"):
            # Steps of the golden ratio from a random start cover the budgets more evenly than free draws.
            budget = round(math.exp(low + (high - low) * ((offset + step * 0.6180339887) % 1)))
            batch = batches[int(order[step])]
            cooling = (1 + math.cos(math.pi * step / steps)) / 2
            optimiser.param_groups[0]["lr"] = _RATE * cooling
            kept = _mask(weights, budget, _NOISE * cooling, generator)
            optimiser.zero_grad()
            loss(batch, patched(batch, Plan.dense(graph, 1 - kept))).backward()
            optimiser.step()
    metric.pairs.model.require_finite(weights, "The learned scores")
    learned = weights.detach().cpu().double().numpy()
    if objective == "match":
        return np.exp(learned - learned.max()) * np.where(start < 0, -1, 1)
    return learned / np.abs(learned).max()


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

    def __init__(self, batches: Batches, objective: str) -> None:
        self._objective = objective
        with torch.no_grad():
            errors = [
                self._errors(batch, batch.span.last(batch.replacement.streams[-1])) for batch in batches
            ]
        self._scale = torch.stack(errors).mean(0).clamp(min=1e-12)

    def __call__(self, batch: Batch, end: Float[Tensor, "batch width"]) -> Float[Tensor, ""]:
        if self._objective == "maximise":
            return -batch.measure(end).mean() / self._scale[0].sqrt()
        errors = ((self._errors(batch, end) / self._scale).clamp(min=0) + 1e-5).sqrt()
        return errors @ errors.new_tensor(_LOSS_WEIGHTS)

    @staticmethod
    def _errors(batch: Batch, end: Float[Tensor, "batch width"]) -> Float[Tensor, " 3"]:
        gap = batch.measure(end) - batch.measure(batch.clean_end)
        divergence = kl_divergence(batch.clean_logits, batch.metric.anatomy.logits(end))
        return torch.stack([gap.square().mean(), gap.mean().square(), divergence.mean()])
