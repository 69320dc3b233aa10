import json

import numpy as np
import pytest

import workbench as wb
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore:The scores into the logits")
CONFIG = {"n_layers": 2, "n_heads": 4, "parallel_attn_mlp": False, "d_model": 32}


def test_scores_and_circuit_round_trip(tmp_path):
    model, path = tiny.model(), tmp_path / "circuit.json"
    scores = wb.attribute(model, tiny.PAIRS)
    wb.write_mib(path, scores=scores, circuit=scores.top(30))
    document = json.loads(path.read_text())
    assert document["cfg"] == CONFIG
    assert document["edges"]["input->m0"]["score"] == scores["input->m0"] != 0
    assert [name for name, node in document["nodes"].items() if node["in_graph"]] == scores.top(30).nodes
    read, circuit = wb.read_mib(path, model=model)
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
    ],
)
def test_a_bad_file_is_explained(tmp_path, document, message):
    (tmp_path / "bad.json").write_text(json.dumps(document))
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.read_mib(tmp_path / "bad.json")
