import json

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from workbench.errors import WorkbenchError
from workbench.inputs.labelled import (
    DEV_FIRST,
    TEST_FIRST,
    entities_of,
    find_sets,
    read_acceptability,
    read_all_pairs,
    read_entities,
    read_minimal_pairs,
    read_splits,
)
from workbench.inputs.windows import sample_rows

SENTENCES = [('"Stop," she said.', 1), ("Him left the café, sadly.", 0), ('He said "go', 1)]
COLA = 'a1\t1\t\t"Stop," she said.\na1\t0\t*\tHim left the café, sadly.\nb2\t1\t\tHe said "go\n'
QUOTED = 'a1,1,,"""Stop,"" she said."\na1,0,*,"Him left the café, sadly."\nb2,1,,"He said ""go"\n'
CONLL = "Anna\tB-person\nLee\tI-person\n#\tO\n\t\nin\tO\nOslo\tB-location\n"
TAGGED = [(("Anna", "Lee", "#"), ((0, 2, "person"),)), (("in", "Oslo"), ((1, 2, "location"),))]


def read(reader, folder, text, encoding="utf-8"):
    (folder / "set.txt").write_text(text, encoding=encoding, newline="")
    return reader(folder / "set.txt", "set.txt").examples


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        COLA,
        "My sentences\r\n\r\n" + COLA.replace("\n", "\t\r\n"),
        QUOTED,
        "Source,Label,Mark,Sentence\n" + QUOTED,
        "source\tlabel\tmark\tsentence\n" + COLA,
        "\n".join(json.dumps({"text": text, "label": bool(label)}) for text, label in SENTENCES),
    ],
)
def test_acceptability_as_people_save_it(tmp_path, text, encoding):
    assert [(e.text, e.label) for e in read(read_acceptability, tmp_path, text, encoding)] == SENTENCES


@pytest.mark.parametrize(
    "text",
    [
        CONLL,
        "# a comment\n" + CONLL.replace("\n", " \r\n"),
        "-DOCSTART- -X- O O\n\nAnna N I-NP I-person\nLee N I-NP I-person\n# # O O\n\n"
        "in P O O\nOslo N I-NP I-location",
        "1\tAnna\tB-person\n2\tLee\tE-person\n3\t#\tO\n\n\n1\tin\tO\n2\tOslo\tS-location\n",
        '{"tokens": ["Anna", "Lee", "#"], "ner_tags": ["B-person", "L-person", "O"]}\n'
        '{"tokens": ["in", "Oslo"], "ner_tags": ["O", "U-location"]}',
    ],
)
def test_entities_in_every_scheme(tmp_path, text):
    assert [(e.words, e.label) for e in read(read_entities, tmp_path, text)] == TAGGED


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.sampled_from("Oab"), st.integers(1, 3)), max_size=6))
def test_spans_survive_tagging(runs):
    tags, spans = [], []
    for kind, length in runs:
        spans += [] if kind == "O" else [(len(tags), len(tags) + length, kind)]
        tags += ["O"] * length if kind == "O" else [f"B-{kind}"] + [f"I-{kind}"] * (length - 1)
    assert entities_of(tags) == spans


@pytest.mark.parametrize(
    ("reader", "text", "message"),
    [
        (read_acceptability, COLA + "c\t2\t\tOdd.\n", "line 4 has the label '2'"),
        (read_acceptability, "c\tn/a\t\tOdd.\n" + COLA, "line 1 has the label 'n/a'"),
        (read_entities, "Tom\tPERSON\n" + CONLL, "line 1"),
        (read_acceptability, COLA + "c\t1\n", "line 4 has 2 cells"),
        (read_acceptability, "sentence,label\nHidden.,-1\n", "label '-1'"),
        (read_acceptability, "just words\n", "CoLA's format"),
        (read_minimal_pairs, '{"sentence_good": "A."}\n{"sentence_good": "B."}', "no column 'sentence_bad'"),
        (read_entities, CONLL + "Bergen\n", "line 7"),
        (read_entities, '{"tokens": ["a"], "tags": [3]}\n{"tokens": ["a"], "tags": [3]}', "the tag 3"),
        (read_entities, "\n", "no examples"),
    ],
)
def test_bad_files_name_the_place(tmp_path, reader, text, message):
    with pytest.raises(WorkbenchError, match=message):
        read(reader, tmp_path, text)


def test_subsets_are_nested_seeded_and_in_proportion():
    groups = ["a"] * 300 + ["b"] * 100
    small, large = sample_rows(groups, 40, 0), sample_rows(groups, 200, 0)
    assert set(small) < set(large)
    assert (small >= 300).sum() == 10
    assert set(small) != set(sample_rows(groups, 40, 1))


def test_no_test_sentence_is_trained_on():
    table = pd.DataFrame({"sentence": [f"s{n % 30}" for n in range(50)], "label": [n % 2 for n in range(50)]})
    for source in (table, (table, table[:5])):
        train, test = read_splits(source, read_acceptability, DEV_FIRST, 0)
        assert not {e.text for e in train.examples} & {e.text for e in test.examples}
    assert "10 sentences" in train.notes[0]


def test_hugging_face_datasets(tmp_path, monkeypatch):
    import datasets

    tag = datasets.ClassLabel(names=["O", "B-person"])
    features = datasets.Features(tokens=datasets.List(datasets.Value("string")), ner_tags=datasets.List(tag))
    for name, word in (("train", "Anna"), ("validation", "Tom"), ("test", "Mary")):
        rows = {"tokens": [["met", word]], "ner_tags": [[0, 1]]}
        datasets.Dataset.from_dict(rows, features).to_parquet(tmp_path / "ner" / f"{name}.parquet")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    train, test = read_splits(f"hf:{tmp_path / 'ner'}", read_entities, TEST_FIRST, 0)
    assert [(e.text, e.label) for e in train.examples + test.examples] == [
        ("met Anna", ((1, 2, "person"),)),
        ("met Mary", ((1, 2, "person"),)),
    ]
    (tmp_path / "pairs").mkdir()
    (tmp_path / "pairs" / "train.jsonl").write_text(
        '{"sentence_good": "A.", "sentence_bad": "B.", "UID": "x"}\n'
    )
    assert [(e.text, e.label, e.group) for e in read_all_pairs(f"hf:{tmp_path / 'pairs'}").examples] == [
        ("A.", "B.", "x")
    ]
    with pytest.raises(WorkbenchError, match="Cannot read hf:"):
        read_splits(f"hf:{tmp_path / 'ner'}:absent", read_entities, TEST_FIRST, 0)


def test_public_files(shared):
    sets = find_sets(shared / "data")
    assert sets["text"].name == "wiki.test.raw"
    assert len(read_acceptability(sets["cola"] / "in_domain_train.tsv", "").examples) == 8551
    assert len(read_splits(sets["cola"], read_acceptability, DEV_FIRST, 0)[1].examples) == 527
    assert len(read_entities(sets["ner"] / "wnut17train.conll", "").examples) == 3394
    test = read_splits(sets["ner"], read_entities, TEST_FIRST, 0)[1].examples
    assert (len(test), sum(len(e.label) for e in test)) == (1287, 1079)
    pairs = read_all_pairs(sets["blimp"]).examples
    assert (len(pairs), len({pair.group for pair in pairs})) == (8000, 8)


@pytest.mark.parametrize(
    ("reader", "content"),
    [
        (read_acceptability, "a\t1\t\t#NAME?\n"),
        (read_minimal_pairs, "good,bad\nFine.,#NAME?\n"),
        (read_entities, "Anna\tB-person\n#NAME?\tO\n"),
    ],
)
def test_a_spreadsheets_error_is_no_example(tmp_path, reader, content):
    (tmp_path / "set.txt").write_text(content)
    with pytest.raises(WorkbenchError, match="which a spreadsheet saves"):
        reader(tmp_path / "set.txt", "set")
