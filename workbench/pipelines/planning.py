"""A pipeline made concrete: every combination of its sweeps, with files found and revisions fixed."""

import json
import os
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench import ranks
from workbench.errors import WorkbenchError, warn
from workbench.fingerprints import Fingerprints, UnhashableError, hashed
from workbench.pipelines import catalog, keys
from workbench.pipelines.cache import StepCache
from workbench.pipelines.locating import Places, commit_of
from workbench.pipelines.steps import File, Ref, Step, files_of, leaves, map_leaves

if TYPE_CHECKING:
    from workbench.pipelines.pipeline import Pipeline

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
        if self.anywhere and step.function in catalog.FUNCTIONS and "self" not in arguments:
            arguments = {option: value for option, value in arguments.items() if option not in PLACEMENT}
            if self.device is not None and "device" in catalog.options_of(step.function):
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
            for name, option in catalog.options_of(step.function).items()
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
