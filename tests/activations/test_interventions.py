import pytest
import torch

import workbench as wb
from tests import tiny
from workbench.models.hooks import has_hooks, read_sites

RESID, Z, PATTERN = "blocks.0.hook_resid_post", "blocks.1.attn.hook_z", "blocks.1.attn.hook_pattern"
IDS = torch.tensor([[0, 7, 300, 12, 45], [0, 31, 8, 77, 200]])
VECTOR = torch.linspace(-2, 3, 32)


def read(model, site, ids=IDS):
    return read_sites(model, ids, site)[site]


def test_zeroing_a_head_equals_zeroing_its_output_weights():
    model, cut = tiny.model("qwen3"), tiny.hf_model("qwen3")
    cut.model.layers[1].self_attn.o_proj.weight.data[:, 32:48] = 0
    with wb.zero_ablate(model, Z, heads=2):
        torch.testing.assert_close(model(IDS), cut(IDS).logits, atol=1e-4, rtol=1e-4)
        new = model.generate([0, 7, 300], max_new_tokens=8)
    assert new == cut.generate(IDS[:1, :3], max_new_tokens=8, do_sample=False)[0, 3:].tolist()
    assert new != model.generate([0, 7, 300], max_new_tokens=8)


def test_an_edit_holds_at_its_position_in_the_bridges_own_generation():
    model, options = tiny.model(), {"max_new_tokens": 5, "do_sample": False, "verbose": False}
    with wb.add_direction(model, RESID, VECTOR, scale=5, positions=[3, 6]):
        ours, theirs = (
            model.generate(IDS[0].tolist(), max_new_tokens=5),
            model.bridge.generate(IDS[:1], **options),
        )
    assert theirs[0, 5:].tolist() == ours
    assert ours != model.generate(IDS[0].tolist(), max_new_tokens=5)


def test_interventions_compose_in_order_and_can_be_used_again():
    model = tiny.model()
    zero, add = wb.zero_ablate(model, RESID, units=[0, 1]), wb.add_direction(model, RESID, VECTOR, scale=2)
    expected = read(model, RESID) + 2 * VECTOR
    with zero, add:
        torch.testing.assert_close(read(model, RESID)[..., 2:], expected[..., 2:])
        assert (read(model, RESID)[..., :2] == 2 * VECTOR[:2]).all()
    with add, zero:
        assert not read(model, RESID)[..., :2].any()
    assert not has_hooks(model)


def test_the_mean_comes_from_the_unedited_model_and_spares_the_first_position():
    model = tiny.model()
    plain, store = read(model, Z), wb.cache(model, IDS, sites=Z)
    expected = plain.clone()
    expected[:, 1:, 3] = plain[:, 1:, 3].mean((0, 1))
    with wb.zero_ablate(model, RESID):
        from_text = wb.mean_ablate(model, Z, IDS, heads=3)
    for ablation in (from_text, wb.mean_ablate(model, Z, store, heads=3)):
        with ablation:
            torch.testing.assert_close(read(model, Z), expected, atol=1e-5, rtol=1e-4)
    with pytest.raises(wb.WorkbenchError, match="other weights"):
        wb.mean_ablate(tiny.model(seed=1), Z, store)


def test_patching_the_whole_stream_gives_the_sources_logits():
    model = tiny.model("opt")
    for source in (IDS.flip(0), {RESID: read(model, RESID, IDS.flip(0))}):
        with wb.patch(model, RESID, source):
            torch.testing.assert_close(model(IDS), model(IDS.flip(0)))


def test_a_patch_from_the_end_lines_up_unequal_prompts_and_leaves_generated_tokens():
    model, last = tiny.model(), "blocks.1.hook_resid_post"
    sources = ["The king", "When Mary and John met John gave a book to"]
    with wb.patch(model, last, sources, positions=-1):
        found = model(IDS)
    expected = torch.stack([model(model.encode(text))[0, -1] for text in sources])
    torch.testing.assert_close(found[:, -1], expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(found[:, :-1], model(IDS)[:, :-1])
    with wb.patch(model, last, IDS[1]):
        first, *rest = model.generate(IDS[0].tolist(), max_new_tokens=4)
    assert first == model(IDS[1])[0, -1].argmax()
    assert rest == model.generate([*IDS[0].tolist(), first], max_new_tokens=3)


def test_a_heads_pattern_is_patched():
    model = tiny.model()
    expected = read(model, PATTERN).clone()
    expected[:, :, 1] = expected[1, :, 1]
    with wb.patch(model, PATTERN, IDS[1], heads=1):
        torch.testing.assert_close(read(model, PATTERN), expected)


def test_projecting_out_removes_the_span_and_nothing_else():
    model, other = tiny.model(), torch.ones(32)
    plain, directions = read(model, RESID), torch.stack([VECTOR, other, VECTOR + other])
    with wb.project_out(model, RESID, directions):
        found = read(model, RESID)
    torch.testing.assert_close(found, plain - plain @ directions[:2].pinverse() @ directions[:2])
    assert (plain @ VECTOR).abs().mean() > 1000 * (found @ VECTOR).abs().max()


def test_a_steering_vector_gets_its_gradient():
    model, vector = tiny.model(), torch.zeros(32, requires_grad=True)

    def logit(direction):
        with wb.add_direction(model, RESID, direction, positions=-1):
            return model(IDS)[0, -1, 5]

    logit(vector).backward()
    slope = (logit(0.003 * VECTOR) - logit(-0.003 * VECTOR)) / 0.006
    assert abs(slope) > 0.01
    assert float(vector.grad @ VECTOR) == pytest.approx(float(slope), rel=0.02)


def test_a_plain_module_takes_every_intervention():
    torch.manual_seed(0)
    net, x = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Tanh()), torch.randn(6, 2)
    with wb.mean_ablate(net, "0", x):
        found = net(x)
    torch.testing.assert_close(found, net[0](x).mean(0).tanh().expand(6, 3))
    with wb.patch(net, "0", -x, units=1), wb.project_out(net, "0", [0, 0, 2.0]):
        found = net(x)
    torch.testing.assert_close(found, torch.stack([net(x)[:, 0], net(-x)[:, 1], torch.zeros(6)], 1))


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda m: wb.zero_ablate(m, Z, heads=4), "heads 0 to 3"),
        (lambda m: wb.zero_ablate(m, RESID, heads=0), "no heads"),
        (lambda m: wb.zero_ablate(m, RESID, positions=1.5), "whole number"),
        (lambda m: wb.add_direction(m, RESID, torch.ones(1)), "has 1 values"),
        (lambda m: wb.project_out(m, RESID, torch.zeros(32)), "all zeros"),
        (lambda m: wb.patch(m, RESID, [0, 1, 2]), "equally long"),
        (lambda m: wb.patch(m, RESID, [0, 1, 2], positions=3), "too few"),
        (lambda m: wb.patch(m, RESID, IDS[[0, 1, 1]]), "one for each row"),
    ],
)
def test_a_mistake_is_an_error_and_leaves_no_hook(make, reason):
    with pytest.raises(wb.WorkbenchError, match=reason), make(tiny.model()):
        tiny.model()(IDS)
    assert not has_hooks(tiny.model())


@pytest.mark.cuda
def test_cuda_gives_the_cpus_edits_and_sweeps():
    found = []
    for device in ("cpu", "cuda"):
        model = tiny.model(device=device)
        with (
            wb.mean_ablate(model, Z, IDS, heads=1),
            wb.patch(model, RESID, IDS[1], positions=-2),
            wb.project_out(model, RESID, VECTOR),
            wb.add_direction(model, RESID, VECTOR, positions=1),
        ):
            logits = model(IDS).cpu()
        sweeps = [sweep(model, tiny.PAIRS).effects for sweep in (wb.sweep_heads, wb.sweep_positions)]
        found.append([logits, *sweeps])
    torch.testing.assert_close(*found, atol=1e-3, rtol=1e-3, equal_nan=True)


def test_a_patch_takes_numpy_ids_and_names_a_source_that_is_no_prompt():
    model, ids = tiny.model(), torch.tensor([0, 7, 300, 12])
    with wb.patch(model, "blocks.0.hook_resid_pre", list(ids.numpy())):
        patched = model([0, 1, 2, 3])
    assert torch.allclose(patched, model(ids), atol=1e-5)
    for source in (None, 7, wb.cache(model, [ids], sites="blocks.0.hook_resid_pre")):
        with pytest.raises(wb.WorkbenchError, match="A source is"):
            wb.patch(model, "blocks.0.hook_resid_pre", source)
