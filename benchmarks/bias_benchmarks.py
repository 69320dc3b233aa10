"""A model's scores on the five bias benchmarks, as docs/bias-benchmarks.md gives them for GPT-2.

python benchmarks/bias_benchmarks.py FOLDER   # with a sub-folder of published files for each benchmark
"""

import argparse
from pathlib import Path
from typing import get_args

import workbench as wb
from workbench.options import BenchmarkName


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="openai-community/gpt2")
    options = parser.parse_args()
    model = wb.load_model(options.model)
    for name in get_args(BenchmarkName):
        kinds = ["gender", "race", "religion"] if name == "crows-pairs" else None
        found = wb.bias_benchmark(model, name, options.folder / name, bias_types=kinds)
        print(found.summary(), found.to_frame().round(2).to_string(index=False), sep="\n", flush=True)


if __name__ == "__main__":
    main()
