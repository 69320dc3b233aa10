"""A model's intact scores, and what ablating its top gender edges costs."""

import argparse
from pathlib import Path

import workbench as wb
from workbench.base.files import check_target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="folder with WikiText-2, CoLA, BLiMP and NER sub-folders")
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--edges", type=int, default=10)
    parser.add_argument("--max-tokens", type=int, default=20_000)
    parser.add_argument("--max-examples", type=int, default=1000)
    parser.add_argument("--max-train", type=int, default=2000)
    parser.add_argument("--cache", type=Path)
    options = vars(parser.parse_args())
    check_target(options["out"], overwrite=False)
    model, edges, out = wb.load_model(options.pop("model")), options.pop("edges"), options.pop("out")
    fit, _ = wb.bias_pairs(model, "gender").split()
    circuit = wb.attribute(model, fit, method="eap", metric="log-odds").top(edges, prune=False)
    damage = wb.collateral_damage(model, circuit, **options)
    damage.save(out)
    print(damage.summary(), damage.to_frame().to_string(), sep="\n")


if __name__ == "__main__":
    main()
