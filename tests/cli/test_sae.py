"""`workbench sae`, from text to report."""

import subprocess
import sys

import pandas as pd
import pytest
import torch
from sae_lens import SAE

import workbench as wb
from tests import tiny
from tests.sae.planted import interrupted
from tests.sae.text import SITE, logit_difference, sentences
from workbench.atoms.study import hold_out
from workbench.inputs.windows import tokenize_corpus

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
            "--test-tokens",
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
    arguments += ["--steps", 260, "--test-text", files / "text.txt", "--test-tokens", 100, "--atoms", 1]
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
        (["--replacement", "mean"], "Unknown replacement"),
        (["--replacement", "counterfactual"], "need a behaviour"),
        (["--sae", "nowhere", "--steps", 5], "do not go together"),
        (["--sae", "nowhere", "--steps", 1000], "do not go together"),
        (["--store", "acts", "--max-tokens", 5], "do not go together"),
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


@pytest.mark.parametrize("order", [1, -1])
def test_a_long_document_leaves_enough_on_both_sides(order):
    text = tokenize_corpus(tiny.model(), ["the", " ".join(sentences())][::order], context=16)
    train, test = hold_out(text, 50)
    assert train.tokens > 0.9 * text.tokens
    assert 30 < test.tokens < 70
    assert "inside a document" in test.notes[-1]


def test_a_given_sae_is_judged_on_the_end_of_the_text_and_may_need_its_site(cli, model_folder, files):
    model = wb.load_model(model_folder, device="cpu")
    h = wb.cache(model, sentences(), sites=[SITE])[SITE]
    wb.train_sae(h, latents=16, k=4, steps=3, batch_size=64).save(files / "sae")
    arguments = ["sae", "--model", model_folder, "--out", files / "out", "--sae", files / "sae", "--atoms", 1]
    assert "--site" in cli(*arguments)[2]
    status, printed, _ = cli(*arguments, "--site", SITE, "--text", files / "text.txt")
    assert status == 0
    assert "drawn at random" in printed
    end = hold_out(tokenize_corpus(model, sentences()), 8192)[1]
    assert wb.load_result(files / "out").evaluation.provenance["data"] == end.digest


def test_a_held_out_dataset_has_its_own_split(cli, model_folder, files, monkeypatch):
    asked = []

    def hub(name, subset, split, column):
        asked.append((name, subset, split))
        raise wb.WorkbenchError("No hub here.")

    monkeypatch.setattr("workbench.inputs.corpus._hub_cells", hub)
    arguments = ["--text", files / "text.txt", "--test-text", "hf:owner/name", "--subset", "en"]
    cli("sae", "--model", model_folder, "--out", files / "out", *arguments, "--test-split", "validation")
    assert asked == [("owner/name", "en", "validation")]
