"""What results declare of their tables, and what comparing and sweeping make of it."""

from dataclasses import fields, replace
from fnmatch import fnmatchcase
from pathlib import Path

import pandas as pd
import pytest

import workbench as wb
from tests import tiny
from tests.analyses import ANALYSES, EDGES, PAIRS, SUBJECTS, TEXT, TEXTS, scores
from workbench.pipelines.results import headline, measures
from workbench.result import Columns, Result, result
from workbench.results.intervals import Estimate
from workbench.results.records import Record

pytestmark = pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")

ROOT = Path(__file__).parents[2]


def without_head(model):
    return wb.zero_ablate(model, "a0.h1")


# Between them, these and the saved results have every column that an option adds.


def gates_under_an_edit(model):
    with wb.zero_ablate(model, "blocks.1.mlp.hook_pre", units=[0]):
        return ANALYSES["decompose_gates"](model)


CALLS = [
    *ANALYSES.values(),
    gates_under_an_edit,
    wb.conformance,
    lambda m: wb.breakdown(
        m, PAIRS[:2], by="span", template="The {who} said that", method="eap", edges=EDGES
    ),
    lambda m: wb.probe_gates(m, TEXTS, skip=2, edit_layers=[1], twin=False, against=TEXT[12:24]),
    lambda m: wb.representation_shift(m, without_head, SUBJECTS, control=without_head),
    lambda m: wb.verify_top(m, PAIRS[:4], scores(), k=3, random_groups=2, test=PAIRS[4:8]),
]


def tables(value, owner=None, name=None):
    """Each table with the result that it lies in, and its name there."""
    if isinstance(value, pd.DataFrame):
        yield owner, name, value
    elif isinstance(value, Result):
        if value._schema:
            yield value, value._schema[0].name, value.to_frame()
        yield from tables(value._measured(), value)
    elif isinstance(value, Record):
        yield from tables({field.name: getattr(value, field.name) for field in fields(value)}, owner)
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from tables(item, owner, key)


def faults(results):
    found, seen = set(), {}
    for owner, name, table in tables(results):
        if owner is None or owner.kind == "run":
            continue
        seen.setdefault(type(owner), {}).setdefault(name, set()).update(table)
        missing = (owner._declared(name) or Columns(name)).undeclared(table)
        found |= {f"{owner.kind} does not declare {name}.{column}" for column in missing}
    for kind, present in seen.items():
        for each in kind._schema:
            found |= {
                f"{kind.kind} has no {each.name}.{pattern}"
                for pattern in f"{each.keys} {each.main} {each.measures} {each.unjudged}".split()
                if not any(fnmatchcase(column, pattern) for column in present.get(each.name, ()))
            }
    return sorted(found), set(seen)


def descendants(kind):
    return {each for child in kind.__subclasses__() for each in (child, *descendants(child))}


def saved():
    folders = (ROOT / "circuits", ROOT / "tests" / "fixtures")
    return [wb.load_result(path) for folder in folders for path in folder.rglob("result.json")]


def test_every_kind_declares_the_columns_that_it_has():
    made = [found for call in CALLS if isinstance(found := call(tiny.model()), Result)]
    evaluation = next(found for found in made if found.kind == "sae-evaluation")
    study = next(found for found in made if found.kind == "sae-study")
    trained_on = replace(study, evaluation=replace(evaluation, held_out=False))
    found, kinds = faults([*saved(), *made, trained_on])
    assert found == []
    ours = {kind for kind in descendants(Result) if kind.__module__.startswith("workbench.")}
    assert {kind.kind for kind in ours - kinds} == {"run"}


@result("doses", "Doses")
class Doses(Result):
    table: pd.DataFrame

    _schema = (Columns("table", keys="dose drug", main="fall", measures="step", unjudged="took"),)

    def plot(self):
        raise NotImplementedError

    def _lines(self):
        return []


TABLE = pd.DataFrame(
    {
        "high": [3.0, 6.0],
        "dose": [0.5, 1.0],
        "drug": ["a 1.5", "b 20%"],
        "step": [7, 8],
        "low": [1.0, 4.0],
        "remark": ["so", "so"],
        "took": [0.1, 0.2],
        "fall": [2.0, 5.0],
    }
)


def doses(table=TABLE):
    return Doses(provenance={}, table=table)


def differing(table):
    found = wb.compare(doses(), doses(table)).to_frame()
    return list(found.figure[~found.agrees])


def test_a_wrong_declaration_is_found():
    assert faults([doses()])[0] == []
    assert faults([doses(TABLE.rename(columns={"step": "rank"}))])[0] == [
        "doses does not declare table.rank",
        "doses has no table.step",
    ]


def test_only_the_declaration_says_what_a_column_is():
    assert dict(headline(doses(), "x")) == {
        "x.step (dose 0.5, a 1.5)": 7,
        "x.fall (dose 0.5, a 1.5)": Estimate(2, 1, 3),
        "x.step (dose 1.0, b 20%)": 8,
        "x.fall (dose 1.0, b 20%)": Estimate(5, 4, 6),
    }
    assert differing(TABLE[::-1].assign(remark="other words", took=9.0)) == []
    assert differing(TABLE.assign(step=[7, 9])) == ["table.step"]
    assert differing(TABLE.assign(drug=["a 1.5", "b 30%"])) == ["table.rows"]
    assert differing(TABLE.assign(forgotten=1.0)) == ["table.forgotten"]


def test_the_main_table_is_a_copy():
    found = doses(TABLE.copy())
    frame = found.to_frame()
    frame.loc[0, "fall"] = 0
    assert found.to_frame().equals(TABLE)


def test_a_plain_table_is_named_by_its_text_and_its_index():
    table = pd.DataFrame({"layer": [3, 4], "part": ["a", "b"], "size": [0.5, 0.25], "seconds": 1.0})
    assert list(dict(measures(table))) == ["rows", "layer", "size"]
    assert dict(headline(table.set_index("layer"))) == {"size (a, layer 3)": 0.5, "size (b, layer 4)": 0.25}


def test_an_estimate_goes_into_a_row_and_back():
    found = Estimate(2, 1, 4)
    row = found.cells("fall", "") | Estimate(7, 6, 9).cells("lead")
    assert row == {"fall": 2, "low": 1, "high": 4, "lead": 7, "lead_low": 6, "lead_high": 9}
    assert Estimate.from_row(pd.Series(row), "fall", "") == found
    with pytest.raises(KeyError, match="fall_low"):  # and not whichever interval lies near
        Estimate.from_row(row, "fall")


def test_doses_saved_without_the_strongest_draw_are_put_into_words():
    old = wb.load_result(ROOT / "tests/fixtures/sae-study-v1").doses
    assert "random_strongest" not in old.to_frame()
    assert old.summary().splitlines()[1].endswith("on average.")
