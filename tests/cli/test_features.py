"""The commands for features, from a text to a graph that reruns."""

from pathlib import Path

import pandas as pd

import workbench as wb
from tests import tiny
from tests.analyses import PAIRS, TEXTS


def test_transcoders_then_a_graph_and_a_circuit(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for part in (tiny.hf_model(), tiny.tokenizer()):
        part.save_pretrained("tiny")
    Path("text.txt").write_text("\n".join(TEXTS))
    Path("pairs.csv").write_text(
        "\n".join(map(",".join, [("clean", "corrupted", "answer", "wrong"), *PAIRS]))
    )
    sizes = ["--latents", "32", "--k", "4", "--steps", "5", "--batch-size", "32"]
    assert cli("transcoders", "text.txt", "--model", "tiny", *sizes, "--out", "set")[0] == 0
    assert not Path("set.checkpoint").exists()
    graph = ["graph", "The nurse said", "--model", "tiny", "--transcoders", "set"]
    assert "Estimated memory" in cli(*graph, "--dry-run")[1]
    assert cli(*graph, "--out", "graph")[0] == 0
    expected = wb.attribution_graph(tiny.model(), "The nurse said", wb.load_transcoders("set"))
    pd.testing.assert_frame_equal(wb.load_result("graph").links, expected.links, atol=1e-5)
    features = ["features", "pairs.csv", "--model", "tiny", "--nodes", "3"]
    assert "Unknown method" in cli(*features, "--method", "learned", "--dry-run")[2]
    assert cli(*features, "--out", "circuit")[0] == 0
    assert len(wb.load_result("circuit").nodes) == 3
