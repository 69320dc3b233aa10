"""Text files as people save them: UTF-8, -16 or -32, with or without a byte-order mark, or Windows-1252."""

import codecs
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from workbench.errors import WorkbenchError

MAX_BYTES = 100 * 2**20

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "an Excel or zip file",
    b"\xd0\xcf\x11\xe0": "an old Excel file",
    b"\x1f\x8b": "a gzip file",
    b"PAR1": "a Parquet file",
}


def detect_encoding(data: bytes) -> str:
    """The encoding of a file, from all of its bytes or from its start."""
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    head = data[:4096]
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) // 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    try:
        codecs.getincrementaldecoder("utf-8")().decode(data, final=len(data) < 4096)
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8"


def read_text(path: Path, limit: int = MAX_BYTES) -> tuple[str, list[str]]:
    """A file's text with `\\n` line ends, and a note if its encoding had to be guessed."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise WorkbenchError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if len(data) > limit:
        raise WorkbenchError(f"{path} is over the limit of {limit >> 20} MB. Use a part of it.")
    for start, what in _NOT_TEXT.items():
        if data.startswith(start):
            raise WorkbenchError(f"{path} is {what}, not text. Save it as CSV or plain text.")
    encoding = detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise WorkbenchError(
            f"{path} is not UTF-8, UTF-16 or Windows-1252 text (see byte {error.start}). Save it as UTF-8."
        ) from error
    if "\0" in text:
        raise WorkbenchError(f"{path} holds binary data, not text. Save it as UTF-8 text.")
    notes = [f"{path.name} is not UTF-8, so it was read as Windows-1252."] if encoding == "cp1252" else []
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n"), notes


def hidden_characters(texts: Iterable[object], what: str) -> list[str]:
    """A note on texts that look ordinary but tokenize otherwise, as pasted ones may. They are not changed."""
    odd = [
        text
        for text in texts
        if isinstance(text, str)
        and not text.isascii()
        and (
            re.search("[\u00a0\u00ad\u200b\u202f\ufeff]", text) or not unicodedata.is_normalized("NFC", text)
        )
    ]
    if not odd:
        return []
    return [
        f"{len(odd):,} {what} have no-break spaces, invisible characters or detached accents, such as "
        f"{odd[0][:60]!a}. They were kept, and give other tokens than typed text does."
    ]
