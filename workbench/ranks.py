"""One job in several processes, under `torchrun`, `accelerate launch` or a process group of the user's own.

Every rank makes the same calls in the same order, takes its share of the work, and ends with the whole
result. In one process every function here gives the obvious answer, and none imports torch.
"""

import hashlib
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

from workbench.errors import WorkbenchError

if TYPE_CHECKING:
    import torch

    from workbench.ranks_link import Link

T = TypeVar("T")

# Rank, ranks, rank on this machine, ranks on this machine. On CPUs, `accelerate launch` goes through MPI.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
_alone = ContextVar("alone", default=False)
_joined: "Link | None" = None


def rank() -> int:
    """This process's number among those that share the work."""
    return 0 if _is_alone() else _launch()[0]


def world() -> int:
    """How many processes share the work."""
    return 1 if _is_alone() else _launch()[1]


def is_main() -> bool:
    """Whether this is the process that writes and speaks."""
    return rank() == 0


def neighbours() -> int:
    """How many processes of this launch use this machine's memory, whether or not they share their work."""
    return _launch()[3]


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


def devices() -> "list[torch.device]":
    """This rank's share of the machine's accelerators. Ranks take turns when there are too few."""
    import torch

    kind = torch.accelerator.current_accelerator(check_available=True)
    if kind is None:
        return [torch.get_default_device()]
    _, _, place, places = _launch()
    count = torch.accelerator.device_count()
    each = max(1, count // places)
    return [torch.device(kind.type, (place * each + offset) % count) for offset in range(each)]


def device() -> "torch.device":
    """Where this rank computes by default. One process keeps torch's current accelerator."""
    import torch

    if _launch()[1] > 1:
        return devices()[0]
    return torch.accelerator.current_accelerator(check_available=True) or torch.get_default_device()


def shard(items: Sequence[T]) -> Sequence[T]:
    """Every `world`th item, which balances a list that is sorted by cost. It may be empty."""
    return items[rank() :: world()]


def span(count: int) -> slice:
    """This rank's run of `count` items. `gather_rows` puts such runs back in order."""
    return slice(count * rank() // world(), count * (rank() + 1) // world())


@contextmanager
def together(label: str) -> Iterator[None]:
    """A block that every rank leaves in the same way: an error on one of them is raised on all."""
    if world() == 1:
        yield
        return
    link = _link()
    try:
        yield
    except Exception as error:
        link.report(error)
        raise
    link.meet(f"the end of {label}")


def on_main(work: Callable[[], T], label: str = "writing") -> T | None:
    """Run `work` on the main rank, alone. The others wait for it and get None, or raise its error."""
    with together(label):
        if not is_main():
            return None
        with alone():
            return work()


def same_job(label: str, **facts: Any) -> None:
    """Refuse to mix the work of ranks whose `facts` differ. They are compared as JSON, or else as text."""
    if world() == 1:
        return
    mine = {
        name: hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:12]
        for name, value in facts.items()
    }
    everyone = gather(mine, label)
    for number, theirs in enumerate(everyone):
        if names := sorted({name for name, _ in theirs.items() ^ everyone[0].items()}):
            raise _link().known(
                WorkbenchError(
                    f"Ranks 0 and {number} were given different jobs for {label}: they differ in "
                    f"{', '.join(names)}. Give every rank the same arguments and all of the data, which is "
                    "shared out for you. For a separate job on each rank, use `with wb.alone():`."
                )
            )


def barrier(label: str = "a barrier") -> None:
    """Wait for every rank."""
    if world() > 1:
        _link().meet(label)


def gather(value: Any, label: str = "a gather") -> list[Any]:
    """Each rank's JSON value, in the order of the ranks."""
    if world() == 1:
        return [value]
    return [json.loads(part) for part in _link().gather_bytes(json.dumps(value).encode(), label)]


def broadcast(value: Any, label: str = "a broadcast") -> Any:
    """The main rank's JSON value."""
    return gather(value if is_main() else None, label)[0]


def broadcast_bytes(data: bytes | None, label: str = "a broadcast") -> bytes:
    """The main rank's bytes."""
    mine = data if data and is_main() else b""
    return mine if world() == 1 else _link().gather_bytes(mine, label)[0]


def collect_bytes(data: bytes, label: str = "a gather") -> list[bytes]:
    """Each rank's bytes, on the main rank alone. The others get an empty list."""
    return [data] if world() == 1 else _link().collect_bytes(data, label)


def total(values: T, label: str = "a sum") -> T:
    """Sum a tensor or an array over the ranks, in place. Every rank gets the same bits."""
    if world() > 1:
        _link().add_up(values, label)
    return values


def gather_rows(rows: T | None, label: str = "a gather") -> T:
    """Every rank's rows, in the order of the ranks, as an array or as a tensor on the device of one's own.

    Their numbers may differ. A rank that has none may pass None, and gets tensors on the CPU.
    """
    return rows if world() == 1 else _link().gather_rows(rows, label)  # type: ignore[return-value]


@contextmanager
def one_voice() -> Iterator[None]:
    """For a whole command: ranks fail together, and only the main one prints.

    On the other ranks an error that the main one has heard of ends the process with status 1, in silence.
    """
    if is_main():
        with together("the command"):
            yield
        return
    try:
        with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere), together("the command"):
            yield
    except Exception as error:
        if _joined is None or not _joined.everyone_knows(error):
            raise
        if isinstance(error, WorkbenchError):
            _joined.linger()
            raise SystemExit(1) from None
        raise


def _is_alone() -> bool:
    return _alone.get() or os.environ.get("WORKBENCH_ALONE", "0") not in ("", "0")


def _launch() -> tuple[int, int, int, int]:
    """Rank and ranks, over all machines and on this one."""
    names = next((names for names in _LAUNCHERS if names[1] in os.environ), _LAUNCHERS[0])
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        number, count = distributed.get_rank(), distributed.get_world_size()
    elif "MASTER_ADDR" in os.environ and names[0] in os.environ:
        number, count = _number(names[0], 0), _number(names[1], 1)
    else:
        return 0, 1, 0, 1
    if number >= count:
        raise WorkbenchError(f"{names[0]} is {number} and {names[1]} is {count}. Mend or unset them.")
    return number, count, _number(names[2], number), max(1, _number(names[3], count))


def _number(name: str, default: int) -> int:
    text = os.environ.get(name, "").strip() or str(default)
    if not text.isdecimal():
        raise WorkbenchError(f"The environment variable {name} must be a whole number, not {text!r}.")
    return int(text)


def _link() -> "Link":
    global _joined
    if _joined is None:
        from workbench.ranks_link import Link

        _joined = Link(rank(), world(), patience=max(1, _number("WORKBENCH_PATIENCE", 1800)))
    return _joined
