"""The options of a training run, checked, with their defaults filled in."""

import math
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from workbench.errors import WorkbenchError, check_choice, check_count

FIXED_SPARSITY = ("topk", "batchtopk", "matryoshka")
DEFAULT_PENALTY = {"relu": 2.0, "gated": 2.0, "jumprelu": 0.3}
ARCHITECTURES = (*FIXED_SPARSITY, *DEFAULT_PENALTY)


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


def check_options(options: dict[str, Any]) -> None:
    """Refuse bad options before any data is read. None stands for a default."""
    architecture = options["architecture"]
    check_choice("architecture", architecture, ARCHITECTURES)
    check_choice("normalize", options["normalize"], ("scale", "standardize"))
    check_count("seed", options["seed"], least=0)
    for name in ("latents", "k", "batch_size", "steps", "dead_after"):
        if options[name] is not None or name in ("batch_size", "steps"):
            check_count(name, options[name])
    for name, least in (("lr", 0), ("sparsity", 0), ("outlier_ratio", 1)):
        check_above(name, options[name], least)
    used, unused = ("k", "sparsity") if architecture in FIXED_SPARSITY else ("sparsity", "k")
    if options[unused] is not None:
        raise WorkbenchError(f"A {architecture} SAE takes no {unused}: set how sparse it is with {used}.")
    if architecture == "topk" and options["sae_options"]:
        raise WorkbenchError("sae_options configure SAELens's trainer, which topk does not use: drop them.")


def check_above(name: str, value: object, least: float) -> None:
    if value is not None and not (isinstance(value, Real) and least < float(value) < math.inf):
        raise WorkbenchError(f"{name} must be a number above {least}, not {value!r}.")


def resolve(width: int, options: dict[str, Any]) -> Settings:
    """The settings for activations of this width."""
    given = {name: value.item() if hasattr(value, "item") else value for name, value in options.items()}
    architecture = given["architecture"]
    latents = given["latents"] or 8 * width
    k = given["k"] or (min(32, max(1, width // 4), latents) if architecture in FIXED_SPARSITY else None)
    if k is not None and k > latents:
        raise WorkbenchError(f"k={k} is more than the {latents} latents: lower k or raise latents.")
    defaults = {
        "latents": latents,
        "k": k,
        "sparsity": DEFAULT_PENALTY.get(architecture),
        # Decoder rows have unit norm, so their entries shrink with the width. Long runs want smaller steps.
        "lr": min(1e-2, 1.6 / math.sqrt(width * max(300, given["steps"]))),
        # Long enough for an average latent to have had many turns, and short enough to matter in a short run.
        "dead_after": max(10, min(given["steps"] // 10, 10_000_000 // given["batch_size"])),
        "sae_options": {},
    }
    filled = {name: value for name, value in defaults.items() if given[name] is None}
    return Settings(width=width, **(given | filled))
