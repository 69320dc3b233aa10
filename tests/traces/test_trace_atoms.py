from dataclasses import replace

import numpy as np
import pytest
import torch
from sae_lens import StandardSAE, StandardSAEConfig

import workbench as wb
from tests import tiny
from tests.plain import counterfactual, plain_metric, plain_run
from tests.traces import planted
from workbench.models.pairs import encode_pairs
from workbench.traces.atoms import trace_atoms

SUM = ["atoms", "other atoms", "error", "uncovered", "missed"]
FIT, TEST = tiny.PAIRS[:3], tiny.PAIRS[3:]


def random_dictionary(site, width=32):
    generator = torch.Generator().manual_seed(0)
    sae = StandardSAE(StandardSAEConfig(d_in=width, d_sae=40))
    sae.W_dec.data = torch.randn(40, width, generator=generator) / width**0.5
    sae.W_enc.data = sae.W_dec.data.T.clone()
    sae.cfg.metadata.hook_name = site
    return wb.load_sae(sae)


def effects(result, edge, side="all"):
    return result.parts.query("edge == @edge and side == @side").set_index("part")["effect"]


@pytest.mark.parametrize("site", ["blocks.0.hook_resid_pre", "blocks.1.hook_resid_pre"])
def test_planted_atoms_are_found_with_their_shares(site):
    found = trace_atoms(
        planted.model(), planted.dictionary(site), planted.pairs(), edges=planted.EDGE, n_atoms=3
    )
    assert set(found.atoms[planted.EDGE]) == {planted.FIRST, planted.WIDTH + planted.FIRST, planted.MEAN}
    shares = {name: estimate.value for name, estimate in found.estimates.items()}
    wanted = {"atoms": 0.7, "other atoms": 0.2, "error": 0.1, "uncovered": 0, "missed": 0}
    wanted |= {"patched": 0.7, "rest patched": 0.3}
    assert {name: shares[name] for name in wanted} == pytest.approx(wanted, abs=1e-4)
    assert shares["random patched"] < 0.2
    assert found.estimates["advantage"].low > 0.3
    table = found.to_frame().set_index("atom")
    assert table.loc[planted.FIRST, "effect (up)"] > 0.05
    assert table.loc[planted.FIRST, "effect (down)"] == 0
    assert table.loc[planted.FIRST, "strongest_on"].split()[1] in planted.SIDES["up"]


def test_an_edge_that_opposes_the_behaviour_gets_the_same_atoms():
    swapped = wb.read_pairs([(p.clean, p.corrupted, p.wrong, p.answer) for p in planted.pairs()])
    found = trace_atoms(planted.model(), planted.dictionary(), swapped, edges=planted.EDGE, n_atoms=3)
    assert effects(found, planted.EDGE)["whole"] < 0
    assert found.estimates["patched"].value == pytest.approx(0.7, abs=1e-4)


def test_atoms_are_chosen_without_the_test_pairs():
    pairs = planted.pairs()
    found = trace_atoms(
        planted.model(), planted.dictionary(), pairs[:16], test=pairs[16:], edges=planted.EDGE, n_atoms=1
    )
    assert found.atoms == {planted.EDGE: [planted.FIRST]}
    assert found.table["fit"][0] > 0.05
    assert found.estimates["patched"].value == 0


@pytest.mark.parametrize(
    ("family", "site", "edge"),
    [
        ("gpt2", "blocks.1.hook_resid_pre", "a0.h1->a1.h2<k>"),
        ("gpt2", "blocks.0.attn.hook_z", "a0.h3->m1"),
        ("llama", "blocks.0.mlp.hook_post", "m0->logits"),
        ("qwen2", "blocks.0.hook_resid_mid", "input->m0"),
        ("neox", "blocks.0.hook_attn_out", "a0.h2->m1"),
        ("gemma2", "blocks.0.hook_mlp_out", "m0->a1.h1<v>"),
    ],
)
def test_the_split_and_the_patches_match_plain_runs(family, site, edge):
    model, source = tiny.model(family), edge.split("->")[0]
    dictionary = random_dictionary(site, 24 if site.endswith("hook_post") else 32)
    found = trace_atoms(model, dictionary, FIT, test=TEST, edges=edge, n_atoms=4, steps=8, controls=1)
    chosen, wanted = found.atoms[edge], []
    for pair in encode_pairs(model, TEST).rows:
        own, other = plain_run(model, pair.clean)[1][source], counterfactual(model, pair)[source]
        h, theirs = (
            wb.cache(model, [list(ids)], sites=[site], skip=0)[site][None].flatten(2)
            for ids in (pair.clean, pair.corrupted)
        )
        block, lift, theirs = model.bridge.blocks[0], torch.eye(32), theirs[:, pair.counterparts()]
        if site.endswith("hook_z"):
            mine = torch.arange(32) // 8 == 3
            moved, lift = torch.where(mine, theirs, h), block.attn.W_O.flatten(0, 1) * mine[:, None]
        elif site.endswith("hook_post"):
            moved, lift = theirs, block.mlp.W_out
        else:
            moved = h + other - own
        moves = dictionary.encode(moved) - dictionary.encode(h)
        part = moves[..., chosen] @ dictionary.directions[chosen] @ lift
        sent = [own, other, own + part, other - part]
        if family == "gpt2" and site.endswith("pre"):
            # The split integrates the slope along `part`. Do that by Simpson's rule on finite differences.
            sent += [own + t * (other - own) + e * part for t in (0, 0.5, 1) for e in (-0.05, 0.05)]
        values = np.array([plain_metric(model, pair, {edge: 1}, {source: x}) for x in sent])
        wanted.append([*(values[0] - values[1:4]), *(values[4::2] - values[5::2]) / 0.1])
    wanted, parts = np.mean(wanted, 0), effects(found, edge)
    assert np.abs(wanted).min() > 5e-5
    assert parts[["whole", "patched", "rest patched"]].to_numpy() == pytest.approx(wanted[:3], abs=1e-5)
    if len(wanted) > 3:
        assert parts["atoms"] == pytest.approx(wanted[3:] @ [1, 4, 1] / 6, rel=0.03)
    assert parts[SUM].sum() == pytest.approx(parts["whole"], abs=1e-9)
    assert abs(parts["missed"]) < 0.01 * abs(parts["whole"])


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_whole_is_the_edges_exact_effect_at_any_batch_size(family):
    model, dictionary = tiny.model(family), random_dictionary("blocks.0.hook_resid_post")
    edges = ["input->a1.h0<q>", "a0.h3->m1", "m0->logits"]
    options = {"test": TEST, "edges": edges, "n_atoms": 3, "controls": 1, "steps": 1, "metric": "prob-diff"}
    found, single = (trace_atoms(model, dictionary, FIT, batch_size=size, **options) for size in (None, 1))
    exact = wb.attribute(model, TEST, method="exact", edges=edges, metric="prob-diff").score
    assert [effects(found, edge)["whole"] for edge in edges] == pytest.approx(exact, rel=2e-3, abs=2e-9)
    assert found.atoms == single.atoms
    np.testing.assert_allclose(found.parts["effect"], single.parts["effect"], rtol=2e-3, atol=5e-9)


def test_positions_outside_the_dictionary_are_shown_apart():
    dictionary = planted.dictionary()
    metadata = dictionary.config["metadata"] | {"workbench_rows": {"skip": 1, "positions": [-1]}}
    last = replace(dictionary, config=dictionary.config | {"metadata": metadata})
    found = trace_atoms(planted.model(), last, planted.pairs(), edges=planted.EDGE)
    assert found.estimates["uncovered"].value == pytest.approx(1, abs=1e-4)
    assert found.atoms == {planted.EDGE: []}
    assert "No atom carries" in found.summary()
    assert "positions that it does not cover 100%" in found._repr_html_()


@pytest.mark.parametrize(
    ("family", "site", "edge", "reason"),
    [
        ("gpt2", "blocks.0.hook_resid_mid", "m0->logits", "m0 has not written"),
        ("gpt2", "blocks.1.hook_resid_mid", "m0->a1.h0<q>", "has read the stream before"),
        ("neox", "blocks.1.hook_resid_post", "input->m1", "has read the stream before"),
        ("gpt2", "blocks.0.hook_mlp_out", "a0.h0->logits", "only the output of layer 0's MLP"),
        ("gpt2", "blocks.0.attn.hook_z", "a1.h0->logits", "only the output of layer 0's heads"),
        ("gpt2", "blocks.1.ln2.hook_out", "m0->m1", "as a term of a sum"),
        ("gemma2", "blocks.0.attn.hook_z", "a0.h0->logits", "a norm lies between"),
        ("gpt2", "blocks.0.mlp.hook_post", "m0->logits", "has width 32"),
    ],
)
def test_a_site_off_the_edge_is_refused(family, site, edge, reason):
    with pytest.raises(wb.WorkbenchError, match=reason):
        trace_atoms(tiny.model(family), random_dictionary(site), tiny.PAIRS, edges=edge)


def test_a_circuit_gives_its_strongest_passing_edges_its_metric_and_its_prompts():
    model, dictionary = tiny.model("gpt2"), random_dictionary("blocks.1.hook_resid_pre")
    circuit = wb.attribute(model, FIT, method="eap", metric="prob-diff").top(60)
    frame = circuit.to_frame()
    passing = frame[frame.source.str.match("input|.0") & ~frame.destination.str.match(".0")]
    options = {"edges": circuit, "n_edges": 2, "controls": 1, "steps": 1}
    found = trace_atoms(model, dictionary, FIT, test=TEST, **options)
    assert list(found.atoms) == passing.edge[:2].tolist() != frame.edge[:2].tolist()
    assert found.provenance["options"]["metric"] == "prob-diff"
    assert "passed over" in found.summary()
    assert "optimistic" not in found.summary()
    other = [(f"The {word} met", "The person met", " she", " he") for word in ("king", "queen")]
    mixed = trace_atoms(model, dictionary, other, test=FIT + TEST, **options)
    assert mixed.parts.equals(trace_atoms(model, dictionary, other, test=TEST, **options).parts)
    assert "3 of 5 pairs were left out" in mixed.summary()
    with pytest.raises(wb.WorkbenchError, match="No edge of this circuit"):
        trace_atoms(model, dictionary, FIT, edges=wb.Circuit.from_edges(model, ["m1->logits"]))


@pytest.mark.parametrize("gates", [False, True])
def test_test_pairs_that_also_choose_are_left_out_or_never_called_held_out(gates):
    model, pairs = planted.model("gate" if gates else "edge"), list(planted.pairs())
    fit, new = pairs[::2], pairs[1::2]
    mirrored = [replace(p, clean=p.corrupted, corrupted=p.clean, answer=p.wrong, wrong=p.answer) for p in fit]

    def trace(test):
        options = {"test": wb.Pairs(tuple(test)), "edges": planted.EDGE, "controls": 1, "steps": 1}
        if gates:
            return wb.trace_gates(
                model, wb.Pairs(tuple(fit)), texts=planted.TEXTS, skip=1, n_gates=2, **options
            )
        return trace_atoms(model, planted.dictionary(), wb.Pairs(tuple(fit)), **options)

    apart, mixed, seen = trace(new), trace(fit + mirrored + new), trace(mirrored)
    assert mixed.parts.equals(apart.parts)
    assert "16 held-out pairs" in mixed.summary()
    assert "16 fitting pairs" in seen.summary()
    page = seen._repr_html_().lower()
    assert page.count("held-out") + page.count("held out") == page.count("not held out") == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"edges": []}, "1 to 50 edges"),
        ({"edges": 3}, "not a int"),
        ({"edges": "input->a9.h0<v>"}, "Unknown edge"),
        ({"n_atoms": 33}, "at most 32"),
        ({"controls": 0}, "controls must be"),
        ({"seed": -1}, "seed must be"),
        ({"metric": lambda logits, batch: logits[:, 0] * torch.nan}, "NaN"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        trace_atoms(planted.model(), planted.dictionary(), FIT, **{"edges": planted.EDGE} | options)
