"""Controls that could win, intervals over the right units, and what counts as held out."""

import re
from collections import Counter, defaultdict
from dataclasses import astuple, replace

import numpy as np
import pytest
from scipy import stats

import workbench as wb
from tests import tiny
from tests.sae.text import busiest, dictionary
from workbench.base.hashing import digest
from workbench.edges.graph import Graph, matched
from workbench.edges.results.charts import against_contrast, against_matched
from workbench.results.intervals import Estimate, mean_margin

pytestmark = pytest.mark.filterwarnings("ignore:Replacing every edge", "ignore:The metric is lower")

NOUNS = ["nurse", "doctor", "pilot", "teacher", "clerk", "farmer", "king", "queen", "book", "people"]
TEMPLATES = ["The {} said that", "The {} was kind because", "When the {} met", "The other {} gave"]
PAIRS = [(t.format(noun), t.format("person"), " she", " he") for noun in NOUNS for t in TEMPLATES[:2]]
OTHER = [
    (f"{a} met {b} and {b} gave", f"{a} met {b} and {a} gave", f" {a}", f" {b}")
    for a, b in [("Mary", "John"), ("Tom", "Anna"), ("Anna", "Mary"), ("John", "Tom"), ("Mary", "Tom")]
]


@pytest.mark.parametrize("parallel", [False, True])
def test_a_matched_circuit_is_the_circuit_with_its_heads_renamed(parallel):
    graph = Graph(3, 4, parallel, 8)
    edges = graph.prune(np.random.default_rng(0).permutation(len(graph))[:150])
    places = np.array([[1, 2, 3, 0], [0, 1, 3, 2], [3, 2, 1, 0]])
    renamed = [
        re.sub(r"a(\d)\.h(\d)", lambda at: f"a{at[1]}.h{places[int(at[1]), int(at[2])]}", name)
        for name in graph.names(edges)
    ]
    assert list(graph.names(graph._with_heads_moved(edges, places))) == renamed

    def shape(edges):
        return Counter(re.sub(r"\.h\d", "", name) for name in graph.names(edges))

    for control in matched(graph, edges, 5, seed=0):
        assert len(set(graph.prune(control))) == len(edges) > 50
        assert shape(control) == shape(edges)
        assert set(control) != set(edges)


@pytest.mark.parametrize(("mode", "test", "sign"), [("keep", "kept", 1), ("remove", "removed", -1)])
def test_evaluate_sets_a_circuit_against_matched_ones_by_default(mode, test, sign):
    model = tiny.model()
    circuit = wb.Circuit.from_edges(model, ["input->a0.h1<v>", "a0.h1->m0", "m0->a1.h2<v>", "a1.h2->logits"])
    found = wb.evaluate(model, PAIRS, circuit, mode=mode)
    alone = [
        wb.evaluate(model, PAIRS, replace(circuit, edges=edges), mode=mode, controls=0).faithfulness
        for edges in matched(circuit.graph, circuit.edges, 5, seed=0)
    ]
    assert np.ptp(alone) > 0.003
    assert found.estimates[f"matched {test}"].value == pytest.approx(np.mean(alone), abs=1e-5)
    lead = sign * (found.faithfulness - np.mean(alone))
    assert found.estimates[f"lead {test}"].value == pytest.approx(lead, abs=1e-5)


def test_the_control_ties_with_a_circuit_of_mlps_and_the_page_says_so():
    model = tiny.model()
    found = wb.evaluate(model, PAIRS, wb.Circuit.from_edges(model, ["input->m0"]), mode="remove")
    assert found.estimates["matched removed"].value == pytest.approx(found.faithfulness)
    assert abs(found.faithfulness - 1) > 0.01
    assert "does not single the circuit out" in found.summary().splitlines()[0]


def test_a_planted_head_beats_its_matched_controls():
    plain = tiny.hf_model("llama", num_hidden_layers=1, num_attention_heads=16, head_dim=4)
    plain.model.layers[0].self_attn.o_proj.weight.data[:, 4:] = 0
    plain.model.layers[0].mlp.down_proj.weight.data.zero_()
    model = wb.load_model(plain, tokenizer=tiny.tokenizer())
    gaps = [
        wb.evaluate(model, [pair], wb.Circuit.from_edges(model, []), mode="remove", controls=0)
        for pair in PAIRS
    ]
    pairs = [
        (*p[:2], *p[2:][:: 1 if e.clean > e.corrupted else -1]) for p, e in zip(PAIRS, gaps, strict=True)
    ]
    found = wb.find_circuit(model, pairs, n_edges=4, seed=1)
    assert found.circuit.nodes == ["input", "a0.h0", "logits"]
    assert found.estimates["kept"].value == pytest.approx(1, abs=1e-4)
    assert found.estimates["matched kept"].value < 0.5
    assert "singles the circuit out" in found.summary().splitlines()[0]


def test_the_contrast_checks_each_circuit_on_the_other_task(tmp_path):
    model = tiny.model()
    found = wb.find_circuit(model, PAIRS, contrast=OTHER, n_edges=40)
    theirs = wb.find_circuit(model, OTHER, n_edges=40)
    ours_test, their_test = (wb.read_pairs(pairs).split()[1] for pairs in (PAIRS, OTHER))
    for mode, test in (("keep", "kept"), ("remove", "removed")):
        expected = {
            f"contrast {test}": wb.evaluate(model, ours_test, theirs, mode=mode).faithfulness,
            f"{test} on contrast": wb.evaluate(model, their_test, found, mode=mode).faithfulness,
            f"contrast own {test}": theirs.estimates[test].value,
        }
        assert np.diff(sorted(expected.values())).min() > 1e-3
        assert {name: found.estimates[name].value for name in expected} == pytest.approx(expected, abs=1e-4)
    assert (
        "The circuit of the other task reproduces" in wb.load_result(found.save(tmp_path / "out")).summary()
    )


def test_counterfactuals_of_one_clean_prompt_count_once():
    model, circuit = tiny.model(), wb.Circuit.from_edges(tiny.model(), ["input->logits"])
    once = [(f"The {noun} said", "The person said", " she", " he") for noun in NOUNS[:6]]
    often = [
        (clean, f"The {n} {other} said", *rest)
        for n, (clean, _, *rest) in zip(NOUNS, once, strict=False)
        for other in NOUNS[6:]
    ]
    expected, found = (
        wb.evaluate(model, pairs, circuit, mode="remove").estimates["clean"] for pairs in (once, often)
    )
    assert astuple(found) == pytest.approx(astuple(expected), abs=1e-5)
    assert found.high - found.low > 0.01


@pytest.mark.parametrize("named", [False, True])
def test_shared_templates_and_corrupted_prompts_enter_every_interval(named):
    model, circuit = tiny.model(), wb.Circuit.from_edges(tiny.model(), ["input->logits"])
    rows = [
        {
            "clean": t.format(noun),
            "corrupted": t.format("person"),
            "answer": " she",
            "wrong": " he",
            "group": noun,
        }
        | ({"template": t} if named else {})
        for noun in NOUNS
        for t in TEMPLATES
    ]
    logits = [model(model.encode(t.format("person")))[0, -1] for t in TEMPLATES]
    she, he = model.tokenize(" she he")
    expected = stats.ttest_1samp([float(row[she] - row[he]) for row in logits], 0).confidence_interval()
    found = wb.evaluate(model, rows, circuit, mode="remove").estimates["corrupted"]
    assert found.high - found.low == pytest.approx(expected.high - expected.low, rel=0.03)

    scores = wb.attribute(model, rows, method="eap", per_pair=True, batch_size=7)
    words, templates = np.indices((10, 4)).reshape(2, -1)
    half = mean_margin(scores.per_pair, np.stack([words, templates], 1))[1]
    np.testing.assert_allclose(scores.margin, half, rtol=1e-3, atol=1e-6)
    assert (half > 1.5 * mean_margin(scores.per_pair, words)[1]).any()


@pytest.mark.parametrize("saved_by_version_1", [False, True])
def test_a_held_out_estimate_leaves_out_what_the_fit_saw(saved_by_version_1):
    model, fit, new = tiny.model(), PAIRS[:6], PAIRS[6:]
    circuit = wb.attribute(model, fit, method="eap").top(40)
    mirrors = [(b, a, d, c) for a, b, c, d in fit]
    copies = [(model.encode(a), model.encode(b), c, d) for a, b, c, d in fit]
    if saved_by_version_1:
        copies = fit
        circuit = replace(circuit, prompts=np.array([int(digest(p[0]), 16) for p in fit], dtype=np.uint64))
    expected = wb.evaluate(model, new, circuit)
    found = wb.evaluate(model, mirrors + new + copies, circuit)
    assert found.to_frame().value.tolist() == pytest.approx(expected.to_frame().value.tolist(), abs=1e-5)
    assert "12 of 26 pairs were left out" in found.summary()
    assert "not held out" in wb.evaluate(model, mirrors, circuit).summary()


def test_every_check_of_a_ranking_leaves_out_its_pairs():
    model, fit = tiny.model(), PAIRS[:8]
    scores = wb.attribute(model, fit, method="eap")
    checks = {
        "find": lambda test: wb.find_circuit(model, fit, test=test, n_edges=40).faithfulness,
        "reuse": lambda test: (
            wb.find_circuit(model, OTHER, scores=scores, test=test, n_edges=40).faithfulness
        ),
        "curve": lambda test: wb.faithfulness_curve(model, test, scores, controls=0).cmd,
        "verify": lambda test: wb.verify_top(model, fit, scores, k=2, test=test).table.held_out[0],
    }
    for name, check in checks.items():
        assert check(PAIRS) == pytest.approx(check(PAIRS[8:]), abs=1e-5), name


def test_nothing_is_called_held_out_where_the_fit_saw_every_pair():
    found = wb.find_circuit(tiny.model(), PAIRS, test=PAIRS, n_edges=40)
    page = found._page(whole=True)
    assert "on fitting pairs" in found.summary().splitlines()[0]
    assert "held-out" not in page.lower()


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([("The king", f"The {noun}", " he", " she") for noun in NOUNS[:4]], "the same clean prompt"),
        ([{"clean": f"The {n}", "corrupted": "A b", "group": "easy"} for n in NOUNS], "'easy' in every row"),
        ([(f"The {a}", f"The {b}") for a in NOUNS[:3] for b in NOUNS[:3] if a != b], "mirror images link"),
    ],
)
def test_a_refusal_to_split_names_its_cause(rows, cause):
    with pytest.raises(wb.WorkbenchError, match=f"{cause}.*test="):
        wb.read_pairs(rows).split()


def test_names_of_edges_serve_as_a_circuit():
    model, names = tiny.model(), ["input->m0", "m0->a1.h1<v>", "a1.h1->logits"]
    circuit = wb.Circuit.from_edges(model, names)
    by_name, usual = (wb.evaluate(model, tiny.PAIRS, given).to_frame() for given in (names, circuit))
    assert by_name.equals(usual)
    assert wb.overlap([names[:2], circuit]).table.jaccard[0] == 2 / 3
    with pytest.raises(wb.WorkbenchError, match="from_edges"):
        wb.overlap([names, names])


def test_pairs_that_verified_or_sized_a_circuit_do_not_judge_it():
    model, pairs = tiny.model(), tiny.PAIRS
    scores = wb.attribute(model, pairs[:1])
    verified = wb.verify_top(model, pairs[1:3], scores, k=3, random_groups=0)
    for chosen in (verified, wb.find_circuit(model, pairs[1:3], scores=scores, test=pairs[3:])):
        assert wb.evaluate(model, pairs, chosen, controls=0).provenance["options"]["pairs"] == 2


def test_no_interval_allows_a_negative_divergence():
    model, pairs = tiny.model(), tiny.PAIRS[:3]
    found = wb.find_circuit(model, pairs, test=tiny.PAIRS[3:], metric="kl", n_edges=20)
    exact = wb.attribute(model, pairs, method="exact", metric="kl", edges=found.circuit)
    tables = [
        exact.to_frame(),
        exact.top(20, prune=False).to_frame(),
        wb.verify_top(model, pairs, found, k=10, candidates=12).table,
        wb.sweep_heads(model, pairs, metric="kl", mode="corrupt").to_frame(),
        wb.ablate_atoms(model, dictionary(), pairs, atoms=busiest(dictionary(), model), metric="kl").table,
    ]
    lows = [found.leaders.exact_low, *(table.low for table in tables)]
    assert [low.min() for low in lows] == pytest.approx([0] * 6, abs=1e-6)
    assert all(table.high.max() > 1e-4 for table in tables)


def test_a_curve_without_a_gap_is_saved(tmp_path):
    model = tiny.model()
    scores, flat = wb.attribute(model, tiny.PAIRS), lambda logits, batch: logits[:, 0] * 0
    curve = wb.faithfulness_curve(model, tiny.PAIRS, scores, metric=flat, controls=1)
    assert wb.load_result(curve.save(tmp_path / "curve")).to_frame().faithfulness.isna().all()


@pytest.mark.parametrize(
    ("lead", "wins"), [((0.5, 0.3, 0.7), True), ((0.5, -0.1, 0.9), False), ((0.04, 0.01, 0.07), False)]
)
def test_a_lead_has_to_be_both_certain_and_large(lead, wins):
    found = defaultdict(lambda: Estimate(0.8, 0.7, 0.9))
    found["lead removed"] = found["contrast lead removed"] = Estimate(*lead)
    assert ("singles the circuit out" in against_matched(found, "removed")) == wins
    assert ("but removal is not specific" in against_contrast(found, "bias", "IOI")[0]) != wins
