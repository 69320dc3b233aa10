import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist

from tests import processes
from workbench import process
from workbench.base.progress import progress
from workbench.errors import WorkbenchError
from workbench.runtime import ranks


def caught(work):
    try:
        work()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def fail_on(number, error, delay=0):
    with ranks.together("outer"), ranks.together("inner"):
        if ranks.rank() == number:
            raise error
        time.sleep(delay)
        ranks.total(torch.ones(3))


def refuse():
    raise WorkbenchError("The disk is full. " + "\N{SNOWMAN}" * 5000)


def exchanges():
    rank, hook, found = ranks.rank(), sys.excepthook, {}
    found["shard"], found["span"] = list(ranks.shard(range(7))), ranks.span(2)
    found["sum"] = ranks.total(torch.full((2, 3), rank + 1.0).T)
    found["array sum"] = ranks.total(np.array([rank, 10]))
    rows = [torch.ones(2, 2, dtype=torch.bfloat16), None, torch.zeros(1, 2, dtype=torch.bfloat16)]
    found["rows"] = ranks.gather_rows(rows[rank])
    found["array rows"] = ranks.gather_rows(np.arange(5)[ranks.span(5)] > 1)
    found["no rows"] = ranks.gather_rows(torch.zeros(0, 4)).shape
    found["json"] = ranks.gather({"rank": rank}), ranks.broadcast([rank, "\N{SNOWMAN}"])
    found["bytes"] = ranks.broadcast_bytes(bytes([rank + 1]) * 100_000) == b"\x01" * 100_000
    found["collected"] = ranks.collect_bytes(b"ab " * rank)
    found["main"] = ranks.on_main(ranks.world)
    found["bar"] = not progress([], "work").disable
    with ranks.alone():
        found["alone"] = ranks.rank(), ranks.world(), ranks.total(torch.ones(())).item()
    found["same"] = caught(lambda: ranks.same_job("a job", seed=0, data=[1, 2]))
    found["differs"] = caught(lambda: ranks.same_job("a job", seed=0, data=rank // 2))
    found["refused"] = caught(lambda: ranks.on_main(refuse))
    found["raised"] = caught(lambda: fail_on(1, KeyError("lost")))
    found["astray"] = caught(lambda: ranks.barrier("saving" if rank else "scoring"))
    found["misfit"] = caught(lambda: ranks.total(torch.ones(1 + rank)))
    found["early"] = caught(lambda: fail_on(2, WorkbenchError("Too soon."), delay=0.5))
    with ranks.together("all of it"):
        found["caught"] = caught(lambda: fail_on(0, WorkbenchError("Try again.")))
        found["in step"] = [ranks.total(torch.ones(())).item()]
    found["hook"] = sys.excepthook is hook
    dist.init_process_group("gloo")  # ours has left room for the user's
    found["in step"].append(ranks.total(torch.ones(())).item())
    dist.all_reduce(theirs := torch.ones(()))  # and theirs outlives our call
    found["in step"].append(theirs.item())
    return found


@pytest.fixture(scope="module")
def three():
    return processes.run(exchanges, 3, environment={"WORKBENCH_PROGRESS": "1"})


def test_work_is_shared_out_and_put_together(three):
    assert [found["shard"] for found in three] == [[0, 3, 6], [1, 4], [2, 5]]
    assert [list(range(2)[found["span"]]) for found in three] == [[], [0], [1]]
    for found in three:
        assert found["sum"].tolist() == [[6, 6]] * 3
        assert found["array sum"].tolist() == [3, 30]
        assert found["rows"].tolist() == [[1, 1], [1, 1], [0, 0]]
        assert found["rows"].dtype == torch.bfloat16
        assert found["array rows"].tolist() == [False, False, True, True, True]
        assert found["no rows"] == (0, 4)
        assert found["json"] == ([{"rank": 0}, {"rank": 1}, {"rank": 2}], [0, "\N{SNOWMAN}"])
        assert found["bytes"]
        assert found["alone"] == (0, 1, 1)


def test_the_main_rank_works_and_speaks_alone(three):
    assert [found["collected"] for found in three] == [[b"", b"ab ", b"ab ab "], [], []]
    assert [found["main"] for found in three] == [1, None, None]
    assert [found["bar"] for found in three] == [True, False, False]


def test_an_error_on_one_rank_is_raised_on_all_and_leaves_them_in_step(three):
    told = "WorkbenchError: Rank 1 failed. KeyError: 'lost'"
    assert [found["raised"] for found in three] == [told, "KeyError: 'lost'", told]
    for found in three:
        assert found["refused"].startswith("WorkbenchError: The disk is full.")
        assert found["early"].endswith("Too soon.")
        assert found["caught"] == "WorkbenchError: Try again."
        assert found["in step"] == [3, 3, 3]
        assert found["hook"]


def test_ranks_with_different_jobs_are_refused(three):
    for found in three:
        assert found["same"] is None
        assert "Ranks 0 and 2 were given different jobs for a job: they differ in data." in found["differs"]
        assert "rank 0 is at scoring, and rank 1 is at saving" in found["astray"]
        assert "gone different ways" in found["misfit"]


def stop(how):
    ranks.barrier()
    os.environ["WORKBENCH_PATIENCE"] = "3"
    with ranks.together("the job"):
        ranks.barrier()
        if ranks.rank() == 1:
            os.kill(os.getpid(), how)
        ranks.total(torch.ones(2), "the scores")


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_rank_that_dies_or_freezes_ends_the_job(how):
    first, _ = processes.launch(stop, 2, how, awaited=[0])
    assert first.status == 1
    assert (
        "Another rank ended, or outlasted WORKBENCH_PATIENCE, while rank 0 was at the scores" in first.error
    )


def only_the_first(shared_calls):
    for _ in range(shared_calls):
        ranks.barrier()
    os.environ["WORKBENCH_PATIENCE"] = "1"
    return ranks.barrier() if ranks.is_main() else None


@pytest.mark.parametrize("shared_calls", [0, 1])
def test_a_call_that_one_rank_never_makes_times_out(shared_calls):
    first, _ = processes.launch(only_the_first, 2, shared_calls)
    assert "Rank 0 of 2 could not reach the others" in first.error
    assert "wb.alone()" in first.error


def many_calls():
    def held():
        return psutil.Process().num_fds(), psutil.Process().num_threads()

    ranks.barrier()
    before = held()
    return [ranks.total(torch.tensor(n)).item() for n in range(40)], np.subtract(held(), before).max()


def test_calls_in_a_row_leave_no_sockets_or_threads_behind():
    for sums, gained in processes.run(many_calls, 3):
        assert sums == list(range(0, 120, 3))
        assert gained < 5


def own_group(path):
    number = int(os.environ["RANK"])
    for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        del os.environ[name]
    before = ranks.world()
    dist.init_process_group("gloo", init_method=path.as_uri(), rank=number, world_size=2)
    return before, ranks.gather(ranks.rank())


def test_a_group_of_the_users_own_is_used(tmp_path):
    assert processes.run(own_group, 2, tmp_path / "meeting") == [(1, [0, 1])] * 2


def test_one_process_needs_no_torch():
    script = (
        "import sys; from workbench.runtime import ranks; ranks.same_job('a', b=1); ranks.barrier()\n"
        "with ranks.one_voice(): print(ranks.on_main(ranks.world), ranks.gather(2), 'torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=processes.ROOT)
    assert done.stdout == "1 [2] False\n"


def test_the_launch_is_read_from_the_environment(monkeypatch):
    for name, value in {"RANK": 5, "WORLD_SIZE": 8, "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 4}.items():
        monkeypatch.setenv(name, str(value))
    assert ranks.world() == 1  # no launcher without an address
    monkeypatch.setenv("MASTER_ADDR", processes.LOOPBACK)
    assert (process.rank(), process.world(), process.neighbours()) == (5, 8, 4)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    for count, mine in [(8, [2, 3]), (4, [1]), (1, [0])]:
        monkeypatch.setattr(torch.accelerator, "device_count", lambda count=count: count)
        assert [device.index for device in ranks.devices()] == mine
    monkeypatch.setenv("WORKBENCH_ALONE", "1")
    assert (process.rank(), process.world(), process.neighbours()) == (0, 1, 4)
    for size, message in [
        ("many", "WORLD_SIZE must be a whole number"),
        ("4", "RANK is 5 and WORLD_SIZE is 4"),
    ]:
        monkeypatch.setenv("WORLD_SIZE", size)
        with pytest.raises(WorkbenchError, match=message):
            ranks.on_main(lambda: None)
