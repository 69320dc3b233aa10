"""The stages of `make gpu`. Each takes the device and the output folder, and yields rows of the table."""

import argparse
import gc
import os
import platform
import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import caching as caching_benchmark
import numpy as np
import psutil
import scipy.stats
import torch
from common import forward_seconds, random_plain, recomputing, seconds
from gpu import FAILED, ROOT, Row

import workbench as wb
from workbench.models.placement import pick_device


class Sizes(NamedTuple):
    shape: str
    short: tuple[int, int]  # pairs, and tokens in each
    long: tuple[int, int]
    cached_tokens: int
    agreement_shape: str  # it also has to run on the CPU, in float32
    topk: str  # flags of sae_step.py
    test_processes: int


SIZES = {
    "cuda": Sizes(
        "7b",
        (128, 32),
        (2, 2048),
        65_536,
        "1b",
        "--width 4096 --latents 65536 --k 64 --steps 10 --learn 60",
        6,
    ),
    "cpu": Sizes(
        "toy", (4, 32), (2, 128), 1024, "toy", "--width 32 --latents 512 --k 4 --batch-size 64 --learn 20", 0
    ),
}
DTYPE = "bfloat16"
EDGES = 1000
_SLOW = 3.0  # seconds; work that takes longer is timed once after its warm-up


def release(device: str) -> None:
    gc.collect()
    if device == "cuda" and torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


def measure(device: str, work: Callable[[], Any]) -> tuple[float, str]:
    """Its seconds after a warm-up, and the most that the GPU's tensors took, weights included."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    taken = seconds(work, 3 if seconds(work, 1, warm_up=False) < _SLOW else 1, warm_up=False)
    return taken, f"{torch.cuda.max_memory_allocated() / 1e9:.1f} GB" if device == "cuda" else ""


def hardware(device: str, folder: Path) -> Iterator[Row]:
    host = f"{platform.machine()}, {os.cpu_count()} cores, {psutil.virtual_memory().total / 1e9:.0f} GB"
    if (info := Path("/proc/cpuinfo")).exists():
        host = ", ".join([*re.findall(r"model name\s*: (.*)", info.read_text())[:1], host])
    if pick_device(device).type == "cuda":
        card = torch.cuda.get_device_properties(torch.cuda.current_device())
        yield "Hardware", f"{card.name}, {card.total_memory / 1e9:.0f} GB, CUDA {torch.version.cuda}; {host}"
    else:
        yield "Hardware", f"{host}. No GPU: toy sizes, whose timings say nothing of the targets"
    libraries = (
        f"{name} {version(name)}" for name in ("torch", "transformers", "transformer-lens", "sae-lens")
    )
    yield "Software", ", ".join([f"Python {platform.python_version()}", *libraries])


def cuda_tests(device: str, folder: Path) -> Iterator[Row]:
    """Only files that have such tests are collected: others import what a GPU machine may lack."""
    import pytest

    counts: Counter[str] = Counter()

    class Tally:
        def pytest_terminal_summary(self, terminalreporter: Any) -> None:
            stats = terminalreporter.stats
            counts.update(
                {kind: len(stats.get(kind, ())) for kind in ("passed", "failed", "error", "skipped")}
            )

    marked = re.compile(r"mark\.cuda|gpus\.KINDS")
    files = [
        str(path)
        for path in sorted(ROOT.glob("tests/**/test_*.py"))
        if marked.search(path.read_text("utf-8"))
    ]
    flags = ["-q", "-m", "cuda and not real", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
    processes, threads = SIZES[device].test_processes, torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(ROOT)
        patch.setenv("OMP_NUM_THREADS", "2")
        status = pytest.main([*flags, f"--numprocesses={processes}", *files], plugins=[Tally()])
    torch.set_num_threads(threads)
    good = status == 0 and (counts["passed"] or device == "cpu")
    tally = ", ".join(f"{count} {kind}" for kind, count in counts.items())
    yield "CUDA tests", tally if good else f"{FAILED}: {tally}", "", "all pass"


@torch.no_grad()
def contrasting_pairs(plain: Any, count: int, tokens: int) -> list[tuple[list[int], list[int], int, int]]:
    """Random prompts that differ in their second half, with the answers that tell them apart best.

    Random weights hardly answer to one changed token. An effect that is all rounding would be refused.
    """
    clean = torch.randint(1000, (count, tokens), generator=torch.Generator().manual_seed(0))
    corrupted = torch.cat([clean[:, : tokens // 2], clean[:, tokens // 2 :] + 1000], 1)
    first, second = (
        plain(ids.to(plain.device), use_cache=False, logits_to_keep=1).logits[:, -1]
        for ids in (clean, corrupted)
    )
    parts = (clean, corrupted, (first - second).argmax(-1), (first - second).argmin(-1))
    return list(zip(*(part.tolist() for part in parts), strict=True))


class Job(NamedTuple):
    model: Any
    pairs: Any
    unit: float  # F, in seconds
    size: str


@cache
def loaded(device: str) -> dict[str, Job]:
    """The short and the long job, on one model. The plain model is gone before any memory is measured."""
    sizes = SIZES[device]
    plain = random_plain(sizes.shape, DTYPE, pick_device(device))
    plain.set_attn_implementation("sdpa")
    model, jobs = wb.load_model(plain, dtype=DTYPE, device=device), {}
    for name, (count, tokens) in (("short", sizes.short), ("long", sizes.long)):
        rows = contrasting_pairs(plain, count, tokens)
        unit = forward_seconds(plain, [row[0] for row in rows], batch_size=count, repeats=5)
        jobs[name] = Job(model, wb.read_pairs(rows), unit, f"{count} pairs of {tokens:,} tokens")
    del plain
    release(device)
    return jobs


def cost(
    device: str, name: str, length: str, target: str, analysis: Callable[..., Any], **options: Any
) -> Iterator[Row]:
    """The analysis by itself, then with the float32 check that a 16-bit model gets, whose size is fixed."""
    job = loaded(device)[length]
    work = partial(analysis, job.model, job.pairs, **options)
    with unchecked():
        taken, peak = measure(device, work)
    figure = f"{taken / job.unit:.2f} F ({taken:.3g} s; F = {job.unit:.3g} s)"
    yield f"{name}, {job.size}", figure, peak, target
    try:
        figure = f"{seconds(work, 1, warm_up=False):.3g} s"
    except wb.WorkbenchError as refusal:
        figure = f"refused: {refusal}"
    yield f"With its float32 check: {name}, {job.size}", figure


def unchecked() -> Any:
    return mock.patch("workbench.edges.engine.setup.check_precision")


def eap(device: str, folder: Path) -> Iterator[Row]:
    yield "Model", f"{loaded(device)['short'].model}, random weights. Pairs differ in their second half"
    yield from cost(device, "EAP", "short", "3 F, in 40 GB", wb.attribute, method="eap")


def eap_ig(device: str, folder: Path) -> Iterator[Row]:
    yield from cost(device, "EAP-IG, 5 steps", "short", "9 F", wb.attribute, method="eap-ig", steps=5)


def evaluation(device: str, folder: Path) -> Iterator[Row]:
    """The circuit is rebuilt from its names: one that was chosen on these pairs would have them left out."""
    job = loaded(device)["short"]
    with unchecked():
        leaders = wb.attribute(job.model, job.pairs, method="eap").top(EDGES, prune=False)
    circuit = wb.Circuit.from_edges(job.model, leaders.graph.names(leaders.edges))
    yield from cost(
        device, f"Evaluating {EDGES:,} edges", "short", "2 F", wb.evaluate, circuit=circuit, controls=0
    )


def long_eap(device: str, folder: Path) -> Iterator[Row]:
    yield from cost(device, "EAP", "long", "4.5 F, on one card", wb.attribute, method="eap")


def long_eap_recomputing(device: str, folder: Path) -> Iterator[Row]:
    with recomputing():
        yield next(cost(device, "Recomputing EAP", "long", "", wb.attribute, method="eap"))


def caching(device: str, folder: Path) -> Iterator[Row]:
    options = argparse.Namespace(shape=SIZES[device].shape)
    job = caching_benchmark.Job(options, SIZES[device].cached_tokens, loaded(device)["short"].model)
    unit = seconds(caching_benchmark.forward_to_layer(job, options))
    release(device)
    taken, peak = measure(device, job.cache)
    figure = f"{taken / unit:.2f} times the pass up to it ({taken:.3g} s against {unit:.3g} s)"
    yield f"Caching {job.site} to disk, {job.ids.numel():,} tokens", figure, peak, "1.1 times"


def write_profile(device: str, name: str, folder: Path, work: Callable[[], Any]) -> str:
    """Of work that has run before: a table of operations, and a trace that Perfetto opens."""
    kinds = torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[kinds.CPU, *[kinds.CUDA] * (device == "cuda")]) as profiler:
        seconds(work, 1, warm_up=False)
    profiler.export_chrome_trace(str(folder / f"profile-{name}.json.gz"))
    order = "self_device_time_total" if device == "cuda" else "self_cpu_time_total"
    table = profiler.key_averages().table(sort_by=order, row_limit=60, max_name_column_width=90)
    (folder / f"profile-{name}.txt").write_text(table, encoding="utf-8")
    return f"profile-{name}.txt, profile-{name}.json.gz"


def profile(device: str, folder: Path) -> Iterator[Row]:
    job = loaded(device)["short"]
    work = partial(wb.attribute, job.model, job.pairs, method="eap")
    with unchecked():
        work()
        files = write_profile(device, "eap", folder, work)
    yield "Profile of EAP", files


def agreement(device: str, folder: Path) -> Iterator[Row]:
    """The weights are drawn in 16 bits, as a checkpoint holds them, so every run has the very same ones."""
    loaded.cache_clear()
    shape = SIZES[device].agreement_shape
    plain = random_plain(shape, DTYPE, pick_device(device))
    pairs = wb.read_pairs(contrasting_pairs(plain, 8, 32))

    def scores(where: str, dtype: str) -> np.ndarray:
        release(device)
        with unchecked():  # the error is what is measured
            return wb.attribute(wb.load_model(plain, device=where, dtype=dtype), pairs, method="eap").score

    wanted, name = scores("cpu", "float32"), f"EAP against float32 on the CPU, {shape} shape"

    def error(found: np.ndarray) -> str:
        return f"off by {np.linalg.norm(found - wanted) / np.linalg.norm(wanted):.1e} in norm"

    yield f"{name}, in float32", error(scores(device, "float32")), "", "1e-3"
    found, top = scores(device, DTYPE), np.argsort(-np.abs(wanted))[:EDGES]
    ranks = scipy.stats.spearmanr(np.abs(wanted[top]), np.abs(found[top])).statistic
    figure = f"rank correlation {ranks:.4f} over the {len(top):,} largest in size; {error(found)}"
    yield f"{name}, in {DTYPE}", figure, "", "0.99"


def topk_step(device: str, folder: Path) -> Iterator[Row]:
    """One trainer at a time, so that each has the card to itself and a row of its own."""
    import sae_step

    loaded.cache_clear()
    release(device)
    args = sae_step.parse([*SIZES[device].topk.split(), "--device", device])
    given, trainers = sae_step.draw(args, args.dead[0]), sae_step.trainers(args)

    def timed(name: str) -> tuple[float, str, str]:
        release(device)
        work = partial(sae_step.checked, trainers[name]().turn, *given)
        taken, peak = measure(device, work)
        if name == "ours":
            write_profile(device, "topk", folder, work)
        del work
        release(device)
        left = sae_step.unexplained(trainers[name](), args, args.learn)
        return taken / args.steps, peak, f"{left:.3f} of the variance is left after {args.learn} steps"

    ours, peak, loss = timed("ours")
    shape = (
        f"{args.width:,} x {args.latents:,}, k = {args.k}, batch {args.batch_size:,}, {args.dead[0]:.0%} dead"
    )
    yield f"TopK step, {shape}", f"{1000 * ours:.3g} ms; {loss}; profile-topk.txt, profile-topk.json.gz", peak
    for name, target in (("SAELens default", "3 times"), ("sparsify", "1.3 times")):
        if name in trainers:
            theirs, peak, loss = timed(name)
            figure = f"{1000 * theirs:.3g} ms: ours is {theirs / ours:.2f} times as fast; {loss}"
            yield f"The same step in {name}", figure, peak, f"{target}, at equal loss"
        else:
            yield f"The same step in {name}", "not installed", "", target
    for name, (bag, csr) in sae_step.sparse_products(args).items():
        yield (
            f"Sparse product for {name}",
            f"{1000 * bag:.3g} ms by embedding_bag, {1000 * csr:.3g} ms by CSR",
        )
