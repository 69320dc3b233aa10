"""A result that was measured inside edits is rerun inside them."""

import nbformat
import pytest

import workbench as wb
from tests import tiny
from tests.edits.kinds import direction

pytestmark = pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")


def test_a_finding_repeats_its_edits_in_its_recipe_and_its_notebook(model_folder, tmp_path, monkeypatch):
    model = wb.load_model(model_folder, device="cpu")
    intact = wb.attribute(model, tiny.PAIRS, method="eap")
    with wb.zero_ablate(model, "a0.h1"), intact.top(3).applied(model, replacement="zero"):
        scores = wb.attribute(model, tiny.PAIRS, method="eap")
    folder = scores.export(tmp_path / "finding")
    assert not wb.compare(scores, intact).agrees
    assert wb.check(folder).agrees
    monkeypatch.chdir(folder)
    cells = nbformat.read("notebook.ipynb", 4).cells
    (code,) = [cell.source for cell in cells if cell.cell_type == "code" and "with edit, " in cell.source]
    exec(code, names := {"wb": wb})
    assert names["result"].score == pytest.approx(scores.score, abs=1e-6)
    assert names["result"].provenance["edits"] == scores.provenance["edits"]


def test_an_edit_that_a_recipe_cannot_hold_is_never_left_out_in_silence(model_folder, tmp_path):
    model = wb.load_model(model_folder, device="cpu")
    with wb.add_direction(model, "m0", direction(32)):
        scores = wb.attribute(model, tiny.PAIRS, method="eap")
    with pytest.warns(wb.WorkbenchWarning, match="not rerun"):
        folder = scores.export(tmp_path / "finding")
    with pytest.raises(wb.WorkbenchError, match="cannot hold"):
        wb.check(folder)


def test_a_step_runs_inside_edits_of_its_own_model_only(model_folder, tmp_path):
    pipeline = wb.Pipeline(report=["sweep"])
    model = pipeline.step("model", wb.load_model, model_folder)
    edit = pipeline.step("edit", wb.zero_ablate, model, pipeline.sweep("head", ["a0.h1", "a0.h2"]))
    pipeline.step("sweep", wb.sweep_heads, model, tiny.PAIRS, inside=edit)
    for head, values in enumerate(pipeline.run(cache=tmp_path).values, 1):
        dead = abs(values["sweep"].effects[:, 0]).max(0) < 1e-5
        assert dead.tolist() == [each == head for each in range(4)]
    pipeline.step("sweep", wb.sweep_heads, tiny.model(), tiny.PAIRS, inside=edit)
    with pytest.raises(wb.WorkbenchError, match="edits of this step's model"):
        pipeline.run(cache=tmp_path)
    with pytest.raises(wb.WorkbenchError, match="list the steps"):
        pipeline.step("sweep", wb.sweep_heads, model, tiny.PAIRS, inside="a0.h1")
