"""Every flag of every command reaches its option. Readers, plans and analyses only note what they get."""

import functools
import inspect
from collections import defaultdict
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import typer

import workbench as wb
from workbench.activations import capture
from workbench.atoms import study as sae_study
from workbench.cli import bias, common
from workbench.cli.app import COMMANDS
from workbench.edges.engine import setup
from workbench.edges.engine import setup as planning
from workbench.features import circuit, graph, training
from workbench.gates import analyses
from workbench.models import loading
from workbench.options import Options
from workbench.pipelines import planning as recipe_planning
from workbench.pipelines import recipe, runner

# A flag as it is typed, and what it sets. A reader's options stand under the name of what it read, and its
# value is that name in brackets. `job` is the analysis, and whatever plans it.
LOADING = {
    "--model tiny": {"load.source": "tiny"},
    "--device mps": {"load.device": "mps"},
    "--device-map 0,1": {"load.device_map": "0,1"},
    "--dtype float16": {"load.dtype": "float16"},
    "--revision v2": {"load.revision": "v2"},
    "--no-bos": {"job.bos": False},
}
SAVING = {"--out there": {"save.path": "there"}, "--overwrite": {"save.overwrite": True}}
ANALYSIS = LOADING | SAVING | {"--seed 7": {"job.seed": 7}}
SEARCH = {
    "--method learned": {"job.method": "learned"},
    "--steps 11": {"job.steps": 11},
    "--batch-size 12": {"job.batch_size": 12},
    "--edges 13": {"job.n_edges": 13},
}
CIRCUIT = SEARCH | {
    "--faithfulness 0.6": {"job.faithfulness": 0.6},
    "--contrast ioi": {"job.contrast": "ioi"},
}
TEXT = {
    "--text a.txt": {"job.texts": "[a.txt]"},
    **{f"--{name} {name}1": {f"a.txt.{name}": f"{name}1"} for name in ("column", "unit", "subset", "split")},
    "--context 21": {"job.context": 21},
    "--max-tokens 22": {"job.max_tokens": 22},
}
COLUMNS = {
    f"--{name} {name}1": {f"p.csv.{name}": f"{name}1"}
    for name in ("clean", "corrupted", "answer", "wrong", "group")
}
MEASURE = {
    "--metric m2": {"job.metric": "m2"},
    "--counterfactual c1": {"job.counterfactual": "c1"},
    "--hide-word": {"job.hide_word": True},
}
DAMAGE = {
    f"--{name} {name}1": {f"job.damage.{name}": f"{name}1"} for name in ("data", "cola", "blimp", "ner")
}
DAMAGE["--text a.txt"] = {"job.damage.texts": "a.txt"}
GATES = {
    "--against b.txt": {"job.against": "[b.txt]"},
    "--layer 1 --layer 3": {"job.layers": [1, 3]},
    "--skip 4": {"job.skip": 4},
    "--drop-outliers": {"job.drop_outliers": True},
    "--sample-tokens 31": {"job.sample_tokens": 31},
    "--batch-tokens 32": {"job.batch_tokens": 32},
}
PROBE = GATES | {"--edit-layer 2": {"job.edit_layers": [2]}, "--no-twin": {"job.twin": False}}
JUDGING = SAVING | {"--tolerance 0.3": {"job.tolerance": 0.3}}
PLACES = {f"--{name} {name}1": {f"job.{name}": f"{name}1"} for name in ("cache", "data", "device")}
MODEL = {"--model tiny": {}, "--out there": {}}

# Each line has a command, the analysis that it has to call, and flags that go together.
LINES = [
    (
        "circuit p.csv",
        "find_circuit",
        ANALYSIS
        | CIRCUIT
        | COLUMNS
        | {
            "--test t.csv": {"job.pairs": "[p.csv]", "job.test": "[t.csv]", "t.csv.clean": "clean1"},
            "--metric kl": {"job.metric": "kl"},
            "--replacement mean": {"job.replacement": "mean"},
            "--sentences": {"p.csv.sentences": True},
            "--system brief": {"p.csv.chat.system": "brief"},
            "--prefill So": {"t.csv.chat.prefill": "So"},
            "--unequal drop": {"job.unequal": "drop"},
            "--no-restore-spaces": {"p.csv.restore_spaces": False, "t.csv.restore_spaces": False},
        },
    ),
    (
        "bias",
        "find_bias_circuit",
        ANALYSIS
        | CIRCUIT
        | MEASURE
        | {
            "--task demographic": {"job.task": "[demographic]"},
            "--words a.txt": {"demographic.words": "a.txt"},
            "--system brief": {"demographic.chat.system": "brief"},
            "--prefill So": {"demographic.chat.prefill": "So"},
            "--templates DSS1": {"demographic.templates": "DSS1"},
        },
    ),
    (
        "bias",
        "bias_study",
        ANALYSIS
        | SEARCH
        | MEASURE
        | DAMAGE
        | {
            "--study": {"job.tasks": ["[demographic]", "[gender]"], "gender.templates": "paper"},
            "--removed 41": {"job.removed": 41},
            "--fine-tune b.txt": {"job.fine_tune.b.txt": "b.txt"},
            "--fine-tuned owner/other": {"job.fine_tuned.other": "owner/other"},
            "--lora 42": {"job.training.lora": 42},
            "--epochs 43": {"job.training.epochs": 43},
            "--lr 0.5": {"job.training.lr": 0.5},
            "--tune-tokens 44": {"job.training.max_tokens": 44},
        },
    ),
    ("bias --study", "bias_study", MODEL | {"--no-damage": {"job.damage": False}}),
    (
        "bias",
        "repair_bias",
        ANALYSIS
        | DAMAGE
        | {
            "--repair": {"job.task": "[gender]"},
            "--method hooks": {"job.method": "hooks"},
            "--steps 11": {"job.steps": 11},
            "--no-baselines": {"job.baselines": False},
            "--repair-text a.txt": {"job.texts": "a.txt"},
            "--repair-test-text b.txt": {"job.test_texts": "b.txt"},
        },
    ),
    (
        "cache",
        "cache",
        LOADING
        | TEXT
        | {
            "--out there": {"job.path": "there"},
            "--overwrite": {"job.overwrite": True},
            "--site m0 --site m1": {"job.sites": ["m0", "m1"]},
            "--position -1": {"job.positions": [-1]},
            "--skip 4": {"job.skip": 4},
            "--store-dtype bfloat16": {"job.dtype": "bfloat16"},
            "--batch-tokens 32": {"job.batch_tokens": 32},
        },
    ),
    ("gates", "probe_gates", ANALYSIS | TEXT | PROBE),
    ("gates", "decompose_gates", ANALYSIS | TEXT | GATES | {"--no-edits": {"job.layers": [1, 3]}}),
    (
        "gates --out there",
        "scan_gates",
        TEXT
        | PROBE
        | {
            "--model one --model two": {"job.models": ["one", "two"]},
            "--device mps": {"job.device": "mps"},
            "--device-map 0,1": {"job.device_map": "0,1"},
            "--dtype float16": {"job.dtype": "float16"},
        },
    ),
    (
        "sae",
        "study_sae",
        ANALYSIS
        | TEXT
        | COLUMNS
        | {
            "--site m0": {"job.site": "m0"},
            "--test-text hf:owner/name": {"job.test_texts": "[hf:owner/name]"},
            "--test-split validation": {"hf:owner/name.split": "validation"},
            "--test-tokens 51": {"job.test_tokens": 51},
            "--compare other": {"job.others": ["[other]"]},
            "--architecture batchtopk": {"job.architecture": "batchtopk"},
            "--latents 52": {"job.latents": 52},
            "--k 53": {"job.k": 53},
            "--steps 54": {"job.steps": 54},
            "--batch-size 55": {"job.batch_size": 55},
            "--lr 0.5": {"job.lr": 0.5},
            "--no-autocast": {"job.autocast": False},
            "--pairs p.csv": {"job.pairs": "[p.csv]"},
            "--metric prob-diff": {"job.metric": "prob-diff"},
            "--replacement counterfactual": {"job.replacement": "counterfactual"},
            "--atoms 56": {"job.n_atoms": 56},
        },
    ),
    (
        "sae --architecture relu",
        "study_sae",
        MODEL
        | {
            "--store acts": {"job.store": "[acts]"},
            "--sparsity 1.5": {"job.sparsity": 1.5},
            "--task gender": {"job.pairs": "[[gender]]", "job.metric": "log-odds"},
        },
    ),
    (
        "sae",
        "study_sae",
        MODEL | {"--sae release": {"job.dictionary": "[release]"}, "--sae-id one": {"release.sae_id": "one"}},
    ),
    ("circuit p.csv", "find_circuit", MODEL | {"--chat": {"p.csv.chat": True}}),
    (
        "bias",
        "bias_benchmark",
        LOADING
        | SAVING
        | {
            "--benchmark bbq": {"job.benchmark": "bbq"},
            "--data hf:owner/name": {"job.data": "hf:owner/name"},
            "--bias-type age": {"job.bias_types": ["age"]},
            "--chat": {"job.chat": True},
        },
    ),
    (
        "conformance",
        "conformance",
        {
            "--model tiny": {"job.source": "tiny"},
            "--device mps": {"job.device": "mps"},
            "--device-map 0,1": {"job.device_map": "0,1"},
            "--revision v2": {"job.revision": "v2"},
        },
    ),
    (
        "save-model repair",
        None,
        {flag: options for flag, options in LOADING.items() if "bos" not in flag}
        | SAVING
        | {"--adapter": {"save.adapter": True}},
    ),
    (
        "features p.csv",
        "find_feature_circuit",
        ANALYSIS
        | COLUMNS
        | {
            "--test t.csv": {"job.test": "[t.csv]"},
            "--dictionary one --dictionary two": {"job.dictionaries": ["[one]", "[two]"]},
            "--nodes 13": {"job.n_nodes": 13},
            "--faithfulness 0.6": {"job.faithfulness": 0.6},
            "--method ig": {"job.method": "ig"},
            "--steps 11": {"job.steps": 11},
            "--metric log-odds": {"job.metric": "log-odds"},
            "--text a.txt": {"job.texts": "[a.txt]"},
            "--batch-size 12": {"job.batch_size": 12},
        },
    ),
    (
        "transcoders a.txt",
        "train_transcoders",
        ANALYSIS
        | {"--unit file": {"a.txt.unit": "file", "job.texts": "[a.txt]"}}
        | {
            f"--{name} {value}": {f"job.{name.replace('-', '_')}": value}
            for value, name in enumerate(("k", "latents", "steps", "batch-size", "context", "max-tokens"), 3)
        },
    ),
    (
        "graph prompt",
        "attribution_graph",
        ANALYSIS
        | {
            "--transcoders set": {"job.transcoders": "[set]"},
            "--node-threshold 0.5": {"job.node_threshold": 0.5},
            "--edge-threshold 0.6": {"job.edge_threshold": 0.6},
            "--max-features 9": {"job.max_features": 9},
            "--text a.txt": {"job.texts": "[a.txt]"},
        },
    ),
    ("run r.toml", "run_plan", SAVING | PLACES),
    ("check finding", "check", JUDGING | PLACES),
    ("compare one two", "compare", JUDGING),
    ("circuit p.csv", None, MODEL | {"--show-tokens --unequal drop": {"tokens.unequal": "drop"}}),
    ("bias", None, MODEL | {"--show-tokens --no-bos": {"tokens.bos": False, "tokens.pairs": "[[gender]]"}}),
    *[
        (command, None, MODEL | {"--dry-run": {}})
        for command in ("circuit p.csv", "bias", "cache --site m0", "gates", "sae")
    ],
    ("run r.toml", None, {"--dry-run": {}}),
]
ANALYSES = sorted({analysis for _, analysis, _ in LINES if analysis in wb.__all__})
READERS = ("read_pairs", "read_corpus", "bias_task", "open_store", "load_sae", "load_transcoders")


class Seen:
    def __init__(self, monkeypatch):
        self.values, self.analyses, self._patch = defaultdict(list), [], monkeypatch.setattr

    def note(self, key, value):
        if isinstance(value, Options):
            for name, each in value.keywords().items():
                self.note(f"{key.partition('.')[0]}.{name}", each)
        elif isinstance(value, dict):
            for name, each in value.items():
                self.note(f"{key}.{name}", each)
        elif not isinstance(value, MagicMock):
            self.values[key].append(str(value) if isinstance(value, Path) else value)

    def stub(self, owner, name, label=None, gives=None):
        """A stand-in with the real signature. Without a `label`, it is a reader."""
        real = getattr(owner, name)

        @functools.wraps(real)
        def stand_in(*arguments, **options):
            bound = inspect.signature(real).bind(*arguments, **options)
            source = next(value for value in bound.arguments.values() if not isinstance(value, MagicMock))
            self.note(label or str(source), {**bound.arguments, **options})
            self.analyses += [name] * (name in (*ANALYSES, "run_plan"))
            return (gives or MagicMock()) if label else f"[{source}]"

        self._patch(owner, name, stand_in)


@pytest.fixture
def seen(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in ("a.txt", "b.txt"):
        Path(name).touch()
    seen, result = Seen(monkeypatch), MagicMock()

    def save(path, *, overwrite):
        seen.note("save", {"path": path, "overwrite": overwrite})
        return path

    def save_pretrained(model, path, **options):
        seen.note("save", {"path": path, **options})

    result.export = result.save = save
    result.kind, result.save_pretrained = "weight-repair", save_pretrained
    monkeypatch.setattr(wb, "load_result", lambda _: result)
    for name in ANALYSES:
        seen.stub(wb, name, "job", result)
    for name in (*READERS, "bias_pairs"):
        seen.stub(wb, name)
    for owner, name, label in [
        (wb, "load_model", "load"),
        (loading, "outline_model", "load"),
        (planning, "plan_search", "job"),
        (capture, "prepare", "job"),
        (analyses, "plan_gates", "job"),
        (sae_study, "plan_study", "job"),
        (recipe_planning, "Plan", "job"),
        (recipe, "read_recipe", "recipe"),
        (setup, "encode", "tokens"),
    ]:
        seen.stub(owner, name, label)
    for owner, name in [
        (capture, "check_room"),
        (bias, "_plan"),
        (circuit, "plan_features"),
        (graph, "plan_graph"),
        (training, "plan_text"),
    ]:
        monkeypatch.setattr(owner, name, MagicMock())
    seen.stub(runner, "run_plan", "run", result)
    monkeypatch.setattr(common, "run_planned", lambda call, _, *given, **options: call(*given, **options))
    return seen


@pytest.mark.parametrize(("command", "analysis", "flags"), LINES, ids=[f"{c}: {a}" for c, a, _ in LINES])
def test_each_flag_reaches_its_option(cli, seen, command, analysis, flags):
    status, _, error = cli(*" ".join([command, *flags]).split())
    assert (status, error) == (0, "")
    assert seen.analyses == ([analysis] if analysis else [])
    for flag, options in flags.items():
        for option, expected in options.items():
            assert seen.values[option], f"{flag} never reaches {option}."
            assert all(value == expected for value in seen.values[option]), (flag, seen.values[option])


@pytest.mark.parametrize("name", COMMANDS)
def test_the_table_has_every_flag(name):
    app = typer.Typer(add_completion=False)
    app.command(name)(COMMANDS[name])
    mine = [flags for command, _, flags in LINES if command.split()[0] == name]
    checked = {flag.split()[0] for flags in mine for flag, options in flags.items() if options} | {
        "--dry-run"
    }
    spellings = [{*each.opts, *each.secondary_opts} for each in typer.main.get_command(app).params]
    assert [flags for flags in spellings if min(flags).startswith("-") and not flags & checked] == []
