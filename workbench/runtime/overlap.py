"""Reading and writing in a second thread, so that a device does not wait for the disk."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def read_ahead(endless: Iterator[T], depth: int) -> Iterator[T]:
    """The same items, of which the next `depth` are fetched while the caller works on one."""
    pool = ThreadPoolExecutor(1)
    try:
        due = deque(pool.submit(endless.__next__) for _ in range(depth))
        while True:
            due.append(pool.submit(endless.__next__))
            yield due.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def write_behind(items: Iterable[T], write: Callable[[T], None]) -> None:
    """Write each item while the next is made. If making one fails, the one before is still written."""
    last: Future[None] | None = None
    with ThreadPoolExecutor(1) as pool:
        for item in items:
            if last is not None:
                last.result()
            last = pool.submit(write, item)
            del item  # or it would be held until the next is made
    if last is not None:
        last.result()
