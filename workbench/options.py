"""The options that public functions and commands share: their types, and records of them. Imports no torch.

A recipe is checked against the signatures. A `Literal` lists an option's choices, and a `Rule` says the rest.
A record holds the defaults and the checks, and is all that the code under a public function is given.
"""

import inspect
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Real
from typing import Annotated, Any, Literal, Self, get_args

from workbench.errors import WorkbenchError, check_choice, check_count


@dataclass(frozen=True, kw_only=True)
class Rule:
    """What a recipe has to know about an option, as the second argument of `Annotated`.

    With `reads`, text may name a file or a folder, whose content is part of a step's key, and a `Literal`
    lists the names that are built in. A type that includes `os.PathLike` reads a `file` unless it says else.

    - `file`, `pairs` and `task` have to exist. A step that is given for `pairs` has to give `Pairs`.
    - `text` may be the text itself, as may the items of a list.
    - `model` and `dictionary` may be names on the hub, where a model's revision is part of the key.

    An option that `writes` is set by the runner and never by a recipe, which thus writes nowhere else.
    """

    reads: Literal["file", "pairs", "task", "text", "model", "dictionary"] | None = None
    writes: Literal["progress", "output"] | None = None
    least: int | None = None
    share: bool = False  # above 0 and at most 1
    any_case: bool = False  # of its choices
    options_of: str | None = None  # it holds the keyword options of this public function


Count = Annotated[int, Rule(least=1)]
Natural = Annotated[int, Rule(least=0)]
Share = Annotated[float, Rule(share=True)]

Texts = Annotated[Any, Rule(reads="text")]
PairSource = Annotated[Any, Rule(reads="pairs")]
TableSource = Annotated[Any, Rule(reads="file")]
ModelSource = Annotated[Any, Rule(reads="model")]
DictionarySource = Annotated[Any, Rule(reads="dictionary")]
TranscoderSource = Annotated[Any, Rule(reads="file")]
WorkFolder = Annotated[str | os.PathLike[str] | None, Rule(writes="progress")]
OutFolder = Annotated[str | os.PathLike[str] | None, Rule(writes="output")]
Overwrite = Annotated[bool, Rule(writes="output")]

Precision = Literal["float32", "bfloat16", "float16", "float64"]
Unit = Literal["line", "paragraph", "file"]
Unequal = Literal["align", "drop", "error"]
MetricName = Literal["logit-diff", "log-odds", "prob-diff", "kl"]

GradientMethod = Literal["eap", "eap-ig", "relp"]
RankingMethod = Literal[GradientMethod, "learned"]
ScoringMethod = Literal[RankingMethod, "exact"]
FeatureMethod = Literal[GradientMethod, "ig", "guided-ig"]
DEFAULT_METHOD: GradientMethod = "eap-ig"
PAPER_METHOD: GradientMethod = "eap"  # that of the bias study
Objective = Literal["match", "maximise"]
Replacement = Literal["counterfactual", "mean", "zero"]
PairTask = Literal["ioi", "greater-than"]
Contrast = PairTask | PairSource

FixedSparsity = Literal["topk", "batchtopk", "matryoshka"]
Architecture = Literal[FixedSparsity, "relu", "gated", "jumprelu"]
FIXED_SPARSITY, ARCHITECTURES = get_args(FixedSparsity), get_args(Architecture)
Normalization = Literal["scale", "standardize"]
AtomReplacement = Literal["zero", "counterfactual"]

BiasTaskName = Annotated[Literal["gender", "demographic"] | str, Rule(reads="task")]
BiasMetric = Literal["vocabulary", "m1", "m2"]
RepairMethod = Literal["weights", "hooks"]
Counterfactual = Annotated[Literal["matched", "c1", "c2"], Rule(any_case=True)]

Chatting = bool | Mapping[str, str | None] | None  # see `inputs.chat.Wrapping`
BenchmarkName = Literal["stereoset", "crows-pairs", "winobias", "winogender", "bbq"]

Layers = int | Iterable[int] | None
Optimizer = Literal["soap", "adam-lbfgs"]


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each field has the name of a public keyword, or is another record."""

    @classmethod
    def of(cls, arguments: Mapping[str, Any], **more: Any) -> Self:
        """From a function's `locals()`, and `more` that it names otherwise. What it lacks has its default."""
        given, values = {**arguments, **more}, {}
        for field in fields(cls):
            if isinstance(field.default, Options):
                values[field.name] = field.default.of(given)
            elif field.name in given:
                values[field.name] = given[field.name]
        return cls(**values)

    def keywords(self, function: Callable[..., Any] | None = None) -> dict[str, Any]:
        """As the flat keywords of a public function: all of them, or those that `function` has."""
        flat: dict[str, Any] = {}
        for name, value in vars(self).items():
            flat |= value.keywords() if isinstance(value, Options) else {name: value}
        wanted = flat if function is None else inspect.signature(function).parameters
        return {name: value for name, value in flat.items() if name in wanted}


@dataclass(frozen=True, kw_only=True)
class LoadOptions(Options):
    device: Any = None
    device_map: Any = None
    dtype: Any = "float32"
    revision: str | None = None


@dataclass(frozen=True, kw_only=True)
class TextOptions(Options):
    """How a text becomes windows of tokens."""

    context: int | None = None
    max_tokens: int | None = None
    bos: bool | None = None


@dataclass(frozen=True, kw_only=True)
class CacheOptions(Options):
    reading: TextOptions = TextOptions()
    positions: int | Sequence[int] | None = None
    skip: int = 1
    dtype: Any = None  # of the store
    batch_tokens: int | None = None


@dataclass(frozen=True, kw_only=True)
class PairOptions(Options):
    """How pairs become tokens, in every analysis that takes them."""

    bos: bool | None = None
    unequal: Unequal = "align"

    def __post_init__(self) -> None:
        check_choice("unequal", self.unequal, get_args(Unequal))


@dataclass(frozen=True, kw_only=True)
class PatchOptions(Options):
    """How an analysis of edges runs its pairs."""

    encoding: PairOptions = PairOptions()
    replacement: Replacement = "counterfactual"
    batch_size: int | None = None
    checkpoint: WorkFolder = None

    def __post_init__(self) -> None:
        check_choice("replacement", self.replacement, get_args(Replacement))
        if self.batch_size is not None:
            check_count("batch_size", self.batch_size)


@dataclass(frozen=True, kw_only=True)
class ScoreOptions(PatchOptions):
    method: ScoringMethod = DEFAULT_METHOD
    steps: int | None = None
    objective: Objective = "match"
    per_pair: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("method", self.method, get_args(ScoringMethod))
        check_choice("objective", self.objective, get_args(Objective))
        if self.method == "learned" and self.per_pair:
            raise WorkbenchError(
                "A learned ranking has no scores for single pairs. Use another method with per_pair."
            )
        if self.method != "learned" and self.objective != "match":
            raise WorkbenchError(
                "objective= applies only to method='learned'. Choose that method, or leave it out."
            )


@dataclass(frozen=True, kw_only=True)
class SearchOptions(ScoreOptions):
    faithfulness: float = 0.8
    n_edges: int | None = None
    n_explained: int = 12

    def __post_init__(self) -> None:
        check_choice("method", self.method, get_args(RankingMethod))
        check_count("n_explained", self.n_explained, 0)
        super().__post_init__()
        if self.n_edges is not None:
            check_count("n_edges", self.n_edges)
        check_share("faithfulness", self.faithfulness)


def check_share(name: str, value: object) -> None:
    if not (isinstance(value, Real) and 0 < float(value) <= 1):
        raise WorkbenchError(f"{name} is a share above 0 and at most 1, not {value!r}.")


def check_above(name: str, value: object, least: float) -> None:
    if value is not None and not (isinstance(value, Real) and least < float(value) < math.inf):
        raise WorkbenchError(f"{name} must be a number above {least}, not {value!r}.")


@dataclass(frozen=True, kw_only=True)
class SamplingOptions(Options):
    max_new_tokens: int = 20
    temperature: float = 0.0
    top_p: float = 1.0

    def __post_init__(self) -> None:
        check_count("max_new_tokens", self.max_new_tokens, least=0)
        check_above("temperature", self.temperature or None, 0)
        check_share("top_p", self.top_p)
        if self.top_p < 1 and not self.temperature:
            raise WorkbenchError("top_p is for sampling. Give a temperature too, such as 1.")


@dataclass(frozen=True, kw_only=True)
class TrainOptions(Options):
    """What decides an SAE's weights. `None` stands for a default that depends on the data or the others."""

    architecture: Architecture = "topk"
    latents: int | None = None
    k: int | None = None
    sparsity: float | None = None
    batch_size: int = 1024
    steps: int = 1000
    lr: float | None = None
    dead_after: int | None = None
    normalize: Normalization = "scale"
    outlier_ratio: float | None = 10.0
    seed: int = 0
    sae_options: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        check_choice("architecture", self.architecture, ARCHITECTURES)
        check_choice("normalize", self.normalize, get_args(Normalization))
        check_count("seed", self.seed, least=0)
        for name in ("latents", "k", "batch_size", "steps", "dead_after"):
            if getattr(self, name) is not None or name in ("batch_size", "steps"):
                check_count(name, getattr(self, name))
        for name, least in (("lr", 0), ("sparsity", 0), ("outlier_ratio", 1)):
            check_above(name, getattr(self, name), least)
        used, unused = ("k", "sparsity") if self.fixed_sparsity else ("sparsity", "k")
        if getattr(self, unused) is not None:
            raise WorkbenchError(
                f"A {self.architecture} SAE takes no {unused}: set how sparse it is with {used}."
            )
        if self.architecture == "topk" and self.sae_options:
            raise WorkbenchError(
                "sae_options configure SAELens's trainer, which topk does not use: drop them."
            )

    @property
    def fixed_sparsity(self) -> bool:
        return self.architecture in FIXED_SPARSITY


@dataclass(frozen=True, kw_only=True)
class TrainerOptions(Options):
    """Where an SAE is trained, and where its progress is kept."""

    device: Any = None
    autocast: bool | None = None
    checkpoint: WorkFolder = None
    checkpoint_every: int = 250

    def __post_init__(self) -> None:
        check_count("checkpoint_every", self.checkpoint_every)


@dataclass(frozen=True, kw_only=True)
class SaeStudyOptions(Options):
    reading: TextOptions = TextOptions()
    encoding: PairOptions = PairOptions()
    training: TrainOptions = TrainOptions()
    trainer: TrainerOptions = TrainerOptions()
    site: str | None = None
    test_tokens: int = 8192
    metric: MetricName | Callable[..., Any] = "logit-diff"
    replacement: AtomReplacement = "zero"
    n_atoms: int = 5

    def __post_init__(self) -> None:
        check_choice("replacement", self.replacement, get_args(AtomReplacement))
        check_count("n_atoms", self.n_atoms)
        check_count("test_tokens", self.test_tokens, 2)
        if not callable(self.metric):
            check_choice("metric", self.metric, get_args(MetricName))
        if self.metric == "kl":
            raise WorkbenchError(
                "The KL divergence has no gradient at the clean run. Rank with another metric."
            )


@dataclass(frozen=True, kw_only=True)
class GraphOptions(Options):
    """How much of a prompt's attribution graph is traced, and how much is kept."""

    node_threshold: float = 0.8
    edge_threshold: float = 0.98
    max_features: int = 4096

    def __post_init__(self) -> None:
        check_count("max_features", self.max_features)
        check_share("node_threshold", self.node_threshold)
        check_share("edge_threshold", self.edge_threshold)


@dataclass(frozen=True, kw_only=True)
class GateOptions(Options):
    """The decomposition of gates."""

    reading: TextOptions = TextOptions()
    layers: Layers = None
    skip: int = 16
    drop_outliers: bool = False
    sample_tokens: int = 4096
    batch_tokens: int | None = None
    seed: int = 0


@dataclass(frozen=True, kw_only=True)
class ProbeOptions(GateOptions):
    """The decomposition, and the edits that test it."""

    edit_layers: Layers = None
    twin: bool = True
