"""An analysis sees somebody else's change to the model, or refuses it by name."""

from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import torch

import workbench as wb
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")

TEXTS = ["The nurse said that the king was kind because the queen gave a book to the farmer"] * 2
SITE = "ln_final.hook_out"


def late(x, hook):
    return torch.cat([x[:, :13], 0 * x[:, 13:]], 1)  # past the probe that checks a model at loading


def mlp(model):
    return model.bridge.blocks[0].mlp


@contextmanager
def replaced(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    yield
    setattr(owner, name, before)


def halve_gelu(module, inputs, output):
    return output / 2 if "GELU" in type(module).__name__ else None


CHANGES = {
    "zero ablation of hook_out, which was made on another": lambda m: wb.zero_ablate(
        m.bridge.blocks[0].mlp, "hook_out"
    ),
    "the hook on blocks.0.mlp.hook_out": lambda m: m.bridge.hooks(
        fwd_hooks=[("blocks.0.hook_mlp_out", late)]
    ),
    "a global hook": lambda m: torch.nn.modules.module.register_module_forward_hook(halve_gelu),
    "forward at blocks.0.mlp": lambda m: replaced(
        mlp(m).original_component, "forward", lambda x, *_, **__: 0 * x
    ),
    "blocks.0.mlp.act": lambda m: replaced(mlp(m).original_component, "act", torch.nn.Identity()),
    "a changed eps": lambda m: replaced(m.bridge.blocks[0].ln2.original_component, "eps", 1.0),
    "on the transformers model": lambda m: m.bridge.original_model.register_forward_hook(lambda *_: None),
    "the hook on blocks.1": lambda m: m.bridge.blocks[1].register_full_backward_hook(lambda *_: None),
}


def analyses(model):
    task, few = wb.bias_task("gender", words=["nurse", "pilot"]), wb.Circuit.from_edges(model, ["m0->logits"])
    scores = wb.attribute(model, tiny.PAIRS, method="eap")
    return [
        lambda: wb.measure_bias(model, task),
        lambda: wb.attribute(model, tiny.PAIRS),
        lambda: wb.evaluate(model, tiny.PAIRS, few),
        lambda: wb.find_circuit(model, tiny.PAIRS),
        lambda: wb.faithfulness_curve(model, tiny.PAIRS, scores),
        lambda: wb.verify_top(model, tiny.PAIRS, scores),
        lambda: wb.breakdown(model, tiny.PAIRS),
        lambda: wb.sweep_heads(model, tiny.PAIRS),
        lambda: wb.decompose_gates(model, TEXTS, skip=1),
        lambda: wb.trace_gates(model, tiny.PAIRS, edges=["input->m0"]),
        lambda: wb.collateral_damage(model, few, texts=TEXTS),
        lambda: wb.representation_shift(model, few, ["nurse", "pilot", "king"]),
    ]


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_refused_by_name_and_forgotten_once_undone(name):
    model = tiny.fresh_model()
    jobs, intact = analyses(model), wb.attribute(model, tiny.PAIRS).score
    with CHANGES[name](model):
        for job in jobs:
            with pytest.raises(wb.WorkbenchError, match=f"would not see .*{name}"):
                job()
    np.testing.assert_array_equal(wb.attribute(model, tiny.PAIRS).score, intact)


@pytest.mark.parametrize("name", list(CHANGES)[:6])
def test_caching_gives_the_changed_models_activations(name):
    model, seen = tiny.fresh_model(), []
    intact = wb.cache(model, TEXTS[:1], sites=SITE)[SITE]
    with CHANGES[name](model), ExitStack() as stack:
        found = wb.cache(model, TEXTS[:1], sites=SITE)[SITE]
        stack.enter_context(model.bridge.ln_final.register_forward_hook(lambda *call: seen.append(call[-1])))
        model(model.encode(TEXTS[0]))
    torch.testing.assert_close(found, seen[0][0, 1:])
    assert (found - intact).abs().max() > 0.01


def test_the_step_cache_keeps_an_edited_run_apart(tmp_path):
    model = tiny.fresh_model()

    def run():
        pipeline = wb.Pipeline()
        pipeline.step("store", wb.cache, model, TEXTS, sites=SITE)
        return pipeline.run(cache=tmp_path)["store"][SITE]

    intact = run()
    with wb.Circuit.from_edges(model, ["input->m0"]).applied(model, replacement="zero"):
        assert (run() - intact).abs().max() > 0.01
    assert torch.equal(run(), intact)
