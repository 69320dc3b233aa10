"""Time a recipe's first run, its unchanged rerun, a change to its last step, and a kill and resume.

python benchmarks/pipelines.py
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import workbench as wb

ROOT = Path(__file__).parents[1]
COMMAND = [sys.executable, "-X", "importtime", "-m", "workbench", "run", "recipes/circuit.toml"]


def timed(label: str, *options: str) -> None:
    start = time.perf_counter()
    done = subprocess.run([*COMMAND, *options], capture_output=True, text=True, check=True)
    seconds = time.perf_counter() - start
    ran = [line.partition(":")[0] for line in done.stdout.splitlines() if ": ran in " in line]
    torch = any(line.endswith(" torch") for line in done.stderr.splitlines())
    print(f"{label}: {seconds:.2f} s; ran {', '.join(ran) or 'nothing'}; imports torch: {torch}", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("recipes", "data"):
            shutil.copytree(ROOT / name, Path(scratch, name))
        os.chdir(scratch)
        os.environ.pop("WORKBENCH_CACHE", None)
        timed("First run", "--out", "first")
        for _ in range(3):
            timed("Unchanged", "--out", "first")
        timed("Unchanged, to a new folder", "--out", "again")

        killed = ("--out", "resumed", "--cache", "other")
        with subprocess.Popen(
            [*COMMAND, *killed], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as process:
            next(line for line in process.stdout if line.startswith(b"scores: ran"))
            time.sleep(2)
            process.kill()
        timed("Resumed after a kill in the last step", *killed)
        files = ("result.json", "arrays.safetensors")
        same = all(Path("first", name).read_bytes() == Path("resumed", name).read_bytes() for name in files)
        print(f"The same bytes as the first run: {same}.", wb.compare("first", "resumed", tolerance=0).agrees)

        recipe = Path("recipes/circuit.toml")
        recipe.write_text(recipe.read_text().replace("faithfulness = 0.8", "faithfulness = 0.7"))
        timed("Last step changed", "--out", "changed")
        os.chdir(ROOT)


if __name__ == "__main__":
    main()
