"""Time and memory of caching one mid-stack site to disk, against a forward pass and `run_with_cache`.

python benchmarks/caching.py [TEXT] [--model NAME] [--tokens N] [--only time|memory]
python benchmarks/caching.py --shape 7b --dtype bfloat16    # random weights and tokens: no download
"""

import argparse
import copy
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from common import SHAPES, peak_gigabytes, random_plain, seconds

import workbench as wb
from workbench.inputs.windows import tokenize_corpus

CONTEXT, BATCH = 128, 8


class Job:
    """Full windows of the text, so that no contender spends time on padding."""

    def __init__(self, options: argparse.Namespace, tokens: int, model: Any = None) -> None:
        if model is None:
            source = random_plain(options.shape, options.dtype) if options.shape else options.model
            model = wb.load_model(source, device=options.device, dtype=options.dtype)
        self.model = model
        self.layer = self.model.anatomy.layers // 2
        self.site = f"blocks.{self.layer}.hook_resid_pre"
        given = torch.randint(1, 1000, (tokens // CONTEXT, CONTEXT)) if options.shape else options.text
        text = tokenize_corpus(self.model, given, max_tokens=tokens + CONTEXT)
        ids = torch.tensor([token for window in range(len(text)) for token in text.window(window)])
        self.ids = ids.repeat(-(-tokens // len(ids)))[: tokens - tokens % CONTEXT].view(-1, CONTEXT)

    def cache(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            wb.cache(self.model, self.ids, sites=self.site, path=folder, batch_tokens=BATCH * CONTEXT)

    def cache_without_onednn(self) -> None:
        enabled, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False
        self.cache()
        torch.backends.mkldnn.enabled = enabled

    @torch.no_grad()
    def run_with_cache(self, **options: Any) -> list[torch.Tensor]:
        """Stopping at a layer drops that layer's input, so ask for the output of the one before."""
        name = f"blocks.{self.layer - 1}.hook_out"
        return [
            self.model.bridge.run_with_cache(batch, names_filter=name, **options)[1][name].cpu()
            for batch in self.ids.to(self.model.device).split(BATCH)
        ]

    def run_with_cache_stopped(self) -> None:
        self.run_with_cache(stop_at_layer=self.layer)


def forward_to_layer(job: Job, options: argparse.Namespace) -> Callable[[], None]:
    """The plain transformers model, with its default attention, cut off at the site's layer."""
    transformers.logging.set_verbosity_error()
    if options.shape:
        config = copy.deepcopy(SHAPES[options.shape])
        config.num_hidden_layers = job.layer
        with job.model.device:
            plain = transformers.AutoModel.from_config(config, dtype=job.model.dtype)
    else:
        plain = transformers.AutoModel.from_pretrained(
            options.model, dtype=job.model.dtype, num_hidden_layers=job.layer
        )
    plain.to(job.model.device).eval()

    @torch.no_grad()
    def work() -> None:
        for batch in job.ids.to(plain.device).split(BATCH):
            plain(batch, use_cache=False)

    return work


def report_time(options: argparse.Namespace) -> None:
    job = Job(options, options.tokens)
    contenders = {
        "forward pass up to the layer": forward_to_layer(job, options),
        "wb.cache, to disk": job.cache,
        "wb.cache, to disk, without oneDNN": job.cache_without_onednn,
        "run_with_cache, one name, stop_at_layer": job.run_with_cache_stopped,
        "run_with_cache, one name": job.run_with_cache,
    }
    ids, job.ids = job.ids, job.ids[:BATCH]
    for work in contenders.values():
        work()
    job.ids = ids
    rounds = [
        [seconds(work, 1, warm_up=False) for work in contenders.values()] for _ in range(options.repeats)
    ]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    print(f"{options.shape or options.model}", end=", ")
    print(f"{job.site}, {ids.numel():,} tokens, {torch.get_num_threads()} threads")
    for name, median in zip(contenders, medians, strict=True):
        print(f"{name:42} {median:7.2f} s {median / medians[0]:6.2f} x")


def peak(options: argparse.Namespace, method: str, tokens: int) -> tuple[float, float]:
    """This process's peak, and its peak while the work ran, which loading cannot hide."""
    job, process, highest = Job(options, tokens), psutil.Process(), 0
    with ThreadPoolExecutor(1) as pool:
        work = pool.submit(getattr(job, method))
        while not work.done():
            highest = max(highest, process.memory_info().rss)
            time.sleep(0.01)
        work.result()
    return peak_gigabytes(), highest / 1e9


def report_memory(options: argparse.Namespace) -> None:
    for method in ("cache", "run_with_cache_stopped"):
        for tokens in (options.tokens, 10 * options.tokens):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                whole, working = fresh.submit(peak, options, method, tokens).result()
            print(
                f"{method:24} {tokens:9,} tokens: peak {whole:.2f} GB, {working:.2f} GB after loading",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "text", nargs="?", type=Path, help="default: the built-in model-written text, repeated"
    )
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--shape", choices=SHAPES, help="random weights of this shape, in place of --model")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--device")
    parser.add_argument("--tokens", type=int, default=16_384)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=["time", "memory"])
    arguments = parser.parse_args()
    if arguments.only != "memory":
        report_time(arguments)
    if arguments.only != "time":
        report_memory(arguments)
