import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests import tiny
from workbench.edges.graph import Graph


@pytest.mark.parametrize(
    ("graph", "edges"),
    [
        (Graph(12, 12, False, 768), 32_491),
        (Graph(6, 8, True, 512), 3_580),
        (Graph(30, 9, False, 576), 123_211),
    ],
)
def test_edge_counts_are_the_published_ones(graph, edges):
    assert len(graph) == edges


@pytest.mark.parametrize(
    ("family", "serial"), [("neox", False), ("neox-serial", True), ("phi", False), ("gpt2", True)]
)
def test_a_head_feeds_its_own_layers_mlp_only_in_serial_blocks(family, serial):
    graph = Graph.of(tiny.model(family).anatomy)
    assert ("a0.h1->m0" in graph.names(np.arange(len(graph)))) == serial


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(1, 3), st.integers(1, 3), st.booleans(), st.integers(0, 1000))
def test_names_round_trip_and_pruning_keeps_exactly_the_edges_on_paths(layers, heads, parallel, seed):
    graph = Graph(layers, heads, parallel, 8)
    edges = np.flatnonzero(np.random.default_rng(seed).random(len(graph)) < 0.25)
    names = list(graph.names(edges))
    assert graph.index(names).tolist() == edges.tolist()
    links = [name.split("<")[0].split("->") for name in names]
    forward, backward = {"input"}, {"logits"}
    for _ in links:
        forward |= {end for start, end in links if start in forward}
        backward |= {start for start, end in links if end in backward}
    expected = [
        name for name, (start, end) in zip(names, links, strict=True) if start in forward and end in backward
    ]
    assert list(graph.names(graph.prune(edges))) == expected


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("m0", "not an edge"),
        ("m0->a1.h1", r"Did you mean 'a1\.h1<"),
        ("m7->logits", "no such end as 'm7'"),
        ("m1->m0", "does not run before"),
    ],
)
def test_a_bad_edge_name_is_explained(name, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.Circuit.from_edges(tiny.model(), [name])
