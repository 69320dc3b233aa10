"""Where each public name and each saved kind is defined. Nothing is imported until it is asked for.

A new function or kind is one line here. Then run `python docs/api.py`, which writes the reference, the
recipes' schema and the editors' stub from it.
"""

from importlib import import_module
from typing import Any, NamedTuple

from workbench.errors import WorkbenchError


class Public(NamedTuple):
    """A public name's module, and what a recipe has to know that its signature cannot say."""

    module: str
    step: bool = True  # a recipe may call it, so it must run no code from a file or a model's repository
    reader: bool = False  # needs no model, and runs before any loads, so that a bad file is refused at once
    transient: bool = False  # its value is made again when a later step needs it, and never stored
    folder: bool = False  # it writes a folder of its own, from which its value is opened again


NAMES = {
    "trace_atoms": Public("workbench.traces.atoms"),
    "trace_gates": Public("workbench.traces.gates"),
    "cache": Public("workbench.activations.capture", folder=True),
    "add_direction": Public("workbench.activations.interventions", transient=True),
    "mean_ablate": Public("workbench.activations.interventions", transient=True),
    "patch": Public("workbench.activations.interventions", transient=True),
    "project_out": Public("workbench.activations.interventions", transient=True),
    "zero_ablate": Public("workbench.activations.interventions", transient=True),
    "open_store": Public("workbench.activations.store", transient=True),
    "sweep_heads": Public("workbench.activations.sweeps"),
    "sweep_positions": Public("workbench.activations.sweeps"),
    "ablate_atoms": Public("workbench.atoms.ablation"),
    "align_atoms": Public("workbench.atoms.alignment"),
    "atom_cards": Public("workbench.atoms.cards"),
    "dose_atoms": Public("workbench.atoms.ablation"),
    "edit_atoms": Public("workbench.atoms.ablation", transient=True),
    "evaluate_sae": Public("workbench.sae.evaluation"),
    "atom_footprints": Public("workbench.atoms.footprints"),
    "load_sae": Public("workbench.sae.saelens"),
    "rank_atoms": Public("workbench.atoms.ablation"),
    "study_sae": Public("workbench.atoms.study"),
    "train_sae": Public("workbench.sae.train"),
    "attribution_graph": Public("workbench.features.graph"),
    "find_feature_circuit": Public("workbench.features.circuit"),
    "load_transcoders": Public("workbench.features.loading"),
    "train_transcoders": Public("workbench.features.training"),
    "train_probe": Public("workbench.probes.train"),
    "forget": Public("workbench.atoms.forgetting"),
    "causal_graph": Public("workbench.observed.causes"),
    "error_bounds": Public("workbench.observed.bounds"),
    "representation_shift": Public("workbench.damage.shift"),
    "collateral_damage": Public("workbench.damage.suite"),
    "bias_benchmark": Public("workbench.bias.benchmarks.run"),
    "find_bias_circuit": Public("workbench.bias.find"),
    "measure_bias": Public("workbench.bias.measure"),
    "bias_pairs": Public("workbench.bias.pairs"),
    "repair_bias": Public("workbench.bias.repair.repair"),
    "bias_study": Public("workbench.bias.study.run"),
    "fine_tune": Public("workbench.bias.study.training", folder=True),
    "bias_task": Public("workbench.bias.tasks", reader=True),
    "attribute": Public("workbench.edges.attribute"),
    "Circuit": Public("workbench.edges.results.circuit", step=False),
    "conformance": Public("workbench.edges.conformance", step=False),
    "faithfulness_curve": Public("workbench.edges.evaluate"),
    "evaluate": Public("workbench.edges.evaluate"),
    "read_mib": Public("workbench.edges.mib", reader=True),
    "write_mib": Public("workbench.edges.mib", step=False),
    "explain": Public("workbench.edges.explain.explain"),
    "find_circuit": Public("workbench.edges.find"),
    "overlap": Public("workbench.edges.compare"),
    "stability": Public("workbench.edges.compare"),
    "task_pairs": Public("workbench.edges.tasks"),
    "verify_top": Public("workbench.edges.verify"),
    "breakdown": Public("workbench.edges.attribute"),
    "WorkbenchError": Public("workbench.errors", step=False),
    "WorkbenchWarning": Public("workbench.errors", step=False),
    "decompose_gates": Public("workbench.gates.analyses"),
    "probe_gates": Public("workbench.gates.analyses"),
    "scan_gates": Public("workbench.gates.analyses"),
    "attribute_tokens": Public("workbench.lenses.inputs"),
    "logit_lens": Public("workbench.lenses.lens"),
    "read_corpus": Public("workbench.inputs.corpus", reader=True, transient=True),
    "Pairs": Public("workbench.inputs.pairs", step=False),
    "read_pairs": Public("workbench.inputs.pairs", reader=True),
    "load_result": Public("workbench.results.records", reader=True),
    "load_model": Public("workbench.models.loading", transient=True),
    "Model": Public("workbench.models.model", step=False),
    "physsae": Public("workbench.pinn.protocol"),
    "train_pinn": Public("workbench.pinn.training", transient=True),
    "check": Public("workbench.findings.comparison", step=False),
    "compare": Public("workbench.findings.comparison"),
    "Pipeline": Public("workbench.pipelines.pipeline", step=False),
    "read_recipe": Public("workbench.pipelines.recipe", step=False),
    "alone": Public("workbench.process", step=False),
    "Result": Public("workbench.result", step=False),
}
# The methods of a step's value that a recipe may call.
METHODS = (
    "applied",
    "direction",
    "for_model",
    "grouped",
    "pairs",
    "pruned",
    "save_pretrained",
    "split",
    "top",
    "without_dictionary",
)

# A saved file can name no other class than those of these kinds.
KINDS = {
    "atom-trace": "workbench.traces.results",
    "gate-trace": "workbench.traces.results",
    "cache-report": "workbench.activations.results",
    "patching-sweep": "workbench.activations.results",
    "atom-ablation": "workbench.atoms.results",
    "atom-alignment": "workbench.atoms.alignment_results",
    "atom-card": "workbench.atoms.results",
    "atom-cards": "workbench.atoms.results",
    "dictionary": "workbench.sae.dictionary",
    "atom-doses": "workbench.atoms.results",
    "sae-evaluation": "workbench.sae.results",
    "atom-footprints": "workbench.atoms.alignment_results",
    "atom-ranking": "workbench.atoms.results",
    "sae-study": "workbench.atoms.results",
    "attribution-graph": "workbench.features.graph_result",
    "feature-circuit": "workbench.features.results",
    "transcoders": "workbench.features.transcoders",
    "probe": "workbench.probes.results",
    "forgetting": "workbench.atoms.forgetting_result",
    "causal-graph": "workbench.observed.causal_result",
    "error-bounds": "workbench.observed.bounds",
    "collateral-damage": "workbench.damage.results",
    "representation-shift": "workbench.damage.results",
    "bias-benchmark": "workbench.bias.benchmarks.results",
    "bias-circuit": "workbench.bias.results",
    "bias-profile": "workbench.bias.results",
    "gated-edit": "workbench.bias.repair.edit",
    "bias-repair": "workbench.bias.repair.results",
    "low-rank": "workbench.bias.repair.low_rank",
    "weight-repair": "workbench.bias.repair.weights.results",
    "bias-study": "workbench.bias.study.results",
    "circuit-shift": "workbench.bias.study.results",
    "bias-task": "workbench.bias.tasks",
    "circuit": "workbench.edges.results.circuit",
    "conformance": "workbench.edges.results.conformance",
    "faithfulness-curve": "workbench.edges.results.checks",
    "evaluation": "workbench.edges.results.checks",
    "checked-circuit": "workbench.edges.results.checked",
    "explanation": "workbench.edges.results.explanation",
    "graph": "workbench.edges.graph",
    "overlap": "workbench.edges.compare",
    "edge-scores": "workbench.edges.results.circuit",
    "stability": "workbench.edges.compare",
    "verified-top": "workbench.edges.results.checks",
    "breakdown": "workbench.edges.results.checks",
    "gates": "workbench.gates.results",
    "gate-scan": "workbench.gates.results",
    "logit-lens": "workbench.lenses.results",
    "token-attribution": "workbench.lenses.results",
    "physsae": "workbench.pinn.results",
    "physsae-fields": "workbench.pinn.results",
    "comparison": "workbench.findings.comparison",
    "packed": "workbench.pipelines.packing",
    "run": "workbench.pipelines.results",
    "estimate": "workbench.results.intervals",
}

# The sections of the reference. A name belongs to the first that lists a package of its module.
TOPICS = {
    "Models and inputs": ("workbench.models", "workbench.inputs"),
    "Edges and circuits": ("workbench.edges", "workbench.lenses"),
    "Bias": ("workbench.bias", "workbench.damage"),
    "Activations and interventions": ("workbench.activations",),
    "Autoencoders and atoms": ("workbench.sae", "workbench.atoms"),
    "Circuits of features": ("workbench.features",),
    "Probes, causal graphs and bounds": ("workbench.probes", "workbench.observed"),
    "Gates": ("workbench.gates",),
    "Across methods": ("workbench.traces",),
    "PINNs": ("workbench.pinn",),
    "Pipelines": ("workbench.pipelines", "workbench.findings"),
    "Results, errors and processes": ("workbench",),
}


def find_name(name: str) -> Any:
    """A public function or class, as its module defines it."""
    return getattr(import_module(NAMES[name].module), name)


def find_kind(kind: str) -> Any:
    """The class that saves itself as this kind."""
    if kind not in KINDS:
        raise WorkbenchError(f"This release knows no result of kind {kind!r}. Upgrade circuit-workbench.")
    members = vars(import_module(KINDS[kind])).values()
    return next(each for each in members if isinstance(each, type) and vars(each).get("kind") == kind)


def find_exporter() -> Any:
    """The one call from a lower package to a higher: a result exports itself as a finding."""
    return import_module("workbench.findings.export").export
