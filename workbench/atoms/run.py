"""One training run: its loop, its log, and its recovery from a checkpoint."""

from typing import Any

import torch
from torch import Tensor

from workbench import ranks
from workbench.atoms.checkpoints import Checkpoint
from workbench.atoms.feeds import Feed
from workbench.atoms.learners import LOGGED, make_learner
from workbench.atoms.lens import lens_config
from workbench.atoms.scaling import Scaling, estimate_scaling
from workbench.atoms.settings import Settings
from workbench.errors import WorkbenchError
from workbench.memory import is_out_of_memory
from workbench.progress import progress

# Steps between two looks at the log. A look makes the host wait for a GPU.
_LOOK_EVERY, _GPU_LOOK_EVERY = 10, 100


class Run:
    """Trains from step 0, or from where `checkpoint` left off."""

    def __init__(
        self,
        feed: Feed,
        settings: Settings,
        device: torch.device,
        checkpoint: Checkpoint | None,
        autocast: bool = False,
    ) -> None:
        self.feed, self.settings, self.device, self.checkpoint = feed, settings, device, checkpoint
        state = checkpoint.read() if checkpoint else None
        self.sample = feed.sample(settings.seed).to(device, torch.float32)
        self.scaling = estimate_scaling(self.sample, settings.normalize, settings.outlier_ratio)
        self.learner = make_learner(settings, device, autocast)
        self.log = torch.zeros(settings.steps, len(LOGGED), device=device)
        self.done = self.outliers = 0
        self._left_out = torch.zeros((), dtype=torch.long, device=device)  # on this rank, since the last look
        if state is not None:
            self.done, self.outliers = int(state["done"]), int(state["outliers"])
            self.log.copy_(state["log"])
            self.scaling = Scaling(*(state[name].to(device) for name in ("mean", "spread", "limit")))
            self.learner.restore(state, self.done)
        self.saved = self.done

    def train(self, save_every: int) -> None:
        steps, size = self.settings.steps, self.settings.batch_size
        batches = self.feed.batches(size, self.settings.seed, self.done)
        look_every = _LOOK_EVERY if self.device.type == "cpu" else _GPU_LOOK_EVERY
        with progress(None, "Training the SAE", total=steps - self.done, unit="step") as bar:
            while self.done < steps:
                self._step(next(batches)[ranks.span(size)])
                self.done += 1
                due = self.done == steps or (self.checkpoint is not None and self.done % save_every == 0)
                if due or self.done % look_every == 0:
                    self.outliers += int(ranks.total(self._left_out, "the outliers"))
                    self._left_out.zero_()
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

    def _step(self, raw: Tensor) -> None:
        pinned = self.device.type == "cuda" and raw.device.type == "cpu"
        raw = (raw.pin_memory() if pinned else raw).to(self.device, non_blocking=pinned)
        batch, kept = self.scaling.masked(raw.float())
        self._left_out += (~kept).sum()
        try:
            self.log[self.done] = self.learner.step(batch, self.done, kept)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise WorkbenchError(
                f"{self.device} ran out of memory at step {self.done + 1}. Lower latents or batch_size, or "
                "train on a store, with no model loaded."
            ) from error

    def _save(self) -> None:
        state = self.learner.state()
        if not all(value.isfinite().all() for value in state.values()):
            self._stop(self.done)
        if checkpoint := self.checkpoint:
            counts = {"done": torch.tensor(self.done), "outliers": torch.tensor(self.outliers)}
            state |= counts | vars(self.scaling) | {"log": self.log}
            ranks.on_main(lambda: checkpoint.write(state, *self.export()), "saving the checkpoint")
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
