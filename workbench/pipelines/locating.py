"""Find the files and the model revisions that a step names."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError, suggest
from workbench.pipelines import catalog
from workbench.pipelines.steps import File, Step
from workbench.pipelines.validation import unknown


@dataclass(frozen=True)
class Places:
    """The folders to look in, first to last. Unless `strict`, a missing file keeps its name."""

    folders: Sequence[Path]
    needs: Mapping[str, str]
    strict: bool = True

    def locate(self, step: Step) -> Step:
        """The step with a `File` for each argument that names one."""
        arguments = {}
        for option, value in step.arguments.items():
            key = f"steps.{step.name}.{option}"
            if (
                isinstance(step.function, str)
                and option in catalog.PATHS
                and not catalog.choices(step.function, option)
            ):
                value = self._within(key, value, texts=option not in ("models", "others", "tasks"))
                self._check_found(key, step.function, option, value)
            arguments[option] = value
        return Step(step.name, step.function, arguments)

    def _check_found(self, key: str, function: str, option: str, value: Any) -> None:
        """Some options take no text but a file's name, or that of a built-in task."""
        for name in value if option == "tasks" and isinstance(value, list | tuple) else [value]:
            if not self.strict or not isinstance(name, str) or name in catalog.BUILT_IN.get(option, ()):
                continue
            if option in catalog.TASKS:
                unknown(key, "task", name, catalog.BUILT_IN[option])
            if option in (*catalog.PAIRS, "store", "path") or (function, option) == ("read_pairs", "source"):
                self._find(key, name, certain=True)

    def _within(self, key: str, value: Any, *, texts: bool, listed: bool = False) -> Any:
        if type(value) is dict:
            named = key.endswith((".damage", ".fine_tune", ".fine_tuned", ".models"))
            return {
                name: self._within(f"{key}.{name}", item, texts=texts) if named and name != "site" else item
                for name, item in value.items()
            }
        if type(value) in (list, tuple):
            return type(value)(self._within(key, item, texts=texts, listed=texts) for item in value)
        if isinstance(value, os.PathLike):
            return self._find(key, os.fspath(value), certain=True)
        if not isinstance(value, str) or not value.strip() or len(value) > 1000:
            return value
        if value in catalog.BUILT_IN.get(key.rpartition(".")[2], ()):
            return value
        suffix = os.path.splitext(value)[1].lower()
        if listed and not suffix[1:].isalnum():  # in a list, a word is a text even if a folder has that name
            return value
        one_word = len(value.split()) == 1 and not value.startswith("hf:")
        certain = (suffix in catalog.SUFFIXES and (one_word or not listed)) or (
            one_word and not listed and value.startswith((".", "/", "~"))
        )
        return self._find(key, value, certain=certain and not value.startswith("hf:"))

    def _find(self, key: str, name: str, *, certain: bool) -> Any:
        for folder in self.folders:
            if os.path.exists(path := folder / os.path.expanduser(name)):
                return File(name, Path(os.path.abspath(path)))
        if not self.strict:
            return File(name, self.folders[0] / name) if certain else name
        if where := self.needs.get(os.path.normpath(name)):
            raise WorkbenchError(
                f"{key}: {name} does not come with this recipe. {where} Then put it beside the recipe, or "
                "name the folder that holds it with --data (data= in Python)."
            )
        if certain:
            parent = (self.folders[0] / os.path.expanduser(name)).parent
            near = suggest(Path(name).name, os.listdir(parent)) if parent.is_dir() else ""
            near += (
                f" For a step, write '@{name}'." if name.replace(".", "_").isidentifier() and not near else ""
            )
            raise WorkbenchError(f"{key}: there is no file or folder {name} in {self.folders[0]}.{near}")
        return name


def commit_of(name: str, revision: str | None) -> str | None:
    """The commit of a hub model that this machine has. The hub is asked only if it has none."""
    from huggingface_hub.errors import HFValidationError

    from workbench.models.hub import revision_of

    try:
        found = revision_of(name, revision)
    except HFValidationError:
        found = None
    if found is None or (found == revision and len(found) != 40):
        from workbench.models.loading import find_source

        find_source(name, revision)
        found = revision_of(name, revision)
    return found
