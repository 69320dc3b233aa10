"""One SAE by each of its routes: a release, its repository, a folder, memory, and sparsify's files."""

import json

import pytest
import sae_lens
import torch
from safetensors.torch import save_file

import workbench as wb
from tests import tiny
from tests.sae.text import SITE, lens_sae, sentences

pytestmark = pytest.mark.filterwarnings(r"ignore:\s*(This SAE has non-empty|You are loading an SAE using)")
H = 3 * torch.randn(50, 32, generator=torch.Generator().manual_seed(1)) + 2
CENTRED = H - H.mean(1, keepdim=True)
OLD = {"model_name": "gpt2-small", "d_in": 32, "d_sae": 40, "dtype": "torch.float32"}


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Writes an SAE's folder, which then stands in for the hub."""
    loaders = sae_lens.loading.pretrained_sae_loaders

    def write(path, config, weights=None):
        (folder := tmp_path / path).mkdir(parents=True)
        (folder / "cfg.json").write_text(json.dumps(config))
        save_file(weights or lens_sae().state_dict(), folder / "sae_weights.safetensors")

        def fetch(repo_id, filename, **options):
            file = folder / filename.rsplit("/")[-1].replace("config", "cfg")
            if not file.exists():
                raise loaders.EntryNotFoundError(filename)
            return str(file)

        monkeypatch.setattr(loaders, "hf_hub_download", fetch)
        return folder

    return write


def test_the_releases_centring_holds_by_every_route(publish, tmp_path):
    site, repository = "blocks.8.hook_resid_pre", "jbloom/GPT2-Small-SAEs-Reformatted"
    folder = publish("copy", OLD | {"hook_point": site})
    in_memory = sae_lens.SAE.load_from_disk(folder), sae_lens.SAE.from_pretrained(repository, site)
    routes = [("gpt2-small-res-jb", site), (repository, site), (folder,), *zip(in_memory)]
    for number, route in enumerate(routes):
        found = wb.load_sae(wb.load_sae(*route).save(tmp_path / str(number)))
        torch.testing.assert_close(found.encode(H), lens_sae().encode(CENTRED))
        assert bool(found.notes) == (number > 1)


@pytest.mark.parametrize(
    ("recorded", "seen"),
    [
        ({"sae_lens_training_version": "3.2.0", "model_name": "pythia-70m"}, CENTRED),
        ({"sae_lens_training_version": "3.19.2"}, H),
        (
            {
                "sae_lens_training_version": "2.1.0",
                "model_from_pretrained_kwargs": {"center_writing_weights": False},
            },
            H,
        ),
        ({"model_from_pretrained_kwargs": {}}, H),
        ({"model_name": "pythia-70m"}, H),
    ],
)
def test_an_old_sae_has_the_processing_of_the_saelens_that_trained_it(recorded, seen, publish):
    found = wb.load_sae(publish("old", OLD | {"hook_name": SITE} | recorded))
    torch.testing.assert_close(found.encode(H), lens_sae().encode(seen))


def test_a_folder_in_the_hubs_cache_gets_its_releases_input_scale(publish):
    release = sae_lens.loading.pretrained_saes_directory.get_pretrained_saes_directory()["gpt2-small-mlp-tm"]
    site = "blocks.0.hook_mlp_out"
    path = f"models--{release.repo_id.replace('/', '--')}/snapshots/0/{release.saes_map[site]}"
    folder = publish(path, OLD | {"hook_point": site, "normalize_activations": True})
    wanted = lens_sae().encode(CENTRED * release.norm_scaling_factor[site])
    for route in [(folder,), (release.repo_id, release.saes_map[site])]:
        torch.testing.assert_close(wb.load_sae(*route).encode(H), wanted, atol=1e-4, rtol=1e-4)


def test_a_release_names_its_model_where_its_loader_names_the_base(publish):
    weights = {f"{part}.weight": torch.eye(32) for part in ("encoder", "decoder")}
    weights |= {name: torch.zeros(32) for name in ("encoder.bias", "decoder.bias", "log_jumprelu_threshold")}
    publish("distilled", {"d_model": 32, "expansion_factor": 1, "hook_point_in": SITE}, weights)
    found, model = wb.load_sae("llama_scope_r1_distill", "l0r_800m_slimpajama"), tiny.fresh_model("llama")
    model.name = "deepseek-ai/DeepSeek-R1-Distill-Llama-8B"
    assert wb.rank_atoms(model, found, tiny.PAIRS).table["score"][0] != 0
    model.name = "meta-llama/Llama-3.1-8B"
    with pytest.raises(wb.WorkbenchError, match="made for deepseek-ai"):
        wb.rank_atoms(model, found, tiny.PAIRS)


def sparsified(folder, extra=None, **settings):
    """Writes an SAE as sparsify does, and returns its forward pass."""
    sae = lens_sae()
    weights = {"encoder.weight": sae.W_enc.T.contiguous(), "encoder.bias": sae.b_enc}
    weights = {name: x.bfloat16() for name, x in (weights | {"W_dec": sae.W_dec, "b_dec": sae.b_dec}).items()}
    folder.mkdir(parents=True)
    save_file(weights | (extra or {}), folder / "sae.safetensors")
    usual = {"d_in": 32, "k": 5, "num_latents": 40, "expansion_factor": 32, "normalize_decoder": True}
    (folder / "cfg.json").write_text(json.dumps(usual | settings))
    encoder, bias, decoder, centre = (x.float() for x in weights.values())

    def forward(h):
        values, atoms = ((h - centre) @ encoder.T + bias).relu().topk(5)
        return (values[..., None] * decoder[atoms]).sum(-2) + centre

    return forward


@pytest.mark.parametrize("path", ["layers.0", "layers.1.mlp", "layers.0.attention/seed1", "embed_in"])
@torch.no_grad()
def test_a_sparsify_folder_is_spliced_in_at_its_module(path, tmp_path):
    model, plain, texts = tiny.model("neox"), tiny.hf_model("neox"), sentences(8)
    forward, left_out = sparsified(tmp_path / "run" / path), model.tokenize(" she")
    run = {"sae": {}, "model": model.name, "ctx_len": 32, "exclude_tokens": left_out}
    (tmp_path / "run" / "config.json").write_text(json.dumps(run))
    losses = []
    for ids in (torch.tensor([model.tokenize(text)]) for text in texts):  # this tokenizer adds no BOS
        kept = (torch.arange(ids.shape[1]) > 0) & (ids[0] != left_out[0])

        def splice(module, args, output, kept=kept):
            h = output[0] if isinstance(output, tuple) else output
            h[:, kept] = forward(h[:, kept])

        with plain.base_model.get_submodule(path.partition("/")[0]).register_forward_hook(splice):
            each = torch.nn.functional.cross_entropy(plain(ids).logits[0, :-1], ids[0, 1:], reduction="none")
        losses.append(each[kept[:-1]])
    found = wb.load_sae(tmp_path / "run", path)
    torch.testing.assert_close(sae_lens.SAE.load_from_disk(found.save(tmp_path / "ours"))(H), forward(H))
    for source in (tmp_path / "run" / path, tmp_path / "ours"):
        loss = wb.evaluate_sae(model, source, texts)["ce_spliced"].value
        assert loss == pytest.approx(float(torch.cat(losses).mean()), rel=1e-4)
    with pytest.raises(wb.WorkbenchError, match="made for"):
        wb.evaluate_sae(tiny.model("llama"), found, texts)


def test_a_renamed_sparsify_folder_needs_its_site(tmp_path):
    sparsified(tmp_path / "mine")
    with pytest.raises(wb.WorkbenchError, match="Name it with site="):
        wb.rank_atoms(tiny.model(), tmp_path / "mine", tiny.PAIRS)
    assert wb.rank_atoms(tiny.model(), tmp_path / "mine", tiny.PAIRS, site="h.0").table["score"][0] != 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"transcode": True}, "transcoder"),
        ({"activation": "groupmax"}, "groupmax"),
        ({"signed": True}, "signed"),
        ({"extra": {"W_skip": torch.eye(32)}}, "W_skip"),
        ({"d_in": 8}, "cannot open"),
    ],
)
def test_what_else_sparsify_saves_is_refused(settings, message, tmp_path):
    sparsified(tmp_path / "layers.0", **settings)
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.load_sae(tmp_path / "layers.0")
