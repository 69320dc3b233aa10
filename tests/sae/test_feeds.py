"""Training from a store, and from a model over a text."""

import itertools

import numpy as np
import pytest
import torch

import workbench as wb
from tests import tiny
from tests.sae.planted import interrupted
from tests.sae.text import SITE, sentences
from workbench.activations.reading import Capture
from workbench.sae import feeds

READING = {"context": None, "bos": True, "max_tokens": None}
OPTIONS = {"latents": 32, "k": 4, "steps": 24, "batch_size": 100, "checkpoint_every": 5}


@pytest.fixture
def small_buffers(monkeypatch):
    monkeypatch.setattr(feeds, "BUFFER_BYTES", 200 * 32 * 4)


def test_a_stream_gives_each_cached_row_once_a_pass_and_no_first_token(small_buffers):
    texts = [*sentences(), "The nurse<s> said that"]
    rows = wb.cache(tiny.model(), texts, sites=[SITE])[SITE]
    drawn = torch.cat(
        list(itertools.islice(feeds.open_feed(tiny.model(), texts, SITE, READING).batches(7, 0, 0), 300))
    )
    assert len(drawn) > len(rows) > 600
    torch.testing.assert_close(drawn[: len(rows)].sort(0).values, rows.sort(0).values, atol=1e-4, rtol=0)
    assert not torch.allclose(drawn[:7], rows[:7])


def test_a_text_that_fits_the_buffer_runs_once(monkeypatch):
    calls, run = [], Capture.run
    monkeypatch.setattr(Capture, "run", lambda *arguments: calls.append(1) or run(*arguments))
    wb.train_sae(tiny.model(), sentences(), site=SITE, **OPTIONS)
    assert len(calls) == 1


@pytest.mark.parametrize("kind", ["stream", "store"])
def test_a_resumed_run_equals_an_unbroken_one(kind, small_buffers, tmp_path):
    source = (tiny.model(), sentences())
    if kind == "store":
        source = (wb.cache(*source, sites=[SITE, "blocks.0.hook_mlp_out"], path=tmp_path / "acts").path,)
    with interrupted(17):
        wb.train_sae(*source, site=SITE, checkpoint=tmp_path / "run", **OPTIONS)
    resumed = wb.train_sae(*source, site=SITE, checkpoint=tmp_path / "run", **OPTIONS)
    assert resumed.digest == wb.train_sae(*source, site=SITE, **OPTIONS).digest
    assert resumed.sae.cfg.metadata.hook_name == SITE
    assert resumed.provenance["weights"] == tiny.model().identity["weights"]


def test_a_dictionary_applies_where_its_store_had_rows():
    model = tiny.model()
    found = wb.train_sae(wb.cache(model, sentences(), sites=[SITE], positions=-1), **OPTIONS)
    implicit, explicit = (
        wb.rank_atoms(model, found, tiny.PAIRS, positions=at).to_frame() for at in (None, -1)
    )
    assert implicit["score"][0] != 0
    np.testing.assert_array_equal(implicit, explicit)


def test_any_module_trains_on_its_inputs():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        net = torch.nn.Sequential(torch.nn.Linear(2, 12), torch.nn.Tanh(), torch.nn.Linear(12, 1))
        inputs = torch.randn(600, 2)
    found = wb.train_sae(net, inputs[:400], site="1", **(OPTIONS | {"steps": 200}))
    evaluation = wb.evaluate_sae(net, found, inputs[400:])
    h = net[:2](inputs[400:]).detach()
    errors = [
        (net[2](state) - net[2](h)).square().sum().item() for state in (found.reconstruct(h), h.mean(0))
    ]
    assert 0.9 < evaluation["output_recovered"].value == pytest.approx(1 - errors[0] / errors[1], abs=1e-5)
    net[0].weight.data += 1
    with pytest.raises(wb.WorkbenchError, match="other weights"):
        wb.evaluate_sae(net, found, inputs)


def test_a_source_that_cannot_work_is_refused():
    with pytest.raises(wb.WorkbenchError, match="Name the site"):
        wb.train_sae(tiny.model(), sentences())
    with pytest.raises(wb.WorkbenchError, match="go with a model"):
        wb.train_sae(torch.eye(4), sentences())
    with pytest.raises(wb.WorkbenchError, match="Cannot train on a list"):
        wb.train_sae(sentences())
