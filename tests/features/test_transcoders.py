"""Training transcoders, their measures against plain hooks, and the published layouts."""

from functools import cache
from unittest import mock

import numpy as np
import pytest
import torch
from sae_lens import SAE
from sae_lens.saes.sae import SAEMetadata
from sae_lens.saes.transcoder import JumpReLUSkipTranscoderConfig, TranscoderConfig
from safetensors.torch import save_file

import workbench as wb
from tests import tiny
from tests.bias.repair.samples import TEXT
from tests.features.samples import PROMPT, rewrite, tracer_folder, weights
from workbench.activations.reading import Capture
from workbench.features import training
from workbench.features.transcoding import attach
from workbench.options import TextOptions
from workbench.sae.topk import SparseTopK

SMALL = {"latents": 32, "k": 4, "batch_size": 64}
X = torch.randn(9, 32, generator=torch.Generator().manual_seed(0))


@cache
def trained():
    return wb.train_transcoders(tiny.model(), TEXT, steps=150, **SMALL)


def test_the_sparse_step_has_autograds_gradients_for_a_separate_target():
    module = SparseTopK(16, 40, 3, torch.Generator().manual_seed(0), transcodes=True)
    module.b_dec += X[0, :16]
    found = module.backward(X, torch.zeros(0, dtype=torch.long))
    encoder, decoder, b_enc, b_dec = own = [x.detach().requires_grad_() for x in module.parameters()]
    values, places = (X[:, :16] @ encoder.T + b_enc).topk(3)
    loss = ((values.relu()[..., None] * decoder[places]).sum(1) + b_dec - X[:, 16:]).square().sum(1).mean()
    assert found.error.item() == pytest.approx(loss.item())
    for weight, expected in zip(module.parameters(), torch.autograd.grad(loss, own), strict=True):
        torch.testing.assert_close(weight.grad, expected)


def test_the_measures_are_those_of_plain_hooks_on_windows_that_were_not_trained_on():
    model, found = tiny.model(), trained()
    capture, held_out = training.split_text(model, TEXT, TextOptions(), 2048, 0)
    assert not capture.counts[held_out].any()
    rows, losses = {0: [], 1: []}, []

    def estimate(layer, x):
        own = {name: torch.tensor(x) for name, x in found.weights[layer].items()}
        values, places = (x @ own["W_enc"].T + own["b_enc"]).topk(4)
        return (values.relu()[..., None] * own["W_dec"][places]).sum(-2) + own["b_dec"]

    for ids in (torch.tensor([capture.text.window(n)]) for n in held_out):
        seen, hooks, clean = {}, [], model.bridge.run_with_cache(ids)[1]
        for n in rows:
            wanted = clean[f"blocks.{n}.hook_mlp_out"][0, 1:]
            rows[n].append(torch.stack([wanted, estimate(n, clean[f"blocks.{n}.ln2.hook_out"][0, 1:])]))
            hooks.append((f"blocks.{n}.ln2.hook_out", lambda x, hook, seen=seen: seen.update(x=x)))
            hooks.append(
                (
                    f"blocks.{n}.hook_mlp_out",
                    lambda x, hook, n=n, seen=seen: torch.cat([x[:, :1], estimate(n, seen["x"][:, 1:])], 1),
                )
            )
        logits = model.bridge.run_with_hooks(ids, fwd_hooks=hooks)[0, 1:-1]
        losses += torch.nn.functional.cross_entropy(logits, ids[0, 2:], reduction="none").tolist()
    assert found._measure("ce_spliced").value == pytest.approx(np.mean(losses), rel=1e-5)
    for layer, parts in rows.items():
        wanted, rebuilt = torch.cat(parts, 1).detach()
        explained = 1 - (wanted - rebuilt).square().sum() / (wanted - wanted.mean(0)).square().sum()
        assert found._measure("variance_explained", str(layer)).value == pytest.approx(
            explained.item(), abs=1e-4
        )
        assert explained > 0.6
    assert (
        found._measure("kl").value < found._measure("kl", "0").value + found._measure("kl", "1").value + 0.1
    )


def test_one_run_of_the_model_feeds_every_layer_and_an_interrupted_run_ends_alike(tmp_path):
    options, step = SMALL | {"steps": 8, "checkpoint_every": 3}, training._Learners.step
    with mock.patch.object(Capture, "run", autospec=True, side_effect=Capture.run) as runs:
        whole = wb.train_transcoders(tiny.model(), TEXT, **options)
    assert runs.call_count == 1
    numbers = []

    def stopping(self, batch, number, kept):
        numbers.append(number)
        if numbers == [0, 1, 2, 3, 4]:
            raise KeyboardInterrupt
        return step(self, batch, number, kept)

    with mock.patch.object(training._Learners, "step", stopping):
        with pytest.raises(KeyboardInterrupt):
            wb.train_transcoders(tiny.model(), TEXT, checkpoint=tmp_path, **options)
        assert wb.train_transcoders(tiny.model(), TEXT, checkpoint=tmp_path, **options).digest == whole.digest
    assert numbers[5:] == [3, 4, 5, 6, 7]
    with pytest.raises(wb.WorkbenchError, match="checkpoint of another run"):
        wb.train_transcoders(tiny.model("llama"), TEXT, checkpoint=tmp_path, **options)


@pytest.mark.parametrize("family", ["phi", "olmo2", "mixtral"])
def test_shared_norms_missing_norms_and_experts_have_transcoders(family):
    found = wb.train_transcoders(tiny.model(family), TEXT, steps=40, lr=0.03, **SMALL)
    assert (found._by_layer("variance_explained")["value"] > 0.2).all()


def test_saved_transcoders_give_the_same_graph_and_only_on_their_model(tmp_path):
    folder = trained().save(tmp_path / "transcoders")
    first, second = (wb.attribution_graph(tiny.model(), PROMPT, each) for each in (trained(), folder))
    assert first.links.equals(second.links)
    with pytest.raises(wb.WorkbenchError, match="was made for"):
        wb.attribution_graph(tiny.model("llama"), PROMPT, folder)
    assert (
        "another model"
        in wb.attribution_graph(tiny.model("llama"), PROMPT, trained().for_model(tiny.model("llama"))).notes[
            0
        ]
    )


@pytest.mark.parametrize("texts", [["The nurse said that"], ["The nurse said that"] * 9])
def test_a_text_with_nothing_to_hold_out_is_refused(texts):
    with pytest.raises(wb.WorkbenchError, match="too short"):
        wb.train_transcoders(tiny.model(), texts, steps=1)


def lens_folder(folder, config_class=TranscoderConfig, hook="mlp.hook_in"):
    made = []
    for layer in range(2):
        about = SAEMetadata(hook_name=f"blocks.{layer}.{hook}", hook_name_out=f"blocks.{layer}.hook_mlp_out")
        made.append(
            sae := SAE.from_dict(
                config_class(
                    d_in=32, d_sae=24, d_out=32, apply_b_dec_to_input=False, metadata=about
                ).to_dict()
            )
        )
        given = weights(layer, True) | {
            "threshold": torch.full((24,), 0.7),
            "W_enc": weights(layer)["W_enc"].T,
        }
        sae.load_state_dict({name: given[name] for name in sae.state_dict()})
        sae.save_model(folder / f"part {9 - layer}")
    return made


@pytest.mark.parametrize("config_class", [TranscoderConfig, JumpReLUSkipTranscoderConfig])
def test_saelens_transcoders_compute_what_they_do_there(config_class, tmp_path):
    made = lens_folder(tmp_path, config_class)
    for ours, theirs in zip(attach(tiny.model(), wb.load_transcoders(tmp_path)), made, strict=True):
        torch.testing.assert_close(ours.decode(ours.encode(X), X), theirs(X))


def test_a_circuit_tracer_folder_keeps_its_threshold_and_skip(tmp_path):
    ours = attach(tiny.model(), wb.load_transcoders(tracer_folder(tmp_path)))[1]
    own = {name: x.bfloat16().float() for name, x in weights(1, True).items()}
    pre = X @ own["W_enc"].T + own["b_enc"]
    expected = pre * (pre > torch.tensor(0.7).bfloat16()) @ own["W_dec"] + own["b_dec"] + X @ own["W_skip"].T
    torch.testing.assert_close(ours.decode(ours.encode(X), X), expected)


def test_hook_normalized_means_what_it_meant_in_training_or_is_refused(tmp_path):
    def reads(family, folder, **options):
        return attach(tiny.model(family), wb.load_transcoders(folder, **options))[0].reads

    tracer = tracer_folder(tmp_path / "tracer", feature_input_hook="ln2.hook_normalized")
    lens_folder(lens := tmp_path / "lens", hook="ln2.hook_normalized")
    assert [reads("gpt2", tracer), reads("gpt2", lens, reads="input")] == ["input"] * 2
    assert [reads("llama", tracer), reads("llama", lens)] == ["standardised"] * 2
    with pytest.raises(wb.WorkbenchError, match="reads='input'"):
        reads("gpt2", lens)
    for file in lens.glob("*/cfg.json"):
        rewrite(file, model_from_pretrained_kwargs={"fold_ln": True})
    assert reads("gpt2", lens) == "standardised"


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: tracer_folder(f, model_kind="cross_layer_transcoder"), "cross-layer transcoder"),
        (lambda f: tracer_folder(f, feature_input_hook="hook_resid_pre"), "goes from hook_resid_pre"),
        (lambda f: tracer_folder(f, feature_output_hook="mlp.hook_out"), "normalised again"),
        (lambda f: tracer_folder(f, model_name="google/gemma-2-2b"), "made for google/gemma-2-2b"),
        (lambda f: (tracer_folder(f) / "layer_0.safetensors").unlink(), "damaged or incomplete"),
        (lambda f: (tracer_folder(f) / "layer_1.safetensors").write_bytes(b"cut"), "damaged or incomplete"),
        (lambda f: (tracer_folder(f) / "config.yaml").write_text("!!python/name:os.getcwd"), "damaged"),
        (
            lambda f: save_file(
                weights(0) | {"W_dec": torch.ones(24, 2, 32)}, tracer_folder(f) / "layer_1.safetensors"
            ),
            "W_dec is",
        ),
        (
            lambda f: (lens_folder(f), rewrite(f / "part 9/cfg.json", hook_name_out="blocks.1.hook_mlp_out")),
            "cross-layer",
        ),
        (lambda f: (lens_folder(f), (f / "part 9/cfg.json").unlink()), "no transcoder for layer 0"),
        (lambda f: None, "has neither"),
    ],
)
def test_what_cannot_be_used_is_refused_by_name(spoil, message, tmp_path):
    spoil(tmp_path)
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.attribution_graph(tiny.model("gemma2"), PROMPT, tmp_path)
