"""The verified top k beside exhaustive exact patching of the same candidates on the same pairs.

python benchmarks/verified.py gpt2.csv --corrupted corrupted_hard
python benchmarks/verified.py --count 16        # no download: GPT-2's shape, random weights and pairs
"""

import argparse
import time

from common import random_pairs, random_plain

import workbench as wb

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pairs", nargs="?")
    parser.add_argument("--corrupted")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--count", type=int, default=200)
    options = parser.parse_args()
    if options.pairs:
        model = wb.load_model(options.model)
        pairs = wb.read_pairs(options.pairs, corrupted=options.corrupted)[: options.count]
    else:
        model, pairs = wb.load_model(random_plain("gpt2")), random_pairs(options.count, 8)
    scores = wb.attribute(model, pairs)
    start = time.process_time()
    top = wb.verify_top(model, pairs, scores, k=20, random_groups=0)
    middle = time.process_time()
    print(top, flush=True)
    candidates = scores.top(top.provenance["options"]["candidates"], prune=False)
    exhaustive = set(wb.attribute(model, pairs, method="exact", edges=candidates).top(20, prune=False))
    end = time.process_time()
    print(
        f"verified: {len(exhaustive & set(top.circuit))} of 20; EAP-IG alone: "
        f"{len(exhaustive & set(scores.top(20, prune=False)))}"
    )
    print(f"cost: {top.cost:.1%} of the runs; {middle - start:.0f} s of CPU, against {end - middle:.0f} s")
