import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

import workbench as wb
from tests import tiny
from tests.gates import plain
from tests.gates.plain import SKIP
from workbench.gates.report import judge

ROWS = plain.documents()
FIXTURE = Path(__file__).parents[1] / "fixtures/gate-scan-v1"


@pytest.fixture(scope="module")
def scan():
    models = {"=planted <b>$x$": plain.planted()[0], "llama": tiny.model("llama")}
    return wb.scan_gates(models, ROWS, against=plain.documents(seed=1), skip=SKIP)


def test_scan_has_each_models_own_figures(scan):
    table = scan.to_frame().set_index("model")
    alone = wb.probe_gates(tiny.model("llama"), ROWS, skip=SKIP)
    edits = alone.to_frame("edits").query("edit == 'mean'")
    assert table.present.tolist() == [1, 0]
    row = table.loc["llama"]
    assert row.median_coupling == alone.to_frame().median_coupling[1]
    assert row.kl_over_control == edits.query("size == 0").kl_over_control.item()
    assert row.noise_over_control_low == edits.query("test == 'noise'").kl_over_control_low.item()
    assert (
        row.control_change
        == alone.to_frame("edits").query("size == 0 and edit == 'random'").duty_change.item()
    )
    assert row.twin_mean_duty == alone.to_frame("twin").mean_duty[1]


def test_scan_saves_and_opens_with_labels_kept_as_text(scan, tmp_path):
    folder = scan.save(tmp_path / "scan")
    loaded = wb.load_result(folder)
    pd.testing.assert_frame_equal(loaded.to_frame(), scan.to_frame())
    for name, table in scan.results["llama"].tables.items():
        pd.testing.assert_frame_equal(loaded.results["llama"].to_frame(name), table)
    page = (folder / "report.html").read_text()
    assert "=planted &lt;b&gt;" in page
    assert "Phi-2" in page
    with pytest.warns(wb.WorkbenchWarning, match="not rerun"):
        assert (
            pd.read_csv(scan.export(tmp_path / "found") / "tables" / "result.csv").model[0].startswith("'=")
        )


def test_first_format_opens_without_torch():
    code = (
        f"import sys, workbench as wb; scan = wb.load_result({str(FIXTURE)!r}); one = scan.results['tiny'];"
        "print(len(scan.to_frame()), len(one.to_frame('gates')), one.summary(), 'torch' in sys.modules)"
    )
    out = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert out.startswith("1 24 Thresholds set by the carried mean: absent in layer 1 (12 documents")
    assert out.endswith("False\n")


def test_tables_are_copies_and_missing_ones_say_how_to_get_them():
    result = wb.decompose_gates(tiny.model("gpt2"), ROWS, layers=[-1], skip=SKIP)
    frame = result.to_frame()
    frame["mean_duty"] = 7.0
    assert result.to_frame().mean_duty.item() < 1
    for call, message in [
        (lambda: result.to_frame("edits"), "Run probe_gates"),
        (lambda: result.plot("shift"), "against="),
        (lambda: result.to_frame("gate"), "Did you mean 'gates'"),
        (lambda: result.direction(0), r"Choose from \[1\]"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=message):
            call()


def test_without_a_sample_no_layer_is_called_present():
    result = wb.decompose_gates(plain.planted()[0], ROWS, skip=SKIP, sample_tokens=0)
    assert result.to_frame().mechanism[1] == "untested"
    assert np.isnan(result.to_frame().mean_duty_removed).all()
    assert "removal was not tested" in result._repr_html_()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": [2]}, "from 0 to 1"),
        ({"layers": []}, "from 0 to 1"),
        ({"layers": "1"}, "from 0 to 1"),
        ({"edit_layers": [0.5]}, "edit_layers must be"),
        ({"skip": -1}, "skip must be"),
        ({"skip": 30}, "the longest has 20"),
        ({"sample_tokens": 0}, "sample_tokens must be"),
        ({"texts": ROWS[:1], "skip": SKIP}, "Only one document"),
        ({"against": [[1, 2]], "skip": SKIP}, "lower skip"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.probe_gates(tiny.model("gpt2"), **({"texts": ROWS} | options))


def test_scan_refuses_before_any_model_runs(tmp_path, monkeypatch):
    monkeypatch.setattr("workbench.gates.analyses.study", None)
    model, wider = tiny.model("gpt2"), tiny.fresh_model("gpt2", vocab_size=500)
    for models, texts, message in [
        ([model, tmp_path / "missing"], ROWS, "not a folder"),
        ([model, wider], ROWS, "one vocabulary"),
        ([model], iter(ROWS), "generator runs once"),
        (model, ROWS, "list of models"),
        ([], ROWS, "empty"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.scan_gates(models, texts)


def test_a_sample_that_cannot_fit_is_refused(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=30e6))
    rows = torch.randint(1, 400, (2500, 60), generator=torch.Generator().manual_seed(0))
    with pytest.raises(wb.WorkbenchError, match="Lower sample_tokens"):
        wb.decompose_gates(tiny.model("gpt2"), rows, sample_tokens=10**6)
    assert wb.decompose_gates(tiny.model("gpt2"), ROWS, skip=SKIP, sample_tokens=60).sampled_documents >= 2


def test_an_active_hook_and_a_nan_are_refused():
    model = tiny.fresh_model("gpt2")
    hook = model.bridge.blocks[0].hook_out.register_forward_hook(lambda _, __, out: -out)
    with pytest.raises(wb.WorkbenchError, match="would not see the hook on blocks"):
        wb.decompose_gates(model, ROWS, skip=SKIP)
    hook.remove()
    model.anatomy.blocks[0].mlp.down.weight[0, 0] = torch.nan
    with pytest.raises(wb.WorkbenchError, match="NaN or infinite"):
        wb.decompose_gates(model, ROWS, skip=SKIP)


@pytest.mark.filterwarnings("ignore:The finding can be read")
def test_exporting_over_a_result_leaves_none_of_its_tables(scan, tmp_path):
    scan.results["llama"].export(tmp_path)
    (tmp_path / "tables" / "mine.csv").write_text("a")
    wb.decompose_gates(tiny.model("gpt2"), ROWS, skip=SKIP).export(tmp_path, overwrite=True)
    assert {path.stem for path in tmp_path.glob("tables/[a-z]*.csv")} == {
        "layers",
        "gates",
        "writers",
        "mine",
    }


def test_a_model_with_no_bias_is_not_said_to_outweigh_it(scan):
    table = scan._comparison().set_index("")
    rows = ["Share of gates where coupling outweighs bias", "Coupling over bias"]
    assert table.loc[rows, "llama"].tolist() == ["no bias", "no bias"]


def test_the_summary_says_how_many_documents_the_removal_ran_on():
    for analysis in (wb.decompose_gates, wb.probe_gates):
        result = analysis(tiny.model("gpt2"), ROWS, skip=SKIP, sample_tokens=60)
        assert result.sampled_documents < result.documents
        assert f"on {result.sampled_documents} sampled documents" in result.summary()


def test_too_little_text_is_not_reported_as_absence():
    row = wb.decompose_gates(plain.planted()[0], ROWS, skip=SKIP).to_frame().loc[1].to_dict()
    assert judge(row)["mechanism"] == "present"
    assert judge(row | {"held_off": 0.5, "held_off_low": 0.45})["mechanism"] == "absent"
    unsure = judge(row | {"held_off": 0.9, "held_off_low": 0.45})
    assert unsure["mechanism"] == "untested"
    assert "90% of gates rest below zero (too uncertain" in unsure["evidence"]
