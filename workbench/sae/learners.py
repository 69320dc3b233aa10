"""Our TopK step and SAELens's trainer behind one interface. Both see normalised activations.

Under several ranks each learner gets its rank's rows of the batch, and the gradients are summed before they
are clipped. So every rank takes the step that one process would.
"""

import dataclasses
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from workbench.errors import WorkbenchError, suggest
from workbench.options import TrainOptions
from workbench.runtime import ranks
from workbench.runtime.memory import halving
from workbench.sae.topk import Losses, SparseTopK

DEFAULT_PENALTY = {"relu": 2.0, "gated": 2.0, "jumprelu": 0.3}


@dataclass(frozen=True, kw_only=True)
class TrainSettings(TrainOptions):
    """Everything but the data that decides a run's weights: the options, with their defaults filled in."""

    width: int
    latents: int
    lr: float
    dead_after: int
    sae_options: dict[str, Any] = field(default_factory=dict)

    def rate(self, step: int) -> float:
        """The learning rate: a ramp up over the first 5% of the run, and down over the last 30%."""
        return self.lr * min(1.0, (step + 1) / (0.05 * self.steps), (self.steps - step) / (0.3 * self.steps))


def settings_for(width: int, options: TrainOptions) -> TrainSettings:
    """The settings for activations of this width."""
    given = {name: value.item() if hasattr(value, "item") else value for name, value in vars(options).items()}
    latents = given["latents"] or 8 * width
    k = given["k"] or (min(32, max(1, width // 4), latents) if options.fixed_sparsity else None)
    if k is not None and k > latents:
        raise WorkbenchError(f"k={k} is more than the {latents} latents: lower k or raise latents.")
    defaults = {
        "latents": latents,
        "k": k,
        "sparsity": DEFAULT_PENALTY.get(options.architecture),
        # Decoder rows have unit norm, so their entries shrink with the width. Long runs want smaller steps.
        "lr": min(1e-2, 1.6 / math.sqrt(width * max(300, given["steps"]))),
        # Long enough for an average latent to have had many turns, and short enough to matter in a short run.
        "dead_after": max(10, min(given["steps"] // 10, 10_000_000 // given["batch_size"])),
        "sae_options": {},
    }
    filled = {name: value for name, value in defaults.items() if given[name] is None}
    return TrainSettings(width=width, **(given | filled))


LOGGED = ("loss", "unexplained", "l0", "dead")
_FORESIGHT = 100  # steps


class Learner(ABC):
    """An autoencoder with its optimiser. `idle` counts the steps since each latent last fired."""

    module: torch.nn.Module
    optimizer: torch.optim.Optimizer
    idle: Float[Tensor, " latents"]

    def __init__(self, settings: TrainSettings) -> None:
        self.settings = settings

    def step(
        self, batch: Float[Tensor, "rows width"], number: int, kept: Bool[Tensor, " rows"] | None = None
    ) -> Float[Tensor, " logged"]:
        """Learn from a batch's `kept` rows. Returns the values in `LOGGED`, from before the update."""
        for group in self.optimizer.param_groups:
            group["lr"] = self.settings.rate(number)
        kept = batch.new_ones(len(batch), dtype=torch.bool) if kept is None else kept
        loss, error, l0 = self._learn(batch, kept, ranks.total(kept.sum(), "the rows of a step"))
        dead = (self.idle >= self.settings.dead_after).sum()
        # Normalised activations have a mean square of one about their mean.
        return torch.stack([loss, error / self.settings.width, l0, dead]).detach()

    def state(self) -> dict[str, Tensor]:
        """All that `restore` needs to go on exactly as this learner would."""
        state = {f"weights.{name}": value for name, value in self.module.state_dict().items()}
        for index, moments in self.optimizer.state_dict()["state"].items():
            state |= {f"adam.{index}.{name}": value for name, value in moments.items()}
        return state | {"idle": self.idle}

    def restore(self, state: dict[str, Tensor], steps_done: int) -> None:
        self.module.load_state_dict({name: state[f"weights.{name}"] for name in self.module.state_dict()})
        moments: dict[int, dict[str, Tensor]] = {}
        for key, value in state.items():
            if key.startswith("adam."):
                _, index, name = key.split(".")
                moments.setdefault(int(index), {})[name] = value
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})
        self.idle.copy_(state["idle"])

    @abstractmethod
    def _learn(self, batch: Tensor, kept: Tensor, count: Tensor) -> Tensor:
        """One update. Returns the loss, the squared error and the active latents: means over `count` rows."""

    @abstractmethod
    def export(self, sample: Float[Tensor, "rows width"]) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The config and weights of an equal SAELens inference SAE."""


class TopKLearner(Learner):
    module: SparseTopK

    def __init__(
        self, settings: TrainSettings, device: torch.device, autocast: bool = False, transcodes: bool = False
    ) -> None:
        super().__init__(settings)
        assert settings.k is not None
        generator = torch.Generator().manual_seed(settings.seed)
        self.module = SparseTopK(settings.width, settings.latents, settings.k, generator, transcodes).to(
            device
        )
        self.optimizer = torch.optim.Adam(self.module.parameters(), lr=settings.lr, fused=True)
        self.idle = torch.zeros(settings.latents, device=device)
        self.autocast, self.rows_at_once = autocast, settings.batch_size
        # To list the dead latents the host has to wait, so on a GPU it lists those that may die soon.
        self.foresight = 1 if device.type == "cpu" else max(1, min(_FORESIGHT, settings.dead_after // 4))
        self.ailing, self.foreseen = self.idle.new_zeros(0, dtype=torch.long), 0

    def _learn(self, batch: Tensor, kept: Tensor, count: Tensor) -> Tensor:
        if not self.foreseen:
            self.ailing = (self.idle > self.settings.dead_after - self.foresight).nonzero()[:, 0]
            self.foreseen = self.foresight
        self.foreseen -= 1
        sums = self._gradients(batch, kept / count.clamp(min=1))
        for name, weight in self.module.named_parameters():
            ranks.total(weight.grad, f"the gradient of {name}")
        error, auxiliary, fired = ranks.total(sums, "the losses").split([1, 1, len(self.idle)])
        # Fused Adam skips its step on this flag: a batch of outliers alone teaches nothing.
        vars(self.optimizer)["found_inf"] = (count == 0).float()
        self.module.update(self.optimizer)
        self.idle.add_(count > 0).masked_fill_(fired > 0, 0)
        return torch.cat([error + auxiliary, error, fired.sum(0, keepdim=True) / count.clamp(min=1)])

    def _gradients(self, batch: Tensor, shares: Tensor) -> Tensor:
        """Fill in the gradients. Returns the two losses, then how often each latent fired.

        Where memory runs out the rows are taken in parts, which add up to the same step.
        """
        truly_dead = None if self.foresight == 1 else self.idle[self.ailing] >= self.settings.dead_after
        backward = partial(self.module.backward, truly_dead=truly_dead, autocast=self.autocast)

        def run(rows: range) -> Losses:
            part = slice(rows.start, rows.stop)
            return backward(batch[part], self.ailing, shares=shares[part])

        self.module.zero_grad()
        weights = list(self.module.parameters())
        sums = batch.new_zeros(2 + len(self.idle))
        size = self.rows_at_once
        totals: list[Any] = []
        parts = [range(len(batch))[start : start + size] for start in range(0, len(batch), size)]
        for rows, losses in halving(parts, run, unit="row", release=self.module.zero_grad):
            if rows.start == 0 and rows != parts[0]:
                self.rows_at_once = len(rows)
            sums += torch.cat([losses.error[None], losses.auxiliary[None], losses.fired])
            found = [weight.grad for weight in weights]
            totals = [old.add_(new) for old, new in zip(totals, found, strict=True)] if totals else found
        for weight, gradient in zip(weights, totals or map(torch.zeros_like, weights), strict=True):
            weight.grad = gradient
        return sums

    def export(self, sample: Tensor) -> tuple[dict[str, Any], dict[str, Tensor]]:
        own = self.module
        weights = {"W_enc": own.encoder.T, "W_dec": own.decoder, "b_enc": own.b_enc, "b_dec": own.b_dec}
        return {"architecture": "topk", "k": own.k}, weights


class LensLearner(Learner):
    """SAELens's trainer, stepped by us: its own loop neither stops at a NaN nor saves without pickle."""

    module: Any

    def __init__(self, settings: TrainSettings, device: torch.device, autocast: bool = False) -> None:
        from sae_lens.config import SAETrainerConfig
        from sae_lens.registry import get_sae_training_class
        from sae_lens.training.sae_trainer import SAETrainer

        super().__init__(settings)
        name, options = _lens_options(settings)
        sae_class, config_class = get_sae_training_class(name)
        _check_sae_options(settings, config_class)
        config = config_class(d_in=settings.width, d_sae=settings.latents, **(options | settings.sae_options))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed)
            self.module = sae_class(config).to(device)
        run = SAETrainerConfig(
            total_training_samples=settings.steps * settings.batch_size,
            train_batch_size_samples=settings.batch_size,
            lr=settings.lr,
            lr_end=settings.lr,
            device=str(device),
            dead_feature_window=settings.dead_after - 1,
            autocast=autocast,
        )
        self.trainer = SAETrainer(run, self.module, iter(()))
        self.optimizer, self.idle = self.trainer.optimizer, self.trainer.n_forward_passes_since_fired
        for group in self.optimizer.param_groups if device.type == "cuda" else ():
            group["fused"] = True
        self.share = 1.0  # of the batch's rows, on this rank
        if ranks.world() > 1:
            for part, weight in self.module.named_parameters():
                weight.register_hook(partial(self._pooled, part))
            if settings.k is not None:
                self.module.activation_fn.forward = partial(_batch_top_k, settings.k)

    def _learn(self, batch: Tensor, kept: Tensor, count: Tensor) -> Tensor:
        if not count:
            return batch.new_zeros(3)
        rows = batch[kept]
        self.share = len(rows) / int(count)
        with torch.enable_grad():
            output = self.trainer.step(rows)
        self.trainer.n_training_steps += 1
        self.idle.masked_fill_(ranks.total((self.idle == 0).float(), "the latents that fired") > 0, 0)
        l0 = output.feature_acts.count_nonzero() / len(rows)
        return self._pooled("losses", torch.stack([output.loss, output.losses["mse_loss"], l0]).detach())

    def _pooled(self, name: str, mean: Tensor) -> Tensor:
        """From a mean over this rank's rows, which is NaN if it has none, the mean over the whole batch."""
        return ranks.total(mean * self.share if self.share else torch.zeros_like(mean), f"the mean of {name}")

    def restore(self, state: dict[str, Tensor], steps_done: int) -> None:
        super().restore(state, steps_done)
        self.trainer.n_training_steps = steps_done
        for scheduler in self.trainer.coefficient_schedulers.values():
            for _ in range(steps_done):
                scheduler.step()

    @torch.no_grad()
    def export(self, sample: Tensor) -> tuple[dict[str, Any], dict[str, Tensor]]:
        weights = {name: value.clone() for name, value in self.module.state_dict().items()}
        self.module.process_state_dict_for_saving_inference(weights)
        if self.settings.k is not None:
            # BatchTopK becomes JumpReLU. SAELens's running threshold lags far behind in a short run, so take
            # the one at which k latents fire on average.
            codes = (self.module.encode(rows) for rows in sample.split(self.settings.batch_size))
            with ranks.alone():  # every rank has the whole sample
                cuts = torch.stack([code.masked_fill(code <= 0, torch.inf).min() for code in codes])
            weights["threshold"] = cuts.nan_to_num(posinf=0).median().expand(self.settings.latents)
        return {"architecture": self.module.cfg.get_inference_config_class().architecture()}, weights


def make_learner(settings: TrainSettings, device: torch.device, autocast: bool = False) -> Learner:
    return (TopKLearner if settings.architecture == "topk" else LensLearner)(settings, device, autocast)


def _batch_top_k(k: int, scores: Float[Tensor, "rows latents"]) -> Float[Tensor, "rows latents"]:
    """BatchTopK on a batch that is spread over the ranks: the largest k a row, wherever they lie."""
    wanted, flat = k * sum(ranks.gather(len(scores), "the rows of a batch")), scores.relu().flatten()
    values, places = flat.topk(min(wanted, len(flat)))
    everyone = ranks.gather_rows(values.detach(), "the largest activations")
    owners = ranks.gather_rows(torch.full_like(places, ranks.rank()), "their ranks")
    mine = int((owners[everyone.argsort(descending=True, stable=True)[:wanted]] == ranks.rank()).sum())
    return torch.zeros_like(flat).scatter(0, places[:mine], values[:mine]).view_as(scores)


def _lens_options(settings: TrainSettings) -> tuple[str, dict[str, Any]]:
    """SAELens's name for the architecture, and its config."""
    warm_up = settings.steps // 10
    l1 = {"l1_coefficient": settings.sparsity, "l1_warm_up_steps": warm_up}
    nested = sorted({max(1, settings.latents // part) for part in (16, 4, 1)})
    # With SAELens's default step penalty only the thresholds feel the coefficient, and L0 barely follows it.
    jump = {
        "l0_coefficient": settings.sparsity,
        "l0_warm_up_steps": warm_up,
        "jumprelu_sparsity_loss_mode": "tanh",
        "jumprelu_bandwidth": 2.0,
        "jumprelu_init_threshold": 0.1,
        "pre_act_loss_coefficient": 3e-6,
    }
    table: dict[str, tuple[str, dict[str, Any]]] = {
        "relu": ("standard", l1),
        "gated": ("gated", l1),
        "jumprelu": ("jumprelu", jump),
        "batchtopk": ("batchtopk", {"k": settings.k}),
        "matryoshka": ("matryoshka_batchtopk", {"k": settings.k, "matryoshka_widths": nested}),
    }
    return table[settings.architecture]


def _check_sae_options(settings: TrainSettings, config_class: Any) -> None:
    from sae_lens import SAEConfig

    ours = {field.name for field in dataclasses.fields(SAEConfig)} | {"k", "l0_coefficient", "l1_coefficient"}
    allowed = sorted({field.name for field in dataclasses.fields(config_class)} - ours)
    for name in settings.sae_options:
        if name not in allowed:
            raise WorkbenchError(
                f"sae_options for {settings.architecture} may set {', '.join(allowed)}, but not {name!r}."
                + suggest(name, allowed)
            )
