"""Run a plan. A step runs only if the cache has nothing for its options and the content of its inputs."""

import gc
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import workbench
from workbench.base.lineage import INSIDE
from workbench.errors import WorkbenchError, suggest
from workbench.models.fingerprints import Fingerprints, UnhashableError, hashed, named_paths
from workbench.pipelines import validation
from workbench.pipelines.cache import Entry
from workbench.pipelines.planning import Plan
from workbench.pipelines.steps import HALVES, Ref, Step, leaves, map_leaves
from workbench.runtime import ranks

if TYPE_CHECKING:
    from workbench.pipelines.results import Run

# The steps that write a model, and its folder within theirs. Such a step's value is that model, loaded.
_MODELS = {"fine_tune": "fine-tuned", "save_pretrained": "repaired"}


@dataclass(frozen=True)
class Settled:
    """A step whose value is known by its hash. `ran` is whether this run had to compute it."""

    key: str
    entry: Entry
    ran: bool


class _StepError(WorkbenchError):
    """An error that already names its step."""


class _DamagedEntryError(WorkbenchError):
    """The entry has been dropped, and the steps have to be settled again."""


class Runner:
    def __init__(self, plan: Plan, say: Callable[[str], None] = lambda _: None) -> None:
        self.plan, self._say = plan, say
        self.settled: list[dict[str, Settled]] = [{} for _ in plan.points]
        self._done: dict[str, Settled] = {}  # by key, since combinations share steps
        self._live: dict[str, tuple[str, Any]] = {}  # by name: the key and the value of what is not stored

    def run(self) -> None:
        for at, steps in enumerate(self.plan.steps):
            for name, step in steps.items():
                if step.function in validation.READERS and not step.inputs:
                    self._settle(at, name)
                    if step.function in validation.TRANSIENT:
                        self.value(at, name)
        for at, steps in enumerate(self.plan.steps):
            for name in steps:
                self._settle(at, name)

    def value(self, at: int, name: str) -> Any:
        """Stored values are always read back, so a resumed run sees exactly what an unbroken one does."""
        step, found = self.plan.steps[at][name], self.settled[at][name]
        if found.entry.form == "value":
            try:
                with ranks.together("reading the step cache"):
                    return self.plan.cache.load(found.key)
            except WorkbenchError as error:
                ranks.on_main(lambda: self.plan.cache.drop(found.key))
                raise _DamagedEntryError(f"steps.{name}: {error}") from error
        # A corpus gathers notes as it is read, so each step gets a new one.
        if self._live.get(name, [None])[0] != found.key or step.function == "read_corpus":
            self._release(at)
            make = self._reopen if found.entry.form == "folder" else self._call
            self._live[name] = (found.key, make(at, step, found.key))
        return self._live[name][1]

    def forget(self) -> None:
        """Let go of the models."""
        if self._live:
            self._live.clear()
            gc.collect()

    def _settle(self, at: int, name: str) -> None:
        step = self.plan.steps[at][name]
        key = hashed([self.plan.own[at][name], [self.settled[at][n].entry.digest for n in step.inputs]])
        if key not in self._done:
            if step.function in validation.TRANSIENT:
                self._done[key] = Settled(key, Entry(key, "transient", 0, {}), ran=False)
            else:
                self._done[key] = found = self._obtain(at, step, key)
                outcome = f"ran in {found.entry.seconds:.1f} s" if found.ran else "cached"
                if step.function == "save_pretrained":
                    outcome += f", in {self.plan.cache.folder(key) / _MODELS[str(step.function)]}"
                self._say(f"{self._label(at, name)}: {outcome}")
        self.settled[at][name] = self._done[key]

    def _obtain(self, at: int, step: Step, key: str) -> Settled:
        cache = self.plan.cache

        def shared(find: Callable[[], Entry | None]) -> Entry | None:
            fields = ranks.broadcast(ranks.on_main(lambda: (entry := find()) and asdict(entry)))
            return fields and Entry(**fields)

        def find_locked() -> Entry | None:
            if found := cache.find(key):
                return found
            held.enter_context(cache.lock(key, lambda: self._say(f"{step.name}: waiting for another run")))
            if (cache.root / "entries" / key).exists() and not cache.find(key):
                shutil.rmtree(cache.folder(key), ignore_errors=True)  # damaged, and not just unfinished
            return cache.find(key)

        with ExitStack() as held:
            if entry := shared(find_locked):
                return Settled(key, entry, ran=False)
            self._live.pop(step.name, None)
            self._release(at)
            start = time.perf_counter()
            made = self._call(at, step, key)
            seconds, in_folder = time.perf_counter() - start, step.function in validation.FOLDERS
            written = named_paths(leaves(made)) if callable(step.function) else []
            entry = shared(lambda: cache.store(key, made, seconds, in_folder=in_folder, paths=written))
        assert entry is not None
        if entry.form == "transient":
            self._live[step.name] = (key, made)
        return Settled(key, entry, ran=True)

    def _call(self, at: int, step: Step, key: str) -> Any:
        try:
            arguments = self.resolved(at, self.plan.arguments(step))
            positional = [arguments.pop(number) for number in [n for n in arguments if isinstance(n, int)]]
            if callable(step.function):
                with self._guarding(at, step):
                    return step.function(*positional, **arguments)
            name = str(step.function)
            if isinstance(damage := arguments.get("damage"), dict) and "cache" in damage:
                raise WorkbenchError("A step writes only to the step cache. Leave out damage's cache.")
            if "self" in arguments and arguments.keys() & self._places(name, key).keys():
                raise WorkbenchError(
                    "A step writes only to the step cache. For a folder, use workbench save-model."
                )
            with _inside(arguments.pop(INSIDE, []), arguments):
                if "self" in arguments:
                    return _member(arguments.pop("self"), name)(
                        *positional, **arguments, **self._places(name, key)
                    )
                return getattr(workbench, name)(**arguments, **self._places(name, key))
        except (_StepError, _DamagedEntryError):
            raise
        except WorkbenchError as error:
            raise _StepError(f"steps.{self._label(at, step.name)}: {error}") from error
        except Exception as error:
            error.add_note(f"This was in the step {self._label(at, step.name)}. Earlier steps are cached.")
            raise

    @contextmanager
    def _guarding(self, at: int, step: Step) -> Iterator[None]:
        """If a user's function changes what it is given, no other step may see that under its old key."""
        given = [leaf for leaf in leaves(step.arguments) if not isinstance(leaf, Ref | str | os.PathLike)]
        live = {name: self._live[name][1] for name in step.inputs if name in self._live}
        before = [_state(value) for value in (*given, *live.values())]
        yield
        after = [_state(value) for value in (*given, *live.values())]
        for value, old, new in zip(given, before, after, strict=False):
            if old is not None and old != new:
                raise WorkbenchError(
                    f"This step changed the {type(value).__name__} that it was given, which other steps may "
                    "use. Change a copy, or make that object in a step of its own."
                )
        states = zip(live, before[len(given) :], after[len(given) :], strict=True)
        spoilt = {name for name, old, new in states if old is None or old != new}
        for later in self.plan.steps[at].values():
            if spoilt & {later.name, *later.inputs}:
                spoilt.add(later.name)
                self._live.pop(later.name, None)

    def resolved(self, at: int, arguments: Any) -> Any:
        """With each stand-in replaced by its value."""

        def resolve(leaf: Any) -> Any:
            if not isinstance(leaf, Ref):
                return leaf
            value = self.value(at, leaf._name)
            for part in leaf._path:
                value = _member(value, part)
            return value

        return map_leaves(resolve, arguments)

    def _places(self, function: str, key: str) -> dict[str, Any]:
        """Where a long step keeps what lets it resume."""
        options, cache = validation.options_of(function), self.plan.cache
        places: dict[str, Any] = {n: cache.work(key) for n, o in options.items() if o.writes == "progress"}
        if function in _MODELS:
            return places | {"path": cache.folder(key) / _MODELS[function], "overwrite": True}
        return places | ({"path": cache.folder(key)} if function == "cache" else {})

    def _reopen(self, at: int, step: Step, key: str) -> Any:
        if step.function == "cache":
            return workbench.open_store(self.plan.cache.folder(key))
        like = self.resolved(at, step.arguments["model"])
        return workbench.load_model(
            self.plan.cache.folder(key) / _MODELS[str(step.function)], dtype=like.dtype, device=like.device
        )

    def _release(self, at: int) -> None:
        """Free an earlier combination's model before this one's loads."""
        current = self.settled[at]
        if stale := [n for n, (key, _) in self._live.items() if n in current and current[n].key != key]:
            for name in stale:
                del self._live[name]
            gc.collect()

    def _label(self, at: int, name: str) -> str:
        point = ", ".join(f"{sweep}={value}" for sweep, value in self.plan.points[at].items())
        return f"{name} ({point})" if point else name


@contextmanager
def _inside(edits: Any, arguments: dict[Any, Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for edit in leaves(edits):
            if not hasattr(edit, "__enter__") or not any(
                getattr(edit, "model", None) is x for x in leaves(arguments)
            ):
                raise WorkbenchError(
                    f"{INSIDE} takes edits of this step's model, such as a zero_ablate step."
                )
            stack.enter_context(edit)
        yield


def _state(value: Any) -> str | None:
    try:
        return hashed(Fingerprints(lambda _: "")(value))
    except UnhashableError:
        return None


def _member(value: Any, part: str | int) -> Any:
    try:
        if isinstance(value, tuple) and len(value) == 2 and part in HALVES and not hasattr(value, str(part)):
            return value[HALVES.index(str(part))]
        if isinstance(part, int) or isinstance(value, dict) or not hasattr(value, part):
            return value[part]
        if not part.startswith("_"):
            return getattr(value, part)
    except (LookupError, TypeError):
        pass
    known = value if isinstance(value, dict) else [name for name in dir(value) if not name.startswith("_")]
    raise WorkbenchError(f"A {type(value).__name__} has no {part!r}.{suggest(part, map(str, known))}")


def run_plan(plan: Plan, say: Callable[[str], None] = lambda _: None) -> "Run":
    from workbench.pipelines.results import gather

    repairs = sum(map(len, plan.steps))
    while True:
        runner = Runner(plan, say)
        try:
            with ranks.together("the pipeline"):
                runner.run()
                return gather(runner)
        except _DamagedEntryError:
            if (repairs := repairs - 1) < 0 or ranks.world() > 1:
                raise
        finally:
            runner.forget()
