"""The types of the options that several public functions share. Imports no torch.

A recipe is checked against the signatures. A `Literal` lists an option's choices, and a `Rule` says the rest.
"""

import os
from dataclasses import dataclass
from typing import Annotated, Any, Literal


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
ModelSource = Annotated[Any, Rule(reads="model")]
DictionarySource = Annotated[Any, Rule(reads="dictionary")]
WorkFolder = Annotated[str | os.PathLike[str] | None, Rule(writes="progress")]
OutFolder = Annotated[str | os.PathLike[str] | None, Rule(writes="output")]
Overwrite = Annotated[bool, Rule(writes="output")]

Precision = Literal["float32", "bfloat16", "float16", "float64"]
Unequal = Literal["align", "drop", "error"]
MetricName = Literal["logit-diff", "log-odds", "prob-diff", "kl"]

GradientMethod = Literal["eap", "eap-ig"]
RankingMethod = Literal[GradientMethod, "learned"]
Replacement = Literal["counterfactual", "mean", "zero"]
PairTask = Literal["ioi", "greater-than"]
Contrast = PairTask | PairSource

Architecture = Literal["topk", "batchtopk", "matryoshka", "relu", "gated", "jumprelu"]
Normalization = Literal["scale", "standardize"]
AtomReplacement = Literal["zero", "counterfactual"]

BiasTaskName = Annotated[Literal["gender", "demographic"] | str, Rule(reads="task")]
BiasMetric = Literal["vocabulary", "m1", "m2"]
Counterfactual = Annotated[Literal["matched", "c1", "c2"], Rule(any_case=True)]
Optimizer = Literal["soap", "adam-lbfgs"]
