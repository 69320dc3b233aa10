"""What goes into the circuit view and the figures, at GPT-2's size and at Llama-2-7B's."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.show.examples import GPT2, LLAMA, SCORES, random_scores, small
from workbench.edges.graph import Graph, largest, name_column
from workbench.edges.results.checked import CheckedCircuit
from workbench.edges.results.circuit import EdgeScores, circuit_diagram
from workbench.edges.results.drawing import strongest
from workbench.show.page import Note, Picture


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.sampled_from([-2, -1, 0, 0.5, 3, np.nan]), max_size=40), st.integers(0, 45))
def test_the_largest_values_are_those_of_a_full_stable_sort(values, n):
    values = np.array(values, dtype=float)
    assert largest(values, n).tolist() == np.argsort(-values, kind="stable")[:n].tolist()


@pytest.mark.parametrize("count", [0, 500])
def test_a_column_of_names_is_the_graphs_own(count):
    edges = np.random.default_rng(0).integers(len(LLAMA), size=count)
    assert name_column(LLAMA, edges).tolist() == LLAMA.names(edges).tolist()


def test_a_circuit_keeps_its_intervals_through_pruning_and_saving(tmp_path):
    scores = random_scores(Graph(3, 4, False, 8))
    circuit = scores.top(40)
    assert 0 < len(circuit) < 40
    loaded = wb.load_result(circuit.save(tmp_path / "circuit"))
    ours = loaded.to_frame().set_index("edge")[["score", "low", "high"]]
    pd.testing.assert_frame_equal(ours, scores.to_frame().set_index("edge").loc[ours.index])
    manifest = json.loads((tmp_path / "circuit" / "result.json").read_text())
    del manifest["result"]["fields"]["margin"]  # as in a file from before circuits had intervals
    manifest.pop("result_sha256", None)
    (tmp_path / "circuit" / "result.json").write_text(json.dumps(manifest))
    assert list(wb.load_result(tmp_path / "circuit").to_frame()) == ["edge", "source", "destination", "score"]


def test_a_checked_circuit_shows_its_scores_intervals_and_exact_effects():
    scores = random_scores()
    circuit = replace(scores.top(100), margin=None)
    leaders = pd.DataFrame({"edge": list(circuit)[1:2], "exact": 0.5, "exact_low": 0.25, "exact_high": 0.75})
    rest = dict.fromkeys(["estimates", "ablation", "examples"])
    edges = (
        CheckedCircuit(provenance={"options": {}}, scores=scores, circuit=circuit, leaders=leaders, **rest)
        ._diagram()
        .edges
    )
    np.testing.assert_allclose(edges.high - edges.score, np.abs(circuit.score) / 4)
    assert edges.note[:3].tolist() == ["", "Exact, held-out: 0.5 [0.25, 0.75]", ""]


def test_a_figure_completes_paths_but_never_skips_a_strong_edge():
    names = ["a9.h6->logits", "input->m0", "m0->logits", "input->m1", "m1->logits", "m0->a9.h6<q>"]
    circuit = small(edges=GPT2.index(names), score=np.arange(6.0, 0, -1), margin=None)
    assert strongest(GPT2, circuit.edges, circuit.score, 5).tolist() == [0, 1, 2, 5]
    assert circuit.plot(5).axes[0].get_title() == "The 3 strongest edges, and 1 more to complete their paths"
    assert strongest(GPT2, circuit.edges, circuit.score, 2).tolist() == [0, 1]


def test_negative_edges_are_dashed_in_the_figure():
    diagram = circuit_diagram(small())
    assert isinstance(diagram, Picture)
    dashed = [line.is_dashed() for line in diagram.figure.axes[0].lines]
    assert dashed[::-1] == [score < 0 for score in SCORES.values()]


@pytest.mark.parametrize(("graph", "spread"), [(GPT2, 1), (Graph(6, 8, True, 512), 1), (LLAMA, 0)])
def test_every_node_has_its_own_place_and_every_edge_climbs(graph, spread):
    circuit = random_scores(graph, spread=spread).top(3500, prune=False)
    diagram = circuit_diagram(circuit)
    nodes, edges = diagram.nodes, diagram.edges
    assert not nodes[["row", "column"]].duplicated().any()
    assert np.ptp(nodes.column) < max(graph.heads, 9)
    assert (nodes.row.to_numpy()[edges.source] < nodes.row.to_numpy()[edges.target]).all()
    names = [
        f"{nodes.name[e.source]}->{nodes.name[e.target]}{e.port and f'<{e.port}>'}"
        for e in edges.itertuples()
    ]
    assert names == list(circuit)


def test_reporting_and_saving_a_large_graph_names_few_of_its_edges(tmp_path, monkeypatch):
    scores, named = random_scores(LLAMA), []
    monkeypatch.setattr(Graph, "names", lambda graph, edges: pytest.fail("a Python object for each edge"))
    monkeypatch.setattr(
        "workbench.edges.results.circuit.name_column",
        lambda g, edges: named.append(len(edges)) or name_column(g, edges),
    )
    folder = scores.save(tmp_path / "scores")
    assert 0 < sum(named) < 100
    assert (folder / "report.html").stat().st_size < 500_000
    np.testing.assert_array_equal(wb.load_result(folder).score, scores.score)


def test_a_circuit_file_written_in_parts_reads_back_whole(tmp_path):
    scores = random_scores()
    wb.write_mib(tmp_path / "circuit.json", scores=scores)
    np.testing.assert_array_equal(wb.read_mib(tmp_path / "circuit.json").scores.score, scores.score)


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("step", [None, 2])
def test_a_nodes_counts_are_those_of_every_scored_edge(parallel, step):
    scores = random_scores(Graph(8, 8, parallel, 8))
    if step:
        edges = scores.numbers[::step]
        scores = replace(scores, edges=edges, score=scores.score[edges], margin=scores.margin[edges])
    nodes, every = scores._blocks()[0].nodes, scores.top(len(scores), prune=False).to_frame()
    assert nodes.inputs.tolist() == [(every.destination == name).sum() for name in nodes.name]
    assert nodes.outputs.tolist() == [(every.source == name).sum() for name in nodes.name]


@pytest.mark.parametrize(
    ("method", "caveat"),
    [("eap", "estimates from gradients"), ("exact", "one edge alone"), ("learned", "only as a ranking")],
)
def test_scores_and_circuits_open_with_their_leader_and_their_caveat(method, caveat):
    circuit = replace(small(score=-np.arange(1.0, 10)), provenance={"options": {"method": method}})
    scores = EdgeScores(
        **{n: getattr(circuit, n) for n in ("provenance", "graph", "edges", "score", "margin")}
    )
    for result in (circuit, scores):
        said = {block.role: block.text for block in result._opening() if isinstance(block, Note)}
        assert said["conclusion"].endswith("is a4.h4->m10, with a score of -9 [-9.25, -8.75].")
        assert caveat in said["caveat"]


def test_a_circuit_claims_no_score_or_interval_that_it_lacks():
    assert small(margin=None)._conclusion().endswith("input->m0, with a score of 0.9 (no interval).")
    assert small(score=None, margin=None)._conclusion() == "This circuit holds 9 of the model's 32,491 edges."
    assert "score" not in small(score=None, margin=None)._caveat()
    assert random_scores().top(0)._conclusion() == "This circuit holds 0 of the model's 32,491 edges."


def test_the_views_picture_says_what_it_shows():
    alt = "its logits. 9 edges, led by input to m0, m0 to a1.h2, a1.h2 to logits, m0 to m1, m1 to a10.h3."
    assert f'{alt}">' in small()._page(whole=True)
