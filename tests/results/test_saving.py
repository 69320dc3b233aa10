import dataclasses
import errno
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from workbench.edges.graph import Graph
from workbench.edges.results.circuit import Circuit
from workbench.results.records import read_record, write_record


def circuit(edges=(0, 5), **provenance):
    return Circuit(provenance=provenance, graph=Graph(1, 1, False, 4), edges=np.array(edges))


def unchecked(data):
    return json.dumps(
        {key: value for key, value in json.loads(data).items() if key != "result_sha256"}
    ).encode()


LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text()
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.sampled_from(["$", "a", 1]), inner),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(VALUES)
def test_any_value_round_trips(tmp_path_factory, value):
    folder = tmp_path_factory.mktemp("record")
    write_record(circuit(value=value), folder)
    assert repr(read_record(folder, {"circuit": Circuit, "graph": Graph}.get).provenance["value"]) == repr(
        value
    )


def test_results_are_immutable():
    with pytest.raises(dataclasses.FrozenInstanceError):
        circuit().edges = None
    with pytest.raises(ValueError, match="read-only"):
        circuit().edges[0] = 1


def test_nothing_is_overwritten_unasked_and_a_users_files_survive(tmp_path):
    out = circuit().save(tmp_path / "deep" / "run")
    (out / "notes.txt").write_text("mine")
    with pytest.raises(wb.WorkbenchError, match="already holds a result"):
        circuit([1]).save(out)
    assert len(wb.load_result(out)) == 2
    circuit([1]).save(out, overwrite=True)
    assert (len(wb.load_result(out)), (out / "notes.txt").read_text()) == (1, "mine")
    for target, message in (
        (tmp_path / "deep", "not a result"),
        (out / "notes.txt", "is a file"),
        (out / "notes.txt" / "x", "not a writable folder"),
    ):
        with pytest.raises(wb.WorkbenchError, match=message):
            circuit().save(target, overwrite=True)


@pytest.mark.parametrize(
    ("failure", "seen"),
    [(OSError(errno.ENOSPC, "No space left"), wb.WorkbenchError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failed_save_leaves_the_old_result_and_nothing_else(tmp_path, monkeypatch, failure, seen):
    circuit().save(tmp_path / "run")

    def fail(*_, **__):
        raise failure

    monkeypatch.setattr(Path, "write_text", fail)
    for name in ("run", "new"):
        with pytest.raises(seen):
            circuit([1]).save(tmp_path / name, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    assert len(wb.load_result(tmp_path / "run")) == 2


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("result.json", lambda data: data[:50], "damaged or cut short"),
        ("arrays.safetensors", lambda data: data[:-1] + b"\x01", "arrays.safetensors is damaged"),
        ("result.json", lambda data: json.dumps(json.loads(data) | {"version": 2}).encode(), "Upgrade"),
        ("result.json", lambda data: data.replace(b'"width": 4', b'"width": 5'), "checksum does not match"),
        (
            "result.json",
            lambda data: unchecked(data).replace(b'"circuit"', b'"os:system"'),
            "no result of kind",
        ),
        ("result.json", lambda data: unchecked(data).replace(b'"notes"', b'"more"'), "newer release"),
    ],
)
def test_a_damaged_or_newer_result_is_explained(tmp_path, name, damage, message):
    path = circuit().save(tmp_path / "run") / name
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.load_result(tmp_path / "run")


@pytest.mark.parametrize(
    "folder",
    sorted((Path(__file__).parents[1] / "fixtures" / "result-v1").iterdir()),
    ids=lambda path: path.name,
)
def test_results_saved_in_version_1_open_whole(folder):
    result = wb.load_result(folder)
    assert result.kind == folder.name
    assert (
        result.to_frame().head(3).to_csv(index=False, float_format="%.5g", lineterminator="\n")
        == (folder / "head.csv").read_text()
    )
    assert "<img" in result._repr_html_()


def test_whatever_was_saved_opens(tmp_path, monkeypatch):
    monkeypatch.setattr("workbench.results.records.MAX_MANIFEST_BYTES", 1000)
    folder = circuit(text="a" * 2000).save(tmp_path / "large")
    assert wb.load_result(folder).provenance["text"] == "a" * 2000
