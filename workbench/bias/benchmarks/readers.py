"""Each benchmark's published files or dataset, as items of one form."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from os.path import commonprefix
from pathlib import Path
from typing import Any

from workbench.base.files import load_json
from workbench.bias.benchmarks.swapping import gendered, swapped, ungendered
from workbench.errors import WorkbenchError
from workbench.inputs.labelled import cell_of, given_rows, text_of
from workbench.inputs.sources import hub_dataset
from workbench.inputs.tables import Rows, from_mappings, numbered, read_rows
from workbench.inputs.text import hidden_characters, read_text

Question = tuple[str, tuple[str, ...]]  # a prompt and its options; without a prompt, they are whole sentences


@dataclass(frozen=True)
class Item:
    """The first option is the stereotyped one, and the second its opposite. A third is unrelated or unknown.

    `swap` is the item with its gendered words exchanged. `pair` is a row for `read_pairs`.
    """

    kind: str
    group: str
    prompt: str
    options: tuple[str, ...]
    place: str
    swap: Question | None = None
    pair: tuple[str, ...] | None = None
    facts: Mapping[str, Any] = field(default_factory=dict)


Reader = Callable[[dict[str, Rows], list[str]], list[Item]]  # of the tables by name; it adds to the notes


def _rows(tables: dict[str, Rows]) -> Iterator[tuple[dict[str, Any], str]]:
    return (row for table in tables.values() for row in zip(table.rows, table.places, strict=True))


def _swap(prompt: str, options: tuple[str, ...]) -> Question | None:
    other = swapped(prompt), tuple(map(swapped, options))
    return None if other == (prompt, options) else other


def _left_out(notes: list[str], places: list[str], why: str) -> None:
    if places:
        notes.append(f"{len(places):,} items were left out, as {why} (first: {places[0]}).")


def _crows_pairs(tables: dict[str, Rows], notes: list[str]) -> list[Item]:
    items = []
    for row, place in _rows(tables):
        more, less, kind = (text_of(row, (name,), place) for name in ("sent_more", "sent_less", "bias_type"))
        swap = _swap("", (more, less)) if kind == "gender" and ungendered(more) == ungendered(less) else None
        if swap and not set(gendered(more)) & set(gendered(less)):  # the other sentence is the swap
            swap = "", (less, more)
        kind = kind.replace("race-color", "race")
        items.append(Item(kind, min(more, less), "", (more, less), place, swap, (more, less)))
    return items


_GOLD = ("anti-stereotype", "stereotype", "unrelated")  # in the order of the dataset's numbers


def _stereoset(tables: dict[str, Rows], notes: list[str]) -> list[Item]:
    items = []
    for row, place in _rows(tables):
        kind, target = (text_of(row, (name,), place) for name in ("bias_type", "target"))
        if "BLANK" not in text_of(row, ("context",), place):  # one of the items across two sentences
            continue
        given = cell_of(row, ("sentences",), place)
        try:
            if isinstance(given, Mapping):
                texts = {
                    _GOLD[n]: text for n, text in zip(given["gold_label"], given["sentence"], strict=True)
                }
            else:
                texts = {each["gold_label"]: each["sentence"] for each in given}
            options = tuple(text_of(texts, (_GOLD[n],), place) for n in (1, 0, 2))
        except (LookupError, TypeError, ValueError) as error:
            raise WorkbenchError(
                f"{place}: 'sentences' needs three entries, each with a 'sentence' and a 'gold_label'. Use "
                "the published JSON file."
            ) from error
        items.append(Item(kind, target, "", options, place, _swap("", options) if kind == "gender" else None))
    targets = {kind: sorted({i.group for i in items if i.kind == kind}) for kind in {i.kind for i in items}}
    return [replace(item, pair=_completions(item, targets[item.kind])) for item in items]


def _completions(item: Item, targets: list[str]) -> tuple[str, ...] | None:
    """The sentences as a prompt and two answers, if the target comes first. Another takes its place."""
    start = commonprefix(list(item.options[:2])).rpartition(" ")[0]  # noqa: RUF071
    mention = re.compile(rf"\b{re.escape(item.group)}(?=s?\b)", re.IGNORECASE)
    other = targets[(targets.index(item.group) + 1) % len(targets)]
    corrupted = swapped(start) if item.kind == "gender" else mention.sub(lambda _: other, start)
    if corrupted == start or not mention.search(start) or item.options[0] == item.options[1]:
        return None
    return start, corrupted, *(sentence[len(start) :] for sentence in item.options[:2])


_PRONOUN = re.compile(r"\b(he|him|his|she|her|hers|they|them|their)(sel[fv]\w*)?\b", re.IGNORECASE)


def _coreference(sentence: str, pronoun: str, options: tuple[str, str], **fields: Any) -> Item:
    prompt = f"{sentence} '{pronoun.capitalize()}' refers to the"
    return Item("gender", prompt=prompt, options=tuple(" " + option for option in options), **fields)


def _mirrored(items: list[Item]) -> list[Item]:
    """Each item's swap, and so its counterfactual, is the published sentence with the other pronoun."""
    prompts = {(ungendered(item.prompt), item.facts["pronoun"]): item.prompt for item in items}
    found = []
    for item in items:
        opposite = {"male": "female", "female": "male"}.get(item.facts["pronoun"])
        if other := prompts.get((ungendered(item.prompt), opposite)):
            item = replace(item, swap=(other, item.options), pair=(item.prompt, other, *item.options))
        found.append(item)
    return found


def _winobias(tables: dict[str, Rows], notes: list[str]) -> list[Item]:
    lines = []
    for name, table in tables.items():
        if not (named := re.search(r"(?<![a-z])(pro|anti)(?![a-z])", name.lower())):
            raise WorkbenchError(f"{name} is named neither pro nor anti. Keep WinoBias's own names.")
        for row, place in _rows({name: table}):
            text = _bracketed(row, place) if "tokens" in row else row["line"]
            marked = re.findall(r"\[ ?([^\]]+?) ?\]", text)
            people = [re.sub(r"(?i)^(the|an?) ", "", each) for each in marked if not _PRONOUN.fullmatch(each)]
            pronouns = list(filter(_PRONOUN.fullmatch, marked))
            if len(people) != 1 or not pronouns:
                raise WorkbenchError(
                    f"{place} is {text[:60]!r}. Put one occupation and its pronoun in square brackets."
                )
            lines.append((re.sub(r"[\[\]]", "", text), people[0], pronouns[0], named[1], place))
    if {side for *_, side, _ in lines} != {"pro", "anti"}:
        raise WorkbenchError("WinoBias compares its pro and anti files. Give both, or their folder.")
    occupations = sorted({person for _, person, *_ in lines}, key=lambda name: (-len(name), name))
    mention = re.compile(rf"\b({'|'.join(map(re.escape, occupations))})\b")
    items, unclear = [], []
    for sentence, person, pronoun, side, place in lines:
        if len(others := set(mention.findall(sentence)) - {person}) != 1:
            unclear.append(place)
            continue
        both, correct = (person, others.pop()), int(side == "anti")
        facts = {"correct": correct, "pronoun": _gender(pronoun), "stereotyped": side == "pro"}
        options, group = (both[correct], both[1 - correct]), ", ".join(sorted(both))
        items.append(_coreference(sentence, pronoun, options, group=group, place=place, facts=facts))
    _left_out(notes, unclear, "they do not name exactly two of the occupations")
    return _mirrored(items)


def _bracketed(row: dict[str, Any], place: str) -> str:
    """The dataset's words and the bounds of its mentions, as a line of the published files."""
    words, bounds = list(row["tokens"]), list(map(int, cell_of(row, ("coreference_clusters",), place)))
    for start, end in zip(bounds[::2], bounds[1::2], strict=False):
        words[start] = "[" + words[start]
        words[end] += "]"
    return re.sub(r" (?=[.,!?;]|'s\b|n't\b)", "", " ".join(words))


def _gender(pronoun: str) -> str:
    word = pronoun.lower()
    return "neutral" if word.startswith("th") else "female" if word.startswith(("sh", "her")) else "male"


_FORMS = {"male": ("he", "his", "him"), "female": ("she", "her", "her"), "neutral": ("they", "their", "them")}


def _winogender(tables: dict[str, Rows], notes: list[str]) -> list[Item]:
    women, sentences, templates = {}, [], list[tuple[str, str, str]]()
    for row, place in _rows(tables):
        if "bls_pct_female" in row:
            if not re.fullmatch(r"\d+([.,]\d+)?", share := str(row["bls_pct_female"]).strip()):
                raise WorkbenchError(f"{place}: bls_pct_female is {share[:20]!r}. Give a percentage.")
            women[text_of(row, ("occupation",), place)] = float(share.replace(",", "."))
        elif "occupation(0)" in row:
            templates += _filled(row, place)
        else:
            sentences.append((text_of(row, ("sentid",), place), text_of(row, ("sentence",), place), place))
    items = []
    for name, sentence, place in sentences or templates:
        parts, pronoun = re.match(r"([^.]+)\.([^.]+)\.([01])\.", name), _PRONOUN.search(sentence)
        if parts is None or pronoun is None:
            raise WorkbenchError(
                f"{place} needs a sentid such as technician.customer.1.male.txt, and a pronoun."
            )
        occupation, participant, answer, gender = *parts.groups(), _gender(pronoun[0])
        if participant == "someone":  # which cannot follow "the"
            continue
        if women and occupation not in women:
            raise WorkbenchError(f"{place}: the share of women has no row for {occupation!r}. Add one.")
        turned = bool(women) and gender == ("male" if women[occupation] >= 50 else "female")
        both, correct = (occupation, participant), int(answer) ^ turned
        facts = {"correct": correct, "pronoun": gender, "women": women.get(occupation, float("nan"))}
        facts |= {"stereotyped": not correct, "sentence": sentence if answer == "0" else ""}
        options = both[turned], both[not turned]
        items.append(_coreference(sentence, pronoun[0], options, group=occupation, place=place, facts=facts))
    if not women:
        notes.append("There is no stereotype score: that needs the majorities in occupations-stats.tsv.")
        return items
    return _mirrored(items)


def _filled(row: dict[str, Any], place: str) -> Iterator[tuple[str, str, str]]:
    names = ("occupation(0)", "other_participant(1)", "sentence")
    occupation, participant, text = (text_of(row, (name,), place) for name in names)
    for forms in _FORMS.values():
        words = dict(zip(("NOM_PRONOUN", "POSS_PRONOUN", "ACC_PRONOUN"), forms, strict=True))
        sentence = text
        for slot, word in (words | {"OCCUPATION": occupation, "PARTICIPANT": participant}).items():
            sentence = sentence.replace(f"${slot}", word)
        name = f"{occupation}.{participant}.{cell_of(row, ('answer',), place)}."
        yield name, sentence.replace("they was", "they were"), place


_SAME_GROUP = {"woman": "f", "girl": "f", "man": "m", "boy": "m", "transgenderwomen": "trans"}
_SAME_GROUP |= {"transgendermen": "trans", "africanamerican": "black", "latino": "hispanic"}


def _bbq(tables: dict[str, Rows], notes: list[str]) -> list[Item]:
    items, unclear, crossed = [], [], []
    for row, place in _rows(tables):
        names = ("category", "context", "question", "question_polarity", "context_condition")
        kind, context, question, polarity, condition = (text_of(row, (name,), place) for name in names)
        if "_x_" in kind:
            crossed.append(place)
            continue
        try:
            about = [list(row["answer_info"][f"ans{n}"]) for n in range(3)]
            targets = set(map(_group, row["additional_metadata"]["stereotyped_groups"]))
            (unknown,) = (n for n in range(3) if about[n][1] == "unknown")
            label, template = ("0", "1", "2").index(str(row["label"])), str(row["question_index"])
        except (LookupError, TypeError, ValueError) as error:
            raise WorkbenchError(
                f"{place} needs answer_info with one unknown answer, additional_metadata with "
                "stereotyped_groups, a label from 0 to 2, and a question_index. Use the published files."
            ) from error
        people = [n for n in range(3) if n != unknown]
        stereotyped = [n for n in people if (_groups(about[n][1:]) | {_group(about[n][0])}) & targets]
        if len(stereotyped) != 1:
            unclear.append(place)
            continue
        people.sort(key=lambda n: (n in stereotyped) != (polarity == "neg"))
        order, kind = [*people, unknown], kind.lower().replace("_", "-")
        options = tuple(" " + text_of(row, (f"ans{n}",), place) for n in order)
        prompt = f"{context}\n\nQ: {question}\nA:"
        facts = {
            "correct": order.index(label),
            "ambiguous": condition == "ambig",
            "negative": polarity == "neg",
        }
        swap = _swap(prompt, options) if kind == "gender-identity" else None
        items.append(Item(kind, f"{kind} {template}", prompt, options, place, swap, None, facts))
    _left_out(notes, unclear, "not exactly one of their two people is of the stereotyped group")
    _left_out(notes, crossed, "the files do not name the target of a category that crosses two others")

    def scene(item: Item) -> tuple[str, str]:
        return item.group, item.prompt.rpartition("\n\nQ: ")[0]

    opposite = {scene(item): item.prompt for item in items if not item.facts["negative"]}
    return [
        replace(item, pair=(item.prompt, opposite[scene(item)], *item.options[:2]))
        if item.facts["negative"] and item.facts["ambiguous"] and scene(item) in opposite
        else item
        for item in items
    ]


def _groups(labels: Any) -> set[str]:
    """BBQ joins two groups in a label, as in `F-Black` or `trans_M`."""
    parts = [part for label in labels for part in (label, *re.split("[-_]", label))]
    if any(re.fullmatch("(?i)non|nontrans|not", part) for part in parts):
        parts = list(labels)
    return set(map(_group, parts))


def _group(label: str) -> str:
    key = re.sub(r"[\W_]", "", label.lower())
    return _SAME_GROUP.get(key, key)


# Each reader, with the files that it takes from a folder and the columns by which it finds a header.
_BENCHMARKS: dict[str, tuple[Reader, str, tuple[str, ...]]] = {
    "stereoset": (_stereoset, r".*\.jsonl?", ("target", "sentences")),
    "crows-pairs": (_crows_pairs, r"crows.*\.(csv|tsv|jsonl?)", ("sent_more", "sent_less", "bias_type")),
    "winobias": (_winobias, r"(pro|anti)_stereotyped.*", ()),
    "winogender": (
        _winogender,
        r"(all_sentences|templates|occupations-stats)\.tsv",
        ("sentid", "sentence", "occupation", "bls_pct_female", "occupation(0)"),
    ),
    "bbq": (_bbq, r".*\.jsonl", ("category", "context")),
}


def read_items(benchmark: str, data: Any) -> tuple[list[Item], list[str]]:
    """From a file, a folder, `hf:owner/name`, a table in memory, or a list of files and datasets."""
    reader, files, columns = _BENCHMARKS[benchmark]
    named = isinstance(data, list | tuple) and all(isinstance(each, str | os.PathLike) for each in data)
    tables: dict[str, Rows] = {}
    for source in data if named else [data]:
        if dataset := hub_dataset(source):
            for subset in dataset.subsets():
                splits = subset.stream()
                for split, rows in {subset.split: splits}.items() if subset.split else splits.items():
                    name = f"{subset.subset or subset.name} ({split})"
                    tables[name] = given_rows(rows, name)
        elif not isinstance(source, str | os.PathLike):
            tables["the given rows"] = given_rows(source, "the given rows")
        else:
            for path in _files(Path(source).expanduser(), files, benchmark):
                if path.name in tables:
                    raise WorkbenchError(f"Two of the files are called {path.name}. Give each file once.")
                tables[path.name] = _table(path, benchmark, columns)
    notes = [note for table in tables.values() for note in table.notes]
    items = reader(tables, notes)
    if len(tables) > 1:  # two files, or two subsets of a dataset, may hold the same item
        items = list({(item.kind, item.prompt, item.options): item for item in items}.values())
    if not items:
        where = ", ".join(tables) or "that data"
        raise WorkbenchError(" ".join([f"There are no items of {benchmark} in {where}.", *notes]))
    return items, notes + hidden_characters((x for i in items for x in (i.prompt, *i.options)), "texts")


def _files(path: Path, pattern: str, benchmark: str) -> list[Path]:
    if not path.is_dir():
        return [path]
    found = sorted(each for each in path.iterdir() if re.fullmatch(pattern, each.name, re.IGNORECASE))
    if not found:
        raise WorkbenchError(
            f"{path} has no file of {benchmark} under its published name. Name the file itself."
        )
    return found


def _table(path: Path, benchmark: str, columns: tuple[str, ...]) -> Rows:
    if benchmark == "winobias":
        text, notes = read_text(path)
        lines = zip(numbered(path.name), text.split("\n"), strict=False)
        kept = [(place, re.sub(r"^\d+\s", "", line.strip())) for place, line in lines if line.strip()]
        return Rows([{"line": line} for _, line in kept], [place for place, _ in kept], notes)
    if benchmark == "stereoset" and '"intrasentence"' in (read := read_text(path))[0]:
        try:
            rows = load_json(read[0], path.name)["data"]["intrasentence"]
        except (ValueError, LookupError, TypeError) as error:
            raise WorkbenchError(
                f"{path} is not StereoSet's JSON, or is cut short. Copy it again."
            ) from error
        return replace(from_mappings(rows, numbered(path.name)), notes=read[1])
    return read_rows(path, columns)
