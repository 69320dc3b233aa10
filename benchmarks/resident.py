"""This process's resident memory over time. It needs no workbench, so a peer's environment can use it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psutil


@contextmanager
def resident_sizes(every: float) -> Iterator[list[int]]:
    """In bytes: on entry, `every` so many seconds, and on leaving."""
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(every):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield sizes
    finally:
        done.set()
        sizes.append(process.memory_info().rss)
