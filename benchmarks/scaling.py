"""Time and memory at a usual size and at ten times that, on a small random model.

    python benchmarks/scaling.py [JOB...]

Each measurement runs in a fresh fork, so that memory freed by an earlier one cannot hide its own. Memory is
the rise of the resident set while the job runs. Each figure is the least of three.
"""

import ctypes
import json
import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import transformers
from resident import resident_sizes

import workbench as wb
from workbench.edges.graph import Graph
from workbench.edges.results.circuit import EdgeScores
from workbench.inputs.labelled import DEV_FIRST, read_acceptability, read_entities, read_splits

Work = Callable[[], Any]
SITE, VOCABULARY = "blocks.2.hook_resid_pre", 2000
LEAST_MEGABYTES = 8  # a smaller rise is the allocator's, not the job's


def small_model() -> Any:
    torch.manual_seed(0)
    sizes = {"n_layer": 4, "n_head": 4, "n_embd": 64, "n_positions": 128, "vocab_size": VOCABULARY}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    return wb.load_model(transformers.GPT2LMHeadModel(config), device="cpu")


def token_rows(count: int, length: int = 64) -> list[list[int]]:
    return np.random.default_rng(0).integers(1, VOCABULARY, (count, length)).tolist()


def token_pairs(count: int) -> Any:
    return wb.read_pairs([(row, [*row[:3], 0, *row[4:]], 1, 2) for row in token_rows(count, 12)])


def written(name: str, header: str, count: int, line: Callable[[int], str]) -> Path:
    Path(name).write_text(header + "".join(line(number) + "\n" for number in range(count)), encoding="utf-8")
    return Path(name)


def edge_scores(count: int) -> EdgeScores:
    """Random scores for a graph of about `count` edges."""
    shapes = [(layers, heads) for layers in range(12, 33) for heads in range(4, 41)]
    graph = min((Graph(*shape, False, 64) for shape in shapes), key=lambda graph: abs(len(graph) - count))
    score = np.random.default_rng(0).normal(size=len(graph))
    margin = np.ones(len(graph), np.float32)
    return EdgeScores(
        provenance={"options": {"method": "eap"}}, graph=graph, edges=None, score=score, margin=margin
    )


def reading_pairs(_: Any, count: int) -> Work:
    path = written(
        "a.csv", "clean,corrupted,answer,wrong\n", count, lambda n: f"The {n} said,A {n} said,she,he"
    )
    return lambda: wb.read_pairs(path).split()


def reading_text(_: Any, count: int) -> Work:
    path = written("a.jsonl", "", count, lambda n: json.dumps({"id": n, "text": "Some words. " * 20}))
    return lambda: sum(1 for _ in wb.read_corpus(path))


def reading_labels(_: Any, count: int) -> Work:
    cola = written("a.tsv", "", count, lambda n: f"a\t{n % 2}\t\tSentence number {n}.")
    conll = written("a.conll", "", count, lambda n: f"Anna\tB-person\nmet\tO\n{n}\tO\n")
    return lambda: (read_splits(cola, read_acceptability, DEV_FIRST, 0), read_entities(conll, "a"))


def reading_mib(_: Any, count: int) -> Work:
    wb.write_mib("a.json", scores=edge_scores(count), overwrite=True)
    return lambda: wb.read_mib("a.json")


def attribution(model: Any, count: int) -> Work:
    pairs = token_pairs(count)
    return lambda: wb.attribute(model, pairs)


def evaluation(model: Any, count: int) -> Work:
    pairs, circuit = token_pairs(count), wb.attribute(model, token_pairs(4), method="eap").top(100)
    return lambda: wb.evaluate(model, pairs, circuit)


def caching(model: Any, count: int) -> Work:
    rows = token_rows(count // 64)
    return lambda: wb.cache(model, rows, sites=SITE, path=tempfile.mkdtemp(dir="."))


def gates(model: Any, count: int) -> Work:
    rows = token_rows(count // 64)
    return lambda: wb.decompose_gates(model, rows)


def sae_training(_: Any, count: int) -> Work:
    rows = torch.randn(count, 64, generator=torch.Generator().manual_seed(0))
    return lambda: wb.train_sae(rows, latents=512, k=8, batch_size=512, steps=count // 512)


def saving(_: Any, count: int) -> Work:
    scores = edge_scores(count)
    return lambda: scores.save(tempfile.mkdtemp(dir="."))


def loading(_: Any, count: int) -> Work:
    folder = edge_scores(count).save(tempfile.mkdtemp(dir="."))
    return lambda: wb.load_result(folder).to_frame()


# Each job's usual size, and its unit.
JOBS = {
    reading_pairs: (10_000, "pairs"),
    reading_text: (20_000, "documents"),
    reading_labels: (10_000, "sentences"),
    reading_mib: (40_000, "edges"),
    attribution: (200, "pairs"),
    evaluation: (500, "pairs"),
    caching: (32_000, "tokens"),
    gates: (16_000, "tokens"),
    sae_training: (51_200, "rows"),
    saving: (160_000, "edges"),
    loading: (160_000, "edges"),
}


def measure(work: Work, answers: Any) -> None:
    with suppress(OSError, AttributeError):  # hand back what preparing the job freed, where the C library can
        ctypes.CDLL("libc.so.6").malloc_trim(0)
    with resident_sizes(0.005) as sizes:
        start = time.perf_counter()
        work()
        seconds = time.perf_counter() - start
    answers.send((seconds, (max(sizes) - sizes[0]) / 1e6))


def in_a_fork(job: Callable[[Any, int], Work], model: Any, count: int) -> tuple[float, float]:
    def child() -> None:
        job(model, JOBS[job][0] // 10)()  # imports and first calls
        measure(job(model, count), sender)

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=child)
    process.start()
    sender.close()
    answer = receiver.recv()
    process.join()
    return answer


def main(names: list[str]) -> None:
    warnings.simplefilter("ignore", wb.WorkbenchWarning)
    os.environ["WORKBENCH_PROGRESS"] = "0"
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    model, rows = small_model(), []
    for name in wb.__all__:
        getattr(wb, name)
    for job, (size, unit) in JOBS.items():
        if names and job.__name__ not in names:
            continue
        runs = [[in_a_fork(job, model, count) for count in (size, 10 * size)] for _ in range(3)]
        (time_1, memory_1), (time_10, memory_10) = np.min(runs, axis=0)
        rows.append(
            {"job": job.__name__, "size": f"{size:,} {unit}", "s": time_1, "s, 10x": time_10}
            | {"time ratio": time_10 / time_1, "MB": memory_1, "MB, 10x": memory_10}
            | {"memory ratio": max(memory_10, LEAST_MEGABYTES) / max(memory_1, LEAST_MEGABYTES)}
        )
    print(pd.DataFrame(rows).to_string(index=False, float_format="%.2f"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main(sys.argv[1:])
