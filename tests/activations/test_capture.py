import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import workbench as wb
from tests import tiny
from workbench.activations import capture, shards
from workbench.models.hooks import has_hooks, hooked, read_sites

SITE = "blocks.1.hook_resid_pre"
WORDS = tiny.WORDS.split()
TEXTS = [" ".join(WORDS[start : start + 2 + start * 7 % 23]) for start in range(24)]
FIXTURE = Path(__file__).parents[1] / "fixtures" / "store-v1"


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(capture, "SHARD_TOKENS", 60)


def contents(path):
    return {file.name: file.read_bytes() for file in path.iterdir() if file.name != ".store.lock"}


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_rows_equal_the_hidden_states_of_each_text_alone_in_transformers(family):
    model, plain = tiny.model(family), tiny.hf_model(family)
    store = wb.cache(model, TEXTS, sites=SITE)
    prompts = [model.encode(text) for text in TEXTS]
    with torch.no_grad():
        states = [plain(torch.tensor([ids]), output_hidden_states=True).hidden_states[1] for ids in prompts]
    torch.testing.assert_close(store[SITE], torch.cat([x[0, 1:] for x in states]), atol=1e-4, rtol=1e-4)
    expected = [[n, n, at, ids[at]] for n, ids in enumerate(prompts) for at in range(1, len(ids))]
    assert store.index().to_numpy().tolist() == expected
    assert [store.window(n) for n in range(len(TEXTS))] == prompts


def test_every_site_is_the_same_on_disk_in_memory_and_at_any_batch_size(tmp_path):
    model = tiny.model("qwen3")
    memory = wb.cache(model, TEXTS[:8], sites="blocks.1.*", batch_tokens=1)
    wb.cache(model, TEXTS[:8], sites="blocks.1.*", path=tmp_path / "acts")
    disk, ids = wb.open_store(tmp_path / "acts"), model.encode(TEXTS[1])
    alone, rows = read_sites(model, [ids], "blocks.1.*"), disk.index()["document"] == 1
    for site in disk.sites:
        torch.testing.assert_close(disk[site], memory[site], atol=1e-4, rtol=1e-4)
        found, width = disk.take(rows, site), alone[site].shape[-1]
        torch.testing.assert_close(found[..., :width], alone[site][0, 1:], atol=1e-4, rtol=1e-4)
        assert not found[..., width:].any()
    assert wb.load_result(tmp_path / "acts").rows == len(disk)
    assert not disk["blocks.1.hook_mlp_out"].requires_grad


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_other_precisions_stay_close_to_float32_and_are_reused(dtype, tmp_path):
    expected = wb.cache(tiny.model("llama"), TEXTS[:4], sites=SITE)[SITE]
    for _ in range(2):
        found = wb.cache(tiny.model("llama", dtype), TEXTS[:4], sites=SITE, path=tmp_path)[SITE]
    assert found.dtype == getattr(torch, dtype)
    assert (found - expected).norm() < 0.05 * expected.norm()


def test_no_row_is_padding_or_a_bos_wherever_it_stands():
    rows = [[0, 5, 0, 6, 7], [0, 8], [9, 10, 11]]
    store = wb.cache(tiny.model(), rows, sites=SITE)
    assert store.index()["token"].tolist() == [5, 6, 7, 8, 10, 11]
    left = {
        "input_ids": [[0] * (5 - len(row)) + row for row in rows],
        "attention_mask": [[0] * (5 - len(row)) + [1] * len(row) for row in rows],
    }
    assert torch.equal(wb.cache(tiny.model(), left, sites=SITE)[SITE], store[SITE])
    assert len(wb.cache(tiny.model(), rows, sites=SITE, skip=0)) == 10


def test_chosen_positions():
    rows = [[0, 5, 6, 7], [0, 8], [0, 10, 11]]
    store = wb.cache(tiny.model(), rows, sites=SITE, positions=[2, -1])
    assert store.index()["token"].tolist() == [6, 7, 8, 11]
    assert torch.allclose(store[SITE], wb.cache(tiny.model(), rows, sites=SITE)[SITE][[1, 2, 3, 5]])
    with pytest.raises(wb.WorkbenchError, match="leaves no token"):
        wb.cache(tiny.model(), rows, sites=SITE, positions=9)
    with pytest.raises(wb.WorkbenchError, match="would be cut into windows"):
        wb.cache(tiny.model(), ["the " * 100], sites=SITE, positions=-1)


def test_an_intervention_is_captured_at_each_rows_own_end_and_a_hook_is_never_reused(tmp_path):
    model, rows = tiny.model(), [list(range(1, 21)), list(range(1, 20))]
    with wb.zero_ablate(model, SITE, positions=-1):
        store = wb.cache(model, rows, sites=SITE, path=tmp_path / "acts")
    assert store.index(store.norms() == 0)["position"].tolist() == [19, 18]
    assert "zero ablation" in store.summary()
    with pytest.raises(wb.WorkbenchError, match="edits"):
        wb.cache(model, rows, sites=SITE, path=tmp_path / "acts")
    with model.bridge.hooks(fwd_hooks=[(SITE, lambda x, hook: 2 * x)]):
        assert "Hooks were on" in wb.cache(model, rows, sites=SITE, path=tmp_path / "hooked").summary()
        with pytest.raises(wb.WorkbenchError, match="hooks on the model"):
            wb.cache(model, rows, sites=SITE, path=tmp_path / "hooked")


def test_a_plain_module_is_cached_by_path_and_left_as_it_was():
    torch.manual_seed(0)
    net = torch.nn.Sequential(
        torch.nn.Linear(2, 5), torch.nn.BatchNorm1d(5), torch.nn.Dropout(0.5), torch.nn.ReLU(inplace=True)
    )
    x = torch.randn(150, 2)
    store = wb.cache(net, x, sites=["2", "3"])
    assert net.training
    assert not net[1].running_mean.any()
    assert not has_hooks(net)
    torch.testing.assert_close(store["2"], net.eval()[:3](x))
    assert store.index()["document"].tolist() == list(range(150))
    with pytest.raises(wb.WorkbenchError, match="several times"):
        wb.cache(torch.nn.Sequential(net[3], net[0], net[3]), x, sites="0")


def test_a_plain_transformers_model_takes_text_with_its_tokenizer():
    store = wb.cache(tiny.hf_model(), TEXTS, sites="transformer.h.0", tokenizer=tiny.tokenizer())
    expected = wb.cache(tiny.model(), TEXTS, sites=SITE)[SITE]
    torch.testing.assert_close(store["transformer.h.0"], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_store_answers_to_the_names_that_it_was_asked_for(family, tmp_path):
    model, module = tiny.model(family), {"gpt2": "transformer.h.0", "llama": "model.layers.0"}[family]
    whole = wb.cache(model, TEXTS, sites=[SITE, "blocks.1.attn.hook_z", "blocks.0.hook_mlp_out"])
    wb.cache(model, TEXTS, sites=[module, "a1.h2", "hook_embed"], path=tmp_path / "store")
    store = wb.open_store(tmp_path / "store")
    torch.testing.assert_close(store[module], whole[SITE])
    torch.testing.assert_close(store["a1.h2"], whole["blocks.1.attn.hook_z"][:, 2])
    torch.testing.assert_close(wb.cache(model, TEXTS, sites=["a1.h2", "a1.h0"])["a1.h2"], store["a1.h2"])
    torch.testing.assert_close(whole["m0"], whole["blocks.0.hook_mlp_out"])
    tokens = torch.tensor(store.index()["token"].to_numpy())
    torch.testing.assert_close(store["hook_embed"], tiny.hf_model(family).get_input_embeddings()(tokens))


def test_the_default_text_is_labelled_model_written():
    assert "model-written" in wb.cache(tiny.model(), sites=SITE, max_tokens=100).notes[0]


KILLED = """
import os, signal, sys
from pathlib import Path
import safetensors.torch
import workbench as wb
from tests import tiny
from tests.activations.test_capture import SITE, TEXTS
from workbench.activations import capture

capture.SHARD_TOKENS, save = 60, safetensors.torch.save_file

def die_inside_the_third_shard(tensors, path, metadata):
    save(tensors, path, metadata)
    if "shard-000002" in path.name:
        os.truncate(path, 1000)
        os.kill(os.getpid(), signal.SIGKILL)

safetensors.torch.save_file = die_inside_the_third_shard
wb.cache(tiny.model(), TEXTS, sites=SITE, path=sys.argv[1])
"""


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_killed_process_resumes_to_the_same_bytes(tmp_path):
    broken, whole = tmp_path / "broken", tmp_path / "whole"
    child = subprocess.run([sys.executable, "-c", KILLED, broken], cwd=Path(__file__).parents[2])
    assert child.returncode == -signal.SIGKILL
    done = {path: path.stat().st_mtime_ns for path in broken.glob("shard-*")}
    assert len(done) == 2
    with pytest.raises(wb.WorkbenchError, match=r"unfinished.*shard-000002"):
        wb.open_store(broken)
    for path in (broken, whole):
        wb.cache(tiny.model(), TEXTS, sites=SITE, path=path)
    assert len(list(whole.glob("shard-*"))) > 4
    assert contents(broken) == contents(whole)
    assert done == {path: path.stat().st_mtime_ns for path in done}


@pytest.fixture
def saved(tmp_path):
    return wb.cache(tiny.model(), TEXTS, sites=SITE, path=tmp_path / "acts").path


def test_a_finished_store_is_reused_without_running_the_text(saved, monkeypatch):
    monkeypatch.setattr(capture, "_shard", None)
    assert torch.equal(
        wb.cache(tiny.model(), TEXTS, sites=SITE, path=saved)[SITE], wb.open_store(saved)[SITE]
    )


def test_a_store_of_another_job_is_refused_and_kept(saved):
    nudged, revised, before = tiny.fresh_model(), tiny.fresh_model(), contents(saved)
    nudged.anatomy.blocks[0].mlp.down.weight[3, 4] += 1e-3
    revised.revision = "step1000"
    for change, reason in [
        ({"model": nudged}, "the weights"),
        ({"model": revised}, "revision"),
        ({"model": tiny.fresh_model(layer_norm_epsilon=0.1)}, "configuration"),
        ({"texts": [*TEXTS[:-1], "the king"]}, "the text"),
        ({"bos": False}, "the text"),
        ({"context": 8}, "the text"),
        ({"skip": 2}, r"skip \(1, now 2\)"),
        ({"positions": -1}, "positions"),
        ({"dtype": "bfloat16"}, "dtype"),
        ({"sites": "blocks.0.hook_mlp_out"}, "sites"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=f"differs in.*{reason}"):
            wb.cache(**{"model": tiny.model(), "texts": TEXTS, "sites": SITE, "path": saved} | change)
    assert contents(saved) == before


def test_a_store_is_refused_when_only_the_modules_code_has_changed(tmp_path):
    net, x = torch.nn.Sequential(torch.nn.Identity()), torch.ones(3, 2)
    wb.cache(net, x, sites="0", path=tmp_path / "acts")
    net[0].forward = torch.sin
    with pytest.raises(wb.WorkbenchError, match="now gives other values"):
        wb.cache(net, x, sites="0", path=tmp_path / "acts")


def test_overwriting_replaces_only_the_stores_own_files(saved, tmp_path):
    (saved / "notes.txt").write_text("mine")
    old = wb.open_store(saved)
    store = wb.cache(tiny.model(), TEXTS[:2], sites=SITE, path=saved, overwrite=True, dtype="bfloat16")
    assert len(list(saved.glob("shard-*"))) == 1
    assert store[SITE].dtype == torch.bfloat16
    assert (saved / "notes.txt").read_text() == "mine"
    with pytest.raises(wb.WorkbenchError, match="another store"):
        old[SITE]
    with pytest.raises(wb.WorkbenchError, match="not a store"):
        wb.cache(tiny.model(), TEXTS, sites=SITE, path=tmp_path, overwrite=True)


@pytest.mark.parametrize("damage", ["flipped", "cut", "swapped"])
def test_a_damaged_shard_is_named_and_made_again(saved, damage):
    before, shard = contents(saved), shards.shard_path(saved, 1)
    data, middle = before[shard.name], len(before[shard.name]) * 2 // 3
    flipped = data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]
    shard.write_bytes(
        {"flipped": flipped, "cut": data[:middle], "swapped": before["shard-000000.safetensors"]}[damage]
    )
    with pytest.raises(wb.WorkbenchError, match=shard.name):
        wb.open_store(saved).statistics()
    with pytest.warns(wb.WorkbenchWarning, match=shard.name):
        wb.cache(tiny.model(), TEXTS, sites=SITE, path=saved)
    assert contents(saved) == before


def test_two_runs_cannot_write_one_folder(tmp_path):
    with shards.locked(tmp_path / "acts"), pytest.raises(wb.WorkbenchError, match="Another run"):
        wb.cache(tiny.model(), TEXTS, sites=SITE, path=tmp_path / "acts")


def test_an_endless_text_is_refused_before_it_runs(tmp_path, monkeypatch):
    monkeypatch.setattr("workbench.runtime.memory.free_memory", lambda *_: 10**6)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**6))
    monkeypatch.setattr(capture.Capture, "run", None)
    with pytest.raises(wb.WorkbenchError, match=r"MB of memory, and 1 MB is free\. Pass path="):
        wb.cache(tiny.model(), iter(lambda: TEXTS[3], None), sites="*")
    with pytest.raises(wb.WorkbenchError, match="and 1 MB is free"):
        wb.cache(tiny.model(), iter(lambda: TEXTS[3], None), sites="*", path=tmp_path / "acts")
    assert not (tmp_path / "acts").exists()


def test_a_value_too_large_for_the_stored_precision_is_an_error():
    model = tiny.model()
    with hooked(model, SITE, lambda x: x * 1e6), pytest.raises(wb.WorkbenchError, match="Use float32"):
        wb.cache(model, TEXTS, sites=SITE, dtype="float16")


def test_a_store_in_memory_saves_as_one_made_on_disk(saved, tmp_path):
    assert contents(wb.cache(tiny.model(), TEXTS, sites=SITE).save(tmp_path / "copy")) == contents(saved)


def test_a_version_1_store_opens_and_a_newer_or_edited_one_does_not(tmp_path):
    store = wb.open_store(FIXTURE)
    assert store["0"].tolist() == [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]
    assert wb.load_result(FIXTURE).rows == 3
    copy = store.save(tmp_path / "copy")
    manifest = json.loads((copy / "store.json").read_text())
    for change, reason in [({"version": 2}, "Upgrade"), ({"store": {}}, "damaged")]:
        (copy / "store.json").write_text(json.dumps(manifest | change))
        with pytest.raises(wb.WorkbenchError, match=reason):
            wb.open_store(copy)


@pytest.mark.real
def test_gpt2_agrees_with_run_with_cache_and_its_first_position_is_an_outlier(real_model):
    model, site, text = (
        real_model(),
        "blocks.6.hook_resid_pre",
        "The river rose all night, and the town slept.",
    )
    _, peer = model.bridge.run_with_cache(torch.tensor([model.encode(text)]), names_filter=site)
    torch.testing.assert_close(
        wb.cache(model, text, sites=site)[site], peer[site][0, 1:], atol=1e-3, rtol=1e-4
    )
    with pytest.warns(wb.WorkbenchWarning, match="times the median"):
        assert np.flatnonzero(wb.cache(model, text, sites=site, skip=0).outliers()).tolist() == [0]


@pytest.mark.cuda
@pytest.mark.parametrize("sites", ["blocks.*.hook_mlp_out", "blocks.1.attn.*"])
def test_cuda_gives_the_cpus_store(sites):
    cpu, cuda = (
        wb.cache(tiny.model("llama", device=device), TEXTS, sites=sites) for device in ("cpu", "cuda")
    )
    assert cpu.key == cuda.key
    for site in cpu.sites:
        torch.testing.assert_close(cuda[site], cpu[site], atol=1e-3, rtol=1e-3)


def test_a_document_cut_short_by_max_tokens_gives_no_last_token():
    rows = [[0, 5, 6, 7], [0, 8, 9, 10]]

    def last(most):
        return wb.cache(tiny.model(), rows, sites=SITE, positions=-1, max_tokens=most).index()["token"]

    assert last(6).tolist() == [7]
    assert last(8).tolist() == [7, 10]
    with pytest.raises(wb.WorkbenchError, match="Raise max_tokens"):
        last(3)


def test_pairs_stand_for_their_clean_prompts():
    model, site, clean = tiny.model(), "blocks.0.hook_mlp_out", [pair[0] for pair in tiny.PAIRS]
    expected, ids = wb.cache(model, clean, sites=site)[site], model.encode(clean[0])
    assert expected.any()
    with wb.mean_ablate(model, site, clean):
        ablated = model(ids)
    for pairs in (tiny.PAIRS, wb.read_pairs(tiny.PAIRS)):
        assert torch.equal(wb.cache(model, pairs, sites=site)[site], expected)
        with wb.mean_ablate(model, site, pairs):
            assert torch.equal(model(ids), ablated)
