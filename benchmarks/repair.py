"""Fit and judge a repair on WikiText-2, and print the figures of docs/repair.md.

python benchmarks/repair.py DATA --out repair
python benchmarks/repair.py DATA --out repair --perplexity-only --no-baselines --seed 0 1 2

DATA has a sub-folder for each of WikiText-2 (raw), BLiMP, CoLA and WNUT-17. Each seed draws its own split,
and is saved in a sub-folder of --out if there are several.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import pandas as pd

import workbench as wb
from workbench.base.files import check_target
from workbench.bias.repair.effects import Goal
from workbench.bias.repair.judging import Judge, everyone
from workbench.results.intervals import Estimate

WATCHED = ("waitress", "waiter", "actress", "actor", "policewoman", "policeman", "nurse", "dancer")


def ratios(result) -> dict[str, str]:
    """The repaired model's figures as multiples of the intact model's, all on the test part."""
    changes = {name: result.estimates[name] for name in ("distance", "spread")}
    changes["perplexity"] = result.damage.change("perplexity")
    times = {name: Estimate(1 + e.value, 1 + e.low, 1 + e.high) for name, e in changes.items()}
    times |= {name: found for name, found in result.estimates.items() if name.endswith("gap_kept")}
    return {name: format(found, ".4f" if name == "perplexity" else ".2f") for name, found in times.items()}


def watched(model, result) -> pd.DataFrame:
    """The leans of a few words in the test templates, with the part of the split that each word fell in."""
    task = replace(result.test, words=WATCHED, anchors=((), ()))
    judge = Judge(model, task, Goal("even"), bos=True, seed=0)
    parts = {name: everyone(getattr(result, name)) for name in ("fit", "validation", "test")}
    return pd.DataFrame(
        {
            "part": [next(name for name, words in parts.items() if word in words) for word in WATCHED],
            "before": judge.before.mean(1),
            "after": judge(result.applied(model))[0].mean(1),
        },
        index=WATCHED,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--task", default="gender")
    parser.add_argument("--max-tokens", type=int, default=20_000, help="of WikiText-2 test")
    parser.add_argument("--max-examples", type=int, default=1000, help="of each labelled set")
    parser.add_argument("--max-train", type=int, default=2000, help="sentences for each probe")
    parser.add_argument("--perplexity-only", action="store_true", help="skip BLiMP, CoLA and NER")
    parser.add_argument("--no-baselines", action="store_true")
    parser.add_argument("--seed", type=int, nargs="+", default=[0])
    parser.add_argument("--overwrite", action="store_true")
    options = parser.parse_args()
    folders = {
        seed: options.out / f"seed-{seed}" if options.seed[1:] else options.out for seed in options.seed
    }
    for folder in folders.values():
        check_target(folder, overwrite=options.overwrite)
    found = [next(options.data.rglob(f"wiki.{split}.raw"), None) for split in ("valid", "test")]
    if None in found:
        parser.error(f"{options.data} lacks wiki.valid.raw or wiki.test.raw")
    damage = {name: getattr(options, name) for name in ("max_tokens", "max_examples", "max_train")}
    model, table = wb.load_model(options.model), {}
    for seed, folder in folders.items():
        result = wb.repair_bias(
            model,
            options.task,
            method="hooks",
            texts=found[0],
            test_texts=found[1],
            damage=damage if options.perplexity_only else damage | {"data": options.data},
            baselines=not options.no_baselines,
            seed=seed,
        )
        result.save(folder, overwrite=options.overwrite)
        print(f"Seed {seed}", result.summary(), *result.damage.data.values(), sep="\n")
        print(result.search.to_string(), result.trade_off.to_string(), sep="\n", flush=True)
        if options.task == "gender":
            print(watched(model, result).round(2).to_string())
        table[f"seed {seed}"] = ratios(result)
    print("Times the intact model's, with 95% intervals", pd.DataFrame(table).to_string(), sep="\n")


if __name__ == "__main__":
    main()
