"""Circuits of features: a planted one, and every figure against plain hooks."""

from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests import tiny
from tests.analyses import EDGES, PAIRS, SITE, SUBJECTS, TEXTS, TRAINING, dictionary
from tests.plain import content
from workbench.features.patching import matched
from workbench.features.scores import guided_step
from workbench.features.sites import sites_of
from workbench.models.pairs import encode_pairs

pytestmark = pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")

FIT, TEST = [PAIRS[0], PAIRS[9], tiny.PAIRS[4]], tiny.PAIRS[1:3]
OUT = "blocks.1.hook_mlp_out"


@cache
def planted():
    """The last word's sign goes through m0.n3 and m1.n5 to the answer. Every other neuron is as active."""
    plain, tokenizer = tiny.hf_model(), tiny.tokenizer()
    she, he, *words = (
        tokenizer.encode(f" {word}", add_special_tokens=False)[0] for word in ("she", "he", *SUBJECTS)
    )
    with torch.no_grad():
        embedding = plain.transformer.wte.weight
        embedding[:, :3], plain.transformer.wpe.weight[:, :3] = 0, 0
        embedding[words, 0] = torch.tensor([0.5, -0.5] * 4)
        embedding[she], embedding[he] = 2 * torch.eye(32)[2], 0
        for layer, (block, neuron) in enumerate(zip(plain.transformer.h, (3, 5), strict=True)):
            block.attn.c_proj.weight[:], block.attn.c_proj.bias[:], block.mlp.c_proj.bias[:] = 0, 0, 0
            block.mlp.c_proj.weight.mul_(0.1)[:, :3] = 0
            block.mlp.c_fc.weight[:, neuron] = torch.eye(32)[layer] / block.ln_2.weight[layer]
            block.mlp.c_proj.weight[neuron] = 0.3 * torch.eye(32)[layer + 1]
    pairs = [
        (f"{start} {a}", f"{start} {b}", " she", " he")
        for start in ("The", "The other")
        for a, b in zip(SUBJECTS[::2], SUBJECTS[1::2], strict=True)
    ]
    return wb.load_model(plain, tokenizer=tokenizer, device="cpu"), pairs


@pytest.mark.parametrize("method", ["eap-ig", "relp", "ig", "guided-ig"])
def test_a_planted_circuit_is_found_exactly(method):
    model, pairs = planted()
    found = wb.find_feature_circuit(model, pairs[:4], test=pairs[4:], method=method)
    assert set(found.nodes["node"]) == {"m0.n3", "m1.n5"}
    chain = {("input", "m0.n3"), ("m0.n3", "m1.n5"), ("m1.n5", "logits")}
    assert set(zip(found.edges["source"][:3], found.edges["target"][:3], strict=True)) == chain
    assert (found.faithfulness, found.completeness) == pytest.approx((1, 1), abs=0.1)
    assert abs(found.estimates["matched kept"].value) < 0.1 < 0.8 < found.estimates["lead removed"].low
    row = found.nodes.set_index("node").loc["m1.n5"]
    assert row["promotes"].startswith("' she'")
    assert any(f"«{word}»" in row["examples"] for word in SUBJECTS[::2])
    assert (found.leaders["exact"].head(2) > 20 * found.leaders["matched"].head(2).abs()).all()


@cache
def atoms():
    rows = torch.randn(256, 32, generator=torch.Generator().manual_seed(6))
    return {SITE: dictionary(), OUT: wb.train_sae(rows, site=OUT, **TRAINING)}


class Plain:
    """One pair on the bridge's hooks. A node is a site and a feature, or -1 for its error."""

    def __init__(self, pair, dictionaries):
        self.model, self.pair, self.dictionaries = tiny.model("gpt2", "float64"), pair, dictionaries
        self.sites = list(dictionaries) or [f"blocks.{layer}.mlp.hook_post" for layer in range(2)]
        self.clean, other = (
            self.model.bridge.run_with_cache(torch.tensor([ids]))[1] for ids in (pair.clean, pair.corrupted)
        )
        self.other = {site: other[site][:, pair.counterparts()] for site in self.sites}

    def part(self, site, feature, x):
        if not self.dictionaries:
            return x * (torch.arange(x.shape[-1]) == feature)
        own = self.dictionaries[site]
        code, directions = (own.encode(x) * content(self.pair.clean)).double(), own.directions.double()
        return x - code @ directions if feature < 0 else code[..., [feature]] * directions[feature]

    def change(self, site, feature):
        return self.part(site, feature, self.other[site]) - self.part(site, feature, self.clean[site])

    def metric(self, changes):
        hooks = [(site, lambda x, hook, change=change: change(x)) for site, change in changes.items()]
        logits = self.model.bridge.run_with_hooks(torch.tensor([self.pair.clean]), fwd_hooks=hooks)[0, -1]
        return (logits[self.pair.answer[0]] - logits[self.pair.wrong[0]]).item()

    def swapped(self, nodes, keep):
        def change(x, site):
            start, end = (self.other[site], x) if keep else (x, self.other[site])
            return start + sum(
                self.part(site, n, end) - self.part(site, n, start) for own, n in nodes if own == site
            )

        return self.metric({site: lambda x, site=site: change(x, site) for site in self.sites})

    def fall(self, source, target, step):
        """With `step` of the source's change, which the target alone sees. A target of None is the logits."""
        changes, seen = {site: lambda x, site=site: self.clean[site] for site in self.sites}, []
        changes[source[0]] = lambda x: (
            x + step * self.change(*source)
            if source[0] == self.sites[0]
            else self.clean[source[0]] + step * self.change(*source)
        )
        if target is not None:
            self.metric(changes | {target[0]: seen.append})
            changes = {target[0]: lambda x: x + self.part(*target, seen[0]) - self.part(*target, x)}
        return (self.metric({}) - self.metric(changes)) / step


@pytest.mark.parametrize("with_atoms", [False, True])
def test_scores_edges_and_checks_equal_those_of_plain_hooks(with_atoms):
    model, dictionaries = tiny.model("gpt2", "float64"), atoms() if with_atoms else {}
    found = wb.find_feature_circuit(
        model, FIT, test=TEST, n_nodes=8, method="eap", dictionaries=list(dictionaries.values())[::-1]
    )
    fit, test = (
        [Plain(pair, dictionaries) for pair in encode_pairs(model, pairs).rows] for pairs in (FIT, TEST)
    )
    nodes, step = {row.node: (row.site, row.feature) for row in found.nodes.itertuples()}, 1e-3
    assert len({site for site, _ in nodes.values()}) == 2
    assert with_atoms == (found.nodes["feature"] < 0).any()
    for node, score in zip(nodes.values(), found.nodes["score"], strict=True):
        falls = [
            p.metric({}) - p.metric({node[0]: lambda x, p=p, node=node: x + step * p.change(*node)})
            for p in fit
        ]
        assert score == pytest.approx(np.mean(falls) / step, rel=5e-3)
    empty, kept, removed = (
        np.mean([p.swapped(*how) for p in test])
        for how in (([], True), (nodes.values(), True), (nodes.values(), False))
    )
    gap = np.mean([p.metric({}) for p in test]) - empty
    assert (found.faithfulness, found.completeness) == pytest.approx(
        ((kept - empty) / gap, 1 - (removed - empty) / gap), abs=1e-4
    )
    assert found.leaders["target"].nunique() > 1
    for edge in found.leaders.itertuples():
        ends = nodes[edge.source], nodes.get(edge.target)
        assert edge.score == pytest.approx(np.mean([p.fall(*ends, step) for p in fit]), rel=0.02, abs=2e-4)
        assert edge.exact == pytest.approx(np.mean([p.fall(*ends, 1) for p in test]), abs=1e-5)


@pytest.mark.parametrize("method", ["ig", "guided-ig"])
def test_a_sites_integrated_scores_sum_to_the_effect_of_patching_it(method):
    model = tiny.model("gpt2", "float64")
    found = wb.find_feature_circuit(
        model, FIT[:2], test=TEST, dictionaries=dictionary(), n_nodes=99, method=method, steps=100
    )
    plain = [Plain(pair, {SITE: dictionary()}) for pair in encode_pairs(model, FIT[:2]).rows]
    effect = np.mean([p.metric({}) - p.swapped([], True) for p in plain])
    assert found.nodes["score"].sum() == pytest.approx(effect, abs=0.02 * found.nodes["score"].abs().sum())
    assert "nodes have a score" in found.summary()


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(0, 999), st.floats(0.01, 1), st.sampled_from([0.05, 0.3, 1]))
def test_a_guided_step_is_the_papers_loop(seed, part, share):
    rng = np.random.default_rng(seed)
    left, slopes = rng.normal(size=(2, 3, 50))
    left *= rng.random((3, 50)) < rng.random((3, 1))
    distances = part * np.abs(left).sum(1, keepdims=True)
    found = guided_step(*map(torch.tensor, (left, slopes, distances)), share).numpy()
    for move, rest, slope, (distance,) in zip(found, left.copy(), slopes, distances, strict=True):
        start = rest.copy()
        while distance > 1e-12 and rest.any():
            unfinished = sorted(np.flatnonzero(rest), key=lambda at, slope=slope: abs(slope[at]))
            chosen = unfinished[: int(np.ceil(np.float32(share) * np.float32(len(unfinished))))]
            length = np.abs(rest[chosen]).sum()
            rest[chosen] *= max(0, 1 - distance / length)
            distance -= length
        np.testing.assert_allclose(move, start - rest, atol=1e-9)


def test_matched_features_are_others_of_the_same_site_and_activity():
    sites, rng = sites_of(tiny.model(), (), None), np.random.default_rng(0)
    activity, nodes = rng.random(sites.starts[-1]), rng.choice(np.r_[1:129, 130:258], 20, replace=False)
    first, second = (matched(sites, nodes, activity, rng) for _ in range(2))
    assert len({*first, *nodes}) == 40
    assert (first != second).any()
    np.testing.assert_array_equal(sites.locate(first)[0], sites.locate(nodes)[0])
    assert np.abs(activity[first] - activity[nodes]).max() < 0.1


def test_the_circuit_applies_as_the_ablation_of_its_features(tmp_path):
    model, ids = tiny.model(), tiny.model().encode(PAIRS[0][0])
    neurons = wb.find_feature_circuit(model, FIT, test=TEST, n_nodes=8)
    first, second = (
        wb.zero_ablate(model, site, units=own.tolist(), skip=1)
        for site, own in neurons.nodes.groupby("site")["feature"]
    )
    with first, second:
        expected = model(ids)
    with neurons.applied(model):
        torch.testing.assert_close(model(ids), expected)
    assert (model(ids) - expected).abs().max() > 0.05

    found = wb.find_feature_circuit(model, FIT, test=TEST, n_nodes=4, dictionaries=[dictionary()])
    atom, saved = found.nodes.query("feature >= 0").iloc[0], wb.load_result(found.save(tmp_path / "circuit"))
    with wb.edit_atoms(model, dictionary(), atoms=atom["feature"]):
        expected = model(ids)
    for block in (
        found.applied(model, nodes=atom["node"]),
        saved.applied(model, nodes=[atom["node"]], dictionaries=[dictionary()]),
    ):
        with block:
            torch.testing.assert_close(model(ids), expected)
    with pytest.raises(wb.WorkbenchError, match="Give dictionaries="):
        saved.applied(model)
    with pytest.raises(wb.WorkbenchError, match=r"no feature 'r1\.error'"):
        found.applied(model, nodes=["r1.error"])


def test_features_are_placed_inside_the_nodes_of_an_edge_circuit():
    model, head = tiny.model(), wb.train_sae(torch.randn(64, 8), site="a1.h1", **TRAINING)
    edges = ["input->a1.h1<v>", "a1.h1->logits"]
    found = wb.find_feature_circuit(
        model, FIT, test=TEST, n_nodes=40, dictionaries=[*atoms().values(), head], circuit=edges, texts=TEXTS
    )
    table = found.within.set_index("node")
    assert table["in_circuit"].to_dict() == {"a1.h1": True, "m1": False}
    assert table["features"]["a1.h1"] == found.nodes["node"].str.startswith("z1.h1.").sum()
    assert found.inside(wb.Circuit.from_edges(model, EDGES))["in_circuit"].sum() == 2


def test_batches_and_saved_progress_change_nothing(tmp_path):
    model = tiny.model("llama", "float64")
    whole = wb.find_feature_circuit(model, PAIRS, n_nodes=5)
    for _ in range(2):
        found = wb.find_feature_circuit(model, PAIRS, n_nodes=5, batch_size=3, checkpoint=tmp_path)
        for table in ("nodes", "edges", "leaders", "curve"):
            np.testing.assert_allclose(
                *(getattr(x, table).select_dtypes("number") for x in (found, whole)), atol=1e-5
            )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"dictionaries": [dictionary(), dictionary()]}, "for one site"),
        (lambda: {"dictionaries": [dictionary().for_model(tiny.model("llama"))]}, "was made for"),
        (lambda: {"dictionaries": [wb.train_sae(torch.randn(64, 8), site=OUT, **TRAINING)]}, "has width 8"),
        (
            lambda: {
                "dictionaries": [wb.train_sae(torch.randn(64, 32), site="blocks.0.ln1.hook_out", **TRAINING)]
            },
            "cannot have",
        ),
        (lambda: {"metric": "kl"}, "no gradient"),
        (lambda: {"method": "learned"}, "method"),
        (lambda: {"n_nodes": 0}, "n_nodes"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.find_feature_circuit(tiny.model(), PAIRS, **options())


def test_experts_have_no_neurons_and_a_cut_stream_no_atoms():
    with pytest.raises(wb.WorkbenchError, match="mixture of experts"):
        wb.find_feature_circuit(tiny.model("mixtral"), PAIRS)
    cut = wb.Circuit.from_edges(tiny.model(), EDGES).applied(tiny.model(), replacement="zero")
    with cut, pytest.raises(wb.WorkbenchError, match="each reader has its own"):
        wb.find_feature_circuit(tiny.model(), PAIRS, dictionaries=[dictionary()])
