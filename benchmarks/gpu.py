"""The CUDA tests, the benchmarks and a profile, on random weights with no network, in under ten minutes.

make gpu [PYTHON=python3] [OUT=folder] [COMMIT=name]
make gpu DEVICE=cpu    # the same code at toy sizes

The stages are the functions of gpu_stages.py. They run in a worker process, so that one which hangs or
crashes can be given a row and left behind. This file needs nothing but the standard library.
"""

import argparse
import hashlib
import importlib
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# Seconds, 570 in all. What a stage leaves unused goes to those after it.
BUDGETS = {
    "hardware": 45,
    "cuda_tests": 120,
    "eap": 55,
    "eap_ig": 40,
    "evaluation": 40,
    "long_eap": 40,
    "long_eap_recomputing": 15,
    "caching": 40,
    "profile": 30,
    "agreement": 70,
    "topk_step": 75,
}
FAILED = "FAILED"
COLUMNS = ("Work", "Measured", "Peak memory", "Target on an H100")
Row = tuple[str, ...]


def serve(pipe: Connection, module: str, device: str, folder: Path) -> None:
    """The worker. For each stage that it is sent, it sends back rows, and then None."""
    os.setsid()  # so that whatever a stage starts ends with it
    with open(folder / "log.txt", "ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    while True:
        name, stages = pipe.recv(), None
        try:
            stages = importlib.import_module(module)
            for row in getattr(stages, name)(device, folder):
                pipe.send(row)
        except Exception as error:
            traceback.print_exc()
            pipe.send((name, f"{FAILED}: {type(error).__name__}: {str(error)[:400]}"))
        sys.stdout.flush()
        if stages is not None:
            stages.release(
                device
            )  # if the device is broken this raises, and the next stage gets a new worker
        pipe.send(None)


def run_stages(module: str, budgets: Mapping[str, float], device: str, folder: Path) -> Iterator[Row]:
    """Each stage's rows as they come, with one that says so for a stage that does not finish."""
    context, deadline, waiting = multiprocessing.get_context("spawn"), time.monotonic(), list(budgets)
    while waiting:
        pipe, theirs = context.Pipe()
        worker = context.Process(target=serve, args=(theirs, module, device, folder))
        worker.start()
        theirs.close()
        try:
            while waiting:
                name, start = waiting.pop(0), time.monotonic()
                deadline += budgets[name]
                pipe.send(name)
                while (ready := pipe.poll(max(0, deadline - time.monotonic()))) and (row := pipe.recv()):
                    yield row
                if not ready:
                    yield name, f"{FAILED}: out of time after {time.monotonic() - start:.0f} s"
                    break
        except (EOFError, ConnectionError):
            worker.join(2)
            yield name, f"{FAILED}: its process ended with status {worker.exitcode}; -9 may be lack of memory"
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(worker.pid, signal.SIGKILL)
            worker.kill()
            worker.join(10)


def code_version(root: Path) -> str:
    """The commit, and a hash of the sources, which also tells apart copies that have no history."""
    commit = os.environ.get("COMMIT") or "unknown (no git history here; name it with COMMIT=)"
    with suppress(OSError, subprocess.CalledProcessError):
        describe = ["git", f"--git-dir={root / '.git'}", "describe", "--always", "--dirty", "--exclude=*"]
        commit = subprocess.run(describe, cwd=root, capture_output=True, text=True, check=True).stdout.strip()
    sources = sorted([*root.glob("workbench/**/*.py"), *root.glob("benchmarks/*.py")])
    return f"{commit}; sources {hashlib.sha256(b''.join(map(Path.read_bytes, sources))).hexdigest()[:12]}"


def new_folder(parent: Path) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        with suppress(FileExistsError):
            (folder := parent / ("gpu" if number == 1 else f"gpu-{number}")).mkdir()
            return folder


def report(module: str, budgets: Mapping[str, float], device: str, folder: Path) -> bool:
    """Print the table and add each row to table.md as it comes. True if every stage finished."""
    start, failed = time.monotonic(), []
    with open(folder / "table.md", "x", encoding="utf-8") as table:

        def write(*cells: str) -> None:
            cells = (*cells, *[""] * (len(COLUMNS) - len(cells)))
            line = " | ".join(" ".join(cell.replace("|", "/").split()) for cell in cells)
            for stream in (table, sys.stdout):
                print(f"| {line} |", file=stream, flush=True)

        write(*COLUMNS)
        write(*["---"] * len(COLUMNS))
        write("Commit", code_version(ROOT))
        for row in run_stages(module, budgets, device, folder):
            write(*row)
            failed += row[:1] if row[1].startswith(FAILED) else ()
        outcome = f"; see log.txt for {', '.join(dict.fromkeys(failed))}" if failed else ""
        write("The whole run", f"{time.monotonic() - start:.0f} s{outcome}")
    return not failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    device = parser.parse_args().device
    folder = new_folder(Path(os.environ.get("OUT") or ROOT / "runs").expanduser().resolve())
    # This checkout is what is measured, whether or not the package is installed.
    sys.path.insert(1, str(ROOT))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    os.environ |= {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # which also ends the worker
    finished = report("gpu_stages", BUDGETS, device, folder)
    print(f"The table, the profiles and the log are in {folder}")
    sys.exit(0 if finished else 1)


if __name__ == "__main__":
    main()
