"""SAELens's SAEs in our analyses: converted where that is exact, and refused otherwise."""

import json

import pytest
import sae_lens
import torch
from sae_lens import TrainingSAE

import workbench as wb
from tests import tiny
from tests.sae.text import dictionary, lens_sae

H = 3 * torch.randn(50, 32, generator=torch.Generator().manual_seed(1)) + 2


@pytest.mark.parametrize(
    "config",
    [
        {"architecture": "standard", "apply_b_dec_to_input": False},
        {"architecture": "standard", "normalize_activations": "constant_norm_rescale"},
        {"architecture": "topk", "k": 5, "normalize_activations": "layer_norm"},
        {"architecture": "topk", "k": 5, "rescale_acts_by_decoder_norm": True},
        {"architecture": "abstopk", "k": 5},
        {"architecture": "gated"},
        {"architecture": "jumprelu"},
    ],
)
def test_an_atoms_share_is_what_saelens_decodes_for_it(config, tmp_path):
    sae = lens_sae(**config)
    sae.save_model(tmp_path / "theirs")
    atom = int(sae.encode(H).abs().sum(0).argmax())
    expected = sae(H) - sae.decode(sae.encode(H).index_fill(1, torch.tensor(atom), 0))
    assert expected.abs().max() > 1
    ours = wb.load_sae(tmp_path / "theirs")
    for found in (ours, wb.load_sae(sae), wb.load_sae(ours.save(tmp_path / "ours"))):
        torch.testing.assert_close(
            found.encode(H)[:, atom, None] * found.directions[atom], expected, atol=1e-4, rtol=1e-4
        )
        torch.testing.assert_close(found.reconstruct(H), sae(H), atol=1e-4, rtol=1e-4)
    assert wb.rank_atoms(tiny.model(), tmp_path / "theirs", tiny.PAIRS).to_frame()["score"][0] != 0


def test_an_sae_of_heads_takes_them_flattened():
    sae = lens_sae(reshape_activations="hook_z", metadata={"hook_name": "blocks.1.attn.hook_z"})
    torch.testing.assert_close(wb.load_sae(sae).encode(H), sae.encode(H.view(50, 4, 8)))
    assert wb.rank_atoms(tiny.model(), sae, tiny.PAIRS).to_frame()["score"][0] != 0


@pytest.mark.filterwarnings(r"ignore:\s*This SAE has non-empty")
def test_an_sae_of_a_centred_model_scores_as_it_does_on_that_model():
    plain = tiny.hf_model()
    body = plain.transformer
    writers = [body.wte, body.wpe, *(part.c_proj for block in body.h for part in (block.attn, block.mlp))]
    plain.config.tie_word_embeddings = False
    plain.lm_head.weight = torch.nn.Parameter(plain.lm_head.weight.clone())
    for weight in (weight for writer in writers for weight in writer.parameters()):
        weight.data -= weight.mean(-1, keepdim=True)
    centred = wb.load_model(plain, tokenizer=tiny.tokenizer(), device="cpu")
    declared = lens_sae(metadata={"model_from_pretrained_kwargs": {"center_writing_weights": True}})

    def measured(model, sae):
        scores = wb.rank_atoms(model, sae, tiny.PAIRS).to_frame().sort_values("atom")["score"].tolist()
        evaluation = wb.evaluate_sae(model, sae, max_tokens=200)
        return [*scores, evaluation["kl"].value, evaluation["variance_explained"].value]

    expected = measured(centred, lens_sae())
    assert measured(tiny.model(), declared) == pytest.approx(expected, abs=1e-4)
    assert measured(tiny.model(), lens_sae()) != pytest.approx(expected, abs=1e-3)


@pytest.mark.filterwarnings(r"ignore:\s*This SAE has non-empty")
@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"metadata": {"model_name": "gpt2-medium"}}, "made for gpt2-medium"),
        ({"metadata": {"hook_name": "blocks.7.hook_resid_pre"}}, "no site"),
        ({"metadata": {"hook_name": None}}, "Name it with site="),
        ({"d_in": 8}, "width 8"),
        (
            {
                "metadata": {
                    "hook_name": "blocks.1.attn.hook_z",
                    "model_from_pretrained_kwargs": {"refactor_factored_attn_matrices": True},
                }
            },
            "refactor_factored_attn_matrices",
        ),
        ({"normalize_activations": "expected_average_only_in"}, "not folded"),
        ({"architecture": "transcoder", "d_out": 32, "apply_b_dec_to_input": False}, "does not rebuild"),
        ({"architecture": "batchtopk", "k": 3, "kind": TrainingSAE}, "training form"),
    ],
)
def test_an_sae_made_for_something_else_is_refused(config, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.ablate_atoms(tiny.model(), lens_sae(**config), tiny.PAIRS, atoms=[0])


def test_our_own_dictionary_knows_its_weights_and_site():
    found, other = dictionary(), tiny.model(seed=1)
    with pytest.raises(wb.WorkbenchError, match="other weights"):
        wb.rank_atoms(other, found, tiny.PAIRS)
    assert "another model" in wb.rank_atoms(other, found.for_model(other), tiny.PAIRS).summary()
    with pytest.raises(wb.WorkbenchError, match="was trained at"):
        wb.rank_atoms(tiny.model(), found, tiny.PAIRS, site="blocks.1.hook_resid_post")
    same = [
        wb.rank_atoms(tiny.model(), found, tiny.PAIRS, site=at) for at in (None, "blocks.0.hook_resid_post")
    ]
    assert same[0].to_frame().equals(same[1].to_frame())


def test_a_saelens_checkpoint_gets_its_scale(tmp_path):
    sae = lens_sae(normalize_activations="expected_average_only_in")
    sae.save_model(tmp_path)
    (tmp_path / "activation_scaler.json").write_text(json.dumps({"scaling_factor": 0.25}))
    torch.testing.assert_close(wb.load_sae(tmp_path).reconstruct(H), sae(H / 4) * 4)


def test_a_release_loads_through_saelens(tmp_path, monkeypatch):
    """The hub is replaced by a folder in the release's layout."""
    sae = lens_sae(d_in=768)
    sae.save_model(tmp_path)
    config = {"model_name": "gpt2-small", "hook_point": "blocks.8.hook_resid_pre", "dtype": "torch.float32"}
    (tmp_path / "cfg.json").write_text(json.dumps(config | {"d_in": 768, "d_sae": 40}))
    loaders = sae_lens.loading.pretrained_sae_loaders

    def fetch(repo_id, filename, **options):
        path = tmp_path / filename.rsplit("/")[-1]
        if not path.exists():
            raise loaders.EntryNotFoundError(filename)
        return str(path)

    monkeypatch.setattr(loaders, "hf_hub_download", fetch)
    found = wb.load_sae("gpt2-small-res-jb", "blocks.8.hook_resid_pre")
    assert torch.equal(found.directions, sae.W_dec)
    assert found.centres_input
    with pytest.raises(wb.WorkbenchError, match="Did you mean 'gpt2-small-res-jb'"):
        wb.load_sae("gpt2-small-res-jp", "blocks.8.hook_resid_pre")
    with pytest.raises(wb.WorkbenchError, match="Valid IDs"):
        wb.load_sae("gpt2-small-res-jb", "blocks.99")


@pytest.mark.parametrize("name", ["cfg.json", "sae_weights.safetensors"])
def test_a_damaged_folder_is_refused(name, tmp_path):
    lens_sae().save_model(tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-20])
    with pytest.raises(wb.WorkbenchError, match="cannot open"):
        wb.load_sae(tmp_path)
    (tmp_path / name).unlink()
    with pytest.raises(wb.WorkbenchError, match="is not a folder with"):
        wb.load_sae(tmp_path)


def test_a_dictionary_cannot_be_changed_through_its_sae():
    found = wb.load_sae(lens_sae())
    before = found.reconstruct(H)
    found.sae.W_dec.data.zero_()
    assert torch.equal(found.reconstruct(H), before)


def test_a_dictionary_cannot_be_changed_through_its_directions():
    found = wb.load_sae(lens_sae())
    before = found.reconstruct(H)
    found.directions.mul_(10)
    assert torch.equal(found.reconstruct(H), before)
