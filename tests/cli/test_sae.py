"""`workbench sae`, from text to report."""

import subprocess
import sys

import pandas as pd
import pytest
import torch
from sae_lens import SAE

import workbench as wb
from tests import tiny
from tests.atoms.planted import interrupted
from tests.atoms.text import SITE, logit_difference, sentences
from workbench.atoms.study import hold_out
from workbench.inputs.corpus_tokens import tokenize_corpus

SMALL = ["--latents", 48, "--k", 6, "--steps", 30, "--batch-size", 128, "--atoms", 2]


@pytest.fixture
def files(tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(sentences()))
    pd.DataFrame(tiny.PAIRS, columns=["clean", "corrupted", "answer", "wrong"]).to_csv(
        tmp_path / "pairs.csv", index=False
    )
    return tmp_path


def test_the_folder_opens_in_saelens_and_in_the_workbench(cli, model_folder, files):
    out = files / "out"
    arguments = ["sae", "--model", model_folder, "--out", out, "--text", files / "text.txt", *SMALL]
    status, printed, _ = cli(*arguments, "--pairs", files / "pairs.csv")
    assert status == 0
    assert "of the variance" in printed
    assert sorted(path.name for path in files.iterdir()) == ["out", "pairs.csv", "text.txt"]
    study, model = wb.load_result(out), wb.load_model(model_folder, device="cpu")
    assert torch.equal(SAE.load_from_disk(out).W_dec, study.dictionary.directions)
    assert study.ablation.atoms == study.ranking.top(2) == [card.atom for card in study.cards.cards]
    assert f"Atom {study.ablation.atoms[1]}</h2>" in (out / "report.html").read_text(encoding="utf-8")
    before = [logit_difference(model, pair) for pair in tiny.PAIRS]
    with study.applied(model):
        assert [logit_difference(model, pair) for pair in tiny.PAIRS] != before
    assert "already holds a result" in cli(*arguments)[2]

    assert (
        cli(
            "sae",
            "--model",
            model_folder,
            "--out",
            files / "again",
            "--sae",
            out,
            "--compare",
            out,
            "--held-out-tokens",
            300,
            "--atoms",
            1,
        )[0]
        == 0
    )
    assert wb.load_result(files / "again").evaluation["seed_shared"].value == 1
    code = "import sys, workbench as wb; wb.load_result(sys.argv[1]).summary(); exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, out], check=False).returncode == 0


def test_a_run_on_a_store_resumes(cli, model_folder, files):
    wb.cache(wb.load_model(model_folder, device="cpu"), sentences(), sites=[SITE], path=files / "acts")
    arguments = ["sae", "--model", model_folder, "--out", files / "out", "--store", files / "acts", *SMALL]
    arguments += ["--steps", 260, "--held-out", files / "text.txt", "--held-out-tokens", 100, "--atoms", 1]
    with interrupted(255):
        if cli(*arguments)[0] == 130:
            raise KeyboardInterrupt
    with interrupted(None) as taken:
        assert cli(*arguments)[0] == 0
    assert taken == list(range(250, 260))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--text", "a.txt", "--store", "acts"], "do not go together"),
        (["--sae", "nowhere"], "is not a folder"),
        (["--sae", "nowhere", "--k", 3], "do not go together"),
        (["--site", "blocks.1.resid_pre"], "Did you mean"),
        (["--architecture", "relu", "--k", 3], "takes no k"),
        (["--ablation", "mean"], "Unknown ablation"),
    ],
)
def test_bad_options_are_refused_and_leave_nothing(cli, model_folder, tmp_path, arguments, message):
    status, _, error = cli("sae", "--model", model_folder, "--out", tmp_path / "out", *arguments)
    assert status == 1
    assert message in error
    assert not any(tmp_path.iterdir())


def test_held_out_text_shares_no_document_with_training():
    text = tokenize_corpus(tiny.model(), sentences(), context=4)
    train, test = hold_out(text, 50)
    assert train.documents.max() < test.documents.min()
    assert train.tokens + test.tokens == text.tokens
    assert 30 < test.tokens < 70
