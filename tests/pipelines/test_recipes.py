"""Reading and checking recipes."""

import inspect
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests import tiny
from tests.analyses import PAIRS, TEXTS
from tests.golden.test_values import CALLS
from tests.pipelines.conftest import RECIPE
from workbench.pipelines import recipe, validation
from workbench.pipelines.planning import Places
from workbench.pipelines.steps import File, Step

ROOT = Path(__file__).parents[2]


@pytest.fixture
def no_model(monkeypatch):
    monkeypatch.setattr(wb, "load_model", lambda *_, **__: pytest.fail("a model was loaded"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("title =", "titel =", "titel: unknown key 'titel'. Did you mean 'title'"),
        ('"evaluate"', '"evalute"', "steps.judged.run: unknown function 'evalute'. Did you mean 'evaluate'"),
        ('run = "evaluate"', 'rnu = "evaluate"', "steps.judged.run: .*'run' for 'rnu'"),
        ("mode =", "mod =", "steps.judged.mod: unknown option of evaluate 'mod'. Did you mean 'mode'"),
        ('"keep"', '"kept"', "steps.judged.mode: unknown mode 'kept'. Did you mean 'keep'"),
        ("@halves.test", "@halfs.test", "steps.judged.pairs: .*'halfs'. Did you mean 'halves'"),
        ("@halves.test", "@halves.tset", "steps.judged.pairs: .*Did you mean 'test'"),
        ("@halves.test", "@halves", "steps.judged.pairs: .*two sets of pairs"),
        ("@halves.fit", "@judged", "steps.scores.pairs: .*only the steps above"),
        ("scores.top", "scores.tpo", "steps.circuit.run: .*Did you mean 'top'"),
        ("n = 40", 'n = "40"', "steps.circuit.n: expected a whole number, not '40'"),
        ("n = 40", "n = true", "steps.circuit.n: expected a whole number"),
        ("n = 40", "n = -1", "steps.circuit.n: .*at least 0"),
        ("n = 40", "", "steps.circuit.n: top needs this"),
        ("n = 40", 'n = "$size"', "steps.circuit.n: unknown sweep 'size'"),
        ("n = 40", 'n = "$n"\n[sweep]\nn = [10, 2.5]', "steps.circuit.n: expected a whole number, not 2.5"),
        ("n = 40", "n = 40\n[sweep]\nseed = [0, 1]", "sweep.seed: no step uses it"),
        ("n = 40", "n = 40\n[sweep]\nseed = 3", "sweep.seed: give a list"),
        ("n = 40", "n = 2026-01-01", "steps.circuit.n: no option takes a date"),
        (
            'mode = "keep"',
            'circuit = "@scores"',
            "steps.judged.circuit: expected a step that gives a Circuit",
        ),
        ('mode = "keep"', 'circuit = "circuit"', "steps.judged.circuit: .*Did you mean '@circuit'"),
        ('mode = "keep"', 'circuit = "@scores.grpah"', "steps.judged.circuit: .*Did you mean 'graph'"),
        ("pairs.json", "pears.json", "steps.pairs.source: there is no file .*Did you mean 'pairs.json'"),
        ("title =", 'report = ["juged"]\ntitle =', "report: .*Did you mean 'judged'"),
        ("title =", "version = 2\ntitle =", "Upgrade"),
        ("title =", "tolerance = -1\ntitle =", "tolerance: expected"),
        ('"keep"', "“keep”", "not valid TOML.*line 28.*straight quotes"),
        ("n = 40", "n = " + "[" * 5000, "nest at most"),
        ("n = 40", 'n = "@none"', "steps.circuit.n: expected a whole number, not None"),
        ("@halves.test", "@model", "steps.judged.pairs: expected a step that gives a Pairs"),
        ("@halves.test", "halves.test", "steps.judged.pairs: .*write '@halves.test'"),
        ("n = 40", 'n = 40\n[steps.b]\nrun = "measure_bias"\ntask = "gendr"', "steps.b.task: .*'gender'"),
        (
            "n = 40",
            'n = 40\n[steps.b]\nrun = "find_bias_circuit"\nn_edges = -3',
            "steps.b.n_edges: .*at least 1",
        ),
        (
            "n = 40",
            'n = 40\n[steps.b]\nrun = "bias_study"\ntraining.epoch = 1',
            "b.training.epoch: .*'epochs'",
        ),
        ("n = 40", 'n = 40\n[steps.b]\nrun = "bias_study"\ndamage.cache = "."', "b.damage.cache: unknown"),
        # Nothing of the author's runs, and nothing is written where the author says.
        ('"evaluate"', '"os.system"', "steps.judged.run: there is no earlier step 'os'"),
        ('"evaluate"', '"write_mib"', "unknown function"),
        ("scores.top", "scores.save", "unknown method of @scores 'save'"),
        ("scores.top", "scores.__class__", "unknown method"),
        ("@halves.test", "@model.bridge", "a model has no parts"),
        ("@halves.test", "@scores.__dict__", "unknown field"),
        ('mode = "keep"', 'metric = "mine.py:metric"', "steps.judged.metric: unknown metric"),
        ('run = "evaluate"', 'python = "the function f"', "runs no code"),
        ("[steps.judged]", '[steps."a;b"]', "a name has letters"),
        ("n = 40", 'n = 40\n[steps.acts]\nrun = "cache"\nsites = "x"\npath = "a"', "writes only to the step"),
    ],
)
def test_a_fault_is_named_before_any_model_loads(edit, no_model, old, new, message):
    edit(old, new)
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.read_recipe("recipe.toml").run()


def test_a_bad_input_file_is_refused_before_any_model_loads(project, edit, no_model):
    (project / "other.csv").write_text("a,b\n1,2\n")
    edit('mode = "keep"', 'mode = "keep"\n[steps.late]\nrun = "read_pairs"\nsource = "other.csv"')
    with pytest.raises(wb.WorkbenchError, match=r"steps\.late: "):
        wb.read_recipe("recipe.toml").run()


def test_outside_data_says_where_to_get_it_and_is_found_by_data(project, edit):
    edit("[steps.model]", '[needs]\n"pairs.json" = "It is in the appendix."\n[steps.model]')
    (project / "downloads").mkdir()
    (project / "pairs.json").rename(project / "downloads" / "pairs.json")
    with pytest.raises(wb.WorkbenchError, match=r"It is in the appendix.*--data"):
        wb.read_recipe("recipe.toml").run()
    folder = wb.read_recipe("recipe.toml").run(data="downloads").export("finding")
    assert not (folder / "inputs" / "pairs.json").exists()
    assert wb.check(folder, data="downloads").agrees


def test_files_are_relative_to_the_recipe_however_it_was_saved(project, monkeypatch):
    (project / "recipe.toml").write_bytes(RECIPE.replace("\n", "\r\n").encode("utf-16"))
    (project / "elsewhere").mkdir()
    monkeypatch.chdir(project / "elsewhere")
    assert len(wb.read_recipe("../recipe.toml").run()["pairs"]) == 5


def test_limits_are_refused(project):
    with pytest.raises(wb.WorkbenchError, match="over the limit of 1,000"):
        recipe.parse(f"[sweep]\na = {list(range(40))}\nb = {list(range(40))}")
    (project / "recipe.toml").write_bytes(b"#" * (recipe.MAX_BYTES + 1))
    with pytest.raises(wb.WorkbenchError, match="over the limit of 4 MB"):
        wb.read_recipe("recipe.toml")


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.data())
def test_any_edit_gives_a_pipeline_or_a_clear_error(data):
    lines = RECIPE.splitlines()
    at = data.draw(st.integers(0, len(lines) - 1))
    keys = st.sampled_from(["run", "n", "pairs", "model", "sweep", "steps", "report", "needs", "self", "0"])
    values = [
        "1",
        "[]",
        "{}",
        "[[1]]",
        "{a={b=1}}",
        '""',
        '"."',
        '"@"',
        '"@halves.0.1"',
        '"$a"',
        '"@none"',
        "nan",
    ]
    lines[at] = data.draw(
        st.just("") | st.builds("{} = {}".format, keys, st.sampled_from(values)) | st.text(max_size=8)
    )
    try:
        outcome = repr(recipe.parse("\n".join(lines)))
    except wb.WorkbenchError as error:
        outcome = str(error)
    assert len(outcome) > 20


def test_the_schema_has_the_real_signatures():
    for name in validation.FUNCTIONS:
        real = [p for p in inspect.signature(getattr(wb, name)).parameters.values() if p.kind < p.VAR_KEYWORD]
        read = validation.signature(name)
        assert list(read.options)[: len(real)] == [p.name for p in real]
        assert read.required == [p.name for p in real if p.default is p.empty]
    assert (
        validation.options_of("scan_gates")["edit_layers"]
        == validation.options_of("probe_gates")["edit_layers"]
    )


CHOICES = [
    (name, key)
    for name in validation.FUNCTIONS
    for key, option in validation.options_of(name).items()
    if option.choices and not option.reads
]


@pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")
@pytest.mark.parametrize(("name", "key"), CHOICES)
def test_a_recipe_has_the_choices_that_the_function_has(name, key, monkeypatch, tmp_path):
    model, real = tiny.model(), getattr(wb, name)
    special = {
        "load_model": lambda _: wb.load_model("nowhere"),
        "scan_gates": lambda _: wb.scan_gates([tiny.hf_model()], TEXTS),
        "study_sae": lambda model: wb.study_sae(model, TEXTS, pairs=PAIRS),
        "task_pairs": lambda model: wb.task_pairs(model, task="ioi"),
        "train_pinn": lambda _: wb.train_pinn("convection-1"),
    }
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(wb, name, lambda *given, **options: real(*given, **options | {key: "zzz"}))
    with pytest.raises(wb.WorkbenchError, match="'zzz': choose from") as refusal:
        (CALLS | special)[name](model)
    offered = str(refusal.value).partition("choose from ")[2].partition(".")[0]
    assert set(offered.replace("'", "").split(", ")) == set(validation.options_of(name)[key].choices)


def test_every_option_that_can_name_a_file_is_hashed():
    """An option that takes anything has to say what it reads, or be listed here."""
    never = {"concepts", "direction", "groups", "control", "intervention", "device", "device_map"}
    never |= {"background", "readout", "metric", "sites", "prompt"}
    for name in validation.FUNCTIONS:
        for key, option in validation.options_of(name).items():
            assert "Any" not in option.types or option.reads or key in never, (name, key)


def test_files_are_found_in_nested_and_labelled_tables_and_texts_stay_texts(tmp_path):
    for name in ("tune.txt", "wiki.txt", "gender", "logits"):
        (tmp_path / name).touch()
    (tmp_path / "second").mkdir()
    given = {
        "tasks": ["gender"],
        "fine_tune": {"file": "tune.txt", "words": ["second"]},
        "fine_tuned": ["second"],
        "damage": {"texts": "wiki.txt", "site": "logits"},
    }
    found = Places([tmp_path], {}).locate(Step("study", "bias_study", given)).arguments
    tune, wiki, second = (File(name, tmp_path / name) for name in ("tune.txt", "wiki.txt", "second"))
    assert found == {
        "tasks": ["gender"],
        "fine_tune": {"file": tune, "words": ["second"]},
        "fine_tuned": [second],
        "damage": {"texts": wiki, "site": "logits"},
    }


@pytest.mark.parametrize("file", sorted((ROOT / "recipes").glob("*.toml")), ids=lambda file: file.name)
def test_the_shipped_recipes_are_valid(file):
    assert "load_model" in repr(wb.read_recipe(file))
