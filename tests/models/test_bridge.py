"""transformer-lens's own tools, on `model.bridge`."""

import pytest
import torch
from transformer_lens.tools.analysis import direct_logit_attribution

import workbench as wb
from tests import tiny

TEXT = "The nurse said that"


def test_the_bridge_takes_text_and_gives_it_our_tokens():
    model = tiny.model()
    assert model.bridge.to_tokens(TEXT)[0].tolist() == model.encode(TEXT)
    assert model.bridge.to_tokens(TEXT, prepend_bos=False)[0].tolist() == model.tokenize(TEXT)
    logits, _ = model.bridge.run_with_cache([TEXT, "The king"])
    torch.testing.assert_close(logits[1, :3], model(model.encode("The king"))[0], atol=1e-5, rtol=0)
    assert model.tokenizer.pad_token is None


@pytest.mark.parametrize("family", ["gpt2", "neox", "qwen2", "phi"])
def test_attributions_to_logits_add_up_to_the_logits(family):
    model = tiny.model(family)
    bridge, (she, he) = model.bridge, model.tokenize(" she he")
    logits, cache = bridge.run_with_cache(TEXT)
    at_zero = model.anatomy.logits(
        model.anatomy.final_norm(torch.zeros(32))
    )  # what the biases of the last norm and unembedding give
    expected = float(logits[0, -1, she] - logits[0, -1, he] - (at_zero[she] - at_zero[he]))
    direction = bridge.tokens_to_residual_directions(she) - bridge.tokens_to_residual_directions(he)
    onto = {"pos_slice": -1, "apply_ln": True}
    totals = [
        cache.logit_attrs(cache.decompose_resid(pos_slice=-1), she, he, pos_slice=-1),
        cache.decompose_resid(**onto) @ direction,
        cache.apply_slice_to_batch_dim([0]).decompose_resid(**onto) @ direction,
        cache.stack_head_results(incl_remainder=True, **onto) @ direction,
        cache.get_full_resid_decomposition(project_output_onto=direction, **onto),
    ]
    assert abs(expected) > 0.05
    assert [float(total.sum()) for total in totals] == pytest.approx([expected] * 5, abs=1e-4)
    lens = cache.accumulated_resid(**onto)[-1] @ bridge.W_U + bridge.b_U
    torch.testing.assert_close(lens, logits[:, -1], atol=1e-4, rtol=0)
    before_q = cache.apply_ln_to_stack(cache["resid_pre", 1][None], layer=1)[0] + (
        0 if (bias := model.anatomy.blocks[1].attn_norm.bias) is None else bias
    )
    torch.testing.assert_close(before_q, cache["blocks.1.ln1.hook_out"], atol=1e-5, rtol=0)


def test_tools_that_need_folded_weights_say_what_to_use():
    model = tiny.fresh_model()
    with pytest.raises(wb.WorkbenchError, match="enable_compatibility_mode"):
        model.bridge.all_composition_scores("V")
    with pytest.raises(ValueError, match="enable_compatibility_mode"):
        direct_logit_attribution(model.bridge, TEXT, " she")
    model.bridge.enable_compatibility_mode(disable_warnings=True)
    assert model.bridge.all_composition_scores("V").scores.max() > 0
    with pytest.raises(wb.WorkbenchError, match="compatibility mode"):
        wb.attribute(model, tiny.PAIRS)
