"""The space between a prompt and its answer, which spreadsheets drop and add."""

import re
import unicodedata

from workbench.errors import WorkbenchError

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
