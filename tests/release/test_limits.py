"""The reference has every limit, and input past one is refused before it is worked on."""

import gzip
import itertools

import pytest

import workbench as wb
from docs import api
from tests import tiny
from tests.results.test_saving import circuit
from workbench.inputs import labelled, words
from workbench.inputs.labelled import read_acceptability
from workbench.results import records


def test_the_reference_lists_every_limit():
    modules = api._all_modules()
    defined = {(name, value) for each in modules for name, value in vars(each).items() if name[:4] == "MAX_"}
    assert {(name, getattr(module, name)) for _, module, name in (*api.LIMITS, *api.CAPS)} == defined
    assert f"| Entries of such a list | {words.MAX_ENTRIES:,} |" in api.PAGE.read_text("utf-8")


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("pairs.csv", wb.read_pairs),
        ("words.txt", words.read_words),
        ("task.txt", wb.bias_task),
        ("circuit.json", wb.read_mib),
        ("result.json", wb.load_result),
        ("store.json", lambda path: wb.open_store(path.parent)),
    ],
)
def test_a_huge_file_is_refused(tmp_path, name, read):
    with (tmp_path / name).open("wb") as file:
        file.truncate(2**30)  # a hole, which takes no room on the disk
    with pytest.raises(wb.WorkbenchError, match="over the limit"):
        read(tmp_path / name)


def test_a_small_archive_of_one_endless_line_is_refused(tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"a" * 2**20) * 5000)
    with pytest.raises(wb.WorkbenchError, match="over the limit"):
        list(wb.read_corpus(tmp_path / "a.txt.gz"))


@pytest.mark.parametrize("depth", [101, 100_000])
@pytest.mark.parametrize("read", [wb.read_pairs, lambda path: list(wb.read_corpus(path, column="clean"))])
def test_deep_nesting_is_refused(tmp_path, read, depth):
    def write(levels):
        note = "[" * (levels - 1) + "]" * (levels - 1)
        (tmp_path / "a.jsonl").write_text(f'{{"clean": "a", "corrupted": "b", "note": {note}}}\n' * 2)
        return tmp_path / "a.jsonl"

    assert len(read(write(100))) == 2
    with pytest.raises(wb.WorkbenchError, match="line 1 is nested too deeply: the limit is 100"):
        read(write(depth))


def test_a_result_that_holds_itself_is_not_saved(tmp_path):
    loop = []
    loop.append(loop)
    with pytest.raises(wb.WorkbenchError, match="nested too deeply"):
        records.write_record(circuit(loop=loop), tmp_path)


def test_rows_that_each_bring_a_column_of_their_own_are_refused():
    with pytest.raises(wb.WorkbenchError, match="cells"):
        wb.read_pairs([{"clean": "a", "corrupted": "b", f"note {n}": n} for n in range(5000)])


def test_an_endless_labelled_set_is_refused(monkeypatch):
    monkeypatch.setattr(labelled, "MAX_ROWS", 100)
    rows = itertools.repeat({"sentence": "A.", "label": 1})
    with pytest.raises(wb.WorkbenchError, match="over the limit"):
        labelled.read_splits(rows, read_acceptability, ("test",), 0)


def test_a_prompt_past_the_context_is_refused_and_a_huge_one_is_not_even_tokenized(monkeypatch):
    model = tiny.fresh_model()
    with pytest.raises(wb.WorkbenchError, match=r"row 1.* 65 tokens, over the model's limit of 64"):
        wb.attribute(model, [(" the" * 64, " a" * 64, " she", " he")])
    monkeypatch.setattr(type(model.tokenizer), "encode", None)
    with pytest.raises(wb.WorkbenchError, match="far over the model's limit"):
        model.encode("word " * 10**6)
