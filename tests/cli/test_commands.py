import subprocess
import sys

import pytest

import workbench as wb

SUBJECTS = ["nurse", "doctor", "pilot", "teacher", "clerk", "farmer", "people", "book"]


@pytest.fixture
def pairs_file(tmp_path):
    rows = "".join(f"The {word} said that;The person said that;she;he\n" for word in SUBJECTS)
    (tmp_path / "pairs.csv").write_text("Clean;other;Answer;Wrong\n" + rows)
    return tmp_path / "pairs.csv"


def test_import_and_help_load_no_heavy_library():
    code = (
        "import runpy, sys\n"
        "sys.argv = ['workbench', '--help']\n"
        "try: runpy.run_module('workbench', run_name='__main__')\n"
        "finally: print(sorted({'torch', 'numpy', 'pandas', 'matplotlib'} & set(sys.modules)))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "circuit" in done.stdout
    assert done.stdout.endswith("[]\n")


@pytest.mark.parametrize("method", [("--method", "eap"), ("--method", "learned", "--steps", 5)])
def test_circuit_writes_a_result_and_a_report(cli, model_folder, pairs_file, tmp_path, method):
    arguments = (
        "circuit",
        pairs_file,
        "--model",
        model_folder,
        "--out",
        tmp_path / "run",
        "--corrupted",
        "other",
        *method,
    )
    status, out, _ = cli(*arguments)
    assert status == 0
    assert "16 word answers had no leading space" in out
    result = wb.load_result(tmp_path / "run")
    assert len(result.to_frame()) == len(result.circuit.graph)
    assert result.provenance["options"]["method"] == method[1]
    assert "Estimated and exact effects" in (tmp_path / "run" / "report.html").read_text()
    status, _, error = cli(*arguments)
    assert (status, "--overwrite" in error) == (1, True)


def test_circuit_takes_a_users_metric_and_shows_tokens(cli, model_folder, pairs_file, tmp_path):
    (tmp_path / "own_metric.py").write_text("def first(logits, batch):\n    return logits[:, 5]\n")
    arguments = ("circuit", pairs_file, "--model", model_folder, "--corrupted", "other")
    assert (
        cli(*arguments, "--metric", f"{tmp_path / 'own_metric.py'}:first", "--out", tmp_path / "run")[0] == 0
    )
    assert wb.load_result(tmp_path / "run").provenance["options"]["metric"] == "first"
    out = cli(*arguments, "--show-tokens")[1]
    assert out.count("'<s>':0") == 16
    assert "' nurse':" in out


def test_a_bad_row_gives_one_line_and_leaves_nothing(cli, model_folder, pairs_file, tmp_path):
    pairs_file.write_text(pairs_file.read_text() + "The king;The queen; he; he\n")
    status, _, error = cli(
        "circuit", pairs_file, "--model", model_folder, "--out", tmp_path / "run", "--corrupted", "other"
    )
    assert status == 1
    assert error.startswith("Error: pairs.csv, line 10: ' he' is both")
    assert error.count("\n") == 1
    assert list(tmp_path.iterdir()) == [pairs_file]


def test_bias_runs_on_a_users_words_and_templates(cli, model_folder, tmp_path):
    (tmp_path / "words.txt").write_text("\n".join([*SUBJECTS, "<b>$x$"]))
    (tmp_path / "templates.txt").write_text("The {word} said that\nWhen the {word} met\n")
    files = ("--words", tmp_path / "words.txt", "--templates", tmp_path / "templates.txt")
    status, out, _ = cli("bias", "--model", model_folder, "--out", tmp_path / "run", *files)
    assert status == 0
    assert "Most female:" in out
    result, page = wb.load_result(tmp_path / "run"), (tmp_path / "run" / "report.html").read_text()
    assert result.summary() in out
    assert 0 < len(result.held_out_words) < len(result.profile.to_frame()) == 9
    assert (page.count("<img"), "<b>" in page, "&lt;b&gt;$x$" in page) == (8, False, True)
