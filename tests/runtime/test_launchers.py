"""The commands under several ranks, and the two real launchers."""

import json

import pandas as pd
import pytest

import workbench as wb
from tests import processes, tiny

SCRIPT = """
import json, sys, torch
from accelerate import PartialState
from workbench.runtime import ranks

state = PartialState(cpu=True)
found = ranks.total(torch.tensor(ranks.rank() + 1)).item(), ranks.gather(state.process_index)
ranks.on_main(lambda: json.dump(found, open(sys.argv[1], "w")))
"""


@pytest.mark.slow
def test_torchrun_gives_the_one_process_circuit(cli, model_folder, tmp_path):
    table = pd.DataFrame(tiny.PAIRS, columns=["clean", "corrupted", "answer", "wrong"])
    table.to_csv(tmp_path / "pairs.csv", index=False)
    arguments = ["circuit", tmp_path / "pairs.csv", "--model", model_folder, "--edges", 9, "--method", "eap"]
    done = processes.torchrun(2, "-m", "workbench", *arguments, "--out", tmp_path / "two")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Report:") == 1
    assert cli(*arguments, "--out", tmp_path / "one")[0] == 0
    one, two = (wb.load_result(tmp_path / name).to_frame() for name in ("one", "two"))
    pd.testing.assert_frame_equal(two, one, rtol=1e-3, atol=1e-5)


def test_accelerate_launch_joins_the_ranks(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = processes.accelerate(2, tmp_path / "script.py", tmp_path / "found.json")
    assert done.returncode == 0, done.stderr
    assert json.loads((tmp_path / "found.json").read_text()) == [3, [0, 1]]


@pytest.mark.parametrize(
    "arguments",
    [
        ["cache", "--site", "blocks.1.hook_resid_pre"],
        ["gates", "--no-edits", "--sample-tokens", 100],
        ["sae", "--latents", 32, "--steps", 5, "--batch-size", 64, "--atoms", 1],
    ],
    ids=lambda arguments: arguments[0],
)
def test_a_command_writes_and_speaks_once(arguments, model_folder, tmp_path):
    line = [*arguments, "--model", model_folder, "--max-tokens", 600, "--out", tmp_path / "out"]
    first, second = processes.launch(processes.command, 2, *line)
    assert (first.status, second.status) == (0, 0), first.output + second.output
    assert first.output.count("Report:") == 1
    assert second.output == ""
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert len(wb.load_result(tmp_path / "out").to_frame())


def test_a_command_that_is_refused_says_so_once(model_folder, tmp_path):
    line = ["cache", "--site", "blocks.9.hook_resid_pre", "--model", model_folder, "--out", tmp_path / "out"]
    first, second = processes.launch(processes.command, 2, *line)
    assert (first.status, second.status) == (1, 1)
    assert first.output.startswith("Error: This model has no site")
    assert second.output == ""
