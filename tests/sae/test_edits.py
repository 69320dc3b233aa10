"""Edits of atoms in a running model."""

import warnings

import pytest
import torch

import workbench as wb
from tests import tiny
from tests.sae.text import SITE, busiest, dictionary, plain_edit
from workbench.models.hooks import read_sites
from workbench.sae.runs import read_site

MODEL = tiny.model()
IDS = torch.tensor([MODEL.encode(tiny.PAIRS[1][0])])


@pytest.mark.parametrize(
    ("alpha", "add", "positions"), [(1, 0, None), (-2, 0, [2, -1]), (1, 3, [4]), (0, -2, None)]
)
def test_an_edit_equals_one_written_by_hand_on_the_plain_model(alpha, add, positions):
    found, plain = dictionary(), tiny.hf_model()
    atoms = busiest(found, MODEL, 8)

    def by_hand(h):
        z = found.sae.encode(h)
        wanted = z.clone()
        wanted[..., atoms] = (1 - alpha) * z[..., atoms] + add
        edited, where = h.clone(), positions or slice(1, None)
        edited[:, where] += (found.sae.decode(wanted) - found.sae.decode(z))[:, where]
        return edited

    with plain_edit(plain, by_hand):
        expected = plain(IDS).logits
    with wb.edit_atoms(MODEL, found, atoms=atoms, alpha=alpha, add=add, positions=positions):
        torch.testing.assert_close(MODEL(IDS), expected, atol=1e-4, rtol=1e-4)
    assert (MODEL(IDS) - expected).abs().max() > 0.05


def test_what_is_not_active_or_not_trained_on_passes_bit_for_bit():
    found, ids = dictionary(), IDS.clone()
    ids[0, 4] = MODEL.tokenizer.bos_token_id
    h, logits = read_site(MODEL, ids, SITE), MODEL(ids)
    z = found.encode(h)[0]
    with wb.edit_atoms(MODEL, found, atoms=(z.sum(0) == 0).nonzero()[:, 0]):
        assert torch.equal(MODEL(ids), logits)
    with wb.edit_atoms(MODEL, found, atoms=range(found.latents)):
        edited = read_site(MODEL, ids, SITE)
    assert z[[0, 4]].any(1).all()
    assert [at for at in range(ids.shape[1]) if torch.equal(edited[0, at], h[0, at])] == [0, 4]
    torch.testing.assert_close(h[0, 2] - edited[0, 2], z[2] @ found.directions)


@pytest.mark.parametrize("positions", [None, [3, 6]])
def test_generation_with_a_cache_equals_rerunning_the_whole_text(positions):
    prompt = MODEL.encode("The nurse said that")
    with wb.edit_atoms(MODEL, dictionary(), atoms=[1, 2], add=15, positions=positions):
        steered, ids = MODEL.generate(prompt, max_new_tokens=6), list(prompt)
        for _ in range(6):
            ids.append(int(MODEL([ids])[0, -1].argmax()))
    assert steered == ids[len(prompt) :]
    assert steered != MODEL.generate(prompt, max_new_tokens=6)


def test_no_edit_outlives_an_exception():
    before = MODEL(IDS)
    with pytest.raises(KeyError), wb.edit_atoms(MODEL, dictionary(), atoms=0, add=9):
        raise KeyError
    assert torch.equal(MODEL(IDS), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"atoms": 48}, "atoms 0 to 47"),
        ({"atoms": [-1]}, "at least 0"),
        ({"atoms": [1.5]}, "whole number"),
        ({"atoms": []}, "empty"),
        ({"atoms": 1, "alpha": float("nan")}, "finite"),
        ({"atoms": 1, "positions": "last"}, "positions"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.edit_atoms(MODEL, dictionary(), **options)


@pytest.mark.parametrize("architecture", ["topk", "batchtopk", "relu", "gated", "jumprelu"])
def test_an_edit_that_screens_its_rows_equals_one_that_encodes_them_all(architecture):
    model, site = tiny.model(), "blocks.1.hook_resid_pre"
    ids = torch.randint(1, 400, (8, 30), generator=torch.Generator().manual_seed(0))
    h = read_sites(model, ids, site)[site]
    options = {"k": 4} if "topk" in architecture else {}
    with warnings.catch_warnings(action="ignore"):
        found = wb.train_sae(
            h.flatten(0, 1),
            site=site,
            architecture=architecture,
            latents=256,
            steps=3,
            batch_size=64,
            **options,
        )
    z = found.encode(h)
    atoms = (z != 0).sum((0, 1)).topk(2).indices.tolist()
    expected = h - z[..., atoms] @ found.directions[atoms]
    with wb.edit_atoms(model, found, atoms=atoms) as block:
        edited = read_sites(model, ids, site)[site]
    assert block.edit._screen.latents < 64
    assert (expected - h)[:, 1:].abs().max() > 0.01
    torch.testing.assert_close(edited[:, 1:], expected[:, 1:], atol=1e-5, rtol=1e-4)
