import pytest

import workbench as wb
from tests import tiny
from tests.bias.repair.samples import TASK, TEXT, planted_neuron_plain, planted_plain, write_benchmarks


def test_repair_from_the_command_line(cli, tmp_path):
    model_folder = tmp_path / "planted"
    planted_plain(0.5).save_pretrained(model_folder)
    tiny.tokenizer().save_pretrained(model_folder)
    files = {"--words": TASK.words[:20], "--repair-text": TEXT[:30], "--repair-test-text": TEXT[30:]}
    files["--templates"] = TASK.templates
    arguments = ["--method", "hooks"]
    for flag, lines in files.items():
        path = tmp_path / f"{flag.strip('-')}.txt"
        path.write_text("\n".join(lines))
        arguments += [flag, path]
    status, out, err = cli("bias", "--repair", "--model", model_folder, "--out", tmp_path / "out", *arguments)
    assert status == 0, err
    assert "does not make a model fair" in out
    result = wb.load_result(tmp_path / "out")
    assert result.provenance["options"]["text"] == "repair-text.txt"
    assert "repair-test-text.txt" in result.damage.data["perplexity"]
    assert result.estimates["distance"].high < -0.5
    assert "pairs of titles" in out
    assert set(result.test.words) < set(TASK.words[:20])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--repair", "--metric", "m1"], "needs the vocabulary metric"),
        (["--repair", "--method", "eap"], "choose from 'weights', 'hooks'"),
        (["--no-baselines"], "belongs to --repair"),
        (["--repair-text", "a.txt"], "belong to --repair"),
        (["--repair", "--repair-text", "absent.txt"], "no file or folder absent.txt"),
    ],
)
def test_mistakes_are_refused_before_a_model_loads(cli, tmp_path, arguments, message):
    status, _, err = cli("bias", "--model", tmp_path / "no-model", "--out", tmp_path / "out", *arguments)
    assert status != 0
    assert message in err


def test_the_default_is_in_the_weights_and_takes_benchmarks_from_data(cli, tmp_path):
    planted_neuron_plain().save_pretrained(tmp_path / "planted")
    tiny.tokenizer().save_pretrained(tmp_path / "planted")
    (tmp_path / "data").mkdir()
    write_benchmarks(tmp_path / "data")
    arguments = ["--model", tmp_path / "planted", "--out", tmp_path / "out", "--data", tmp_path / "data"]
    for flag, lines in {"--words": TASK.words, "--repair-text": TEXT, "--templates": TASK.templates}.items():
        (path := tmp_path / f"{flag[2:]}.txt").write_text("\n".join(lines))
        arguments += [flag, path]
    status, out, err = cli("bias", "--repair", "--steps", "10", "--no-baselines", *arguments)
    assert status == 0, err
    assert "Winogender: size of the sentence gap goes from" in out
    assert set("BCDEFG") <= set(wb.load_result(tmp_path / "out").test.words)
