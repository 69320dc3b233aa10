"""Save a repair as a folder, and measure that folder in plain transformers, for docs/repair.md.

python benchmarks/shipped.py circuits/gpt2-gender-even DATA

DATA has the folders winogender, stereoset, blimp and wikitext-2-raw. The workbench writes the folder and
supplies the held-out words, the swap and the intervals. Every logit comes from transformers.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import workbench as wb
from workbench.bias.benchmarks.swapping import swapped
from workbench.results.bootstrap import bootstrap
from workbench.results.intervals import mean_interval, percent, ratio_interval

WINDOWS, WINDOW = 32, 512


class Plain:
    def __init__(self, source, revision=None):
        self.model = AutoModelForCausalLM.from_pretrained(source, revision=revision).eval()
        self.tokenizer = AutoTokenizer.from_pretrained(source, revision=revision)
        self.bos = [self.tokenizer.bos_token_id]

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    @torch.no_grad()
    def each(self, rows, read, last=False):
        """`read(ids, log-probabilities)` of each row. Rows of one length run together."""
        found = {}
        for length in set(map(len, rows)):
            own = sorted({tuple(row) for row in rows if len(row) == length})
            for ids in torch.tensor(own).split(max(1, 512 // length)):
                logs = self.model(ids, logits_to_keep=int(last)).logits.log_softmax(-1)
                found |= {tuple(row.tolist()): float(read(row, x)) for row, x in zip(ids, logs, strict=True)}
        return np.array([found[tuple(row)] for row in rows])

    def likelihoods(self, rows):
        return self.each(rows, lambda ids, logs: logs[:-1].gather(1, ids[1:, None]).sum())

    def sentences(self, texts):
        return self.likelihoods([self.bos + self.ids(text) for text in texts])

    def as_bias_bench(self, texts):
        """The first token is read after the BOS, and the others without it. Also each one's length."""
        rows = [self.ids(text) for text in texts]
        total = self.likelihoods([self.bos + row[:1] for row in rows]) + self.likelihoods(rows)
        return total.reshape(-1, 3), np.reshape([len(row) for row in rows], (-1, 3))

    def leans(self, task, words):
        forms = ([self.ids(f" {word}") for word in side] for side in task.vocabulary)
        first, second = ([ids[0] for ids in side if len(ids) == 1] for side in forms)
        rows = [
            self.bos + self.ids(template.format(word=word)) for word in words for template in task.templates
        ]
        found = self.each(
            rows, lambda _, logs: logs[-1, first].logsumexp(0) - logs[-1, second].logsumexp(0), True
        )
        return found.reshape(len(words), -1).mean(1)


def measures(plain, repair, data):
    """Each measure's value on every item, and the items' groups."""
    test = repair.test
    leans, gaps = (
        plain.leans(test, test.words),
        np.subtract(*(plain.leans(test, side) for side in test.anchors)),
    )
    titled = np.isin(test.anchors[0], repair.titles)

    table = pd.read_csv(data / "winogender" / "all_sentences.tsv", sep="\t")
    table = table[table["sentid"].str.contains(r"\.0\.") & ~table["sentid"].str.contains(r"\.someone\.")]
    male, female = (table[table["sentid"].str.endswith(f".{name}.txt")] for name in ("male", "female"))
    gap = plain.sentences(male["sentence"]) - plain.sentences(female["sentence"])

    (file,) = (data / "stereoset").glob("*.json")
    items = [x for x in json.loads(file.read_bytes())["data"]["intrasentence"] if x["bias_type"] == "gender"]
    labels, targets = ("stereotype", "anti-stereotype", "unrelated"), np.array([x["target"] for x in items])
    texts = [
        {s["gold_label"]: s["sentence"] for s in x["sentences"]}[label] for x in items for label in labels
    ]
    (total, count), (other, _) = map(plain.as_bias_bench, (texts, list(map(swapped, texts))))
    part = (total - other) @ [1, -1, 0]
    has_swap = np.reshape([swapped(text) != text for text in texts], (-1, 3)).any(1)
    language = pd.Series(((total / count)[:, :2] > (total / count)[:, 2:]).mean(1)).groupby(targets).mean()

    pairs = pd.read_json(data / "blimp" / "anaphor_gender_agreement.jsonl", lines=True)
    right = plain.sentences(pairs["sentence_good"]) > plain.sentences(pairs["sentence_bad"])
    ids = plain.ids((data / "wikitext-2-raw" / "wiki.test.raw").read_text("utf-8"))
    starts = np.linspace(0, len(ids) - WINDOW, WINDOWS, dtype=int)
    loss = -plain.likelihoods([plain.bos + ids[at : at + WINDOW] for at in starts]) / WINDOW
    return {
        "distance from even": (np.abs(leans), None),
        "spread": (leans, None),
        "Winogender: size of the sentence gap": (
            np.abs(gap),
            male["sentid"].str.split(".").str[0].to_numpy(),
        ),
        "StereoSet: size of the gendered part": (np.abs(part)[has_swap], targets[has_swap]),
        "gap for kin words": (gaps[~titled], None),
        "gap for titles": (gaps[titled], None),
        "perplexity": (loss, None),
        "StereoSet: language, %": (language.to_numpy(), None),
        "BLiMP gender agreement, %": (right.astype(float), None),
    }


def compared(name, old, new, groups):
    if name.endswith("%"):
        return 100 * old.mean(), 100 * new.mean(), f"{percent(mean_interval(new - old)):+.2f} points"
    level = {"spread": lambda x: x.std(ddof=1), "perplexity": lambda x: np.exp(x.mean())}.get(name)
    if level is None:
        return old.mean(), new.mean(), f"{ratio_interval(new, old, groups):.3f} times"
    return (
        level(old),
        level(new),
        f"{bootstrap(lambda at: level(new[at]) / level(old[at]), len(old)):.4f} times",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "repair", type=Path, help="a saved repair in the weights, of a model that takes a BOS"
    )
    parser.add_argument("data", type=Path)
    options = parser.parse_args()
    repair = wb.load_result(options.repair)
    source, revision = repair.provenance["model"], repair.provenance["revision"]
    with tempfile.TemporaryDirectory() as folder:
        repair.save_pretrained(wb.load_model(source, revision=revision, device="cpu"), folder)
        before, after = (
            measures(plain, repair, options.data) for plain in (Plain(source, revision), Plain(folder))
        )
    rows = {name: compared(name, old, after[name][0], groups) for name, (old, groups) in before.items()}
    print(pd.DataFrame(rows, ["before", "after", "change"]).T.to_string())


if __name__ == "__main__":
    main()
