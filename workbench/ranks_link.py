"""The connection between ranks: a gloo group of our own, beside any that the user has.

Each exchange starts with a meeting, at which every rank says where it is or how it failed. So data moves only
when all are ready, and ranks that have gone different ways get an error instead of each other's numbers.
"""

import atexit
import ctypes
import json
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from workbench.errors import WorkbenchError

_NOTE_BYTES = 4096
_FOREVER = timedelta(days=20)  # a rank that is alive may take as long as it needs
_POLL = 0.5  # seconds
_GRACE = 20  # seconds for which a rank that failed waits to tell the others
_HINT_AFTER = 60  # seconds
_ALONE = "If only some ranks are meant to make this call, put it in `with wb.alone():`."
_AGAIN = "Its own output says why. Run the same command again: what was saved is kept."


class Link:
    """`patience` is how many seconds a rank may take to join, or go without a sign of life."""

    def __init__(self, rank: int, world: int, *, patience: int) -> None:
        self.rank, self.world, self.patience = rank, world, patience
        self._unheard: tuple[Any, list[Tensor]] | None = None
        self._broken: str | None = None
        self._fast: dict[tuple[str | None, ...], Any] = {}
        self._stop = threading.Event()
        try:
            self._store = self._open_store()
            self._await_everyone()
            own = dist.PrefixStore("gloo", self._store)
            self._group: Any = dist.ProcessGroupGloo(own, rank, world, _FOREVER)
        except WorkbenchError:
            raise
        except (RuntimeError, ValueError) as error:
            raise WorkbenchError(
                f"Rank {rank} of {world} could not reach the others ({_brief(error)}). Check MASTER_ADDR, "
                "MASTER_PORT and GLOO_SOCKET_IFNAME, or set WORKBENCH_ALONE=1 to work in one process."
            ) from error
        self._heart = threading.Thread(target=self._beat, daemon=True)
        self._heart.start()
        atexit.register(self._close)

    def meet(self, place: str, detail: Any = None) -> list[Any]:
        """Wait until every rank is at `place`, and return the small JSON `detail` of each."""
        self._catch_up()
        work, buffers = self._post({"at": place[:300], "detail": detail})
        self._wait(work, place)
        notes = [json.loads(buffer.numpy().tobytes()) for buffer in buffers]
        for note in notes:
            if "error" in note:
                raise self.known(WorkbenchError(note["error"]))
        for number, note in enumerate(notes):
            if note["at"] != notes[0]["at"]:
                raise self.known(
                    WorkbenchError(
                        f"The ranks have gone different ways: rank 0 is at {notes[0]['at']}, and rank "
                        f"{number} is at {note['at']}. Every rank has to make the same calls. {_ALONE}"
                    )
                )
        return [note["detail"] for note in notes]

    def report(self, error: Exception) -> None:
        """Have the others raise this rank's error at their next meeting."""
        if self._broken or self.everyone_knows(error) or any(_marked(error, "_reported")):
            return
        text = str(error) if isinstance(error, WorkbenchError) else f"{type(error).__name__}: {error}"
        if self.rank or not isinstance(error, WorkbenchError):
            text = f"Rank {self.rank} failed. {text}"
        with suppress(WorkbenchError, RuntimeError):  # a lost link must not hide the error itself
            self._catch_up()
            vars(error)["_reported"] = True
            self._unheard = self._post({"error": text})
            self._unheard[0].wait(timedelta(seconds=_GRACE))
            self._unheard = None
            self.known(error)

    def known(self, error: Exception) -> Exception:
        """Mark an error as one that every rank is raising."""
        vars(error)["_known"] = True
        return error

    def everyone_knows(self, error: BaseException) -> bool:
        return any(_marked(error, "_known"))

    def linger(self) -> None:
        """Wait a little for the main rank to end. A launcher would stop it before it had said why."""
        with suppress(RuntimeError):
            self._unheard = self._post({"error": f"Rank {self.rank} has ended."})
            self._unheard[0].wait(timedelta(seconds=_GRACE))

    def add_up(self, values: Any, label: str) -> None:
        tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values.detach()
        place = f"{label} of {tuple(tensor.shape)} {tensor.dtype}"
        if group := self._fast_group(tuple(self.meet(place, _gpu_name(tensor.device)))):
            work = tensor.contiguous()
            group.allreduce([work]).wait()  # orders the device's streams, and leaves the host free
        else:
            work = tensor.cpu().contiguous()
            self._wait(self._group.allreduce([work]), place)
        if work is not tensor:
            tensor.copy_(work)

    def gather_bytes(self, data: bytes, label: str) -> list[bytes]:
        sizes = self.meet(label, len(data))
        mine = torch.from_numpy(np.frombuffer(data, dtype=np.uint8).copy())
        return [part.numpy().tobytes() for part in self._swap(mine, sizes, label).split(sizes)]

    def collect_bytes(self, data: bytes, label: str) -> list[bytes]:
        sizes = self.meet(label, len(data))
        mine = torch.frombuffer(bytearray(data.ljust(max(1, *sizes))), dtype=torch.uint8)
        parts = [] if self.rank else [torch.empty_like(mine) for _ in sizes]
        options = dist.GatherOptions()
        options.rootRank = 0
        self._wait(self._group.gather([parts] if parts else [], [mine], options), label)
        return [part[:size].numpy().tobytes() for part, size in zip(parts, sizes, strict=False)]

    def gather_rows(self, rows: Any, label: str) -> Any:
        mine, detail = torch.empty(0, dtype=torch.uint8), None
        if rows is not None:
            array = isinstance(rows, np.ndarray)
            tensor = torch.from_numpy(np.array(rows, order="C")) if array else rows.detach().cpu()
            if tensor.numel():
                mine = tensor.contiguous().view(-1).view(torch.uint8)
            detail = [len(mine), len(tensor), [list(tensor.shape[1:]), str(tensor.dtype), array]]
        details = self.meet(label, detail)
        kinds = [each[2] for each in details if each and each[1]] or [each[2] for each in details if each]
        if not kinds or any(kind != kinds[0] for kind in kinds):
            raise self.known(WorkbenchError(f"The ranks' rows for {label} do not fit together: {kinds}."))
        shape, dtype, array = kinds[0]
        bits = self._swap(mine, [each[0] if each else 0 for each in details], label)
        count, kind = sum(each[1] for each in details if each), getattr(torch, dtype.removeprefix("torch."))
        whole = bits.view(kind).view(count, *shape) if len(bits) else torch.empty(count, *shape, dtype=kind)
        return whole.numpy() if array else whole if rows is None else whole.to(rows.device)

    def _swap(self, mine: Tensor, sizes: list[int], label: str) -> Tensor:
        """Every rank's bytes, end to end."""
        whole = torch.empty(sum(sizes), dtype=torch.uint8)
        for number, part in enumerate(whole.split(sizes)):
            if number == self.rank:
                part.copy_(mine)
            if len(part):
                options = dist.BroadcastOptions()
                options.rootRank = number
                self._wait(self._group.broadcast([part], options), label)
        return whole

    def _fast_group(self, gpus: tuple[str | None, ...]) -> Any:
        """NCCL, if every rank holds the tensor on a GPU of its own. Each set of GPUs needs its own group."""
        if None in gpus or len(set(gpus)) < self.world or not dist.is_nccl_available():
            return None
        if gpus not in self._fast:
            store = dist.PrefixStore(f"nccl{len(self._fast)}", self._store)
            options = dist.ProcessGroupNCCL.Options()
            self._fast[gpus] = dist.ProcessGroupNCCL(store, self.rank, self.world, options)
        return self._fast[gpus]

    def _post(self, note: dict[str, Any]) -> tuple[Any, list[Tensor]]:
        while len(data := json.dumps(note).encode()) > _NOTE_BYTES:
            note = {"error": note["error"][: len(note["error"]) * 3 // 4] + "..."}
        mine = torch.frombuffer(bytearray(data.ljust(_NOTE_BYTES)), dtype=torch.uint8)
        buffers = [torch.empty_like(mine) for _ in range(self.world)]
        return self._group.allgather([buffers], [mine]), buffers

    def _catch_up(self) -> None:
        """Finish telling the others of an earlier error, which this rank has caught meanwhile."""
        if self._broken:
            raise WorkbenchError(self._broken)
        if self._unheard:
            self._wait(self._unheard[0], "the report of an error")
            self._unheard = None

    def _wait(self, work: Any, place: str) -> None:
        """Wait for as long as every rank is alive. Polls are counted, so a suspended job loses no time."""
        self._broken = f"Rank {self.rank} was interrupted at {place}. Start the job again."
        beats, silent = [-1] * self.world, [0.0] * self.world
        try:
            while not _finished(work):
                for number in range(self.world):
                    beat = self._store.add(f"beats/{number}", 0)
                    silent[number] = silent[number] + _POLL if beat == beats[number] else 0
                    beats[number] = beat
                    if number != self.rank and silent[number] > self.patience:
                        self._broken = (
                            f"Rank {number} has given no sign of life for {self.patience} seconds, at "
                            f"{place}. Check its machine, and run the same command again."
                        )
                        raise WorkbenchError(self._broken)
        except RuntimeError as error:
            self._broken = f"Another rank ended while rank {self.rank} was at {place}. {_AGAIN} {_ALONE}"
            raise WorkbenchError(self._broken) from error
        self._broken = None

    def _open_store(self) -> Any:
        if dist.is_initialized():
            store = dist.group.WORLD.get_group_store().clone()  # type: ignore[union-attr]
        else:
            wait = timedelta(seconds=self.patience)
            store, _, _ = next(dist.rendezvous("env://", self.rank, self.world, timeout=wait))
        return dist.PrefixStore(f"workbench/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)

    def _await_everyone(self) -> None:
        self._store.add(f"beats/{self.rank}", 1)
        for tick in range(20 * self.patience):
            absent = [str(n) for n in range(self.world) if not self._store.check([f"beats/{n}"])]
            if not absent:
                return
            if tick == 20 * _HINT_AFTER:
                print(f"Rank {self.rank} is waiting for rank {', '.join(absent)}. {_ALONE}", file=sys.stderr)
            time.sleep(0.05)
        raise WorkbenchError(
            f"Rank {', '.join(absent)} did not join within {self.patience} seconds. {_ALONE} "
            "If it needs longer, raise WORKBENCH_PATIENCE."
        )

    def _beat(self) -> None:
        with suppress(RuntimeError):  # the store ends with the job
            while not self._stop.wait(min(10, self.patience / 10)):
                self._store.add(f"beats/{self.rank}", 1)

    def _close(self) -> None:
        self._stop.set()
        self._heart.join(timeout=5)
        if self._broken or self._unheard:  # freeing the group would wait for ranks that may never come
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._group))
        else:
            for group in self._fast.values():
                group.shutdown()
            # Its threads need the interpreter to free a tensor, and abort the process if that has ended.
            del self._group


def _finished(work: Any) -> bool:
    try:
        work.wait(timedelta(seconds=_POLL))
    except RuntimeError:
        if not work.is_completed():
            return False
        work.wait()  # raises if it has failed, and not merely ended late
    return True


def _marked(error: BaseException | None, mark: str) -> Iterator[bool]:
    """Follows `raise ... from`, since code between two blocks may reword an error."""
    while error is not None:
        yield vars(error).get(mark, False)
        error = error.__cause__ or (error.__context__ if error.__suppress_context__ else None)


def _gpu_name(device: torch.device) -> str | None:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def _brief(error: Exception) -> str:
    return (str(error).splitlines() or [type(error).__name__])[0][:160]
