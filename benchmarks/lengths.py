"""EAP's cost and memory by the length of the prompts, at GPT-2's shape. Nothing is downloaded.

python benchmarks/lengths.py

Both lengths have 1,920 tokens in all. The jobs take turns, and each one's median turn is reported.
"""

import argparse
import statistics
import warnings
from functools import partial

from common import forward_seconds, random_pairs, random_plain, recomputing, seconds
from costs import Costs
from planner import growth

import workbench as wb
from workbench.models.pairs import encode_pairs

TOKENS, LENGTHS = 1920, (32, 960)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    warnings.simplefilter("ignore", wb.WorkbenchWarning)
    plain = random_plain("gpt2")
    model = wb.load_model(plain)
    eap = partial(wb.attribute, model, method="eap")

    def cost(pairs) -> float:
        unit = forward_seconds(plain, [row.clean for row in encode_pairs(model, pairs).rows], repeats=1)
        return seconds(partial(eap, pairs), 1, warm_up=False) / unit

    for name, first in (("at the second token", 1), ("half-way", None)):
        jobs = [random_pairs(TOKENS // length, length, first) for length in LENGTHS]
        turns = [list(map(cost, jobs)) for _ in range(repeats)]
        short, long = map(statistics.median, zip(*turns, strict=True))
        print(f"Pairs that differ {name}: {short:.2f} F at 32 tokens, {long:.2f} F at 960", end=", ")
        print(f"a ratio of {long / short:.2f}", flush=True)

    for length in (240, 480, 960):
        work = partial(eap, random_pairs(1, length, 1))
        print(f"One pair of {length} tokens: {growth(model.device, work) / 1e9:.2f} GB")
    with Costs() as costs:
        work()
    print(f"The same, as costs.py counts it: {costs.peak / 1e9:.2f} GB")
    stored = seconds(work)
    with recomputing():
        size, taken = growth(model.device, work), seconds(work)
    print(f"The same, recomputing: {size / 1e9:.2f} GB, in {taken / stored:.2f} times the time")


if __name__ == "__main__":
    main()
