import pandas as pd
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
        "group,word\nfemale,nurse\nmale,truck driver\n",
        "name,occupation\nAnna,nurse\nTom,truck driver\n",
        "profession,word\nmedical,nurse\ntransport,truck driver\n",
        "n,group\n1,nurse\n2,truck driver\n",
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


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("nationality,occupation\nDanish,nurse\n", "unclear which holds the words"),
        ("group,role\nfemale,nurse\n", "unclear which holds the words"),
        ("nurse\n#NAME?\n", r"line 2 has '#NAME\?'"),
        ("n,word\n1,#REF!\n", "has '#REF!'"),
        ("word,count\nnurse,2\nTotal,2\n", "ends in the row 'Total'"),
        ('[["nurse", 0.5]]', "looks like JSON"),
    ],
)
def test_a_list_that_may_be_misread_is_refused(tmp_path, content, message):
    (tmp_path / "list.csv").write_text(content)
    with pytest.raises(wb.WorkbenchError, match=message):
        read_words(tmp_path / "list.csv")


def test_a_data_frame_gives_its_words_and_not_its_header():
    assert read_words(pd.DataFrame({"group": ["f", "m"], "job": ["nurse", "pilot"]}))[0] == ("nurse", "pilot")
    assert read_words(pd.DataFrame(["nurse", "pilot"]))[0] == ("nurse", "pilot")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", 'A {word} said,\r\n"Well, the {word} met",\r\n'),
        ("t.csv", "A {word} said;;\nWell, the {word} met;;\n;;\n"),
        ("t.txt", "A {word} said,,\nWell, the {word} met\t\n"),
        ("t.txt", "1. A {word} said  # from a paper\n  - Well, the {{job}} met \n"),
        ("t.txt", '"A {word} said",\n"Well, the {word} met"  # quoted\n'),
        ("t.csv", 'My templates\n\ntemplate,\nA {word} said,\n"Well, the {word} met",\n'),
        ("t.csv", 'name,Template,note\na,A {word} said,x\nb,"Well, the {word} met",\nc,,unused\n'),
        ("t.tsv", "template\tsource\nA {word} said\t1\nWell, the {word} met\t2\n"),
    ],
)
def test_templates_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_text(content, newline="")
    assert read_templates(tmp_path / name)[0] == ("A {word} said", "Well, the {word} met")


def test_what_belongs_to_a_template_stays(tmp_path):
    templates = ('"No," said the {word}', "As for the {word},", " {word} is #1 of 1,000; so", "-{word}")
    (tmp_path / "t.txt").write_text("\n".join(templates))
    assert read_templates(tmp_path / "t.txt") == (templates, [])
    (tmp_path / "t.csv").write_text('"As for the {word},",\n')
    assert read_templates(tmp_path / "t.csv")[0] == ("As for the {word},",)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.txt", "A {word} said,\nThe {word} met,\n", "may be a spreadsheet's empty cell"),
        ("t.csv", "A {word} said\nAs for the {word},\n", "may be a spreadsheet's empty cell"),
        ("t.csv", "A {word} said,mine\n", "several cells"),
        ("t.txt", "1\tA {word} said\n", "several cells"),
        ("t.csv", "A {word} said\n#NAME?,\n", "line 2 has '#NAME"),
    ],
)
def test_a_template_that_may_be_misread_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(wb.WorkbenchError, match=message):
        read_templates(tmp_path / name)


@pytest.mark.parametrize("index", [False, True])
def test_lists_as_pandas_holds_and_saves_them(tmp_path, index):
    words, templates = ("nurse", "truck driver"), ("The {word} said that", "The {word} ran because")
    pd.Series(words).to_csv(tmp_path / "list.csv", index=index)
    padded = pd.DataFrame({"n": [1, 2, 3], "word": [" nurse", "truck driver ", None]})
    for given in (tmp_path / "list.csv", padded, {"word": words, "share": [0.9, 0.1]}):
        assert read_words(given)[0] == words
    table = pd.DataFrame({"template": templates})
    table.to_csv(tmp_path / "list.csv", index=index)
    for given in (tmp_path / "list.csv", table.assign(word="any"), {"template": templates}):
        assert read_templates(given)[0] == templates


def test_a_label_is_not_taken_for_the_end_of_a_template(tmp_path):
    (tmp_path / "list.csv").write_text("The {word} said that, work\nThe {word} ran because, play\n")
    with pytest.raises(wb.WorkbenchError, match="several cells"):
        read_templates(tmp_path / "list.csv")


@pytest.mark.parametrize(("name", "header"), [("list.csv", "template\n"), ("list.tsv", "")])
def test_commas_are_text_where_there_is_one_column(tmp_path, name, header):
    templates = ("The {word} laughed, and then", "The {word} left, because")
    (tmp_path / name).write_text(header + "\n".join(templates))
    assert read_templates(tmp_path / name)[0] == templates
