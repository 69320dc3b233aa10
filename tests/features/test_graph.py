"""The attribution graph against a frozen run of the real model, and against dense matrices."""

import json
from dataclasses import replace
from functools import cache
from unittest import mock

import numpy as np
import pytest
import torch

import workbench as wb
from tests import tiny
from tests.analyses import TEXTS
from tests.features.samples import PROMPT, Frozen, transcoders, weights
from workbench.runtime import kernels

WHOLE = {"node_threshold": 1, "edge_threshold": 1}


@cache
def graph_of(family="gpt2", skip=False, **options):
    return wb.attribution_graph(tiny.model(family, "float64"), PROMPT, transcoders(skip), **options)


def dense(graph):
    matrix = np.zeros((len(graph.nodes),) * 2)
    matrix[graph.links["target"], graph.links["source"]] = graph.links["weight"]
    return matrix


def plain_influence(matrix, start):
    shares = np.abs(matrix) / np.abs(matrix).sum(1, keepdims=True).clip(1e-30)
    return shares, start @ np.linalg.inv(np.eye(len(start)) - shares)


@pytest.mark.parametrize(
    ("family", "skip"), [("gpt2", False), ("llama", True), ("gemma2", True), ("neox", False)]
)
def test_doubling_a_source_moves_each_target_by_its_edge_and_the_rest_is_the_bias(family, skip):
    model, graph = tiny.model(family, "float64"), graph_of(family, skip, **WHOLE)
    own = [{name: x.double() for name, x in weights(layer, skip).items()} for layer in range(2)]
    frozen = Frozen(model, model.encode(PROMPT), [each["W_skip"] for each in own] if skip else None)
    targets, unembed = (
        graph.nodes.query("kind in ['feature', 'logit']"),
        model.bridge.unembed.original_component,
    )

    def values(added):
        seen = frozen.run(added)
        logits = unembed(seen["ln_final"][0, -1]).detach()
        pre = [seen[f"blocks.{n}.ln2"][0] @ each["W_enc"].T + each["b_enc"] for n, each in enumerate(own)]
        pre.append((logits - logits.mean()).expand(len(pre[0]), -1))
        return np.array([pre[node.layer][node.position, node.feature] for node in targets.itertuples()])

    def write(node):
        x, shift = (
            frozen.clean[f"blocks.{max(node.layer, 0)}.ln2.hook_out"][0, node.position],
            torch.zeros(1, len(frozen.ids[0]), 32).double(),
        )
        if node.kind == "token":
            shift[0, node.position] = frozen.clean["embed.hook_out"][0, node.position]
            return shift
        each = own[node.layer]
        sizes, features = (x @ each["W_enc"].T + each["b_enc"]).relu().topk(3)
        rebuilt = sizes @ each["W_dec"][features] + each["b_dec"] + (each["W_skip"] @ x if skip else 0)
        error = frozen.clean[f"blocks.{node.layer}.hook_mlp_out"][0, node.position] - rebuilt
        shift[0, node.position] = (
            error if node.kind == "error" else node.activation * each["W_dec"][node.feature]
        )
        return shift

    intact, matrix, without = values({}), dense(graph)[targets.index], dict.fromkeys((-1, 0, 1), 0)
    np.testing.assert_allclose(targets["activation"], intact, atol=1e-5)
    for node in graph.nodes.query("kind != 'logit'").itertuples():
        without[node.layer] -= write(node)
        if node.Index % 3 == 0:
            np.testing.assert_allclose(
                matrix[:, node.Index], values({node.layer: write(node)}) - intact, atol=1e-4
            )
    bias = values(without)
    np.testing.assert_allclose(matrix.sum(1) + bias, intact, atol=1e-4)
    np.testing.assert_allclose(targets["bias"], bias, atol=1e-4)
    assert min(np.abs(bias).max(), np.abs(matrix).max()) > 0.1


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_has_a_graph_of_its_own_prediction(family):
    model, graph = (
        tiny.model(family, "float64"),
        wb.attribution_graph(tiny.model(family, "float64"), "The nurse said", transcoders()),
    )
    chances, ids = model(model.encode("The nurse said"))[0, -1].softmax(0).topk(10)
    assert graph.nodes["feature"].tail(10).tolist() == ids.tolist()
    np.testing.assert_allclose(graph.nodes["probability"].tail(10), chances, rtol=1e-4)
    assert 0 < graph.replacement < graph.completeness < 1


def test_influence_scores_effects_and_pruning_equal_those_of_the_dense_matrix():
    whole, pruned = graph_of(**WHOLE), graph_of()
    matrix, nodes, start = dense(whole), whole.nodes, whole.nodes["probability"].fillna(0).to_numpy()
    (shares, total), kind = plain_influence(matrix, start), nodes["kind"].to_numpy()
    np.testing.assert_allclose(nodes["influence"], total - start, atol=1e-9)
    tokens, errors = total[kind == "token"].sum(), total[kind == "error"].sum()
    assert pruned.replacement == pytest.approx(tokens / (tokens + errors))
    assert pruned.completeness == pytest.approx(
        np.average(1 - shares[:, kind == "error"].sum(1), weights=total)
    )
    assert (pruned.untraced, tokens + errors) == (0, pytest.approx(start.sum()))
    top, per_unit = (
        np.flatnonzero(kind == "logit")[0],
        matrix / nodes["activation"].where(kind == "feature", 1).to_numpy()[:, None],
    )
    np.testing.assert_allclose(
        nodes["effect"][:top], np.linalg.inv(np.eye(len(nodes)) - per_unit)[top, :top], atol=1e-8
    )

    def leading(scores, share):
        ordered = np.sort(scores.ravel())[::-1]
        return scores >= ordered[(ordered.cumsum() < share * ordered.sum()).sum()]

    fixed = np.isin(kind, ["token", "logit"])
    kept = leading(total - start, 0.8) | fixed
    shares, total = plain_influence(matrix * kept * kept[:, None], start)
    edges = leading(shares * total[:, None], 0.98)
    for _ in range(5):
        kept = fixed | edges.any(0) & (edges.any(1) | (kind == "error"))
        edges &= kept & kept[:, None]
    assert pruned.nodes["node"].tolist() == nodes["node"][kept].tolist()
    np.testing.assert_allclose(dense(pruned), (matrix * edges)[np.ix_(kept, kept)], atol=1e-9)
    assert len(pruned.links) < len(whole.links) / 2


def test_a_first_word_without_a_bos_has_an_error_node():
    model = tiny.model("gpt2", "float64")
    without, usual = (
        wb.attribution_graph(model, PROMPT, transcoders(), bos=bos, **WHOLE).nodes for bos in (False, True)
    )
    assert [each.query("position == 0")["kind"].tolist() for each in (without, usual)] == [
        ["token", "error"],
        ["token"],
    ]


def test_cut_edges_leave_the_graph():
    model, ports = tiny.model("gpt2", "float64"), [f"a1.h{head}<v>" for head in range(4)]
    with wb.Circuit.from_edges(model, ["m0->m1"]).applied(model, replacement="zero"):
        some = wb.attribution_graph(model, PROMPT, transcoders(), **WHOLE)
        with wb.Circuit.from_edges(model, [f"m0->{to}" for to in ("logits", *ports)]).applied(
            model, replacement="zero"
        ):
            none = wb.attribution_graph(model, PROMPT, transcoders(), **WHOLE)
    assert some.nodes.query("layer == 0")["influence"].sum() > 0.05
    assert none.nodes.query("layer == 0")["influence"].sum() < 1e-9


def test_a_budget_takes_the_influential_features_and_reports_the_rest():
    whole, some = graph_of(**WHOLE), graph_of(max_features=4, **WHOLE)
    taken = set(some.nodes.query("kind == 'feature'")["node"])
    assert taken == set(whole.nodes.query("kind == 'feature'").nlargest(4, "influence")["node"])
    both = some.edges.astype({"source": str, "target": str}).merge(
        whole.edges.astype({"source": str, "target": str}), on=["source", "target"]
    )
    assert len(both) == len(some.links)
    np.testing.assert_allclose(both["weight_x"], both["weight_y"], atol=1e-9)
    assert some.untraced > 0.01
    assert f"{some.untraced:.0%}" in some.summary()


@pytest.mark.parametrize("reads", ["standardised", "stream"])
def test_features_are_those_of_the_input_that_the_transcoders_read(reads):
    model, own = tiny.model("gpt2", "float64"), weights(1)
    graph = wb.attribution_graph(model, PROMPT, wb.load_transcoders(transcoders(), reads=reads))
    x = Frozen(model, model.encode(PROMPT)).clean["blocks.1.ln2.hook_in"][0, -1]
    x = x if reads == "stream" else torch.nn.functional.layer_norm(x, (32,))
    found = graph.nodes.query("kind == 'feature' and layer == 1")
    assert len(found)
    np.testing.assert_allclose(
        found["activation"], (own["W_enc"].double() @ x + own["b_enc"])[found["feature"].tolist()], rtol=1e-5
    )


def test_batched_gradients_are_the_same_through_onednn_and_in_16_bits():
    usual = wb.attribution_graph(tiny.model(), PROMPT, transcoders(True), **WHOLE)
    with mock.patch.object(kernels, "_WORTH_ONEDNN", 1):
        np.testing.assert_allclose(
            dense(wb.attribution_graph(tiny.model(), PROMPT, transcoders(True), **WHOLE)),
            dense(usual),
            atol=1e-4,
        )
    narrow = wb.load_model(tiny.hf_model().bfloat16(), tokenizer=tiny.tokenizer(), dtype="bfloat16")
    wide = wb.load_model(tiny.hf_model().bfloat16().float(), tokenizer=tiny.tokenizer())
    np.testing.assert_allclose(
        *(dense(wb.attribution_graph(m, PROMPT, transcoders(), **WHOLE)) for m in (narrow, wide)), atol=1e-4
    )


def test_an_intervention_is_the_real_model_with_those_writes_scaled(tmp_path):
    model, graph = tiny.model("gpt2", "float64"), graph_of()
    features = graph.nodes.query("kind == 'feature'").groupby("layer").tail(1)
    saved = wb.load_result(graph.grouped({"two": features["node"]}).save(tmp_path / "graph"))
    with pytest.raises(wb.WorkbenchError, match="Give transcoders="):
        saved.intervene(model, "two")
    with pytest.raises(wb.WorkbenchError, match="Give transcoders="):
        saved.intervene(model, "two", transcoders=transcoders(reads="stream"))
    found, ids = saved.intervene(model, "two", scale=-2, transcoders=transcoders()), model.encode(PROMPT)
    first, second = (
        wb.add_direction(
            model,
            f"m{n.layer}",
            weights(n.layer)["W_dec"][n.feature],
            scale=-3 * n.activation,
            positions=n.position,
        )
        for n in features.itertuples()
    )
    with first, second:
        after = model(ids)[0, -1]
    change, tokens = after - model(ids)[0, -1], graph.nodes.query("kind == 'logit'")["feature"].tolist()
    np.testing.assert_allclose(found["change"], (change - change.mean())[tokens], atol=1e-5)
    np.testing.assert_allclose(found["after"], after.softmax(0)[tokens], atol=1e-6)
    assert (found["control_low"] < found["control_high"]).all()
    assert found["change"].abs().max() > 0.05
    with pytest.raises(wb.WorkbenchError, match="other weights or edits"), first:
        graph.intervene(model, graph.checked)


def test_neuronpedias_file_has_their_fields(tmp_path):
    graph = graph_of().grouped({"<b>": graph_of().checked[:1]})
    content = json.loads(graph.write_neuronpedia(tmp_path / "mary.json", scan="tiny").read_text())
    assert {"slug": "mary", "scan": "tiny"}.items() <= content["metadata"].items()
    assert "".join(content["metadata"]["prompt_tokens"]) == content["metadata"]["prompt"] == f"<s>{PROMPT}"
    ids = [node["node_id"] for node in content["nodes"]]
    assert len(set(ids)) == len(graph.nodes)
    assert content["qParams"]["supernodes"][0][1] in ids
    matrix = np.zeros((len(ids), len(ids)))
    for link in content["links"]:
        matrix[ids.index(link["target"]), ids.index(link["source"])] = link["weight"]
    np.testing.assert_array_equal(matrix, dense(graph))
    for theirs, (layer, n, at, kind) in zip(
        content["nodes"], graph.nodes[["layer", "feature", "position", "kind"]].to_numpy(), strict=True
    ):
        expected = {
            "feature": [
                "cross layer transcoder",
                (layer + n) * (layer + n + 1) // 2 + n,
                str(layer),
                f"{layer}_{n}-0",
            ],
            "error": ["mlp reconstruction error", -1, str(layer), f"{layer}_{at}-0"],
            "token": ["embedding", at, "E", f"E_{n}-{at}"],
            "logit": ["logit", n, "3", f"L_{n}-{at}"],
        }
        assert [theirs[name] for name in ("feature_type", "feature", "layer", "jsNodeId")] == expected[kind]
    with pytest.raises(wb.WorkbenchError, match="already exists"):
        graph.write_neuronpedia(tmp_path / "mary.json")


def test_the_view_climbs_and_holds_the_groups_and_examples():
    graph = wb.attribution_graph(tiny.model(), PROMPT, transcoders(), texts=TEXTS)
    name = graph.checked[0]
    grouped = graph.grouped({"mine": [name.partition("@")[0]]})
    view = grouped._blocks()[0]
    assert name in grouped.groups["mine"]
    assert not view.nodes.duplicated(["row", "column"]).any()
    assert (
        view.nodes["row"].to_numpy()[view.edges["source"]]
        < view.nodes["row"].to_numpy()[view.edges["target"]]
    ).all()
    lines = view.nodes.set_index("name")["account"][name]["lines"]
    assert "'mine'" in lines[0]
    assert lines[1].startswith("Promotes")
    assert "«" in lines[-1]
    sums = grouped._between_groups().query("source == 'mine'")["weight"].sum()
    assert sums == pytest.approx(graph.edges.query("source in @grouped.groups['mine']")["weight"].sum())


def test_transcoders_that_never_fire_leave_tokens_and_errors(tmp_path):
    silent = replace(
        transcoders(), weights=tuple(own | {"b_enc": own["b_enc"] - 100} for own in transcoders().weights)
    )
    graph = wb.attribution_graph(tiny.model(), PROMPT, silent, texts=TEXTS)
    assert set(graph.nodes["kind"]) == {"token", "error", "logit"}
    assert graph.active == 0
    assert "no feature of its graph" in (graph.save(tmp_path / "graph") / "report.html").read_text()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: wb.attribution_graph(m, [5], transcoders()), "Give a longer one"),
        (lambda m: wb.attribution_graph(m, ["a", "b"], transcoders()), "one text"),
        (
            lambda m: wb.attribution_graph(m, PROMPT, transcoders(), node_threshold=0),
            "node_threshold is a share",
        ),
        (lambda m: wb.attribution_graph(m, PROMPT, [1]), "Expected transcoders"),
        (
            lambda m: wb.attribution_graph(
                m, PROMPT, replace(transcoders(), weights=transcoders().weights[:1])
            ),
            "has 2 layers",
        ),
        (
            lambda _: wb.attribution_graph(
                tiny.model("llama"), PROMPT, transcoders().for_model(tiny.model())
            ),
            "transcoders.for_model",
        ),
        (lambda _: graph_of().grouped({"a": ["m9.f9"]}), "no group or feature 'm9.f9'"),
        (
            lambda _: graph_of().grouped({"a": graph_of().checked, "b": graph_of().checked[0]}),
            "in two groups",
        ),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        call(tiny.model())
