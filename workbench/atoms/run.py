"""One training run: its loop, its log, and its recovery from a checkpoint."""

from typing import Any

import torch
from torch import Tensor

from workbench.atoms.checkpoints import Checkpoint
from workbench.atoms.feeds import Feed
from workbench.atoms.learners import LOGGED, make_learner
from workbench.atoms.lens import lens_config
from workbench.atoms.scaling import Scaling, estimate_scaling
from workbench.atoms.settings import Settings
from workbench.errors import WorkbenchError
from workbench.progress import progress

_LOOK_EVERY = 10


class Run:
    """Trains from step 0, or from where `checkpoint` left off."""

    def __init__(
        self, feed: Feed, settings: Settings, device: torch.device, checkpoint: Checkpoint | None
    ) -> None:
        self.feed, self.settings, self.device, self.checkpoint = feed, settings, device, checkpoint
        state = checkpoint.read() if checkpoint else None
        self.sample = feed.sample(settings.seed).to(device, torch.float32)
        self.scaling = estimate_scaling(self.sample, settings.normalize, settings.outlier_ratio)
        self.learner = make_learner(settings, device)
        self.log = torch.zeros(settings.steps, len(LOGGED), device=device)
        self.done = self.outliers = 0
        if state is not None:
            self.done, self.outliers = int(state["done"]), int(state["outliers"])
            self.log.copy_(state["log"])
            self.scaling = Scaling(*(state[name].to(device) for name in ("mean", "spread", "limit")))
            self.learner.restore(state, self.done)
        self.saved = self.done

    def train(self, save_every: int) -> None:
        steps, size = self.settings.steps, self.settings.batch_size
        batches = self.feed.batches(size, self.settings.seed, self.done)
        with progress(None, "Training the SAE", total=steps - self.done, unit="step") as bar:
            while self.done < steps:
                raw = next(batches).to(self.device, torch.float32)
                batch = self.scaling(raw)
                self.outliers += len(raw) - len(batch)
                if len(batch):
                    self.log[self.done] = self.learner.step(batch, self.done)
                self.done += 1
                due = self.done == steps or (self.checkpoint is not None and self.done % save_every == 0)
                if due or self.done % _LOOK_EVERY == 0:
                    self._check(self.log[: self.done].isfinite().all(1))
                    latest = dict(zip(LOGGED, self.log[self.done - 1].tolist(), strict=True))
                    bar.set_postfix(latest, refresh=False)
                if due:
                    self._save()
                bar.update()

    def export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """SAELens's config and weights for the SAE as it stands, on raw activations."""
        config, weights = self.learner.export(self.scaling(self.sample))
        metadata = self.feed.origin | {"training_architecture": self.settings.architecture}
        sizes = {"d_in": self.settings.width, "d_sae": self.settings.latents}
        return lens_config(config | sizes | {"metadata": metadata}), self.scaling.fold(config, weights)

    def _save(self) -> None:
        state = self.learner.state()
        if not all(value.isfinite().all() for value in state.values()):
            self._stop(self.done)
        if self.checkpoint:
            counts = {"done": torch.tensor(self.done), "outliers": torch.tensor(self.outliers)}
            self.checkpoint.write(state | counts | vars(self.scaling) | {"log": self.log}, *self.export())
            self.saved = self.done

    def _check(self, finite: Tensor) -> None:
        if not finite.all():
            self._stop(int((~finite).nonzero()[0]) + 1)

    def _stop(self, step: int) -> None:
        kept = ""
        if self.checkpoint and self.saved:
            kept = f" The checkpoint of step {self.saved} is kept in {self.checkpoint.folder}."
        raise WorkbenchError(
            f"Training met a NaN or an infinite value at step {step}. Check that the activations are finite; "
            f"if they are, lower lr from {self.settings.lr:g}.{kept}"
        )
