"""Time and memory of decomposing every layer's gates.

python benchmarks/gates.py time wiki.valid.raw
python benchmarks/gates.py memory wiki.valid.raw
python benchmarks/gates.py time --shape 7b --dtype bfloat16    # random weights and tokens: no download
"""

import argparse
import multiprocessing
from pathlib import Path

import torch
from common import SHAPES, forward_seconds, random_plain, seconds
from resident import resident_sizes
from transformers import AutoModelForCausalLM

import workbench as wb

LENGTH = 128
SITES = ("hook_resid_pre", "ln2.hook_out", "mlp.hook_pre")


def plain_model(options: argparse.Namespace):
    if options.shape:
        return random_plain(options.shape, options.dtype)
    return AutoModelForCausalLM.from_pretrained(options.model, dtype=getattr(torch, options.dtype))


def load(options: argparse.Namespace, documents: int):
    model = wb.load_model(plain_model(options) if options.shape else options.model, dtype=options.dtype)
    if options.shape:
        return model, torch.randint(1, 1000, (documents, LENGTH))
    ids = model.tokenize(options.text.read_text(encoding="utf-8")[: documents * LENGTH * 6])
    return model, torch.tensor(ids[: documents * LENGTH]).view(documents, LENGTH)


@torch.no_grad()
def with_run_with_cache(model, rows) -> None:
    """Only the means and duties, by transformer-lens's cache: no intervals, writers or removal."""
    layers = model.anatomy.layers
    names = [f"blocks.{layer}.{site}" for layer in range(layers) for site in SITES]
    sums = dict.fromkeys([*names, *range(layers)], 0)
    for batch in rows.to(model.device).split(8):
        _, cache = model.bridge.run_with_cache(batch, names_filter=names, stop_at_layer=layers)
        for name in names:
            sums[name] += cache[name][:, 16:].sum((0, 1))
        for layer in range(layers):
            sums[layer] += (cache[f"blocks.{layer}.mlp.hook_pre"][:, 16:] > 0).sum((0, 1))


def time_it(options: argparse.Namespace, documents: int, repeats: int) -> None:
    model, rows = load(options, documents)
    plain = plain_model(options).to(model.device)
    unit = forward_seconds(plain, rows.tolist(), batch_size=8, repeats=repeats)
    print(f"F = {unit:.2f} s for {rows.numel():,} tokens")

    def show(label: str, work) -> None:
        print(f"{label}: {seconds(work, repeats, warm_up=False) / unit:.2f} F", flush=True)

    wb.decompose_gates(model, rows[:2])
    show("run_with_cache", lambda: with_run_with_cache(model, rows))
    for torch.backends.mkldnn.enabled in (True, False) if model.device.type == "cpu" else (True,):
        kernels = "oneDNN" if torch.backends.mkldnn.enabled else "default BLAS"
        show(f"decomposition, {kernels}", lambda: wb.decompose_gates(model, rows, sample_tokens=0))
        show(f"with removal on the sample, {kernels}", lambda: wb.decompose_gates(model, rows))


def peak(options: argparse.Namespace, documents: int) -> None:
    """Sampled during the analysis alone, since loading the model has a peak of its own."""
    model, rows = load(options, documents)
    with resident_sizes(0.02) as sizes:
        wb.decompose_gates(model, rows)
    print(
        f"{rows.numel():,} tokens: peak {max(sizes) / 1e9:.2f} GB, from {sizes[0] / 1e9:.2f} GB", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["time", "memory"])
    parser.add_argument("text", type=Path, nargs="?")
    parser.add_argument("--shape", choices=SHAPES, help="random weights of this shape, in place of --model")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--documents", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if (arguments.text is None) == (arguments.shape is None):
        parser.error("give a text or --shape")
    if arguments.what == "time":
        return time_it(arguments, arguments.documents, arguments.repeats)
    for documents in (arguments.documents, 10 * arguments.documents):
        fresh = multiprocessing.get_context("spawn")
        run = fresh.Process(target=peak, args=(arguments, documents))
        run.start()
        run.join()


if __name__ == "__main__":
    main()
