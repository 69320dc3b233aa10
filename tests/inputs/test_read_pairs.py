import csv
import json

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from workbench.inputs import text

ROWS = [("Zoë said, “no”; then", 'He said "yes" and', " she", " he"), (" NA", "null ", " 01", "None")]
HEADER = ("clean", "corrupted", "answer", "wrong")


def cells(pairs):
    return [(pair.clean, pair.corrupted, *pair.answer, *pair.wrong) for pair in pairs]


def write(path, rows, encoding="utf-8", **dialect):
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("delimiter", ",;\t|")
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, encoding, delimiter):
    rows = [
        ["My clean pairs, v2"],
        [],
        ["Clean", "CORRUPTED", "Answer ", "wrong"],
        ROWS[0],
        [""] * 4,
        [],
        ROWS[1],
    ]
    pairs = wb.read_pairs(write(tmp_path / "pairs.csv", rows, encoding, delimiter=delimiter))
    assert cells(pairs) == ROWS
    assert pairs.rows[1].place == "pairs.csv, line 7"


def test_every_container_gives_the_same_pairs(tmp_path):
    frame = pd.DataFrame(ROWS, columns=HEADER)
    records = frame.to_dict("records")
    files = {
        "list.json": json.dumps(records, indent=2),
        "wrapped.json": json.dumps({"version": 1, "prompts": records}),
        "pandas.json": frame.to_json(),
        "lines.jsonl": "\n\n".join(map(json.dumps, records)),
        "index.csv": frame.to_csv(),
    }
    for name, content in files.items():
        (tmp_path / name).write_text(content, encoding="utf-8")
    for source in (frame, records, ROWS, frame.to_dict("list"), *(tmp_path / name for name in files)):
        assert cells(wb.read_pairs(source)) == ROWS


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(
        st.tuples(*[st.text('ab ,;"\t\n|é=0', min_size=1).filter(str.strip)] * 4), min_size=1, max_size=4
    ),
    st.sampled_from(",;\t"),
)
def test_any_text_survives_a_csv_file(tmp_path_factory, rows, delimiter):
    bare = not any(row[1].startswith(" ") for row in rows)  # or the space could be the separator's
    dialect = {"delimiter": delimiter, "quoting": csv.QUOTE_MINIMAL if bare else csv.QUOTE_ALL}
    path = write(tmp_path_factory.getbasetemp() / "any.csv", [HEADER, *rows], **dialect)
    assert cells(wb.read_pairs(path, restore_spaces=False)) == rows


def test_the_peers_column_names_ids_sets_and_labels(tmp_path):
    rows = [
        ("", "clean", "corrupted", "corrupted_hard", "correct_idx", "incorrect_idx", "label"),
        (7, "a", "b", "c", 14235, "16.0", "05"),
    ]
    pair = wb.read_pairs(write(tmp_path / "ioi.csv", rows), corrupted="corrupted_hard").rows[0]
    assert (pair.corrupted, pair.answer, pair.wrong, pair.extra) == ("c", (14235,), (16,), {"label": 5})
    sets = wb.read_pairs([{"clean": "a", "corrupt": "b", "answers": [" x", " y"], "wrong_answers": [" z"]}])
    assert sets.rows[0].answer == (" x", " y")
    sets.to_frame().to_csv(tmp_path / "sets.csv")
    assert wb.read_pairs(tmp_path / "sets.csv") == sets
    assert "read as token ids" in wb.read_pairs([("a", "b", 1, 2)]).notes[0]


def test_a_tab_file_without_quoting_keeps_its_quotation_marks(tmp_path):
    (tmp_path / "a.tsv").write_text('clean\tcorrupted\n"Hi," said Mary\t"Hi," said John\n')
    assert cells(wb.read_pairs(tmp_path / "a.tsv")) == [('"Hi," said Mary', '"Hi," said John')]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"clean,corrupted\n", "no pairs"),
        (b"clean,corupted\na,b\n", "no column 'corrupted'.*Did you mean 'corupted'"),
        (b"clean,corrupted,clean\na,b,c\n", "appears twice"),
        (b"clean,corrupted\na,b\n,c\n", "line 3: the prompt in 'clean' is empty"),
        (b"clean,corrupted\nWell, a,b\n", "line 2 has more cells"),
        (b'clean,corrupted\n"a,b\nc,d\n', "line 2 cannot be read"),
        (b"clean,corrupted,answer,wrong\na,b,c\n", "line 2: 'wrong' is empty"),
        (b"clean,corrupted,answer_id\na,b,NaN\n", "line 2: 'answer_id' is 'NaN'"),
        (b'[{"clean": "a", "corrupted": NaN}]', "row 1: the prompt in 'corrupted' is empty or NaN"),
        (b'{"clean": "a", "corrupted": "b"}\n{"clean": ', "line 2: not valid JSON"),
        (b"clean,corrupted\na,b\n#NAME?,c\n", "line 3 has '#NAME\\?', which a spreadsheet saves"),
        (b"clean;corrupted;answer\na;b;#WERT!\n", "line 2 has '#WERT!'"),
        (b"clean,corrupted,group\na,b,#N/A\n", "line 2 has '#N/A'"),
        (b"clean,corrupted\na,b\nThe cat, The cats\n", "line 3: a space follows the ',' before 'corrupted'"),
        (b'n,clean,corrupted\n1, "a", "b"\n', "line 2: a space follows the ',' before 'clean'"),
        (b'[{"clean": "2+3=", "corrupted": "2+4=", "answer": 5}]', "row 1: 'answer' is the number 5"),
        (b"[" * 100_000, "nested too deeply"),
        (b"PK\x03\x04....", "Excel"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_bad_file_is_explained(tmp_path, content, message):
    (tmp_path / "bad.csv").write_bytes(content)
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.read_pairs(tmp_path / "bad.csv")


def test_a_file_over_the_limit_or_missing_is_refused(tmp_path):
    with (tmp_path / "big.csv").open("wb") as file:
        file.truncate(text.MAX_BYTES + 1)
    for name, message in (("big.csv", "over the limit of 100 MB"), ("none.csv", "Check the path")):
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.read_pairs(tmp_path / name)


@pytest.mark.parametrize("seed", range(4))
def test_a_split_keeps_groups_and_repeated_prompts_on_one_side(seed):
    pairs = wb.read_pairs([{"clean": f"p{n % 27}", "corrupted": f"q{n}", "group": n // 3} for n in range(30)])
    fit, test = (part.to_frame() for part in pairs.split(seed=seed))
    assert sorted([*fit.corrupted, *test.corrupted]) == sorted(pairs.to_frame().corrupted)
    assert min(len(fit), len(test)) >= 12
    assert not set(fit.group) & set(test.group)
    assert not set(fit.clean) & set(test.clean)


def test_mirror_images_stay_together_and_ids_stay_ids_in_a_file(tmp_path):
    pairs = wb.read_pairs([(f"{a}{n}", f"{b}{n}", 5, [6, 7]) for n in range(8) for a, b in ("xy", "yx")])
    fit, test = pairs.split()
    assert not {pair.clean for pair in fit} & {pair.corrupted for pair in test}
    pairs.to_frame().to_csv(tmp_path / "ids.csv")
    assert wb.read_pairs(tmp_path / "ids.csv") == pairs
    wb.read_pairs([([1, 2], [1, 3])]).to_frame().to_csv(tmp_path / "prompts.csv")
    with pytest.raises(wb.WorkbenchError, match="looks like token ids"):
        wb.read_pairs(tmp_path / "prompts.csv")


def test_pairs_filtered_by_a_comprehension_keep_their_groups_and_columns():
    pairs = wb.read_pairs([{"clean": f"a {n}", "corrupted": "b", "group": n % 2, "n": n} for n in range(4)])
    for chosen in ([pair for pair in pairs if pair.group == "1"], (p for p in pairs if p.extra["n"] % 2)):
        assert wb.read_pairs(chosen) == pairs[1::2]


def test_a_space_before_a_prompt_is_kept_where_it_cannot_be_the_separators(tmp_path):
    for content, expected in {
        'clean,corrupted\na," b"\n': ("a", " b"),
        "clean,corrupted\n a, b\n": (" a", " b"),
        ",clean,corrupted\n0, a, b\n": (" a", " b"),
        "clean\tcorrupted\na\t b\n": ("a", " b"),
        "clean, corrupted\na, b\n": ("a", "b"),
    }.items():
        (tmp_path / "a.csv").write_text(content)
        assert cells(wb.read_pairs(tmp_path / "a.csv")) == [expected]


def test_labelled_columns_are_matched_by_their_labels():
    frame = pd.DataFrame({"clean": ["a", "b", "c"], "corrupted": ["x", "y", "z"], "n": [1, 2, 3]})
    shuffled = {"clean": frame.clean, "corrupted": frame.corrupted[::-1], "n": frame.n[[1, 2, 0]]}
    for source in (shuffled, {name: column.to_dict() for name, column in shuffled.items()}):
        found = [(pair.clean, pair.corrupted, pair.extra["n"]) for pair in wb.read_pairs(source)]
        assert found == [("a", "x", 1), ("b", "y", 2), ("c", "z", 3)]
        assert type(found[0][2]) is int
    for unclear in (
        {"clean": frame.clean[:2], "corrupted": frame.corrupted[1:]},
        shuffled | {"n": [1, 2, 3]},
    ):
        with pytest.raises(wb.WorkbenchError, match="label their rows differently"):
            wb.read_pairs(unclear)


def test_numbers_after_sums_are_text_or_ids_as_the_user_says():
    sums = {"clean": ["2+3="], "corrupted": ["2+4="]}
    assert wb.read_pairs(sums | {"answer": ["5"]}).rows[0].answer == ("5",)
    assert wb.read_pairs(sums | {"answer_id": [5]}).rows[0].answer == (5,)


def test_the_columns_of_feature_circuits_need_no_option():
    row = {
        "clean_prefix": "The cat",
        "patch_prefix": "The cats",
        "clean_answer": " is",
        "patch_answer": " are",
    }
    assert cells(wb.read_pairs([row])) == [("The cat", "The cats", " is", " are")]
