"""An attention probe after CARE (arXiv 2610.11153): a student that explains, and a teacher that trains it."""

from dataclasses import dataclass

import numpy as np
import torch
from einops import einsum
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn import functional as F

from workbench.probes.linear import Labels, validation_rows
from workbench.probes.reading import States

HEADS, TEACHER_LAYERS = 8, 3
STEPS, _BATCH, _RATE, _DECAY, _LOOK_EVERY = 300, 64, 0.05, 0.1, 20
_TEMPERATURE, _PEAKED = 2.0, 4
Tokens = Float[Tensor, "text token width"]
Real = Bool[Tensor, "text token"]
Logits = Float[Tensor, "text label"]
Maps = Float[Tensor, "text label head token"]


def _attend(x: Tokens, real: Real, queries: Float[Tensor, "label head width"]) -> Maps:
    scores = einsum(x, queries, "text token width, label head width -> text label head token")
    return scores.masked_fill(~real[:, None, None], -torch.inf).softmax(-1)


@dataclass(frozen=True)
class Student:
    """Each class has a query for each head. All share the vector that reads what a head gathers."""

    mean: Float[Tensor, " width"]
    spread: Float[Tensor, " width"]
    queries: Float[Tensor, "label head width"]
    reader: Float[Tensor, "head width"]
    bias: Float[Tensor, " label"]

    def __call__(self, x: Tokens, real: Real) -> tuple[Logits, Maps]:
        x = (x - self.mean) / self.spread
        maps, values = _attend(x, real, self.queries), x @ self.reader.T / HEADS
        return einsum(maps, values, "text label head token, text token head -> text label") + self.bias, maps

    @torch.no_grad()
    def read(
        self, states: States, site: int, rows: np.ndarray | None = None
    ) -> tuple[Logits, list[np.ndarray]]:
        """The logits, and each text's attention: that of the class that it is read as, over all heads."""
        rows, logits, shares = np.arange(len(states.sizes)) if rows is None else rows, [], []
        for part in np.array_split(rows, -(-len(rows) // _BATCH)):
            found, maps = self(*(x.to(self.mean.device) for x in states.padded(site, part)))
            logits.append(found.cpu())
            maps = maps.take_along_dim(found.argmax(1)[:, None, None, None], 1)
            shares += [
                own[:size]
                for own, size in zip(maps.mean((1, 2)).cpu().numpy(), states.sizes[part], strict=True)
            ]
        return torch.cat(logits), shares


def care_loss(
    student: Logits, teacher: Logits, maps: Maps, real: Real, labels: Tensor, weights: Float[Tensor, " label"]
) -> Float[Tensor, ""]:
    """Both cross-entropies, the teacher's lesson, and penalties on heads that are alike or diffuse."""
    loss = F.cross_entropy(student, labels, weights) + 0.5 * F.cross_entropy(teacher, labels, weights)
    ours, theirs = (
        ((F.layer_norm(x, x.shape[1:]) if x.shape[1] > 2 else x) / _TEMPERATURE).log_softmax(1)
        for x in (student, teacher.detach())
    )
    loss = loss + _TEMPERATURE**2 * F.kl_div(ours, theirs, reduction="batchmean", log_target=True)
    units = F.normalize(maps, dim=-1)
    alike = ((units @ units.mT).sum((2, 3)) - HEADS) / (HEADS * (HEADS - 1))
    entropy = -(maps * maps.clamp(min=1e-12).log()).sum(-1) / real.sum(1).clamp(min=2).log()[:, None, None]
    return loss + 0.05 * alike.mean() + 0.01 * entropy.topk(_PEAKED, largest=False).values.mean()


@torch.enable_grad()
def fit_care(
    states: States,
    site: int,
    taught_by: list[int],
    labels: Labels,
    copies: Labels,
    device: torch.device,
    seed: int,
) -> tuple[Student, float]:
    """The student of the step with the lowest loss on a fifth of the texts, and that loss."""
    generator, count = torch.Generator().manual_seed(seed), int(labels.max()) + 1
    scales = {}
    for number in {site, *taught_by}:
        spread, mean = torch.std_mean(states.tokens[number], 0)
        # Rows get a length of about one, so that one learning rate suits every width.
        spread = spread.where(spread > 1e-6 * spread.max(), torch.inf) * len(mean) ** 0.5
        scales[number] = mean.to(device), spread.to(device)

    def weight(*shape: int, size: float = 0.0) -> Tensor:
        return (size * torch.randn(shape, generator=generator)).to(device).requires_grad_()

    width = len(scales[site][0])
    own = [weight(count, HEADS, width, size=0.1), weight(HEADS, width), weight(count)]
    # A query starts towards its own class's tokens. Otherwise it may as well learn to seek the others' cues.
    mean, spread = scales[site]
    owners = torch.from_numpy(labels.repeat(states.sizes))
    typical = (
        torch.stack([states.tokens[site][owners == n].mean(0) for n in range(count)]).to(device) - mean
    ) / spread
    own[0].data += width**0.5 * F.normalize(typical - typical.mean(0))[:, None]
    teacher = {
        n: [weight(1, HEADS, len(scales[n][0]), size=0.1), weight(count, HEADS, len(scales[n][0]))]
        for n in taught_by
    }
    student, offset = Student(*scales[site], *own), weight(count)
    optimizer = torch.optim.AdamW(
        [*own, offset, *(x for both in teacher.values() for x in both)], _RATE, weight_decay=_DECAY
    )
    held, targets = validation_rows(labels, copies, seed), torch.from_numpy(labels)
    weights, fitting = 1 / targets.bincount().float().clamp(min=1), np.flatnonzero(~held)
    best, lowest = student, np.inf
    for step in range(1, STEPS + 1):
        rows, lesson = fitting[torch.randint(len(fitting), (_BATCH,), generator=generator)], offset
        for number, (queries, readers) in teacher.items():
            x, real = (part.to(device) for part in states.padded(number, rows))
            x = (x - scales[number][0]) / scales[number][1]
            gathered = _attend(x, real, queries)[:, 0] @ x
            lesson = lesson + gathered.flatten(1) @ readers.flatten(1).T / (HEADS * len(teacher))
        logits, maps = student(states.padded(site, rows)[0].to(device), real)
        optimizer.zero_grad()
        care_loss(logits, lesson, maps, real, targets[rows].to(device), weights.to(device)).backward()
        optimizer.step()
        if step % _LOOK_EVERY == 0:
            judged = np.flatnonzero(held) if held.any() else fitting
            if (
                loss := float(
                    F.cross_entropy(student.read(states, site, judged)[0], targets[judged], weights)
                )
            ) < lowest:
                best, lowest = Student(*(x.detach().clone() for x in vars(student).values())), loss
    return best, lowest
