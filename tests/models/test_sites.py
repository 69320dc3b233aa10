"""Nodes and transformers' module names as sites, against hooks on the plain model."""

import copy
from contextlib import ExitStack

import pytest
import torch

import workbench as wb
from tests import tiny
from workbench.models.hooks import read_sites
from workbench.models.sites import resolve_sites

IDS = torch.tensor([[0, 7, 300, 12, 45], [0, 31, 8, 77, 200]])
OTHER = IDS.flip(1)
Z = "blocks.1.attn.hook_z"


def logits(model, edit):
    with edit:
        found = model(IDS)
    assert not torch.allclose(found, model(IDS), atol=1e-3)
    return found


@pytest.mark.parametrize("family", tiny.FAMILIES)
@torch.no_grad()
def test_a_module_name_is_that_modules_output_or_is_refused(family):
    model, plain, outputs, taken = tiny.model(family), tiny.hf_model(family), {}, set()
    with ExitStack() as stack:
        for name, module in plain.named_modules():
            hook = lambda _, __, out, name=name: outputs.update({name: copy.deepcopy(out)})  # noqa: E731
            stack.enter_context(module.register_forward_hook(hook))
        plain(IDS)
    for name, output in outputs.items():
        try:
            sites = resolve_sites(model, [name, name.partition(".")[2] or name])
        except wb.WorkbenchError:
            continue
        (found,) = read_sites(model, IDS, sites).values()
        wanted = output[0] if isinstance(output, tuple) else output
        torch.testing.assert_close(found.flatten(), wanted.flatten(), atol=1e-4, rtol=1e-4, msg=name)
        taken.add(sites[0].kind)
    assert taken >= {"hook_embed", "hook_resid_post", "hook_attn_out", "hook_mlp_out", "ln_final.hook_out"}


def test_a_module_before_gemmas_norm_is_not_taken_for_what_is_written():
    with pytest.raises(wb.WorkbenchError, match="this one's is none"):
        wb.zero_ablate(tiny.model("gemma2"), "layers.0.mlp")


@pytest.mark.parametrize("family", ["gpt2", "qwen3", "gemma2"])
def test_a_node_is_edited_as_its_site_is(family):
    model = tiny.model(family)
    direction, store = torch.linspace(-2, 3, model.shape.d_head), wb.cache(model, OTHER, sites=Z)
    edits = [
        (wb.zero_ablate,),
        (wb.mean_ablate, store),
        (wb.patch, OTHER),
        (wb.patch, read_sites(model, OTHER, Z)),
        (wb.add_direction, direction),
        (wb.project_out, direction),
    ]
    for edit, *given in edits:
        wanted = logits(model, edit(model, Z, *given, heads=[0, 3]))
        torch.testing.assert_close(logits(model, edit(model, ["a1.h0", "a1.h3"], *given)), wanted)
    for node, site in {"m0": "blocks.0.hook_mlp_out", "input": "blocks.0.hook_resid_pre"}.items():
        wanted = logits(model, wb.patch(model, site, OTHER))
        for source in (OTHER, {node: read_sites(model, OTHER, site)[site]}):
            assert torch.equal(logits(model, wb.patch(model, node, source)), wanted)


def test_a_circuit_stands_for_its_heads_and_mlps():
    model, cut = tiny.model("llama"), tiny.hf_model("llama")
    circuit = wb.Circuit.from_edges(model, ["input->m0", "m0->a1.h2<v>", "a1.h2->logits"])
    cut.model.layers[0].mlp.down_proj.weight.data[:] = 0
    cut.model.layers[1].self_attn.o_proj.weight.data[:, 16:24] = 0
    for nodes in (circuit, circuit.nodes[1:]):
        found = logits(model, wb.zero_ablate(model, nodes))
        torch.testing.assert_close(found, cut(IDS).logits, atol=1e-4, rtol=1e-4)
    assert resolve_sites(model, circuit.nodes)[0].name == "blocks.0.hook_resid_pre"


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a1.h4", {}, "heads 0 to 3, not 4"),
        ("blocks.1.attn.hook_k.h2", {}, "heads 0 to 1, not 2"),
        ("m2", {}, "layers are 0 to 1"),
        ("a1.h0", {"heads": 1}, "has no heads"),
        ("blocks.1.hook_mlp_out.h0", {}, "has no heads"),
        ("logits", {}, "write nothing"),
        ("m0->logits", {}, "is an edge"),
    ],
)
def test_what_is_no_node_is_refused_with_the_reason(name, options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.zero_ablate(tiny.model("qwen3"), name, **options)
