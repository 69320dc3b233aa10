"""However a model is given, the numbers are that model's, and the user's object is left as it was."""

import copy
import gc
import json
from functools import partial, wraps

import numpy as np
import peft
import pytest
import torch
import transformers as hf
from accelerate import hooks
from transformer_lens.model_bridge.sources import build_bridge_from_module

import workbench as wb
from tests import tiny

pytestmark = pytest.mark.filterwarnings(
    "ignore::workbench.errors.WorkbenchWarning", "ignore:.*fan_in_fan_out"
)

IDS = torch.tensor([[0, 300, 301, 302, 290, 280]])
ID_PAIRS = [([0, 300, 301, 302], [0, 303, 301, 302], 8, 9), ([0, 290, 280], [0, 291, 280], 10, 9)]
LORA = {"r": 4, "task_type": "CAUSAL_LM", "init_lora_weights": False}
ADAPTERS = {
    "lora": ("llama", peft.LoraConfig(target_modules=["q_proj", "v_proj"], **LORA)),
    "fused": ("gpt2", peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, **LORA)),
    "dora": ("qwen2", peft.LoraConfig(target_modules="all-linear", use_dora=True, **LORA)),
    "tied-embedding": ("gpt2", peft.LoraConfig(target_modules=["wte"], **LORA)),
    "saved-head": ("llama", peft.LoraConfig(target_modules=["up_proj"], modules_to_save=["lm_head"], **LORA)),
    "saved-mlp": ("llama", peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["mlp"], **LORA)),
    "positions": ("opt", peft.LoraConfig(modules_to_save=["embed_positions"], **LORA)),
    "tokens": ("llama", peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[300], **LORA)),
    "norms": ("llama", peft.LNTuningConfig(task_type="CAUSAL_LM")),
    "ia3": ("llama", peft.IA3Config(task_type="CAUSAL_LM", init_ia3_weights=False)),
}


def adapted(tmp_path, name="lora", dtype=torch.float32):
    family, config = ADAPTERS[name]
    tiny.hf_model(family).to(dtype).save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    torch.manual_seed(0)
    base = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    tuned = peft.get_peft_model(base, copy.deepcopy(config)).eval()
    for key, weight in tuned.named_parameters():
        if any(kind in key for kind in ("modules_to_save", "ln_tuning", "tokens_delta")):
            weight.data.mul_(1.5)
    return tuned


def clean_value(model):
    return wb.evaluate(model, ID_PAIRS, wb.Circuit.from_edges(model, ["input->logits"]), controls=0).clean


@torch.no_grad()
def plain_value(net):
    ends = [net(torch.tensor([pair[0]])).logits[0, -1].float() for pair in ID_PAIRS]
    return np.mean([float(end[pair[2]] - end[pair[3]]) for end, pair in zip(ends, ID_PAIRS, strict=True)])


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_is_merged_by_every_route(name, tmp_path):
    tuned = adapted(tmp_path, name)
    tuned.save_pretrained(tmp_path / "adapter")
    before = {key: weight.clone() for key, weight in tuned.state_dict().items()}
    expected = plain_value(tuned)
    with tuned.disable_adapter():
        intact = plain_value(tuned)
        assert clean_value(tuned) == pytest.approx(intact, abs=1e-4)
    assert abs(expected - intact) > 0.01
    for source in (tuned, tuned.get_base_model(), tmp_path / "adapter"):
        assert clean_value(source) == pytest.approx(expected, abs=1e-4)
    assert wb.load_model(tmp_path / "adapter").encode("The nurse") == tiny.model().encode("The nurse")
    torch.testing.assert_close(tuned.state_dict(), before, rtol=0, atol=0)
    assert plain_value(tuned) == expected


def test_an_adapter_that_transformers_attached_is_merged(tmp_path):
    tuned = adapted(tmp_path)
    tuned.save_pretrained(tmp_path / "adapter")
    attached = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert clean_value(attached) == pytest.approx(plain_value(tuned), abs=1e-4)
    tuned.save_pretrained(tmp_path / "base")  # beside the weights
    assert clean_value(tmp_path / "base") == pytest.approx(plain_value(tuned), abs=1e-4)


def test_a_faint_adapter_is_not_rounded_away(tmp_path):
    tuned = adapted(tmp_path, dtype=torch.bfloat16)
    assert wb.load_model(tuned, dtype="bfloat16").dtype == torch.bfloat16
    for key, weight in tuned.named_parameters():
        if "lora_B" in key:
            weight.data.mul_(1e-3)
    with pytest.warns(wb.WorkbenchWarning, match="would round away"):
        model = wb.load_model(tuned, dtype="bfloat16")
    assert clean_value(model) == pytest.approx(plain_value(tuned.float()), abs=1e-5)


def test_what_cannot_be_merged_is_refused_by_name(tmp_path):
    prefix = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(wb.WorkbenchError, match=r"PrefixTuningConfig.* cannot be merged"):
        wb.load_model(peft.get_peft_model(tiny.hf_model("llama"), prefix))
    tuned = adapted(tmp_path)
    tuned.save_pretrained(tmp_path / "pickled", safe_serialization=False)
    with pytest.raises(wb.WorkbenchError, match=r"adapter_model\.safetensors"):
        wb.load_model(tmp_path / "pickled")
    tuned.save_pretrained(tmp_path / "adapter")
    path = tmp_path / "adapter/adapter_config.json"
    settings = json.loads(path.read_text())
    for change, message in (
        ({"target_modules": ["q_proj", "k_proj"]}, "cannot be attached"),
        ({"base_model_name_or_path": str(tmp_path / "gone")}, "is an adapter of another model"),
        ({"base_model_name_or_path": None}, "names no base model"),
    ):
        path.write_text(json.dumps(settings | change))
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.load_model(tmp_path / "adapter")


@pytest.mark.parametrize("folded", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "qwen2"])
def test_a_users_bridge_is_copied(family, folded):
    net = tiny.hf_model(family)
    bridge = build_bridge_from_module(net, type(net).__name__, hf_config=net.config).eval()
    if folded:
        bridge.enable_compatibility_mode(disable_warnings=True)
    expected = wb.attribute(tiny.model(family), ID_PAIRS, method="eap").score
    assert np.abs(expected).max() > 0.1
    np.testing.assert_allclose(wb.attribute(bridge, ID_PAIRS, method="eap").score, expected, atol=1e-4)
    model, before = wb.load_model(bridge), bridge(IDS)
    with wb.zero_ablate(model, "blocks.0.attn.hook_z"):
        assert not torch.allclose(model(IDS), before, atol=1e-2)
        assert torch.equal(bridge(IDS), before)
    assert all(weight.requires_grad for weight in bridge.blocks[0].mlp.parameters())


def test_every_kind_of_function_takes_a_transformers_model(model_folder):
    net, model, site = (
        hf.AutoModelForCausalLM.from_pretrained(model_folder),
        tiny.model(),
        "blocks.0.hook_mlp_out",
    )
    task = wb.bias_task("gender", words=["nurse", "pilot"])
    for given in (net, model_folder, model.bridge):
        np.testing.assert_allclose(wb.measure_bias(given, task).values, wb.measure_bias(model, task).values)
        assert torch.equal(
            wb.cache(given, ["The nurse"], sites=site)[site], wb.cache(model, ["The nurse"], sites=site)[site]
        )
    by_path = wb.cache(net, IDS, sites="transformer.h.0.mlp")
    assert by_path.provenance["model"] == "GPT2LMHeadModel"


def test_an_edit_acts_on_the_object_that_is_called_or_is_refused():
    net, model = tiny.hf_model(), tiny.model()
    with wb.zero_ablate(model.bridge, "blocks.0.hook_mlp_out"), wb.zero_ablate(net, "transformer.h.0.mlp"):
        edited = model(IDS)
        torch.testing.assert_close(net(IDS).logits, edited, atol=1e-4, rtol=0)
        with pytest.raises(wb.WorkbenchError, match="would not see"):
            wb.attribute(net, ID_PAIRS)
    assert not torch.allclose(edited, model(IDS), atol=1e-2)
    for edit in (
        lambda: wb.zero_ablate(net, "blocks.0.hook_mlp_out"),
        lambda: wb.Circuit.from_edges(net, ["input->m0"]).applied(net),
    ):
        with pytest.raises(wb.WorkbenchError, match="would act on our copy"):
            edit()


def test_a_replaced_part_is_refused_at_loading():
    net = tiny.hf_model()
    net.transformer.h[1].mlp.act = torch.nn.ReLU()
    with pytest.raises(wb.WorkbenchError, match=r"transformer\.h\.1\.mlp\.act is not transformers' own"):
        wb.load_model(net)


def test_adapters_of_two_kinds_on_one_layer_are_both_merged():
    torch.manual_seed(0)
    on = {"target_modules": ["v_proj"], "r": 4}
    net = peft.get_peft_model(tiny.hf_model("llama"), peft.LoHaConfig(init_weights=False, **on), mixed=True)
    inner = plain_value(net.eval())
    net.add_adapter("outer", peft.LoraConfig(init_lora_weights=False, **on))
    net.set_adapter(["default", "outer"])
    assert abs(plain_value(net.eval()) - inner) > 0.01
    assert clean_value(net) == pytest.approx(plain_value(net), abs=1e-4)


def test_a_merge_that_changes_the_output_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(peft.tuners.lora.Linear, "merge", lambda *args, **options: None)
    with pytest.raises(wb.WorkbenchError, match=r"q_proj cannot be merged.* computes something else"):
        wb.load_model(adapted(tmp_path))


@pytest.mark.parametrize("path", ["", ".q_proj", ".q_proj.base_layer", ".q_proj.lora_B.default"])
def test_a_hook_that_the_copy_would_lose_is_refused(tmp_path, path):
    tuned = adapted(tmp_path)
    module = tuned.get_submodule(path and f"base_model.model.model.layers.0.self_attn{path}")
    with module.register_forward_hook(lambda *_: None), pytest.raises(wb.WorkbenchError, match="the hook on"):
        wb.load_model(tuned)


@pytest.mark.parametrize("how", ["class", "dispatched", "accelerate hook", "bridge"])
def test_a_forward_that_differs_only_on_long_prompts_is_refused(how, monkeypatch, model_folder):
    net = tiny.hf_model()
    given, part = net, net.transformer.h[0].mlp
    if how == "bridge":
        given = build_bridge_from_module(net, type(net).__name__, hf_config=net.config)
    elif how != "class":
        hooks.add_hook_to_module(part, hooks.AlignDevicesHook())
        assert clean_value(net) == pytest.approx(plain_value(net), abs=1e-4)
    usual = type(part).forward
    late = wraps(usual)(lambda self, x: usual(self, x) * (x.shape[1] < 30))
    if how == "class":
        monkeypatch.setattr(type(part), "forward", late)
        given = model_folder
    elif how == "accelerate hook":
        hooks.add_hook_to_module(part, type("Steering", (hooks.ModelHook,), {})(), append=True)
    else:
        part.forward = partial(late, part)
    with pytest.raises(wb.WorkbenchError, match=r"forward of .*mlp \(GPT2MLP\) was replaced"):
        wb.load_model(given)


@pytest.mark.parametrize("ours", [True, False])
def test_a_setting_changed_after_loading_is_refused(ours):
    model = tiny.fresh_model("mistral")
    (model.config if ours else model.bridge.original_model.config).sliding_window = 2
    with pytest.raises(wb.WorkbenchError, match="a changed sliding_window"):
        wb.attribute(model, ID_PAIRS)


def test_what_changes_no_value_is_not_refused():
    net = tiny.hf_model()
    expected, net.forward = plain_value(net), torch.compile(net.forward, backend="eager")
    model = copy.deepcopy(wb.load_model(net))
    gc.collect()
    model.config.pad_token_id = 0
    assert clean_value(model) == pytest.approx(expected, abs=1e-4)


def test_a_folder_serves_wherever_a_model_does(tmp_path):
    tuned = adapted(tmp_path)
    tuned.save_pretrained(folder := tmp_path / "adapter")
    model, texts, site = wb.load_model(folder), [tiny.WORDS[:n] for n in range(60, 160, 10)], "m0"
    harms = (wb.collateral_damage(tmp_path / "base", other, texts=texts) for other in (folder, tuned))
    assert next(harms).change("perplexity") == next(harms).change("perplexity")
    quick = {"site": site, "latents": 8, "k": 2, "steps": 2, "batch_size": 16}
    assert wb.train_sae(folder, texts, **quick).digest == wb.train_sae(model, texts, **quick).digest
    scan = wb.scan_gates({"folder": folder, "loaded": model}, texts, twin=False).to_frame()
    assert scan.median_coupling[0] == scan.median_coupling[1] != 0
    store = wb.cache(tuned, sites="model.layers.0.mlp", max_tokens=100)
    with torch.device("meta"):
        examples, batch = store.top_examples(3, model=tuned), next(store.batches(batch_size=8))
    assert examples.equals(wb.cache(model, sites=site, max_tokens=100).top_examples(3, model=model))
    assert torch.equal(batch, next(store.batches(batch_size=8)))


def test_the_older_switch_of_tf32_can_be_read_inside_an_analysis(request):
    matmul, seen = torch.backends.cuda.matmul, []
    request.addfinalizer(partial(setattr, matmul, "allow_tf32", False))
    matmul.allow_tf32 = True

    def metric(logits, batch):
        seen.append(matmul.allow_tf32)
        return logits[:, 8]

    wb.attribute(tiny.model(), ID_PAIRS, metric=metric)
    assert set(seen) == {False}
    assert matmul.allow_tf32


def test_norms_without_weights():
    net = tiny.hf_model("opt", enable_bias=False, layer_norm_elementwise_affine=False)
    assert clean_value(net) == pytest.approx(plain_value(net), abs=1e-4)
    assert np.abs(wb.attribute(net, ID_PAIRS).score).max() > 0.01


@pytest.mark.parametrize("setting", ["inference", "no_grad", "device", "autocast", "coarse products"])
def test_a_scripts_settings_of_torch_change_nothing(setting, request):
    net, seen = tiny.hf_model(), []

    def metric(logits, batch):
        seen.append((torch.empty(0).device.type, torch.backends.cuda.matmul.fp32_precision))
        return logits[:, 8] - logits[:, 9]

    expected = wb.attribute(net, ID_PAIRS, metric=metric).score
    blocks = {
        "inference": torch.inference_mode(),
        "device": torch.device("meta"),
        "autocast": torch.autocast("cpu"),
    }
    if setting == "coarse products":
        for products, coarse in (
            (torch.backends.cuda.matmul, "tf32"),
            (torch.backends.mkldnn.matmul, "bf16"),
        ):
            request.addfinalizer(partial(setattr, products, "fp32_precision", products.fp32_precision))
            products.fp32_precision = coarse
    with blocks.get(setting, torch.no_grad()):
        model = wb.load_model(net)
        inside = wb.attribute(model, ID_PAIRS, metric=metric).score
        assert model.generate([0, 300], max_new_tokens=2)
    assert seen[-1][0] == ("meta" if setting == "device" else "cpu")
    assert seen[-1][1] != "tf32"
    assert (torch.backends.cuda.matmul.fp32_precision == "tf32") == (setting == "coarse products")
    np.testing.assert_array_equal(inside, expected)
    np.testing.assert_array_equal(wb.attribute(model, ID_PAIRS, metric=metric).score, expected)


def test_under_longrope_each_prompt_has_the_value_that_it_has_alone():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 8}
    net = tiny.hf_model(
        "llama", rope_parameters=rope | {"short_factor": [1.0] * 4, "long_factor": [3.0, 2.0, 4.0, 8.0]}
    )
    model, rng = wb.load_model(net), np.random.default_rng(0)
    prompts = [rng.integers(1, 400, size).tolist() for size in (5, 8, 9, 14)]
    pairs = [(p, [*p[:-2], 7, p[-1]], 8, 9) for p in prompts] + [(prompts[1], [*prompts[1], 7, 7], 8, 9)]

    @torch.no_grad()
    def alone(ids):
        return net(torch.tensor([ids]), output_hidden_states=True)

    found = wb.evaluate(
        model, pairs, wb.Circuit.from_edges(model, ["input->logits"]), batch_size=5, controls=0
    )
    for side, name in enumerate(("clean", "corrupted")):
        ends = [alone(pair[side]).logits[0, -1] for pair in pairs]
        assert found.estimates[name].value == pytest.approx(np.mean([e[8] - e[9] for e in ends]), abs=1e-4)
    swept = wb.sweep_heads(model, pairs[:4]).effects
    np.testing.assert_allclose(swept, [wb.sweep_heads(model, [p]).effects[0] for p in pairs[:4]], atol=1e-4)

    site, expected = "blocks.1.hook_resid_pre", torch.cat([alone(p).hidden_states[1][0, 1:] for p in prompts])
    torch.testing.assert_close(wb.cache(model, prompts, sites=site)[site], expected, atol=1e-4, rtol=0)
    with wb.zero_ablate(model, "blocks.1.hook_mlp_out"):  # which takes caching through the bridge
        torch.testing.assert_close(wb.cache(model, prompts, sites=site)[site], expected, atol=1e-4, rtol=0)
    for mask in ([1] * 5 + [0] * 9, [0] * 9 + [1] * 5):
        row = torch.zeros(14, dtype=torch.long).masked_scatter(
            torch.tensor(mask).bool(), torch.tensor(prompts[0])
        )
        logits = model([row.tolist(), prompts[3]], attention_mask=torch.tensor([mask, [1] * 14]))
        torch.testing.assert_close(
            logits[0][torch.tensor(mask).bool()], alone(prompts[0]).logits[0], atol=1e-4, rtol=0
        )
    bridge = wb.load_model(net, tokenizer=tiny.tokenizer()).bridge
    texts, expected = ["The nurse said", tiny.WORDS[:70]], bridge("The nurse said")[0]
    for logits in (bridge(texts), bridge.run_with_cache(texts)[0], bridge.run_with_hooks(texts)):
        torch.testing.assert_close(logits[0, :4], expected, atol=1e-4, rtol=0)
    ids = list(prompts[0])
    for _ in range(8):
        ids.append(int(alone(ids).logits[0, -1].argmax()))
    assert model.generate(prompts[0], max_new_tokens=8) == ids[5:]
