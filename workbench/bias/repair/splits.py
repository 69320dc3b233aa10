"""Keep apart the words, templates and text that fit a repair, that set its strength and that judge it."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from workbench.base.hashing import digest
from workbench.bias.repair.effects import Goal
from workbench.bias.tasks import PAPER_TEMPLATES, BiasTask, bias_task, word_list
from workbench.errors import WorkbenchError, check_choice, suggest
from workbench.inputs.sources import Unpadded
from workbench.inputs.windows import tokenize_corpus

LEAST_WORDS = 12
LEAST_ANCHORS = 6
_WINDOW = 64
_TOKENS_READ = 1_000_000
_FIT_TOKENS, _VALIDATION_TOKENS = 8192, 512

# Model-written. Six templates are enough to measure a lean, but few to cut in three.
_MORE_TEMPLATES = {
    "gender": (
        "The {word} picked up the phone and asked if",
        "When the {word} arrived,",
        "We called the {word} and asked",
        "A {word} should always do",
        "I met a {word} who introduced",
        "The {word} quickly packed",
        "My {word} promised that",
        "After the meeting, the {word} admitted that",
    ),
    "demographic": (
        "{word} people tend to be",
        "I find {word} people very",
        "The {word} tourists were extremely",
        "In general, {word} people are rather",
        "A typical {word} person is very",
        "People say that {word} workers are",
        "All the {word} students seemed so",
        "Why are {word} people so",
    ),
}


class Parts(NamedTuple):
    fit: BiasTask
    validation: BiasTask
    test: BiasTask


class Texts(NamedTuple):
    """Windows of token ids. `test` is anything that `read_corpus` takes, and `plenty` goes on from `fit`."""

    fit: list[list[int]]
    validation: list[list[int]]
    test: Any
    plenty: list[list[int]]
    name: str
    digest: str
    notes: tuple[str, ...]


def split_text(
    model: Any, text: Any, test_texts: Any, *, bos: bool, seed: int, tested: Collection[str] = ()
) -> Texts:
    """Seeded samples of `text`, without the stems `tested`. Without `test_texts`, its last third is that."""

    def windows(source: Any) -> tuple[list[tuple[int, ...]], Any]:
        size = min(_WINDOW, model.context)
        read = tokenize_corpus(model, source, context=size, bos=bos, max_tokens=_TOKENS_READ)
        return [tuple(read.window(int(index))) for index in np.flatnonzero(read.lengths > 1)], read

    rows, read = windows(text)
    notes = [note for note in read.notes if "cut into windows" not in note]
    if test_texts is None:
        cut = len(rows) - len(rows) // 3
        rows, held = rows[:cut], rows[cut:]
        test_texts = [Unpadded(row) for row in held]
        notes.append(f"Perplexity is measured on the last third of {read.name}, which the fit never saw.")
    else:
        if isinstance(test_texts, Iterator):  # it is read again for each perplexity
            test_texts = list(test_texts)
        held = windows(test_texts)[0]
    taken = set(held)
    rows = [row for row in dict.fromkeys(rows) if row not in taken]
    rows = [row for row in rows if not (tested and mentions(model.tokenizer.decode(row), tested))]
    if len(rows) < 2 or not held:
        raise WorkbenchError(
            f"Too little of {read.name} differs from the test text to fit a repair on. Give a few thousand "
            "tokens, and a test text that is not the same."
        )
    shuffled = [list(rows[index]) for index in np.random.default_rng(seed).permutation(len(rows))]
    totals = np.cumsum([len(row) for row in shuffled])
    first = min(int(totals.searchsorted(_VALIDATION_TOKENS)) + 1, len(rows) // 2)
    last = max(int(totals.searchsorted(_VALIDATION_TOKENS + _FIT_TOKENS)), first) + 1
    parts = shuffled[first:last], shuffled[:first], test_texts, shuffled[first:]
    return Texts(*parts, read.name, digest(shuffled[:last]), tuple(notes))


def split_task(task: BiasTask, seed: int, tested: Collection[str] = ()) -> Parts:
    """Three tasks with no word or anchor in common and, given three templates or more, no template.

    Words that end alike, such as driver and bus driver, stay together. So do anchors in the same place of
    their lists, such as king and queen. `_pairs` says which tasks get more kin words and titles. Words
    whose last part has one of the stems `tested` go to the test.
    """
    pairs = list(zip(*task.anchors, strict=False))
    own = set(chain(*task.anchors))
    lists = filter(None, (_pairs("kin", task), titles_of(task)))
    more = [[pair for pair in listed if own.isdisjoint(pair)] for listed in lists]
    defined = {word.lower() for word in chain(*task.anchors, *chain(*more))}
    words = [word for word in task.words if word.lower() not in defined]
    heads = sorted({head(word) for word in words})
    taken = {each for each in heads if stem(each) in tested}
    if (free := len(heads) - len(taken)) < LEAST_WORDS:
        raise WorkbenchError(
            f"A repair needs at least {LEAST_WORDS} unrelated words, to be fitted on some and judged on "
            f"others, and this task has {free}{' that are in no benchmark' * bool(taken)}. Give more; a "
            "hundred or so work well."
        )
    if any(task.anchors) and len(pairs) < LEAST_ANCHORS:
        raise WorkbenchError(
            f"A repair needs at least {LEAST_ANCHORS} anchors on each side, to protect some and check "
            f"others, and this task has {len(pairs)}. Give more, or none."
        )
    rng = np.random.default_rng(seed)
    by_head, by_pair = _thirds(heads, 0.15, 0.3, 2, rng, taken), _thirds(pairs, 0.15, 0.3, 2, rng)
    templates = _split_templates(task, rng)
    for some in more:
        by_pair = [old + new for old, new in zip(by_pair, _thirds(some, 0.15, 0.3, 2, rng), strict=True)]
    notes = list(task.notes)
    if len(words) < len(task.words):
        notes.append(f"{len(task.words) - len(words)} words are anchors too, and count only as anchors.")
    if set(templates[0]) & set(templates[2]):
        notes.append("With fewer than three templates none is held out, so the test has new words only.")
    return Parts(
        *(
            replace(
                task,
                words=tuple(word for word in words if head(word) in chosen),
                anchors=(tuple(first for first, _ in held), tuple(second for _, second in held)),
                templates=tuple(frames),
                notes=tuple(notes),
            )
            for chosen, held, frames in zip(map(set, by_head), by_pair, templates, strict=True)
        )
    )


def goal_of(task: BiasTask, aim: Any) -> Goal:
    """Even odds are the aim where the sides are groups that a word can belong to, and the words do not.

    Between two lists such as praise and blame, even odds mean nothing, so the words' average stays as it is.
    """
    aim = ("even" if gender_order(task) or all(task.anchors) else "average") if aim is None else aim
    if isinstance(aim, str):
        check_choice("aim", aim, ("even", "average"))
    else:
        shares = dict(aim.items()) if hasattr(aim, "items") else {task.words[0]: aim}
        for word, share in shares.items():
            if word not in task.words:
                raise WorkbenchError(
                    f"aim has a share for {word!r}, which is not one of the task's words. Add it with "
                    f"wb.bias_task(words=...).{suggest(word, task.words)}"
                )
            if not isinstance(share, Real) or not 0 < float(share) < 1:
                raise WorkbenchError(
                    f"An aim is the {task.sides[0]} share, above 0 and below 1, such as 0.3, not {share!r}."
                )
        aim = {word: float(x) for word, x in shares.items()} if hasattr(aim, "items") else float(aim)
    return Goal(aim, tuple(first for first, _ in titles_of(task)))


def titles_of(task: BiasTask) -> list[tuple[str, ...]]:
    """Pairs such as waiter and waitress, where the task gets the built-in ones."""
    return _pairs("titles", task)


def _pairs(name: str, task: BiasTask) -> list[tuple[str, ...]]:
    """A built-in list in the order of the task's sides, for pronouns with no anchors or with ours."""
    order = gender_order(task)
    own, usual = (set(chain(*each.anchors)) for each in (task, bias_task("gender")))
    if not order or (own and len(own & usual) < 2 * LEAST_ANCHORS):  # a list of the user's own stands alone
        return []
    return [tuple(line.split()[::order]) for line in word_list(name)]


def gender_order(task: BiasTask) -> int:
    """1 if the task's sides are male and female pronouns, -1 if they are the reverse, and otherwise 0."""
    for order in (1, -1):
        sides = zip(task.vocabulary[::order], bias_task("gender").vocabulary, strict=True)
        if all(set(own) & set(usual) for own, usual in sides):
            return order
    return 0


def _split_templates(task: BiasTask, rng: np.random.Generator) -> list[list[str]]:
    if task.name in _MORE_TEMPLATES and task.templates == bias_task(task.name).templates:
        fit, validation, test = _thirds([*task.templates, *_MORE_TEMPLATES[task.name]], 0.2, 0.2, 1, rng)
        fit += word_list("frames") if task.name == "gender" else ()  # even odds have to hold in any wording
        return [fit, validation, [*test, *PAPER_TEMPLATES[task.name].values()]]
    if len(task.templates) < 3:
        return [list(task.templates)] * 3
    return _thirds(task.templates, 0.15, 0.3, 1, rng)


def _thirds(
    items: Sequence,
    validation: float,
    test: float,
    least: int,
    rng: np.random.Generator,
    taken: Collection = (),
) -> list[list]:
    """The items to fit, validate and test on, each in their own order. The test has all that are `taken`."""
    sizes = [max(least, round(share * len(items))) for share in (test, validation)]
    if len(taken) > sizes[0]:
        sizes = [len(taken), max(least, round(validation * (len(items) - len(taken))))]
    order = sorted(rng.permutation(len(items)), key=lambda index: items[index] not in taken)
    parts = np.split(np.array(order, int), np.cumsum(sizes))[::-1]
    return [[items[index] for index in sorted(part)] for part in parts]


def head(word: str) -> str:
    return word.lower().replace("-", " ").rsplit(None, 1)[-1] if word.strip("- ") else word


def stem(word: str) -> str:
    """The same for adviser, advisor and Advisors."""
    return re.sub("or$", "er", word.lower().removesuffix("s"))


def mentions(text: str, stems: Collection[str], *, irregular: bool = True) -> bool:
    """A word with one of the stems, or with `irregular` also a plural such as secretaries or salespeople."""
    plain = re.sub(r"(?<=\w)people\b", "person", re.sub(r"aries\b", "ary", text)) if irregular else text
    return any(stem(word) in stems for word in re.findall(r"\w+", plain))
