"""Find the files and the model revisions that a step names."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError, suggest
from workbench.pipelines.catalog import Option, options_of
from workbench.pipelines.steps import File, Step
from workbench.pipelines.validation import unknown

# A name that ends so is meant as a file's, even for an option that takes text.
_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".txt", ".raw", ".parquet", ".conll", ".gz")


@dataclass(frozen=True)
class Places:
    """The folders to look in, first to last. Unless `strict`, a missing file keeps its name."""

    folders: Sequence[Path]
    needs: Mapping[str, str]
    strict: bool = True

    def locate(self, step: Step) -> Step:
        """The step with a `File` for each argument that names one."""
        return replace(step, arguments=self._table(f"steps.{step.name}", step.function, step.arguments))

    def _table(self, key: str, function: object, table: dict[Any, Any]) -> dict[Any, Any]:
        options, located = options_of(function), dict(table)
        for name, value in table.items():
            option = options.get(name, Option())
            if option.options_of and type(value) is dict:
                located[name] = self._table(f"{key}.{name}", option.options_of, value)
            elif option.labelled and type(value) is dict:
                located[name] = {n: self._within(f"{key}.{name}.{n}", option, v) for n, v in value.items()}
            elif option.reads:
                located[name] = self._within(f"{key}.{name}", option, value)
        return located

    def _within(self, key: str, option: Option, value: Any, *, listed: bool = False) -> Any:
        """`listed` is whether the value is an item of a list of texts or prompts."""
        if type(value) in (list, tuple):
            texts = option.reads in ("text", "pairs", "file")
            return type(value)(self._within(key, option, item, listed=texts) for item in value)
        if isinstance(value, os.PathLike):
            return self._find(key, os.fspath(value), certain=True)
        if not isinstance(value, str) or not value.strip() or len(value) > 1000 or value in option.choices:
            return value
        suffix = os.path.splitext(value)[1].lower()
        if listed and not suffix[1:].isalnum():  # in a list, a word is a text even if a folder has that name
            return value
        one_word = len(value.split()) == 1
        certain = (suffix in _SUFFIXES and (one_word or not listed)) or (
            one_word and not listed and value.startswith((".", "/", "~"))
        )
        needed = self.strict and not listed and option.reads in ("file", "pairs")
        found = self._find(key, value, certain=needed or (certain and not value.startswith("hf:")))
        if self.strict and option.reads == "task" and isinstance(found, str):
            unknown(key, "task", value, option.choices)
        return found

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
