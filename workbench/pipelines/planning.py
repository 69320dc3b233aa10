"""A pipeline made concrete: every combination of its sweeps, with files found and revisions fixed."""

import json
import os
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.errors import WorkbenchError, suggest, warn
from workbench.models.fingerprints import Fingerprints, UnhashableError, hashed
from workbench.pipelines import cache as keys
from workbench.pipelines import validation
from workbench.pipelines.cache import StepCache
from workbench.pipelines.steps import File, Ref, Step, files_of, leaves, map_leaves
from workbench.pipelines.validation import Option, options_of, unknown
from workbench.runtime import ranks

if TYPE_CHECKING:
    from workbench.pipelines.pipeline import Pipeline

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


PLACEMENT = ("device", "device_map")

_ADAPTER = "adapter_config.json"


class Plan:
    """`points[n]` has the swept values of combination n, and `steps[n]` its steps.

    `own[n]` hashes each step by itself, and `key` the whole plan.
    `commits` fixes hub models' revisions. With `anywhere`, the devices that the steps name are ignored.
    """

    def __init__(
        self,
        pipeline: "Pipeline",
        *,
        cache: str | os.PathLike[str] | None = None,
        data: str | os.PathLike[str] | None = None,
        device: str | None = None,
        commits: Mapping[str, str] | None = None,
        anywhere: bool = False,
    ) -> None:
        if data is not None and not Path(data).expanduser().is_dir():
            raise WorkbenchError(
                f"{data} is not a folder. Give the one that holds the recipe's outside data."
            )
        self.pipeline, self.reported = pipeline._copy(), pipeline._reported()
        self.device, self.anywhere = device, anywhere or device is not None
        folders = [pipeline._folder, Path(data).expanduser().absolute() if data else None, Path.cwd()]
        self.places = Places([folder for folder in folders if folder], pipeline._needs)
        self.points = pipeline._points()
        located = [
            [self.places.locate(at_point(step, point)) for step in pipeline._steps.values()]
            for point in self.points
        ]
        self.commits: dict[str, str] = dict(commits or {})
        self.steps = [{step.name: self._pinned(step) for step in steps} for steps in located]
        self.cache = StepCache(cache)
        self._fingerprints, self._seen = Fingerprints(self.cache.path_hash), dict[int, Any]()
        self.own = ranks.broadcast(
            ranks.on_main(lambda: [{name: self._own(step) for name, step in at.items()} for at in self.steps])
        )
        wiring = {name: step.inputs for name, step in pipeline._steps.items()}
        words = [pipeline._title, pipeline._about, pipeline._tolerance, pipeline._needs]
        self.key = hashed([self.points, self.own, wiring, self.reported, words])

    @property
    def files(self) -> dict[str, File]:
        return files_of(step for steps in self.steps for step in steps.values())

    def arguments(self, step: Step) -> dict[Any, Any]:
        """A step's arguments on this machine: with its paths and its device."""
        arguments = map_leaves(lambda leaf: str(leaf) if isinstance(leaf, File) else leaf, step.arguments)
        if self.anywhere and step.function in validation.FUNCTIONS and "self" not in arguments:
            arguments = {option: value for option, value in arguments.items() if option not in PLACEMENT}
            if self.device is not None and "device" in validation.options_of(step.function):
                arguments["device"] = self.device
        return arguments

    def _pinned(self, step: Step) -> Step:
        """The revision in a step's key has to be the one that loads, even if the hub has moved on."""
        if step.function == "load_model" and isinstance(source := step.arguments["source"], str):
            commit = self._commit(step, source, step.arguments.get("revision"))
            return replace(step, arguments=step.arguments | {"revision": commit})
        return step

    def _commit(self, step: Step, name: str, revision: str | None) -> str:
        label = f"{name}@{revision}" if revision else name
        if label not in self.commits:
            try:
                self.commits[label] = ranks.broadcast(ranks.on_main(lambda: commit_of(name, revision)))
            except WorkbenchError as error:
                raise WorkbenchError(f"steps.{step.name}: {error}") from error
        return self.commits[label]

    def _own(self, step: Step) -> str:
        def describe(leaf: Any) -> Any:
            if isinstance(leaf, Ref):
                return ["step", leaf._path]
            if isinstance(leaf, File):
                return ["file", leaf.path.name, self.cache.path_hash(leaf.path)]
            if isinstance(leaf, str | int | float):
                return self._fingerprints(leaf)
            if id(leaf) not in self._seen:  # a sweep meets the same model or table many times
                self._seen[id(leaf)] = hashed(self._fingerprints(leaf))
            return self._seen[id(leaf)]

        try:
            function = step.function if isinstance(step.function, str) else describe(step.function)
            arguments = [(option, repr(map_leaves(describe, value))) for option, value in step.ordered]
        except UnhashableError as error:
            warn(
                f"The step {step.name!r} uses {error}, in which a change cannot be detected, so it runs "
                "every time. Make that object in a step of its own, and pass it as an argument."
            )
            return uuid.uuid4().hex
        if step.function == "load_sae" and isinstance(step.arguments.get("source"), str):
            return uuid.uuid4().hex  # the hub may hold another by now; if not, the later steps stay cached
        models = {
            name: list(leaves(step.arguments.get(name)))
            for name, option in validation.options_of(step.function).items()
            if option.reads == "model"
        }
        bases = [self._base(step, source) for source in leaves(models)]
        if step.function == "load_model":
            del models["source"]  # its revision is among the arguments
        others = [self._commit(step, source, None) for source in leaves(models) if isinstance(source, str)]
        return hashed([keys.versions(), function, arguments, others, bases])

    def _base(self, step: Step, source: Any) -> str | None:
        """An adapter's files only name the model that it changes, which may have changed itself."""
        if isinstance(source, str):
            from huggingface_hub import try_to_load_from_cache

            commit = step.arguments.get("revision") if step.function == "load_model" else None
            with suppress(ValueError):
                source = try_to_load_from_cache(source, _ADAPTER, revision=commit)
        else:
            source = source.path / _ADAPTER if isinstance(source, File) else None
        try:
            settings = json.loads(Path(source).read_bytes())
            base = str(settings["base_model_name_or_path"])
        except (TypeError, OSError, ValueError, KeyError):  # no adapter, or one that loading will refuse
            return None
        if os.path.isdir(base):
            return self.cache.path_hash(Path(base).resolve())
        return self._commit(step, base, settings.get("revision"))


def at_point(step: Step, point: Mapping[str, Any]) -> Step:
    """The step with one combination's values in place of its sweeps."""

    def chosen(leaf: Any) -> Any:
        return point[leaf._name] if isinstance(leaf, Ref) and leaf._swept else leaf

    return replace(step, arguments=map_leaves(chosen, step.arguments))
