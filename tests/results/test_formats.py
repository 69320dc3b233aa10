"""Every stored format has a fixture that opens, and damage to one is refused or does no harm."""

import json
import re
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import workbench as wb
from tests import tiny
from tests.inputs.test_fuzzing import quick
from tests.results.test_saving import circuit
from tests.sae.test_formats import ROWS, RUN
from workbench.pipelines.cache import StepCache
from workbench.registry import KINDS
from workbench.result import Result
from workbench.results.records import _encode, write_record
from workbench.runtime.checkpoints import seal, unseal

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
RESULTS = sorted(path.parent for path in FIXTURES.rglob("result.json"))
PINN = {"steps": 2, "width": 4, "depth": 2}
GATE_ROWS = [[0, 7, 300, 12, 45, 99], [0, 31, 8, 77, 200, 5]]


def stored(record):
    """Everything that a record holds, in a form that `==` compares exactly."""
    found = {}
    body = _encode(record, found, "")
    return json.dumps(body), {name: (x.dtype, x.shape, x.tobytes()) for name, x in found.items()}


def test_every_kind_has_a_fixture():
    texts = [(folder / "result.json").read_text("utf-8") for folder in RESULTS]
    covered = {kind for text in texts for kind in re.findall(r'"\$": "record",\s*"kind": "([^"]+)"', text)}
    assert len(KINDS) > 30
    assert KINDS.keys() - covered == set()


@pytest.mark.parametrize("folder", RESULTS, ids=lambda folder: folder.relative_to(FIXTURES).as_posix())
def test_every_fixture_opens_and_saves_again_unchanged(folder, tmp_path):
    result = wb.load_result(folder)
    if isinstance(result, Result):
        assert result.summary()
        assert len(result.to_frame())
    write_record(result, tmp_path)
    assert stored(wb.load_result(tmp_path)) == stored(result)


def test_the_mib_fixture_opens():
    scores, found = wb.read_mib(FIXTURES / "mib" / "circuit.json")
    assert (list(found), scores["input->m0"], len(scores)) == (["input->m0", "m0->logits"], 0.5, 8)


def test_the_sealed_fixture_of_edge_checkpoints_and_the_damage_cache_opens():
    assert open_sealed(FIXTURES / "sealed-v3") == {"counts": (np.float64, [[0, 1, 2], [3, 4, 5]])}
    with pytest.raises(wb.WorkbenchError, match="computed again"):
        open_sealed(FIXTURES / "sealed-v1")


def test_the_step_cache_fixture_opens():
    cache = StepCache(FIXTURES / "step-cache-v1")
    assert cache.find("sample").form == "value"
    assert cache.load("sample") == {"n": 3, "words": ("nurse", "pilot")}


@quick(60)
@given(
    arrays.arrays(
        st.sampled_from(["?", "i1", "i8", "u4", "f2", "f4", "f8", "U3"]),
        arrays.array_shapes(min_dims=0, min_side=0, max_side=3),
    )
)
def test_any_array_and_table_round_trips(tmp_path_factory, array):
    folder, table = tmp_path_factory.mktemp("array"), pd.DataFrame({"$": array.ravel(), 7: "text"})
    write_record(circuit(array=array.T, table=table), folder)
    found = wb.load_result(folder).provenance
    assert found["array"].shape == array.T.shape
    assert found["array"].dtype == (object if array.dtype.kind == "U" else array.dtype)
    np.testing.assert_array_equal(found["array"], array.T)
    pd.testing.assert_frame_equal(found["table"], table, check_dtype=bool(len(table)))


def open_result(folder):
    return stored(wb.load_result(folder))


def open_store(folder):
    store = wb.open_store(folder)
    return [store[site].tolist() for site in store.sites], store.index().to_csv(), store.provenance


def resume(folder):
    return wb.train_sae(ROWS, checkpoint=folder, **RUN).directions.tolist()


def open_pinn(folder):
    pinn = wb.train_pinn("convection-1", **PINN, cache=folder)
    return [weight.tolist() for weight in pinn.network.parameters()]


def open_gates(folder):
    return wb.decompose_gates(
        tiny.model(), GATE_ROWS, skip=2, sample_tokens=0, checkpoint=folder
    ).means.tolist()


def open_sealed(folder):
    if (found := unseal((folder / "sealed.safetensors").read_bytes())) is None:
        raise wb.WorkbenchError("It would be computed again.")
    return {name: (array.dtype, array.tolist()) for name, array in found.items()}


def new_sealed(folder):
    (folder / "sealed.safetensors").write_bytes(seal({"counts": np.arange(6.0).reshape(2, 3)}))


def new_result(folder):
    write_record(wb.load_result(FIXTURES / "result-v1" / "checked-circuit"), folder)


def new_store(folder):
    wb.open_store(FIXTURES / "store-v1").save(folder)


# What writes each file today, and what opens it.
FILES = {
    "result.json": (new_result, open_result),
    "arrays.safetensors": (new_result, open_result),
    "store.json": (new_store, open_store),
    "shard-000000.safetensors": (new_store, open_store),
    "training.safetensors": (resume, resume),
    "gates.safetensors": (open_gates, open_gates),
    "convection-*.safetensors": (open_pinn, open_pinn),
    "sealed.safetensors": (new_sealed, open_sealed),
}


@pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")
@pytest.mark.parametrize("name", FILES)
def test_a_cut_or_a_changed_byte_is_refused_or_changes_nothing(name, tmp_path):
    (write, read), original = FILES[name], tmp_path / "original"
    original.mkdir()
    write(original)
    (path,) = original.glob(name)
    data, expected = path.read_bytes(), read(shutil.copytree(original, tmp_path / "whole"))
    refused = []

    @quick(80)
    @given(st.integers(0, 2**32), st.none() | st.integers(0, 7))
    def check(seed, bit):
        at = int(np.random.default_rng(seed).integers(len(data)))
        copy = shutil.copytree(original, tmp_path / "copy", dirs_exist_ok=True)
        end = b"" if bit is None else bytes([data[at] ^ 1 << bit]) + data[at + 1 :]
        (copy / path.name).write_bytes(data[:at] + end)
        refused.append(True)
        with suppress(wb.WorkbenchError):
            assert read(copy) == expected
            refused[-1] = False

    check()
    assert sum(refused) > len(refused) / 2


def test_other_line_ends_and_indentation_do_no_harm(tmp_path):
    path = circuit(note="é").save(tmp_path / "run") / "result.json"
    text = json.dumps(json.loads(path.read_bytes()), indent=4, ensure_ascii=False)
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert stored(wb.load_result(path)) == stored(circuit(note="é"))
