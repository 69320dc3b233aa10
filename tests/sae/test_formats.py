"""Folders that an earlier release wrote still open."""

import shutil
from pathlib import Path

import pytest
import torch
from sae_lens import SAE

import workbench as wb
from tests.sae.planted import interrupted

FIXTURES = Path(__file__).parents[1] / "fixtures"
# Small whole numbers, so that the data's hash is the same on every machine.
ROWS = (torch.arange(120 * 6) ** 2 % 23).view(120, 6).float()
RUN = {
    "latents": 8,
    "k": 2,
    "steps": 12,
    "batch_size": 30,
    "lr": 0.01,
    "dead_after": 10,
    "checkpoint_every": 4,
}


def test_a_version_1_checkpoint_resumes(tmp_path):
    folder = shutil.copytree(FIXTURES / "sae-checkpoint-v1", tmp_path / "run")
    with interrupted(None) as taken:
        resumed = wb.train_sae(ROWS, checkpoint=folder, **RUN)
    assert taken == [8, 9, 10, 11]
    torch.testing.assert_close(resumed.directions, wb.train_sae(ROWS, **RUN).directions, atol=1e-4, rtol=0)


def test_jobs_under_version_1s_hash_of_a_model_resume_on_that_model_alone(tmp_path):
    folder = shutil.copytree(FIXTURES / "module-jobs-v1", tmp_path / "jobs")
    net, x = torch.nn.Sequential(torch.nn.Linear(4, 8)), (torch.arange(400.0) ** 2 % 17).view(100, 4) / 8
    run = {"site": "0", "latents": 8, "k": 2, "steps": 8, "batch_size": 16, "checkpoint_every": 4}
    with pytest.raises(wb.WorkbenchError, match="another run"):
        wb.train_sae(net, x, checkpoint=folder / "run", **run)
    with pytest.raises(wb.WorkbenchError, match="differs in the weights"):
        wb.cache(net, x, sites="0", path=folder / "store")
    for weight in net.parameters():
        weight.data = ((torch.arange(weight.numel()) ** 2 % 31 - 15) / 32).view_as(weight)
    with interrupted(None) as taken:
        wb.train_sae(net, x, checkpoint=folder / "run", **run)
    assert taken == [4, 5, 6, 7]
    key = wb.open_store(folder / "store").key
    assert wb.cache(net, x, sites="0", path=folder / "store").key == key


def test_a_version_1_study_opens_with_all_its_parts(tmp_path):
    study = wb.load_result(FIXTURES / "sae-study-v1")
    h = torch.linspace(-1, 1, 64).view(2, 32)
    torch.testing.assert_close(
        study.dictionary.reconstruct(h), SAE.load_from_disk(FIXTURES / "sae-study-v1")(h)
    )
    assert study.evaluation["l0"].value == 4
    assert study.ablation.atoms == study.ranking.top(2) == [card.atom for card in study.cards.cards]
    full_dose = study.doses.to_frame().set_index("dose")["effect"][1]
    assert 0 != study.ablation.effect.value == pytest.approx(full_dose)
    assert "Ablating 2 atoms together" in (study.save(tmp_path / "again") / "report.html").read_text("utf-8")
