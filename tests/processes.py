"""Runs a test's function in real processes that talk through gloo, on the loopback interface alone.

    def job(folder):                       # at the top level of a test module
        return wb.attribute(...).to_frame()

    first, second = processes.run(job, 2, tmp_path)

Ranks are forked from a server that has imported the heavy libraries once, so a launch takes about a second.
Arguments and results travel as pickles, between the test's own processes.
"""

import multiprocessing
import os
import runpy
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
import torch

ROOT = Path(__file__).parent.parent
LOOPBACK = "127.0.0.1"
_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
_WARM = [
    "tests.tiny",
    "transformer_lens.model_bridge.sources",
    "sae_lens",
    "matplotlib.figure",
    "scipy.stats",
    "torch._dynamo",
]
_TICKS = 6000  # of 0.1 s. They are counted, since a busy machine may suspend the whole test.


@dataclass
class Outcome:
    """How a rank ended. `error` is "TypeName: message", and `status` is negative after a signal."""

    status: int | None
    value: Any = None
    error: str | None = None
    output: str = ""


def run(function, count, *arguments, **options):
    """What `function(*arguments)` returns on each of `count` ranks. Fails the test if any of them fails."""
    outcomes = launch(function, count, *arguments, **options)
    for rank, outcome in enumerate(outcomes):
        if outcome.status != 0:
            pytest.fail(f"Rank {rank} ended with status {outcome.status}:\n{outcome.output}", pytrace=False)
    return [outcome.value for outcome in outcomes]


def launch(function, count, *arguments, environment=None, awaited=None):
    """An `Outcome` for each rank. Unlike a launcher, it leaves the others running when one dies.

    Once the `awaited` ranks (by default all) have ended, the rest are killed.
    """
    # sae_lens asks for CUDA as it is imported, after which a forked process cannot use it.
    context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
    context.set_forkserver_preload(_WARM)
    store = loopback_store(LOOPBACK, 0, is_master=True, wait_for_workers=False)
    shared = _ENVIRONMENT | {
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
    }
    with tempfile.TemporaryDirectory() as scratch:
        logs = [Path(scratch, str(rank)) for rank in range(count)]
        workers = []
        for rank, log in enumerate(logs):
            own = {**os.environ, **shared, "RANK": str(rank), "LOCAL_RANK": str(rank), **(environment or {})}
            target = function.__code__.co_filename, function.__name__
            workers.append(context.Process(target=_rank, args=(target, arguments, own, log)))
            workers[-1].start()
        try:
            watched = [workers[rank] for rank in awaited or range(count)]
            for _ in range(_TICKS):
                if not any(worker.is_alive() for worker in watched):
                    break
                time.sleep(0.1)
            else:
                pytest.fail("The ranks hang:\n" + "\n".join(log.read_text() for log in logs))
        finally:
            for worker in workers:
                worker.kill()
                worker.join()
        return [_outcome(worker.exitcode, log) for worker, log in zip(workers, logs, strict=True)]


def command(*arguments):
    """For `run` and `launch`: the `workbench` command on every rank."""
    from workbench.cli.app import main

    main([str(argument) for argument in arguments])


def torchrun(count, *arguments):
    """The real launcher, as in `torchrun(2, "-m", "workbench", ...)`. Returns the finished process."""
    return _launcher("torch.distributed.run", "--nproc-per-node", count, *_address("master-"), *arguments)


def accelerate(count, *arguments):
    """The real `accelerate launch`, as one starts it on a machine with several GPUs."""
    options = "--multi_gpu", "--num_processes", count, *_address("main_process_", "ip")
    return _launcher("accelerate.commands.launch", *options, *arguments)


def loopback_store(host, port, *arguments, **options):
    """A TCPStore server that listens on `host` alone. Left to itself, it listens on every interface."""
    from torch.distributed import TCPStore

    listener = socket.create_server((LOOPBACK, port))
    return TCPStore(
        host, listener.getsockname()[1], *arguments, master_listen_fd=listener.detach(), **options
    )


def _address(prefix, host="addr"):
    with socket.create_server((LOOPBACK, 0)) as probe:
        return f"--{prefix}{host}", LOOPBACK, f"--{prefix}port", probe.getsockname()[1]


def _launcher(module, *arguments):
    start = (
        "import runpy, sys, tests.processes as p\n"
        "from torch.distributed.elastic.rendezvous import static_tcp_rendezvous as static\n"
        "static.TCPStore = p.loopback_store\n"
        f"runpy.run_module({module!r}, run_name='__main__', alter_sys=True)"
    )
    line = [sys.executable, "-c", start, *map(str, arguments)]
    return subprocess.run(line, cwd=ROOT, env=os.environ | _ENVIRONMENT, capture_output=True, text=True)


def _rank(target, arguments, environment, log):
    import torch

    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    try:
        value = runpy.run_path(target[0])[target[1]](*arguments)
    except Exception as error:
        traceback.print_exc()
        torch.save({"error": f"{type(error).__name__}: {error}"}, log.with_suffix(".result"))
        raise SystemExit(1) from None
    torch.save({"value": value}, log.with_suffix(".result"))


def _outcome(status, log):
    import torch

    result = log.with_suffix(".result")
    fields = torch.load(result, weights_only=False) if result.exists() else {}
    return Outcome(status, output=log.read_text() if log.exists() else "", **fields)
