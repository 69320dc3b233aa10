"""A pass over the text that was stopped goes on where it was, and never from another run's sums."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

import workbench as wb
from tests import tiny
from workbench.gates import study, survey
from workbench.runtime import checkpoints

FIXTURES = Path(__file__).parents[1] / "fixtures"
ROWS = (torch.arange(12 * 10) ** 2 % 97 + 1).view(12, 10)
RUN = {"skip": 2, "sample_tokens": 20, "batch_tokens": 20}


def exact_model():
    """Its weights are fractions, so that their checksum is the same on every machine."""
    plain = tiny.hf_model("llama", hidden_size=8, intermediate_size=6)
    for number, (_, weight) in enumerate(sorted(plain.named_parameters())):
        weight.data = (((torch.arange(weight.numel()) + number) ** 2 % 31 - 15) / 32).view_as(weight)
    return wb.load_model(plain, device="cpu")


def measured(monkeypatch, stop=None):
    """The windows that run from now on. Ctrl-C comes after `stop` of them."""
    windows, measure = [], survey.Survey._measure

    def spy(self, batch):
        if len(windows) == stop:
            raise KeyboardInterrupt
        windows.extend(batch.windows)
        return measure(self, batch)

    monkeypatch.setattr(survey.Survey, "_measure", spy)
    monkeypatch.setattr(checkpoints.Checkpoint, "due", lambda self: self.wanted)
    return windows


def stop_early(model, folder):
    with pytest.MonkeyPatch.context() as patch:
        measured(patch, stop=6)
        with pytest.raises(KeyboardInterrupt):
            wb.decompose_gates(model, ROWS, checkpoint=folder, **RUN)


@pytest.mark.parametrize("made", ["now", "v1", "v2"])
def test_a_stopped_pass_resumes_with_another_batch_size(made, tmp_path, monkeypatch):
    model, folder = exact_model(), tmp_path / "run"
    if made == "v1":  # its hash covered every setting, and so followed the version of transformers
        monkeypatch.setattr("workbench.models.identity.digest", lambda _: "layout")
    stop_early(model, folder) if made == "now" else shutil.copytree(
        FIXTURES / f"gates-checkpoint-{made}", folder
    )
    expected, windows = wb.decompose_gates(model, ROWS, **RUN), measured(monkeypatch)
    resumed = wb.decompose_gates(model, ROWS, checkpoint=folder, **RUN | {"batch_tokens": 30})
    assert len(windows) == 6
    for name in ("gates", "writers"):
        pd.testing.assert_frame_equal(resumed.tables[name], expected.tables[name], atol=1e-4)


def test_the_sums_of_another_run_or_a_damaged_file_are_refused(tmp_path, monkeypatch):
    model = exact_model()
    stop_early(model, tmp_path)

    def refused(message, model=model, rows=ROWS, **options):
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.decompose_gates(model, rows, checkpoint=tmp_path, **RUN | options)

    refused("skip was 2 and is 3", skip=3)
    refused("data was", rows=ROWS + 1)
    refused("weights was", model=tiny.model("llama"))
    with monkeypatch.context() as patch:
        patch.setattr(study, "CHECKPOINT_FORMAT", 0)
        refused("newer")
    path = tmp_path / "gates.safetensors"
    data = path.read_bytes()
    for damaged in (data[:-1] + bytes([data[-1] ^ 1]), data[:-9], b""):
        path.write_bytes(damaged)
        refused("damaged")
