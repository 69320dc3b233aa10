"""Writes that either finish or leave everything as it was."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from workbench.errors import WorkbenchError

MANIFEST = "result.json"
_OVERWRITE = "pass overwrite=True (--overwrite on the command line)"


def check_target(path: str | os.PathLike[str], *, overwrite: bool = False, marker: str = MANIFEST) -> Path:
    """Refuse a folder that a result cannot go to. Call this before long work.

    Even with `overwrite`, only a folder that holds `marker` is written into.
    """
    target = Path(path).expanduser().resolve()
    if target.exists() and not target.is_dir():
        raise WorkbenchError(f"{path} is a file, and a result is a folder. Choose another name.")
    if target.is_dir() and any(target.iterdir()):
        if not (target / marker).is_file():
            raise WorkbenchError(f"{path} holds files that are not a result. Choose a new or empty folder.")
        if not overwrite:
            raise WorkbenchError(f"{path} already holds a result. Choose another folder, or {_OVERWRITE}.")
    parent = next(folder for folder in target.parents if folder.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
        raise WorkbenchError(f"Cannot write {path}: {parent} is not a writable folder. Choose another place.")
    return target


@contextmanager
def atomic_folder(
    path: str | os.PathLike[str], *, overwrite: bool = False, marker: str = MANIFEST
) -> Iterator[Path]:
    """Yield a scratch folder that becomes `path` once the block has finished.

    When it replaces an earlier result, the user's other files in that folder are kept.
    """
    target = check_target(path, overwrite=overwrite, marker=marker)
    scratch, old = _beside(target, "partial"), _beside(target, "old")
    try:
        scratch.mkdir(parents=True)
        yield scratch
        check_target(path, overwrite=overwrite, marker=marker)
        outdated = _own_files(target / marker) - {entry.name for entry in scratch.iterdir()}
        if target == Path.cwd().resolve():  # renaming it would leave the user's shell in a deleted folder
            for entry in sorted(scratch.iterdir(), key=lambda entry: entry.name == marker):
                entry.replace(target / entry.name)
            for entry in target.iterdir():
                if entry.name in outdated and entry.is_file():
                    entry.unlink()
        elif target.exists():
            target.rename(old)
            try:
                scratch.rename(target)
            except BaseException:
                old.rename(target)
                raise
            for entry in old.iterdir():
                if entry.name not in outdated and not os.path.lexists(target / entry.name):
                    entry.rename(target / entry.name)
            shutil.rmtree(old)
        else:
            scratch.rename(target)
    except OSError as error:
        raise _cannot_write(path, error) from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def atomic_file(path: str | os.PathLike[str], *, overwrite: bool = False) -> Iterator[Path]:
    """Yield a scratch path that becomes the file `path` once the block has finished."""
    target = Path(path).expanduser().resolve()
    if target.exists() and not overwrite:
        raise WorkbenchError(f"{path} already exists. Choose another name, or {_OVERWRITE}.")
    scratch = _beside(target, "partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        scratch.replace(target)
    except OSError as error:
        raise _cannot_write(path, error) from error
    finally:
        if os.path.lexists(scratch):
            scratch.unlink()


def _own_files(manifest: Path) -> set[str]:
    """The files that an earlier result wrote. Left behind, they would pass for the new result's."""
    try:
        return set(json.loads(manifest.read_bytes())["files"])
    except (OSError, ValueError, KeyError, TypeError):
        return set()


def _beside(target: Path, suffix: str) -> Path:
    return target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.{suffix}")


def _cannot_write(path: str | os.PathLike[str], error: OSError) -> WorkbenchError:
    return WorkbenchError(
        f"Could not write {path}: {error.strerror or error}. Free some space or choose another place."
    )
