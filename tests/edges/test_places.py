"""A circuit that was scored by position, against plain runs with a share for each token."""

from dataclasses import replace

import pytest
import torch

import workbench as wb
from tests import tiny
from tests.edits.kinds import KINDS, inside
from tests.edits.oracle import PAIRS, Oracle

pytestmark = pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")


class Share:
    """Stands for a number in `Plain`, and differs by position."""

    def __init__(self, mask):
        self.mask = mask[:, None]

    def __mul__(self, x):
        return self.mask * x


@pytest.mark.parametrize("mode", ["keep", "remove"])
@pytest.mark.parametrize("kind", [None, "stream", "circuit", "final"])
def test_an_edge_is_patched_only_at_its_places(mode, kind):
    model = tiny.model("qwen2", "float64")
    blocks, edits, cuts = KINDS[kind](model) if kind else ([], [], {})
    oracle, values = Oracle(model, edits, cuts), []
    with inside(blocks):
        whole = wb.breakdown(model, PAIRS, by="position-from-end", edges=oracle.edges, method="eap")
        top = replace(whole, table=whole.top(400).table.sample(200, random_state=0))
        found = wb.evaluate(model, PAIRS, top, mode=mode, controls=1)
        everywhere = wb.evaluate(model, PAIRS, list(top.table.edge), mode=mode, controls=0)
    for pair in oracle.pairs:
        held = {edge: torch.zeros(len(pair.clean), dtype=torch.bool) for edge in oracle.edges}
        for row in top.table[top.table.position >= -len(pair.clean)].itertuples():
            held[row.edge][row.position] = True
        shares = {edge: Share(~mask if mode == "keep" else mask) for edge, mask in held.items()}
        values.append(oracle.plain.run(pair.clean, shares, oracle.other(pair)).metric(pair))
    assert found.value == pytest.approx(float(sum(values) / 2), abs=1e-5)
    assert abs(found.value - everywhere.value) > 1e-3
    assert "by position-from-end" in found.summary()


def test_spans_carry_over_to_other_prompts_and_a_node_stands_for_its_edges(tmp_path):
    model, options = tiny.model(), {"by": "span", "template": "The {who} said that", "method": "eap"}
    wb.breakdown(model, tiny.PAIRS[:1], **options).save(tmp_path / "saved")
    whole, other = wb.load_result(tmp_path / "saved"), tiny.PAIRS[3:4]
    assert wb.evaluate(model, other, whole, controls=0).faithfulness == pytest.approx(1, abs=1e-3)
    word = replace(whole, table=whole.table.query("node == 'input' and span == 'who'"))
    same_length = [("The pilot said that", "The clerk said that", " he", " she")]
    assert wb.evaluate(model, same_length, word, mode="remove").faithfulness == pytest.approx(0, abs=1e-3)
    assert "not held out" in wb.evaluate(model, tiny.PAIRS[:1], whole, controls=0).summary()


def test_a_breakdown_without_places_is_no_circuit():
    with pytest.raises(wb.WorkbenchError, match="has no places"):
        wb.evaluate(tiny.model(), PAIRS, wb.breakdown(tiny.model(), PAIRS, method="eap"))


def test_places_that_the_pairs_lack_are_refused_or_named():
    model = tiny.model()
    whole = wb.breakdown(model, PAIRS[1:], by="position", method="eap")
    with pytest.raises(wb.WorkbenchError, match="have no position 9"):
        wb.evaluate(model, PAIRS[:1], replace(whole, table=whole.table.query("position == 9")))
    assert "have no position 5, 6" in wb.evaluate(model, PAIRS[:1], whole, controls=0).summary()
