"""Every reader gives back what was written, and answers any damage with a WorkbenchError or a reading."""

import csv
import gzip
import io
import json
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from workbench.inputs.labelled import (
    DEV_FIRST,
    read_acceptability,
    read_all_pairs,
    read_entities,
    read_minimal_pairs,
    read_splits,
)
from workbench.inputs.sources import HubDataset, hub_dataset
from workbench.inputs.words import read_templates, read_words

pytestmark = pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")
ROOT = Path(__file__).parents[2]
PAIRS = pd.DataFrame(
    {"clean": ["The café, then", 'A "b"'], "corrupted": ["The bar", "A c"], "answer": " x", "wrong": " y"}
)
TEXTS = pd.DataFrame({"id": [1, 2, 3], "text": ["One, two.", 'He said "é".', "Three\nlines\nhere."]})


def quick(examples):
    return settings(derandomize=True, deadline=None, database=None, max_examples=examples)


def documents(path):
    return [document for _, document in wb.read_corpus(path)]


def labelled(reader):
    return lambda path: reader(path, path.name).examples


def lines(frame):
    return frame.to_json(orient="records", lines=True)


SAMPLES = {
    "pairs.csv": (wb.read_pairs, PAIRS.to_csv(index=False)),
    "pairs.tsv": (wb.read_pairs, PAIRS.to_csv(sep="\t").encode("utf-16")),
    "pairs.json": (wb.read_pairs, PAIRS.to_json()),
    "pairs.jsonl": (wb.read_pairs, lines(PAIRS.assign(answer=[[1, 2], [3]], wrong=4, group="a"))),
    "corpus.txt": (documents, "One.\n\nTwo é.\n"),
    "corpus.csv": (documents, TEXTS.to_csv()),
    "corpus.json": (documents, TEXTS.to_json(orient="records", indent=1)),
    "corpus.jsonl": (documents, lines(TEXTS)),
    "ids.jsonl": (documents, '{"input_ids": [1, 2], "attention_mask": [1, 0]}\n' * 2),
    "corpus.jsonl.gz": (documents, gzip.compress(lines(TEXTS).encode(), mtime=0)),
    "corpus.parquet": (documents, TEXTS.to_parquet()),
    "words.csv": (read_words, "word,note\nnurse,a\npolice_officer,b\n"),
    "templates.txt": (read_templates, 'The {word} said\n"Well, the {job} was"\n'),
    "cola.tsv": (labelled(read_acceptability), "a\t1\t\tFine.\nb\t0\t*\tOdd, this.\n"),
    "blimp.jsonl": (labelled(read_minimal_pairs), '{"sentence_good": "A.", "sentence_bad": "B."}\n' * 2),
    "ner.conll": (labelled(read_entities), "Anna\tB-person\nleft\tO\n\nOslo\tB-location\n"),
    "ner.jsonl": (labelled(read_entities), '{"tokens": ["Anna", "left"], "tags": ["B-person", "O"]}\n' * 2),
    "task.txt": (wb.bias_task, (ROOT / "data" / "age.txt").read_bytes()),
    "circuit.json": (wb.read_mib, (ROOT / "tests" / "fixtures" / "mib" / "circuit.json").read_bytes()),
}
PIECES = [
    b"",
    b"\0",
    b"\xff",
    b"\r",
    b"\n",
    b"\t",
    b'"',
    b",",
    b"[",
    b"{}",
    b"[]",
    b"null",
    b"9" * 400,
    b"\\ud800",
]
EDITS = st.lists(
    st.tuples(st.integers(0, 10_000), st.integers(0, 6), st.sampled_from(PIECES) | st.binary(max_size=2)),
    min_size=1,
    max_size=3,
)
JSON_VALUES = [None, True, -1, 0.5, 10**400, float("nan"), "", "x", "\ud800", [], [[]], [None], {}, {"a": {}}]


def sample(name):
    reader, data = SAMPLES[name]
    return reader, data if isinstance(data, bytes) else data.encode()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("readers")


def read(folder, name, data):
    """The reading, or None for a refusal. Any other exception fails the test."""
    (folder / name).write_bytes(data)
    with suppress(wb.WorkbenchError):
        return SAMPLES[name][0](folder / name)


@pytest.mark.parametrize("name", SAMPLES)
@quick(60)
@given(EDITS)
def test_no_damage_gives_a_traceback(folder, name, edits):
    data = sample(name)[1]
    for place, length, piece in edits:
        at = place % (len(data) + 1)
        data = data[:at] + piece + data[at + length :]
    read(folder, name, data)


def places_in(value):
    for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
        yield value, key
        yield from places_in(value[key])


@pytest.mark.parametrize("name", [name for name in SAMPLES if name.endswith((".json", ".jsonl"))])
def test_no_value_of_the_wrong_type_gives_a_traceback(folder, name):
    data = sample(name)[1]
    values = [json.loads(part) for part in (data.splitlines() if name.endswith("l") else [data])]
    for holder, key in list(places_in(values)):
        right = holder[key]
        for holder[key] in JSON_VALUES:
            read(folder, name, "\n".join(map(json.dumps, values)).encode())
        holder[key] = right


@pytest.mark.parametrize("name", SAMPLES)
def test_a_file_cut_short_is_refused_or_gives_the_rows_that_are_left(folder, name):
    """Only plain text can hide a cut, and then only within its last row."""
    data = sample(name)[1]
    whole = read(folder, name, data)
    assert whole is not None
    for size in range(0, len(data), 1 + len(data) // 150):
        found = read(folder, name, data[:size])
        if found is None or name in ("task.txt", "words.csv", "templates.txt"):
            continue
        if name.endswith((".json", ".gz", ".parquet")):
            assert found == whole or not found
        else:
            kept = list(found) if name.endswith(".jsonl") else list(found)[:-1]
            assert kept == list(whole)[: len(kept)]


CELLS = st.text('ab ,;|"\n\t=é中', min_size=1, max_size=8).filter(str.strip)


@quick(100)
@given(
    st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4),
    st.sampled_from(",;|\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    st.sampled_from(["", "My prompts\n\n"]),
)
def test_pairs_and_a_corpus_read_any_table_alike(folder, rows, separator, encoding, title):
    text = io.StringIO()
    bare = not any(row[1].startswith(" ") for row in rows)  # or the space could be the separator's
    quoting = csv.QUOTE_MINIMAL if bare else csv.QUOTE_ALL
    csv.writer(text, delimiter=separator, quoting=quoting).writerows([("Clean", "Corrupted"), *rows])
    (folder / "table.csv").write_bytes((title + text.getvalue()).encode(encoding))
    assert [(pair.clean, pair.corrupted) for pair in wb.read_pairs(folder / "table.csv")] == rows
    corpus = wb.read_corpus(folder / "table.csv", column="corrupted")
    assert [document for _, document in corpus] == [row[1] for row in rows]


PARTS = st.text("ab-.", min_size=1, max_size=3)


@quick(30)
@given(PARTS, st.none() | PARTS, st.none() | PARTS)
def test_both_spellings_name_the_same_dataset(name, subset, split):
    dataset = HubDataset(f"owner/{name}", subset, split)
    by_options = wb.read_corpus(f"hf:owner/{name}", subset=subset, split=split)
    assert hub_dataset(str(dataset)) == hub_dataset(by_options) == dataset
    assert wb.read_corpus(str(dataset)).name == by_options.name


def test_both_spellings_reach_the_same_rows_in_every_reader(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    root, card = tmp_path / "set", "---\nconfigs:\n"
    for subset in ("en", "de"):
        (root / subset).mkdir(parents=True)
        card += f"- config_name: {subset}\n  data_dir: {subset}\n"
        for split in ("train", "test"):
            row = {"sentence": f"{subset} {split}", "label": 1, "good": f"{subset} {split}", "bad": "no"}
            (root / subset / f"{split}.jsonl").write_text(json.dumps(row) + "\n")
    (root / "README.md").write_text(card + "---\n")

    def texts(*sets):
        return [example.text for found in sets for example in found.examples]

    name = f"hf:{root}"
    for source in (f"{name}:de", wb.read_corpus(name, subset="de")):
        assert documents(source) == ["de train"]
        assert texts(*read_splits(source, read_acceptability, DEV_FIRST, 0)) == ["de train", "de test"]
        assert texts(read_all_pairs(source)) == ["de test"]
    assert documents(f"{name}:de:test") == ["de test"]
    assert texts(read_all_pairs(f"{name}::train")) == ["en train", "de train"]
    across = (f"{name}:en:test", wb.read_corpus(name, subset="de", split="train"))
    assert texts(*read_splits(across, read_acceptability, DEV_FIRST, 0)) == ["en test", "de train"]
    with pytest.raises(wb.WorkbenchError, match="names no split"):
        read_splits((f"{name}:en", f"{name}:de"), read_acceptability, DEV_FIRST, 0)
    with pytest.raises(wb.WorkbenchError, match="names the subset 'de', and subset= is 'en'"):
        wb.read_corpus(f"{name}:de", subset="en")
    with pytest.raises(wb.WorkbenchError, match="does not name a dataset"):
        wb.read_corpus("hf:")


def test_a_first_row_without_its_text_does_not_make_another_column_the_text():
    with pytest.raises(wb.WorkbenchError, match="row 2 has the column 'text'"):
        documents([{"title": "A"}, {"title": "B", "text": "The body."}])


@pytest.mark.parametrize("pasted", ["The\u00a0{word} said", "The cafe\u0301 {word} said"])
def test_characters_that_hide_in_pasted_text_are_kept_and_noted(pasted):
    pairs, (templates, notes) = wb.read_pairs([(pasted, "The café")]), read_templates([pasted])
    assert pairs.rows[0].clean == templates[0] == pasted
    assert pairs.notes[0].startswith("1 prompts have no-break spaces")
    assert ascii(pasted) in notes[0]
