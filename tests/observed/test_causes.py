"""Causal graphs of planted tables, and of atoms with their check by ablation."""

import sys

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from tests import tiny
from tests.analyses import PROMPTS, dictionary

pytestmark = pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")


def planted(rows=2000):
    """Z1 -> Z3 <- Z2, Z3 -> y, and a hidden U -> y and U -> Z4 <- Z5."""
    z1, z2, z5, hidden, *noise = np.random.default_rng(0).normal(size=(7, rows))
    z3 = z1 + z2 + noise[0]
    return pd.DataFrame(
        {"y": z3 + hidden + noise[1], "Z1": z1, "Z2": z2, "Z3": z3, "Z4": hidden + z5 + noise[2], "Z5": z5}
    )


def verdicts(table, **options):
    return (
        wb.causal_graph(table, outcome="y", draws=5, **options)
        .to_frame()
        .set_index("feature")["verdict"]
        .to_dict()
    )


def test_the_planted_cause_and_the_confounded_feature_are_told_apart(capsys, tmp_path):
    found = wb.causal_graph(planted(), outcome="y", draws=40)
    table = found.to_frame().set_index("feature")
    assert table["verdict"].tolist() == ["none", "none", "cause", "confounded", "none"]
    assert (table["frequency"] > 0.6).all()
    assert (table["cause"]["Z3"], table["confounded"]["Z4"]) == tuple(table["frequency"][["Z3", "Z4"]])
    np.testing.assert_allclose(table[["cause", "possible_cause", "confounded", "none"]].sum(axis=1), 1)
    assert ("Z5", "Z4", "circle", "arrow") in {
        (b, a, d, c) for a, b, c, d in found.edges.itertuples(index=False)
    }
    assert (found.shuffled.value < 0.05, capsys.readouterr().out) == (True, "")
    assert "1 to be a cause" in (found.save(tmp_path / "graph") / "report.html").read_text()


def test_a_lone_link_is_only_possible_and_a_child_of_the_outcome_is_never_a_cause():
    assert verdicts(planted()[["Z3", "y"]]) == {"Z3": "possible cause"}
    as_if = planted()[["Z1", "Z2", "Z3", "y"]].rename(columns={"Z3": "y", "y": "child"})
    assert verdicts(as_if) == {"Z1": "possible cause", "Z2": "possible cause", "child": "confounded"}


def test_columns_of_a_few_values_get_a_test_of_counts():
    rng = np.random.default_rng(1)
    colour, other = rng.choice(["red", "green", "blue"], (2, 900))
    table = {"colour": colour, "other": other, "y": (colour == "green") ^ (rng.random(900) < 0.1)}
    assert verdicts(table) == {
        "colour": "possible cause",
        "other": "none",
    }  # a correlation of codes would be 0


def test_a_file_reads_like_its_table(tmp_path):
    planted(600).round(4).to_csv(tmp_path / "a.csv", sep=";", decimal=",", index=False, encoding="utf-8-sig")
    assert list(verdicts(tmp_path / "a.csv").values()) == list(verdicts(planted(600).round(4)).values())


def test_atoms_are_ablated_on_the_prompts_of_the_graph():
    model = tiny.model()
    chosen = wb.causal_graph(PROMPTS, model=model, dictionary=dictionary(), n_atoms=3, draws=5)
    atoms = chosen.provenance["options"]["atoms"]
    found = wb.causal_graph(PROMPTS, model=model, dictionary=dictionary(), atoms=atoms, draws=5)
    assert (chosen.provenance["options"]["rows"], found.provenance["options"]["rows"]) == (72, 96)
    table = found.to_frame()
    np.testing.assert_allclose(
        table["effect"],
        wb.ablate_atoms(model, dictionary(), PROMPTS, atoms=atoms, controls=1).table["effect"],
        atol=1e-5,
    )
    acts = (table["effect_low"] > table["control"]) | (table["effect_high"] < -table["control"])
    assert (table["confirmed"] == (acts == table["verdict"].str.endswith("cause"))).all()
    assert f"confirms {table['confirmed'].sum()} of the 3" in found.summary()


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (planted().assign(Z1=2.0), "'Z1' is constant"),
        (planted().assign(y="yes"), "'y' is constant"),
        (planted().mask(lambda x: x > 6), "missing or infinite values, the first at row"),
        (planted(30), "too few rows"),
        (planted().assign(copy=lambda x: x["Z1"] - x["Z2"]), "'copy' is a linear function"),
        (planted().assign(name=lambda x: "n" + x.index.astype(str)), "'name' has text"),
        (
            {"male": planted()["Z1"] > 0, "female": planted()["Z1"] <= 0, "y": planted()["y"] > 0},
            "'female' is a linear",
        ),
        (planted().assign(y=lambda x: x[["Z1", "Z2", "Z5"]].to_numpy().argmax(1)), "'y' has text or classes"),
        (planted(100).rank() // 13, "up to 8 values take 2,560"),
        (
            planted().assign(Z2=lambda x: x["Z2"].astype(object).mask(x.index == 299, "oops")),
            "Row 300: 'oops'",
        ),
        (planted().drop(columns="y"), "no column 'y'"),
        (pd.DataFrame(np.ones((9, 400))).assign(y=1), "400 features are over the limit of 12"),
    ],
)
def test_a_table_that_cannot_work_is_refused_by_name(table, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        verdicts(table)


def test_the_extra_is_named_where_it_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "causallearn.search.ConstraintBased.FCI", None)
    with pytest.raises(wb.WorkbenchError, match=r"\[causal\]"):
        verdicts(planted())
