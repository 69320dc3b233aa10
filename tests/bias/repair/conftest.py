import pytest

import workbench as wb
from tests import tiny
from tests.bias.repair.samples import TASK, TEXT, VARIED, planted_neuron, write_benchmarks


@pytest.fixture(scope="session")
def repair():
    """A repair of the tiny GPT-2, with its rivals."""
    return wb.repair_bias(tiny.model(), TASK, method="hooks", texts=TEXT, rank=4, keep=0, max_kl=100)


@pytest.fixture(scope="session")
def benchmarks(tmp_path_factory):
    return write_benchmarks(tmp_path_factory.mktemp("benchmarks"))


@pytest.fixture(scope="session")
def in_weights(benchmarks):
    """A repair of the planted stereotype in the weights, with its rivals."""
    return wb.repair_bias(
        planted_neuron(),
        VARIED,
        texts=[*TEXT, "The king said that he was kind"] * 2,
        test_texts=TEXT[:5],
        sites=["m0"],
        steps=120,
        benchmarks=benchmarks,
    )
