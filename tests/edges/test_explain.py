"""Explanations against plain transformers, hooks and a planted head."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from benchmarks.ioi_heads import EXPECTED
from tests import tiny
from tests.analyses import EDGES, PAIRS
from tests.edges import planted
from tests.edits.kinds import KINDS, direction, inside
from tests.plain import Plain
from workbench.edges.explain.parts import qk_parts
from workbench.models import points as at
from workbench.models.forward import trace
from workbench.models.pairs import encode_pairs
from workbench.models.token_batch import TokenBatch

pytestmark = pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")

EVEN = PAIRS[:16]
NODES = ["input", "a0.h2", "m0", "a1.h1", "m1"]
PROMPT = "When Mary and John met John gave a book to"


def uncapped_difference(model, pairs):
    cap, found = model.anatomy.logit_cap, []
    for pair in encode_pairs(model, pairs).rows:
        logits = model(list(pair.clean))[0, -1].detach().double()
        logits = cap * torch.atanh(logits / cap) if cap else logits
        found.append(float(logits[pair.answer[0]] - logits[pair.wrong[0]]))
    return np.mean(found)


def judged(found, node, test, path="total"):
    return found.tests.set_index(["node", "test", "path"])["effect"][node, test, path]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_direct_effects_and_biases_sum_to_the_logit_difference(family):
    model = tiny.model(family)
    parts = wb.explain(model, tiny.PAIRS, nodes="m0").parts.set_index("part")["direct"]
    assert list(parts.index[-2:]) == ["m1", "biases"], "nothing is left over to make the sum come out"
    assert parts.sum() == pytest.approx(uncapped_difference(model, tiny.PAIRS), abs=1e-4)
    assert parts.abs().median() > 1e-2


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_inside_nested_edits_the_sum_holds_and_a_cut_edge_has_no_direct_effect(family):
    model = tiny.model(family, "float64")
    with inside(KINDS["nested"](model)[0]):
        parts = wb.explain(model, tiny.PAIRS, nodes="m0").parts.set_index("part")["direct"]
        assert parts.sum() == pytest.approx(uncapped_difference(model, tiny.PAIRS), abs=1e-4)
    assert parts["a1.h0"] == 0
    assert min(abs(parts["edits"]), abs(parts["a1.h1"])) > 1e-4


def test_a_direct_effect_is_the_write_through_the_frozen_norm():
    model, module, push = tiny.model(), tiny.hf_model(), 2 * direction(32)
    (pair,) = encode_pairs(model, tiny.PAIRS[:1]).rows
    with wb.add_direction(model, "blocks.0.hook_resid_post", push):
        parts = wb.explain(model, tiny.PAIRS[:1], nodes="m0").parts.set_index("part")["direct"]
    run = Plain(model, [("blocks.0.hook_resid_post", lambda x, ids: x + push)]).run(pair.clean)
    divisor = (run.reads("logits")[0, -1].var(unbiased=False) + 1e-5).sqrt()
    towards = module.lm_head.weight[pair.answer[0]] - module.lm_head.weight[pair.wrong[0]]
    for name, write in ({name: x[0, -1] for name, x in run.outputs.items()} | {"edits": push}).items():
        expected = (write - write.mean()) / divisor * module.transformer.ln_f.weight @ towards
        assert parts[name] == pytest.approx(float(expected), abs=1e-4)
    assert min(parts.abs().median(), abs(parts["edits"])) > 1e-2


@pytest.mark.parametrize("metric", ["log-odds", "prob-diff", "logit-diff"])
def test_with_sets_and_long_answers_the_parts_still_sum_to_the_metric(metric):
    pairs = [(a, b, [" she said that", " her"], [" he was", " his"]) for a, b, _, _ in tiny.PAIRS]
    found = wb.explain(tiny.model("llama"), pairs, nodes=NODES, metric=metric)
    assert found.parts["direct"].sum() == pytest.approx(found.estimates["clean"].value, abs=1e-4)
    swept = wb.sweep_heads(tiny.model("llama"), pairs, metric=metric).effects.mean(0)
    assert found.table["total"][[1, 3]].tolist() == pytest.approx([swept[0, 2], swept[1, 1]], abs=1e-5)


def scores_from_parts(model, layer, head):
    anatomy = model.anatomy
    tokens = TokenBatch.of(anatomy, [model.encode(PROMPT)])
    with torch.no_grad():
        run = trace(tokens, watch=[(layer, kind) for kind in (*at.ATTENDING, at.WEIGHTS)])
        queries, keys = (x[0] for x in qk_parts(tokens, run, layer, head))
    terms = torch.einsum("qid,kjd->qkij", queries, keys)
    cap, scores = anatomy.blocks[layer].score_cap, terms.sum((2, 3))
    return cap * torch.tanh(scores / cap) if cap else scores, terms, run.seen[layer, at.WEIGHTS][0, :, head]


def assert_gives(scores, pattern):
    """A pattern fixes the scores of the keys that a query sees, up to a constant for that query."""
    seen = pattern > 0
    off = (scores - pattern.log()).where(seen, 0)
    assert (off - (off.sum(1) / seen.sum(1))[:, None])[seen].abs().max() < 1e-4
    assert scores[seen].std() > 0.05


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_qk_terms_sum_to_the_scores_of_transformers(family):
    model = tiny.model(family)
    patterns = tiny.hf_model(family)(torch.tensor([model.encode(PROMPT)]), output_attentions=True).attentions
    for layer, head in ((0, 1), (1, 3)):
        scores, terms, _ = scores_from_parts(model, layer, head)
        assert_gives(scores, patterns[layer][0, head].detach())
        if family != "olmo":  # which clips
            assert terms[:, :, -1].abs().max() + terms[:, :, :, -1].abs().max() < 1e-4, "no rest is needed"


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_qk_terms_sum_to_the_scores_inside_nested_edits(family):
    model = tiny.model(family, "float64")
    with inside(KINDS["nested"](model)[0]):
        scores, terms, pattern = scores_from_parts(model, 1, 1)
    assert_gives(scores, pattern)
    assert not terms[:, 1:, :, 5].any(), "m0->a1.h1<k> is cut"
    assert terms[:, 1:, 5].abs().max() > 1e-3


def test_a_qk_term_is_the_product_of_two_writes():
    model, block = tiny.model(), tiny.hf_model().transformer.h[1]
    run = Plain(model).run(model.encode(PROMPT))
    divisor = (run.reads("a1.h3<q>")[0].var(-1, unbiased=False, keepdim=True) + 1e-5).sqrt()

    def projected(node, start):
        write = run.outputs[node][0]
        normed = (write - write.mean(-1, keepdim=True)) / divisor * block.ln_1.weight
        return normed @ block.attn.c_attn.weight[:, start + 24 : start + 32]

    expected = (projected("a0.h1", 0) @ projected("m0", 32).T / 8**0.5).detach()
    torch.testing.assert_close(scores_from_parts(model, 1, 3)[1][:, :, 2, 5], expected, atol=1e-5, rtol=1e-4)
    assert expected.abs().max() > 0.01


@pytest.mark.parametrize("family", ["gpt2", "qwen2", "gpt-oss"])
def test_attention_and_each_intervention_match_plain_hooks(family):
    """With one pair, the spans are first, start, changed, after and last: a token each."""
    model, site = tiny.model(family), "blocks.0.attn.hook_"
    (pair,) = encode_pairs(model, tiny.PAIRS[:1]).rows
    found = wb.explain(model, tiny.PAIRS[:1], nodes=["a0.h2"])
    plain, names = Plain(model), list(found.spans["span"])
    assert names == ["first", "start", "changed", "after", "last"]
    (p, v, z), (p2, v2, z2) = (
        [x.detach()[0] for x in plain.hooked(ids, [site + "pattern", site + "v", site + "z"])]
        for ids in (pair.clean, pair.corrupted)
    )
    p, p2, (v, v2) = p[2], p2[2], (x.reshape(5, -1, z.numel() // 20) for x in (v, v2))
    v, v2, z, z2 = v[:, 2 * v.shape[1] // 4], v2[:, 2 * v.shape[1] // 4], z.view(5, 4, -1), z2.view(5, 4, -1)

    def fall(own, given=None):
        changed = z.select_scatter(own, 1, 2)[None]
        logits = plain.hooked(pair.clean, given={site + "z": changed} | (given or {}))[0, -1].detach()
        return found.estimates["clean"].value - float(logits[pair.answer[0]] - logits[pair.wrong[0]])

    looks, rest = found.attention, v[0] * (family != "gpt-oss")
    here = list(map(names.index, looks["position"][0].split(" and ")))
    there = torch.tensor(looks["in_route"].to_numpy())
    np.testing.assert_allclose(
        looks[["clean", "corrupted"]].T, [p[here].mean(0), p2[here].mean(0)], atol=1e-5
    )
    route = z[:, 2].clone()
    route[here] += (p2[here] * there) @ (v2 - rest) - (p[here] * there) @ (v - rest)
    expected = {
        "whole": fall(z2[:, 2]),
        "pattern": fall(p2 @ v),
        "values": fall(p @ v2),
        "route": fall(route),
    }
    if family == "gpt2":
        later = "blocks.1.attn.hook_pattern"
        expected["later patterns frozen"] = fall(z2[:, 2], {later: plain.hooked(pair.clean, [later])[0]})
    for test, value in expected.items():
        assert judged(found, "a0.h2", test) == pytest.approx(value, abs=2e-5), test
        assert abs(value) > 1e-4
    target = names.index(found.qk["span"][0])
    logs = p[here].log().clamp(min=-99)
    leads = (logs[:, target] - (logs * logs.softmax(1)).sum(1)) * (p[here, target] > 0)
    assert found.qk["term"][0] == pytest.approx(float(leads.mean()), abs=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_the_chosen_neurons_have_the_effect_of_patching_them(family):
    model, site = tiny.model(family), "blocks.0.mlp.hook_post"
    (pair,) = encode_pairs(model, tiny.PAIRS[:1]).rows
    found, plain = wb.explain(model, tiny.PAIRS[:1], nodes="m0"), Plain(model)
    chosen = [int(name.removeprefix("m0.n")) for name in found.neurons["neuron"]]
    clean, other = (plain.hooked(ids, [site])[0].detach() for ids in (pair.clean, pair.corrupted))
    clean[..., chosen] = other[..., chosen]
    logits = plain.hooked(pair.clean, given={site: clean})[0, -1].detach()
    fall = found.estimates["clean"].value - float(logits[pair.answer[0]] - logits[pair.wrong[0]])
    assert judged(found, "m0", "neurons") == pytest.approx(fall, abs=2e-5)
    assert abs(fall) > 1e-3
    scores = wb.breakdown(model, tiny.PAIRS[:1], by="neuron", method="eap").table.set_index("neuron")["score"]
    np.testing.assert_allclose(found.neurons["score"], scores[found.neurons["neuron"]], atol=1e-5)


def test_a_planted_copying_head_gets_its_sentence_and_an_idle_one_gets_none():
    found = wb.explain(planted.copier(), planted.PAIRS, nodes=["a0.h0", "a0.h1", "m0"])
    head, idle, mlp = (row for _, row in found.to_frame().iterrows())
    assert head["sentence"] == (
        "attends from the last token to {noun} (1.00), copies the attended token, and adds "
        f"{head['direct_change']:.2f} [{head['direct_change_low']:.2f}, {head['direct_change_high']:.2f}] "
        "more to the answer than on corrupted prompts, directly."
    )
    assert head["direct_change"] == pytest.approx(found.estimates["gap"].value, rel=1e-3)
    assert (head["through"], head["indirect"]) == ("values", pytest.approx(0, abs=1e-4))
    assert (idle["sentence"], mlp["sentence"]) == ("", "")
    assert found.groups == {"mover head, last to {noun}": ["a0.h0"]}
    assert found.attention.query("node == 'a0.h1'")["clean"].max() > 0.4, "it looks, but to no effect"
    leading = found.qk.query("node == 'a0.h0' and key == 'input'")["query"]
    assert set(leading) == {"all", "biases"}, "a constant query meets the key of the position"
    links, (group,) = found.links.set_index(["source", "target", "port"])["score"], found.groups
    assert set(links[links > found.estimates["gap"].value / 2].index) == {
        ("input", group, "v"),
        (group, "logits", ""),
    }


def test_a_head_that_writes_against_what_it_sees_suppresses_it():
    (row,) = wb.explain(planted.copier(-1), planted.PAIRS, nodes="a0.h0").to_frame().itertuples()
    assert "suppresses the attended token" in row.sentence
    assert "less to the answer" in row.sentence
    assert row.group == "negative mover head, last to {noun}"


def test_an_ablated_head_loses_its_sentence():
    model = planted.copier()
    with wb.zero_ablate(model, "a0.h0"):
        found = wb.explain(model, planted.PAIRS, nodes="a0.h0")
    assert found.table["sentence"][0] == ""
    assert "No simple account" in found._conclusion()


def test_pairs_without_a_template_get_spans_and_shared_answers_are_named():
    pairs = [(f"The nurse said {word}", f"The king said {word}", " nurse", " king") for word in planted.WORDS]
    sentence = wb.explain(planted.copier(), pairs, nodes="a0.h0").table["sentence"][0]
    assert sentence.startswith("attends from the last token to the changed tokens (1.00)")
    assert "more to “nurse” over “king”" in sentence


def test_a_route_that_the_other_pairs_do_not_confirm_is_not_claimed():
    """The copied token is a different slot in each pair, so whichever is chosen carries little."""
    pairs = [pair | {"template": f"The {{slot{n}}} said that"} for n, pair in enumerate(planted.PAIRS)]
    (row,) = wb.explain(planted.copier(), pairs, nodes="a0.h0").to_frame().itertuples()
    assert row.group == "no simple account"
    assert "attends from" not in row.sentence
    assert "no simple account fits" in row.sentence


def test_one_pair_gives_numbers_and_claims_nothing():
    found = wb.explain(planted.copier(), planted.PAIRS[:1], nodes="a0.h0")
    assert found.table["total"][0] > 1
    assert found.table["sentence"][0] == ""
    assert "no intervals" in found.summary()


@settings(max_examples=4, deadline=None, derandomize=True)
@given(st.integers(1, 7), st.permutations(NODES))
def test_batches_and_the_order_of_nodes_change_nothing(size, nodes):
    model = tiny.model("qwen3", "float64")
    ours, theirs = (
        wb.explain(model, PAIRS, nodes=nodes, batch_size=size),
        wb.explain(model, PAIRS, nodes=NODES),
    )
    assert wb.compare(ours, theirs, tolerance=1e-5).agrees
    assert theirs.table["total"].abs().min() > 1e-3


def test_unequal_prompts_sentences_and_chats_are_explained():
    chats = wb.read_pairs(tiny.PAIRS, chat=True)
    sentences = wb.read_pairs([(a + " she was", b + " she was") for a, b, _, _ in tiny.PAIRS], sentences=True)
    for model, pairs in (
        (tiny.model(), tiny.PAIRS[3:]),
        (tiny.model(), sentences),
        (tiny.chat_model(), chats),
    ):
        found = wb.explain(model, pairs, nodes=["a0.h2", "a1.h1"])
        swept = wb.sweep_heads(model, pairs).effects.mean(0)
        assert found.table["total"].tolist() == pytest.approx([swept[0, 2], swept[1, 1]], abs=1e-5)
        sums = found.attention.groupby("node")[["clean", "corrupted"]].sum()
        np.testing.assert_allclose(sums, 1, atol=1e-5)
        assert "What the nodes compute" in found._repr_html_()


def test_a_circuit_gives_its_strongest_nodes_first_and_leaves_out_the_pairs_that_chose_it():
    model = tiny.model()
    circuit = wb.attribute(model, PAIRS[:4], method="eap").top(30)
    found = wb.explain(model, EVEN, nodes=circuit, n_nodes=3)
    strength = circuit.to_frame().groupby("source")["score"].apply(lambda x: x.abs().sum()).drop("input")
    assert list(found.table["node"]) == list(strength.nlargest(3).index)
    assert found.provenance["options"]["pairs"] == 12
    assert list(wb.explain(model, EVEN, nodes=EDGES).table["node"]) == ["a0.h2", "m0", "a1.h1", "m1"]


def test_a_found_circuit_explains_its_leading_nodes_on_held_out_pairs(tmp_path):
    found = wb.find_circuit(planted.copier(), planted.PAIRS[:1] * 2, test=planted.PAIRS[2:], n_edges=2)
    again = wb.load_result(found.save(tmp_path / "found"))
    assert again.explanation.groups == {"mover head, last to {noun}": ["a0.h0"]}
    assert "a0.h0 attends from the last token" in again.summary()
    assert again._heading().startswith("The circuit for “pilot” over “teacher” after “The pilot said that”")
    for off in ({"n_explained": 0}, {"metric": "kl"}, {"replacement": "mean"}):
        assert wb.find_circuit(planted.copier(), planted.PAIRS, n_edges=2, **off).explanation is None


def test_a_circuit_is_not_lost_when_its_nodes_cannot_be_explained():
    def counted(logits, batch):
        return logits.gather(1, batch["answer"][:, None])[:, 0].detach()

    model, (fit, test) = planted.copier(), (planted.PAIRS[:2], planted.PAIRS[3:])
    found = wb.find_circuit(model, fit, test=test, scores=wb.attribute(model, fit), metric=counted, n_edges=2)
    assert found.explanation is None
    assert found.faithfulness > 0.9
    assert "could not be explained. The metric counted has no gradient" in found.summary()


def test_a_checkpoint_is_used_again(tmp_path, monkeypatch):
    first = wb.explain(tiny.model(), PAIRS, nodes=NODES, checkpoint=tmp_path)
    monkeypatch.setattr("workbench.edges.explain.explain.Watched", None)
    assert wb.compare(first, wb.explain(tiny.model(), PAIRS, nodes=NODES, checkpoint=tmp_path)).agrees


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nodes": ["a9.h9"]}, "no such node as 'a9.h9'"),
        ({"nodes": [(0, 1)]}, "no such node as a tuple"),
        ({"nodes": []}, "no head or MLP"),
        ({"nodes": "m0", "metric": "kl"}, "no gradient"),
        ({"nodes": "m0", "n_nodes": 0}, "n_nodes"),
        ({"nodes": "m0", "template": "A {word}"}, "fits no template"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.explain(tiny.model(), PAIRS, **options)


def test_a_model_whose_layers_cannot_be_opened_is_refused():
    for call in (lambda m: wb.explain(m, PAIRS, nodes="m0"), lambda m: wb.logit_lens(m, PROMPT)):
        with pytest.raises(wb.WorkbenchError, match="mamba"):
            call(tiny.model("mamba"))


@pytest.mark.real
def test_the_nine_main_heads_of_ioi_land_in_their_published_classes(real_model):
    nine = dict(list(EXPECTED.items())[:9]) | {head: EXPECTED[head] for head in ("a3.h0", "a5.h5")}
    found = wb.explain(real_model(), wb.task_pairs(real_model(), "ioi", n=24, seed=2), nodes=list(nine))
    assert found.to_frame().set_index("node")["group"].to_dict() == nine


@pytest.mark.parametrize(("previous", "target"), [(True, "the previous token"), (False, "{noun}")])
def test_a_slot_before_the_last_token_makes_no_previous_token_head(previous, target):
    pairs = [
        pair | {key: pair[key].replace(" said", "") for key in ("clean", "corrupted", "template")}
        for pair in planted.PAIRS
    ]
    (row,) = wb.explain(planted.copier(1, previous), pairs, nodes="a0.h0").to_frame().itertuples()
    assert row.sentence.startswith(f"attends from the last token to {target} (1.00), copies")
    assert row.group == "mover head, last to {noun}"


@pytest.mark.parametrize("slot", ["last", "start", "first"])
def test_a_slot_may_have_the_name_of_a_span(slot):
    found = wb.explain(planted.copier(), planted.PAIRS, nodes="a0.h0", template=f"The {{{slot}}} said that")
    assert found.table["sentence"][0].startswith(f"attends from the last token to {{{slot}}} (1.00)")


def test_a_template_column_that_a_pair_does_not_fit_is_not_dropped_in_silence():
    pairs = [planted.PAIRS[0] | {"template": "A {noun} ran"}, *planted.PAIRS[1:]]
    with pytest.warns(UserWarning, match="templates are not used.*fits no template"):
        wb.explain(planted.copier(), pairs, nodes="a0.h0")


def test_few_pairs_do_not_count_against_an_account():
    sentence = wb.explain(planted.copier(), planted.PAIRS[:2], nodes="a0.h0").table["sentence"][0]
    assert "too few" in sentence


@pytest.mark.parametrize("seed", range(3))
def test_what_a_sentence_claims_is_in_the_tables(seed):
    rng, words = np.random.default_rng(seed), planted.WORDS
    ends = ["said that", "was kind because", "met John and", "gave a book to"] * 6
    pairs = {
        (f"The {rng.choice(words[:2])} {e}", f"The {rng.choice(words[2:])} {e}", " she", " he") for e in ends
    }
    nodes = [*(f"a{layer}.h{head}" for layer in (0, 1) for head in range(4)), "m0", "m1"]
    found = wb.explain(tiny.fresh_model("llama", seed=seed), sorted(pairs), nodes=nodes)
    told, tests = found.table.query("sentence != ''"), found.tests.set_index(["node", "test", "path"])
    assert len(told)
    for row in told.itertuples():
        assert "mostly through later" not in row.sentence or row.indirect / row.total > 0.4
        route, whole = (tests.loc[row.node, test, row.path] for test in ("route", "whole"))
        if row.group != "no simple account":
            assert route["effect"] / whole["effect"] >= 0.5
            assert route["low"] * route["high"] > 0


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "olmo2"])
def test_a_total_effect_is_that_of_corrupting_every_edge_that_leaves_the_node(family):
    model = tiny.model(family)
    edges = wb.attribute(model, tiny.PAIRS[:1]).to_frame()["edge"]
    found = wb.evaluate(model, tiny.PAIRS[:3], circuit=edges[~edges.str.startswith("a0.h2-")], controls=0)
    fall = found.estimates["clean"].value - found.estimates["value"].value
    assert wb.explain(model, tiny.PAIRS[:3], nodes="a0.h2").table["total"][0] == pytest.approx(fall, abs=1e-4)
    assert abs(fall) > 1e-3
