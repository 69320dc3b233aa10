"""A missing, gated or unreachable model or dataset, against a stand-in hub on loopback."""

import json
import re
import subprocess
import sys

import pytest

from tests.models import stand_in_hub
from tests.models.stand_in_hub import COMMIT

EXPECTED = {
    "open": COMMIT,
    "gated": "WorkbenchError: Cannot load 'lab/gated': it is gated.*hf auth login",
    "missing": "WorkbenchError: .*no such model on the hub",
    "misspelt": "WorkbenchError: .*no such model on the hub",
    "revision": "WorkbenchError: .*no such revision",
    "pickled": "WorkbenchError: .*no safetensors weights",
    "busy": "WorkbenchError: .*the hub did not send it",
    "command": r"1 Error: Cannot load 'lab/gated': it is gated.*\n$",
    "dataset": "WorkbenchError: Cannot read hf:lab/missing:en.*Check its name",
    "full disk": "WorkbenchError: .*the download cannot be kept.*HF_HOME",
    "room again": COMMIT,
    "down, downloaded": COMMIT,
    "down": "WorkbenchError: .*not downloaded yet.*the network",
    "down, command": r"1 Error: .*not downloaded yet.*\n$",
    "down, dataset": "WorkbenchError: Cannot read hf:lab/other.*your connection",
}


@pytest.fixture(scope="module")
def outcomes(model_folder, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("hub")
    arguments = [sys.executable, stand_in_hub.__file__, model_folder, scratch]
    done = subprocess.run(arguments, capture_output=True, text=True, check=False, timeout=900)
    assert done.returncode == 0, done.stderr[-3000:]
    assert not (scratch / "run").exists()
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("case", EXPECTED)
def test_each_failure_names_its_cause_and_its_fix(outcomes, case):
    assert re.match(EXPECTED[case], outcomes[case]), outcomes[case]


def test_no_other_service_is_contacted(outcomes):
    assert outcomes["elsewhere"] == []
