"""What a recipe may call, and what is known about those calls beyond their signatures.

A recipe can name nothing else, and none of these functions runs code from a file or a model's repository.
"""

from dataclasses import replace

import workbench
from workbench.pipelines.signatures import Signature, function_signature, members

_NOT_STEPS = {
    *(
        "Circuit",
        "Pipeline",
        "WorkbenchError",
        "WorkbenchWarning",
        "check",
        "edit_atoms",
        "read_recipe",
        "write_mib",
    ),
    *("Model", "Pairs", "Result", "alone"),
}
# These return an edit to a live model, which later steps use.
HOOKS = ("add_direction", "mean_ablate", "patch", "project_out", "zero_ablate")
FUNCTIONS = tuple(sorted(set(workbench.__all__) - _NOT_STEPS))
METHODS = ("direction", "for_model", "pruned", "split", "top", "without_dictionary")

# Made again when a later step needs them, and never stored.
TRANSIENT = ("load_model", "read_corpus", "open_store", "train_pinn", *HOOKS)
# These need no model, and run before any loads, so that a bad file is refused at once.
READERS = ("read_pairs", "read_corpus", "bias_task", "read_mib", "load_result")
# These write a folder of their own, given as `path`.
FOLDERS = ("cache", "fine_tune")

# Options that can name a file, a folder or a model. The content of what they name is part of a step's key.
PATHS = frozenset(
    {"source", "model", "models", "tokenizer", "fine_tuned", "dictionary", "others", "path", "a", "b"}
    | {"pairs", "test", "contrast", "chosen_on", "name", "task", "tasks", "words", "templates"}
    | {"texts", "test_texts", "against", "inputs", "reference", "fine_tune", "store"}
    | {"damage", "data", "cola", "blimp", "ner"}
)
PAIRS = ("pairs", "test", "contrast", "chosen_on")
TASKS = ("task", "tasks", "name")
# Names that these options take for built in, whatever files there are.
BUILT_IN = {
    **dict.fromkeys(TASKS, ("gender", "demographic")),
    "contrast": ("ioi", "greater-than"),
    "templates": ("paper", "GSS1", "GSS2", "DSS1", "DSS2"),
}
# Options that are tables of another function's options.
NESTED = {"damage": "collateral_damage", "training": "fine_tune"}
SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".txt", ".raw", ".parquet", ".conll", ".gz")

_FORWARDS = {"scan_gates": "probe_gates"}  # their **options
_PAIR_METRICS = ("logit-diff", "log-odds", "prob-diff", "kl")
_BIAS_METRICS = ("vocabulary", "m1", "m2")
_CHOICES = {
    "architecture": ("topk", "batchtopk", "matryoshka", "relu", "gated", "jumprelu"),
    "counterfactual": ("matched", "c1", "c2"),
    "dtype": ("float32", "bfloat16", "float16", "float64"),
    "method": ("eap", "eap-ig", "learned"),
    "metric": _PAIR_METRICS,
    "normalize": ("scale", "standardize"),
    "null": ("shift", "swap", "shuffle"),
    "objective": ("match", "maximise"),
    "optimizer": ("soap", "adam-lbfgs"),
    "replacement": ("counterfactual", "mean", "zero"),
    "unequal": ("align", "drop", "error"),
    "unit": ("line", "paragraph", "file"),
    **dict.fromkeys(
        (f"{name}.replacement" for name in ("ablate_atoms", "dose_atoms", "rank_atoms", "study_sae")),
        ("zero", "counterfactual"),
    ),
    "attribute.method": ("eap", "eap-ig", "learned", "exact"),
    "bias_pairs.metric": _BIAS_METRICS,
    "bias_study.method": ("eap", "eap-ig"),
    "bias_study.metric": _BIAS_METRICS,
    "breakdown.by": ("node", "neuron", "position", "position-from-end", "span"),
    "breakdown.method": ("eap", "eap-ig"),
    "dose_atoms.mode": ("ablate", "steer"),
    "evaluate.mode": ("keep", "remove"),
    "find_bias_circuit.metric": _BIAS_METRICS,
    "measure_bias.metric": _BIAS_METRICS,
    "representation_shift.position": ("last", "mean"),
    "sweep_heads.mode": ("corrupt", "restore"),
    "sweep_positions.mode": ("corrupt", "restore"),
    "task_pairs.task": ("ioi", "greater-than"),
}
COUNTS = (
    "batch_size",
    "batch_tokens",
    "context",
    "epochs",
    "n_atoms",
    "n_edges",
    "n_gates",
    "k",
    "latents",
    "max_tokens",
    "steps",
)
SIGNED = ("layer", "layers", "edit_layers", "positions", "heads", "units")  # these count from the end too
SHARES = ("faithfulness", "held_out")


def signature(function: str, owner: str | None = None) -> Signature | None:
    """Of a function, or of a method of the class `owner`; None where that class is not known."""
    if owner is not None:
        found = members(owner).get(function)
        return found if isinstance(found, Signature) else None
    own = function_signature(function)
    if function not in _FORWARDS:
        return own
    inner = function_signature(_FORWARDS[function])
    options = {name: types for name, types in inner.types.items() if name not in inner.positional}
    return replace(own, types=options | own.types)


def choices(function: str, option: str) -> tuple[str, ...] | None:
    return _CHOICES.get(f"{function}.{option}", _CHOICES.get(option))


def writes(function: str, option: str) -> bool:
    """Whether an option says where to write. The runner sets these, so a recipe writes nowhere else."""
    return option in ("overwrite", "checkpoint", "cache") or (option == "path" and function in FOLDERS)
