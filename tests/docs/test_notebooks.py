"""A smoke test of the tutorials: they run on a tiny model, and their stored outputs are fit to publish."""

import re
import runpy

import nbformat
import pytest

from tests.docs import examples, pages
from tests.docs.pages import NOTEBOOKS, ROOT, code_cells

# These replace each notebook's first cell. A model's name stays, and means a tiny model here.
SIZES = {
    "1-first-circuit": {"PAIRS": 8, "SIZES": [100]},
    "2-your-own-task": {"PAIRS_PER_NOUN": 1, "CONTROLS": 2},
    "3-caching": {"LAYER": 1, "TOKENS": 1000},
    "4-sae-and-atoms": {"SITE": "blocks.1.hook_resid_pre", "LATENTS": 64, "STEPS": 10},
    "5-gates": {"LAYER": 1, "TOKENS": 1000, "SAMPLE": 256},
    "6-bias-study-and-repair": {"EVERY": 1},  # of a list that is short already
    "7-pipelines-and-sharing": {},
    "8-self-repair": {
        "PAIRS": 8,
        "MOVERS": ["a1.h0"],
        "BACKUPS": 1,
        "LAYERS": [1],
        "EDGES": 10,
        "CONTROLS": 2,
    },
    "9-explaining-a-circuit": {"PAIRS": 12, "EDGES": 30, "NODES": 3, "HEAD": "a1.h0"},
    "10-attribution-graph": {"LATENTS": 64, "STEPS": 5},
    "11-a-probe-that-leans-on-gender": {
        "PROBED": "blocks.2.hook_resid_pre",
        "TEXTS": 48,
        "NODES": 8,
        "CONTROLS": 1,
    },
}
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def test_index_lists_every_notebook():
    listed = pages.links((ROOT / "notebooks/README.md").read_text(encoding="utf-8"))
    assert [link for link in listed if link.endswith(".ipynb")] == [f"{name}.ipynb" for name in SIZES]
    assert [path.stem for path in NOTEBOOKS] == list(SIZES)


@each_notebook
@pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")  # the weights are random
def test_notebook_runs(path, checkout, shrink, monkeypatch):
    (checkout / "notebooks").mkdir()
    monkeypatch.chdir(checkout / "notebooks")
    shrink("", checkout / "notebooks")
    first, *cells = code_cells(path)
    namespace = {"__name__": "__main__"}
    examples.run_python(first.source, path.name, namespace)
    assert {"MODEL", *SIZES[path.stem]} <= namespace.keys()
    namespace |= SIZES[path.stem]
    for number, cell in enumerate(cells, 2):
        examples.run_python(cell.source, f"{path.name}, code cell {number}", namespace, display=True)


@each_notebook
def test_stored_outputs_read_well_on_github(path):
    nbformat.validate(nbformat.read(path, 4))
    cells = code_cells(path)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1)), "Run notebooks/run.py."
    assert path.stat().st_size < 500_000
    outputs = [output for cell in cells for output in cell.outputs]
    assert len(outputs) >= len(cells) - 2
    for output in outputs:
        data = output.get("data", {})
        assert output.output_type != "error"
        assert set(data) <= {"text/plain", "text/html", "image/png"}
        text = output.get("text", "") + data.get("text/plain", "") + data.get("text/html", "")
        assert not re.search(r"<script|<svg|<iframe|\r|\x1b|/(tmp|home|Users|root|work)/|site-packages", text)
        assert output.get("name") != "stderr" or text.startswith("WorkbenchWarning: ")


def test_the_script_stores_outputs_and_keeps_a_notebook_that_fails(tmp_path):
    from nbclient.exceptions import CellExecutionError

    execute, path = runpy.run_path(str(ROOT / "notebooks/run.py"))["execute"], tmp_path / "one.ipynb"

    def write(source):
        nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)]), path)
        return path.read_bytes()

    write("import os, warnings; warnings.warn('mind'); os.path.exists('../data/agreement.csv')")
    execute(path)
    warning, value = code_cells(path)[0].outputs
    assert (warning.text, value.data["text/plain"]) == ("UserWarning: mind\n", "True")
    before = write("1 / 0")
    with pytest.raises(CellExecutionError):
        execute(path)
    assert path.read_bytes() == before
