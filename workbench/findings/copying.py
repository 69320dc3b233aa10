"""A finding's inputs, copied or listed as needed."""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from workbench.base.lineage import MAX_COPIED_BYTES, file_stamp
from workbench.errors import WorkbenchError
from workbench.inputs.pairs import Pairs, read_pairs
from workbench.pipelines import cache
from workbench.pipelines.steps import File, Step
from workbench.results.records import write_record

FOLDER = "inputs/"
_MAX_HASHED_BYTES = 2**30


class Inputs:
    """`renamed` gives each input's name in the finding, and `hashes` its content under that name.

    `used` has the hash or the stamp that a file had when the result was made.
    """

    def __init__(self, folder: Path, *, copy: bool) -> None:
        self._folder, self._copy = folder, copy
        self._names: dict[Path, str] = {}
        self.used: dict[Path, str] = {}
        self.needs: dict[str, str] = {}
        self.renamed: dict[str, str] = {}
        self.hashes: dict[str, str | None] = {}

    def file(self, file: File) -> str:
        """The name under which the finding's recipe finds this file or folder."""
        if file.path not in self._names:
            self._names[file.path] = self._add(file)
        self.renamed[file.name] = self._names[file.path]
        return self._names[file.path]

    def saved(self, name: str, value: Any) -> Step | None:
        """Save pairs or a result from memory, and give the step that reads exactly that back."""
        if not self._copy:
            return None
        relative = self._free(f"{name}.json" if isinstance(value, Pairs) else name)
        (place := self._folder / relative).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(value, Pairs):
            options: dict[str, Any] = {} if value.restore_spaces else {"restore_spaces": False}
            step, exact = Step(name, "read_pairs", {"source": relative, **options}), False
            with suppress(WorkbenchError, TypeError, ValueError):
                rows = value.to_frame().to_dict("records")
                place.write_text(json.dumps(rows, indent=1, ensure_ascii=False), encoding="utf-8")
                exact = read_pairs(place, **options) == value
            if not exact:
                place.unlink(missing_ok=True)
                return None
        else:
            step = Step(name, "load_result", {"path": relative})
            place.mkdir()
            write_record(value, place)
        self.hashes[relative] = cache.path_hash(place)
        return step

    def _add(self, file: File) -> str:
        parts = [part for part in cache.files_in(file.path) if not part.is_relative_to(self._folder)]
        size, listed = sum(part.stat().st_size for part in parts), os.path.normpath(file.name)
        digest = (
            cache.path_hash(file.path, skip=self._folder) if parts and size <= _MAX_HASHED_BYTES else None
        )
        then, where = self.used.get(file.path), "Ask the finding's author for it."
        changed = not parts or (digest is not None and then not in (None, digest, file_stamp(file.path)))
        copied = self._copy and size <= MAX_COPIED_BYTES and listed not in self.needs
        if changed and copied:
            raise WorkbenchError(
                f"{file.name} has changed since the result was made, so a copy of it would not be the "
                "result's input. Restore it, compute the result again, or export it with copy_inputs=False."
            )
        if changed and (then or listed not in self.needs):
            digest, where = (
                then,
                "It changed before the export, so ask the finding's author for the original.",
            )
        if copied:
            name = self._free(file.path.name)
            for part in parts:
                target = self._folder / name / part.relative_to(file.path)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(part, target)
        else:
            name = (
                self._free(file.path.name, "")
                if os.path.isabs(listed) or listed.startswith(("~", ".."))
                else listed
            )
            self.needs[name] = self.needs.pop(listed, where)
        self.hashes[name] = digest
        return name

    def _free(self, name: str, folder: str = FOLDER) -> str:
        """Two inputs of one name go to numbered folders, since a file's name can end up in a result."""
        options = (
            f"{folder}{number}/{name}" if number > 1 else f"{folder}{name}" for number in range(1, 10**6)
        )
        return next(option for option in options if option not in self.hashes)
