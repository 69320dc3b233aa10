"""Token attribution against integrated gradients through plain transformers, and a planted head."""

import numpy as np
import pytest
import torch

import workbench as wb
from tests import tiny
from tests.edges import planted


def plain(family, model, pair):
    """The metric as a function of how far each token has come from the baseline."""
    module, ids = tiny.hf_model(family), torch.tensor(model.encode(pair[0]))
    table = module.get_input_embeddings()(torch.arange(tiny.VOCABULARY)).detach()
    baseline = table.mean(0) / table.mean(0).norm() * table.norm(dim=1).mean()
    (answer,), (wrong,) = map(model.tokenize, pair[2:])

    def metric(own):
        own = torch.nn.functional.pad(own, (1, 0), value=1)[..., None]
        logits = module(inputs_embeds=baseline + own * (table[ids] - baseline)).logits[:, -1]
        return logits[:, answer] - logits[:, wrong]

    return metric, len(ids) - 1


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2"])
def test_scores_and_curves_are_those_of_plain_transformers(family):
    model, pair = tiny.model(family), tiny.PAIRS[2]
    found, (metric, count) = wb.attribute_tokens(model, [pair]), plain(family, model, pair)
    way = ((torch.arange(2000) + 0.5) / 2000)[:, None].repeat(1, count).requires_grad_()
    expected = torch.autograd.grad(metric(way).sum(), way)[0].mean(0)
    np.testing.assert_allclose(found.table["score"], expected, atol=0.02 * float(expected.abs().sum()))
    assert expected.abs().max() > 0.05
    ranks = torch.tensor(found.table["score"].rank(ascending=False).to_numpy())
    first = (ranks <= torch.arange(6)[:, None]).float()  # the prompt has five tokens
    curves = found.curves.set_index("curve")["value"]
    for name, own in (("insertion", first), ("deletion", 1 - first)):
        values = metric(own).detach().numpy()
        np.testing.assert_allclose(curves[name], values, atol=1e-4)
        assert found.estimates[name].value == pytest.approx(np.trapezoid(values, dx=0.2), abs=1e-4)


@pytest.mark.parametrize("family", tiny.DENSE)
def test_a_prompts_scores_add_up_to_the_change_in_its_metric(family):
    found = wb.attribute_tokens(tiny.model(family), tiny.PAIRS[:2])
    sizes = found.table["score"].abs().sum() / 2
    assert found.spans["score"].sum() == pytest.approx(found.estimates["change"].value, abs=0.02 * sizes)
    assert sizes > 0.1


def test_the_copied_token_gets_the_score_and_beats_a_random_order():
    found = wb.attribute_tokens(planted.copier(), planted.PAIRS)
    best = found.table.loc[found.table.groupby("pair")["score"].idxmax()]
    assert list(best["token"]) == [f" {word}" for word in planted.WORDS]
    assert min(found.estimates[f"{name} lead"].low for name in ("insertion", "deletion")) > 0
    assert "“{noun}” gets the most" in found.summary()
    assert "beats a random order at insertion and deletion" in found.summary()
    assert "<img" in found._repr_html_()


def test_the_control_can_win():
    """A metric that only the prompt's one token moves leaves nothing to rank."""
    pairs = [(f" {word}", " person", " she", " he") for word in planted.WORDS]
    found = wb.attribute_tokens(tiny.model(), pairs)
    assert found.table["score"].abs().min() > 1e-3
    assert "is not shown to beat a random order" in found.summary()


def test_batches_change_nothing_and_a_chats_template_gets_no_score():
    model, pairs = tiny.chat_model(), wb.read_pairs(tiny.PAIRS[:3], chat=True)
    together, alone = (wb.attribute_tokens(model, pairs, batch_size=size) for size in (3, 1))
    assert wb.compare(together, alone, tolerance=1e-3).agrees
    assert "".join(together.table.query("pair == 0")["token"]) == tiny.PAIRS[0][0]


@pytest.mark.parametrize("family", tiny.EXPERTS)
def test_what_a_choice_of_experts_hides_from_gradients_is_reported(family):
    found = wb.attribute_tokens(tiny.model(family), tiny.PAIRS[:1])
    missed = abs(found.table["score"].sum() - found.estimates["change"].value)
    assert found.estimates["missed"].value == pytest.approx(missed, abs=1e-5)
    assert ("The model jumps" in found._caveat()) == (missed > 0.02 * found.table["score"].abs().sum())
    assert missed > 1e-3


def test_scores_that_do_not_settle_are_refused():
    with pytest.raises(wb.WorkbenchError, match="have not settled"):
        wb.attribute_tokens(tiny.model(), tiny.PAIRS[:1], metric=lambda logits, _: (1e5 * logits[:, 5]).sin())


@pytest.mark.filterwarnings("error")
def test_a_prompt_with_its_answers_gets_the_scores_of_its_pair_and_is_drawn_by_token():
    pair, model = planted.PAIRS[0], planted.copier()
    found = wb.attribute_tokens(model, pair["clean"], answer=pair["answer"], wrong=pair["wrong"])
    np.testing.assert_allclose(found.table["score"], wb.attribute_tokens(model, [pair]).table["score"])
    assert "The token “nurse” gets the most" in found.summary()
    assert len(found.plot().axes[0].patches) == 4
    with pytest.raises(wb.WorkbenchError, match="Say what to attribute"):
        wb.attribute_tokens(model, pair["clean"])
    with pytest.raises(wb.WorkbenchError, match="answers of their own"):
        wb.attribute_tokens(model, [pair], answer=" she")


def test_prompts_without_spans_are_summed_up_by_token():
    prompts = ["The nurse said that", "The nurse met John"]
    found = wb.attribute_tokens(tiny.model(), prompts, answer=" she", wrong=" he")
    most = found.table.groupby("token")["score"].mean().abs().idxmax()
    assert f"The token “{most.strip()}” gets the most" in found.summary()
