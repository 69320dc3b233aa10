"""`make gpu`: the whole of it at toy sizes, and what it does with a stage that goes wrong."""

import os
import re
import subprocess
import sys

import psutil

from benchmarks import gpu

STAGES = """
import os, subprocess, sys, time

def release(device):
    pass

def first(device, folder):
    yield "first", f"on {device}"

def refused(device, folder):
    yield "half", "done"
    raise MemoryError("no | room")

def crashes(device, folder):
    yield "on disk", str("| half | done |" in (folder / "table.md").read_text())
    os._exit(7)

def hangs(device, folder):
    yield "child", str(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(99)"]).pid)
    time.sleep(99)

def last(device, folder):
    yield "last", "done"
"""


def rows_of(folder):
    lines = (folder / "table.md").read_text(encoding="utf-8").splitlines()
    return {work.strip(): measured.strip() for _, work, measured, *_ in (line.split("|") for line in lines)}


def test_every_stage_runs_at_toy_sizes_and_nothing_is_overwritten(tmp_path):
    (tmp_path / "gpu").mkdir()
    (tmp_path / "gpu" / "table.md").write_text("mine")
    command = ["make", "gpu", "DEVICE=cpu", f"PYTHON={sys.executable}", f"OUT={tmp_path}"]
    outside = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST", "MAKE"))}
    done = subprocess.run(command, cwd=gpu.ROOT, env=outside, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert (tmp_path / "gpu" / "table.md").read_text() == "mine"
    rows = rows_of(tmp_path / "gpu-2")

    def figure(work, pattern):
        (found,) = (re.search(pattern, text)[1] for name, text in rows.items() if re.search(work, name))
        return float(found)

    assert "No GPU" in rows["Hardware"]
    assert figure("CUDA tests", r"(\d+) skipped") > 30
    for work in ("^EAP, .* 32 tokens", "^EAP, .* 128 tokens", "^EAP-IG", "^Evaluating", "^Recomputing"):
        assert figure(work, r"([\d.]+) F") > 0
    for work in ("^Caching", "in SAELens"):
        assert figure(work, r"([\d.]+) times") > 0
    for work in ("^TopK step", "in SAELens"):
        assert figure(work, r"([\d.]+) of the variance") > 0
    assert figure("for decoding", r"(\S+) ms by CSR") > 0
    assert figure("in float32$", r"off by (\S+)") < 1e-5 < figure("in bfloat16$", r"off by (\S+)") < 0.05
    assert figure("in bfloat16$", r"correlation (\S+)") > 0.9
    for name in ("eap", "topk"):
        assert "aten::" in (tmp_path / "gpu-2" / f"profile-{name}.txt").read_text(encoding="utf-8")
    assert len(list((tmp_path / "gpu-2").iterdir())) == 6


def test_a_stage_that_fails_crashes_or_hangs_gets_a_row_and_the_rest_run(tmp_path, monkeypatch):
    (tmp_path / "faulty_stages.py").write_text(STAGES)
    monkeypatch.syspath_prepend(tmp_path)
    budgets = {"first": 8, "refused": 0, "crashes": 0, "hangs": 2, "last": 30}
    assert not gpu.report("faulty_stages", budgets, "cpu", tmp_path)
    rows = rows_of(tmp_path)
    assert (rows["first"], rows["on disk"], rows["last"]) == ("on cpu", "True", "done")
    assert rows["refused"] == "FAILED: MemoryError: no / room"
    assert "ended with status 7" in rows["crashes"]
    assert "out of time" in rows["hangs"]
    assert "refused, crashes, hangs" in rows["The whole run"]
    assert "in refused" in (tmp_path / "log.txt").read_text()
    child = int(rows["child"])
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE
    assert sum(gpu.BUDGETS.values()) < 600


def test_a_copy_without_history_is_still_identified(tmp_path, monkeypatch):
    source = tmp_path / "workbench" / "a.py"
    source.parent.mkdir()
    source.write_text("one")
    monkeypatch.setenv("COMMIT", "abc1234")
    first = gpu.code_version(tmp_path)
    source.write_text("two")
    assert first.startswith("abc1234; sources ")
    assert gpu.code_version(tmp_path) != first
