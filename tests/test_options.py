"""The records of options, and the signatures that they are built from."""

import inspect
from dataclasses import fields

import pytest

import workbench as wb
from tests import tiny
from tests.analyses import PAIRS, TEXTS
from workbench.edges.engine import setup
from workbench.options import PairOptions, SearchOptions, TrainOptions
from workbench.pipelines import validation

pytestmark = pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")


def test_a_record_takes_its_own_arguments_and_gives_them_back_flat():
    options = SearchOptions.of({"model": "m", "unequal": "drop", "steps": 3, "edges": 5}, n_edges=5)
    assert options == SearchOptions(encoding=PairOptions(unequal="drop"), steps=3, n_edges=5)
    flat = options.keywords(wb.find_circuit)
    assert (flat["unequal"], flat["n_edges"], "per_pair" in flat) == ("drop", 5, False)
    assert SearchOptions.of(flat) == options


def test_every_analysis_of_pairs_has_every_option_of_pairs():
    """A record gives its default for a keyword that a signature lacks, so one left out would go unseen."""
    takers = [name for name in validation.FUNCTIONS if "pairs" in validation.options_of(name)]
    wanted = [field.name for field in fields(PairOptions)]
    lacking = {
        (name, option) for name in takers for option in wanted if option not in validation.options_of(name)
    }
    assert len(takers) > 10
    assert lacking == {("study_sae", "unequal")}


def test_training_takes_every_option_of_its_record():
    parameters = inspect.signature(wb.train_sae).parameters
    assert {name: parameters[name].default for name in vars(TrainOptions())} == vars(TrainOptions())


def test_a_search_encodes_its_pairs_once_and_ranks_as_attribute_does(monkeypatch):
    model, calls, encode = tiny.model(), [], setup.encode_pairs
    alone = wb.attribute(model, PAIRS[:3], steps=2, replacement="mean", bos=False)
    monkeypatch.setattr(
        setup, "encode_pairs", lambda *given, **how: calls.append(how) or encode(*given, **how)
    )
    found = wb.find_circuit(
        model, PAIRS[:3], test=PAIRS[3:], steps=2, replacement="mean", bos=False, n_edges=9
    )
    assert len(calls) == 2  # the pairs, and the test
    assert found.scores.provenance == alone.provenance
    assert found.scores.score.tolist() == alone.score.tolist()


def test_a_scan_refuses_an_unknown_option_before_any_model_loads():
    with pytest.raises(wb.WorkbenchError, match="Did you mean 'edit_layers'"):
        wb.scan_gates(["nowhere"], TEXTS, edit_layer=1)
