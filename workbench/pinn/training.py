"""Trained PINNs, their error against an independent solution, and a cache keyed by their settings."""

import os
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from workbench.base.files import atomic_file
from workbench.base.hashing import digest
from workbench.errors import WorkbenchError, check_choice, check_count, warn
from workbench.models.placement import pick_device
from workbench.options import Count, Natural, Optimizer, WorkFolder
from workbench.pinn.families import Grid, family_named, grid_of
from workbench.pinn.network import OPTIMIZERS, Network, fit
from workbench.runtime.checkpoints import State, damaged, read_state

FORMAT = 1  # raise it with any change to the network or its training: cached weights are then not reused
TOLERANCE = 0.02
_MOST = {"width": 1024, "depth": 32, "seed": 2**32 - 1}


@dataclass(frozen=True)
class Settings:
    """Everything that decides a PINN's weights."""

    family: str
    seed: int
    width: int
    depth: int
    optimizer: str
    steps: int

    def file_name(self) -> str:
        return f"{self.family}-seed{self.seed}-{digest([FORMAT, asdict(self)])[:12]}.safetensors"


@dataclass(frozen=True)
class Pinn:
    """A trained network. `error` is its relative L2 error on `grid`; `seconds` is the CPU time it took."""

    network: Network
    settings: Settings
    grid: Grid
    error: float
    seconds: float

    @property
    def converged(self) -> bool:
        return self.error <= TOLERANCE

    def __repr__(self) -> str:
        state = "converged" if self.converged else "NOT CONVERGED"
        return f"Pinn({self.settings.family}, seed {self.settings.seed}, error {self.error:.1e}, {state})"


@torch.inference_mode(False)
def train_pinn(
    family: str,
    *,
    seed: Natural = 0,
    width: Natural = 48,
    depth: Natural = 4,
    optimizer: Optimizer = "soap",
    steps: Count | None = None,
    cache: WorkFolder = None,
    device: str | torch.device | None = None,
) -> Pinn:
    """Train a tanh PINN on a PDE family and measure it against the family's independent solution.

    Warns if its relative L2 error is above 2%. With a `cache` folder, equal settings are trained only once.
    """
    problem = family_named(family)
    steps = problem.steps if steps is None else steps
    check_choice("optimizer", optimizer, OPTIMIZERS)
    check_count("steps", steps, 2)
    for option, value in {"seed": seed, "width": width, "depth": depth}.items():
        check_count(option, value, 0 if option == "seed" else 1)
        if value > _MOST[option]:
            raise WorkbenchError(f"{option} must be at most {_MOST[option]}, not {value}.")
    settings = Settings(family, int(seed), int(width), int(depth), optimizer, int(steps))
    place = None if device is None else pick_device(device)
    network = Network(problem, width=settings.width, depth=settings.depth, seed=settings.seed).to(place)

    path = None if cache is None else _folder(cache) / settings.file_name()
    if path is None or (seconds := _read(path, network, settings)) is None:
        start = time.process_time()
        with torch.enable_grad():
            fit(network, optimizer=optimizer, steps=settings.steps, seed=settings.seed)
        seconds = time.process_time() - start
        if path is not None:
            _write(path, network, settings, seconds)

    network.requires_grad_(False).eval()
    grid = grid_of(family)
    miss = network(grid.points.to(network.readout.weight)).to(grid.solution) - grid.solution
    pinn = Pinn(network, settings, grid, float(miss.norm() / grid.solution.norm()), seconds)
    if not pinn.converged:
        warn(f"{not_converged(pinn)} Try more steps or another seed.")
    return pinn


def not_converged(pinn: Pinn) -> str:
    return (
        f"The {pinn.settings.family} PINN of seed {pinn.settings.seed} did not converge: its relative L2 "
        f"error is {pinn.error:.1%}, above {TOLERANCE:.0%}. Its atoms describe the network, not the physics."
    )


def _folder(cache: str | os.PathLike[str]) -> Path:
    folder = Path(cache).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise WorkbenchError(f"Cannot use {folder} as a cache ({error.strerror}). Name a folder.") from error
    return folder


def _write(path: Path, network: Network, settings: Settings, seconds: float) -> None:
    try:
        with atomic_file(path, overwrite=True) as draft:
            draft.write_bytes(State(network.state_dict(), FORMAT, asdict(settings), seconds).to_bytes())
    except WorkbenchError as error:
        warn(f"The PINN was trained, but not cached. {error}")


def _read(path: Path, network: Network, settings: Settings) -> float | None:
    """Load any cached weights into `network`, and return the seconds that they took to train."""
    if (state := read_state(path, FORMAT)) is None:
        return None
    if (state.version, state.identity) != (FORMAT, asdict(settings)):
        raise damaged(path, "it was made with other settings")
    if not all(weight.isfinite().all() for weight in state.tensors.values()):
        raise damaged(path, "its weights are not finite")
    try:
        network.load_state_dict(state.tensors)
    except RuntimeError as error:
        raise damaged(path, "its weights do not fit the network") from error
    return state.seconds
