import json

import numpy as np
import pytest

import workbench as wb
from tests import tiny

CONFIG = {"n_layers": 2, "n_heads": 4, "parallel_attn_mlp": False, "d_model": 32}
EDGE = {"m0->logits": {"score": 0.0, "in_graph": True}}


def test_scores_and_circuit_round_trip(tmp_path):
    model, path = tiny.model(), tmp_path / "circuit.json"
    scores = wb.attribute(model, tiny.PAIRS)
    wb.write_mib(path, scores=scores, circuit=scores.top(30))
    document = json.loads(path.read_text())
    assert document["cfg"] == CONFIG
    assert document["edges"]["input->m0"]["score"] == scores["input->m0"] != 0
    assert [name for name, node in document["nodes"].items() if node["in_graph"]] == scores.top(30).nodes
    read, circuit = wb.read_mib(path, model=model, flip_signs=False)
    np.testing.assert_array_equal(read.score, scores.score)
    np.testing.assert_array_equal(wb.read_mib(path, flip_signs=True).scores.score, -scores.score)
    assert set(circuit) == set(scores.top(30))
    with pytest.raises(wb.WorkbenchError, match="already exists"):
        wb.write_mib(path, circuit=circuit)
    with pytest.raises(wb.WorkbenchError, match=r"2 serial layers.*not 2 parallel"):
        wb.read_mib(path, model=tiny.model("neox"))


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ([], "not an EAP-IG or MIB circuit"),
        ({"cfg": CONFIG | {"n_heads": "4"}, "edges": {}}, "cfg.n_heads"),
        ({"cfg": CONFIG | {"n_layers": 10**6}, "edges": {}}, "over the limit"),
        ({"cfg": CONFIG, "edges": {"a5.h0->logits": {"score": 1}}}, "Unknown edge 'a5.h0->logits'"),
        ({"cfg": CONFIG, "edges": {"m0->logits": {"score": float("nan")}}}, "finite 'score'"),
        ({"cfg": CONFIG, "edges": {"m0->logits": {"score": 1, "in_graph": "false"}}}, "true or false"),
        ({"cfg": CONFIG, "nodes": {"m0": {"score": 2.0}}, "edges": EDGE}, "scores nodes or neurons"),
        ({"cfg": CONFIG, "nodes": {"m0": {"neurons_scores": [1]}}, "edges": EDGE}, "scores nodes or neurons"),
        ({"cfg": CONFIG, "nodes": {"m0": {"in_graph": True}}, "edges": {}}, "nodes but no edges"),
        ({"cfg": CONFIG, "nodes": {"m0": {"in_graph": 1, "neurons": [1, 0]}}, "edges": EDGE}, "some neurons"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, document, message):
    (tmp_path / "bad.json").write_text(json.dumps(document))
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.read_mib(tmp_path / "bad.json")


def test_signs_that_look_turned_are_the_users_to_settle(tmp_path):
    (path := tmp_path / "a.json").write_text(
        json.dumps({"cfg": CONFIG, "edges": {"m0->logits": {"score": -2}}})
    )
    with pytest.raises(wb.WorkbenchError, match=r"flip_signs=True.*flip_signs=False"):
        wb.read_mib(path)
    assert [wb.read_mib(path, flip_signs=flip).scores["m0->logits"] for flip in (True, False)] == [2, -2]


def test_every_spelling_of_scores_and_a_circuit_is_written_alike(tmp_path):
    def written(*given, **named):
        wb.write_mib(tmp_path / "a.json", *given, **named, overwrite=True)
        return json.loads((tmp_path / "a.json").read_text())

    found = wb.find_circuit(tiny.model(), tiny.PAIRS, n_edges=30)
    scores, circuit = found.scores, found.circuit
    both = written(scores=scores, circuit=circuit)
    assert sum(edge["in_graph"] for edge in both["edges"].values()) == len(circuit) > 0
    read = wb.read_mib(tmp_path / "a.json", flip_signs=False)
    for given in ([found], [read], [scores, circuit], [circuit, scores], [scores, list(circuit)]):
        assert written(*given) == both
    assert written(circuit=found) == both != written(circuit) == written(circuit=circuit)
    with pytest.raises(wb.WorkbenchError, match="from_edges"):
        written(list(circuit))
    with pytest.raises(wb.WorkbenchError, match="Name the file first"):
        wb.write_mib(found, tmp_path / "b.json")
