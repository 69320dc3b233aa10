"""Ranking, ablation and dose curves: a planted causal atom, and plain versions on tiny language models."""

import functools

import numpy as np
import pytest
import torch

import workbench as wb
from tests import tiny
from tests.sae.planted import planted
from tests.sae.text import SITE, busiest, dictionary, logit_difference, plain_edit, sentences
from workbench.models.hooks import has_hooks
from workbench.results.intervals import mean_interval

pytestmark = pytest.mark.filterwarnings("ignore:Atoms .* have nothing to remove")
H, TRUE, CODES = planted()
CAUSE = 7


class Reader(torch.nn.Module):
    """Its first output is the activation of one planted atom, as that atom's own detector reads it."""

    def __init__(self):
        super().__init__()
        self.state, self.noise = torch.nn.Identity(), torch.nn.Dropout(0.5)
        self.offset = (H - CODES @ TRUE).mean(0)

    def forward(self, h):
        read = (self.noise(self.state(h)) - self.offset) @ TRUE[CAUSE]
        return torch.stack([torch.nn.functional.softplus(read - 15), read], 1)


def first(output):
    return output[:, 0]


@functools.cache
def learned():
    found = wb.train_sae(H[:6000], site="state", latents=96, k=3, batch_size=256, steps=600)
    return found, int((found.directions @ TRUE[CAUSE]).argmax())


def test_the_planted_atom_ranks_first_and_beats_its_controls():
    (found, atom), model, train, test = learned(), Reader(), H[6000:7000], H[7000:]
    ranking = wb.rank_atoms(model, found, train, readout=first)
    assert ranking.to_frame()["atom"][0] == ranking.top(1)[0] == atom
    flipped = wb.rank_atoms(model, found, train, readout=lambda output: -first(output))
    assert flipped.top(1, sign=-1) == flipped.top(1, sign=0) == [atom]

    result = wb.ablate_atoms(model, found, test, atoms=ranking.top(1), chosen_on=train, readout=first)
    assert model.training
    assert not has_hooks(model)
    model.eval()
    truth = first(model(test)) - first(model(test - CODES[7000:, CAUSE, None] * TRUE[CAUSE]))
    assert result.effect.value == pytest.approx(float(truth.mean()), rel=0.1)
    controls = result.together.set_index("ablated").iloc[1:]
    assert list(controls.index) == ["random", "pca", "ica"]
    assert (controls["advantage"] > 0).all()
    assert abs(controls["strongest"]["random"]) < 0.2 * result.effect.low
    assert controls["size"]["random"] == pytest.approx(result.together["size"][0], rel=0.25)


def test_scores_and_intervals_are_exact_under_a_linear_read_out():
    (found, atom), options = learned(), {"readout": lambda output: output[:, 1]}
    scores = wb.rank_atoms(Reader(), found, H[:1500], **options).to_frame().head(4)
    real = wb.ablate_atoms(Reader(), found, H[:1500], atoms=scores["atom"], controls=2, **options).to_frame()
    np.testing.assert_allclose(scores[["score", "low", "high"]], real[["effect", "low", "high"]], atol=1e-4)
    curve = wb.dose_atoms(Reader(), found, H[:1500], atoms=atom, **options).to_frame()
    np.testing.assert_allclose(curve["effect"], curve["dose"] * scores["score"][0], atol=1e-4)
    assert scores["score"][0] > 1
    steered = wb.dose_atoms(
        Reader(), found, H[:50], atoms=atom, mode="steer", doses=[-3, 5], **options
    ).to_frame()
    np.testing.assert_allclose(steered["effect"], [3, -5], rtol=0.01)
    assert (steered["random"].abs() < steered["random_strongest"].abs()).all()
    assert steered["random_strongest"].abs().max() < 2.5


SITES = ["hook_resid_post", "hook_attn_out", "mlp.hook_post", "attn.hook_z", "attn.hook_v"]


@pytest.mark.parametrize(
    ("family", "kind"), [*zip(tiny.RELEASED, SITES * 2, strict=True), ("gpt2", "hook_resid_mid")]
)
def test_batched_effects_equal_one_prompt_at_a_time_through_hooks(family, kind):
    model, found = tiny.model(family), dictionary(family, f"blocks.0.{kind}")
    result = wb.ablate_atoms(model, found, tiny.PAIRS, atoms=busiest(found, model), alpha=0.7, controls=1)
    before = np.array([logit_difference(model, pair) for pair in tiny.PAIRS])
    with result.applied(model):
        after = np.array([logit_difference(model, pair) for pair in tiny.PAIRS])
    assert np.abs(before - after).max() > 2e-3
    np.testing.assert_allclose(result.effects, before - after, atol=3e-5)
    assert result.baseline.value == pytest.approx(before.mean(), abs=3e-5)


@pytest.mark.parametrize(
    "options", [{}, {"positions": [-1, 2]}, {"replacement": "counterfactual"}, {"metric": "prob-diff"}]
)
def test_scores_are_the_slope_of_real_effects(options, monkeypatch):
    model, found = tiny.model(dtype="float64"), dictionary()
    leaders = wb.rank_atoms(model, found, tiny.PAIRS, **options).to_frame().head(3)
    monkeypatch.setattr("workbench.atoms.tasks._TOKENS_AT_ONCE", 14)
    monkeypatch.setattr("workbench.models.predict.HOST_TOKENS", 14)
    real = wb.ablate_atoms(
        model, found, tiny.PAIRS[::-1], atoms=leaders["atom"], alpha=1e-4, controls=1, **options
    )
    assert leaders["score"].abs().min() > 1e-5
    np.testing.assert_allclose(real.to_frame()["effect"] / 1e-4, leaders["score"], rtol=5e-3)


def test_corrupted_ablation_takes_the_other_prompts_activation():
    model, found, plain, pair = tiny.model(), dictionary(), tiny.hf_model(), tiny.PAIRS[2]
    atoms, states = busiest(found, model, 12), []
    with plain_edit(plain, lambda h: states.append(h) or h):
        plain(torch.tensor([model.encode(pair[1])]))

    def swap(h):
        return h + (found.encode(states[0]) - found.encode(h))[..., atoms] @ found.directions[atoms]

    with plain_edit(plain, swap), torch.no_grad():
        logits = plain(torch.tensor([model.encode(pair[0])])).logits[0, -1]
    expected = logit_difference(model, pair) - float(
        logits[model.tokenize(" her")] - logits[model.tokenize(" his")]
    )
    result = wb.ablate_atoms(model, found, [pair], atoms=atoms, replacement="counterfactual", controls=1)
    assert abs(expected) > 0.01
    assert result.effect.value == pytest.approx(expected, abs=1e-4)
    with pytest.raises(wb.WorkbenchError, match="corrupted prompts"):
        result.applied(model)


def test_kl_can_be_measured_but_not_ranked():
    model, found = tiny.model(), dictionary()
    result = wb.ablate_atoms(model, found, tiny.PAIRS, atoms=busiest(found, model), metric="kl", controls=1)
    assert (result.together["effect"] > 1e-4).all()
    with pytest.raises(wb.WorkbenchError, match="no gradient"):
        wb.rank_atoms(model, found, tiny.PAIRS, metric="kl")


def test_what_weakens_a_result_is_said():
    model, found = tiny.model(), dictionary()
    idle = int(wb.rank_atoms(model, found, tiny.PAIRS[:1]).to_frame()["atom"].iloc[-1])
    with pytest.warns(wb.WorkbenchWarning, match="nothing to remove"):
        result = wb.ablate_atoms(model, found, tiny.PAIRS[:1], atoms=idle, controls=1)
    assert result.effect.value == 0
    assert "no PCA or ICA controls" in result.summary()


def test_a_saved_ablation_applies_with_its_own_dictionary_only(tmp_path):
    model, found, pair = tiny.model(), dictionary(), tiny.PAIRS[0]
    result = wb.ablate_atoms(
        model, found, tiny.PAIRS, atoms=busiest(found, model, 9), positions=-1, controls=1
    )
    light = wb.load_result(result.without_dictionary().save(tmp_path / "light"))
    expected = logit_difference(model, pair) - result.effects[0]
    assert abs(result.effects[0]) > 0.01
    for edit in (
        wb.load_result(result.save(tmp_path / "whole")).applied(model),
        light.applied(model, dictionary=found),
    ):
        with edit:
            assert logit_difference(model, pair) == pytest.approx(expected, abs=1e-4)
    with pytest.raises(wb.WorkbenchError, match="without its dictionary"):
        light.applied(model)
    with pytest.raises(wb.WorkbenchError, match="another dictionary"):
        light.applied(model, dictionary=dictionary(seed=1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "2 numbers for each example"),
        ({"readout": lambda output: output.mean()}, "entry for each example"),
        ({"readout": lambda output: output.argmax(1)}, "no gradient"),
        ({"readout": lambda output: first(output) / 0}, "NaN or infinite"),
        ({"readout": first, "positions": 1}, "examples, position, width"),
        ({"metric": "prob-diff"}, "pass readout="),
    ],
)
def test_a_read_out_that_cannot_work_is_refused(options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.rank_atoms(Reader(), learned()[0], H[:20], **options)


def test_positions_that_no_prompt_has_are_refused():
    with pytest.raises(wb.WorkbenchError, match="No input has a position"):
        wb.rank_atoms(tiny.model(), dictionary(), tiny.PAIRS, positions=50, site=SITE)


@pytest.mark.cuda
def test_cuda_equals_cpu():
    found, tables = dictionary(), []
    for model in (tiny.model(), tiny.fresh_model(device="cuda")):
        options = {"atoms": busiest(found, tiny.model()), "replacement": "counterfactual"}
        ranking = wb.rank_atoms(model, found, tiny.PAIRS).to_frame().sort_values("atom")
        ablation = wb.ablate_atoms(model, found, tiny.PAIRS, **options).to_frame()[["effect", "random"]]
        doses = wb.dose_atoms(model, found, tiny.PAIRS, atoms=options["atoms"], mode="steer").to_frame()
        evaluation = wb.evaluate_sae(model, found, max_tokens=500).to_frame()["value"]
        cards = wb.atom_cards(model, found, atoms=options["atoms"], max_tokens=500).to_frame()
        with wb.edit_atoms(model, found, atoms=options["atoms"]):
            tables.append(
                [ranking, ablation, doses, evaluation, cards, logit_difference(model, tiny.PAIRS[1])]
            )
    for on_cpu, on_gpu in zip(*tables, strict=True):
        np.testing.assert_allclose(on_gpu, on_cpu, atol=2e-3, rtol=2e-3)


def test_the_size_and_the_summary_follow_the_edit():
    (found, atom), options = learned(), {"readout": first, "controls": 1}
    once, doubled = (
        wb.ablate_atoms(Reader(), found, H[:300], atoms=atom, alpha=a, **options) for a in (1, -3)
    )
    np.testing.assert_allclose(doubled.together["size"], 3 * once.together["size"])
    assert f"to zero, gives a fall of {once.effect}" in once.summary()
    assert f"-3 times the way to zero, gives a rise of {-doubled.effect.value:.3g} [" in doubled.summary()
    model, found = tiny.model(), dictionary()
    options = {
        "atoms": busiest(found, model, 1),
        "replacement": "counterfactual",
        "positions": -1,
        "controls": 1,
    }
    summary = wb.ablate_atoms(model, found, tiny.PAIRS, **options).summary()
    assert "to the corrupted value at positions [-1]" in summary


def test_a_dose_curve_names_its_strongest_control_and_its_idle_atoms():
    model, found = tiny.model(), dictionary()
    idle = int(wb.rank_atoms(model, found, tiny.PAIRS[:1]).to_frame()["atom"].iloc[-1])
    with pytest.warns(wb.WorkbenchWarning, match="nothing to remove"):
        curve = wb.dose_atoms(model, found, tiny.PAIRS[:1], atoms=idle, doses=[1])
    assert "nothing to remove" in curve.summary()
    assert f"moves it by {abs(curve.table['random_strongest'][0]):.3g}." in curve.summary()


def test_a_result_saved_over_a_dictionary_leaves_none_of_it(tmp_path):
    ranking = wb.rank_atoms(tiny.model(), dictionary(), tiny.PAIRS)
    folder = dictionary().save(tmp_path / "out")
    ranking.save(folder, overwrite=True)
    assert not {"cfg.json", "sae_weights.safetensors"} & {path.name for path in folder.iterdir()}
    (folder / "cfg.json").write_text("mine")
    ranking.save(folder, overwrite=True)
    assert (folder / "cfg.json").read_text() == "mine"


def test_the_wrong_kind_of_argument_is_named():
    model, found = tiny.model(), dictionary()
    with pytest.raises(wb.WorkbenchError, match="no tokenizer"):
        wb.rank_atoms(tiny.hf_model(), found, tiny.PAIRS)
    with pytest.raises(wb.WorkbenchError, match=r"result of wb\.ablate_atoms"):
        wb.atom_cards(model, found, sentences(5), atoms=0, effects=wb.rank_atoms(model, found, tiny.PAIRS))


def test_a_rankings_interval_covers_both_words_and_templates():
    frames = ["The {} said that", "When the {} met", "The other {} was so", "The {} gave a book to"]
    rows = [
        {"clean": frame.format(word), "corrupted": frame.format("person"), "answer": " she", "wrong": " he"}
        | {"group": word}
        for frame in frames
        for word in ("nurse", "pilot", "clerk", "farmer", "king")
    ]
    model, found = tiny.model(), dictionary()
    top = wb.rank_atoms(model, found, rows).to_frame().iloc[0]
    each = [
        wb.rank_atoms(model, found, [row]).to_frame().set_index("atom")["score"][top.atom] for row in rows
    ]
    templates, words = np.indices((4, 5)).reshape(2, -1)
    expected = mean_interval(each, np.stack([words, templates], 1))
    assert (top.low, top.high) == pytest.approx((expected.low, expected.high), rel=1e-3)
    assert expected.high > mean_interval(each, words).high
