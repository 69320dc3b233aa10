"""Activations, gates and atoms on a model that is spread over two GPUs, in bfloat16, and short of memory.

Each GPU test runs on simulated devices everywhere, and on real ones where there are some.
"""

import functools
import warnings
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch

import workbench as wb
from tests import gpus, tiny
from tests.runtime.test_shared_text import ROWS, assert_same
from tests.sae.planted import planted
from workbench.activations import sweeps
from workbench.gates import survey
from workbench.models import predict
from workbench.models import predict as sizing
from workbench.models.hooks import read_sites
from workbench.models.sites import resolve_sites
from workbench.sae import runs
from workbench.sae.learners import TopKLearner, TrainSettings
from workbench.sae.topk import SparseTopK

pytestmark = pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")
SITE, TEXT = "blocks.1.hook_resid_pre", ROWS[:6]
SAE = {"latents": 48, "k": 4, "batch_size": 64, "steps": 8, "dead_after": 8}


@pytest.fixture(autouse=True)
def _pinning(monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)


def spread(family="llama"):
    return wb.load_model(tiny.hf_model(family), tokenizer=tiny.tokenizer(), device_map="auto")


@functools.cache
def dictionary(family="llama", site=SITE):
    return wb.train_sae(tiny.model(family), TEXT, site=site, **SAE)


def edited(model):
    with (
        wb.mean_ablate(model, "blocks.1.hook_mlp_out", TEXT),
        wb.patch(model, "blocks.1.attn.hook_z", TEXT[1], positions=[2], heads=1),
        wb.project_out(model, SITE, torch.ones(32)),
        wb.edit_atoms(model, dictionary(), atoms=[0, 1], add=1),
    ):
        return wb.cache(model, TEXT, sites="blocks.1.hook_resid_post")["blocks.1.hook_resid_post"]


def cached(model, sites=("blocks.*.hook_mlp_out", "ln_final.hook_out"), **options):
    store = wb.cache(model, TEXT, sites=sites, **options)
    return {site: store[site] for site in store.sites}


ANALYSES = {
    "cache": cached,
    "patterns": lambda model: cached(model, "blocks.*.attn.hook_pattern"),
    "edits": edited,
    "sweep": lambda model: wb.sweep_positions(model, tiny.PAIRS[:3]).to_frame(),
    "explanation": lambda model: (
        wb.explain(model, tiny.PAIRS, nodes=["input", "a0.h1", "m0", "a1.h2", "m1"]).tests
    ),
    "lens": lambda model: wb.logit_lens(model, tiny.PAIRS).to_frame(),
    "lens of a prompt": lambda model: wb.logit_lens(model, "The nurse said").to_frame(),
    "tokens": lambda model: wb.attribute_tokens(model, tiny.PAIRS[:2]).to_frame(),
    "gates": lambda model: wb.probe_gates(model, TEXT, skip=2, sample_tokens=50, drop_outliers=True).tables,
    "training": lambda model: wb.train_sae(model, TEXT, site=SITE, autocast=False, **SAE).to_frame(),
    "evaluation": lambda model: wb.evaluate_sae(model, dictionary(), TEXT).to_frame(),
    "ranking": lambda model: (
        wb.rank_atoms(model, dictionary(), tiny.PAIRS, replacement="counterfactual")
        .to_frame()
        .sort_values("atom")
    ).reset_index(drop=True),
    "ablation": lambda model: wb.ablate_atoms(
        model, dictionary(), tiny.PAIRS, atoms=[3], controls=1
    ).to_frame()[["effect", "random", "pca"]],
    "steering": lambda model: wb.dose_atoms(
        model, dictionary(), tiny.PAIRS, atoms=3, mode="steer", doses=[1], controls=1
    ).to_frame(),
    "cards": lambda model: wb.atom_cards(model, dictionary(), TEXT, atoms=3).to_frame(),
    "stored cards": lambda model: wb.atom_cards(
        model, dictionary(), wb.cache(model, TEXT, sites=SITE), atoms=3
    ).to_frame(),
    "alignment": lambda model: wb.align_atoms(model, dictionary(), TEXT, concepts={"odd": len}).to_frame(),
    "footprints": lambda model: wb.atom_footprints(
        model, dictionary(), TEXT, atoms=[3], controls=1, baselines={}
    ).to_frame(),
}


@functools.cache
def on_the_cpu(name):
    dictionary()
    return ANALYSES[name](tiny.model("llama"))


@pytest.mark.parametrize("kind", gpus.KINDS)
def test_every_analysis_follows_a_spread_model(kind):
    expected = {name: on_the_cpu(name) for name in ANALYSES}
    with gpus.devices(kind, 2):
        model = spread()
        assert model.anatomy.blocks[1].device != model.device
        found = {name: analysis(model) for name, analysis in ANALYSES.items()}
    for name in ANALYSES:
        assert_same(found[name], expected[name])


def test_the_host_waits_no_more_often_for_more_batches(monkeypatch):
    def waits(tokens):
        monkeypatch.setattr(sizing, "GPU_TOKENS", tokens)
        simulation.waits.clear()
        wb.cache(model, TEXT, sites=SITE)
        wb.decompose_gates(model, TEXT, layers=1, skip=2, sample_tokens=90)
        wb.sweep_heads(model, tiny.PAIRS[:2])
        wb.evaluate_sae(model, dictionary(), TEXT)
        wb.rank_atoms(model, dictionary(), tiny.PAIRS)
        return dict(simulation.waits)

    dictionary()
    with gpus.simulated(2) as simulation:
        model = spread()
        waits(1000)  # the dictionary goes to the device once
        assert waits(1) == waits(1000)


def test_the_topk_step_never_waits():
    def waits(steps):
        simulation.waits.clear()
        wb.train_sae(rows, device="cuda", autocast=False, **SAE | {"steps": steps, "dead_after": 400})
        return dict(simulation.waits)

    rows = planted(rows=300)[0]
    with gpus.simulated(1) as simulation:
        assert waits(12) == waits(2)


def learner(**options):
    sizes = {"width": 32, "latents": 96, "k": 3, "batch_size": 64, "steps": 60, "dead_after": 12}
    fixed = {"sparsity": None, "lr": 0.01, "normalize": "scale", "outlier_ratio": None, "seed": 0}
    made = TopKLearner(TrainSettings(architecture="topk", **sizes, **fixed), torch.device("cpu"), **options)
    made.module.b_enc[:30] = -torch.linspace(0.5, 2, 30)
    return made


def test_foreseeing_the_dead_and_masking_rows_change_no_step():
    plain, ahead, generator = learner(), learner(), torch.Generator().manual_seed(0)
    ahead.foresight, dead = 7, set()
    for step in range(40):
        batch = torch.randn(64, 32, generator=generator)
        kept = torch.rand(64, generator=generator) < (0 if step == 20 else 0.8)
        found = ahead.step(batch * kept[:, None], step, kept)
        if kept.any():
            torch.testing.assert_close(found, plain.step(batch[kept], step), rtol=1e-4, atol=1e-4)
        dead.add(int(found[3]))
    assert len(dead) > 3
    assert max(dead) > 16  # more than the auxiliary loss uses in a row
    torch.testing.assert_close(ahead.module.state_dict(), plain.module.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("architecture", ["topk", "relu"])
def test_autocast_trains_as_float32_does(architecture, device):
    options = {"architecture": architecture, "latents": 96, "batch_size": 128, "steps": 60, "device": device}
    full, narrow = (wb.train_sae(planted(rows=999)[0], autocast=on, **options) for on in (False, True))
    losses = [found.to_frame()["loss"].to_numpy() for found in (full, narrow)]
    assert 0 < np.abs(losses[1] / losses[0] - 1).mean() < 0.02
    assert losses[1][-1] < 0.8 * losses[1].max()
    assert narrow.weights["W_dec"].dtype == np.float32
    assert narrow.provenance["options"]["autocast"] is True


def test_autocast_gradients_are_near_those_of_float32():
    sae, x, gradients = learner().module, torch.randn(512, 32, generator=torch.Generator().manual_seed(0)), []
    for autocast in (False, True):
        sae.backward(x, torch.arange(20), autocast=autocast)
        gradients.append([weight.grad for weight in sae.parameters()])
    for full, narrow in zip(*gradients, strict=True):
        assert narrow.dtype == torch.float32
        assert 0 < (narrow - full).norm() < 0.1 * full.norm()


def test_bfloat16_weights_give_nearly_the_float32_results():
    def measured(model):
        fitted = dictionary().for_model(model)
        gates = wb.decompose_gates(model, ROWS, skip=2, sample_tokens=0).tables["gates"]
        return [
            wb.cache(model, TEXT, sites=SITE)[SITE].float().numpy(),
            gates["resting"],
            gates["duty"],
            wb.sweep_heads(model, tiny.PAIRS).effects,
            wb.evaluate_sae(model, fitted, TEXT).to_frame().set_index("measure")["value"].filter(like="ce_s"),
            wb.rank_atoms(model, fitted, tiny.PAIRS).to_frame().sort_values("atom")["score"].to_numpy(),
        ]

    for full, narrow in zip(
        measured(tiny.model("llama")), measured(tiny.model("llama", "bfloat16")), strict=True
    ):
        assert 0 < np.linalg.norm(narrow - full) < 0.1 * np.linalg.norm(full)


def test_sums_over_many_bfloat16_tokens_do_not_stall():
    model, row = tiny.model("llama", "bfloat16"), ROWS[0]
    few, many = (
        wb.decompose_gates(model, [row] * count, skip=2, sample_tokens=0, batch_tokens=10**5).tables["gates"]
        for count in (2, 600)
    )
    columns = ["resting", "measured", "duty"]
    pd.testing.assert_frame_equal(many[columns], few[columns], atol=5e-3)


@pytest.mark.parametrize("name", ["cache", "gates", "sweep", "evaluation", "ranking", "cards", "steering"])
def test_an_overflow_is_an_error_that_names_the_precision(name):
    model = tiny.fresh_model("llama", "float16")
    model.anatomy.blocks[0].mlp.down.weight.mul_(1e5).clamp_(-6e4, 6e4)
    fitted = dictionary().for_model(model)
    with mock.patch(f"{__name__}.dictionary", return_value=fitted), pytest.raises(wb.WorkbenchError) as error:
        ANALYSES[name](model)
    assert "NaN or infinite" in str(error.value)
    assert "float32" in str(error.value)


@pytest.mark.parametrize(
    ("name", "owner", "function", "size"),
    [
        ("cache", predict, "activations", lambda batch, _: len(batch.ids)),
        ("gates", survey, "count_above", lambda values, *_: len(values)),
        ("sweep", sweeps, "run_prefix", lambda _, rows, __: len(rows)),
        ("evaluation", runs, "shifted", lambda _, x, *__: len(x)),
        ("ranking", runs, "shifted", lambda _, x, *__: len(x)),
        ("steering", runs, "shifted", lambda _, x, *__: len(x)),
        ("training", SparseTopK, "_encode", lambda _, rows, __: len(rows) / 20),
    ],
)
def test_a_batch_that_runs_out_of_memory_is_halved(name, owner, function, size, monkeypatch):
    expected, original = on_the_cpu(name), getattr(owner, function)

    def short(*arguments):
        if size(*arguments) > 1:
            raise torch.OutOfMemoryError("out of memory")
        return original(*arguments)

    monkeypatch.setattr(owner, function, short)
    monkeypatch.setattr("gc.collect", lambda: 0)
    with warnings.catch_warnings(record=True, action="always") as caught:
        found = ANALYSES[name](tiny.model("llama"))
    assert any("ran out of memory" in str(warning.message) for warning in caught)
    assert_same(found, expected)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_planned_shape_of_every_site_is_the_real_one(family):
    model = tiny.model(family)
    sites = resolve_sites(model, ["blocks.0.*", "ln_final.hook_out"])
    for site, x in zip(sites, read_sites(model, [[1, 2, 3]], sites).values(), strict=True):
        assert sizing.site_shape(model, site, 3) == x.shape[2:]
