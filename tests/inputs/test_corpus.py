import csv
import gzip
import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from workbench.errors import WorkbenchError
from workbench.inputs.corpus import read_corpus
from workbench.inputs.pairs import read_pairs
from workbench.inputs.windows import tokenize_corpus

TEXTS = ["Café, then a walk.", '"Yes," she said; =1+1', "007"]
FRAME = pd.DataFrame({"id": [4, 5, 6], "Text": TEXTS})
quick = settings(derandomize=True, deadline=None, max_examples=40, database=None)
# One token a character, and 0 for BOS.
LETTERS = SimpleNamespace(
    config=SimpleNamespace(max_position_embeddings=16, vocab_size=200),
    tokenizer=SimpleNamespace(bos_token_id=0, encode=lambda text, **_: list(map(ord, text))),
)


def documents(source, **options):
    return [document for _, document in read_corpus(source, **options)]


WRITERS = {
    "plain.txt": lambda path: path.write_text("\n".join(TEXTS), encoding="utf-8"),
    "windows.txt": lambda path: path.write_bytes("\r\n \r\n".join(TEXTS).encode("utf-16")),
    "old.txt": lambda path: path.write_bytes("\r".join(TEXTS).encode("cp1252")),
    "packed.txt.gz": lambda path: path.write_bytes(gzip.compress("\n".join(TEXTS).encode())),
    "plain.csv": FRAME.to_csv,
    "excel.csv": lambda path: path.write_bytes(
        f"My corpus\n\n{FRAME.to_csv(sep=';')};;\n".encode("utf-8-sig")
    ),
    "plain.tsv": lambda path: FRAME.to_csv(path, sep="\t"),
    "plain.jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "records.json": lambda path: FRAME.to_json(path, orient="records", indent=1),
    "columns.json": FRAME.to_json,
    "list.json": lambda path: path.write_text(json.dumps(TEXTS)),
    "plain.parquet": FRAME.to_parquet,
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_kind_of_file_gives_the_same_documents(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert documents(str(tmp_path / name)) == TEXTS


def test_what_is_in_memory_gives_the_same_documents():
    for source in (TEXTS, iter(TEXTS), FRAME, FRAME["Text"], np.array(TEXTS), FRAME.to_dict("records")):
        assert documents(source) == TEXTS
    assert documents("One text.") == ["One text."]
    assert documents(np.array([3, 4])) == documents([[3, 4]]) == [[3, 4]]
    assert list(read_corpus(["a", "", None, "b"])) == [(0, "a"), (3, "b")]


@quick
@given(st.lists(st.text('ab ,;"\n\té', min_size=1).filter(str.strip), min_size=1, max_size=5))
def test_any_text_survives_csv_and_json_lines(tmp_path_factory, texts):
    folder = tmp_path_factory.mktemp("round")
    with (folder / "a.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("n", "body"), *enumerate(texts)])
    (folder / "b.jsonl").write_text("".join(json.dumps({"body": text}) + "\n" for text in texts))
    assert documents(folder, column="body") == texts * 2


def test_a_folder_is_a_document_a_file_in_name_order(tmp_path):
    for name, text in {
        "b.txt": "two\n\nparts\nhere\n",
        "a.md": "one",
        ".hidden.txt": "no",
        "c.png": "no",
    }.items():
        (tmp_path / name).write_text(text)
    assert documents(tmp_path) == ["one", "two\n\nparts\nhere"]
    assert documents(tmp_path, unit="paragraph") == ["one", "two", "parts\nhere"]
    assert "c.png" in read_corpus(tmp_path).notes[0]


def test_a_dataset_is_streamed_through_datasets(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    (tmp_path / "set").mkdir()
    FRAME.to_parquet(tmp_path / "set" / "test.parquet")
    name = f"hf:{tmp_path / 'set'}"
    assert documents(name, split="test") == documents(datasets.Dataset.from_pandas(FRAME)) == TEXTS
    with pytest.raises(WorkbenchError, match="max_tokens"):
        tokenize_corpus(LETTERS, name)
    with pytest.raises(WorkbenchError, match="Check its name, subset and split"):
        documents(name)


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("a.csv", "left,right\n1,2\n", "Name the text's with column="),
        ("a.csv", "The first text\nThe second\n", "If that is its header"),
        ("a.csv", "id,text\n1,one, two\n", "line 2 has more cells"),
        ("a.csv", 'id,text\n1,"open\n2,b\n', "line 2 cannot be read"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b"}\n{"te', "line 3: not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"txt": "b"}\n', "row 2 has no column 'text'"),
        ("a.jsonl", '{"text": {"a": 1}}\n', "Document 0"),
        ("a.csv", "id,text\n1,#NAME?\n", "line 2 has '#NAME"),
        ("a.parquet", "PAR1 and no more", "not a whole Parquet"),
        ("a.txt", "x" * 101, "over the limit"),
        ("a.txt", " \n", "no text"),
    ],
)
def test_a_bad_file_is_refused_with_the_place(tmp_path, monkeypatch, name, content, reason):
    monkeypatch.setattr("workbench.inputs.text.MAX_CHARACTERS", 100)
    (tmp_path / name).write_text(content)
    with pytest.raises(WorkbenchError, match=reason):
        tokenize_corpus(LETTERS, tmp_path / name)


def test_json_lines_are_streamed_and_one_value_is_read_whole_up_to_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("workbench.inputs.tables.MAX_BYTES", 100)
    rows = [{"text": "a"}, {"text": None}, {"text": "b"}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows * 50)) + "\n{broken")
    assert next(iter(read_corpus(tmp_path / "a.jsonl"))) == (0, "a")
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(json.dumps(rows, indent=1).encode()))
    (tmp_path / "joined.json").write_text("\n".join(json.dumps(row, indent=1) for row in rows))
    for name in ("a.json.gz", "joined.json"):
        assert list(read_corpus(tmp_path / name)) == [(0, "a"), (2, "b")]
    (tmp_path / "a.json").write_text(json.dumps(rows * 50, indent=1))
    with pytest.raises(WorkbenchError, match="save it as JSON Lines"):
        documents(tmp_path / "a.json")


def test_a_mistyped_path_is_not_read_as_text(tmp_path):
    (tmp_path / "wiki.txt").write_text("a")
    assert documents([str(tmp_path / "wiki.txt")] * 2) == ["a", "a"]
    with pytest.raises(WorkbenchError, match=r"Did you mean 'wiki\.txt'"):
        read_corpus(str(tmp_path / "wikki.txt"))
    with pytest.raises(WorkbenchError, match="hf:owner/name"):
        read_corpus("owner/name")


@quick
@given(st.lists(st.text("abc", min_size=1, max_size=40), min_size=1, max_size=8), st.integers(2, 16))
def test_windows_hold_every_token_once_each_after_one_bos(texts, context):
    text, rebuilt = tokenize_corpus(LETTERS, ["\0" + texts[0], *texts[1:]], context=context), {}
    for batch in text.batches(batch_tokens=20):
        assert batch.ids.shape[1] <= context
        assert not batch.ids[:, 0].any()
        for window, document, ids, kept in zip(
            batch.windows, batch.documents, batch.ids, batch.keep(), strict=True
        ):
            rebuilt[window] = document, "".join(map(chr, ids[kept]))
    in_order = [rebuilt[window] for window in range(len(text))]
    assert ["".join(part for owner, part in in_order if owner == n) for n in range(len(texts))] == texts


def test_token_ids_are_checked_and_max_tokens_ends_an_endless_source():
    assert tokenize_corpus(LETTERS, [[5, 6]]).window(0) == [5, 6]
    assert tokenize_corpus(LETTERS, iter(lambda: "abc", None), max_tokens=10).lengths.tolist() == [4, 4, 2]
    for ids, reason in (([1] * 17, "over the model's limit"), ([200], "outside"), ([-1], "outside")):
        with pytest.raises(WorkbenchError, match=reason):
            tokenize_corpus(LETTERS, [ids])


def test_a_list_of_file_names_is_never_read_as_text(tmp_path):
    (tmp_path / "a.py").write_text("x = 1")
    (tmp_path / "a.txt").write_text("one")
    assert documents([str(tmp_path / "a.py")]) == ["x = 1"]
    for names in ([str(tmp_path / "a.txt"), str(tmp_path / "b.txt")], ["train.txt", "test.txt"]):
        with pytest.raises(WorkbenchError, match="There is no file"):
            documents(names)
    assert documents(["Open notes.txt"]) == ["Open notes.txt"]
    assert documents([".", "and/or"]) == [".", "and/or"]


def test_a_row_of_data_is_not_taken_for_the_header(tmp_path):
    path = tmp_path / "chat.csv"
    path.write_text("message,type\nHello there,text\nGoodbye,voice\n")
    with pytest.raises(WorkbenchError, match="has the columns 'message', 'type'"):
        documents(path)
    assert documents(path, column="message") == ["Hello there", "Goodbye"]


def test_an_empty_cell_of_a_one_column_table_keeps_its_number(tmp_path):
    pd.DataFrame({"text": ["a", None, "b"]}).to_csv(tmp_path / "a.csv", index=False)
    assert list(read_corpus(tmp_path / "a.csv")) == [(0, "a"), (2, "b")]


def test_a_data_sets_readme_is_not_part_of_its_text(tmp_path):
    (tmp_path / "README.md").write_text("A data set.")
    assert documents(tmp_path) == ["A data set."]
    FRAME.to_parquet(tmp_path / "train.parquet")
    assert documents(tmp_path) == TEXTS
    assert "README.md" in read_corpus(tmp_path).notes[0]
    (tmp_path / "guide.md").write_text("A guide.")
    assert documents(tmp_path) == ["A data set.", "A guide.", *TEXTS]


def test_an_attention_mask_removes_padding_wherever_the_ids_are_kept(tmp_path):
    columns = {"input_ids": [[5, 6, 1, 1], [1, 7, 8, 9]], "attention_mask": [[1, 1, 0, 0], [0, 1, 1, 1]]}
    frame = pd.DataFrame(columns)
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    for source in (columns, frame, frame.to_dict("records"), tmp_path / "a.parquet", tmp_path / "a.jsonl"):
        assert documents(source) == [[5, 6], [7, 8, 9]]
    assert documents({"input_ids": [5, 6, 1], "attention_mask": [1, 1, 0]}) == [[5, 6]]
    with pytest.raises(WorkbenchError, match="attention_mask"):
        documents({"input_ids": [[5, 6, 1]], "attention_mask": [[1, 1]]})


def test_token_ids_in_a_csv_are_not_tokenized_as_text(tmp_path):
    pd.DataFrame({"input_ids": [[5, 6], [7]]}).to_csv(tmp_path / "a.csv")
    with pytest.raises(WorkbenchError, match="JSON Lines or Parquet"):
        documents(tmp_path / "a.csv")


def windows(rows, **special):
    text = tokenize_corpus(SimpleNamespace(config=LETTERS.config, tokenizer=SimpleNamespace(**special)), rows)
    return [text.window(n) for n in range(len(text))]


def test_a_token_that_only_pads_is_left_out():
    rows = [[5, 6, 7, 1], [1, 1, 8, 2], [1, 1, 1, 1], [5, 6, 7, 8]]
    for source in (rows, np.array(rows)):
        assert windows(source, pad_token_id=1, eos_token_id=2) == [[5, 6, 7], [8, 2], [5, 6, 7, 8]]


@pytest.mark.parametrize(
    "rows",
    [[[5, 2, 2]], [[2, 2, 5]], [[5, 0, 0]], [[5, 6, 2], [5, 6, 7]], [[2, 5, 6], [5, 6, 7]]],
    ids=["right", "left", "zeros", "one at the right", "one at the left"],
)
def test_padding_that_may_be_text_needs_a_mask(rows):
    with pytest.raises(WorkbenchError, match=r"may be padding or text.*attention_mask"):
        windows(rows, eos_token_id=2)
    assert windows({"input_ids": rows, "attention_mask": np.ones_like(rows)}, eos_token_id=2) == rows


def test_an_end_of_text_token_in_text_is_no_padding():
    for rows in ([[2, 5, 2], [2, 6, 2]], [[5, 2], [5, 6, 7]], [[5, 2, 6], [5, 6, 2]]):
        assert windows(rows, pad_token_id=2, eos_token_id=2) == rows


CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


@pytest.mark.parametrize(
    ("rows", "reason"),
    [
        ([{"prompt": "Hi", "messages": CHAT}], "row 1 has chats in 'messages'"),
        ([{"prompt": "Hi"}, {"prompt": "Hi", "messages": CHAT}], "row 2 has chats"),
        ([{"prompt": "Hi", "generated_story": "Hello"}], "Name the text's with column="),
        ([{"prompt": "Hi", "completion": "Hello"}], "Name the text's with column="),
    ],
)
def test_a_prompt_does_not_stand_in_for_its_whole_exchange(rows, reason):
    with pytest.raises(WorkbenchError, match=reason):
        documents(rows)
    assert documents(rows, column="prompt") == ["Hi"] * len(rows)


def test_chats_are_read_from_their_text_and_otherwise_as_messages():
    assert documents([{"text": "Hi. Hello", "messages": CHAT}]) == ["Hi. Hello"]
    assert documents([{"messages": CHAT}]) == documents(CHAT) == [CHAT]


def test_pairs_give_their_clean_prompts_in_every_spelling(tmp_path):
    rows = [("A cat", "Cats", " is", " are"), ("A dog", "Dogs", " is", " are")]
    pairs = read_pairs(rows)
    pairs.to_frame().to_csv(tmp_path / "a.csv")
    pairs.to_frame().to_json(tmp_path / "a.json", orient="records")
    lists = [list(row) for row in rows]
    for source in (
        pairs,
        list(pairs),
        rows,
        lists,
        pairs.to_frame(),
        tmp_path / "a.csv",
        tmp_path / "a.json",
    ):
        assert documents(source) == ["A cat", "A dog"]
        assert documents(source, column="corrupted") == ["Cats", "Dogs"]
    assert documents([([1, 2], [1, 3])]) == [[1, 2]]


@pytest.mark.parametrize("name", ["wikitext", "my notes/corpus"])
def test_a_mistyped_name_is_not_taken_for_the_text(name):
    with pytest.raises(WorkbenchError, match="no file or folder"):
        read_corpus(name)
    assert list(read_corpus([name])) == [(0, name)]
