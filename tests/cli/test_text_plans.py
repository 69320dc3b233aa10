"""`--dry-run` and refusals of the commands that read text, on a 7B configuration that has no weights."""

import pytest
import transformers

from tests import gpus, tiny

COMMANDS = {
    "cache": (["--site", "blocks.*.mlp.hook_post"], "on disk"),
    "gates": ([], "the twin's weights"),
    "sae": (["--latents", 65536], "SAE weights, gradients and Adam 8.59 GB"),
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    transformers.LlamaConfig().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return ["--model", folder, "--dtype", "bfloat16", "--max-tokens", 1000]


@pytest.mark.parametrize("command", COMMANDS)
def test_a_plan_needs_no_weights_and_what_cannot_fit_is_refused(command, cli, llama, tmp_path):
    options, expected = COMMANDS[command]
    line = [command, *llama, *options, "--out", tmp_path / "out", "--device", "cuda"]
    with gpus.simulated(1, free=10e9):
        status, _, error = cli(*line)
    assert status == 1
    assert "on cuda:0, and 10 GB is free" in error
    with gpus.simulated(1, free=80e9), pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "workbench.runtime.memory.check_memory", lambda *_: None
        )  # this machine may be a small one
        status, printed, _ = cli(*line, "--dry-run")
    assert status == 0
    assert "13.5 GB" in printed
    assert expected in " ".join(printed.split())
    assert not any(tmp_path.iterdir())
