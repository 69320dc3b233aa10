"""Our TopK step and SAELens's trainer behind one interface. Both see normalised activations only."""

import dataclasses
from abc import ABC, abstractmethod
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from workbench.atoms.settings import Settings
from workbench.atoms.topk import SparseTopK
from workbench.errors import WorkbenchError, suggest

LOGGED = ("loss", "unexplained", "l0", "dead")


class Learner(ABC):
    """An autoencoder with its optimiser. `idle` counts the steps since each latent last fired."""

    module: torch.nn.Module
    optimizer: torch.optim.Optimizer
    idle: Float[Tensor, " latents"]

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def step(self, batch: Float[Tensor, "rows width"], number: int) -> Float[Tensor, " logged"]:
        """Learn from one batch. Returns the values named in `LOGGED`, as they were before the update."""
        for group in self.optimizer.param_groups:
            group["lr"] = self.settings.rate(number)
        loss, error, l0 = self._learn(batch)
        dead = (self.idle >= self.settings.dead_after).sum()
        # Normalised activations have a mean square of one about their mean.
        return torch.stack([loss, error / batch.shape[1], l0, dead]).detach()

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
    def _learn(self, batch: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """One update. Returns the loss, the squared error and the active latents, each a mean over rows."""

    @abstractmethod
    def export(self, sample: Float[Tensor, "rows width"]) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The config and weights of an equal SAELens inference SAE."""


class TopKLearner(Learner):
    module: SparseTopK

    def __init__(self, settings: Settings, device: torch.device) -> None:
        super().__init__(settings)
        assert settings.k is not None
        generator = torch.Generator().manual_seed(settings.seed)
        self.module = SparseTopK(settings.width, settings.latents, settings.k, generator).to(device)
        self.optimizer = torch.optim.Adam(self.module.parameters(), lr=settings.lr, fused=True)
        self.idle = torch.zeros(settings.latents, device=device)

    def _learn(self, batch: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        losses = self.module.backward(batch, (self.idle >= self.settings.dead_after).nonzero()[:, 0])
        self.module.update(self.optimizer)
        self.idle.add_(1).masked_fill_(losses.fired > 0, 0)
        return losses.error + losses.auxiliary, losses.error, losses.fired.sum() / len(batch)

    def export(self, sample: Tensor) -> tuple[dict[str, Any], dict[str, Tensor]]:
        own = self.module
        weights = {"W_enc": own.encoder.T, "W_dec": own.decoder, "b_enc": own.b_enc, "b_dec": own.b_dec}
        return {"architecture": "topk", "k": own.k}, weights


class LensLearner(Learner):
    """SAELens's trainer, stepped by us: its own loop neither stops at a NaN nor saves without pickle."""

    module: Any

    def __init__(self, settings: Settings, device: torch.device) -> None:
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
        )
        self.trainer = SAETrainer(run, self.module, iter(()))
        self.optimizer, self.idle = self.trainer.optimizer, self.trainer.n_forward_passes_since_fired

    def _learn(self, batch: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        with torch.enable_grad():
            output = self.trainer.step(batch)
        self.trainer.n_training_steps += 1
        return output.loss, output.losses["mse_loss"], output.feature_acts.count_nonzero() / len(batch)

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
            cuts = torch.stack([code.masked_fill(code <= 0, torch.inf).min() for code in codes])
            weights["threshold"] = cuts.nan_to_num(posinf=0).median().expand(self.settings.latents)
        return {"architecture": self.module.cfg.get_inference_config_class().architecture()}, weights


def make_learner(settings: Settings, device: torch.device) -> Learner:
    return (TopKLearner if settings.architecture == "topk" else LensLearner)(settings, device)


def _lens_options(settings: Settings) -> tuple[str, dict[str, Any]]:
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


def _check_sae_options(settings: Settings, config_class: Any) -> None:
    from sae_lens import SAEConfig

    ours = {field.name for field in dataclasses.fields(SAEConfig)} | {"k", "l0_coefficient", "l1_coefficient"}
    allowed = sorted({field.name for field in dataclasses.fields(config_class)} - ours)
    for name in settings.sae_options:
        if name not in allowed:
            raise WorkbenchError(
                f"sae_options for {settings.architecture} may set {', '.join(allowed)}, but not {name!r}."
                + suggest(name, allowed)
            )
