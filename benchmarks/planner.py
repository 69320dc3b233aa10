"""The memory planner's estimate beside the measured peak, on a random-weight model. Nothing is downloaded.

python benchmarks/planner.py                                      # 1.1 billion weights; needs 10 GB
python benchmarks/planner.py --shape 7b --dtype bfloat16 --count 64

On a CPU the measure is the process's resident memory, and on a GPU that of PyTorch's tensors.
"""

import argparse
import ctypes
import gc
import sys
import warnings
from collections.abc import Callable

import psutil
import torch
from common import random_pairs, random_plain
from resident import resident_sizes

import workbench as wb
from workbench.edges.engine.sizes import IG_STEPS, EdgeJob, Sizes, extents
from workbench.edges.graph import Graph
from workbench.models.loading import outline_model
from workbench.models.pairs import encode_pairs
from workbench.runtime import ranks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", default="1b", choices=["gpt2", "1b", "7b"])
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--count", type=int, default=4, help="pairs of 32 tokens, in one batch")
    options = parser.parse_args()
    warnings.simplefilter("ignore", wb.WorkbenchWarning)
    wb.load_model(random_plain("gpt2"))  # so that the libraries' own memory is in the baseline
    device, pairs = ranks.device(), random_pairs(options.count)
    empty = held(device)
    plain = random_plain(options.shape, options.dtype)
    outline = outline_model(plain, dtype=options.dtype)
    weights, sizes, encoded = (
        outline.memory_plan("").total(outline.device),
        Sizes(outline),
        encode_pairs(outline, pairs),
    )
    found, totals = extents(encoded, "counterfactual"), sizes.totals(encoded.groups)
    model = wb.load_model(plain, dtype=options.dtype)
    del plain, outline, encoded
    print(model)
    report("weights", weights, held(device) - empty)

    graph = Graph.of(model.anatomy)
    circuit = wb.Circuit.from_edges(model, graph.names(torch.arange(0, len(graph), 7).numpy()))
    batch = {"batch_size": options.count}
    jobs = {
        "EAP": (EdgeJob("gradients"), lambda: wb.attribute(model, pairs, method="eap", **batch)),
        "EAP-IG": (EdgeJob("gradients", IG_STEPS), lambda: wb.attribute(model, pairs, **batch)),
        "evaluating a seventh of the edges": (EdgeJob(), lambda: wb.evaluate(model, pairs, circuit, **batch)),
        "learning": (
            EdgeJob("learning"),
            lambda: wb.attribute(model, pairs, method="learned", steps=2, **batch),
        ),
    }
    for name, (job, work) in jobs.items():
        estimate = sizes.footprint(job, found)[model.device] + totals
        report(f"{name}, beside the weights", estimate, growth(device, work))


def report(name: str, estimate: float, measured: float) -> None:
    sizes = f"estimated {estimate / 1e9:.2f} GB, measured {measured / 1e9:.2f} GB"
    print(f"{name}: {sizes} ({estimate / measured:.2f})", flush=True)


def held(device: torch.device) -> int:
    gc.collect()
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)  # or a job would reuse, unseen, what the last one freed
    return psutil.Process().memory_info().rss


def growth(device: torch.device, work: Callable[[], object]) -> int:
    """How far above its start the memory rises during `work`."""
    start = held(device)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        work()
        return torch.cuda.max_memory_allocated(device) - start
    with resident_sizes(0.002) as sizes:
        work()
    return max(start, *sizes) - start


if __name__ == "__main__":
    main()
