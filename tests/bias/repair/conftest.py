import pytest

import workbench as wb
from tests import tiny
from tests.bias.repair.samples import TASK, TEXT


@pytest.fixture(scope="session")
def repair():
    """A repair of the tiny GPT-2, with its rivals."""
    return wb.repair_bias(tiny.model(), TASK, texts=TEXT, rank=4, keep=0, max_kl=100)
