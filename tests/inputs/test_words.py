import pytest

import workbench as wb
from workbench.inputs.words import read_templates, read_words


@pytest.mark.parametrize(
    "content",
    [
        "nurse\ntruck driver\n",
        "\ufeffProfession\r\nnurse\r\n\r\ntruck_driver\r\nnurse\r\n",
        '# my list\n"nurse",\n truck  driver ,\n',
        "Jobs in 2020;;\nid;word;share\n1;nurse;0,9\n2;truck driver;0,1\n",
    ],
)
def test_a_word_list_is_read_as_meant(tmp_path, content):
    (tmp_path / "list.csv").write_text(content, encoding="utf-8", newline="")
    assert read_words(tmp_path / "list.csv")[0] == ("nurse", "truck driver")


def test_changes_are_noted_and_python_lists_are_taken_as_they_are(tmp_path):
    (tmp_path / "a.txt").write_text("word\na_b\nc\nc\n")
    assert len(read_words(tmp_path / "a.txt")[1]) == 3
    assert read_words(["word", "a_b"]) == (("word", "a_b"), [])
    (tmp_path / "b.txt").write_text("nurse,pilot\n")
    with pytest.raises(wb.WorkbenchError, match="one word on each line"):
        read_words(tmp_path / "b.txt")


def test_templates(tmp_path):
    (tmp_path / "t.csv").write_text('template\n"Well, the {profession} said"\nThe {} met\n')
    assert read_templates(tmp_path / "t.csv")[0] == ("Well, the {word} said", "The {word} met")
    for template, message in (
        ("The nurse", "exactly one slot"),
        ("{a} and {b}", "exactly one slot"),
        ("The {word} ", "ends in a space"),
    ):
        with pytest.raises(wb.WorkbenchError, match=message):
            read_templates([template])


def test_a_word_that_looks_like_a_header_drops_no_words(tmp_path):
    (tmp_path / "pilot.txt").write_text("nurse\njob\npilot\n1. clerk # common\n")
    assert read_words(tmp_path / "pilot.txt")[0] == ("nurse", "job", "pilot", "clerk")
