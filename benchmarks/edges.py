"""Speed and memory of the edge engine, in units of F, the time of one plain forward pass.

python benchmarks/edges.py PAIRS.csv --corrupted corrupted_hard
python benchmarks/edges.py --no-peer                    # no download: GPT-2's shape, random weights and pairs
python benchmarks/edges.py --random-7b --no-peer        # no download; needs a large GPU
"""

import argparse
import subprocess
import sys
from functools import partial

import numpy as np
import torch
import transformers
from common import forward_seconds, peak_gigabytes, random_pairs, random_plain, seconds

import workbench as wb
from workbench.models.pairs import encode_pairs

PEER_PAIRS = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pairs", nargs="?")
    parser.add_argument("--corrupted")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--count", type=int, default=64)
    parser.add_argument("--random-7b", action="store_true", help="Llama-2-7B's shape, 128 pairs of 32 tokens")
    parser.add_argument("--no-peer", action="store_true", help="skip transformer-lens's attribution_patch")
    parser.add_argument("--no-onednn", action="store_true", help="use PyTorch's default matrix product")
    parser.add_argument("--memory", action="store_true", help="peak memory at --count and ten times as many")
    parser.add_argument("--precision", action="store_true", help="bfloat16's scores against float32's")
    parser.add_argument("--answers", action="store_true", help="EAP with answers of 1, 3 and 10 tokens")
    parser.add_argument("--peak", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.backends.mkldnn.enabled = not options.no_onednn
    if options.memory:
        for count in (options.count, 10 * options.count):
            arguments = [argument for argument in sys.argv if argument != "--memory"]
            subprocess.run([sys.executable, *arguments, "--peak", "--count", str(count)], check=True)
    elif options.random_7b:
        plain = random_plain("7b", "bfloat16")
        speed(wb.load_model(plain, dtype="bfloat16"), plain, random_pairs(128), options)
    else:
        if options.pairs:
            model = wb.load_model(options.model)
            pairs = wb.read_pairs(options.pairs, corrupted=options.corrupted)[: options.count]
        else:
            model, pairs = wb.load_model(random_plain("gpt2")), random_pairs(options.count, 16)
        if options.peak:
            return peak(model, pairs)
        if options.answers:
            return long_answers(model, plain_like(model, options.model if options.pairs else None), pairs)
        if options.precision:
            return precision(model, plain_like(model, options.model if options.pairs else None), pairs)
        speed(model, plain_like(model, options.model if options.pairs else None), pairs, options)


def plain_like(model, name):
    if name is None:
        return random_plain("gpt2")
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=model.dtype).to(model.device)


def peak(model, pairs) -> None:
    wb.attribute(model, pairs, method="eap")
    scores = wb.attribute(model, pairs, method="eap-ig")
    wb.evaluate(model, pairs, scores.top(1000))
    wb.attribute(model, pairs, method="exact", edges=scores.top(5, prune=False))
    print(f"{len(pairs)} pairs: peak memory {peak_gigabytes():.2f} GB")


def precision(model, plain, pairs) -> None:
    models = model, wb.load_model(plain, dtype="bfloat16")
    for method in ("eap", "eap-ig"):
        full, narrow = (wb.attribute(each, pairs, method=method) for each in models)
        error = np.linalg.norm(narrow.score - full.score) / np.linalg.norm(full.score)
        shared = len(np.intersect1d(full.order()[:1000], narrow.order()[:1000]))
        print(f"{method}: off by {error:.1%} in norm; {shared} of the top 1,000 edges are the same")
    leaders = full.top(20, prune=False)
    full, narrow = (wb.attribute(each, pairs, method="exact", edges=leaders).score for each in models)
    print(f"20 exact effects of up to {abs(full).max():.2f}: off by up to {abs(narrow - full).max():.3f}")


def long_answers(model, plain, pairs) -> None:
    """Each answer goes on with random tokens. F stays the pass over the prompts alone."""
    rows, rng = encode_pairs(model, pairs).rows, np.random.default_rng(0)
    unit = forward_seconds(plain, [row.clean for row in rows], repeats=5)
    for size in (1, 3, 10):
        answers = [
            [[(*side, *rng.integers(1000, size=size - 1).tolist())] for side in (r.answer, r.wrong)]
            for r in rows
        ]
        longer = wb.read_pairs([(r.clean, r.corrupted, *both) for r, both in zip(rows, answers, strict=True)])
        cost = seconds(partial(wb.attribute, model, longer, method="eap"), 2, warm_up=size == 1)
        print(f"EAP with answers of {size} tokens: {cost / unit:.2f} F")


def speed(model, plain, pairs, options) -> None:
    encoded = encode_pairs(model, pairs)
    unit = forward_seconds(plain, [row.clean for row in encoded.rows], repeats=5)
    print(f"{model}, {len(pairs)} pairs: F = {unit:.3f} s")
    on_gpu = model.device.type == "cuda"
    if on_gpu:
        plain.cpu()  # it is only the yardstick, and takes no part in the memory that is measured
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    scores = wb.attribute(model, pairs, method="eap")
    if on_gpu:
        held, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        print(
            f"EAP's peak, with the weights: {held / 1e9:.1f} GB in tensors, {reserved / 1e9:.1f} GB reserved"
        )
    circuit, leaders = scores.top(1000, prune=False), scores.top(100, prune=False)
    eap = seconds(lambda: wb.attribute(model, pairs, method="eap"), warm_up=False)
    print(f"EAP: {eap / unit:.2f} F")
    jobs = {
        "EAP-IG, 5 steps": (lambda: wb.attribute(model, pairs), 1, 1),
        "evaluating 1,000 edges": (lambda: wb.evaluate(model, pairs, circuit, controls=0), 3, 1),
        "the same with five controls": (lambda: wb.evaluate(model, pairs, circuit), 1, 1),
        "an exact effect, top 100": (
            lambda: wb.attribute(model, pairs, method="exact", edges=leaders),
            1,
            100,
        ),
    }
    for name, (work, repeats, items) in jobs.items():
        print(f"{name}: {seconds(work, repeats, warm_up=False) / unit / items:.2f} F")
    if not options.no_peer:
        beside_peer(model, pairs[:PEER_PAIRS])


def beside_peer(model, pairs) -> None:
    """transformer-lens's own edge attribution takes one pair at a time, and so long that a few will do."""
    from transformer_lens.tools.analysis.attribution_patching import EdgeAttributionConfig, attribution_patch

    rows, ours = encode_pairs(model, pairs).rows, seconds(partial(wb.attribute, model, pairs, method="eap"))
    model.bridge.requires_grad_(True)

    def one(row):
        clean, corrupted = (torch.tensor([ids], device=model.device) for ids in (row.clean, row.corrupted))
        answer, wrong = row.answer[0], row.wrong[0]
        config = EdgeAttributionConfig(granularity="edge")
        attribution_patch(
            model.bridge, clean, corrupted, lambda x: x[0, -1, answer] - x[0, -1, wrong], config
        )

    one(rows[0])
    theirs = seconds(lambda: [one(row) for row in rows], 1, warm_up=False)
    print(
        f"EAP on the same {len(rows)} pairs: {ours:.2f} s, and {theirs:.1f} s in transformer-lens", end=", "
    )
    print(f"which is {theirs / ours:.0f} times as long")


if __name__ == "__main__":
    main()
