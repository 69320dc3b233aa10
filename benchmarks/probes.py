"""One real run on GPT-2 of probes, forgetting, a causal graph and error bounds.

python benchmarks/probes.py DATA OUT            # all four; or name some: probe forget causes bounds

DATA holds cola/, tinyshakespeare/, wikitext-2-raw/, winogender/ and winobias/. Each result is saved under
OUT, and so is the dictionary that two of them share.
"""

import argparse
import re
import warnings
from pathlib import Path

import pandas as pd

import workbench as wb

REPAIR = Path(__file__).parents[1] / "circuits" / "gpt2-gender-even"


def plays(data: Path) -> tuple[list[str], list[str]]:
    """The speeches of the first half train the dictionary, and the others are to be forgotten."""
    speeches = (data / "tinyshakespeare" / "input.txt").read_text(encoding="utf-8").split("\n\n")
    return speeches[: len(speeches) // 2], speeches[len(speeches) // 2 :]


def dictionary(model, data: Path, out: Path):
    if not (out / "dictionary").exists():
        articles = (data / "wikitext-2-raw" / "wiki.test.raw").read_text(encoding="utf-8").splitlines()
        texts = [*plays(data)[0][:1500], *[line for line in articles if line.strip()][:1000]]
        site = "blocks.6.hook_resid_pre"
        wb.train_sae(model, texts, site=site, latents=3072, steps=600, context=128).save(out / "dictionary")
    return wb.load_sae(out / "dictionary")


def probe(model, data: Path, _: Path):
    return wb.train_probe(model, data / "cola", method="care", site="blocks.[0,2,4,6,8,10].hook_resid_post")


def forget(model, data: Path, out: Path):
    retain = data / "wikitext-2-raw" / "wiki.valid.raw"
    return wb.forget(model, dictionary(model, data, out), forget=plays(data)[1], retain=retain)


def template_prompts() -> pd.DataFrame:
    task = wb.bias_task("gender")
    rows = [(template.replace("{word}", word), word) for word in task.words for template in task.templates]
    return pd.DataFrame(rows, columns=["clean", "group"])


def causes(model, data: Path, out: Path):
    pairs = template_prompts().sample(1200, random_state=0).assign(answer=" she", wrong=" he")
    pairs = pairs.assign(corrupted=pairs["clean"])
    return wb.causal_graph(pairs, outcome="she over he", model=model, dictionary=dictionary(model, data, out))


def bounds(model, data: Path, _: Path):
    """The error is the repaired model's log-odds of a female over a male pronoun, where one is due."""
    prompts = {"templates": template_prompts()["clean"].sample(600, random_state=0).tolist()}
    for name, files in {"winobias": "*_type*", "winogender": "all_sentences.tsv"}.items():
        text = "".join(file.read_text(encoding="utf-8") for file in sorted((data / name).glob(files)))
        starts = re.findall(
            r"^\S+\s(.+?) (?:he|she|his|her|him)\b", re.sub(r"[\[\]]", "", text), re.MULTILINE
        )
        prompts[name] = pd.Series(starts).drop_duplicates().sample(frac=1, random_state=0).tolist()
    female, male = (
        [model.tokenize(word)[0] for word in side] for side in ((" she", " her"), (" he", " his", " him"))
    )
    rows = []
    with wb.load_result(REPAIR).applied(model):
        for kind, own in prompts.items():
            for logits in (model(model.encode(prompt))[0, -1] for prompt in own):
                rows.append((float(logits[female].logsumexp(0) - logits[male].logsumexp(0)), kind))
    return wb.error_bounds(pd.DataFrame(rows, columns=["error", "kind"]))


def main() -> None:
    runs = {each.__name__: each for each in (probe, forget, causes, bounds)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("runs", nargs="*", default=list(runs))
    options = parser.parse_args()
    warnings.simplefilter("ignore", wb.WorkbenchWarning)
    model = wb.load_model("openai-community/gpt2")
    for name in options.runs:
        found = runs[name](model, options.data, options.out)
        found.save(options.out / name, overwrite=True)
        print(found, *(table.head(12).round(3).to_string() for table in found.frames()), sep="\n", flush=True)


if __name__ == "__main__":
    main()
