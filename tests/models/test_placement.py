import pytest
import torch
import transformers as hf

import workbench as wb
from tests import gpus, tiny
from workbench.models.loading import outline_model
from workbench.models.placement import Shape, pick_device

IDS = [1, 5, 7, 9, 11, 3]


@pytest.fixture(scope="module")
def folder_7b(tmp_path_factory):
    """Llama-2-7B's configuration, with no weights."""
    folder = tmp_path_factory.mktemp("shape")
    hf.LlamaConfig().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_configuration_gives_the_loaded_models_sizes(family):
    model = tiny.model(family)
    shape, parts = Shape.of(model.config), model.anatomy
    for name in ("layers", "heads", "kv_heads", "d_head", "width", "parallel", "vocabulary"):
        assert getattr(shape, name) == getattr(parts, name)
    if not shape.experts:
        mlp = parts.blocks[0].mlp
        assert (shape.neurons, shape.gated) == (mlp.gate.weight.shape[1], bool(mlp.up))
    held = sum(weight.numel() for weight in model.bridge.parameters())
    assert shape.layers * shape.layer_weights + shape.other_weights == pytest.approx(
        held, rel=0.01 * (family == "phi3")
    )


@pytest.mark.parametrize("kind", gpus.KINDS)
@pytest.mark.parametrize("family", ["mistral", "neox-serial", "gpt2"])
def test_a_folder_loads_over_two_devices_and_generates_alike(family, kind, tmp_path, monkeypatch):
    reference = tiny.model(family)
    expected, continuation = reference([IDS]), reference.generate(IDS, max_new_tokens=3)
    tiny.hf_model(family).save_pretrained(tmp_path)
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # the simulation covers one thread
    with gpus.devices(kind, 2):
        model = wb.load_model(tmp_path, device_map="1,0")
        assert "on cuda:1, cuda:0" in repr(model)
        assert str(model([IDS]).device) == "cuda:1"
        torch.testing.assert_close(model([IDS]).cpu(), expected, atol=1e-3, rtol=1e-3)
        assert model.generate(IDS, max_new_tokens=3) == continuation
        assert model.identity["weights"] == reference.identity["weights"]


def test_auto_shares_layers_by_free_memory_and_each_rank_has_its_own_gpus(folder_7b, monkeypatch):
    with gpus.simulated(4):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: ((10e9, 30e9)[device.index % 2], 0))
        layers = outline_model(folder_7b, device_map=[0, 1], dtype="bfloat16").placement.layers
        assert [device.index for device in layers] == [0] * 8 + [1] * 24
        launch = {"MASTER_ADDR": "127.0.0.1", "RANK": 1, "WORLD_SIZE": 2, "LOCAL_RANK": 1}
        for name, value in launch.items():
            monkeypatch.setenv(name, str(value))
        assert [str(pick_device(name)) for name in (None, "cuda", "cuda:0")] == ["cuda:2", "cuda:2", "cuda:0"]
        devices = outline_model(folder_7b, device_map="auto").placement.devices
        assert [device.index for device in devices] == [2, 3]
        monkeypatch.undo()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device_map": {"": 0, "model.layers.1": "disk"}}, "offloads weights"),
        ({"device_map": {"": 0, "lm_head": "cpu"}}, "offloads weights"),
        ({"device_map": {"": 0, "model.layers.1.mlp": 1}}, r"splits model\.layers\.1 "),
        ({"device_map": {"model.embed_tokens": 0, "model.layers.0": 1}}, r"does not place model\.layers\.1"),
        ({"device_map": {"": 0, "transformer.h.1": 1}}, "which this model lacks"),
        ({"device_map": "0,2"}, "'cuda:2' is not available"),
        ({"device_map": "sequential"}, "which is no GPU"),
        ({"device_map": []}, "device_map is 'auto'"),
        ({"device_map": "auto", "device": "cuda"}, "not both"),
    ],
)
def test_a_map_that_cannot_be_followed_is_refused_with_the_reason(options, message):
    source = tiny.hf_model("llama")
    with gpus.simulated(), pytest.raises(wb.WorkbenchError, match=message):
        wb.load_model(source, **options)


def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_looked_for(folder_7b):
    with gpus.simulated(2, free=16e9):
        with pytest.raises(
            wb.WorkbenchError, match=r"27 GB of memory on cuda:0, and 16 GB is free.*bfloat16"
        ):
            wb.load_model(folder_7b)
        for options in ({"dtype": "bfloat16"}, {"device_map": "auto"}):
            with pytest.raises(wb.WorkbenchError, match="safetensors"):
                wb.load_model(folder_7b, **options)


def test_without_a_gpu_auto_is_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: None)
    assert wb.load_model(tiny.hf_model(), device_map="auto").placement.devices == (torch.device("cpu"),)


def test_a_value_that_is_not_finite_names_its_cause():
    model = tiny.fresh_model("llama", "float16")
    weight = model.anatomy.blocks[1].mlp.down.weight
    weight.mul_(6e4)
    with pytest.raises(wb.WorkbenchError, match=r"row 1: the metric .* overflows past 65,504"):
        wb.attribute(model, tiny.PAIRS, method="eap")
    weight[0, 0] = torch.nan
    with pytest.raises(wb.WorkbenchError, match=r"model\.layers\.1\.mlp\.down_proj\.weight is not finite"):
        wb.evaluate(model, tiny.PAIRS, wb.Circuit.from_edges(model, ["input->logits"]))
