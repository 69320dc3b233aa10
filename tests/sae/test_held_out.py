"""What trained a dictionary, or chose an atom or a control, does not judge it."""

import numpy as np
import pytest
import torch

import workbench as wb
from tests import tiny
from tests.sae.text import SITE, busiest, dictionary, lens_sae, sentences
from workbench.atoms.rows import TextRows

pytestmark = pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")
QUICK = {"latents": 16, "k": 4, "steps": 3, "batch_size": 64}
NEW = sentences(20, seed=5)


def assert_same_figures(mixed, apart):
    assert (mixed.held_out, mixed.rows) == (True, apart.rows)
    np.testing.assert_allclose(mixed.table.iloc[:, 1:], apart.table.iloc[:, 1:], atol=1e-4, rtol=1e-3)
    assert "are training data, and were left out" in mixed.summary()


@pytest.mark.parametrize("stored", [False, True])
def test_training_passages_are_left_out_of_an_evaluation(stored, tmp_path):
    model, found, mixed = tiny.model(), dictionary(), sentences()[57:58] + NEW + sentences()[60:64]
    if stored:
        found = wb.load_sae(
            wb.train_sae(wb.cache(model, sentences(), sites=SITE), **QUICK).save(tmp_path / "sae")
        )
    assert_same_figures(*(wb.evaluate_sae(model, found, texts) for texts in (mixed, NEW)))
    assert_same_figures(*(wb.evaluate_sae(None, found, wb.cache(model, t, sites=SITE)) for t in (mixed, NEW)))
    assert (
        wb.evaluate_sae(model, found, mixed, bos=False).rows
        == wb.evaluate_sae(model, found, NEW, bos=False).rows
    )


def test_a_passage_is_known_however_it_is_cut():
    model = tiny.model(max_position_embeddings=256)
    ids = np.random.default_rng(0).integers(1, 400, 3000).tolist()
    found = wb.train_sae(model, [ids[:2000]], site=SITE, context=200, **QUICK)
    assert wb.evaluate_sae(model, found, [ids[50:]], context=150).rows == 1000 - 7
    assert len(found.trained_on["text"]) < 2000 / 6


@pytest.mark.parametrize("change", [{"context": 8}, {"context": 32}, {"bos": False}, "joined", "split"])
def test_training_text_in_another_form_is_not_called_held_out(change):
    model, rng = tiny.model(), np.random.default_rng(0)
    lines = [" ".join(rng.choice(tiny.WORDS.split(), size)) for size in rng.integers(8, 50, 40)]
    texts = {"joined": ["\n".join(lines)]}
    found = wb.train_sae(
        model, texts["joined"] if change == "split" else lines, site=SITE, context=48, **QUICK
    )
    given, options = (lines, change) if isinstance(change, dict) else (texts.get(change, lines), {})
    assert wb.evaluate_sae(model, found, given, **options).held_out is False
    new = [tiny.WORDS[:130]]
    assert wb.evaluate_sae(model, found, new, **options).held_out is True


def test_one_excerpt_of_the_training_text_marks_no_other_document():
    model, long = tiny.model(), " ".join(sentences(8, seed=9))
    found = wb.train_sae(model, [long], site=SITE, **QUICK)
    excerpt = " ".join(long.split()[5:45])
    assert_same_figures(*(wb.evaluate_sae(model, found, texts) for texts in ([*NEW, excerpt], NEW)))


def test_figures_on_training_data_say_so_everywhere(tmp_path):
    model, found = tiny.model(), dictionary()
    with pytest.warns(wb.WorkbenchWarning, match="was trained on this data"):
        evaluation = wb.evaluate_sae(model, found, sentences(), max_tokens=403)
    saved = wb.load_result(evaluation.export(tmp_path / "finding"))
    assert "training rows" in saved.summary()
    assert "training rows" in saved.plot().axes[0].get_xlabel()
    assert all("training data" in file.read_text() for file in (tmp_path / "finding" / "tables").iterdir())
    page = wb.study_sae(model, dictionary=found, test_texts=sentences(30))._repr_html_()
    assert "Training text" in page
    assert "held-out" not in page.lower()
    # Without our hashes, a sample tells of an overlap; with no sample, nothing is claimed.
    assert wb.evaluate_sae(model, found.sae, sentences() + NEW).held_out is False
    assert wb.evaluate_sae(model, lens_sae(), NEW).held_out is None


def test_training_rows_and_inputs_are_left_out():
    net, inputs = (
        torch.nn.Sequential(torch.nn.Tanh()),
        torch.randn(300, 8, generator=torch.Generator().manual_seed(0)),
    )
    found = wb.train_sae(inputs[:200], **QUICK)
    assert_same_figures(*(wb.evaluate_sae(None, found, inputs[start:]) for start in (150, 200)))
    found = wb.train_sae(net, inputs[:200], site="0", **QUICK)
    assert_same_figures(*(wb.evaluate_sae(net, found, inputs[start:]) for start in (150, 200)))
    found = wb.train_sae(wb.cache(net, inputs[:200], sites="0"), **QUICK)
    assert_same_figures(
        *(wb.evaluate_sae(None, found, wb.cache(net, inputs[n:], sites="0")) for n in (150, 200))
    )


def test_pairs_that_chose_the_atoms_are_left_out_with_their_mirror_images():
    model, found, fit = tiny.model(), dictionary(), tiny.PAIRS[:2]
    mirrored = [(other, clean, wrong, answer) for clean, other, answer, wrong in fit]
    options = {"atoms": busiest(found, model), "chosen_on": fit, "controls": 2}
    apart, mixed, seen = (
        wb.ablate_atoms(model, found, pairs, **options)
        for pairs in (tiny.PAIRS[2:], mirrored + tiny.PAIRS, mirrored)
    )
    assert mixed.together.equals(apart.together)
    assert "4 of 7 pairs were left out" in mixed.summary()
    assert "2 examples, which also chose the atoms," in seen.summary()


class Noise(torch.nn.Module):
    """Each example reads its state along a direction of its own, so that no direction matters on average."""

    def __init__(self):
        super().__init__()
        self.state = torch.nn.Identity()

    def forward(self, x):
        return (self.state(x[:, :32]) * x[:, 32:]).sum(1)


def test_components_that_chance_favours_have_no_effect_where_they_are_judged():
    found, effects = lens_sae(metadata={"hook_name": "state"}), []
    for seed in range(12):
        inputs = torch.randn(120, 64, generator=torch.Generator().manual_seed(seed))
        ranking = wb.rank_atoms(Noise(), found, inputs)
        result = wb.ablate_atoms(Noise(), found, inputs, atoms=ranking.top(4), controls=1)
        effects.append(result.together.set_index("ablated")["effect"][["pca", "ica"]].mean())
        assert len(result.effects) == 120
    # The best four of 32 would show about 4 x 1.6 / sqrt(120) = 0.6 on the examples that chose them.
    assert abs(np.mean(effects)) < 0.2
    options = {"atoms": [0, 1], "chosen_on": inputs[:70], "controls": 1}
    mixed, apart = (wb.ablate_atoms(Noise(), found, inputs[start:], **options) for start in (40, 70))
    assert mixed.together.equals(apart.together)


def test_a_component_that_matters_is_found_by_each_half():
    inputs = torch.randn(200, 64, generator=torch.Generator().manual_seed(0))
    inputs[:, 0] *= 10
    inputs[:, 32:] = inputs[:, :32].sign() * (torch.arange(32) == 0)  # the read-out is the size of unit 0
    found = lens_sae(metadata={"hook_name": "state"})
    atom = wb.rank_atoms(Noise(), found, inputs).top(1)
    together = wb.ablate_atoms(Noise(), found, inputs, atoms=atom, controls=1).together.set_index("ablated")
    assert together["effect"]["pca"] == pytest.approx(float(inputs[:, 0].abs().mean()), rel=0.05)


def test_copies_of_a_text_fall_in_one_half():
    rows = TextRows(tiny.model(), dictionary(), NEW * 2, None, None)
    held = rows.layout(None, None).held_out(np.random.default_rng(0).random(len(rows.h)), seed=0)
    assert 0.3 < held.mean() < 0.7
    assert np.array_equal(*np.split(held, 2))
