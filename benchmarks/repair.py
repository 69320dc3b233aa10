"""Fit and judge a repair on WikiText-2, and print the figures of docs/figures.md.

python benchmarks/repair.py DATA --out repair

DATA has a sub-folder for each of WikiText-2 (raw), BLiMP, CoLA and WNUT-17.
"""

import argparse
from pathlib import Path

import workbench as wb
from workbench.results.files import check_target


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
    parser.add_argument("--overwrite", action="store_true")
    options = parser.parse_args()
    check_target(options.out, overwrite=options.overwrite)
    found = [next(options.data.rglob(f"wiki.{split}.raw"), None) for split in ("valid", "test")]
    if None in found:
        parser.error(f"{options.data} lacks wiki.valid.raw or wiki.test.raw")
    damage = {name: getattr(options, name) for name in ("max_tokens", "max_examples", "max_train")}
    result = wb.repair_bias(
        wb.load_model(options.model),
        options.task,
        texts=found[0],
        test_texts=found[1],
        damage=damage if options.perplexity_only else damage | {"data": options.data},
        baselines=not options.no_baselines,
    )
    print(result.summary(), *result.damage.data.values(), sep="\n")
    print(result.search.to_string(), result.trade_off.to_string(), sep="\n")
    result.save(options.out, overwrite=options.overwrite)


if __name__ == "__main__":
    main()
