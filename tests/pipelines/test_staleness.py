"""A warm run equals a cold one."""

import copy
import random

import numpy as np
import pytest
import torch
from tokenizers import normalizers, pre_tokenizers

import workbench as wb
from tests import tiny
from tests.models.test_sources import adapted
from workbench.models.fingerprints import Fingerprints, hashed
from workbench.runtime import tensor_hash

pytestmark = pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")


def weight(model, name):
    return model.bridge.blocks[0].mlp._modules[name].original_component.weight.data


def swap(matrix):
    matrix[:, [20, 21]] = matrix[:, [21, 20]]


class Tempered(torch.nn.Module):
    temperature = 1.0

    def forward(self, logits, batch):
        return logits[:, 5] / self.temperature


CHANGES = {
    "two neurons negated": lambda model, _: weight(model, "out")[10:12].neg_(),
    "two neurons swapped": lambda model, _: swap(weight(model, "in")),
    "rotary frequencies": lambda model, _: model.bridge.rotary_emb.original_component.inv_freq.mul_(0.5),
    "the normaliser": lambda model, _: setattr(
        model.tokenizer.backend_tokenizer, "normalizer", normalizers.Lowercase()
    ),
    "the metric's attribute": lambda _, metric: setattr(metric, "temperature", 2.0),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_reaches_the_step_cache_and_checkpoints(name, tmp_path):
    model, metric = (
        wb.load_model(tiny.hf_model("llama"), tokenizer=copy.deepcopy(tiny.tokenizer())),
        Tempered(),
    )
    options = {"method": "eap", "metric": metric}

    def warm():
        pipeline = wb.Pipeline()
        pipeline.step("scores", wb.attribute, model, tiny.PAIRS[:1], **options)
        saved = wb.attribute(model, tiny.PAIRS[:1], checkpoint=tmp_path / "progress", **options)
        return pipeline.run(cache=tmp_path)["scores"].score, saved.score

    before = warm()[0]
    warm()
    assert len(list(tmp_path.glob("steps-*/entries/*"))) == 1
    CHANGES[name](model, metric)
    cold = wb.attribute(model, tiny.PAIRS[:1], **options).score
    assert np.abs(cold - before).max() > 1e-4
    np.testing.assert_allclose(warm(), [cold, cold], atol=1e-6)


def test_a_store_of_other_weights_is_refused():
    model, site = tiny.fresh_model(), "blocks.0.hook_mlp_out"
    store = wb.cache(model, ["The nurse said that"], sites=site)
    wb.mean_ablate(model, site, store)
    swap(weight(model, "in"))
    with pytest.raises(wb.WorkbenchError, match="other weights"):
        wb.mean_ablate(model, site, store)


def test_the_summary_that_spares_a_gpu_the_copy_shows_signs_and_swaps():
    values = torch.randn(64, 4096, generator=torch.Generator().manual_seed(0))
    variants = [values, -values, values.flip(0), values.flip(1), values.T, values[:, :-1], values.bfloat16()]
    variants.append(torch.cat([-values[:, :2], values[:, 2:]], 1))
    for summarise in (tensor_hash._summary, tensor_hash.weights_hash):
        assert len({summarise([variant]) for variant in variants}) == len(variants)
        assert summarise([values.clone()]) == summarise([values])


class Slotted:
    __slots__ = ("scale",)


class Table(dict):
    pass


class Dice(random.Random):
    pass


@pytest.mark.parametrize("make", [Slotted, Table, Dice, torch.nn.Softmax, lambda: lambda: 0])
def test_every_kind_of_state_is_hashed(make):
    value, describe = make(), Fingerprints(str)
    value.scale = 1
    before = hashed(describe(value))
    assert hashed(describe(value)) == before
    value.random() if make is Dice else setattr(value, "scale", 2)
    assert hashed(describe(value)) != before


def test_what_cannot_be_hashed_is_not_cached(tmp_path):
    class Splitter:
        def pre_tokenize(self, text):
            pass

    model = wb.load_model(tiny.hf_model(), tokenizer=copy.deepcopy(tiny.tokenizer()))
    model.tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.PreTokenizer.custom(Splitter())
    pipeline = wb.Pipeline()
    pipeline.step("scores", wb.attribute, model, [([1, 2], [3, 2], 4, 5)], method="eap")
    for _ in range(2):
        with pytest.warns(wb.WorkbenchWarning, match="runs every time"):
            pipeline.run(cache=tmp_path)
    assert len(list(tmp_path.glob("steps-*/entries/*"))) == 2


@pytest.mark.parametrize("in_memory", [False, True])
def test_an_adapters_step_follows_its_base_model(in_memory, tmp_path):
    tuned = adapted(tmp_path)
    tuned.save_pretrained(tmp_path / "adapter")
    source = tuned if in_memory else tmp_path / "adapter"

    def warm():
        pipeline = wb.Pipeline()
        pipeline.step("scores", wb.attribute, pipeline.step("model", wb.load_model, source), tiny.PAIRS)
        return pipeline.run(cache=tmp_path / "cache")["scores"].score

    before = warm()
    warm()
    assert len(list(tmp_path.glob("cache/steps-*/entries/*"))) == 1
    tiny.hf_model("llama", seed=1).save_pretrained(tmp_path / "base")
    tuned.get_input_embeddings().weight.data.neg_()
    assert np.abs(warm() - before).max() > 0.01
    np.testing.assert_allclose(warm(), wb.attribute(source, tiny.PAIRS).score, atol=1e-6)
