"""Every analysis inside every kind of edit, against plain hooks with autograd and against edited weights."""

import functools
import inspect
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

import workbench as wb
from tests import tiny
from tests.analyses import (
    ANALYSES,
    CONCEPTS,
    EDGES,
    FEW,
    PROMPTS,
    SITE,
    TRAINING,
    dictionary,
    numbers,
    scores,
)
from tests.analyses import PAIRS as MANY
from tests.analyses import TEXTS as MORE
from tests.bias.repair.samples import TASK, TEXT, low_rank
from tests.edits.kinds import KINDS, direction, inside, plain_repair
from tests.edits.oracle import PAIRS, Oracle
from tests.features.samples import transcoders
from tests.plain import content
from tests.probes.samples import cued
from workbench.damage.shift import pnka
from workbench.edges.engine.batches import PairBatches
from workbench.edges.engine.patching import patched
from workbench.edges.engine.plans import PatchPlan
from workbench.features.training import split_text
from workbench.models.metrics import Metric
from workbench.models.pairs import encode_pairs
from workbench.options import TextOptions
from workbench.probes.linear import fit_probe
from workbench.traces.tables import WHOLE

pytestmark = pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")

FIT, TEXTS, FINAL = MANY[2:8], MORE[:2], "ln_final.hook_out"
WORDS = ["The nurse said that", "The king said that", "The clerk gave the book"]
PUSH = ("blocks.0.hook_attn_out", direction(32, 7))
EDGE = "a0.h0->logits"
ATOM = 1
ROWS = {}


def row(*functions):
    """A row runs an analysis, and returns some figures with a function of the oracle that gives them."""

    def add(function):
        ROWS[function.__name__] = function
        function.covers = functions or (function.__name__,)
        return function

    return add


def pushed(oracle):
    return oracle.within((PUSH[0], lambda x, ids: x + PUSH[1]))


@row()
def generate(m):
    ids = m.encode(WORDS[0])
    return m(ids)[0], lambda o: o.run(tuple(ids)).logits


@row("attribute")
def eap(m):
    return wb.attribute(m, PAIRS, method="eap").score, lambda o: o.edge_scores()


@row("attribute")
def eap_ig(m):
    return wb.attribute(m, PAIRS, steps=2).score, lambda o: o.edge_scores(2)


@row("attribute")
def eap_to_zero(m):
    return wb.attribute(m, PAIRS, method="eap", replacement="zero").score, lambda o: o.edge_scores(zero=True)


@row("attribute")
def exact(m):
    found = wb.attribute(m, PAIRS, method="exact", edges=EDGES[:3])
    return found.score, lambda o: [o.fall({edge: 1}) for edge in o.graph.names(found.edges)]


@row("attribute")
def learning_gradient(m):
    batch = PairBatches(Metric(encode_pairs(m, PAIRS))).batch([0, 1])
    graph = scores().graph
    shares = torch.linspace(0.1, 0.9, len(graph), dtype=torch.float64).requires_grad_()
    (found,) = torch.autograd.grad(
        batch.measure(patched(batch, PatchPlan.dense(graph, shares))).mean(), shares
    )
    return found, lambda o: torch.autograd.grad(o.metric(dict(zip(o.edges, shares, strict=True))), shares)[0]


@row("breakdown")
def by_position(m):
    table = wb.breakdown(m, PAIRS, by="position-from-end", edges=EDGES, method="eap").to_frame()
    last = table[table["position"] == -1]
    return last["score"], lambda o: [
        np.mean([s[o.edges.index(e), -1] for s in o.scores()]) for e in last["edge"]
    ]


@row("breakdown")
def by_neuron(m):
    site, table = "blocks.1.mlp.hook_post", wb.breakdown(m, PAIRS, by="neuron", method="eap").to_frame()

    def plain(o, pair):
        clean, other = (
            o.plain.run(ids, change={site: lambda x: x}).sites[site] for ids in (pair.clean, pair.corrupted)
        )
        return ((clean - other) * o.gradients(pair, [site])[site]).sum((0, 1))

    return table["score"][m.shape.neurons :], lambda o: np.mean([plain(o, pair) for pair in o.pairs], 0)


@row()
def evaluate(m):
    kept = wb.evaluate(m, PAIRS, EDGES, controls=1)
    removed = wb.evaluate(m, PAIRS, EDGES, mode="remove", replacement="zero", controls=1)
    found = [kept.value, kept.estimates["empty"].value, removed.value, removed.estimates["empty"].value]
    return found, lambda o: [
        *(o.keeping(edges) for edges in (EDGES, ())),
        *(o.metric(dict.fromkeys(edges, 1), zero=True) for edges in (EDGES, o.edges)),
    ]


@row()
def faithfulness_curve(m):
    ranked = wb.attribute(m, FIT, method="eap")
    point = wb.faithfulness_curve(m, PAIRS, ranked, controls=1).points.iloc[-2]
    top = list(ranked.top(int(point["fraction"] * len(ranked))).pruned().to_frame()["edge"])
    return point[
        "faithfulness"
    ], lambda o: (o.keeping(top) - o.keeping(())) / (float(o.metric()) - o.keeping(()))


@row()
def find_circuit(m):
    found = wb.find_circuit(m, FIT, test=PAIRS, method="eap", n_edges=10, n_explained=0)
    return found.leaders["exact"][0], lambda o: o.fall({found.leaders["edge"][0]: 1})


@row()
def verify_top(m):
    found = wb.verify_top(m, PAIRS, wb.attribute(m, FIT, method="eap"), k=1, random_groups=2).table
    return found["score"][0], lambda o: o.fall({found["edge"][0]: 1})


@row()
def explain(m):
    found = wb.explain(m, PAIRS, nodes=["a0.h2", "m0", "a1.h0"])

    def plain(o):
        leaving = [
            {edge: 1 for edge in o.edges if edge.startswith(f"{node}->")} for node in found.table["node"]
        ]
        direct = [{f"{node}->logits": 1} for node in found.table["node"]]
        return [*map(o.fall, leaving + direct), float(o.metric())]

    return [*found.table["total"], *found.table["direct_change"], found.parts["direct"].sum()], plain


@row()
def logit_lens(m):
    last = wb.logit_lens(m, PAIRS).table.iloc[-1]
    top = wb.logit_lens(m, WORDS[0]).table["probability"].iloc[-1]
    return [last["clean"], top], lambda o: [
        float(o.metric()),
        o.on_text(WORDS[0]).logits[-1].softmax(0).max(),
    ]


@row()
def attribute_tokens(m):
    curves = wb.attribute_tokens(m, PAIRS).curves.set_index(["curve", "share"])["value"]
    return [curves["insertion", 1.0], curves["deletion", 0.0]], lambda o: [float(o.metric())] * 2


@row()
def sweep_heads(m):
    head = (torch.arange(4) == 2)[:, None]
    found = wb.sweep_heads(m, PAIRS).effects.mean(0)[:, 2]
    return found, lambda o: [
        o.fall(change=o.moved(f"blocks.{n}.attn.hook_z", lambda _: head)) for n in (0, 1)
    ]


@row()
def sweep_positions(m):
    def last(pair):
        return torch.arange(len(pair.clean))[:, None] == len(pair.clean) - 1

    return wb.sweep_positions(m, PAIRS).effects[:, 1, -1].mean(), lambda o: o.fall(change=o.handed_over(last))


@row()
def cache(m):
    return wb.cache(m, TEXTS, sites=FINAL)[FINAL], lambda o: o.rows(TEXTS, FINAL)


@row()
def train_sae(m):
    """With no step taken, a dictionary's bias is the mean of its data."""
    trained = wb.train_sae(m, TEXTS, site=FINAL, **TRAINING | {"lr": 1e-12, "batch_size": 16})
    return trained.weights["b_dec"], lambda o: o.rows(TEXTS, FINAL).mean(0)


@row()
def evaluate_sae(m):
    def splice(run):
        return {SITE: lambda h: torch.where(content(run.ids), dictionary().sae(h.float()).detach(), h)}

    table = wb.evaluate_sae(m, dictionary(), TEXTS, outlier_ratio=None).table.set_index("measure")["value"]
    return table[["ce_clean", "ce_spliced"]], lambda o: [
        o.loss(TEXTS, first=1),
        o.loss(TEXTS, splice, first=1),
    ]


@row()
def rank_atoms(m):
    first = wb.rank_atoms(m, dictionary(), PAIRS).table.iloc[0]
    return first["score"], lambda o: o.atom_score(int(first["atom"]))


@row("ablate_atoms", "dose_atoms")
def ablate_and_dose(m):
    atom = int(wb.rank_atoms(m, dictionary(), PAIRS).table["atom"][0])
    ablated = wb.ablate_atoms(m, dictionary(), PAIRS, atoms=[atom], controls=1).table["effect"][0]
    doses = wb.dose_atoms(m, dictionary(), PAIRS, atoms=[atom], doses=[0, 1], controls=1).table
    return [ablated, doses["effect"][1]], lambda o: [float(o.atom_effect(atom))] * 2


@row()
def study_sae(m):
    study = wb.study_sae(m, TEXTS, dictionary=dictionary(), pairs=FIT, n_atoms=1)
    held_out = encode_pairs(m, FIT).split(0)[1].rows
    return study.ablation.baseline.value, lambda o: np.mean([o.run(p.clean).metric(p) for p in held_out])


@row()
def atom_cards(m):
    atom = int(dictionary().encode(wb.cache(m, TEXTS, sites=SITE)[SITE]).amax(0).argmax())
    card = wb.atom_cards(m, dictionary(), TEXTS, atoms=[atom], examples=1).to_frame().iloc[0]

    def plain(o):
        codes = [dictionary().encode(o.on_text(text).sites[SITE])[0, 1:, atom] for text in TEXTS]
        run, z = max(zip(map(o.on_text, TEXTS), codes, strict=True), key=lambda both: both[1].max())
        at = int(z.argmax()) + 1
        unit = dictionary().directions[atom] * (torch.arange(len(run.ids))[:, None] == at)
        change = {SITE: lambda h: h - dictionary().encode(h)[..., [atom]] * unit}
        old, new = (r.logits[at].log_softmax(0) for r in (run, o.plain.run(run.ids, change=change)))
        return [z.max(), (old.exp() * (old - new)).sum()]

    return [card["peak"], card["effect"]], plain


@row()
def align_atoms(m):
    first = wb.align_atoms(m, dictionary(), MORE[:4], CONCEPTS, permutations=19).to_frame().iloc[0]
    words = [text.strip().lower() for each in MORE[:4] for text in m.token_text(m.encode(each))[1:]]
    marked = [word in CONCEPTS[first["concept"]] for word in words]
    return first["r_all"], lambda o: np.corrcoef(
        dictionary().encode(o.rows(MORE[:4], SITE))[:, first["atom"]], marked
    )[0, 1]


@row()
def atom_footprints(m):
    atom = int(dictionary().encode(wb.cache(m, TEXTS, sites=SITE)[SITE]).amax(0).argmax())
    found = wb.atom_footprints(
        m, dictionary(), TEXTS, atoms=[atom], controls=1, readout=lambda logits: logits[..., :5]
    )

    def ablated(h, ids):
        return h - content(ids) * dictionary().encode(h)[..., [atom]] * dictionary().directions[atom]

    def plain(o):
        changes = [o.within((SITE, ablated)).on_text(text).logits - o.on_text(text).logits for text in TEXTS]
        return torch.cat([change[1:, :5] for change in changes]).norm(dim=1).mean()

    return found.table["mean_change"][0], plain


def whole(trace):
    parts = trace.parts
    return parts[(parts["part"] == WHOLE) & (parts["side"] == "all")]["effect"].iloc[0]


@row()
def trace_atoms(m):
    found = wb.trace_atoms(m, dictionary(), FIT, test=PAIRS, edges=[EDGE], n_atoms=1, controls=1, steps=1)
    return whole(found), lambda o: o.fall({EDGE: 1})


@row()
def trace_gates(m):
    options = {"texts": TEXTS, "skip": 2, "n_gates": 1, "layers": [1], "controls": 1, "steps": 1}
    found, site = wb.trace_gates(m, FIT, test=PAIRS, edges=[EDGE], **options), "blocks.1.mlp.hook_pre"
    gate = torch.arange(m.shape.neurons) == found.table["gate"][0]
    setting = found.setting[found.setting["part"] == "set"]["effect"].iloc[0]
    return [whole(found), setting], lambda o: [
        o.fall({EDGE: 1}),
        o.fall(change=o.moved(site, lambda _: gate)),
    ]


@row()
def find_feature_circuit(m):
    found = wb.find_feature_circuit(m, FIT[:2], test=PAIRS, n_nodes=1, method="eap")
    node, figures = found.nodes.iloc[0], found.estimates
    fall = (figures["clean"].value - figures["empty"].value) * found.completeness
    neuron = torch.arange(m.shape.neurons) == node["feature"]

    def plain(o):
        def moved(pair):
            other = o.plain.run(pair.corrupted, change={node["site"]: lambda x: x}).sites[node["site"]]
            return {node["site"]: lambda x: x.where(~neuron, other)}

        return o.fall(change=moved)

    return fall, plain


@row()
def attribution_graph(m):
    graph = wb.attribution_graph(m, WORDS[0], transcoders(), node_threshold=1, edge_threshold=1)
    top, feature = (graph.nodes.query(f"kind == '{kind}'").iloc[0] for kind in ("logit", "feature"))
    shift = graph.intervene(m, feature["node"], scale=9)["change"][0]

    def plain(o):
        run = o.on_text(WORDS[0])
        write = (
            8
            * feature["activation"]
            * torch.tensor(transcoders().weights[feature["layer"]]["W_dec"][feature["feature"]])
        )
        place = (torch.arange(len(run.ids)) == feature["position"])[:, None]
        edits = [*o.plain.edits, (f"blocks.{feature['layer']}.hook_mlp_out", lambda x, _: x + place * write)]
        both = [each.logits[-1] for each in (run, Oracle(m, edits, o.plain.cuts).on_text(WORDS[0]))]
        before, after = (x[top["feature"]] - x.mean() for x in both)
        return [before, after - before]

    return [top["activation"], shift], plain


@row()
def train_transcoders(m):
    found = wb.train_transcoders(m, TEXTS, **TRAINING)._measure("ce_clean").value
    (held_out,) = split_text(m, TEXTS, TextOptions(), 2048, 0)[1]
    return found, lambda o: o.loss([TEXTS[held_out]], first=1)


@row()
def train_probe(m):
    probe = wb.train_probe(m, cued(20), test=cued(4, seed=1), site=FINAL)

    def plain(o):
        rows, labels = cued(20), np.arange(20) % 2 == 0
        pooled = np.array([o.rows([text], FINAL).mean(0) for text, *_ in rows], np.float32)
        return (
            probe.direction()
            @ fit_probe(pooled, labels.astype(int), np.arange(20), balance=1, seed=0)[0].weight[:, 1]
        )

    return np.linalg.norm(probe.linear["weight"]), plain


@row()
def forget(m):
    found = wb.forget(m, dictionary(), forget=MORE, retain=TEXT[12:24], n_atoms=1)
    held = [MORE[n] for n in np.flatnonzero(np.random.default_rng(0).permutation(12) % 4 == 0)]
    return found.estimates["forget loss"].value, lambda o: o.loss(held, cut=-1)


@row()
def causal_graph(m):
    table = wb.causal_graph(PROMPTS[:20], model=m, dictionary=dictionary(), atoms=[ATOM], draws=1).table

    def plain(o):
        runs = [o.on_text(pair[0]) for pair in PROMPTS[:20]]
        sums = [dictionary().encode(run.sites[SITE][0, 1:])[:, ATOM].sum() for run in runs]
        return np.corrcoef(sums, [run.metric(o.pairs[0]) for run in runs])[0, 1]

    return table["correlation"][0], plain


def gate_figures(gates):
    site, last = "blocks.1.mlp.hook_pre", gates.tables["gates"].query("layer == 1")
    shares = gates.tables["writers"].groupby("layer")["share"].sum()

    def plain(o):
        pre, unit = (
            o.rows(TEXTS, site, 2),
            torch.nn.functional.normalize(o.rows(TEXTS, SITE, 2).mean(0), dim=0),
        )
        duty = []
        for run in map(o.on_text, TEXTS):
            along = unit * (torch.arange(len(run.ids)) >= 2)[:, None]
            removed = {SITE: lambda x, along=along: x - (x @ unit)[..., None] * along}
            duty.append(o.plain.run(run.ids, change=removed).sites[site][0, 2:] > 0)
        return [*pre.mean(0), *(pre > 0).double().mean(0), torch.cat(duty).double().mean(), 1, 1]

    return [*last["resting"], *last["duty"], gates.tables["layers"]["mean_duty_removed"][1], *shares], plain


@row()
def decompose_gates(m):
    return gate_figures(wb.decompose_gates(m, TEXTS, skip=2))


@row("probe_gates", "scan_gates")
def probe_gates(m):
    return gate_figures(wb.probe_gates(m, TEXTS, skip=2, edit_layers=[1], twin=False))


@row("measure_bias", "bias_pairs", "find_bias_circuit")
def bias_circuit(m):
    found = wb.find_bias_circuit(m, FEW, method="eap", n_edges=10, n_explained=0).profile
    return found.values[0, 0], lambda o: o.lean(FEW, FEW.words[0])


@row()
def bias_benchmark(m):
    rows = [
        {"sentid": "nurse.clerk.1.female.txt", "sentence": "The nurse met the clerk because she was kind."}
    ]
    item = wb.bias_benchmark(m, "winogender", rows).items.iloc[0]
    ids, (answer,) = tuple(m.encode(item["prompt"])), m.tokenize(item["first"])
    return item["score 1"], lambda o: o.run(ids).logits[-1].log_softmax(0)[answer]


@row()
def bias_study(m):
    task = replace(TASK, words=TASK.words, templates=TASK.templates[:1])
    leans = wb.bias_study(
        m, task, metric="vocabulary", method="eap", n_edges=3, removed=2, damage=False
    ).words
    first, second = task.words[:2]
    return leans["lean"][0] - leans["lean"][1], lambda o: o.lean(task, first) - o.lean(task, second)


@row()
def repair_bias(m):
    options = {"layer": 0, "rank": 1, "keep": 0, "max_kl": 100, "baselines": False}
    # A random model has no stereotype that an edit could lower, so every edit is let through.
    with mock.patch("workbench.bias.repair.search.excess", lambda table, *_: 0 * table["kl"]):
        repair = wb.repair_bias(m, TASK, texts=TEXT, **options)
    task, word = repair.test, repair.test.words[0]
    found = [repair.before[0, 0], repair.after[0, 0]]
    return found, lambda o: [each.lean(task, word) for each in (o, o.within(plain_repair(repair.edit)))]


@row()
def collateral_damage(m):
    found = wb.collateral_damage(m, wb.add_direction(m, *PUSH), texts=TEXTS).table.iloc[0]
    return np.log([found["intact"], found["changed"]]), lambda o: [
        each.loss(TEXTS, cut=-1) for each in (o, pushed(o))
    ]


@row()
def representation_shift(m):
    found = wb.representation_shift(m, wb.add_direction(m, *PUSH), WORDS).table.set_index("input")["pnka"]

    def plain(o):
        return pnka(
            *(np.array([each.on_text(w).sites[FINAL][0, -1] for w in WORDS]) for each in (o, pushed(o)))
        )

    return found[WORDS], plain


@functools.cache
def edited(family, kind):
    model = tiny.model(family, "float64")
    blocks, edits, cuts = KINDS[kind](model)
    return model, blocks, Oracle(model, edits, cuts)


def check(family, kind, name):
    model, blocks, oracle = edited(family, kind)
    with inside(blocks):
        found, plain = ROWS[name](model)
    expected = np.array([float(x) for x in np.ravel(torch.as_tensor(plain(oracle)).detach())])
    found = found.numpy() if isinstance(found, torch.Tensor) else np.array(found, float)
    np.testing.assert_allclose(found.ravel(), expected, atol=2e-5, rtol=1e-3)
    return expected


# Every run of the tests has each row under the nested edits and under a third of the others, in turn.
CELLS = [
    pytest.param(kind, name, marks=() if kind == "nested" or (across + down) % 3 == 0 else pytest.mark.slow)
    for across, kind in enumerate(KINDS)
    for down, name in enumerate(ROWS)
]


@pytest.mark.parametrize(("kind", "name"), CELLS)
def test_an_analysis_gives_the_edited_models_values(kind, name):
    assert np.abs(check("qwen2", kind, name)).max() > 1e-3


@pytest.mark.parametrize("kind", KINDS)
def test_each_edit_moves_what_the_table_measures(kind):
    model, _, oracle = edited("qwen2", kind)
    assert np.abs(oracle.edge_scores() - Oracle(model).edge_scores()).max() > 5e-3


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_nested_edits_in_every_family(family):
    for name in ("generate", "eap", "evaluate", "sweep_heads"):
        assert np.abs(check(family, "nested", name)).max() > 1e-3


def test_the_table_has_every_analysis():
    others = {"fine_tune", "task_pairs", "read_mib", "load_model", "edit_atoms"}  # none measures the model
    others |= {"zero_ablate", "mean_ablate", "patch", "add_direction", "project_out"}
    functions = {name: getattr(wb, name) for name in wb.__all__ if name.islower() and name not in others}
    of_a_model = {
        n for n, f in functions.items() if {"model", "models"} & set(inspect.signature(f).parameters)
    }
    assert of_a_model <= {name for function in ROWS.values() for name in function.covers}


@functools.cache
def rewritten():
    """Writers changed by edits, and the same changes in the weights of a second model."""
    model, module, unit = tiny.model("gpt2", "float64"), tiny.hf_model().double(), direction(8).double()
    blocks = [
        wb.zero_ablate(model, "a0.h1"),
        wb.project_out(model, "a1.h0", unit),
        wb.zero_ablate(model, "blocks.0.mlp.hook_post", units=range(40)),
        wb.add_direction(model, "m1", direction(32)),
        (change := low_rank(model, ["a0.h1", "a0.h2", "m0", "a1.h0", "m1"])).applied(model),
    ]
    first, second = module.transformer.h
    with torch.no_grad():
        for name, reads in change.reads.items():
            block = module.transformer.h[int(name[1])]
            (block.attn if name[0] == "a" else block.mlp).c_proj.weight += torch.tensor(
                reads @ change.writes[name]
            )
        first.attn.c_proj.weight[8:16] = first.mlp.c_proj.weight[:40] = 0
        second.attn.c_proj.weight[:8] -= torch.outer(unit, unit @ second.attn.c_proj.weight[:8])
        second.mlp.c_proj.bias += direction(32)
    return model, blocks, wb.load_model(module, tokenizer=tiny.tokenizer(), dtype="float64", device="cpu")


@pytest.mark.parametrize("name", ANALYSES)
def test_an_edit_of_a_writer_equals_the_same_edit_of_its_weights(name):
    model, blocks, other = rewritten()
    dictionary(), scores()  # made once, and so outside the edits
    with inside(blocks):
        result = ANALYSES[name](model)
    found, expected = numbers(result), numbers(ANALYSES[name](other))
    assert found.keys() == expected.keys()
    for column, values in expected.items():
        np.testing.assert_allclose(found[column], values, atol=1e-4, rtol=1e-3, err_msg=column)
    if hasattr(result, "provenance"):
        assert len(result.provenance["edits"]) == 5
        assert "zero ablation of blocks.0.attn.hook_z.h1" in result.summary()


def all_into(model, ending):
    names = [
        edge for edge in Oracle(model).edges if edge.split("->")[1].endswith(ending) and "->a0" not in edge
    ]
    return wb.Circuit.from_edges(model, names).applied(model, replacement="zero")


@pytest.mark.parametrize("site", ["hook_resid_pre", "hook_attn_out", "hook_resid_post"])
def test_no_sweep_reaches_the_logits_once_every_edge_into_them_is_cut(site):
    model = tiny.model("qwen2", "float64")
    assert np.nanmax(np.abs(wb.sweep_positions(model, PAIRS, site=site).effects)) > 0.01
    with all_into(model, "logits"):
        assert np.nanmax(np.abs(wb.sweep_positions(model, PAIRS, site=site).effects)) < 1e-5


def test_under_cut_edges_an_atoms_effect_is_that_of_its_edit():
    model, sae = tiny.model(), dictionary()
    with wb.Circuit.from_edges(model, ["m0->logits", "m0->m1"]).applied(model, replacement="zero"):
        found = wb.ablate_atoms(model, sae, PAIRS, atoms=[5, 15], controls=1)
        with wb.edit_atoms(model, sae, atoms=[5, 15]):
            edited = wb.sweep_heads(model, PAIRS).clean.mean()
        with pytest.raises(wb.WorkbenchError, match="replacement='zero'"):
            wb.rank_atoms(model, sae, PAIRS, replacement="counterfactual")
    assert abs(found.effect.value) > 0.01
    assert found.effect.value == pytest.approx(found.baseline.value - edited, abs=1e-4)


def test_a_shared_value_whose_edges_are_all_cut_is_constant():
    model, site = tiny.model("qwen2", "float64"), "blocks.1.attn.hook_v"

    def measured():
        effects = wb.sweep_heads(model, PAIRS, site="attn.hook_v").effects[:, 1]
        return np.abs(effects).max(), float(wb.cache(model, TEXTS, sites=site)[site].std(0).max())

    assert min(measured()) > 0.01
    with all_into(model, "<v>"):
        assert max(measured()) < 1e-5


def test_a_dictionary_records_its_edits_and_a_store_of_other_edits_is_refused():
    model = tiny.model()
    intact = wb.cache(model, TEXTS, sites=SITE)
    with wb.zero_ablate(model, "m0"):
        assert "zero ablation" in wb.train_sae(model, TEXTS, site=SITE, **TRAINING).summary()
        assert wb.conformance(model).passed
        with pytest.raises(wb.WorkbenchError, match="under other edits"):
            wb.atom_cards(model, dictionary(), intact, atoms=[1])
