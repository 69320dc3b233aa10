import pytest
import torch

import workbench as wb
from tests import tiny
from tests.tiny import edit_site
from workbench.models.forward import activations, run
from workbench.models.hooks import has_hooks, hooked, read_sites
from workbench.models.points import FINAL
from workbench.models.sites import resolve_sites, site_names
from workbench.models.token_batch import TokenBatch

IDS = torch.tensor([[0, 7, 300, 12, 45, 99], [0, 31, 8, 77, 200, 5]])
RESID = "blocks.0.hook_resid_post"


def bend(x, place=None):
    return x * torch.linspace(-1, 2, x.shape[-1])


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_bridge_and_the_hook_free_pass_agree_at_every_site(family):
    model = tiny.model(family)
    assert not has_hooks(model)
    found = read_sites(model, IDS, "*")
    sites = resolve_sites(model, "*")
    walked = activations(TokenBatch.of(model.anatomy, IDS.tolist()), sites)
    for site in sites:
        assert found[site.name].abs().max() > 0.01
        torch.testing.assert_close(walked[site.name], found[site.name], atol=1e-4, rtol=1e-4, msg=site.name)
    bias = model.anatomy.blocks[1].o.bias
    heads = found["blocks.1.attn.hook_result"].sum(2) + (0 if bias is None else bias)
    torch.testing.assert_close(heads, found["blocks.1.hook_attn_out"], atol=1e-4, rtol=1e-4)
    values = found["blocks.1.attn.hook_v"]
    clip = model.anatomy.blocks[1].clip or torch.inf
    values = values.repeat_interleave(4 // values.shape[2], 2).clamp(-clip, clip)
    z = torch.einsum("bqhk,bkhe->bqhe", found["blocks.1.attn.hook_pattern"], values)
    torch.testing.assert_close(z, found["blocks.1.attn.hook_z"], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_an_edit_of_any_site_has_its_true_effect_or_is_refused(family):
    model = tiny.model(family)
    plain, span, refused = model(IDS), TokenBatch.of(model.anatomy, IDS.tolist()), []
    for site in resolve_sites(model, ["blocks.1.*", FINAL]):
        try:
            with edit_site(model, site.name, bend):
                edited, carried = model(IDS), run(TokenBatch.of(model.anatomy, IDS.tolist()))
        except wb.WorkbenchError:
            refused.append(site.kind)
            continue
        assert (edited - plain).abs().max() > 1e-3, site.name
        tapped = run(
            span,
            lambda *call, at=site.point: bend(call[2]) if call[:2] == at else call[2],
            watch=[site.point],
        )
        for final in (carried, tapped):
            torch.testing.assert_close(edited, model.anatomy.logits(final), atol=2e-4, rtol=1e-4)
    assert refused == ["attn.hook_pattern"] * (family == "opt") + ["attn.hook_result"]


@pytest.mark.parametrize("family", ["gpt2", "opt", "gemma2"])
def test_a_vector_added_mid_block_reaches_the_skip_path_in_any_order_of_hooks(family):
    model, vector = tiny.model(family), torch.linspace(1, 2, 32)
    with (
        edit_site(model, "blocks.0.hook_resid_mid", lambda x, _: 2 * x + vector),
        edit_site(model, ["blocks.0.hook_mlp_out", "blocks.0.hook_attn_out"], lambda x, _: 0 * x),
        edit_site(model, "blocks.0.hook_resid_pre", lambda x, _: torch.ones_like(x)),
    ):
        out = read_sites(model, IDS, RESID)[RESID]
    torch.testing.assert_close(out, (2 + vector).expand_as(out))


@pytest.mark.parametrize("family", ["gpt2", "llama", "opt"])
def test_positions_follow_each_row_under_padding_on_either_side(family):
    model, short = tiny.model(family), [0, 7, 300]
    ids = torch.tensor([[9, 9, *short], [*short, 9, 9]])
    with edit_site(model, RESID, bend, positions=[1, -1]):
        alone, padded = model(short)[0], model(ids, attention_mask=(ids != 9).long())
    assert (alone - model(short)[0]).abs().amax(-1).gt(1e-3).tolist() == [False, True, True]
    torch.testing.assert_close(padded[0, 2:], alone, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(padded[1, :3], alone, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "mistral", "opt"])
@pytest.mark.parametrize(("given", "meant"), [(None, None), ([2, 5], [2, 5]), (-1, 3)])
def test_generation_with_a_cache_equals_running_the_whole_text_again(family, given, meant):
    model, prompt = tiny.model(family), [0, 7, 300, 12]
    seen = []
    with edit_site(model, RESID, bend, positions=given), hooked(model, FINAL, seen.append):
        new = model.generate(prompt, max_new_tokens=4)
    whole = torch.tensor([prompt + new[:3]])
    with edit_site(model, RESID, bend, positions=meant):
        expected = read_sites(model, whole, FINAL)[FINAL]
    assert [x.shape[1] for x in seen] == [4, 1, 1, 1]
    torch.testing.assert_close(torch.cat(seen, 1), expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(expected, read_sites(model, whole, FINAL)[FINAL], atol=1e-2)


def test_skipped_positions_and_a_bos_in_the_text_pass_bit_for_bit():
    model, ids = tiny.model(), torch.tensor([[0, 7, 0, 12]])
    plain = read_sites(model, ids, RESID)[RESID]
    with edit_site(model, RESID, bend, skip=1):
        edited = read_sites(model, ids, RESID)[RESID]
    assert (edited == plain).all(-1).tolist() == [[True, False, True, False]]


def test_an_error_removes_our_hooks_and_leaves_the_users():
    model, seen = tiny.model(), []
    plain = model(IDS)
    with model.bridge.blocks[0].hook_out.register_forward_hook(lambda *_: seen.append(1)):
        with pytest.raises(ZeroDivisionError), edit_site(model, RESID, lambda x, _: 1 / 0):
            model(IDS)
        seen.clear()
        assert torch.equal(model(IDS), plain)
        assert seen == [1]
    assert not has_hooks(model)


def test_hooks_added_through_the_bridge_count_and_the_bridges_own_do_not():
    model = tiny.fresh_model("opt")
    with model.bridge.hooks(fwd_hooks=[(RESID, lambda x, hook: x)]):
        assert has_hooks(model)
    model.bridge.run_with_cache(IDS)
    assert not has_hooks(model)


def test_an_edit_that_reaches_no_position_warns():
    with pytest.warns(wb.WorkbenchWarning, match="changed nothing"):  # noqa: SIM117
        with edit_site(tiny.model(), RESID, bend, positions=40):
            tiny.model()(IDS)


def test_reading_stops_after_the_last_site():
    model, seen = tiny.model(), []
    with hooked(model, "blocks.0.hook_mlp_out", seen.append):
        read_sites(model, IDS, "blocks.0.attn.hook_z")
        assert not seen
        read_sites(model, IDS, RESID)
    assert len(seen) == 1


def test_sites_by_pattern_by_bridge_name_and_by_mistake():
    model = tiny.model()
    names = [site.name for site in resolve_sites(model, ["blocks.*.hook_mlp_out", "blocks.1.hook_in"])]
    assert names == ["blocks.0.hook_mlp_out", "blocks.1.hook_mlp_out", "blocks.1.hook_resid_pre"]
    with pytest.raises(wb.WorkbenchError, match=r"Did you mean 'blocks\.1\.hook_resid_pre'"):
        resolve_sites(model, [RESID, "blocks.1.hook_resid_pr"])
    with pytest.raises(wb.WorkbenchError, match="side by side"):
        resolve_sites(tiny.model("neox"), "blocks.0.hook_resid_mid")


def test_any_module_is_read_and_edited_by_path():
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(2, 5), torch.nn.ReLU(inplace=True), torch.nn.Linear(5, 1))
    x = torch.randn(8, 2)
    assert site_names(net) == ["0", "1", "2"]
    assert torch.equal(read_sites(net, x, ["0", "2"])["0"], net[0](x))
    with edit_site(net, "1", lambda h, _: 2 * h):
        torch.testing.assert_close(net(x), net[2](2 * net[0](x).relu()))


def test_a_plain_transformers_model_keeps_its_positions_while_generating():
    plain, seen = tiny.hf_model("llama"), []

    def note(x, place):
        seen.extend(place.positions[0].tolist())
        return x

    with edit_site(plain, "model.layers.0.self_attn", note, skip=1):
        plain.generate(IDS[:1, 1:4], max_new_tokens=3, min_new_tokens=3, do_sample=False)
    assert seen == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("pattern", "layers"),
    [
        ("blocks.[0-11].hook_resid_post", range(12)),
        ("blocks.[9-11].hook_resid_post", [9, 10, 11]),
        ("blocks.[2, 10].hook_resid_post", [2, 10]),
        ("blocks.[0-1,7].hook_out", [0, 1, 7]),
        ("blocks.*.hook_out", range(12)),  # as `blocks.0.hook_out` does, and not the norms' `hook_out`
    ],
)
def test_a_pattern_means_the_layers_and_the_site_that_it_names(pattern, layers):
    sites = resolve_sites(tiny.model(num_hidden_layers=12), pattern)
    assert [site.name for site in sites] == [f"blocks.{layer}.hook_resid_post" for layer in layers]
