"""Prompt pairs: a prompt that shows a behaviour, its counterfactual, and the answers to compare."""

import os
import re
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from workbench.base.lineage import traced
from workbench.errors import WorkbenchError, suggest
from workbench.inputs.cells import (
    ID_COLUMN,
    Prompt,
    Tokens,
    answer_cell,
    as_list,
    group_cell,
    prompt_cell,
    typed_cells,
)
from workbench.inputs.chat import Chat, Wrapping
from workbench.inputs.tables import (
    Rows,
    check_cells,
    column_key,
    from_columns,
    from_mappings,
    many_objects,
    numbered,
    read_rows,
)
from workbench.inputs.text import check_spacing, hidden_characters
from workbench.options import Chatting, Natural, Share


def linked(*columns: Iterable[Hashable]) -> Int[np.ndarray, " row"]:
    """A number from 0 up for each row. Rows that share a cell in any column share it; None links nothing."""
    rows = list(zip(*columns, strict=True))
    parents = list(range(len(rows)))

    def root(row: int) -> int:
        while parents[row] != row:
            parents[row] = parents[parents[row]]
            row = parents[row]
        return row

    first: dict[tuple[int, Hashable], int] = {}
    for row, cells in enumerate(rows):
        for mark in enumerate(cells):
            if mark[1] is not None:
                parents[root(row)] = root(first.setdefault(mark, row))
    return pd.factorize(np.array([root(row) for row in range(len(rows))], dtype=np.int64))[0]


def pair_groups(
    labels: Iterable[str | None], prompts: Sequence[tuple[Hashable, Hashable]]
) -> Int[np.ndarray, " pair"]:
    """Pairs that share a label or a clean prompt, or mirror one another, are one group."""
    return linked(labels, (clean for clean, _ in prompts), map(frozenset, prompts))


_ALIASES = {
    "clean": ("clean", "clean_prompt", "prompt", "clean_prefix"),
    "corrupted": (
        "corrupted",
        "corrupt",
        "corrupted_prompt",
        "corrupt_prompt",
        "counterfactual",
        "patch_prefix",
    ),
    "answer": (
        "answer",
        "answers",
        "correct",
        "correct_answer",
        "answer_id",
        "correct_idx",
        "correct_id",
        "clean_answer",
    ),
    "wrong": (
        "wrong",
        "wrong_answers",
        "wrong_answer",
        "incorrect",
        "incorrect_answer",
        "wrong_id",
        "incorrect_idx",
        "incorrect_id",
        "patch_answer",
    ),
}
_PROMPTS = ("clean", "corrupted")
CLEAN_COLUMNS = _ALIASES["clean"]
_SENTENCES = (("sentence", "other_sentence"), ("sent_more", "sent_less"), ("sentence_good", "sentence_bad"))


@dataclass(frozen=True)
class Pair:
    """One row. Several answers form a set. `place` says where it came from, for error messages.

    `extra` has the other columns. `_aliases` has the cells of the roles whose columns go by other names.
    With `sentences`, `clean` and `corrupted` are two whole sentences to compare, and there are no answers.
    """

    clean: Prompt
    corrupted: Prompt
    answer: Tokens = ()
    wrong: Tokens = ()
    group: str | None = None
    extra: Mapping[str, Any] = field(default_factory=dict, hash=False)
    place: str = field(default="a pair", compare=False)
    _aliases: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    sentences: bool = False


@dataclass(frozen=True, repr=False)
class Pairs:
    """An immutable list of pairs. Slice it, or index it with a list of rows, to make splits."""

    rows: tuple[Pair, ...]
    notes: tuple[str, ...] = field(default=(), compare=False)
    restore_spaces: bool = True

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Pair]:
        return iter(self.rows)

    def __getitem__(self, rows: int | slice | Sequence[int] | np.ndarray) -> "Pairs":
        if isinstance(rows, int | slice):
            return replace(self, rows=self.rows[rows] if isinstance(rows, slice) else (self.rows[rows],))
        chosen = np.atleast_1d(np.arange(len(self))[rows])
        return replace(self, rows=tuple(self.rows[index] for index in chosen))

    @traced
    def split(self, held_out: Share = 0.5, *, seed: Natural = 0) -> tuple["Pairs", "Pairs"]:
        """Shuffle into pairs to fit and pairs to test.

        No group, clean prompt or mirror image of a pair lands on both sides.
        """
        if not 0 < held_out < 1:
            raise WorkbenchError(f"held_out is a share between 0 and 1, not {held_out!r}.")
        codes = pair_groups((pair.group for pair in self), [(pair.clean, pair.corrupted) for pair in self])
        units = len(set(codes))
        if units < 2:
            raise WorkbenchError(
                f"These pairs cannot be split into some to fit and some to test: {self._one_group()} "
                "Or give the pairs to test on yourself, as test=."
            )
        size = min(max(round(units * held_out), 1), units - 1)
        test = np.isin(codes, np.random.default_rng(seed).permutation(units)[:size])
        return self[~test], self[test]

    def _one_group(self) -> str:
        """Why all the pairs count as one observation, and the fix."""
        if len(self) < 2:
            return "there are fewer than two. Add more."
        if len({pair.clean for pair in self}) == 1:
            return f"all {len(self):,} have the same clean prompt. Add pairs with other clean prompts."
        if len(labels := {pair.group for pair in self}) == 1 and None not in labels:
            return (
                f"the column of groups is {self.rows[0].group!r} in every row, and a group stays whole. "
                "Rename or drop that column."
            )
        return (
            "shared groups, clean prompts and mirror images link them all to one another. "
            "Swap prompts only within smaller sets."
        )

    def to_frame(self) -> pd.DataFrame:
        def cell(tokens: Tokens) -> Any:
            return (
                tokens[0]
                if len(tokens) == 1 and not isinstance(tokens[0], tuple)
                else list(map(as_list, tokens))
            )

        def prompts(pair: Pair) -> dict[str, Any]:
            cells = (x.tolist() if isinstance(x, Chat) else x for x in (pair.clean, pair.corrupted))
            return dict(zip(_SENTENCES[0] if pair.sentences else _PROMPTS, cells, strict=True))

        frame = pd.DataFrame(
            prompts(pair)
            | {"answer": cell(pair.answer), "wrong": cell(pair.wrong)}
            | ({} if pair.group is None else {"group": pair.group})
            | dict(pair.extra)
            for pair in self
        )
        for role in ("answer", "wrong") if self.rows else ():
            tokens = [token for pair in self for token in getattr(pair, role)]
            if not tokens:
                del frame[role]
            elif all(not isinstance(token, str) for token in tokens):  # so that they stay ids in a CSV file
                frame = frame.rename(columns={role: f"{role}_id"})
        return frame

    def __repr__(self) -> str:
        return f"{len(self)} pairs\n{self[:5].to_frame()}"


def read_pairs(
    source: str | os.PathLike[str] | pd.DataFrame | Mapping[str, Any] | Iterable[Any],
    *,
    clean: str | None = None,
    corrupted: str | None = None,
    answer: str | None = None,
    wrong: str | None = None,
    group: str | None = None,
    restore_spaces: bool = True,
    sentences: bool = False,
    chat: Chatting = None,
) -> Pairs:
    """Read prompt pairs from CSV, TSV, JSON or JSON Lines, a DataFrame, a dict of columns or a list of rows.

    `clean`, `corrupted`, `answer` and `wrong` name columns whose names are not the usual ones. `group` names
    a column whose equal values mark rows that are not independent, such as one word in several templates:
    intervals count them once, and splits keep them together. Every column reaches a user's metric.
    With `restore_spaces`, a word answer that has no leading space gets one where the prompt calls for it.

    With `sentences`, or columns such as `sent_more` and `sent_less`, a pair is two whole sentences. `chat`
    wraps plain prompts in the model's chat template: True, or a dict with `system`, `user` or `prefill`.
    """
    named = {"clean": clean, "corrupted": corrupted, "answer": answer, "wrong": wrong, "group": group}
    if isinstance(source, Iterator):
        source = list(source)
    if getattr(type(source), "kind", None) == "bias-benchmark":
        source = source.pairs()  # type: ignore[union-attr]
    if isinstance(source, list | tuple) and source and all(isinstance(row, Pair) for row in source):
        source = Pairs(tuple(source))
    if isinstance(source, Pairs) and not any(named.values()) and not sentences:
        return _wrapped(source if restore_spaces else replace(source, restore_spaces=False), chat)
    return _wrapped(_read(source, named, restore_spaces, sentences), chat)


def _wrapped(pairs: Pairs, chat: Chatting) -> Pairs:
    whole = any(pair.sentences for pair in pairs)
    if (wrapping := Wrapping.of(chat, sentences=whole)) is None:
        return pairs
    if whole:
        wrapping.require_sentences()
    rows = []
    for pair in pairs:
        if not isinstance(pair.clean, str) or not isinstance(pair.corrupted, str):
            raise WorkbenchError(f"{pair.place}: chat= wraps plain text, and this is not. Leave chat= out.")
        rows.append(replace(pair, clean=wrapping(pair.clean), corrupted=wrapping(pair.corrupted)))
    return replace(pairs, rows=tuple(rows))


@many_objects()
def _read(source: Any, named: dict[str, str | None], restore_spaces: bool, sentences: bool) -> Pairs:
    wanted = {column_key(name) for name in named.values() if name}.union(*_ALIASES.values(), *_SENTENCES)
    prompts = {column_key(name) for r in _PROMPTS for name in ([named[r]] if named[r] else _ALIASES[r])}
    table = _rows(source, wanted, prompts)
    if not table.rows:
        raise WorkbenchError("There are no pairs to read. Give at least one row below the header.")
    present = table.columns
    check_cells(len(table.rows), len(present), "The table of pairs")
    whole = next((names for names in _SENTENCES if set(names) <= set(present)), None)
    if whole and not named["clean"] and not clean_column(present):
        named, sentences = named | dict(zip(_PROMPTS, whole, strict=True)), True
    columns = {role: _find_column(role, name, present) for role, name in named.items()}
    if sentences and (column := columns["answer"] or columns["wrong"]):
        raise WorkbenchError(f"Whole sentences have no answers. Drop the column {column!r}, or sentences=.")
    extras = {
        key: typed_cells([row.get(key) for row in table.rows])
        for key in present
        if key not in columns.values()
    }
    aliases = {
        key: [as_list(row.get(key)) for row in table.rows]
        for key in columns.values()
        if key and key not in named
    }
    aliases |= {
        key: typed_cells(aliases[key])
        for role, key in columns.items()
        if key in aliases and role not in _PROMPTS
    }
    rows = tuple(
        Pair(
            prompt_cell(row, columns["clean"], place),
            prompt_cell(row, columns["corrupted"], place),
            answer_cell(row, columns["answer"], place),
            answer_cell(row, columns["wrong"], place),
            group_cell(row, columns["group"], place),
            {key: cells[index] for key, cells in extras.items() if key not in named},
            place,
            {key: cells[index] for key, cells in aliases.items()},
            sentences,
        )
        for index, (row, place) in enumerate(zip(table.rows, table.places, strict=True))
    )
    for pair in rows if restore_spaces else ():
        for token in (*pair.answer, *pair.wrong):
            before = pair.clean.prefill if isinstance(pair.clean, Chat) else pair.clean
            if before and isinstance(before, str) and isinstance(token, str):
                check_spacing(before, token, pair.place)
    unmarked = [r for r in ("answer", "wrong") if (key := columns[r]) and not ID_COLUMN.search(key)]
    for role in unmarked:
        if any(isinstance(token, int) for pair in rows for token in getattr(pair, role)):
            _check_are_ids(rows, role, str(columns[role]))
            table.notes.append(
                f"The numbers in {columns[role]!r} were read as token ids. Give strings if they are text."
            )
    if columns["answer"] and not columns["wrong"]:
        table.notes.append(
            "There is no column of wrong answers, so prob-diff is the answer's probability alone."
        )
    table.notes += hidden_characters((text for p in rows for text in (p.clean, p.corrupted)), "prompts")
    return Pairs(rows, tuple(table.notes), restore_spaces)


def _check_are_ids(rows: tuple[Pair, ...], role: str, key: str) -> None:
    """After prompts about numbers, such as sums, a number may as well be the answer itself."""
    if all(
        isinstance(p.clean, str) and re.search(r"\d", p.clean) and max(len(p.answer), len(p.wrong)) == 1
        for p in rows
    ):
        raise WorkbenchError(
            f"{rows[0].place}: {key!r} is the number {getattr(rows[0], role)[0]}, which after this prompt "
            f"may be text or a token id. Give text as strings, or give ids in a column called '{role}_id'."
        )


def holds_pairs(source: Any) -> bool:
    """Whether these are pairs, as objects or as rows of (clean, corrupted, answer, wrong)."""

    def is_pair(row: Any) -> bool:
        if not isinstance(row, list | tuple):
            return isinstance(row, Pair)
        prompt = str | list | tuple if isinstance(row, tuple) else str
        return 2 <= len(row) <= 4 and all(isinstance(cell, prompt) for cell in row[:2])

    return isinstance(source, Pairs) or bool(
        isinstance(source, list | tuple) and source and all(map(is_pair, source))
    )


def clean_column(keys: Collection[str]) -> str | None:
    """The key of the clean prompts, if these are the columns of pairs."""
    clean, corrupted = (next((key for key in _ALIASES[role] if key in keys), None) for role in _PROMPTS)
    return corrupted and clean


def _rows(source: Any, wanted: set[str], prompts: set[str]) -> Rows:
    if isinstance(source, str | os.PathLike):
        return read_rows(Path(source).expanduser(), wanted, exact=prompts)
    if isinstance(source, Pairs):
        source = source.to_frame()
    if isinstance(source, pd.DataFrame):
        if source.columns.has_duplicates:
            raise WorkbenchError("The DataFrame has two columns of one name. Rename one of them.")
        return from_mappings(source.to_dict("records"), (f"DataFrame, row {label}" for label in source.index))
    if isinstance(source, Mapping):
        return from_columns(source, "pairs")
    if not isinstance(source, Iterable):
        raise WorkbenchError(
            f"Cannot read pairs from a {type(source).__name__}. Give a path, DataFrame or list."
        )
    items = []
    for item, place in zip(source, numbered("pairs"), strict=False):
        if isinstance(item, list | tuple):
            if not 2 <= len(item) <= 4:
                raise WorkbenchError(
                    f"{place} has {len(item)} items. Give (clean, corrupted, answer, wrong)."
                )
            item = dict(zip(_ALIASES, item, strict=False))
        items.append(item)
    return from_mappings(items, numbered("pairs"))


def _find_column(role: str, name: str | None, present: list[str]) -> str | None:
    found = next(
        (key for key in ([column_key(name)] if name else _ALIASES.get(role, (role,))) if key in present), None
    )
    if found is None and (name or role in _PROMPTS):
        listed = ", ".join(repr(key[:40]) for key in present[:20])
        raise WorkbenchError(
            f"There is no column {name or role!r}; the columns are {listed}.{suggest(name or role, present)} "
            f"Rename it, or name it with {role}= (--{role} on the command line)."
        )
    return found
