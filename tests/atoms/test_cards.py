"""Cards against values worked out one token at a time."""

import numpy as np
import pytest
import torch
from sae_lens import SAE

import workbench as wb
from tests import tiny
from tests.sae.planted import planted
from tests.sae.text import SITE, busiest, dictionary, sentences
from workbench.models.metrics import kl_divergence


def test_a_card_has_the_strongest_contexts_and_their_real_effect():
    model, found, texts = tiny.model(), dictionary(), sentences(40)
    (atom,), store = busiest(found, model, 1), wb.cache(model, texts, sites=[SITE])
    firings = store.index().assign(z=found.encode(store[SITE])[:, atom].numpy())
    peaks, changes = firings.sort_values("z", ascending=False).drop_duplicates("window").head(3), []
    for peak in peaks.itertuples():
        ids = [store.window(peak.window)[: peak.position + 1]]
        with wb.edit_atoms(model, found, atoms=atom, positions=-1):
            edited = model(ids)[:, -1]
        changes.append(float(kl_divergence(model(ids)[:, -1], edited)))
    for source in (texts, store):
        (card,) = wb.atom_cards(model, found, source, atoms=atom, examples=3).cards
        assert [context["example"] for context in card.contexts] == peaks["window"].tolist()
        assert [max(context["values"]) for context in card.contexts] == pytest.approx(
            peaks["z"].tolist(), rel=1e-4
        )
        marked = [context["tokens"][np.argmax(context["values"])] for context in card.contexts]
        assert marked == model.token_text(peaks["token"].tolist())
        assert card.counts.sum() == (firings["z"] > 0).sum() == round(card.density * len(store))
        assert 1e-3 < card.effect.value == pytest.approx(np.mean(changes), rel=1e-2)
        assert 0 < card.control.value != card.effect.value
    with pytest.raises(wb.WorkbenchError, match="store came from other weights"):
        wb.atom_cards(model, found, wb.cache(tiny.model(seed=1), texts, sites=[SITE]), atoms=atom)


@pytest.mark.parametrize(("family", "kind"), [("gpt2", "hook_resid_post"), ("llama", "mlp.hook_post")])
def test_promoted_tokens_are_those_that_a_large_dose_in_the_last_layer_makes_likeliest(family, kind):
    model, found = tiny.model(family), dictionary(family, f"blocks.1.{kind}")
    tokens = wb.atom_cards(model, found, sentences(5), atoms=3).cards[0].tokens
    doses = []
    for add in (1e5, -1e5):
        with wb.edit_atoms(model, found, atoms=3, add=add):
            doses.append(model([0, 300])[0, -1, : len(model.tokenizer)])
    assert tokens["promoted"][:3].tolist() == model.token_text((doses[0] - doses[1]).topk(3).indices.tolist())
    assert tokens["suppressed"][:3].tolist() == model.token_text(
        (doses[1] - doses[0]).topk(3).indices.tolist()
    )


def test_text_stays_text_and_an_idle_atom_says_so(tmp_path):
    model, found, texts = tiny.model(), dictionary(), ["<b>&$x$ a"]
    density = wb.evaluate_sae(model, found, texts).density
    busy, idle = int(density.argmax()), int(density.argmin())
    cards = wb.load_result(wb.atom_cards(model, found, texts, atoms=[busy, idle]).save(tmp_path / "cards"))
    page = cards._repr_html_()
    assert "&lt;</span>" in page
    assert "never fires" in page
    assert cards.to_frame()["density"].tolist() == [density[busy], 0]
    assert len(cards.plot().axes) == 2


def test_any_module_has_cards():
    h, true, _ = planted(rows=200)
    sae = SAE.from_dict({"architecture": "standard", "d_in": 32, "d_sae": 48, "metadata": {"hook_name": "0"}})
    sae.load_state_dict({"W_enc": true.T, "W_dec": true, "b_enc": torch.zeros(48), "b_dec": h.mean(0)})
    net = torch.nn.Sequential(torch.nn.Identity())
    cards = wb.atom_cards(net, sae, h, atoms=5, examples=4, readout=lambda output: output @ true[5])
    top, (card,) = ((h - h.mean(0)) @ true[5]).topk(4), cards.cards
    assert [context["example"] for context in card.contexts] == top.indices.tolist()
    assert card.effect.value == pytest.approx(float(top.values.mean()), rel=1e-4)
    assert card.control.high < card.effect.low
    assert f"example {top.indices[0]}" in cards._repr_html_()
