"""Several ranks, interrupted runs and halved batches all give the result of one unbroken process."""

import os
import signal
from dataclasses import replace

import numpy as np
import pytest
import torch

import workbench as wb
from tests import processes, tiny
from tests.bias.repair.samples import TASK, TEXT
from workbench.edges.engine import batches, learning
from workbench.models.token_batch import TokenBatch
from workbench.runtime import checkpoints, ranks

pytestmark = pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")

WORDS = ["nurse", "doctor", "pilot", "good teacher", "clerk", "kind farmer", "queen"]
# Seven pairs of two lengths, in groups of three, two and two.
ROWS = [
    {"clean": f"The {word} said that", "corrupted": "The king said that", "answer": " she", "wrong": " he"}
    | {"group": "abc"[number % 3]}
    for number, word in enumerate(WORDS)
]
NAMES = ["input->m0", "m0->a1.h1<v>", "a1.h1->logits"]


def exact_model():
    return tiny.model("gpt2", "float64")


def numbers(scores):
    return np.concatenate([scores.score, np.nan_to_num(scores.margin)])


def assert_same(found, expected, tolerance=1e-7):
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        assert np.nanmax(np.abs(values)) > 1e-3, name
        np.testing.assert_allclose(found[name], values, atol=tolerance, rtol=1e-6, err_msg=name)


class Counted:
    """Counts the pairs whose batches are built, and ends the run after `most` of them."""

    def __init__(self, patch, most=np.inf, stop=None):
        self.pairs, build = 0, batches.PairBatch.__init__

        def counted(batch, metric, rows, means):
            if self.pairs >= most:
                (stop or interrupt)()
            self.pairs += len(rows)
            build(batch, metric, rows, means)

        patch.setattr(batches.PairBatch, "__init__", counted)
        patch.setattr(checkpoints, "SECONDS", 0)
        patch.setattr(checkpoints, "_MOST_TIME_SAVING", np.inf)


def interrupt():
    raise KeyboardInterrupt


def analyses():
    model = exact_model()
    scores = wb.attribute(model, ROWS, steps=2, per_pair=True)
    found = wb.find_circuit(model, ROWS, method="eap", replacement="mean")
    with pytest.MonkeyPatch.context() as patch:
        counted = Counted(patch)
        eap = wb.attribute(model, ROWS, method="eap")
    return counted.pairs, {
        "eap": numbers(eap),
        "eap-ig": np.append(numbers(scores), scores.per_pair),
        "fewer pairs than ranks": numbers(wb.attribute(model, ROWS[:2], method="eap")),
        "exact": numbers(wb.attribute(model, ROWS[:2], method="exact", edges=NAMES)),
        "learned": wb.attribute(model, ROWS, method="learned", steps=4, batch_size=5).score,
        "maximised": wb.attribute(model, ROWS[:2], method="learned", steps=2, objective="maximise").score,
        "found": np.append(found.circuit.edges, found.leaders.exact),
        "nodes": wb.breakdown(model, ROWS, method="eap").to_frame()[["score", "low"]].to_numpy(),
        "verified": wb.verify_top(model, ROWS, scores, k=2, candidates=4, random_groups=2).table.score,
    }


def on_three_ranks():
    with pytest.raises(wb.WorkbenchError, match=r"different jobs.*pairs"):
        wb.attribute(exact_model(), ROWS[ranks.rank() :], method="eap")
    return analyses()


def test_ranks_share_the_pairs_and_all_end_with_the_one_process_result():
    counts, results = zip(*processes.run(on_three_ranks, 3), strict=True)
    assert counts == (2, 2, 3)
    assert_same(results[0], analyses()[1])
    for other in results[1:]:
        assert all(np.array_equal(other[name], values, equal_nan=True) for name, values in results[0].items())


def bias_analyses(folder):
    model, task = exact_model(), replace(TASK, templates=TASK.templates[:1])
    tuned = wb.fine_tune(model, TEXT[:8], lr=1e-2, epochs=1, context=32, lora=2, path=folder)
    study = wb.bias_study(model, task, n_edges=3, damage=False, fine_tuned=tuned)
    (shift,) = study.shifts.values()
    repair = wb.repair_bias(
        model, TASK, method="hooks", texts=TEXT, rank=2, keep=0, max_kl=100, baselines=False
    )
    return {
        "circuit": wb.find_bias_circuit(model, TASK, method="eap", n_edges=30, n_explained=0).leaders.exact,
        "study": np.append(study.curves.fall, shift.bias.fall),
        "saved": wb.load_model(folder, device="cpu")([[1, 2, 3]]).numpy(),
        "repair": repair.after,
    }


def test_the_bias_analyses_and_fine_tuning_agree_under_two_ranks(tmp_path):
    expected = bias_analyses(tmp_path / "one")
    for found in processes.run(bias_analyses, 2, tmp_path / "two"):
        assert_same(found, expected, 1e-4)


def killed_on_the_second_rank(arguments):
    most = 2 if ranks.rank() else np.inf
    Counted(pytest.MonkeyPatch(), most, lambda: os.kill(os.getpid(), signal.SIGKILL))
    processes.command(*arguments)


def test_a_command_that_lost_a_rank_ends_and_then_resumes_on_one_process(cli, model_folder, tmp_path):
    pairs = tmp_path / "pairs.csv"
    pairs.write_text("\n".join(map(",".join, [ROWS[0], *(row.values() for row in ROWS)])))
    options = {"method": "eap", "n_edges": 30, "batch_size": 1}
    arguments = ["circuit", pairs, "--test", pairs, "--model", model_folder, "--out", tmp_path / "run"]
    arguments += ["--device", "cpu", "--method", "eap", "--edges", 30, "--batch-size", 1]
    first, second = processes.launch(killed_on_the_second_rank, 2, arguments)
    assert (first.status, second.status) == (1, -signal.SIGKILL)
    assert "Another rank ended" in first.output
    assert not (tmp_path / "run").exists()

    with pytest.MonkeyPatch.context() as patch:
        counted = Counted(patch)
        expected = wb.find_circuit(wb.load_model(model_folder, device="cpu"), pairs, test=pairs, **options)
        unbroken, counted.pairs = counted.pairs, 0
        assert cli(*arguments)[0] == 0
        assert counted.pairs == unbroken - 4
    found = wb.load_result(tmp_path / "run")
    np.testing.assert_allclose(found.leaders.exact, expected.leaders.exact, atol=1e-6)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["pairs.csv", "run"]


def long_runs(folder, name):
    options = {"eap": {"method": "eap", "per_pair": True}, "exact": {"method": "exact", "edges": NAMES}}[name]
    scores = wb.attribute(exact_model(), ROWS, batch_size=1, checkpoint=folder, **options)
    return np.append(numbers(scores), scores.per_pair if name == "eap" else [])


def both_runs(folder):
    counted = Counted(pytest.MonkeyPatch())
    return {name: long_runs(folder, name) for name in ("eap", "exact")}, counted.pairs


def test_an_interrupted_run_goes_on_under_another_number_of_ranks(tmp_path):
    for name in ("eap", "exact"):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
            Counted(patch, most=4)
            long_runs(tmp_path, name)
    results, counts = zip(*processes.run(both_runs, 2, tmp_path), strict=True)
    assert sum(counts) == 2 * (7 - 4)
    assert_same(results[1], {name: long_runs(None, name) for name in ("eap", "exact")})


def test_learning_resumes_bit_for_bit(tmp_path, monkeypatch):
    def learned(folder):
        return wb.attribute(exact_model(), ROWS, method="learned", steps=5, batch_size=4, checkpoint=folder)

    def counted(*arguments):
        if steps.append(1) or len(steps) == 4:
            interrupt()
        return mask(*arguments)

    expected, steps, mask = learned(None), [], learning._mask
    Counted(monkeypatch)
    monkeypatch.setattr(learning, "_mask", counted)
    with pytest.raises(KeyboardInterrupt):
        learned(tmp_path)
    np.testing.assert_array_equal(learned(tmp_path).score, expected.score)
    assert len(steps) == 4 + 2


def test_a_checkpoint_serves_only_its_own_job(tmp_path, monkeypatch):
    def scaled(factor):
        return lambda logits, batch: factor * logits[:, 3]

    def pairs_run(model=None, rows=ROWS[:2], **options):
        counted.pairs = 0
        wb.attribute(model or tiny.model(), rows, **{"method": "eap"} | options, checkpoint=tmp_path)
        return counted.pairs

    counted, edited = Counted(monkeypatch), tiny.fresh_model()
    edited.anatomy.blocks[0].mlp.down.weight[0, 1] += 0.5
    jobs = [
        {},
        {"model": edited},
        {"model": exact_model()},
        {"rows": ROWS[1:3]},
        {"rows": [row | {"group": "a"} for row in ROWS[:2]]},
        {"bos": False},
        {"per_pair": True},
        {"replacement": "mean"},
        *({"metric": metric} for metric in ("prob-diff", scaled(1), scaled(2))),
        *({"method": "eap-ig", "steps": steps} for steps in (1, 2)),
        *({"method": "exact", "edges": [name]} for name in [*NAMES, "m0->a1.h2<v>"]),
    ]
    assert [pairs_run(**job) for job in jobs] == [2] * len(jobs)
    assert [pairs_run(**job, batch_size=1) for job in jobs] == [0] * len(jobs)


def test_a_damaged_or_unwritable_checkpoint_costs_only_time(tmp_path):
    expected = long_runs(tmp_path, "eap")
    (path,) = tmp_path.iterdir()
    whole = path.read_bytes()
    for damaged in (whole[:-100], whole[:2000] + bytes([whole[2000] ^ 1]) + whole[2001:]):
        path.write_bytes(damaged)
        with pytest.warns(wb.WorkbenchWarning, match="is damaged"):
            np.testing.assert_array_equal(long_runs(tmp_path, "eap"), expected)
    with pytest.warns(wb.WorkbenchWarning, match="not being saved"):
        np.testing.assert_array_equal(long_runs(path / "inside a file", "eap"), expected)
    with pytest.raises(wb.WorkbenchError, match="checkpoint is a folder"):
        long_runs(path, "eap")


def test_running_out_of_memory_half_way_through_a_batch_counts_no_pair_twice(monkeypatch):
    def figures():
        circuit = wb.Circuit.from_edges(exact_model(), NAMES)
        value = wb.evaluate(exact_model(), ROWS, circuit, replacement="mean").estimates["value"]
        scores = wb.attribute(exact_model(), ROWS, steps=2)
        return {"scores": numbers(scores), "value": [value.value, value.low]}

    def limited(self, layer, *arguments):
        if layer == 1 and len(self.ids) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return attend(self, layer, *arguments)

    expected, attend = figures(), TokenBatch.attend
    monkeypatch.setattr("gc.collect", lambda: 0)  # which is slow
    monkeypatch.setattr(TokenBatch, "attend", limited)
    with pytest.warns(wb.WorkbenchWarning, match="7 pairs ran out of memory. Going on with 4"):
        assert_same(figures(), expected)
    monkeypatch.setattr(learning, "patched", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(wb.WorkbenchError, match="not halved for you"):
        wb.attribute(exact_model(), ROWS[:2], method="learned")
