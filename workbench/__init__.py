"""A workbench for mechanistic interpretability. Names load on first use, so importing is quick."""

# ruff: noqa: F401
from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

# The same names twice: once for editors and type checkers, and once for loading. A test keeps them equal.
if TYPE_CHECKING:
    from workbench.across.atoms import trace_atoms
    from workbench.across.gates import trace_gates
    from workbench.activations.capture import cache
    from workbench.activations.interventions import (
        add_direction,
        mean_ablate,
        patch,
        project_out,
        zero_ablate,
    )
    from workbench.activations.store import open_store
    from workbench.activations.sweeps import sweep_heads, sweep_positions
    from workbench.atoms.ablation import ablate_atoms
    from workbench.atoms.alignment import align_atoms
    from workbench.atoms.cards import atom_cards
    from workbench.atoms.doses import dose_atoms
    from workbench.atoms.edits import edit_atoms
    from workbench.atoms.evaluation import evaluate_sae
    from workbench.atoms.footprints import atom_footprints
    from workbench.atoms.lens import load_sae
    from workbench.atoms.ranking import rank_atoms
    from workbench.atoms.study import study_sae
    from workbench.atoms.train import train_sae
    from workbench.bias.damage.shift import representation_shift
    from workbench.bias.damage.suite import collateral_damage
    from workbench.bias.find import find_bias_circuit
    from workbench.bias.measure import measure_bias
    from workbench.bias.pairs import bias_pairs
    from workbench.bias.repair.repair import repair_bias
    from workbench.bias.study.run import bias_study
    from workbench.bias.study.training import fine_tune
    from workbench.bias.tasks import bias_task
    from workbench.edges.attribute import attribute
    from workbench.edges.circuit import Circuit
    from workbench.edges.curves import faithfulness_curve
    from workbench.edges.evaluate import evaluate
    from workbench.edges.exchange import read_mib, write_mib
    from workbench.edges.find import find_circuit
    from workbench.edges.overlap import overlap
    from workbench.edges.stability import stability
    from workbench.edges.tasks import task_pairs
    from workbench.edges.verify import verify_top
    from workbench.edges.views import breakdown
    from workbench.errors import WorkbenchError, WorkbenchWarning
    from workbench.gates.analyses import decompose_gates, probe_gates, scan_gates
    from workbench.inputs.corpus import read_corpus
    from workbench.inputs.pairs import Pairs, read_pairs
    from workbench.loading import load_result
    from workbench.models.loading import load_model
    from workbench.models.model import Model
    from workbench.pinn.protocol import physsae
    from workbench.pinn.training import train_pinn
    from workbench.pipelines.checking import check
    from workbench.pipelines.comparison import compare
    from workbench.pipelines.pipeline import Pipeline
    from workbench.pipelines.recipe import read_recipe
    from workbench.ranks import alone
    from workbench.result import Result

_EXPORTS = {
    "across.atoms": ("trace_atoms",),
    "across.gates": ("trace_gates",),
    "activations.capture": ("cache",),
    "activations.interventions": ("add_direction", "mean_ablate", "patch", "project_out", "zero_ablate"),
    "activations.store": ("open_store",),
    "activations.sweeps": ("sweep_heads", "sweep_positions"),
    "atoms.ablation": ("ablate_atoms",),
    "atoms.alignment": ("align_atoms",),
    "atoms.cards": ("atom_cards",),
    "atoms.doses": ("dose_atoms",),
    "atoms.edits": ("edit_atoms",),
    "atoms.evaluation": ("evaluate_sae",),
    "atoms.footprints": ("atom_footprints",),
    "atoms.lens": ("load_sae",),
    "atoms.ranking": ("rank_atoms",),
    "atoms.study": ("study_sae",),
    "atoms.train": ("train_sae",),
    "bias.damage.shift": ("representation_shift",),
    "bias.damage.suite": ("collateral_damage",),
    "bias.find": ("find_bias_circuit",),
    "bias.measure": ("measure_bias",),
    "bias.pairs": ("bias_pairs",),
    "bias.repair.repair": ("repair_bias",),
    "bias.study.run": ("bias_study",),
    "bias.study.training": ("fine_tune",),
    "bias.tasks": ("bias_task",),
    "edges.attribute": ("attribute",),
    "edges.circuit": ("Circuit",),
    "edges.curves": ("faithfulness_curve",),
    "edges.evaluate": ("evaluate",),
    "edges.exchange": ("read_mib", "write_mib"),
    "edges.find": ("find_circuit",),
    "edges.overlap": ("overlap",),
    "edges.stability": ("stability",),
    "edges.tasks": ("task_pairs",),
    "edges.verify": ("verify_top",),
    "edges.views": ("breakdown",),
    "errors": ("WorkbenchError", "WorkbenchWarning"),
    "gates.analyses": ("decompose_gates", "probe_gates", "scan_gates"),
    "inputs.corpus": ("read_corpus",),
    "inputs.pairs": ("Pairs", "read_pairs"),
    "loading": ("load_result",),
    "models.loading": ("load_model",),
    "models.model": ("Model",),
    "pinn.protocol": ("physsae",),
    "pinn.training": ("train_pinn",),
    "pipelines.checking": ("check",),
    "pipelines.comparison": ("compare",),
    "pipelines.pipeline": ("Pipeline",),
    "pipelines.recipe": ("read_recipe",),
    "ranks": ("alone",),
    "result": ("Result",),
}
# Each of these lists the kinds of result that it saves.
_PACKAGES = (
    *("activations", "edges", "atoms", "gates", "across", "pinn", "pipelines"),
    *("bias", "bias.damage", "bias.repair", "bias.study"),
)
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        from workbench.errors import suggest

        raise AttributeError(f"module 'workbench' has no attribute {name!r}.{suggest(name, _MODULES)}")
    found = getattr(import_module(f"workbench.{_MODULES[name]}"), name)
    if not isinstance(found, type):
        found = import_module("workbench.entry").public(import_module("workbench.lineage").traced(found))
        found.__module__ = __name__  # where multiprocessing will look for it
    globals()[name] = found
    return found


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
