"""Hashes of everything that a step's value rests on: the code's version and the content of files."""

import functools
import os
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import workbench
from workbench.fingerprints import file_hash, hashed

_LIBRARIES = ("torch", "transformers", "transformer-lens", "sae-lens", "numpy", "scipy", "scikit-learn")


@functools.cache
def versions() -> dict[str, str]:
    """`code` covers every file of the package, so an edited checkout never reuses older results."""
    root = Path(workbench.__file__).parent
    files = [file for file in files_in(root) if "__pycache__" not in file.parts]
    code = hashed([(file.relative_to(root).as_posix(), file_hash(file)) for file in files])
    return {"circuit-workbench": workbench.__version__, "code": code} | {n: version(n) for n in _LIBRARIES}


def files_in(path: Path) -> list[Path]:
    """A file itself, or all that is in a folder and not hidden."""
    found = [] if path.is_dir() else [path]
    for folder, folders, names in os.walk(path, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [Path(folder, name) for name in names if not name.startswith(".")]
    return sorted(file for file in found if file.is_file())


def path_hash(path: Path, hash_file: Callable[[Path], str] = file_hash, *, skip: Path | None = None) -> str:
    """`skip` is a folder of our own, which may lie within the user's."""
    if not path.is_dir():
        return hash_file(path)
    files = [
        file
        for file in files_in(path)
        if skip is None or path.is_relative_to(skip) or skip not in file.parents
    ]
    return hashed([(file.relative_to(path).as_posix(), hash_file(file)) for file in files])
