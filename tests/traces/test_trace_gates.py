import numpy as np
import pytest
import torch

import workbench as wb
from tests import tiny
from tests.plain import counterfactual, plain_metric, plain_run
from tests.traces import planted
from workbench.inputs.windows import tokenize_corpus
from workbench.models.pairs import encode_pairs
from workbench.traces.gates import mean_directions, trace_gates

FIT, TEST = tiny.PAIRS[:3], tiny.PAIRS[3:]
TEXT = {"texts": planted.TEXTS, "skip": 2}


def test_a_planted_gate_is_found_though_the_sides_cancel():
    pairs = planted.pairs()
    found = trace_gates(planted.model("gate"), pairs[::2], test=pairs[1::2], edges="m0->a1.h2<v>", **TEXT)
    assert found.table[["layer", "gate"]].to_numpy().tolist() == [[0, planted.GATE]]  # and not the decoy
    real = found.to_frame().iloc[0]
    assert real["turned"] == {"up": "on", "down": "off"}[real["side"]]
    assert (real["rate"], real["other_sides"], real["contrast"]) == (1, -1, 2)
    assert real["confirmed"]
    assert real["p"] == pytest.approx(0.5**8)
    assert found.estimates["crossing"].value == 1
    assert found.estimates["other sides crossing"].value == -1
    # The up projection reads the word too, so the gate alone is nearly all of the gap, not exactly all.
    assert found.estimates["set"].value == pytest.approx(1, abs=0.2)
    assert found.estimates["random set"].value == 0
    assert found.estimates["advantage"].low > 0.5
    assert set(found.setting["side"]) == {"all", "up", "down"}


def test_answers_that_swap_roles_are_the_sides_and_too_few_groups_are_noted():
    pairs = wb.read_pairs(planted.pairs().to_frame().drop(columns="side"))
    model, options = planted.model("gate"), {"edges": "m0->a1.h2<v>", "controls": 1, **TEXT}
    found = trace_gates(model, pairs[::2], test=pairs[1::2], **options)
    assert found.table[["gate", "confirmed"]].to_numpy().tolist() == [[planted.GATE, True]]
    assert "one side" not in found.summary()
    assert "can be confirmed" in trace_gates(model, pairs[::2], test=pairs[1::8], **options).summary()
    assert "one side" in trace_gates(model, pairs[:16:2], test=pairs[1:16:2], **options).summary()


def test_a_gate_that_crosses_only_on_the_fitting_pairs_is_not_confirmed():
    pairs = planted.pairs()
    fit, test = (wb.read_pairs(part.to_frame().drop(columns="side")) for part in (pairs[:16], pairs[16:]))
    found = trace_gates(planted.model("gate"), fit, test=test, edges="m0->a1.h2<v>", controls=1, **TEXT)
    table = found.to_frame().set_index("gate")
    assert table["confirmed"].to_dict() == {planted.GATE: False, planted.DECOY_GATE: True}
    assert table.loc[planted.GATE, ["fit", "rate"]].tolist() == [1, -1]
    assert table.loc[planted.DECOY_GATE, "effect"] == pytest.approx(0, abs=1e-9)
    assert table.loc[planted.GATE, "effect"] == pytest.approx(found.setting["effect"][1], rel=0.01)


def test_a_planted_share_runs_along_the_mean():
    found = trace_gates(planted.model(), planted.pairs(), edges=planted.EDGE, controls=20, **TEXT)
    shares = found.parts.pivot(index="part", columns="side", values="share")
    for part, share in {"along": 0.25, "patched": 0.25, "across": 0.75, "rest patched": 0.75}.items():
        assert shares.loc[part].tolist() == pytest.approx([share] * 3, abs=1e-4)
    # A random direction of a linear model carries 1 / width of the effect, on average.
    assert (
        found.estimates["random patched"].low
        < 1 / planted.WIDTH
        < found.estimates["random patched"].high
        < 0.2
    )
    null = found.nulls.iloc[0]
    assert null["energy"] < 0.1
    assert null["p"] < 0.1
    assert null["sized_p"] < 0.05
    assert found.table.empty
    assert "No gate crosses" in found._repr_html_()


@pytest.mark.parametrize("family", ["gpt2", "phi", "opt", "gemma2"])
def test_crossings_and_setting_match_the_models_hooks(family):
    model = tiny.model(family)
    found = trace_gates(model, FIT, test=TEST, edges="m1->logits", n_gates=24, controls=1, steps=12, **TEXT)
    sites, table = [f"blocks.{layer}.mlp.hook_pre" for layer in range(2)], found.to_frame()

    def plain(pair):
        clean, other = (
            model.bridge.run_with_cache(torch.tensor([x]))[1] for x in (pair.clean, pair.corrupted)
        )
        clean = torch.stack([clean[site][0] for site in sites])
        other = torch.stack([other[site][0, pair.counterparts()] for site in sites])
        return ((clean > 0).sum(1) - (other > 0).sum(1)).sign().numpy(), other

    fitted = np.mean([plain(pair)[0] for pair in encode_pairs(model, FIT).rows], 0)
    assert sorted(table["fit"]) == pytest.approx(np.sort(np.abs(fitted).ravel())[-24:])
    chosen = torch.zeros(fitted.shape, dtype=torch.bool)
    chosen[table["layer"].tolist(), table["gate"].tolist()] = True
    crossings, falls = [], []
    for pair in encode_pairs(model, TEST).rows:
        crossed, other = plain(pair)
        crossings.append((crossed * np.sign(fitted))[table["layer"], table["gate"]])
        hooks = [
            (site, lambda x, hook, mask=mask, new=new: torch.where(mask, new, x))
            for site, mask, new in zip(sites, chosen, other, strict=True)
        ]
        ids = torch.tensor([pair.clean])
        change = (model(ids) - model.bridge.run_with_hooks(ids, fwd_hooks=hooks))[0, -1]
        falls.append(float(change[pair.answer[0]] - change[pair.wrong[0]]))
    assert table["rate"].to_numpy() == pytest.approx(np.mean(crossings, 0))
    assert table["rate"].any()
    assert abs(np.mean(falls)) > 1e-3
    assert found.setting.set_index("part")["effect"]["set"] == pytest.approx(np.mean(falls), abs=1e-5)
    assert table["effect"].sum() == pytest.approx(np.mean(falls), abs=0.03 * table["effect"].abs().sum())


@pytest.mark.parametrize(("family", "edge"), [("gpt2", "a0.h1->m1"), ("qwen3", "m0->a1.h3<k>")])
def test_the_patch_along_the_mean_matches_a_plain_run(family, edge):
    model, source = tiny.model(family), edge.split("->")[0]
    found = trace_gates(model, FIT, test=TEST, edges=edge, controls=1, steps=6, **TEXT)
    gates = wb.decompose_gates(model, planted.TEXTS, layers=1, skip=2, sample_tokens=0)
    mean, falls = torch.tensor(gates.direction(1)).float(), []
    for pair in encode_pairs(model, TEST).rows:
        own, other = plain_run(model, pair.clean)[1][source], counterfactual(model, pair)[source]
        part = ((other - own) @ mean)[..., None] * mean
        values = [plain_metric(model, pair, {edge: 1}, {source: x}) for x in (own, other, own + part)]
        falls.append(values[0] - np.array(values[1:]))
    parts, wanted = found.parts.set_index("part")["effect"], np.mean(falls, 0)
    assert np.abs(wanted).min() > 1e-4
    assert parts[["whole", "patched"]].to_numpy() == pytest.approx(wanted, abs=1e-5)
    assert parts["along"] + parts["across"] == pytest.approx(parts["whole"], rel=0.01)


def test_the_logits_direction_is_the_mean_of_the_final_stream():
    model, site = tiny.model("neox"), "blocks.1.hook_resid_post"
    found = mean_directions(model, tokenize_corpus(model, planted.TEXTS), {2}, 2)[2]
    wanted = wb.cache(model, planted.TEXTS, sites=[site], skip=2)[site].mean(0)
    torch.testing.assert_close(found, wanted / wanted.norm())


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_other_precisions_agree(dtype):
    options = {"test": TEST, "edges": "a0.h1->m1", "controls": 1, "metric": "kl", **TEXT}
    found, wanted = (
        trace_gates(model, FIT, **options).parts["effect"][0]
        for model in (tiny.model("gpt2", dtype), tiny.model("gpt2"))
    )
    assert wanted > 0
    assert found == pytest.approx(wanted, rel=0.05 if dtype == "float16" else 1e-2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_gates": 13, "layers": 0}, "at most 12"),
        ({"layers": [2]}, "layers must be"),
        ({"skip": 40}, "lower skip"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        trace_gates(planted.model(), FIT, edges=planted.EDGE, **TEXT | options)
