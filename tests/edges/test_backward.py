"""RelP: against its rules written into transformers' own modules, and against conservation."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

import workbench as wb
from tests import tiny
from workbench.edges.engine import gradients
from workbench.models import points as at
from workbench.models.backward import LINEAR, RULES
from workbench.models.forward import run
from workbench.models.token_batch import TokenBatch

PAIR = tiny.PAIRS[0]


def scaled(x, share):
    return x * share + (x * (1 - share)).detach()


def plain_input_score():
    plain, model = tiny.hf_model("llama").double(), tiny.model("llama", "float64")
    for name, module in plain.named_modules():
        if name.endswith("norm"):
            module.forward = lambda x, m=module: (
                m.weight * x / (x.square().mean(-1, keepdim=True) + m.variance_epsilon).sqrt().detach()
            )
        elif name.endswith("act_fn"):
            module.forward = lambda x: x * x.sigmoid().detach()
        elif name.endswith("down_proj"):
            module.register_forward_pre_hook(lambda _, given: scaled(given[0], 1 / 2))
    clean, other = (
        plain.model.embed_tokens(torch.tensor([model.encode(text)])).detach() for text in PAIR[:2]
    )
    logits, ((right,), (wrong,)) = (
        plain(inputs_embeds=clean.requires_grad_()).logits[0, -1],
        map(model.tokenize, PAIR[2:]),
    )
    return float(
        (torch.autograd.grad(logits[right] - logits[wrong], clean)[0] * (clean.detach() - other)).sum()
    )


@pytest.mark.parametrize("method", RULES)
def test_the_inputs_score_follows_the_published_rules(method):
    model = tiny.model("llama", "float64")
    found, usual = (wb.breakdown(model, [PAIR], method=name).table["score"][0] for name in (method, "eap"))
    assert found == pytest.approx(plain_input_score(), rel=1e-4)
    assert abs(found - usual) > 0.02 * abs(usual)


@pytest.mark.parametrize("method", RULES)
@pytest.mark.parametrize("family", ["gpt2", "neox", "phi", "gemma2", "olmo2"])
def test_the_fast_path_equals_autograd_on_an_input_for_each_head(family, method):
    model = tiny.model(family, "float64")
    fast = wb.attribute(model, tiny.PAIRS, method=method).score
    with mock.patch.object(gradients, "_opened", return_value={0, 2}):
        np.testing.assert_allclose(fast, wb.attribute(model, tiny.PAIRS, method=method).score, atol=1e-6)
    assert np.abs(fast - wb.attribute(model, tiny.PAIRS, method="eap").score).max() > 1e-3


def test_with_fixed_patterns_and_no_biases_relp_conserves_the_logit():
    model, rule, leaves = tiny.model("llama", "float64"), replace(RULES["relp"], softmax=LINEAR.softmax), []
    tokens = rule.on(TokenBatch.of(model.anatomy, [model.encode(PAIR[0])]))

    def tap(layer, kind, x):
        if kind == at.EMBED:
            leaves.append(x := x.detach().requires_grad_())
        return rule.tap(tokens.anatomy.blocks[layer], kind, x)

    logit = model.anatomy.logits(run(tokens, tap))[0, -1, 7]
    assert (torch.autograd.grad(logit, leaves)[0] * leaves[0]).sum().item() == pytest.approx(logit.item())
    assert logit.item() == pytest.approx(model(model.encode(PAIR[0]))[0, -1, 7].item(), rel=1e-5)


@pytest.mark.parametrize("method", RULES)
def test_what_has_no_rule_is_refused(method):
    with pytest.raises(wb.WorkbenchError, match="mixture of experts"):
        wb.attribute(tiny.model("mixtral"), tiny.PAIRS, method=method)
    with pytest.raises(wb.WorkbenchError, match="KL has no gradient"):
        wb.attribute(tiny.model(), tiny.PAIRS, method=method, metric="kl")
