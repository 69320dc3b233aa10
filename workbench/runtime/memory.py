"""What memory and disk are free, what a job will need, and what to do when a batch does not fit."""

import gc
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch

from workbench.base.progress import size_text
from workbench.errors import WorkbenchError, warn
from workbench.runtime import ranks
from workbench.runtime.kernels import wide_sums

Part = TypeVar("Part")
Output = TypeVar("Output")

HOST = torch.device("cpu")
USABLE = 0.9  # of what is free
_BATCH_SHARE = 0.6  # the rest is for fragmentation, and for what the estimate misses
# Past these sizes a batch is no faster.
_HOST_BATCH = 500e6  # or half the size of the weights, which every batch has to read
_GPU_BATCH = 22e9
_CGROUP = Path("/sys/fs/cgroup")


def free_memory(device: torch.device = HOST) -> int:
    """The bytes that this process could still allocate there. On the host, a container's limit counts."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return min([psutil.virtual_memory().available, *_left_in_container()])


def _left_in_container() -> Iterator[int]:
    """Under cgroups version 2 or 1. The file cache is not counted as used, since it gives way."""
    for limit, used in (("memory.max", "anon"), ("memory/memory.limit_in_bytes", "total_rss")):
        path = _CGROUP / limit
        try:
            counts = dict(line.split() for line in path.with_name("memory.stat").read_text().splitlines())
            yield max(0, int(path.read_text()) - int(counts[used]))
        except (OSError, ValueError, KeyError):  # no such file, or a limit of "max"
            continue


def check_memory(size: float, fix: str, device: torch.device = HOST) -> None:
    """Refuse to go on unless `size` bytes fit."""
    if size > 2**24 and size > USABLE * (free := free_memory(device)):
        where = "" if device == HOST else f" on {device}"
        raise WorkbenchError(
            f"This needs at least {size_text(size)} of memory{where}, and {size_text(free)} is free. {fix}"
        )


def batch_room(device: torch.device, pending: int = 0) -> float:
    """The most bytes that one batch may take there, once `pending` bytes of weights are loaded."""
    if device.type == "cuda":
        free = free_memory(device) / -(-ranks.neighbours() // max(1, torch.cuda.device_count()))
    else:
        free = free_memory() / ranks.neighbours()
    return _BATCH_SHARE * max(0, free - pending)


def batch_budget(device: torch.device, weights: int = 0, pending: int = 0) -> float:
    """The bytes that one batch should take beside `weights` bytes, `pending` of them not yet loaded."""
    return min(
        _GPU_BATCH if device.type == "cuda" else max(_HOST_BATCH, weights / 2), batch_room(device, pending)
    )


@dataclass
class MemoryPlan:
    """What a job is expected to hold at its peak, by device. Printing it gives the table of `--dry-run`."""

    title: str
    fix: str
    facts: list[str] = field(default_factory=list)
    parts: dict[torch.device, dict[str, float]] = field(default_factory=dict)

    def add(self, label: str, size: float, device: torch.device = HOST) -> None:
        parts = self.parts.setdefault(device, {})
        parts[label] = parts.get(label, 0) + size

    def total(self, device: torch.device = HOST) -> float:
        return sum(self.parts.get(device, {}).values())

    def check(self) -> None:
        """Refuse the job if it does not fit one of its devices."""
        for device, parts in self.parts.items():
            shares = ", ".join(f"{label}: {size_text(size)}" for label, size in parts.items())
            check_memory(self.total(device), f"({shares}.) {self.fix}", device)

    def __str__(self) -> str:
        lines = [self.title, *(f"  {fact}" for fact in self.facts)]
        width = max((len(label) for parts in self.parts.values() for label in parts), default=0)
        for device, parts in self.parts.items():
            total, free = size_text(self.total(device)), size_text(free_memory(device))
            lines.append(f"Estimated memory on {device}: {total} of {free} free")
            lines += [f"  {label:<{width}}  {size_text(size):>9}" for label, size in parts.items()]
        return "\n".join(lines)


def is_out_of_memory(error: BaseException) -> bool:
    """CUDA has an exception of its own. The CPU, MPS and cuBLAS say so in a RuntimeError."""
    phrases = ("out of memory", "can't allocate memory", "not enough memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)
    )


def halving(
    batches: Iterable[Part],
    work: Callable[[Part], Output],
    *,
    unit: str = "prompt",
    release: Callable[[], None] | None = None,
    last_resort: Callable[[], bool] = lambda: False,
) -> Iterator[tuple[Part, Output]]:
    """Yield `(batch, work(batch))` in order. A batch that runs out of memory is run in halves instead.

    A batch is anything with a length and slices, and later ones are cut to the size that last fitted. `work`
    may be abandoned half-way and called again, so it must only return its result: add that to any running
    total in the body of your loop. `release` drops the caller's own caches before a retry. `last_resort`
    says whether it has found a way to try a single row in less memory.
    """
    limit = None
    whole: Any
    for whole in batches:
        start = 0
        while start < len(whole):
            part = whole if limit is None or len(whole) <= limit else whole[start : start + limit]
            try:
                with wide_sums():
                    outputs = [work(part)]
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                outputs = []
            if outputs:
                start += len(part)
                yield part, outputs.pop()
                continue
            # Only here, past the handler, has the traceback let go of the failed attempt's tensors.
            if release is not None:
                release()
            gc.collect()
            torch.cuda.empty_cache()
            if len(part) == 1 and last_resort():
                continue
            if len(part) == 1:
                raise WorkbenchError(
                    f"The device ran out of memory on a single {unit}. Free some, shorten the text, or load "
                    "the model with dtype='bfloat16' or over several GPUs with device_map='auto'."
                )
            limit = (len(part) + 1) // 2
            warn(f"A batch of {len(part):,} {unit}s ran out of memory. Going on with {limit:,} at a time.")


LESS = "Take fewer sites or positions, set max_tokens, or store as bfloat16."


def check_disk(size: int, folder: Path) -> None:
    free = shutil.disk_usage(next(place for place in (folder, *folder.parents) if place.exists())).free
    if size > USABLE * free:
        raise WorkbenchError(
            f"This needs at least {size_text(size)} more in {folder}, and {size_text(free)} is free. {LESS}"
        )
