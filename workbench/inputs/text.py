"""Text as people save it: its encoding, its invisible characters, and the spaces that spreadsheets drop."""

import codecs
import gzip
import io
import math
import re
import unicodedata
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import charset_normalizer

from workbench.base.files import read_bytes
from workbench.errors import WorkbenchError

MAX_BYTES = 100 * 2**20  # of a file that is read whole
MAX_CHARACTERS = 20_000_000  # in one cell or document of a file that is streamed
INVISIBLE = re.compile(r"[\x00-\x08\x0e-\x1f\xa0\xad\u200b\u202f\ufeff]")

# Without its mark, UTF-16 fits almost any even number of bytes, and "The " would be read as Chinese.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_SAMPLE_BYTES = 1 << 20
_SHORT_BYTES = 4096
_NOT_TEXT = {
    b"PK\x03\x04": "an Excel or zip file",
    b"\xd0\xcf\x11\xe0": "an old Excel file",
    b"\x1f\x8b": "a gzip file",
    b"PAR1": "a Parquet file",
    b"%PDF-": "a PDF file",
}


def read_text(path: Path, limit: int = MAX_BYTES) -> tuple[str, list[str]]:
    """A file's text with `\\n` line ends, and a note if its encoding had to be guessed."""
    data, notes = read_bytes(path, limit), list[str]()
    with _decoded(io.BytesIO(data), data, path, notes) as file:
        return _checked(file.read(), path), notes


def read_lines(path: Path, notes: list[str]) -> Iterator[str]:
    """The lines of a file of any size, which may be gzipped. Its start decides the encoding of all of it."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with read_errors(path), opener(path, "rb") as binary:
        sample = binary.read(_SAMPLE_BYTES)
        binary.seek(0)
        with _decoded(binary, sample, path, notes) as file:
            while line := file.readline(MAX_CHARACTERS + 1):
                check_document(len(line), path)
                yield _checked(line, path)


def check_document(characters: int, path: Path) -> None:
    if characters > MAX_CHARACTERS:
        raise WorkbenchError(
            f"{path} has a document over the limit of {MAX_CHARACTERS:,} characters. Break it into lines, "
            "and read it with unit='line'."
        )


@contextmanager
def read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error) as error:
        raise WorkbenchError(f"Cannot read {path}: {error}. Check the path, or copy it again.") from error


def add_note(notes: list[str], note: str) -> None:
    """A corpus may have many files, and each may be read many times."""
    if note not in notes and len(notes) < 10:
        notes.append(note)


@contextmanager
def _decoded(binary: IO[bytes], sample: bytes, path: Path, notes: list[str]) -> Iterator[IO[str]]:
    for start, what in _NOT_TEXT.items():
        if sample.startswith(start):
            raise WorkbenchError(f"{path} is {what}, not text. Save it as CSV or plain text.")
    sample = _whole_characters(sample)
    # All of the sample has to decode, but only one byte is judged for looking like language. Judged on more,
    # valid UTF-8 such as a table of prices can lose to Windows-1252.
    match = charset_normalizer.from_bytes(
        sample,
        cp_isolation=_ENCODINGS,
        preemptive_behaviour=False,
        steps=1,
        chunk_size=1,
        threshold=math.inf,
    ).best()
    if match is None or (sample.startswith(codecs.BOM_UTF8) and not match.bom):
        raise WorkbenchError(f"{path} is not UTF-8, UTF-16 or Windows-1252 text. Save it as UTF-8.")
    if match.encoding == "cp1252":
        add_note(notes, f"{path.name} is not UTF-8, so it was read as Windows-1252.")
    try:
        yield io.TextIOWrapper(binary, match.encoding)  # type: ignore[type-var]
    except UnicodeError as error:
        raise WorkbenchError(f"{path} mixes encodings, or is not text. Save it as UTF-8.") from error


def _whole_characters(sample: bytes) -> bytes:
    """A sample, or a long file that was cut short, may end in half a character, which is no evidence."""
    if len(sample) < _SHORT_BYTES or sample.endswith(b"\n"):
        return sample
    for end in range((len(sample) - 1) // 4 * 4, 0, -4):
        before_a_continuation = 0x80 <= sample[end] < 0xC0
        after_a_surrogate = any(0xD8 <= byte < 0xDC for byte in sample[end - 2 : end])
        if not (before_a_continuation or after_a_surrogate):
            return sample[:end]
    return sample[:0]


def _checked(text: str, path: Path) -> str:
    if "\0" in text:
        raise WorkbenchError(
            f"{path} holds binary data, or UTF-16 without a byte-order mark. Save it as UTF-8 text."
        )
    return text.lstrip("\ufeff").rstrip("\x1a")


def hidden_characters(texts: Iterable[object], what: str) -> list[str]:
    """A note on texts that look ordinary but tokenize otherwise, as pasted ones may. They are not changed."""
    odd = [
        text
        for text in texts
        if isinstance(text, str) and (INVISIBLE.search(text) or not unicodedata.is_normalized("NFC", text))
    ]
    if not odd:
        return []
    return [
        f"{len(odd):,} {what} have no-break spaces, invisible characters or detached accents, such as "
        f"{odd[0][:60]!a}. They were kept, and give other tokens than typed text does."
    ]


_UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")
_AS_GIVEN = "or pass restore_spaces=False to read_pairs if that is meant."


def needs_space(prompt: str, word: str) -> bool:
    """Whether `word` would otherwise be glued to the end of the prompt."""
    if word[0].isdigit():
        return bool(re.search(r"[a-z]{2}$", prompt))
    if not word[0].isalpha():
        return False
    if unicodedata.name(word[0], "").startswith(_UNSPACED_SCRIPTS):
        return False
    last = prompt[-1]
    if last == '"':
        return prompt.count('"') % 2 == 0
    if last in "'\u2019":  # a plural's possessive or a closing quote; not an opening one, or French l'
        return prompt[-2:-1] in ("s", ".", ",", "!", "?")
    opens = unicodedata.category(last) in ("Ps", "Pi", "Pd") or last in "/_@#<"
    return not (last.isspace() or opens or prompt.endswith("|>"))


def check_spacing(prompt: str, answer: str, place: str) -> None:
    """Refuse a pair that can be read with or without a space."""
    if prompt.endswith(" ") and answer.startswith(" "):
        raise WorkbenchError(
            f"{place}: the prompt ends in a space and the answer {answer!r} starts with one. Remove the "
            f"prompt's, {_AS_GIVEN}"
        )
    if answer[0].isdigit() and not needs_space(prompt, answer) and _spaces_its_numbers(prompt, answer):
        raise WorkbenchError(
            f"{place}: the answer {answer!r} would make {prompt[-12:] + answer!r}, and may have lost its "
            f"space. Write {' ' + answer!r}, {_AS_GIVEN}"
        )


def _spaces_its_numbers(prompt: str, answer: str) -> bool:
    """Whether the prompt's own way of writing suggests a space before one more number."""
    if prompt[-1].isspace():
        return False
    if not prompt[-1].isdigit():  # as after "1, 2," or "2 + 2 ="
        return bool(
            re.search(rf"{re.escape(prompt[-1])} \d", prompt) or re.search(r" [-+*=>:]$|[a-z]:$", prompt)
        )
    *earlier, last = re.findall(r"\d+", prompt)
    return len(last + answer) not in map(len, earlier) and len(answer) in map(len, earlier)
