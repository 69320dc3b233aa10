import weakref
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from workbench.inputs.prompts import by_length
from workbench.runtime import memory


@pytest.mark.filterwarnings("ignore:A batch of")
@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 9), max_size=3), st.integers(1, 9))
def test_halving_runs_every_item_once_and_in_order(sizes, most):
    batches = [[(number, item) for item in range(size)] for number, size in enumerate(sizes)]

    def work(part):
        if len(part) > most:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return list(part)

    with mock.patch("gc.collect"):  # which is slow
        done = list(memory.halving(batches, work))
    assert all(part == result for part, result in done)
    assert [item for part, _ in done for item in part] == [item for batch in batches for item in batch]


def test_a_failed_attempt_is_freed_before_the_next_and_a_real_failure_is_recognised():
    attempts = []

    def work(part):
        assert all(attempt() is None for attempt in attempts)
        held = torch.ones(1)
        attempts.append(weakref.ref(held))
        return torch.empty(2**60 if len(part) > 1 else 1, dtype=torch.uint8)

    with pytest.warns(wb.WorkbenchWarning, match="2 prompts ran out of memory. Going on with 1"):
        assert [part for part, _ in memory.halving([[1, 2], [3, 4]], work)] == [[1], [2], [3], [4]]
    assert len(attempts) == 5
    with pytest.raises(wb.WorkbenchError, match="a single prompt"):
        list(memory.halving([[1]], lambda part: work([1, 2])))
    with pytest.raises(RuntimeError, match="shape"):
        list(memory.halving([[1, 2]], lambda part: torch.ones(2).view(3)))


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": "5000\n", "memory.stat": "anon 1000\nfile 3500\n"},
        {"memory/memory.limit_in_bytes": "5000\n", "memory/memory.stat": "cache 3500\ntotal_rss 1000\n"},
        {"memory.max": "max\n", "memory.stat": "anon 1000\n"},
    ],
)
def test_a_containers_limit_counts_but_its_file_cache_does_not(files, tmp_path, monkeypatch):
    (tmp_path / "memory").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_CGROUP", tmp_path)
    assert memory.free_memory() > 10**6 if "max\n" in files.values() else memory.free_memory() == 4000


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 30)), st.integers(1, 60))
def test_batches_by_length_hold_every_row_within_the_limit(lengths, tokens):
    batches = list(by_length(lengths, tokens))
    assert sorted(row for batch in batches for row in batch) == list(range(len(lengths)))
    assert all(len(rows) == 1 or len(rows) * max(lengths[row] for row in rows) <= tokens for rows in batches)
