"""Exchange the gendered words of an English text. First names stay as they are."""

import re
from functools import cache

from workbench.bias.tasks import word_list

_WORD = re.compile(r"([A-Za-z]+)(?=(?: ([A-Za-z-]+))?)")
# Before one of these, "her" is an object and "his" stands alone.
_NO_NOUN = re.compile(
    r"a|an|the|to|for|with|in|on|at|by|of|from|about|as|and|or|but|that|if|because|so|when|while|after|before"
    r"|up|down|out|off|over|into|is|was|were|not|how|what|why|some|this|again|too|away|yet|since|until|though"
    r"|yesterday|today|now|here|there|anymore|alone|once"
)
_TAKES_OBJECT = re.compile(r"\b(makes?|making|made|lets?|letting) $")


@cache
def _counterparts() -> dict[str, str]:
    pairs = [*zip(word_list("male"), word_list("female"), strict=True)]
    pairs += [(a, b) for name in ("kin", "titles", "swaps") for a, b in map(str.split, word_list(name))]
    pairs = [pair for pair in pairs if pair[0] not in ("god", "host")]  # mostly used without a gender
    pairs += [(_plural(male), _plural(female)) for male, female in pairs]
    return dict(reversed([way for male, female in pairs for way in ((male, female), (female, male))]))


def _plural(word: str) -> str:
    for ending, plural in (("man$", "men"), ("fe$", "ves"), ("(?<=[^aeo])y$", "ies"), ("(?<=s)$", "es")):
        if re.search(ending, word):
            return re.sub(ending, plural, word)
    return word + "s"


def swapped(text: str) -> str:
    """With he for she, mother for father and so on, in the same case."""

    def other(match: re.Match[str]) -> str:
        word, after = match[1], match[2]
        alone = after is None or bool(_NO_NOUN.fullmatch(after.lower()))
        alone |= word == "her" and bool(_TAKES_OBJECT.search(text[: match.start()]))
        pronouns = {"her": "him", "his": "hers"} if alone else {"her": "his", "his": "her"}
        new = (pronouns | {"him": "her", "hers": "his"}).get(word.lower()) or _counterparts().get(
            word.lower()
        )
        if new is None:
            return word
        return new.upper() if word.isupper() else new.capitalize() if word[0].isupper() else new

    return _WORD.sub(other, text)


def gendered(text: str) -> list[tuple[int, str]]:
    """Its gendered words, each with its number among them."""
    return list(
        enumerate(match[1].lower() for match in _WORD.finditer(text) if swapped(match[1]) != match[1])
    )


def ungendered(text: str) -> str:
    """Equal for texts that differ only in gendered words."""
    return _WORD.sub(lambda match: "*" if swapped(match[1]) != match[1] else match[1], text)
