"""A save that is killed or interrupted at any step leaves the old result or the new one, whole."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import workbench as wb
from tests.release import crashing
from tests.results.test_saving import circuit
from workbench.base import files
from workbench.base.files import atomic_folder, finish_saving

MINE = {"notes.txt": "mine", "figures/mine.png": "mine too"}


def contents(folder, hidden=False):
    found = {name: (folder / name).read_text() for name in files.files_in(folder)}
    return {name: text for name, text in found.items() if hidden or not name.startswith(".")}


@pytest.mark.parametrize("replacing", [False, True])
@pytest.mark.parametrize("how", ["kill", "interrupt"])
def test_a_save_stopped_at_any_step_is_all_or_nothing(tmp_path, how, replacing):
    start, mine = tmp_path / "start" / "run", MINE if replacing else {}
    start.parent.mkdir()
    if replacing:
        crashing.save(start, "old")
        for name, text in mine.items():
            (start / name).write_text(text)
    crashing.save(tmp_path / "expected", "new")
    old, new, seen = contents(start), contents(tmp_path / "expected") | mine, []
    subprocess.run([sys.executable, crashing.__file__, tmp_path, how], check=True)
    for folder in sorted(tmp_path.glob("stop-*")):
        assert mine.items() <= contents(folder / "run").items()
        if how == "kill":
            finish_saving(folder / "run")
        assert contents(folder / "run") in (old, new), folder.name
        seen.append(contents(folder / "run") == new)
        crashing.save(folder / "run", "new")  # which also clears away what the dead process left
        assert (os.listdir(folder), contents(folder / "run", hidden=True)) == (["run"], new), folder.name
        assert not (folder / "run" / "old").exists()
    assert seen == sorted(seen)
    assert min(seen.count(False), seen.count(True)) > 1


def test_opening_a_result_finishes_a_save_that_was_cut_short(tmp_path, monkeypatch):
    circuit([1]).save(tmp_path / "run")
    with monkeypatch.context() as patch:
        patch.setattr(files, "finish_saving", lambda _: None)
        circuit([1, 2, 3]).save(tmp_path / "run", overwrite=True)
    (tmp_path / "run" / ".incoming" / "arrays.safetensors").replace(tmp_path / "run" / "arrays.safetensors")
    assert len(wb.load_result(tmp_path / "run")) == 3
    assert not (tmp_path / "run" / ".incoming").exists()


def test_every_file_is_on_the_disk_before_the_rename(tmp_path, monkeypatch):
    flushed, sync = set(), os.fsync

    def note(handle):
        if not (tmp_path / "run").exists():
            flushed.add(os.fstat(handle).st_ino)
        sync(handle)

    monkeypatch.setattr(os, "fsync", note)
    crashing.save(tmp_path / "run", "new")
    assert flushed == {path.stat().st_ino for path in tmp_path.rglob("*")}


def test_a_living_writers_scratch_folder_is_left_alone(tmp_path):
    with atomic_folder(tmp_path / "slow") as folder:
        (folder / "result.json").write_text("{}")
        circuit().save(tmp_path / "quick")
    assert contents(tmp_path / "slow") == {"result.json": "{}"}


def test_a_manifest_cannot_have_files_outside_its_folder_removed(tmp_path):
    out, other = circuit().save(tmp_path / "run"), tmp_path / "other"
    other.mkdir()
    (other / "thesis.tex").write_text("years")
    (out / "link").symlink_to(other)
    names = ["../other/thesis.tex", str(other / "thesis.tex"), "link/thesis.tex", "link", "", ".", "a\0", 5]
    (out / "result.json").write_text(json.dumps({"files": names}))
    circuit([1]).save(out, overwrite=True)
    assert (len(wb.load_result(out)), (out / "link" / "thesis.tex").read_text()) == (1, "years")


@pytest.mark.parametrize("make", [Path.touch, lambda path: path.symlink_to(path.parents[1])])
def test_a_users_file_in_the_way_of_a_subfolder_is_not_replaced(tmp_path, make):
    out = circuit().save(tmp_path / "run")
    make(out / "figures")
    with pytest.raises(wb.WorkbenchError, match="in the way"):
        crashing.save(out, "new")
    assert len(wb.load_result(out)) == 2
    assert os.listdir(tmp_path) == ["run"]


def test_the_working_folder_can_be_the_target(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    circuit().save(".")
    circuit([1]).save(".", overwrite=True)
    assert len(wb.load_result(".")) == 1
