"""One job in several processes, under `torchrun`, `accelerate launch` or a process group of the user's own.

Every rank makes the same calls in the same order, takes its share of the work, and ends with the whole
result. In one process every function here gives the obvious answer, and none imports torch.

Each exchange starts with a meeting, at which every rank says where it is or how it failed. So data moves only
when all are ready, and ranks that have gone different ways get an error instead of each other's numbers.
"""

import functools
import itertools
import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

from workbench.base.hashing import digest
from workbench.errors import WorkbenchError
from workbench.process import alone, is_main, launch, rank, world
from workbench.process import neighbours as neighbours

if TYPE_CHECKING:
    import torch
    from jaxtyping import UInt8

T = TypeVar("T")

_NOTE_BYTES = 4096
_JOIN_SECONDS, _WORK_SECONDS = 1800, 86400  # how long a rank waits at the start of a call, and within one
_LAST_WORD_SECONDS = 3
_ALONE = "If only some ranks are meant to make this call, put it in `with wb.alone():`."
_calls = itertools.count()
_open: "_Groups | None" = None


def devices() -> "list[torch.device]":
    """This rank's share of the machine's accelerators. Ranks take turns when there are too few."""
    import torch

    kind = torch.accelerator.current_accelerator(check_available=True)
    if kind is None:
        return [torch.get_default_device()]
    count, found = torch.accelerator.device_count(), launch()
    each = max(1, count // found.local_world)
    return [torch.device(kind.type, (found.local_rank * each + offset) % count) for offset in range(each)]


def device() -> "torch.device":
    """Where this rank computes by default. One process keeps torch's current accelerator."""
    import torch

    if launch().world > 1:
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
    if _single():
        yield
        return
    with _connected() as groups:
        try:
            yield
        except Exception as error:
            groups.report(error)
            raise
        groups.meet(f"the end of {label}")


def on_main(work: Callable[[], T], label: str = "writing") -> T | None:
    """Run `work` on the main rank, alone. The others wait for it and get None, or raise its error."""
    with together(label):
        if not is_main():
            return None
        with alone():
            return work()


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
    except WorkbenchError as error:
        if not _is_known(error):
            raise
        time.sleep(_LAST_WORD_SECONDS)  # or the launcher would stop the main rank before it had said why
        raise SystemExit(1) from None


def same_job(label: str, **facts: Any) -> None:
    """Refuse to mix the work of ranks whose `facts` differ. They are compared as JSON, or else as text."""
    if _single():
        return
    everyone = gather({name: digest(value) for name, value in facts.items()}, label)
    for number, theirs in enumerate(everyone):
        if names := sorted({name for name, _ in theirs.items() ^ everyone[0].items()}):
            raise _known(
                WorkbenchError(
                    f"Ranks 0 and {number} were given different jobs for {label}: they differ in "
                    f"{', '.join(names)}. Give every rank the same arguments and all of the data, which is "
                    "shared out for you. For a separate job on each rank, use `with wb.alone():`."
                )
            )


def barrier(label: str = "a barrier") -> None:
    """Wait for every rank."""
    if not _single():
        with _connected() as groups:
            groups.meet(label)


def gather(value: Any, label: str = "a gather") -> list[Any]:
    """Each rank's JSON value, in the order of the ranks."""
    if _single():
        return [value]
    return [json.loads(part) for part in gather_bytes(json.dumps(value).encode(), label)]


def broadcast(value: Any, label: str = "a broadcast") -> Any:
    """The main rank's JSON value."""
    return gather(value if is_main() else None, label)[0]


def gather_bytes(data: bytes, label: str) -> list[bytes]:
    """Each rank's bytes, in the order of the ranks."""
    if _single():
        return [data]
    with _connected() as groups:
        sizes = groups.meet(label, len(data))
        return [part.numpy().tobytes() for part in groups.swap(_as_tensor(data), sizes, label).split(sizes)]


def broadcast_bytes(data: bytes | None, label: str = "a broadcast") -> bytes:
    """The main rank's bytes."""
    return gather_bytes(data if data and is_main() else b"", label)[0]


def collect_bytes(data: bytes, label: str = "a gather") -> list[bytes]:
    """Each rank's bytes, on the main rank alone. The others get an empty list."""
    if _single():
        return [data]
    with _connected() as groups:
        sizes = groups.meet(label, len(data))
        mine = _as_tensor(data.ljust(max(1, *sizes)))
        parts = [mine.new_empty(len(mine)) for _ in sizes if is_main()]
        groups.run("gather", label, mine, parts or None, dst=0)
    return [part[:size].numpy().tobytes() for part, size in zip(parts, sizes, strict=False)]


def total(values: T, label: str = "a sum") -> T:
    """Sum a tensor or an array over the ranks, in place. Every rank gets the same bits."""
    if _single():
        return values
    import torch

    tensor = values.detach() if isinstance(values, torch.Tensor) else torch.from_numpy(values)  # type: ignore[arg-type]
    place = f"{label} of {tuple(tensor.shape)} {tensor.dtype}"
    gpu = str(torch.cuda.get_device_properties(tensor.device).uuid) if tensor.is_cuda else None
    with _connected() as groups:
        fast = groups.nccl(tuple(groups.meet(place, gpu)))
        work = (tensor.cpu() if fast is None else tensor).contiguous()
        groups.run("all_reduce", place, work, group=fast)
        if work is not tensor:
            tensor.copy_(work)
    return values


def gather_rows(rows: Any, label: str = "a gather") -> Any:
    """Every rank's rows, in the order of the ranks, as an array or as a tensor on the device of one's own.

    Their numbers may differ. A rank that has none may pass None, and gets tensors on the CPU.
    """
    if _single():
        return rows
    import numpy as np
    import torch

    mine, detail = _as_tensor(b""), None
    if rows is not None:
        array = isinstance(rows, np.ndarray)
        tensor = torch.from_numpy(np.array(rows, order="C")) if array else rows.detach().cpu()
        if tensor.numel():
            mine = tensor.contiguous().view(-1).view(torch.uint8)
        detail = [len(mine), len(tensor), [list(tensor.shape[1:]), str(tensor.dtype), array]]
    with _connected() as groups:
        details = groups.meet(label, detail)
        kinds = [each[2] for each in details if each and each[1]] or [each[2] for each in details if each]
        if not kinds or any(kind != kinds[0] for kind in kinds):
            raise _known(WorkbenchError(f"The ranks' rows for {label} do not fit together: {kinds}."))
        bits = groups.swap(mine, [each[0] if each else 0 for each in details], label)
    shape, dtype, array = kinds[0]
    count, kind = sum(each[1] for each in details if each), getattr(torch, dtype.removeprefix("torch."))
    whole = bits.view(kind).view(count, *shape) if len(bits) else bits.new_empty(count, *shape, dtype=kind)
    return whole.numpy() if array else whole if rows is None else whole.to(rows.device)


class _Groups:
    """The process groups of one outermost call, which `closing` destroys.

    Where the user has no default group, one is opened for that call only: they may open theirs afterwards.
    """

    def __init__(self, closing: ExitStack) -> None:
        import torch.distributed as dist

        self._dist, self._closing, self._lost = dist, closing, ""
        self._groups: dict[tuple[str | None, ...], Any] = {}  # by their GPUs. That of gloo has none.
        closing.callback(self._groups.clear)  # or a traceback would keep their threads and sockets
        self._rank, self._world = rank(), world()
        try:
            if not dist.is_initialized():
                self._open_default()
            self._groups[()] = self._new("gloo")
        except WorkbenchError:
            raise
        except (RuntimeError, ValueError) as error:
            raise WorkbenchError(
                f"Rank {self._rank} of {self._world} could not reach the others ({_brief(error)}). {_ALONE} "
                "If they need longer, raise WORKBENCH_PATIENCE. Otherwise check MASTER_ADDR, MASTER_PORT and "
                "GLOO_SOCKET_IFNAME, or set WORKBENCH_ALONE=1 to work in one process."
            ) from error

    def meet(self, place: str, detail: Any = None) -> list[Any]:
        """Wait until every rank is at `place`, and return the small JSON `detail` of each."""
        notes = self._notes({"at": place[:300], "detail": detail}, place)
        for note in notes:
            if "error" in note:
                raise _known(WorkbenchError(note["error"]))
        for number, note in enumerate(notes):
            if note["at"] != notes[0]["at"]:
                raise _known(
                    WorkbenchError(
                        f"The ranks have gone different ways: rank 0 is at {notes[0]['at']}, and rank "
                        f"{number} is at {note['at']}. Every rank has to make the same calls. {_ALONE}"
                    )
                )
        return [note["detail"] for note in notes]

    def report(self, error: Exception) -> None:
        """Wait for the others' next meeting, and have them raise this rank's error there."""
        if _is_known(error):
            return
        text = str(error) if isinstance(error, WorkbenchError) else f"{type(error).__name__}: {error}"
        if self._rank or not isinstance(error, WorkbenchError):
            text = f"Rank {self._rank} failed. {text}"
        with suppress(WorkbenchError):  # a lost rank must not hide the error itself
            self._notes({"error": text}, "the report of an error")
            _known(error)

    def swap(
        self, mine: "UInt8[torch.Tensor, ' byte']", sizes: list[int], place: str
    ) -> "UInt8[torch.Tensor, ' all_bytes']":
        """Every rank's bytes, end to end."""
        whole = mine.new_empty(sum(sizes))
        for number, part in enumerate(whole.split(sizes)):
            if number == self._rank:
                part.copy_(mine)
            if len(part):
                self.run("broadcast", place, part, src=number)
        return whole

    def nccl(self, gpus: tuple[str | None, ...]) -> Any:
        """An NCCL group, if every rank names a GPU of its own. Each set of GPUs needs its own group."""
        if None in gpus or len(set(gpus)) < self._world or not self._dist.is_nccl_available():
            return None
        if gpus not in self._groups:
            self._groups[gpus] = self._new("nccl")
        return self._groups[gpus]

    def run(self, collective: str, place: str, *arguments: Any, group: Any = None, **options: Any) -> None:
        """Call a function of `torch.distributed`. After one failure, the ranks can no longer be in step."""
        if self._lost:
            raise WorkbenchError(self._lost)
        try:
            getattr(self._dist, collective)(*arguments, group=group or self._groups[()], **options)
        except RuntimeError as error:
            self._lost = (
                f"Another rank ended, or outlasted WORKBENCH_PATIENCE, while rank {self._rank} was at "
                f"{place}. Its own output may say why. Run the same command again: what was saved is kept."
            )
            raise WorkbenchError(self._lost) from error

    def _notes(self, note: dict[str, Any], place: str) -> list[dict[str, Any]]:
        while len(data := json.dumps(note).encode()) > _NOTE_BYTES:
            note = {"error": note["error"][: len(note["error"]) * 3 // 4] + "..."}
        mine = _as_tensor(data.ljust(_NOTE_BYTES))
        parts = [mine.new_empty(_NOTE_BYTES) for _ in range(self._world)]
        self.run("all_gather", place, parts, mine)
        return [json.loads(part.numpy().tobytes()) for part in parts]

    def _open_default(self) -> None:
        wait, hook = _patience(_JOIN_SECONDS), sys.excepthook
        # Each call has keys of its own in the store, or it would find the addresses of the one before.
        prefix = f"workbench/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_calls)}"
        store = self._dist.PrefixStore(prefix, _store(self._rank, self._world, wait))
        self._dist.init_process_group(
            "gloo", store=store, rank=self._rank, world_size=self._world, timeout=wait
        )
        sys.excepthook = hook  # which torch wraps once more for every default group
        self._closing.callback(self._dist.destroy_process_group)

    def _new(self, backend: str) -> Any:
        group = self._dist.new_group(backend=backend, timeout=_patience(_WORK_SECONDS))
        self._closing.callback(self._dist.destroy_process_group, group)
        return group


@contextmanager
def _connected() -> Iterator[_Groups]:
    global _open
    if _open is not None:
        yield _open
        return
    with ExitStack() as closing:
        _open = _Groups(closing)
        try:
            yield _open
        finally:
            _open = None


@functools.cache
def _store(number: int, count: int, wait: timedelta) -> Any:
    """Kept for the life of the process, since the main rank may be its server."""
    from torch.distributed import rendezvous

    return next(rendezvous("env://", number, count, timeout=wait))[0]


def _single() -> bool:
    if fault := launch().fault:
        raise WorkbenchError(fault)
    return world() == 1


def _patience(default: int) -> timedelta:
    text = os.environ.get("WORKBENCH_PATIENCE", "").strip() or str(default)
    if not text.isdecimal():
        raise WorkbenchError(f"WORKBENCH_PATIENCE must be a whole number of seconds, not {text!r}.")
    return timedelta(seconds=max(1, int(text)))


def _known(error: Exception) -> Exception:
    """Mark an error as one that every rank is raising."""
    vars(error)["_known"] = True
    return error


def _is_known(error: BaseException | None) -> bool:
    """Follows `raise ... from`, since code between two blocks may reword an error."""
    while error is not None and "_known" not in vars(error):
        error = error.__cause__ or (error.__context__ if error.__suppress_context__ else None)
    return error is not None


def _as_tensor(data: bytes) -> "UInt8[torch.Tensor, ' byte']":
    import numpy as np
    import torch

    return torch.from_numpy(np.frombuffer(data, dtype=np.uint8).copy())


def _brief(error: Exception) -> str:
    return (str(error).splitlines() or [type(error).__name__])[0][:160]
