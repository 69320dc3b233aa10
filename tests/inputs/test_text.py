"""Bytes become the text that was saved, or are refused. Short files and long streams mislead a detector."""

import gzip

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from workbench.inputs import text
from workbench.inputs.text import read_lines, read_text

UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-32", "marked utf-16-be"]
WORDS = ["The", "café", "€", "½", "“no”", "Müller", "12", ",", " ", "\n", "\xa0", "\x1b"]
FOREIGN = ["中文", "врач", "مرحبا", "😀", "\u200b", "∑"]


def encoded(content, encoding):
    return f"\ufeff{content}".encode("utf-16-be") if "marked" in encoding else content.encode(encoding)


def both(path):
    """The text and notes of a file, which are the same read whole and streamed."""
    notes = []
    assert ("".join(read_lines(path, notes)), notes) == read_text(path)
    return read_text(path)


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.lists(st.sampled_from(WORDS + FOREIGN), max_size=6).map("".join), st.sampled_from(UNICODE))
def test_a_short_unicode_file_is_never_taken_for_another_encoding(tmp_path_factory, content, encoding):
    (path := tmp_path_factory.getbasetemp() / "short.txt").write_bytes(encoded(content, encoding))
    assert both(path) == (content, [])


@pytest.mark.parametrize(
    "content", ["café", "€,", "São,€,", "É", "it\u2019s", "“Zoë”\n", "nurse\n" * 999 + "é\n"]
)
def test_windows_1252_is_read_with_a_note(tmp_path, content):
    (tmp_path / "a.txt").write_bytes(content.encode("cp1252"))
    assert both(tmp_path / "a.txt") == (content, ["a.txt is not UTF-8, so it was read as Windows-1252."])


@pytest.mark.parametrize("encoding", UNICODE)
@pytest.mark.parametrize("letters", ["é", "中", "😀 ", "مرحبا "])
def test_a_streams_sample_may_end_within_a_character(tmp_path, monkeypatch, encoding, letters):
    monkeypatch.setattr(text, "_SAMPLE_BYTES", 4096)
    for shift in range(12):
        content = "a" * shift + letters * 2100
        (tmp_path / "a.txt").write_bytes(encoded(content, encoding))
        assert both(tmp_path / "a.txt") == (content, [])


def test_a_large_file_is_decoded_right_or_refused(tmp_path):
    start = "A plain line of text, long enough to pass a megabyte soon.\n" * 20_000
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(f"{start}café".encode(), 1))
    assert list(wb.read_corpus(tmp_path / "a.txt.gz"))[-1] == (20_000, "café")
    (tmp_path / "late.txt").write_bytes(f"{start}café\n".encode("cp1252"))
    assert read_text(tmp_path / "late.txt")[0] == f"{start}café\n"
    (tmp_path / "mixed.txt").write_bytes(f"é{start}".encode() + "café".encode("cp1252"))
    for name in ("late.txt", "mixed.txt"):
        with pytest.raises(wb.WorkbenchError, match="mixes encodings"):
            list(wb.read_corpus(tmp_path / name))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("The café\n".encode("utf-16-le"), "without a byte-order mark"),
        ("The nurse\n".encode("utf-16-be"), "without a byte-order mark"),
        ("The café\n".encode("utf-16")[:-1], "binary data"),
        (b"caf\x81", "is not UTF-8, UTF-16 or Windows-1252"),
        ("é".encode("utf-8-sig") + "é".encode("cp1252"), "is not UTF-8, UTF-16 or Windows-1252"),
        (("é" * 3000).encode()[:-1], "mixes encodings"),
        (b"%PDF-1.7", "a PDF file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_decoded_for_certain_is_refused(tmp_path, data, message):
    (tmp_path / "a.txt").write_bytes(data)
    for read in (read_text, lambda path: list(read_lines(path, []))):
        with pytest.raises(wb.WorkbenchError, match=message):
            read(tmp_path / "a.txt")
