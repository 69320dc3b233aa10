"""Score the intact model once, and any number of interventions against it."""

import inspect
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from workbench.base.files import atomic_file
from workbench.base.hashing import digest
from workbench.damage.interventions import as_change, window_for
from workbench.damage.results import METRICS, NAMES, CollateralDamage, Counts, compare
from workbench.damage.tasks import TASKS, MinimalPairs, Options, Probed, Task
from workbench.edges.engine.applied import source_means
from workbench.edges.graph import matched, random_rankings
from workbench.edges.results.checked import circuit_of
from workbench.edges.results.circuit import Circuit
from workbench.errors import WorkbenchError, check_choice, check_count, warn
from workbench.inputs.labelled import find_sets
from workbench.inputs.prompts import wants_bos
from workbench.models.identity import content_of
from workbench.models.model import Model, require_model
from workbench.models.points import FINAL
from workbench.models.sites import feature_site
from workbench.options import Count, Natural, Texts, WorkFolder
from workbench.probes.linear import Classifier
from workbench.results.bootstrap import too_few
from workbench.results.provenance import provenance
from workbench.runtime.checkpoints import seal, unseal

_CACHE_VERSION = 3  # raise it whenever a task's counts or probe would come out differently


def damage_suite(
    model: Model,
    *,
    data: str | os.PathLike[str] | None = None,
    texts: Any = None,
    cola: Any = None,
    blimp: Any = None,
    ner: Any = None,
    max_tokens: int | None = 20_000,
    max_examples: int | None = 1000,
    max_train: int | None = 2000,
    context: int | None = None,
    bos: bool | None = None,
    site: str = FINAL,
    seed: int = 0,
    cache: str | os.PathLike[str] | None = None,
) -> "DamageSuite":
    """Read the evaluation sets of `collateral_damage`, for any number of calls of `.measure`."""
    for name, limit in (("max_examples", max_examples), ("max_train", max_train)):
        if limit is not None:
            check_count(name, limit, 2)
    check_count("seed", seed, 0)
    site = feature_site(require_model(model), site).name
    options = Options(
        max_tokens, max_examples, max_train, context, wants_bos(model.tokenizer, bos), site, seed
    )
    given = {"text": texts, "blimp": blimp, "cola": cola, "ner": ner}
    sources = ({} if data is None else find_sets(data)) | {k: v for k, v in given.items() if v is not None}
    sources["perplexity"] = sources.pop("text", None)  # type: ignore[assignment]
    tasks = {name: make(model, sources[name], options) for name, make in TASKS.items() if name in sources}
    return DamageSuite(model, tasks, options, None if cache is None else Path(cache).expanduser())


SUITE_OPTIONS = tuple(inspect.signature(damage_suite).parameters)[1:]


def collateral_damage(
    model: Model,
    intervention: Any,
    *,
    data: str | os.PathLike[str] | None = None,
    texts: Texts = None,
    cola: Texts = None,
    blimp: Texts = None,
    ner: Texts = None,
    max_tokens: Count | None = 20_000,
    max_examples: Natural | None = 1000,
    max_train: Natural | None = 2000,
    context: Count | None = None,
    bos: bool | None = None,
    site: str = FINAL,
    seed: Natural = 0,
    cache: WorkFolder = None,
    refit: bool = False,
    control: bool = True,
) -> CollateralDamage:
    """Each task's change from the intact model, with a paired interval. A set that is not given is skipped.

    `intervention` is a circuit, a result with `.applied(model)`, a `with` block, a function of the model that
    returns one, a second model, or a dict of these by name. With `control`, a circuit is scored beside one
    matched control and as many random edges.

    `texts` is anything that `read_corpus` takes, by default the built-in text. `cola` and `ner` are a folder,
    a (train, test) pair, one file or `"hf:owner/name:subset"`; `blimp` is files, a folder or a dataset.
    `data` is a folder with a sub-folder for each. The limits take seeded subsets, and None takes everything.
    Probes read `site`, and `refit` fits new ones for each intervention. `cache` is a folder that keeps the
    intact model's scores and probes between calls.
    """
    named = intervention if isinstance(intervention, Mapping) else {"": intervention}
    if context is None and (windows := [size for size in map(window_for, named.values()) if size]):
        context = min(*windows, model.context)
    given = locals()
    suite = damage_suite(model, **{name: given[name] for name in SUITE_OPTIONS})
    if control and isinstance(intervention := circuit_of(intervention, model), Circuit):
        graph, edges = intervention.graph, intervention.edges
        controls = {
            "matched control": matched(graph, edges, 1, seed)[0],
            "random edges": random_rankings(graph, 1, seed)[0][: len(edges)],
        }
        intervention = {"circuit": intervention} | {
            name: replace(intervention, edges=own, score=None, margin=None) for name, own in controls.items()
        }
    return suite.measure(intervention, refit=refit)


class DamageSuite:
    """Evaluation sets for one model. The intact model runs on each the first time that it is needed."""

    def __init__(self, model: Model, tasks: dict[str, Task], options: Options, cache: Path | None) -> None:
        self.model, self.options, self._tasks, self._cache = model, options, tasks, cache
        self._identity = model.identity
        self._intact: dict[str, tuple[Counts, Classifier | None]] = {}

    @property
    def tasks(self) -> tuple[str, ...]:
        return tuple(self._tasks)

    def __repr__(self) -> str:
        return "\n".join(["DamageSuite", *(f"{NAMES[name]}: {t.data}" for name, t in self._tasks.items())])

    def measure(
        self, intervention: Any, *, tasks: Sequence[str] | None = None, refit: bool = False
    ) -> CollateralDamage:
        """Each task's change from the intact model, with a paired interval.

        `intervention` is a circuit, a result with `.applied(model)`, a `with` block, a function of the model
        that returns one, a second model, or a dict of these by name. `refit` fits new probes for each.
        """
        names = self._chosen(tasks)
        if self.model.identity != self._identity:
            raise WorkbenchError(
                "The model's weights or edits changed after this suite was made. Make a new one."
            )
        self.model.anatomy.require_no_hooks()
        named = intervention if isinstance(intervention, Mapping) else {"intervention": intervention}
        if not named:
            raise WorkbenchError("Give at least one intervention.")
        changes = {
            str(key): as_change(self.model, value, lambda: self._means) for key, value in named.items()
        }
        intact = {name: self._baseline(name) for name in names}
        rows, details, notes = [], [], self._notes(intact)
        for label, change in changes.items():
            with change.block:
                after = {}
                for name, (_, probe) in intact.items():
                    task = self._tasks[name]
                    after[name] = task.counts(change.model, task.fit(change.model) if refit else probe)
            if all(np.array_equal(after[name], intact[name][0]) for name in names):
                notes.append(f"{label!r} changed no score on any item. Check that it reaches this model.")
            for name, (before, _) in intact.items():
                head = {"intervention": label, "task": name, "metric": METRICS[name]}
                rows.append(head | compare(name, before, after[name], self.options.seed))
                if isinstance(task := self._tasks[name], MinimalPairs):
                    for paradigm in dict.fromkeys(task.paradigms):
                        own = task.paradigms == paradigm
                        found = compare(name, before[own], after[name][own], self.options.seed)
                        details.append({"intervention": label, "paradigm": paradigm} | found)
        records = {label: change.record for label, change in changes.items()}
        return CollateralDamage(
            provenance=provenance(
                self._identity,
                data=digest([self._tasks[name].digest for name in names]),
                options=asdict(self.options) | {"refit": refit, "interventions": records},
                seed=self.options.seed,
            ),
            notes=tuple(notes),
            table=pd.DataFrame(rows),
            details=pd.DataFrame(details),
            data={name: self._tasks[name].data for name in names},
        )

    @cached_property
    def _means(self) -> Tensor:
        return source_means(self.model, bos=self.options.bos)

    def _chosen(self, tasks: Sequence[str] | None) -> list[str]:
        names = list(self._tasks if tasks is None else [tasks] if isinstance(tasks, str) else tasks)
        for name in names or [""]:
            check_choice("task", name, TASKS)
            if name not in self._tasks:
                raise WorkbenchError(f"This suite has no set for {name}. Pass {name}=.")
        return names

    def _notes(self, intact: dict[str, tuple[Counts, Classifier | None]]) -> list[str]:
        notes = [note for name in intact for note in self._tasks[name].notes]
        if skipped := [name for name in TASKS if name not in self._tasks]:
            notes.append(f"Skipped for want of data: {', '.join(NAMES[name] for name in skipped)}.")
        if self.options.site != FINAL and any(isinstance(self._tasks[name], Probed) for name in intact):
            notes.append(f"The probes read {self.options.site}, and cannot see damage done after it.")
        for name, (counts, _) in intact.items():
            notes += too_few(len(counts), "items", NAMES[name])
        return notes

    def _baseline(self, name: str) -> tuple[Counts, Classifier | None]:
        if name in self._intact:
            return self._intact[name]
        task, path = self._tasks[name], None
        if self._cache is not None:
            versions = provenance({}, data=None, options={})["versions"]
            computed_by = [_CACHE_VERSION, content_of(self.model), self.model.device.type, versions]
            key = [*computed_by, task.digest, self.options.site, self.options.seed]
            path = self._cache / f"{name}-{digest(key)}.safetensors"
            with suppress(OSError):  # absent or damaged: compute it
                if stored := unseal(path.read_bytes()):
                    self._intact[name] = stored.pop("counts"), Classifier(**stored) if stored else None
                    return self._intact[name]
        probe = task.fit(self.model)
        self._intact[name] = task.counts(self.model, probe), probe
        if path is not None:
            arrays = {"counts": self._intact[name][0], **(asdict(probe) if probe else {})}
            try:
                with atomic_file(path, overwrite=True) as scratch:
                    scratch.write_bytes(seal(arrays))
            except WorkbenchError as error:
                warn(f"The intact model's scores were not cached. {error}")
        return self._intact[name]
