import itertools
import threading
import weakref

import pytest

from workbench.runtime.overlap import read_ahead, write_behind


def failing(count):
    yield from range(count)
    raise OSError("the disk is gone")


def test_reading_ahead_keeps_the_order_and_works_while_the_caller_does():
    reached = threading.Event()

    def source():
        for number in itertools.count():
            if number == 3:
                reached.set()
            yield number

    before = threading.active_count()
    items = read_ahead(source(), 3)
    assert next(items) == 0
    assert reached.wait(10)
    assert list(itertools.islice(items, 9)) == list(range(1, 10))
    items.close()
    assert threading.active_count() <= before


def test_a_fault_in_reading_comes_after_the_items_before_it():
    items = read_ahead(failing(2), 5)
    assert [next(items), next(items)] == [0, 1]
    with pytest.raises(OSError, match="gone"):
        next(items)


def test_what_was_made_is_written_though_the_next_item_fails():
    written = []
    with pytest.raises(OSError, match="gone"):
        write_behind(failing(3), written.append)
    assert written == [0, 1, 2]


@pytest.mark.parametrize("bad", [1, 4])
def test_a_failed_write_is_raised_and_nothing_follows_it(bad):
    written = []

    def write(number):
        if number == bad:
            raise OSError("full")
        written.append(number)

    with pytest.raises(OSError, match="full"):
        write_behind(range(5), write)
    assert written == list(range(bad))


def test_items_are_let_go_once_they_are_written():
    alive, counts = weakref.WeakSet(), []

    def make():
        counts.append(len(alive))
        alive.add(item := threading.Event())
        return item

    write_behind((make() for _ in range(50)), threading.Event.set)
    assert len(counts) == 50
    assert max(counts) <= 2  # the writer's thread may not yet have let go of the one before
