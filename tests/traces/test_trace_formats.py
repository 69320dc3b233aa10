import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import workbench as wb
from tests import tiny
from tests.traces import planted
from workbench.traces.atoms import trace_atoms
from workbench.traces.gates import trace_gates

FIXTURES = Path(__file__).parents[1] / "fixtures" / "across-v1"


def made(name):
    pairs, options = planted.pairs(), {"edges": [planted.EDGE], "controls": 2}
    if name == "atoms":
        return trace_atoms(planted.model(), planted.dictionary(), pairs, n_atoms=3, **options)
    options["edges"] = ["m0->a1.h2<v>", "input->m0"]
    return trace_gates(planted.model("gate"), pairs, texts=planted.TEXTS, skip=2, **options)


@pytest.mark.parametrize("name", ["atoms", "gates"])
def test_a_trace_saves_small_and_equals_the_first_formats(name, tmp_path):
    result = made(name)
    folder = result.save(tmp_path / name)
    assert (folder / "arrays.safetensors").stat().st_size < 10_000  # the dictionary's weights are larger
    loaded, first = wb.load_result(folder), wb.load_result(FIXTURES / name)
    assert loaded.summary() == result.summary()
    pd.testing.assert_frame_equal(loaded.to_frame(), result.to_frame())
    exact = first.parts["part"].isin(["whole", "patched"])
    values = [name for name in first.parts if not name.endswith(("low", "high"))]  # the rules have changed
    pd.testing.assert_frame_equal(first.parts[exact][values], result.parts[exact][values], atol=1e-4)
    assert first.estimates.keys() <= result.estimates.keys()
    assert "95% intervals" in first._repr_html_()


def test_opening_a_trace_needs_no_torch():
    code = "import sys, workbench as wb; [wb.load_result(p).summary() for p in sys.argv[1:]]; "
    code += "sys.exit('torch' in sys.modules)"
    assert (
        subprocess.run([sys.executable, "-c", code, FIXTURES / "atoms", FIXTURES / "gates"]).returncode == 0
    )


def test_a_report_stands_without_intervals_and_with_many_edges():
    model, fit, test = tiny.model("llama"), tiny.PAIRS[:3], tiny.PAIRS[3:4]
    edges = [f"a0.h{head}->{end}" for head in range(4) for end in ("m1", "logits")]
    options = {"test": test, "edges": edges, "controls": 1, "steps": 1}
    for found in (
        trace_atoms(model, planted.dictionary(), fit, n_atoms=12, **options),
        trace_gates(model, fit, texts=planted.TEXTS, skip=2, **options),
    ):
        page = found._repr_html_()
        assert "nothing has an interval" in page
        assert "The first 6 of 8 are shown" in page
