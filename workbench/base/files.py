"""Files: reads within a limit, and writes that either finish or leave everything as it was.

Everything is first written to a hidden scratch place and flushed to the disk. One rename then commits it.
A new folder is the scratch folder, renamed. In a folder that exists, the scratch folder is renamed to
`.incoming`, and its files are moved into place from there: the user's own files never move, and whoever next
opens or writes the folder finishes a move that a crash cut short.
"""

import errno
import json
import os
import re
import shutil
import socket
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import psutil

from workbench.errors import WorkbenchError

MAX_DEPTH = 100

_DECODER = json.JSONDecoder()
_FILLED = re.compile(r"\S")


def load_json(data: str | bytes, name: str) -> Any:
    """The one value of a file. If it is not JSON, the caller gets a ValueError to explain."""
    text = data if isinstance(data, str) else data.decode(json.detect_encoding(data))
    values = [value for _, value in json_values(text, name)]
    if len(values) != 1:
        raise ValueError(f"it holds {len(values)} JSON values")
    return values[0]


def json_values(text: str, name: str, line: int = 1) -> Iterator[tuple[str, Any]]:
    """The place and value of each JSON value in a text that starts at `line` of the file `name`."""
    start = end = 0
    while found := _FILLED.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        place = f"{name}, line {line}"
        try:
            value, end = _DECODER.raw_decode(text, start)
        except RecursionError as error:
            raise too_deep(place) from error
        check_nesting(value, place)
        yield place, value


def too_deep(place: str) -> WorkbenchError:
    return WorkbenchError(f"{place} is nested too deeply: the limit is {MAX_DEPTH} levels. Flatten it.")


def check_nesting(value: Any, place: str) -> None:
    """Refuse lists and dicts within each other past the limit, before anything recurses into them."""
    level = [value] if isinstance(value, list | dict) else []
    for _ in range(MAX_DEPTH):
        if not level:
            return
        members = (outer.values() if isinstance(outer, dict) else outer for outer in level)
        level = [item for items in members for item in items if type(item) in (list, dict)]
    if level:
        raise too_deep(place)


MANIFEST = "result.json"
INCOMING = ".incoming"
_PLAN = ".plan.json"
_SCRATCH = re.compile(r"\..*\.(?P<host>[0-9a-f]{8})-(?P<process>\d{1,9})-[0-9a-f]{8}\.partial")
_OVERWRITE = "pass overwrite=True (--overwrite on the command line)"


def check_target(path: str | os.PathLike[str], *, overwrite: bool = False, marker: str = MANIFEST) -> Path:
    """Refuse a folder that a result cannot go to. Call this before long work.

    Even with `overwrite`, only a folder that holds `marker` is written into.
    """
    with write_errors(path):
        target = Path(path).expanduser().resolve()
        if target.exists() and not target.is_dir():
            raise WorkbenchError(f"{path} is a file, and a result is a folder. Choose another name.")
        finish_saving(target)
        if target.is_dir() and not all(_SCRATCH.fullmatch(entry.name) for entry in target.iterdir()):
            if not (target / marker).is_file():
                raise WorkbenchError(
                    f"{path} holds files that are not a result. Choose a new or empty folder."
                )
            if not overwrite:
                raise WorkbenchError(
                    f"{path} already holds a result. Choose another folder, or {_OVERWRITE}."
                )
        nearest = next(folder for folder in (target, *target.parents) if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise WorkbenchError(
            f"Cannot write {path}: {nearest} is not a writable folder. Choose another place."
        )
    return target


@contextmanager
def atomic_folder(
    path: str | os.PathLike[str], *, overwrite: bool = False, marker: str = MANIFEST
) -> Iterator[Path]:
    """Yield a scratch folder whose contents become those of `path` once the block has finished.

    When it replaces an earlier result, the user's other files in that folder are kept.
    """
    target = check_target(path, overwrite=overwrite, marker=marker)
    # Inside a folder that exists, since that may be a mounted disk, or the only place that can be written.
    scratch = (target if target.is_dir() else target.parent) / _scratch_name(target)
    try:
        with write_errors(path):
            for folder in (target, target.parent):
                _remove_abandoned(folder)
            scratch.mkdir(parents=True)
            yield scratch
            check_target(path, overwrite=overwrite, marker=marker)
            replacing = target.is_dir()
            if replacing:
                _write_plan(scratch, target, marker)
            for entry in (*scratch.rglob("*"), scratch):
                _flush(entry)
            try:
                scratch.rename(target / INCOMING if replacing else target)
                _flush(target if replacing else target.parent)
                finish_saving(target)
            except KeyboardInterrupt:
                finish_saving(target)
                raise
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def atomic_file(path: str | os.PathLike[str], *, overwrite: bool = False) -> Iterator[Path]:
    """Yield a scratch path that becomes the file `path` once the block has finished."""
    with write_errors(path):
        target = Path(path).expanduser().resolve()
        if target.exists() and not overwrite:
            raise WorkbenchError(f"{path} already exists. Choose another name, or {_OVERWRITE}.")
        scratch = target.parent / _scratch_name(target)
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            yield scratch
            _flush(scratch)
            scratch.replace(target)
        finally:
            if os.path.lexists(scratch):
                scratch.unlink()


@contextmanager
def locked(path: Path, *, waiting: Callable[[], None] | None = None) -> Iterator[None]:
    """Hold the lock file `path`, which the system frees if the process dies.

    If another run holds it, `waiting` is called before the wait. Without `waiting`, that is an error.
    """
    lock, folder = filelock.FileLock(path), path.parent
    with write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            if waiting is None:
                raise WorkbenchError(
                    f"Another run is using {folder}. Wait for it, or choose another folder."
                ) from None
            waiting()
            lock.acquire()
    try:
        _remove_drafts(folder)
        yield
    finally:
        lock.release()


def read_bytes(path: Path, limit: int) -> bytes:
    """A whole file, unless it has over `limit` bytes. It may be a pipe, whose size is not known before."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise WorkbenchError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if len(data) > limit:
        raise WorkbenchError(f"{path} is over the limit of {limit >> 20} MB. Use a smaller one.")
    return data


def finish_saving(folder: Path) -> None:
    """Move a committed save into place, if `folder` has one. Every step is safe to repeat."""
    incoming = folder / INCOMING
    if not os.path.isfile(incoming / _PLAN):
        with suppress(OSError):
            incoming.rmdir()
        return
    try:
        plan = load_json((incoming / _PLAN).read_bytes(), _PLAN)
        for name in filter(lambda name: _is_inside(folder, name), plan["remove"]):
            _remove(folder, name)
        for name in sorted(set(files_in(incoming)) - {_PLAN}, key=lambda name: name == plan["marker"]):
            if not _is_inside(folder, name):
                raise ValueError(f"{name} leads out of the folder")
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):  # another process is finishing it too
                (incoming / name).replace(folder / name)
        _flush(folder)
        for emptied in sorted(filter(Path.is_dir, incoming.rglob("*")), reverse=True):
            with suppress(FileNotFoundError):
                emptied.rmdir()
        (incoming / _PLAN).unlink()
        incoming.rmdir()
    except (OSError, ValueError, KeyError, TypeError) as error:
        if os.path.exists(incoming / _PLAN):
            raise WorkbenchError(
                f"A save into {folder} is unfinished ({error}). The rest of it waits in {INCOMING}. "
                "Close any program that has these files open, or copy the folder to a writable place, and "
                "open it again."
            ) from error


def files_in(folder: Path) -> list[str]:
    """Every file in a folder and its subfolders, as a relative path with forward slashes."""
    return sorted(entry.relative_to(folder).as_posix() for entry in folder.rglob("*") if not entry.is_dir())


def _write_plan(scratch: Path, target: Path, marker: str) -> None:
    new = files_in(scratch)
    for name in new:
        above = (target / parent for parent in Path(name).parents)
        blocked = any(os.path.lexists(parent) and not parent.is_dir() for parent in above)
        if blocked or (target / name).is_dir() or not _is_inside(target, name):
            raise WorkbenchError(
                f"Cannot write {target / name}: a file, folder or link of yours is in the way. Move it, or "
                "choose another folder."
            )
    plan = {"marker": marker, "remove": sorted(_own_files(target / marker) - {*new, marker})}
    (scratch / _PLAN).write_bytes(json.dumps(plan).encode())


def _own_files(manifest: Path) -> set[str]:
    """The files that an earlier result wrote. Left behind, they would pass for the new result's."""
    try:
        names = load_json(manifest.read_bytes(), manifest.name)["files"]
        return {name for name in names if isinstance(name, str)}
    except (OSError, ValueError, KeyError, TypeError):
        return set()


def _is_inside(folder: Path, name: str) -> bool:
    """Whether a name stays within the folder, through no link. A manifest may come from anyone."""
    parent = Path(name).parent
    if "\0" in name or parent.is_absolute() or ".." in Path(name).parts:
        return False
    return (folder / parent).resolve() == folder.resolve() / parent


def _remove(folder: Path, name: str) -> None:
    """Remove one file, and the subfolders that this leaves empty."""
    if os.path.isfile(folder / name):
        (folder / name).unlink(missing_ok=True)
    for parent in Path(name).parents[:-1]:
        with suppress(OSError):
            (folder / parent).rmdir()


def _host() -> str:
    return f"{zlib.crc32(socket.gethostname().encode()):08x}"


def _scratch_name(target: Path) -> str:
    return f".{target.name[:40]}.{_host()}-{os.getpid()}-{uuid.uuid4().hex[:8]}.partial"


def _remove_abandoned(folder: Path) -> None:
    """Remove the scratch folders of processes on this machine that were killed while they wrote."""
    with suppress(OSError):
        for name in os.listdir(folder):
            owner = _SCRATCH.fullmatch(name)
            if owner and owner["host"] == _host() and not psutil.pid_exists(int(owner["process"])):
                # Renamed first: were its owner alive after all, it would fail rather than commit a part.
                claimed = (folder / name).rename(folder / _scratch_name(folder))
                shutil.rmtree(claimed) if claimed.is_dir() else claimed.unlink()


def _remove_drafts(folder: Path) -> None:
    """Remove the scratch files in a folder whose lock is ours, and so are those of runs that were killed."""
    with suppress(OSError):
        for name in filter(_SCRATCH.fullmatch, os.listdir(folder)):
            if (folder / name).is_file():
                (folder / name).unlink()


def _flush(path: Path) -> None:
    """Put a file or a folder's listing on the disk, so that a power cut cannot undo it after the rename."""
    try:
        handle = os.open(path, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)
    except OSError as error:
        # A network disk may report that it is full only now. Other errors mean that it has no flushing.
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO):
            raise


@contextmanager
def write_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    """Explain a failure of the disk while `path` is written."""
    try:
        yield
    except WorkbenchError:
        raise
    except Exception as error:
        if (cause := disk_error(error)) is None:
            raise
        full = cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        fix = "Free some space or choose another place" if full else "Choose another place"
        raise WorkbenchError(f"Could not write {path}: {cause.strerror or cause}. {fix}.") from error


def disk_error(error: BaseException) -> OSError | None:
    """The system's error behind `error`. safetensors and tokenizers give it only in the text of their own."""
    if isinstance(error, OSError):
        return error
    found = re.search(r"\(os error (\d+)\)", str(error))
    return OSError(int(found[1]), os.strerror(int(found[1]))) if found else None
