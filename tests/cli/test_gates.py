import pandas as pd
import pytest

import workbench as wb


def test_default_run_uses_the_built_in_text_and_says_so(cli, model_folder, tmp_path):
    out = tmp_path / "gates"
    status, printed, _ = cli("gates", "--model", model_folder, "--out", out, "--max-tokens", 2000)
    assert status == 0
    assert "model-written" in printed
    assert "Removing the direction at layer 1" in printed
    assert "gates rest below zero" in (out / "report.html").read_text()
    gates = pd.read_csv(out / "tables" / "gates.csv")
    assert gates.resting.tolist() == pytest.approx(
        wb.load_result(out).to_frame("gates").resting.tolist(), rel=1e-5
    )
    status, _, error = cli("gates", "--model", model_folder, "--out", out)
    assert status == 1
    assert "--overwrite" in error


def test_files_and_options_reach_the_analysis(cli, model_folder, tmp_path):
    first, second = tmp_path / "a.txt", tmp_path / "b.txt"
    first.write_text("The nurse said that she was kind\nThe king gave the book to the queen\n")
    second.write_text("When Mary and John met\nThe farmer was rude because\n")
    options = ["--text", first, "--against", second, "--skip", 2, "--layer", 0, "--no-edits", "--no-bos"]
    assert cli("gates", "--model", model_folder, "--out", tmp_path / "out", *options)[0] == 0
    result = wb.load_result(tmp_path / "out")
    assert set(result.tables) == {"layers", "gates", "writers", "shift"}
    assert (result.to_frame().layer.tolist(), result.positions) == ([0], 11)


def test_two_models_make_a_scan(cli, model_folder, tmp_path):
    models = ["--model", model_folder] * 2
    assert cli("gates", *models, "--out", tmp_path / "out", "--max-tokens", 1000, "--no-twin")[0] == 0
    assert wb.load_result(tmp_path / "out").to_frame().model.tolist() == ["tiny-gpt2", "tiny-gpt2 (2)"]
    for option in (["--no-edits"], ["--revision", "main"]):
        status, _, error = cli("gates", *models, "--out", tmp_path / "other", *option)
        assert status == 1
        assert "one --model" in error


def test_a_tables_column_is_not_asked_of_a_plain_second_corpus(cli, model_folder, tmp_path):
    first, second = tmp_path / "a.csv", tmp_path / "b.txt"
    first.write_text("id,body\n1,The nurse said that she was kind\n2,The king gave the book to the queen\n")
    second.write_text("When Mary and John met\nThe farmer was rude because\n")
    options = ["--text", first, "--column", "body", "--against", second, "--skip", 2, "--no-edits"]
    assert cli("gates", "--model", model_folder, "--out", tmp_path / "out", *options)[0] == 0
    assert "shift" in wb.load_result(tmp_path / "out").tables
