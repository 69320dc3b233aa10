"""What reruns, what is cached, and what survives."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests import processes, tiny
from workbench.pipelines import cache as keys
from workbench.pipelines import packing

EVERY_STEP = ["pairs", "halves", "scores", "circuit", "judged"]
ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(wb.__file__).parents[1])}


def run():
    return wb.read_recipe("recipe.toml").run()


def test_a_recipe_gives_what_the_plain_calls_give(project):
    model = wb.load_model("tiny-gpt2")
    fit, test = wb.read_pairs("pairs.json").split()
    plain = wb.evaluate(model, test, wb.attribute(model, fit, method="eap").top(40))
    found = run()
    assert found["judged"].value == plain.value != plain.clean
    assert found["halves"] == (fit, test)
    assert found.to_frame()["judged.faithfulness"].item() == plain.faithfulness


def test_a_change_reruns_only_what_depends_on_it(project, edit, monkeypatch):
    assert run().ran == EVERY_STEP
    assert run().ran == []
    edit('"keep"', '"remove"')
    assert run().ran == ["judged"]
    edit("n = 40", "n = 41")
    assert run().ran == ["circuit", "judged"]
    edit("A comment", "Another comment")
    edit("halves", "parts")
    assert run().ran == []
    edit("The clerk", "The king", "pairs.json")
    assert run().ran[:2] == ["pairs", "parts"]
    edit('"clean": ', '"clean":  ', "pairs.json")  # the same pairs, so nothing after them reruns
    assert run().ran == ["pairs"]
    tiny.hf_model(seed=1).save_pretrained(project / "tiny-gpt2")
    assert run().ran == ["scores", "circuit", "judged"]
    newer = keys.versions() | {"code": "another release"}
    monkeypatch.setattr(keys, "versions", lambda: newer)
    assert len(run().ran) == len(EVERY_STEP)


def test_a_hub_model_is_keyed_and_loaded_by_its_commit(project, edit, monkeypatch):
    from huggingface_hub import constants

    repository = project / "hub" / "models--someone--tiny"
    (repository / "refs").mkdir(parents=True)
    for seed, commit in enumerate(("a" * 40, "b" * 40)):
        tiny.hf_model(seed=seed).save_pretrained(repository / "snapshots" / commit)
        tiny.tokenizer().save_pretrained(repository / "snapshots" / commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(project / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    edit('"tiny-gpt2"', '"someone/tiny"')
    (repository / "refs" / "main").write_text("a" * 40)
    first = run()
    first.export("finding")
    (repository / "refs" / "main").write_text("b" * 40)
    second = run()
    assert second.ran == ["scores", "circuit", "judged"]
    assert (first["judged"].provenance["revision"], second["judged"].provenance["revision"]) == (
        "a" * 40,
        "b" * 40,
    )
    assert first["judged"].value != second["judged"].value
    assert wb.check("finding").agrees  # on the commit that it was made with


def test_an_unchanged_recipe_imports_no_torch(project, cli):
    status, first, _ = cli("run", "recipe.toml")
    assert (status, first.count("ran in")) == (0, 5)
    script = """
        import sys, workbench as wb, workbench.cli
        try:
            workbench.cli.main(["run", "recipe.toml"])
        except SystemExit as stop:
            assert not stop.code and not {"torch", "pandas"} & set(sys.modules)
        run = wb.read_recipe("recipe.toml").run()
        run.export("again")
        assert run.ran == [] and wb.compare("again", run["judged"]).agrees and "torch" not in sys.modules
    """
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True, env=ENVIRONMENT
    )
    assert done.returncode == 0, done.stderr
    assert "Nothing has changed" in done.stdout
    assert wb.load_result("again").summary() in done.stdout


def test_the_command_never_replaces_a_finding_unasked(project, cli, edit):
    assert cli("run", "recipe.toml", "--out", "mine")[0] == 0
    before = (project / "mine" / "result.json").read_bytes()
    edit('"keep"', '"remove"')
    status, out, err = cli("run", "recipe.toml", "--out", "mine")
    assert (status, out, "--overwrite" in err) == (1, "", True)
    assert (project / "mine" / "result.json").read_bytes() == before
    assert cli("run", "recipe.toml", "--dry-run")[1].count("\n") == 8
    status, out, _ = cli("run", "recipe.toml", "--out", "mine", "--overwrite")
    assert (status, out.count("cached"), out.count("ran in")) == (0, 4, 1)
    assert (project / "mine" / "result.json").read_bytes() != before


def test_a_sweep_gathers_one_table_and_shares_steps(project, edit, cli, monkeypatch):
    tiny.hf_model(seed=1).save_pretrained(project / "other")
    tiny.tokenizer().save_pretrained(project / "other")
    edit('"tiny-gpt2"', '"$model"')
    edit("n = 40", 'n = "$n"\n[sweep]\nmodel = ["tiny-gpt2", "other"]\nn = [30, 60]')
    loaded, load = [], wb.load_model
    monkeypatch.setattr(wb, "load_model", lambda source: loaded.append(source) or load(source))
    status, out, _ = cli("run", "recipe.toml", "--out", "swept")
    assert (status, len(loaded), out.count("scores (")) == (0, 2, 2)
    saved = wb.load_result("swept")
    table = saved.to_frame()
    assert table[["model", "n"]].to_numpy().tolist() == [
        [m, n] for m in ("tiny-gpt2", "other") for n in (30, 60)
    ]
    model = load("other")
    fit, test = wb.read_pairs("pairs.json").split()
    plain = wb.evaluate(model, test, wb.attribute(model, fit, method="eap").top(60))
    assert (
        table["judged.faithfulness"].iloc[3]
        == saved.get("judged", model="other", n=60).faithfulness
        == plain.faithfulness
    )
    assert table["judged.faithfulness"].nunique() == 4
    assert saved.frames()[0].columns[:3].tolist() == ["model", "n", "judged.clean"]
    assert max(map(len, saved.summary().splitlines())) <= 125
    with pytest.raises(wb.WorkbenchError, match="2 combinations match"):
        saved.get("judged", n=60)
    assert wb.check("swept").agrees
    assert wb.compare("swept", wb.read_recipe("swept").run()).agrees


@pytest.mark.parametrize("damage", ["cut", "flipped", "gone"])
def test_a_damaged_entry_is_computed_again(project, damage):
    first = run()
    for file in (project / ".workbench-cache").rglob("arrays.safetensors"):
        data = file.read_bytes()
        file.write_bytes(data[:-1] + (b"" if damage == "cut" else bytes([data[-1] ^ 1])))
        if damage == "gone":
            file.unlink()
    second = run()
    assert second["judged"].value == first["judged"].value


def test_stores_dictionaries_and_edits_pass_between_steps(project):
    def build(steps):
        pipeline = wb.Pipeline(report=["ablated", "shift"])
        model = pipeline.step("model", wb.load_model, "tiny-gpt2")
        store = pipeline.step("store", wb.cache, model, sites="blocks.1.hook_resid_pre", max_tokens=600)
        dictionary = pipeline.step(
            "dictionary", wb.train_sae, store, latents=32, k=4, steps=steps, batch_size=64
        )
        fit, test = pipeline.step("halves", pipeline.step("pairs", wb.read_pairs, "pairs.json").split)
        atoms = pipeline.step("atoms", pipeline.step("ranking", wb.rank_atoms, model, dictionary, fit).top, 2)
        pipeline.step("ablated", wb.ablate_atoms, model, dictionary, test, atoms=atoms, controls=2)
        tuned = pipeline.step("tuned", wb.fine_tune, model, [tiny.WORDS] * 4, epochs=1, lr=1e-2)
        off = pipeline.step("off", wb.zero_ablate, tuned, "blocks.0.hook_mlp_out")
        pipeline.step("shift", wb.representation_shift, tuned, off, tiny.WORDS.split()[:6])
        return pipeline.run()

    first, second = build(20), build(21)
    assert second.ran == ["dictionary", "ranking", "atoms", "ablated"] or second.ran == [
        "dictionary",
        "ranking",
        "ablated",
    ]
    assert len(second["store"]) == len(first["store"]) > 500
    assert not list((project / ".workbench-cache").glob("*/unfinished/*"))
    assert wb.check(second.export("finding")).agrees


def own(source, **names):
    """A function as a notebook cell would define it."""
    exec(textwrap.dedent(source), space := {"__name__": "__main__", "np": np, **names})
    return space["step"]


def ran(function, *arguments):
    pipeline = wb.Pipeline()
    pipeline.step("mine", function, *arguments)
    return bool(pipeline.run().ran)


def test_a_users_function_reruns_when_anything_it_reads_changes(project):
    source = """
        class Scale:
            def of(self, x): return FACTOR * x
        def helper(x): return Scale().of(x) + 1
        def step(x, power=2): return np.sum([helper(item) ** power for item in x])
    """
    assert ran(own(source, FACTOR=2), [1, 2])
    assert not ran(own("\n\n" + source.replace("+ 1", "+ 1  # moved"), FACTOR=2), [1, 2])
    assert ran(own(source, FACTOR=3), [1, 2])
    for old, new in (("+ 1", "+ 2"), ("power=2", "power=3"), ("np.sum", "np.max"), ("* x", "/ x")):
        assert ran(own(source.replace(old, new), FACTOR=2), [1, 2])

    def closing(offset):
        return lambda: offset

    assert [ran(closing(offset)) for offset in (1, 1, 2)] == [True, False, True]


def test_a_users_arguments_and_files_are_keyed_by_content(project, monkeypatch):
    step, model = own("def step(x): return 0"), tiny.fresh_model()
    table, pairs = pd.DataFrame({"a": [1.0, 2.0], "b": ["x", "y"]}), wb.read_pairs(tiny.PAIRS)
    values = [
        1,
        1.0,
        "1",
        True,
        [1],
        (1,),
        np.ones(2),
        np.ones(2, "f4"),
        np.ones((1, 2)),
        torch.ones(2),
        torch.zeros(2),
    ]
    values += [
        table,
        table[::-1],
        table.assign(b="z"),
        table.rename(columns={"a": "c"}),
        pairs,
        pairs[1:],
        model,
    ]
    assert all(ran(step, value) for value in values)
    assert not any(ran(step, value) for value in values)
    next(model.bridge.parameters()).data[3, 5] += 1
    assert ran(step, model)

    (project / "helpers.py").write_text("def read(): return open('notes.txt').read()")
    monkeypatch.syspath_prepend(project)
    reader = own("def step():\n    import helpers\n    return open('notes.txt').read()")
    for name, text, expected in (
        ("notes.txt", "a", True),
        ("notes.txt", "a", False),
        ("notes.txt", "b", True),
        ("helpers.py", "", True),
    ):
        (project / name).write_text(text)
        assert ran(reader) == expected
    del sys.modules["helpers"]


def test_what_cannot_be_hashed_is_never_served_from_the_cache(project):
    step, model = own("def step(x): return 0"), tiny.fresh_model()
    with (
        model.bridge.hooks(fwd_hooks=[("blocks.0.hook_mlp_out", lambda x, hook: 0 * x)]),
        pytest.warns(wb.WorkbenchWarning, match="hooks"),
    ):
        assert [ran(step, model), ran(step, model)] == [True, True]
    with pytest.warns(wb.WorkbenchWarning, match="runs every time"):
        assert [ran(step, iter([1])), ran(step, iter([1]))] == [True, True]


def test_what_cannot_be_stored_is_made_again_only_when_needed(project):
    def build(value):
        pipeline = wb.Pipeline()
        numbers = pipeline.step("numbers", own("def step(): return {1, 2, 3}"))
        pipeline.step("total", own("def step(numbers, value): return sum(numbers) + value"), numbers, value)
        return pipeline.run()

    assert [(found["total"], found.ran) for found in map(build, (1, 1, 2))] == [
        (7, ["numbers", "total"]),
        (7, []),
        (8, ["total"]),
    ]


def test_a_step_that_changes_a_model_spoils_no_other(project):
    def halve(model):
        next(model.bridge.parameters()).data *= 0.5
        return model

    pipeline = wb.Pipeline()
    model = pipeline.step("model", wb.load_model, "tiny-gpt2")
    pipeline.step("changed", wb.attribute, pipeline.step("halved", halve, model), tiny.PAIRS)
    pipeline.step("intact", wb.attribute, model, tiny.PAIRS)
    run, plain = pipeline.run(), wb.load_model("tiny-gpt2")
    assert np.array_equal(run["intact"].score, wb.attribute(plain, tiny.PAIRS).score)
    assert np.array_equal(run["changed"].score, wb.attribute(halve(plain), tiny.PAIRS).score)
    with pytest.raises(wb.WorkbenchError, match="changed the Model that it was given"):
        ran(halve, plain)


def test_files_that_a_step_writes_and_folders_that_it_reads_count(project):
    def write(count):
        Path(name := "made" + os.extsep + "json").write_text(
            json.dumps([dict(zip(("clean", "corrupted"), pair, strict=False)) for pair in tiny.PAIRS[:count]])
        )
        return name

    def size(count):
        pipeline = wb.Pipeline()
        pipeline.step("size", len, pipeline.step("pairs", wb.read_pairs, pipeline.step("file", write, count)))
        return pipeline.run()["size"]

    assert [size(count) for count in (3, 5, 3)] == [3, 5, 3]
    (project / "texts").mkdir()
    assert [ran(os.listdir, "texts"), ran(os.listdir, "texts")] == [True, False]
    (project / "texts" / "a.txt").write_text("a")
    assert ran(os.listdir, "texts")


def test_edits_to_a_users_packages_and_classes_are_seen(project, monkeypatch):
    (project / "mine").mkdir()
    monkeypatch.syspath_prepend(project)
    for number in (1, 2):
        (project / "mine" / "part.py").write_text(f"VALUE = {number}")
        assert ran(own("import mine.part\ndef step(): return mine.part.VALUE"))
        assert ran(own("def step():\n    from mine import part\n    return part.VALUE"))
        assert ran(own(f"class Scale:\n    _value = {number}\ndef step(): return Scale._value"))
    del sys.modules["mine"], sys.modules["mine.part"]


def test_a_users_values_reach_the_table_and_the_comparison_or_warn(project):
    def run(value):
        pipeline = wb.Pipeline()
        pipeline.step("mine", lambda value: value, value)
        return pipeline.run()

    table = run({"a": torch.tensor(1.5), "b": [1.0, 2.0]}).to_frame()
    assert table.iloc[0].to_dict() == {"mine.a": 1.5, "mine.b.0": 1.0, "mine.b.1": 2.0}
    assert not wb.compare(run({"n": 2, "top": ["she", "he"]}), run({"n": 2, "top": ["he", "she"]})).agrees


def test_a_run_is_not_saved_without_a_value_that_it_reports(project):
    def run(**options):
        pipeline = wb.Pipeline(**options)
        pipeline.step("scores", wb.attribute, pipeline.step("model", wb.load_model, "tiny-gpt2"), tiny.PAIRS)
        pipeline.step("mine", lambda: {1, 2})
        return pipeline.run()

    whole = run()
    assert whole["mine"] == {1, 2}
    assert "'mine' cannot be saved" in whole.summary()
    for write in (whole.save, whole.export):
        with pytest.raises(wb.WorkbenchError, match="step 'mine' cannot be saved"):
            write("finding")
    assert not (project / "finding").exists()
    part = run(report=["scores"])
    assert "scores" not in part.ran
    assert wb.load_result(part.save("finding"))["scores"].score.any()


def test_python_mistakes_are_named_at_once(project):
    pipeline = wb.Pipeline()
    model = pipeline.step("model", wb.load_model, "tiny-gpt2")
    scores = pipeline.step("scores", wb.attribute, model, tiny.PAIRS)
    for attempt, message in (
        (lambda: pipeline.step("x", wb.attribute, model, tiny.PAIRS, methd="eap"), "Did you mean 'method'"),
        (lambda: pipeline.step("x", lambda size: size, sise=1), "Did you mean 'size'"),
        (lambda: pipeline.step("x", wb.attribute, model, tiny.PAIRS, "eap"), "by name"),
        (lambda: scores.top(5), "Make the call a step"),
        (lambda: pipeline.step("model", wb.read_pairs, "pairs.json"), "steps.scores.model: expected"),
    ):
        with pytest.raises(wb.WorkbenchError, match=message):
            attempt()
    pipeline.step("fails", lambda scores: 1 / 0, scores)
    with pytest.raises(ZeroDivisionError, match="in the step fails"):
        pipeline.run()
    pipeline.step("fails", lambda scores: len(scores), scores)
    assert pipeline.run().ran == ["fails"]


SLOW = """
import os, sys, time
import numpy as np
import workbench as wb

def stage(earlier, number):
    with open(os.path.join(".", "log"), "a") as log:
        log.write(f"{number}\\n")
    while number == 2 and os.path.exists(os.path.join(".", "hold", "on")):
        time.sleep(0.02)
    return np.random.default_rng(number).normal(size=1000) + earlier

pipeline, value = wb.Pipeline(), 0
for number in range(4):
    value = pipeline.step(f"stage{number}", stage, value, number)
print(repr(pipeline.run(cache=sys.argv[1])["stage3"].sum()))
"""


def test_a_killed_run_resumes_and_two_runs_share_one_cache(tmp_path):
    # The log's name is put together at run time, or its content would be part of each step's key.
    (tmp_path / "slow.py").write_text(SLOW.replace('"log"', '"".join("log")'.replace('"log"', '["l", "og"]')))
    (tmp_path / "hold" / "on").mkdir(parents=True)

    def start(cache):
        return subprocess.Popen(
            [sys.executable, "slow.py", cache], cwd=tmp_path, stdout=subprocess.PIPE, env=ENVIRONMENT
        )

    def log():
        return (tmp_path / "log").read_text().split() if (tmp_path / "log").exists() else []

    first, second = start("shared"), None
    while "2" not in log() and first.poll() is None:
        time.sleep(0.02)
    second, third = start("shared"), start("shared")
    first.send_signal(signal.SIGKILL)
    first.communicate()
    (tmp_path / "hold" / "on").rmdir()
    outputs = [process.communicate()[0] for process in (second, third)]
    assert log() == ["0", "1", "2", "2", "3"]
    assert outputs[0] == outputs[1] == start("unbroken").communicate()[0] != b""


def test_a_recipe_under_two_ranks_gives_the_one_process_result(project):
    arguments = ("run", project / "recipe.toml", "--cache", project / "shared", "--out", project / "two")
    outcomes = processes.launch(processes.command, 2, *map(str, arguments))
    assert [outcome.status for outcome in outcomes] == [0, 0], outcomes
    assert wb.compare(project / "two", run()["judged"], tolerance=1e-4).agrees
    assert len(json.loads((project / "two" / "provenance.json").read_text())["steps"]) == 5


cells = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
nested = st.recursive(
    cells,
    lambda inner: (
        st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text() | st.integers(), inner)
    ),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(nested)
def test_plain_values_come_back_from_the_cache_as_they_were(tmp_path_factory, value):
    from workbench.pipelines.cache import StepCache

    cache = StepCache(tmp_path_factory.mktemp("cache"))
    assert cache.store("key", value, 0, in_folder=False).form == "value"
    assert repr(cache.load("key")) == repr(value)


def test_tables_and_tensors_keep_their_labels_and_types(tmp_path):
    from workbench.pipelines.cache import StepCache

    table = pd.DataFrame(
        {"word": ["a", "b", "b"], "side": [0, 0, 1], "x": np.float32([1, 2, np.nan]), "ok": True}
    )
    grouped = table.groupby(["word", "side"]).agg({"x": ["mean", "size"]})
    values = [table, table.set_index("word"), grouped, table.x, table[:0], torch.randn(2, 3).bfloat16()]
    cache = StepCache(tmp_path)
    assert cache.store("key", values, 0, in_folder=False).form == "value"
    for before, after in zip(values, cache.load("key"), strict=True):
        assert before.equals(after) if hasattr(before, "equals") else torch.equal(before, after)
        assert repr(before) == repr(after)
    with pytest.raises(packing.UnstorableError):
        packing.pack(pd.DataFrame({"when": pd.to_datetime(["2026-01-01"])}))
