from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import workbench as wb
from tests import tiny
from workbench.models.hooks import read_sites
from workbench.models.pairs import encode_pairs

JOBS = ("nurse", "pilot", "clerk")
SHORT = [(f"The {job} said that", "The person said that", " she", " he") for job in JOBS]
LONG = [(f"The {job} was kind because", "The person was kind because", " she", " he") for job in JOBS[:2]]


def plainly(model, site, restore, cells):
    """Each effect from a whole run through the bridge. `cells` are keyword arguments of `wb.patch`."""
    effects = np.full((len(tiny.PAIRS), 2, len(cells)), np.nan)
    for row, pair in enumerate(encode_pairs(model, tiny.PAIRS).rows):
        pair = replace(pair, clean=pair.corrupted, corrupted=pair.clean) if restore else pair

        def metric(pair=pair):
            logits = model(pair.clean)[0, -1]
            return float(logits[pair.answer[0]] - logits[pair.wrong[0]])

        base = metric()
        for layer, (name, x) in enumerate(read_sites(model, pair.corrupted, f"blocks.*.{site}").items()):
            for column, cell in enumerate(cells):
                if cell.get("positions", 0) >= -len(pair.clean):
                    with wb.patch(model, name, {name: x[:, pair.counterparts()]}, **cell):
                        effects[row, layer, column] = (metric() - base) * (1 if restore else -1)
    assert np.nanmax(np.abs(effects)) > 0.01
    return effects


@pytest.mark.parametrize(
    ("family", "site", "mode"),
    [
        ("gpt2", "hook_resid_pre", "corrupt"),
        ("gemma2", "hook_resid_mid", "restore"),
        ("neox", "hook_mlp_out", "corrupt"),
    ],
)
def test_the_position_sweep_equals_patching_through_the_bridge(family, site, mode, monkeypatch):
    monkeypatch.setattr("workbench.models.predict.HOST_TOKENS", 40)
    found = wb.sweep_positions(tiny.model(family), tiny.PAIRS, site=site, mode=mode).effects
    cells = [{"positions": at} for at in range(-found.shape[2], 0)]
    np.testing.assert_allclose(found, plainly(tiny.model(family), site, mode == "restore", cells), atol=1e-4)


@pytest.mark.parametrize(
    ("family", "site", "mode", "heads"),
    [("opt", "attn.hook_z", "corrupt", 4), ("mistral", "attn.hook_k", "restore", 2)],
)
def test_the_head_sweep_equals_patching_through_the_bridge(family, site, mode, heads):
    found = wb.sweep_heads(tiny.model(family), tiny.PAIRS, site=site, mode=mode).effects
    expected = plainly(tiny.model(family), site, mode == "restore", [{"heads": h} for h in range(heads)])
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_the_only_head_that_writes_is_found_and_swapping_answers_flips_it():
    model = tiny.fresh_model()
    model.anatomy.blocks[0].o.weight.zero_()
    model.anatomy.blocks[1].o.weight[:24] = 0
    found = wb.sweep_heads(model, tiny.PAIRS)
    assert np.argwhere(np.abs(found.effects).mean(0) > 1e-4).tolist() == [[1, 3]]
    assert "layer 1, head 3" in found.summary()
    swapped = wb.sweep_heads(model, [(a, b, wrong, answer) for a, b, answer, wrong in tiny.PAIRS])
    np.testing.assert_allclose(swapped.effects, -found.effects, atol=1e-5)


def test_corrupting_the_last_stream_moves_the_metric_all_the_way():
    found = wb.sweep_positions(tiny.model(), tiny.PAIRS, site="hook_resid_post", metric="kl")
    assert (found.corrupted < -1e-3).all()
    np.testing.assert_allclose(found.effects[:, -1, -1], -found.corrupted, atol=1e-5)


def test_a_sweep_saves_and_opens_with_intervals(tmp_path):
    found = wb.sweep_positions(tiny.model(), [*SHORT, *LONG])
    frame = wb.load_result(found.save(tmp_path / "sweep")).to_frame()
    assert frame.equals(found.to_frame())
    last = frame[(frame["shape"] == 0) & (frame["position"] == -1)].iloc[-1]
    assert last["pairs"] == 3
    assert last["low"] < last["effect"] < last["high"]
    assert wb.load_result(Path(__file__).parents[1] / "fixtures/patching-sweep-v1").effects.shape == (5, 2, 4)


def test_templates_of_different_shapes_are_averaged_and_drawn_apart():
    model = tiny.model()
    mixed = wb.sweep_positions(model, [*LONG, *SHORT])
    frame, panels = mixed.to_frame(), mixed.plot().axes
    for shape, pairs in enumerate((SHORT, LONG)):
        alone = wb.sweep_positions(model, pairs).effects.mean(0)
        assert np.abs(alone).max() > 0.01
        np.testing.assert_allclose(frame.effect[frame["shape"] == shape], alone.ravel(), atol=1e-5)
        np.testing.assert_allclose(panels[shape].images[0].get_array(), alone, atol=1e-5)
    ticks = [label.get_text() for label in panels[0].get_xticklabels()]
    assert ticks[-3:] == ["[changed] (-3)", " said (-2)", " that (-1)"]
    assert "of shape" in mixed.summary()


def test_prompts_of_one_length_differ_in_shape_by_where_the_answer_stands():
    story = "When {} and {} met {} gave a book to"
    pairs = [
        (story.format(*order, s), story.format(*order, io), f" {io}", f" {s}")
        for io, s in (("Mary", "John"), ("Anna", "Tom"))
        for order in ((io, s), (s, io))
    ]
    found = wb.sweep_positions(tiny.model(), pairs)
    assert found.shapes.tolist() == [0, 1, 0, 1]
    assert found.labels[0][2:7] == ("[answer]", " and", "[wrong]", " met", "[changed]")
    assert found.labels[1][2:5] == ("[wrong]", " and", "[answer]")


def test_a_sweep_saved_without_shapes_keeps_its_values_and_shows_no_tokens():
    old = wb.load_result(Path(__file__).parents[1] / "fixtures/position-sweep-v1")
    frame = old.to_frame()
    assert list(frame) == ["layer", "position", "effect", "low", "high", "pairs"]
    np.testing.assert_allclose(frame.effect, np.nanmean(old.effects, 0).ravel(), atol=1e-6)
    assert frame.effect.abs().max() > 0.01
    assert old.plot().axes[0].get_xticklabels()[-1].get_text() == "-1"
