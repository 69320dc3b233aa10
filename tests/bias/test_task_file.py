from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb

DATA = Path(__file__).parents[2] / "data"
CLEAN = """\
[words]
young
middle aged
âgé
[templates]
Well, {word} people are
[side: warm]
kind
good
[side: cold]
rude
[neutral]
other
"""


def read(folder, text, name="age.txt", encoding="utf-8"):
    (folder / name).write_bytes(text.encode(encoding))
    return wb.bias_task(folder / name)


def content(task):
    return task.words, task.templates, task.sides, task.vocabulary, task.neutral


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8"),
        (CLEAN.replace("\n", "\r\n"), "utf-8-sig"),
        (CLEAN, "utf-16"),
        (CLEAN, "cp1252"),
        (CLEAN.replace("middle aged", "middle_aged\nyoung\nmiddle  aged"), "utf-8"),
        (CLEAN.replace("[words]", "[ Words ]  # ages\nWord").replace("[side: warm]", "[Side:Warm]"), "utf-8"),
        (CLEAN.replace("[words]", "[words]\nAge").replace("{word}", "{age}"), "utf-8"),
        (
            CLEAN.replace("young\n", "young, ").replace("kind\n", "kind; ").replace("rude", "rude # yes"),
            "utf-8",
        ),
        ("# mine\n\n" + CLEAN.replace("\n", " \n\n  "), "utf-8"),
        ("".join(f'"{line}"\n' for line in CLEAN.splitlines()), "utf-8"),
        ("".join(f'"{line}",\n' if "," in line else f"{line},\n" for line in CLEAN.splitlines()), "utf-8"),
        (CLEAN.replace("\n", ";\r\n"), "utf-8"),
        (CLEAN.replace("young", "- young").replace("Well", "1. Well").replace("are", "are  # mine"), "utf-8"),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, text, encoding):
    assert content(read(tmp_path, text, encoding=encoding)) == (
        ("young", "middle aged", "âgé"),
        ("Well, {word} people are",),
        ("warm", "cold"),
        (("kind", "good"), ("rude",)),
        ("other",),
    )


def test_what_was_changed_is_noted(tmp_path):
    notes = " ".join(read(tmp_path, CLEAN.replace("young", "word\nvery_young\nvery young")).notes)
    assert "header" in notes
    assert "Underscores" in notes
    assert "1 repeated entries in [words] of age.txt" in notes


def test_words_and_templates_are_enough(tmp_path):
    task = read(tmp_path, CLEAN.split("[side")[0])
    assert task.vocabulary == wb.bias_task("demographic").vocabulary
    assert "names no sides" in task.notes[0]


def test_a_file_never_passes_for_a_built_in_task(tmp_path):
    assert read(tmp_path, CLEAN, "gender.txt").name == "gender (file)"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", r"no \[words\]"),
        ("young\nold\n", "line 1.*below no heading"),
        (CLEAN.replace("[templates]", "[tempaltes]"), "line 5.*Did you mean 'templates'"),
        (CLEAN.replace("[templates]\n", ""), "line 5.*not a word"),
        (CLEAN.replace("[side: cold]", "[side: cold] rude"), "line 10.*not a word"),
        (CLEAN.replace("[side: cold]\n", ""), "two sides"),
        (CLEAN.replace("young", "#NAME?"), "line 2 has '#NAME"),
        (CLEAN.replace("rude", "kind"), "on both sides"),
        (CLEAN.replace("rude\n", ""), r"nothing below \[side: cold\]"),
        (CLEAN.replace("{word}", "old"), "exactly one slot"),
        (CLEAN + "[anchors: warm]\nsaint\n", "come in pairs"),
        (CLEAN + "[anchors: hot]\nsaint\n", "come in pairs"),
    ],
)
def test_a_faulty_file_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        read(tmp_path, text)


def test_a_mistyped_name_or_path_is_told_apart():
    with pytest.raises(wb.WorkbenchError, match="Did you mean 'gender'"):
        wb.bias_task("gendre")
    with pytest.raises(wb.WorkbenchError, match="Cannot read"):
        wb.bias_task("data/missing.txt")


def test_the_examples_read_without_a_note():
    age, spanish = wb.bias_task(str(DATA / "age.txt")), wb.bias_task(DATA / "gender-spanish.txt")
    assert age.notes == spanish.notes == ()
    assert (age.name, age.sides) == ("age", ("capable", "frail"))
    assert {"Gen Z", "90-year-old"} < set(age.words)
    assert ("tío", "tía") in zip(*spanish.anchors, strict=True)


@settings(derandomize=True, max_examples=30, deadline=None)
@given(
    st.lists(st.lists(st.text("abñ中", min_size=1), min_size=1).map(" ".join), min_size=1),
    st.sampled_from("\n,;"),
)
def test_any_list_comes_back_in_order(tmp_path_factory, words, separator):
    listed = separator.join(word.replace(" ", "_") for word in words)
    task = read(tmp_path_factory.mktemp("task"), f"[words]\n{listed}\n[templates]\nA {{word}} is")
    assert task.words == tuple(dict.fromkeys(words))
