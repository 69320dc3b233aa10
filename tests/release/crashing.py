"""Run as a script: save again and again, each time stopping one step later, until a save gets through.

Usage: crashing.py FOLDER kill|interrupt. Each attempt works on its own copy of FOLDER/start.
"""

import itertools
import json
import os
import shutil
import signal
import sys
from pathlib import Path

from workbench.base.files import atomic_folder

STEPS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir"}


def save(target, version):
    """Two versions share some of their files, and each has a subfolder of its own."""
    files = dict.fromkeys(["arrays", "figures/both.svg", f"figures/{version}.svg", f"{version}/a/b"], version)
    files["result.json"] = json.dumps({"files": list(files)})
    with atomic_folder(target, overwrite=True) as folder:
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)


def attempt(target, stop, number):
    steps = itertools.count()

    def hook(event, _):
        if event in STEPS and next(steps) == stop:
            signal.raise_signal(number)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.addaudithook(hook)
    try:
        save(target, "new")
    except KeyboardInterrupt:
        os._exit(130)
    os._exit(0)


if __name__ == "__main__":
    root, number = Path(sys.argv[1]), {"kill": signal.SIGKILL, "interrupt": signal.SIGINT}[sys.argv[2]]
    for stop in itertools.count():
        copy = shutil.copytree(root / "start", root / f"stop-{stop:03}")
        if not (child := os.fork()):
            attempt(copy / "run", stop, number)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status not in (130, -signal.SIGKILL):
            sys.exit(status)
