"""The options of a training run, with the defaults that depend on the data filled in."""

import math
from dataclasses import dataclass, field
from typing import Any

from workbench.errors import WorkbenchError
from workbench.options import TrainOptions

DEFAULT_PENALTY = {"relu": 2.0, "gated": 2.0, "jumprelu": 0.3}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Everything but the data that decides a run's weights."""

    architecture: str
    width: int
    latents: int
    k: int | None
    sparsity: float | None
    batch_size: int
    steps: int
    lr: float
    dead_after: int
    normalize: str
    outlier_ratio: float | None
    seed: int
    sae_options: dict[str, Any] = field(default_factory=dict)

    def rate(self, step: int) -> float:
        """The learning rate: a ramp up over the first 5% of the run, and down over the last 30%."""
        return self.lr * min(1.0, (step + 1) / (0.05 * self.steps), (self.steps - step) / (0.3 * self.steps))


def settings_for(width: int, options: TrainOptions) -> Settings:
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
    return Settings(width=width, **(given | filled))
