"""Train the factors of a low-rank change by Adam, on our own pass. The model's weights are only read."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from functools import partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from workbench.base.progress import progress
from workbench.bias.repair.judging import batches_of
from workbench.bias.repair.low_rank import LowRank, layer_of, matrix_of
from workbench.bias.repair.weights.losses import Loss, read_out
from workbench.errors import WorkbenchError
from workbench.inputs.prompts import EncodedPrompt
from workbench.models.anatomy import Anatomy, wide
from workbench.models.forward import read_points, run
from workbench.models.identity import content_of
from workbench.models.model import Model
from workbench.models.points import POST, RESID_POST, Point, Z
from workbench.models.token_batch import Packed, TokenBatch
from workbench.options import WorkFolder
from workbench.runtime import ranks
from workbench.runtime.checkpoints import Checkpoint, checkpoint_folder, seal, unseal
from workbench.runtime.mapping import agreed
from workbench.runtime.memory import is_out_of_memory

_MOMENTS = ("step", "exp_avg", "exp_avg_sq")
_SURVEYED_STEPS, _DIRECTIONS, _LARGEST = 12, 128, 1.5
_START, _READING_RATE, _WARM_UP = 0.02, 0.4, 5


@dataclass(frozen=True)
class Budget:
    rank: int
    steps: int
    seed: int
    checkpoint: WorkFolder = None
    lr: float = 3e-3


class _Factors:
    """The change of one matrix. Only `rows` of it belong to the chosen sites."""

    def __init__(self, anatomy: Anatomy, matrix: str, sites: Sequence[str], budget: Budget) -> None:
        block, self._rank = anatomy.blocks[layer := layer_of(matrix)], budget.rank
        self.point = layer, Z if matrix[0] == "a" else POST
        self._linear = block.o if matrix[0] == "a" else block.mlp.down
        self._inner = anatomy.heads * anatomy.d_head if matrix[0] == "a" else len(block.mlp.gate.weight.T)
        heads = [int(site.partition(".h")[2]) for site in sites if site.startswith(f"{matrix}.")]
        rows = np.arange(self._inner)
        rows = rows[np.isin(rows // anatomy.d_head, heads)] if heads else rows
        noise = np.random.default_rng([budget.seed, layer, len(rows)]).standard_normal(
            (len(rows), self._rank)
        )
        like = anatomy.like.to(block.device)
        self.rows = torch.tensor(rows, device=like.device)
        self.reads = torch.tensor(noise / len(rows) ** 0.5).to(like).requires_grad_()
        self.writes = like.new_zeros(self._rank, anatomy.width, requires_grad=True)
        self._units = [like.new_ones(len(rows), 1), like.new_zeros(len(rows), 0), like.new_ones(())]

    def prepare(self, x: Float[Tensor, "token inner"], moves: Float[Tensor, "token width"]) -> None:
        """Start by writing along the main `moves` of the stream, and read `x` in units that make it even.

        In plain units a few large inputs would decide every step, and general text would move with them.
        """
        size = wide(self._linear(x)).square().mean(1).sqrt().median()
        x = wide(x[:, self.rows]).cpu()
        scale = x.square().mean(0).sqrt()
        scale = scale + 0.1 * scale.mean() + 1e-12
        lengths, axes = _main_axes(x / scale / len(x) ** 0.5, _DIRECTIONS)
        damped = axes * (1 - _LARGEST / lengths).clamp(min=0).sqrt()
        self._units = [part.to(self.writes) for part in (scale[:, None] / _READING_RATE, damped, size)]
        axes = _main_axes(torch.nn.functional.normalize(wide(moves).cpu(), dim=1), self._rank)[1].T
        sizes = _START * (axes.shape[1] / torch.arange(1, len(axes) + 1)).sqrt()
        self.reads.data.zero_()
        self.writes.data[: len(axes)] = (sizes[:, None] * axes).to(self.writes)

    def __call__(self) -> tuple[Float[Tensor, "inner rank"], Float[Tensor, "rank width"]]:
        scale, damped, size = self._units
        reads = (self.reads - damped @ (damped.T @ self.reads)) / scale
        return reads.new_zeros(self._inner, self._rank).index_copy(0, self.rows, reads), size * self.writes


def _main_axes(x: Float[Tensor, "row width"], count: int) -> tuple[Tensor, Float[Tensor, "width axis"]]:
    """The largest singular values, and their right vectors. The user's random state is left alone."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        _, lengths, axes = torch.svd_lowrank(x, min(max(count, _DIRECTIONS), *x.shape))
    return lengths[:count], axes[:, :count]


def train(model: Model, sites: Sequence[str], loss: Loss, budget: Budget, label: str) -> LowRank:
    """The rate rises for a few steps, and falls to zero over the last two thirds. Gradients are clipped."""
    anatomy = model.anatomy
    factors = {
        matrix: _Factors(anatomy, matrix, sites, budget) for matrix in sorted(set(map(matrix_of, sites)))
    }

    def facts() -> dict[str, object]:
        own = {"budget": astuple(replace(budget, checkpoint=None)), "sites": sites, "loss": loss.digest}
        return own | {"model": content_of(model)}

    checkpoint = agreed(label, checkpoint_folder(budget.checkpoint), facts)
    try:
        with ranks.together(label):
            if loss.swaps:
                _prepare(anatomy, list(factors.values()), loss)
            _optimise(anatomy, factors, loss, budget, checkpoint, label)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise WorkbenchError(
            "Training the repair ran out of memory. Load the model in bfloat16, or with device_map='auto'."
        ) from None
    arrays = {
        f"{part} {matrix}": x.detach().cpu().numpy()
        for matrix, own in factors.items()
        for part, x in zip(("reads", "writes"), own(), strict=True)
    }
    if not all(np.isfinite(x).all() for x in arrays.values()):
        raise WorkbenchError("Training the repair diverged. Load the model with dtype='float32'.")
    arrays = unseal(ranks.broadcast_bytes(seal(arrays), label)) or {}  # GPUs differ in the last bits
    reads, writes = (
        {matrix: arrays[f"{part} {matrix}"] for matrix in factors} for part in ("reads", "writes")
    )
    return LowRank(tuple(sites), reads, writes)


@torch.no_grad()
def _prepare(anatomy: Anatomy, factors: list[_Factors], loss: Loss) -> None:
    def values(rows: Sequence[EncodedPrompt], points: list[Point]) -> list[Tensor]:
        """At each point, every token's. Rows of equal lengths come in the same order."""
        found = []
        for numbers in batches_of(rows):
            batch = TokenBatch.of(anatomy, [rows[number] for number in numbers])
            read = read_points(batch, points)
            found.append([read[at].flatten(2)[batch.real.to(read[at].device)] for at in points])
        return [torch.cat(parts) for parts in zip(*found, strict=True)]

    rows = list(dict.fromkeys(row for step in range(_SURVEYED_STEPS) for row in loss.rows(step)))
    streams = [(own.point[0], RESID_POST) for own in factors]
    sides = [values(side, streams) for side in zip(*loss.swaps, strict=True)]
    for own, x, a, b in zip(factors, values(rows, [own.point for own in factors]), *sides, strict=True):
        own.prepare(
            x, torch.where((a - b).norm(dim=1, keepdim=True) > 1e-3 * a.norm(dim=1, keepdim=True), a - b, 0)
        )


@torch.enable_grad()
def _optimise(
    anatomy: Anatomy,
    factors: dict[str, _Factors],
    loss: Loss,
    budget: Budget,
    checkpoint: Checkpoint,
    label: str,
) -> None:
    weights = [x for own in factors.values() for x in (own.reads, own.writes)]
    adam, done = torch.optim.Adam(weights, betas=(0.9, 0.99)), 0
    if saved := checkpoint.read():
        done = int(saved["done"])
        for number, x in enumerate(weights):
            x.data.copy_(torch.tensor(saved[f"weight {number}"]))
        state = {
            n: {name: torch.tensor(saved[f"{name} {n}"]) for name in _MOMENTS} for n in range(len(weights))
        }
        adam.load_state_dict(adam.state_dict() | {"state": state})
    for step in progress(range(done, budget.steps), label, unit=" steps"):
        adam.param_groups[0]["lr"] = budget.lr * min(
            (step + 1) / _WARM_UP, 1, 1.5 * (1 - step / budget.steps)
        )
        adapted, rows = anatomy.adapted({matrix: own() for matrix, own in factors.items()}), loss.rows(step)
        finals = run(Packed(TokenBatch.of(adapted, rows), starts=False))[:, 0].split(list(map(len, rows)))
        adam.zero_grad()
        torch.stack(
            [*loss(step, partial(read_out, dict(zip(rows, finals, strict=True)))).values()]
        ).sum().backward()
        torch.nn.utils.clip_grad_norm_(weights, 1)
        adam.step()
        if checkpoint.wanted and (step + 1 == budget.steps or ranks.broadcast(checkpoint.due(), label)):
            held = [{"weight": x} | adam.state[x] for x in weights]
            arrays = {
                f"{name} {n}": x.detach().cpu().numpy()
                for n, own in enumerate(held)
                for name, x in own.items()
            }
            checkpoint.write(arrays | {"done": np.array(step + 1)})
