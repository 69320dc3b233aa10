"""Caching, gate statistics and SAE training in several real processes, against one process."""

import os
import signal
import warnings
from contextlib import ExitStack
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch

import workbench as wb
from tests import processes, tiny
from tests.sae.planted import planted
from workbench.activations import capture, shards
from workbench.gates import survey
from workbench.options import ARCHITECTURES
from workbench.runtime import checkpoints, ranks
from workbench.sae import learners

_RANDOM = np.random.default_rng(0)
ROWS = [_RANDOM.integers(1, 400, length).tolist() for length in _RANDOM.integers(6, 30, 23)]
SITE, NEURONS = "blocks.1.hook_resid_pre", "blocks.0.mlp.hook_post"
GATES = {"skip": 2, "sample_tokens": 40, "batch_tokens": 30}  # a sample of two passages leaves a rank idle
SAE = {"latents": 200, "batch_size": 50, "steps": 12, "dead_after": 1, "checkpoint_every": 4, "device": "cpu"}


def small_steps():
    stack = ExitStack()
    stack.enter_context(mock.patch.object(capture, "SHARD_TOKENS", 70))
    stack.enter_context(mock.patch.object(checkpoints.Checkpoint, "due", lambda self: self.wanted))
    stack.enter_context(warnings.catch_warnings(action="ignore"))
    return stack


def spied(stack, owner, name, die_at=None):
    """Counts the calls of a function. Rank 1 is killed at call `die_at`."""
    original, calls = getattr(owner, name), []

    def spy(*arguments):
        if len(calls) == die_at and ranks.rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        calls.append(arguments)
        return original(*arguments)

    stack.enter_context(mock.patch.object(owner, name, spy))
    return calls


def contents(store):
    return {"index": store.index(), "report": store.to_frame(), **{site: store[site] for site in store.sites}}


def trained(*source, **options):
    dictionary = wb.train_sae(*source, **SAE | options)
    weights = {name: torch.tensor(value) for name, value in dictionary.weights.items()}
    return {"log": dictionary.to_frame(), "notes": dictionary.notes, **weights}


def planted_rows():
    rows = planted(rows=300)[0]
    rows[::37] *= 100
    return rows


def resumable(folder):
    model = tiny.model("llama")
    return {
        "disk": lambda: contents(wb.cache(model, ROWS, sites=[SITE, NEURONS], path=folder / "store")),
        "gates": lambda: (
            wb.probe_gates(model, ROWS, against=ROWS[:7], checkpoint=folder / "gates", **GATES).tables
        ),
        "topk": lambda: trained(planted_rows(), checkpoint=folder / "sae"),
    }


def everything(folder):
    model = tiny.model("llama")
    with small_steps() as stack:
        made, written = spied(stack, capture, "_shard"), spied(stack, shards, "write_shard")
        found = {name: work() for name, work in resumable(folder).items()}
        found["made"], found["written"] = len(made), len(written)
        found["memory"] = contents(wb.cache(model, ROWS, sites=SITE, dtype="bfloat16"))
        found["one shard"] = contents(
            wb.open_store(wb.cache(model, ROWS[:2], sites=SITE).save(folder / "copy"))
        )
        with wb.zero_ablate(model, "blocks.0.hook_mlp_out"):
            found["hooked"] = contents(wb.cache(model, ROWS, sites=SITE))
        found["no sample"] = wb.decompose_gates(tiny.model(), ROWS[:2], skip=2, sample_tokens=0).tables
        for architecture in ARCHITECTURES[1:]:
            found[architecture] = trained(planted_rows(), architecture=architecture)
        for architecture in ("topk", "batchtopk", "relu"):
            found[f"idle {architecture}"] = trained(planted_rows(), architecture=architecture, batch_size=2)
        found["from a store"] = trained(folder / "store", site=SITE)
        found["from a model"] = trained(model, ROWS, site=SITE)
        found["sweep"] = wb.sweep_positions(model, tiny.PAIRS).to_frame()
        found["idle sweep"] = wb.sweep_heads(model, tiny.PAIRS[:2]).to_frame()
        study = wb.study_sae(model, ROWS, pairs=tiny.PAIRS, latents=48, batch_size=50, steps=6, n_atoms=2)
        found["study"] = {"evaluation": study.evaluation.to_frame(), "doses": study.doses.to_frame()}
    return found


def assert_same(found, expected):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for name in expected:
            assert_same(found[name], expected[name])
    elif isinstance(expected, pd.DataFrame):
        pd.testing.assert_frame_equal(found, expected, rtol=1e-3, atol=1e-4)
    elif isinstance(expected, tuple):
        assert found == expected
    else:
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4 * float(abs(expected).max()))


@pytest.fixture(scope="module")
def one(tmp_path_factory):
    return everything(tmp_path_factory.mktemp("one"))


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    return processes.run(everything, 3, tmp_path_factory.mktemp("three"))


@pytest.mark.parametrize(
    "name",
    [
        *("disk", "memory", "one shard", "hooked", "gates", "no sample", "sweep", "idle sweep", "study"),
        *(*ARCHITECTURES, "idle topk", "idle batchtopk", "idle relu", "from a store", "from a model"),
    ],
)
def test_every_rank_gets_the_one_process_result(one, three, name):
    for found in three:
        assert_same(found[name], one[name])


def test_the_ranks_share_the_shards_and_one_writes(one, three):
    assert one["made"] == one["written"] == 8
    assert [found["made"] for found in three] == [3, 3, 2]
    assert [found["written"] for found in three] == [8, 0, 0]
    assert "left out" in one["topk"]["notes"][0]
    assert one["topk"]["log"]["dead"].max() > 0


STEPS = {
    "disk": (capture, "_shard", 2),
    "gates": (survey.Survey, "_measure", 4),
    "topk": (learners.Learner, "step", 9),
}


def run_steps(folder, name, killed):
    owner, step, last = STEPS[name]
    with small_steps() as stack:
        calls = spied(stack, owner, step, last if killed else None)
        return resumable(folder)[name](), len(calls)


@pytest.mark.parametrize("name", STEPS)
def test_a_killed_job_fails_and_resumes_on_another_number_of_ranks(one, name, tmp_path):
    first, second = processes.launch(run_steps, 2, tmp_path / "killed", name, True)
    assert (first.status, second.status) == (1, -signal.SIGKILL)
    assert first.error.startswith("WorkbenchError: Another rank ended")
    if name == "disk":
        with pytest.raises(wb.WorkbenchError, match="lacks 4 of 8 shards"):
            wb.open_store(tmp_path / "killed" / "store")
    resumed = processes.run(run_steps, 3, tmp_path / "killed", name, False)
    for found, _ in resumed:
        assert_same(found, one[name])
    steps = [count for _, count in resumed]
    if name == "gates":
        assert sum(steps) <= run_steps(tmp_path / "fresh", name, False)[1] - 4
    else:
        assert steps == {"disk": [2, 1, 1], "topk": [4, 4, 4]}[name]


def on_own_gpu():
    return trained(planted_rows(), device="cuda", autocast=False), str(ranks.device())


@pytest.mark.cuda
def test_ranks_on_gpus_train_the_same_sae():
    """With two GPUs the gradients go through NCCL, and with one through gloo."""
    found = processes.run(on_own_gpu, 2, environment={"NCCL_SOCKET_IFNAME": "lo"})
    assert len({device for _, device in found}) == min(2, torch.cuda.device_count())
    for weights, _ in found:
        assert_same(weights, on_own_gpu()[0])


def different_jobs(folder):
    model, rank, errors = tiny.model("llama"), ranks.rank(), []

    def edited():
        with wb.zero_ablate(model, "blocks.0.attn.hook_z", heads=rank):
            wb.cache(model, ROWS, sites=SITE)

    def hooked():
        with model.bridge.hooks(fwd_hooks=[("blocks.0.hook_mlp_out", lambda x, hook: rank * x)]):
            wb.cache(model, ROWS, sites=SITE)

    for work in (
        lambda: wb.cache(model, ROWS[rank::2], sites=SITE),
        lambda: wb.cache(model, ROWS, sites=SITE, path=folder / str(rank)),
        lambda: wb.decompose_gates(model, ROWS, skip=2 + rank),
        lambda: wb.train_sae(planted_rows(), seed=rank),
        edited,
        hooked,
    ):
        with pytest.raises(wb.WorkbenchError, match=r"wb\.alone") as error:
            work()
        errors.append(str(error.value))
    with wb.alone():
        return errors, len(wb.cache(model, ROWS[rank::2], sites=SITE, path=folder / str(rank)))


def test_different_jobs_are_refused_unless_each_rank_works_alone(tmp_path):
    for rank, (errors, rows) in enumerate(processes.run(different_jobs, 2, tmp_path)):
        causes = ["differ in data", "differ in path", "differ in skip", "differ in seed", "edits", "hooks"]
        assert all(cause in error for cause, error in zip(causes, errors, strict=True))
        assert rows == len(wb.open_store(tmp_path / str(rank))) == sum(len(row) - 1 for row in ROWS[rank::2])
