"""A long text gives the tokens of the whole, and only as much of it is held as is read."""

import functools
import json
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from workbench.inputs import windows
from workbench.inputs.windows import tokenize_corpus

STORIES = (Path(__file__).parents[2] / "data" / "stories.txt").read_text("utf-8")[:4000]
RANDOM = np.random.default_rng(0)
TEXTS = {
    "prose": STORIES,
    "one word": "".join(RANDOM.choice(list("ACGT"), 3000)),
    "runs": "a" * 1001 + " " * 700 + "1234567" * 150 + "\n" * 301 + "b.",
    "mixed": "".join(
        RANDOM.choice(["<|end|>", "中文", "。", "e\u0301", " ", "  ", "don't", "🙂", "12"], 1500)
    ),
}


@functools.cache
def encoder(kind):
    """A byte-level tokenizer that groups digits, or one that marks a text's start and merges across words."""
    core = Tokenizer(models.BPE())
    if kind == "bytes":
        split = pre_tokenizers.Split(Regex(r"'t| ?\p{L}+|\d{1,3}| ?[^\s\p{L}\d]+|\s+(?!\S)|\s+"), "isolated")
        core.pre_tokenizer = pre_tokenizers.Sequence(
            [split, pre_tokenizers.ByteLevel(False, use_regex=False)]
        )
    else:
        steps = [normalizers.NFC(), normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        core.normalizer = normalizers.Sequence(steps)
    trainer = trainers.BpeTrainer(
        vocab_size=500, special_tokens=["<|end|>"], show_progress=False, max_token_length=12
    )
    core.train_from_iterator(TEXTS.values(), trainer)
    return lambda text: core.encode(text).ids


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("size", [61, 300])
def test_pieces_give_the_tokens_of_the_whole(monkeypatch, kind, name, size):
    monkeypatch.setattr(windows, "PIECE", size)
    assert list(windows.encode_in_pieces(TEXTS[name], encoder(kind))) == encoder(kind)(TEXTS[name])


def letters(sizes):
    """A model with a token for each character, whose tokenizer lists the size of what it is given."""

    def encode(text, **_):
        sizes.append(len(text))
        return list(map(ord, text))

    return SimpleNamespace(tokenizer=SimpleNamespace(encode=encode))


@pytest.mark.parametrize("unit", ["ab ", "abc"])
def test_a_few_tokens_need_only_the_start_of_a_line(unit):
    text = tokenize_corpus(letters(sizes := []), [unit * 10**6], max_tokens=99)
    assert text.window(0) == list(map(ord, unit * 33))
    assert sum(sizes) < 3 * windows.PIECE


def test_a_whole_line_is_tokenized_a_piece_at_a_time():
    assert tokenize_corpus(letters(sizes := []), ["ab " * 10**5]).tokens == 300_000
    assert max(sizes) < 3 * windows.PIECE


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl", "a.parquet", "ids"])
def test_later_documents_are_not_held(tmp_path, name):
    lines, source = [f"ab{n} " * 100_000 for n in range(10, 70)], tmp_path / name
    if name == "ids":
        source = np.full(10**7, ord("a"), np.uint16)
    elif name == "a.parquet":
        pd.DataFrame({"text": lines}).to_parquet(source)
    else:
        lines = {"a.txt": lines, "a.csv": ["text", *lines], "a.jsonl": map(json.dumps, lines)}[name]
        source.write_text("\n".join(lines))
    tracemalloc.start()
    try:
        text = tokenize_corpus(letters([]), source, context=8, max_tokens=1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert text.window(0) == [ord("a")]
    assert peak < 10**7  # a third of the file
