"""A run that is stopped, by the user, a NaN or a full disk, loses nothing."""

import errno
import itertools

import numpy as np
import pytest
import torch
from filelock import FileLock
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.sae.planted import interrupted, planted
from workbench.options import ARCHITECTURES
from workbench.sae import train as checkpoints
from workbench.sae.feeds import TensorFeed

H = planted(rows=300)[0]


def train(folder=None, rows=H, **options):
    defaults = {"latents": 64, "batch_size": 64, "steps": 60, "checkpoint_every": 4, "dead_after": 1}
    return wb.train_sae(rows, checkpoint=folder, **(defaults | options))


def assert_same(found, expected):
    assert found.weights.keys() == expected.weights.keys()
    for name, weight in expected.weights.items():
        np.testing.assert_array_equal(found.weights[name], weight)
    assert found.to_frame().equals(expected.to_frame())


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_resumed_run_equals_an_unbroken_one(architecture, tmp_path):
    unbroken = train(architecture=architecture)
    for stop in (5, 34):  # within the penalty's warm-up, and after several passes over the data
        with interrupted(stop):
            train(tmp_path, architecture=architecture)
    with interrupted(None) as taken:
        assert_same(train(tmp_path, architecture=architecture), unbroken)
        assert taken == list(range(32, 60))
        assert_same(
            train(tmp_path, architecture=architecture), unbroken
        )  # a finished run is not scaled twice
        assert len(taken) == 28


def test_a_checkpoint_rebuilds_raw_activations(tmp_path):
    options = {"batch_size": 300, "steps": 60}
    with interrupted(41):
        train(tmp_path, **options)
    error = (wb.load_sae(tmp_path).reconstruct(H) - H).square().mean() / H.var(0, correction=0).mean()
    assert error == pytest.approx(train(**options).to_frame()["unexplained"][40], rel=1e-3)


@pytest.mark.parametrize("architecture", ["topk", "relu"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_nan_stops_the_run_and_keeps_the_last_good_checkpoint(architecture, bad, tmp_path, monkeypatch):
    batches = TensorFeed.batches

    def poisoned(self, *arguments):
        for step, batch in enumerate(batches(self, *arguments), 1):
            if step == 14:
                batch[3, 3] = bad
            yield batch

    with monkeypatch.context() as patch:
        patch.setattr(TensorFeed, "batches", poisoned)
        with pytest.raises(wb.WorkbenchError, match=r"at step 14\..*checkpoint of step 12 is kept"):
            train(tmp_path, architecture=architecture)
    assert wb.load_sae(tmp_path).reconstruct(H).isfinite().all()
    assert_same(train(tmp_path, architecture=architecture), train(architecture=architecture))


def test_a_full_disk_keeps_the_last_checkpoint(tmp_path, monkeypatch):
    with interrupted(9):
        train(tmp_path)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", full)
        with pytest.raises(wb.WorkbenchError, match="No space left"):
            train(tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_another_run_is_never_resumed_or_overwritten(tmp_path, monkeypatch):
    folder = tmp_path / "run"
    saved = train(folder, steps=4).save(tmp_path / "saved")
    with pytest.raises(wb.WorkbenchError, match="steps was 4 and is 8"):
        train(folder, steps=8)
    with pytest.raises(wb.WorkbenchError, match="data was"):
        train(folder, H + 1, steps=4)
    with pytest.raises(wb.WorkbenchError, match="no checkpoint"):
        train(saved, steps=4)
    with FileLock(folder / ".lock"), pytest.raises(wb.WorkbenchError, match="Another run is using"):
        train(folder, steps=4)
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "FORMAT", 0)
        with pytest.raises(wb.WorkbenchError, match="newer"):
            train(folder, steps=4)
    state = folder / checkpoints.STATE
    state.write_bytes(state.read_bytes()[:-9])
    with pytest.raises(wb.WorkbenchError, match="damaged"):
        train(folder, steps=4)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(rows=st.integers(2, 30), size=st.integers(1, 40), start=st.integers(0, 9))
def test_a_feed_starts_anywhere_and_uses_each_row_once_a_pass(rows, size, start):
    feed = TensorFeed(torch.arange(rows).float()[:, None], None)
    whole = torch.stack(list(itertools.islice(feed.batches(size, 0, 0), 40)))
    assert torch.equal(next(feed.batches(size, 0, start)), whole[start])
    assert whole.flatten()[:rows].sort().values.tolist() == list(range(rows))


def test_a_config_of_the_users_is_not_overwritten(tmp_path):
    (tmp_path / "cfg.json").write_text("mine")
    with pytest.raises(wb.WorkbenchError, match="no checkpoint"):
        wb.train_sae(torch.eye(8), steps=1, batch_size=4, checkpoint=tmp_path)
    assert (tmp_path / "cfg.json").read_text() == "mine"


@pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")
def test_a_checkpoint_is_not_read_under_a_hook_or_at_another_precision(tmp_path):
    from tests import tiny

    model = tiny.fresh_model()
    options = {"site": "blocks.1.hook_resid_pre", "latents": 16, "k": 2, "steps": 3, "batch_size": 32}
    options |= {"max_tokens": 300, "checkpoint": tmp_path / "progress"}
    plain = wb.train_sae(model, **options)
    with model.bridge.hooks(fwd_hooks=[("blocks.0.hook_mlp_out", lambda x, hook: 0 * x)]):
        with pytest.raises(wb.WorkbenchError, match="Leave out checkpoint="):
            wb.train_sae(model, **options)
        hooked = wb.train_sae(model, **options | {"checkpoint": None})
    assert hooked.digest != plain.digest == wb.train_sae(model, **options).digest
    assert "had a hook" in hooked.summary()
    with pytest.raises(wb.WorkbenchError, match="autocast"):
        wb.train_sae(model, autocast=True, **options)
