"""Which process this is, among those that `torchrun`, `accelerate launch` or the user has started."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

# On CPUs, `accelerate launch` goes through MPI.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
_alone = ContextVar("alone", default=False)


class Launch(NamedTuple):
    """This process's number and the count of processes, over all machines and on this one.

    `fault` says why the launcher's variables cannot be used. Any shared work then refuses to start.
    """

    rank: int = 0
    world: int = 1
    local_rank: int = 0
    local_world: int = 1
    fault: str = ""


def rank() -> int:
    """This process's number among those that share the work."""
    return 0 if _is_alone() else launch().rank


def world() -> int:
    """How many processes share the work."""
    return 1 if _is_alone() else launch().world


def is_main() -> bool:
    """Whether this is the process that writes and speaks."""
    return rank() == 0


def neighbours() -> int:
    """How many processes of this launch use this machine's memory, whether or not they share their work."""
    return launch().local_world


@contextmanager
def alone() -> Iterator[None]:
    """Within this block a rank works by itself, as if it were the only process, on its own device.

    Use it under `torchrun` where ranks run different analyses, or where only one of them makes a call.
    `WORKBENCH_ALONE=1` does the same for a whole script.
    """
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


def launch() -> Launch:
    """What an open process group says, or else the launcher's variables. `alone` has no say here."""
    names = next((names for names in _LAUNCHERS if names[1] in os.environ), _LAUNCHERS[0])
    given = {name: text for name in names if (text := os.environ.get(name, "").strip())}
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        given |= {names[0]: str(distributed.get_rank()), names[1]: str(distributed.get_world_size())}
    elif "MASTER_ADDR" not in os.environ or names[0] not in os.environ:
        return Launch()
    for name, text in given.items():
        if not text.isdecimal():
            return Launch(fault=f"The environment variable {name} must be a whole number, not {text!r}.")
    number, count = int(given.get(names[0], 0)), int(given.get(names[1], 1))
    if number >= count:
        return Launch(fault=f"{names[0]} is {number} and {names[1]} is {count}. Mend or unset them.")
    return Launch(number, count, int(given.get(names[2], number)), max(1, int(given.get(names[3], count))))


def _is_alone() -> bool:
    return _alone.get() or os.environ.get("WORKBENCH_ALONE", "0") not in ("", "0")
