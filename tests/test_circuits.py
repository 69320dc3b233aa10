"""The published findings in circuits/."""

import json
from pathlib import Path

import nbformat
import pytest

import workbench as wb

ROOT = Path(__file__).parents[1] / "circuits"
FINDINGS = sorted(folder for folder in ROOT.iterdir() if folder.is_dir())


def test_the_index_lists_every_finding():
    index = (ROOT / "README.md").read_text()
    assert len(FINDINGS) >= 7
    assert [folder.name for folder in FINDINGS if f"({folder.name}/notebook.ipynb)" not in index] == []


@pytest.mark.parametrize("folder", FINDINGS, ids=lambda folder: folder.name)
def test_a_finding_is_whole_small_and_says_what_it_needs(folder):
    assert all(
        (folder / name).is_file() for name in json.loads((folder / "result.json").read_text())["files"]
    )
    assert wb.load_result(folder).summary()
    circuits = max(1, (folder / "recipe.toml").read_text().count("find_bias_circuit"))
    assert sum(file.stat().st_size for file in folder.rglob("*")) < 4.5e6 * circuits
    nbformat.validate(nbformat.read(folder / "notebook.ipynb", 4))
    needs = wb.read_recipe(folder)._needs
    assert set(json.loads((folder / "provenance.json").read_text())["inputs"]) == set(needs)
    assert all("github.com/" in where or "Hugging Face" in where for where in needs.values())


@pytest.mark.real
@pytest.mark.slow
def test_the_decomposition_in_the_gates_finding_reproduces(real_model):
    stored = wb.load_result(ROOT / "gpt2-gates")
    found = wb.decompose_gates(real_model(), layers=[0, 3], sample_tokens=0).to_frame("gates")
    expected = stored.to_frame("gates").query("layer in (0, 3)")
    for column in ("resting", "duty"):
        assert found[column].tolist() == pytest.approx(expected[column].tolist(), abs=1e-3)
