"""Other people's dictionaries, applied at the tokens, sites and weights on which they were trained."""

import functools

import numpy as np
import pytest
import torch

import workbench as wb
from tests import tiny
from tests.sae.text import SITE, lens_sae, plain_edit, sentences
from workbench.models.hooks import read_sites

pytestmark = [
    pytest.mark.filterwarnings(r"ignore:\s*This SAE has non-empty"),
    pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning"),
]
Z, TEXTS = "blocks.1.attn.hook_z", sentences(12, seed=5)
IDS = torch.tensor([[0, 7, 300, 12, 45, 9, 0, 77], [0, 31, 9, 77, 200, 9, 5, 6]])
ATOMS = list(range(6))
PROCESSING = dict.fromkeys(("fold_ln", "center_writing_weights", "fold_value_biases"), True)


def sae(d_in=32, **metadata):
    return lens_sae(d_in=d_in, metadata=metadata)


def edited(model, dictionary, ids=IDS):
    with wb.edit_atoms(model, dictionary, atoms=ATOMS):
        return model(ids)


def ablated(found, h):
    return h - found.encode(h)[..., ATOMS] @ found.W_dec[ATOMS]


def analyses(model, found, edge="a1.h2->logits", texts=TEXTS, **options):
    """Every analysis of a dictionary, as calls that give their numbers."""
    pairs, odd, few = tiny.PAIRS, {"odd": [0, 1] * 6}, {"atoms": ATOMS[:3], "controls": 1}
    calls = {
        "rank": lambda: wb.rank_atoms(model, found, pairs, replacement="counterfactual", **options).table,
        "ablate": lambda: wb.ablate_atoms(model, found, pairs, **few, **options).table[["effect", "low"]],
        "dose": lambda: wb.dose_atoms(model, found, pairs, doses=[2], **few, **options).table[["effect"]],
        "cards": lambda: wb.atom_cards(model, found, texts, atoms=ATOMS, **options).to_frame().iloc[:, :4],
        "align": lambda: wb.align_atoms(model, found, texts, odd, permutations=19, **options).correlations,
        "footprints": lambda: wb.atom_footprints(model, found, texts, baselines={}, **few, **options).fields,
        "trace": lambda: wb.trace_atoms(
            model, found, pairs[:3], test=pairs[3:], edges=edge, controls=1, **options
        ).table[["atom", "fit", "effect"]],
        "evaluate": lambda: wb.evaluate_sae(model, found, texts, **options).table["value"][[0, 1, 6]],
        "study": lambda: wb.study_sae(
            model, dictionary=found, test_texts=texts, pairs=pairs, n_atoms=2, **options
        ).ranking.table["score"],
    }
    return {name: lambda call=call: np.asarray(call(), dtype=float) for name, call in calls.items()}


def assert_same(found, wanted, but=()):
    for name in found.keys() - but:
        expected = wanted[name]()
        assert np.nanmax(np.abs(expected)) > 1e-4, name
        np.testing.assert_allclose(found[name](), expected, atol=2e-4, rtol=2e-3, err_msg=name)


@pytest.mark.parametrize(
    ("metadata", "rule"),
    [
        ({"seqpos_slice": (3, None)}, lambda at, ids: at >= 3),
        ({"seqpos_slice": (1, -11, 2), "context_size": 16}, lambda at, ids: (at == 1) | (at == 3)),
        ({"seqpos_slice": (4,)}, lambda at, ids: at < 4),
        ({"exclude_special_tokens": [9, 77]}, lambda at, ids: (ids != 9) & (ids != 77)),
        ({"exclude_special_tokens": True}, lambda at, ids: ids != 12),
    ],
)
@torch.no_grad()
def test_tokens_that_training_left_out_are_left_alone(metadata, rule, tmp_path):
    tokenizer = type(tiny.tokenizer())(tokenizer_object=tiny.tokenizer().backend_tokenizer, bos_token="<s>")
    tokenizer.pad_token_id = 12
    plain, theirs = tiny.hf_model(), sae(**metadata)
    model = wb.load_model(plain, tokenizer=tokenizer, device="cpu")
    found = wb.load_sae(wb.load_sae(theirs).save(tmp_path / "saved"))
    mask, states = rule(torch.arange(8), IDS) & (IDS != 0), []
    with plain_edit(plain, lambda h: states.append(h) or torch.where(mask[..., None], ablated(theirs, h), h)):
        wanted = plain(IDS).logits
    torch.testing.assert_close(edited(model, found), wanted, atol=1e-4, rtol=1e-4)
    padded = torch.cat([torch.full((2, 2), 5), IDS], 1)
    with wb.edit_atoms(model, found, atoms=ATOMS):
        left = model(padded, attention_mask=(torch.arange(10) > 1).long().expand(2, -1))
    torch.testing.assert_close(left[:, 2:], wanted, atol=1e-4, rtol=1e-4)

    density, store = (
        (theirs.encode(states[0][mask]) > 0).float().mean(0),
        wb.cache(model, IDS, sites=SITE, skip=0),
    )
    for evaluation in (
        wb.evaluate_sae(model, found, IDS),
        wb.evaluate_sae(None, found.for_model(model), store),
    ):
        assert evaluation.rows == mask.sum()
        np.testing.assert_allclose(evaluation.density, density, atol=1e-6)
    for source in (IDS, store):
        np.testing.assert_allclose(
            wb.atom_cards(model, found, source, atoms=ATOMS).to_frame()["density"], density[:6]
        )


def test_every_analysis_keeps_to_the_slice():
    model, sliced = tiny.model(), sae(seqpos_slice=(3, None))
    same = sae(workbench_rows={"positions": list(range(3, 64))})
    found, wanted = (analyses(model, each, "m0->logits") for each in (sliced, same))
    assert_same(found, wanted, but=["rank"])  # a stand-in before the slice is not used
    usual = analyses(model, sae(), "m0->logits")
    assert not np.allclose(found["dose"](), usual["dose"](), atol=1e-3)


def test_a_plain_module_keeps_to_the_slice_and_takes_no_text():
    net = torch.nn.Sequential(torch.nn.Embedding(400, 32), torch.nn.Tanh()).eval()
    found, ids = sae(hook_name="0", seqpos_slice=(3, None), exclude_special_tokens=[9]), IDS.repeat(2, 1)
    rows = int((ids[:, 3:] != 9).sum())
    assert wb.evaluate_sae(net, found, ids).rows == rows
    assert wb.align_atoms(net, found, ids, {"id": ids}, permutations=19).rows == rows
    assert wb.atom_footprints(net, found, ids, atoms=[0], baselines={}).fields.shape[-1] == rows
    for call in (wb.evaluate_sae, wb.rank_atoms, functools.partial(wb.align_atoms, concepts={"a": [0, 1]})):
        with pytest.raises(wb.WorkbenchError, match=r"takes its input tensor.*wb\.load_model"):
            call(net, found, ["A line.", "Another."])


def test_text_gets_a_bos_only_if_it_did_in_training():
    model, bare = tiny.model(), sae(prepend_bos=False)
    assert_same(analyses(model, bare, "m0->logits"), analyses(model, sae(), "m0->logits", bos=False))
    asked, usual = (wb.rank_atoms(model, *each).table for each in [(bare, tiny.PAIRS), (sae(), tiny.PAIRS)])
    assert not asked.equals(usual)
    assert wb.rank_atoms(model, bare, tiny.PAIRS, bos=True).table.equals(usual)
    store = wb.cache(model, TEXTS, sites=SITE)
    with pytest.raises(wb.WorkbenchError, match="Cache the text with bos=False"):
        wb.evaluate_sae(None, bare, store)
    assert wb.evaluate_sae(None, bare, store, bos=True).rows == len(store)


def test_text_is_cut_to_the_training_window_and_a_longer_prompt_is_refused(tmp_path):
    model, short = tiny.model(), sae(context_size=6)
    calls = analyses(model, short, "m0->logits") | {"edit": lambda: edited(model, short)}
    for name in ("rank", "ablate", "dose", "trace", "study", "edit"):
        with pytest.raises(wb.WorkbenchError, match=r"windows of 6.*load_sae\(dictionary, context="):
            calls[name]()
    with wb.edit_atoms(model, short, atoms=ATOMS), pytest.raises(wb.WorkbenchError, match="has 7 tokens"):
        model.generate(IDS[0, :4].tolist(), max_new_tokens=9)
    with wb.edit_atoms(model, short, atoms=ATOMS, positions=-1):
        assert len(model.generate(IDS[0, :4].tolist(), max_new_tokens=9)) > 3

    tokens = [model.tokenize(text) for text in TEXTS]
    windows = [[0, *ids[start : start + 5]] for ids in tokens for start in range(0, len(ids), 5)]
    concepts, by_hand = {"id": [[0, *ids] for ids in tokens]}, {"id": windows}
    found = wb.align_atoms(model, short, TEXTS, concepts, permutations=19).correlations
    wanted = wb.align_atoms(model, sae(), windows, by_hand, permutations=19).correlations
    np.testing.assert_allclose(found, wanted, atol=1e-5)
    store = wb.cache(model, TEXTS, sites=SITE)
    assert wb.evaluate_sae(None, short, store).rows == (store.index()["position"] < 6).sum() < len(store)
    assert wb.evaluate_sae(None, short, store, context=64).rows == len(store)

    longer = wb.load_sae(wb.load_sae(short, context=32).save(tmp_path / "longer"))
    ranking = wb.rank_atoms(model, longer, tiny.PAIRS)
    assert ranking.table.equals(wb.rank_atoms(model, sae(), tiny.PAIRS).table)
    assert "windows of 6 tokens, and is used on up to 32" in ranking.summary()
    with pytest.raises(wb.WorkbenchError, match="would be trained on windows of 4"):
        wb.study_sae(model, TEXTS, pairs=tiny.PAIRS, context=4)


@pytest.mark.parametrize("family", ["gpt2", "neox", "qwen2", "opt", "gemma2"])
@pytest.mark.parametrize("options", [PROCESSING, {"fold_value_biases": True}])
@torch.no_grad()
def test_an_edit_equals_that_on_transformer_lens_processed_model(family, options):
    model, processed = tiny.model(family), tiny.fresh_model(family).bridge
    processed.process_weights(**dict.fromkeys([*PROCESSING, "center_unembed"], False) | options)
    places = [(Z, None), (Z, 3), ("blocks.1.attn.hook_v", 1), ("blocks.0.hook_mlp_out", None)]
    places += [(name, None) for name in (SITE, "hook_embed", "blocks.1.ln2.hook_out", "ln_final.hook_out")]
    for name, head in places:
        shape = processed.run_with_cache(IDS, names_filter=name)[1][name].shape
        width = shape[-1] if head is not None or len(shape) == 3 else shape[2] * shape[3]
        theirs = sae(width, hook_name=name, hook_head_index=head, model_from_pretrained_kwargs=options)

        def edit(x, hook, theirs=theirs, head=head):
            new = x.clone()
            part = new if head is None else new[:, :, head]
            part[IDS != 0] = ablated(theirs, part[IDS != 0].flatten(1)).view(-1, *part.shape[2:])
            return new

        wanted = processed.run_with_hooks(IDS, fwd_hooks=[(name, edit)])
        assert (wanted - model(IDS)).abs().max() > 1e-2
        torch.testing.assert_close(edited(model, theirs), wanted, atol=3e-4, rtol=1e-3, msg=f"{name} {head}")


@torch.no_grad()
def test_every_analysis_converts_folded_value_biases(tmp_path):
    plain = tiny.hf_model()
    attention = plain.transformer.h[1].attn
    attention.c_proj.bias += attention.c_attn.bias[64:] @ attention.c_proj.weight
    attention.c_attn.bias[64:] = 0
    model, folded = tiny.model(), wb.load_model(plain, tokenizer=tiny.tokenizer(), device="cpu")
    theirs = sae(hook_name=Z, model_from_pretrained_kwargs={"fold_value_biases": True})
    assert_same(analyses(model, theirs), analyses(folded, sae(hook_name=Z)))

    raw, moved = (read_sites(each, IDS, Z)[Z].flatten(2) for each in (model, folded))
    with pytest.raises(wb.WorkbenchError, match=r"dictionary\.for_model\(model\)"):
        wb.load_sae(theirs).encode(raw)
    converted = wb.load_sae(wb.load_sae(theirs).for_model(model).save(tmp_path / "converted"))
    torch.testing.assert_close(converted.encode(raw), theirs.encode(moved), atol=1e-4, rtol=1e-4)
    assert not converted.caveats
    result = wb.ablate_atoms(model, theirs, tiny.PAIRS, atoms=ATOMS, controls=1)
    with wb.load_result(result.save(tmp_path / "ablation")).applied(model):
        found = model(IDS)
    torch.testing.assert_close(found, edited(folded, sae(hook_name=Z)), atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_one_head_is_a_dictionary_of_all_heads_that_ignores_the_others(tmp_path):
    model, one, whole = tiny.model(), sae(8, hook_name=Z, hook_head_index=2), sae(hook_name=Z)
    whole.b_enc[:] = one.b_enc
    for name, axis in (("W_enc", 0), ("W_dec", 1), ("b_dec", 0)):
        getattr(whole, name).zero_().narrow(axis, 16, 8).copy_(getattr(one, name))
    found = wb.load_sae(wb.load_sae(one).save(tmp_path / "one"))
    assert_same(analyses(model, found), analyses(model, whole), but=["evaluate"])
    cards = [wb.atom_cards(model, each, TEXTS, atoms=0).cards[0].tokens for each in (found, whole)]
    assert cards[0]["promoted"].tolist() == cards[1]["promoted"].tolist()
    for site in (Z, "a1.h2"):
        with wb.edit_atoms(model, found, atoms=ATOMS, site=site):
            logits = model(IDS)
        torch.testing.assert_close(logits, edited(model, whole))

    store = wb.cache(model, TEXTS, sites=Z)
    h = store[Z][:, 2]
    explained = 1 - (one(h) - h).square().sum() / (h - h.mean(0)).square().sum()
    for evaluation in (wb.evaluate_sae(model, found, TEXTS), wb.evaluate_sae(None, found, store)):
        assert evaluation["variance_explained"].value == pytest.approx(float(explained), abs=1e-4)
    with pytest.raises(wb.WorkbenchError, match="was trained at"):
        wb.rank_atoms(model, found, tiny.PAIRS, site="a1.h1")
    with pytest.raises(wb.WorkbenchError, match=r"only the output of a1\.h2"):
        wb.trace_atoms(model, found, tiny.PAIRS, edges="a1.h1->logits")


@pytest.mark.parametrize("family", ["gpt2", "opt", "gemma2"])
@torch.no_grad()
def test_the_embedding_has_no_learned_position_and_keeps_its_scale(family):
    model, plain, theirs = tiny.model(family), tiny.hf_model(family), sae(hook_name="hook_embed")

    def edit(module, args, h):
        return torch.where(args[0][..., None] != 0, ablated(theirs, h), h)

    ids = torch.tensor([model.encode(tiny.PAIRS[1][0])])
    with plain.get_input_embeddings().register_forward_hook(edit):
        wanted = plain(ids).logits
    torch.testing.assert_close(edited(model, theirs, ids), wanted, atol=1e-4, rtol=1e-4)
    fall = (model(ids) - wanted)[0, -1, [model.tokenize(word)[0] for word in tiny.PAIRS[1][2:]]]
    result = wb.ablate_atoms(model, theirs, tiny.PAIRS[1:2], atoms=ATOMS, controls=1)
    assert result.effect.value == pytest.approx(float(fall[0] - fall[1]), abs=1e-4)
    if family == "gemma2":
        stream = sae(hook_name="blocks.0.hook_resid_pre")
        found = analyses(model, theirs, "input->m0")
        assert_same(found, analyses(model, stream, "input->m0"))
        assert wb.rank_atoms(model, theirs, tiny.PAIRS, site="input").table["score"][0] != 0
        with pytest.raises(wb.WorkbenchError, match="scales its embeddings"):
            edited(model, sae(hook_name="model.embed_tokens"))
    else:
        with pytest.raises(wb.WorkbenchError, match="was trained at hook_embed"):
            wb.rank_atoms(model, theirs, tiny.PAIRS, site="input")


@torch.no_grad()
def test_a_trace_at_the_embedding_leaves_a_change_of_position_to_the_error():
    exact = lens_sae(d_sae=64, metadata={"hook_name": "hook_embed"})
    exact.W_dec[:] = torch.cat([torch.eye(32), -torch.eye(32)])
    exact.W_enc[:], exact.b_enc[:] = exact.W_dec.T, 0
    errors = []
    for test in (tiny.PAIRS[1:3], tiny.PAIRS[3:]):  # of equal lengths, and of unequal ones
        parts = wb.trace_atoms(tiny.model(), exact, tiny.PAIRS[:1], test=test, edges="input->m0").parts
        errors.append(abs(parts.set_index("part")["effect"]["error"]))
    assert errors[0] < 1e-6 < 1e-3 < errors[1]


def test_a_module_name_is_its_site_in_every_analysis():
    model, named = tiny.model(), sae(hook_name="transformer.h.0")
    wanted = analyses(model, sae(), "m0->logits")
    assert_same(analyses(model, named, "m0->logits"), wanted)
    assert_same({"rank": analyses(model, named, site=SITE)["rank"]}, wanted)
    store = wb.cache(model, TEXTS, sites=SITE)
    with pytest.raises(wb.WorkbenchError, match=r"dictionary\.for_model\(model\)"):
        wb.evaluate_sae(None, named, store)
    assert wb.evaluate_sae(None, wb.load_sae(named).for_model(model), store).rows == len(store)


def test_a_baseline_of_another_model_is_refused():
    with pytest.raises(wb.WorkbenchError, match="made for gpt2-medium"):
        wb.atom_footprints(
            tiny.model(),
            sae(),
            TEXTS,
            atoms=[0],
            baselines={"other": wb.load_sae(sae(model_name="gpt2-medium"))},
        )
