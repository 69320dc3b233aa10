import functools
import gc
import os
from pathlib import Path

import pytest


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Later collections skip the libraries' millions of objects, which take a second to walk."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def shared():
    """The folder with data/ and reference/, which are not part of the project."""
    if not os.environ.get("WORKBENCH_TEST_DATA"):
        pytest.skip("WORKBENCH_TEST_DATA does not name the folder of public data and reference values")
    return Path(os.environ["WORKBENCH_TEST_DATA"])


@pytest.fixture(scope="session")
def real_model():
    """Loads a pretrained model by name, once."""
    import workbench as wb

    return functools.cache(lambda name="openai-community/gpt2": wb.load_model(name, device="cpu"))


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A tiny GPT-2 with its tokenizer, saved for --model."""
    from tests import tiny

    folder = tmp_path_factory.mktemp("models") / "tiny-gpt2"
    tiny.hf_model().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def cli(capsys):
    """Runs the command in this process, and returns its exit status, output and error output."""
    from workbench.cli.app import main

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return (stop.value.code, *capsys.readouterr())

    return run
