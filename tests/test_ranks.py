import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist

from tests import processes
from workbench import ranks, ranks_link
from workbench.errors import WorkbenchError
from workbench.progress import progress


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
    rank, found = ranks.rank(), {}
    found["shard"], found["span"] = list(ranks.shard(range(7))), ranks.span(2)
    found["sum"] = ranks.total(torch.full((2, 3), rank + 1.0).T)
    found["array sum"] = ranks.total(np.array([rank, 10]))
    rows = [torch.ones(2, 2, dtype=torch.bfloat16), None, torch.zeros(1, 2, dtype=torch.bfloat16)]
    found["rows"] = ranks.gather_rows(rows[rank])
    found["array rows"] = ranks.gather_rows(np.arange(5)[ranks.span(5)] > 1)
    found["no rows"] = ranks.gather_rows(torch.zeros(0, 4)).shape
    found["json"] = ranks.gather({"rank": rank}), ranks.broadcast([rank, "\N{SNOWMAN}"])
    found["bytes"] = ranks.broadcast_bytes(bytes([rank + 1]) * 100_000) == b"\x01" * 100_000
    found["main"] = ranks.on_main(lambda: (time.sleep(4), ranks.world())[1])  # beyond the patience
    found["bar"] = not progress([], "work").disable
    with ranks.alone():
        found["alone"] = ranks.rank(), ranks.world(), ranks.total(torch.ones(())).item()
    found["same"] = caught(lambda: ranks.same_job("a job", seed=0, data=[1, 2]))
    found["differs"] = caught(lambda: ranks.same_job("a job", seed=0, data=rank // 2))
    found["refused"] = caught(lambda: ranks.on_main(refuse))
    found["raised"] = caught(lambda: fail_on(1, KeyError("lost")))
    found["astray"] = caught(lambda: ranks.barrier("saving" if rank else "scoring"))
    found["misfit"] = caught(lambda: ranks.total(torch.ones(1 + rank)))
    ranks_link._GRACE = 0.1
    found["early"] = caught(lambda: fail_on(2, WorkbenchError("Too soon."), delay=0.5))
    dist.init_process_group("gloo")  # ours has left room for the user's
    found["still in step"] = ranks.total(torch.ones(())).item()
    return found


@pytest.fixture(scope="module")
def three():
    return processes.run(exchanges, 3, environment={"WORKBENCH_PATIENCE": "3", "WORKBENCH_PROGRESS": "1"})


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


def test_the_main_rank_works_and_speaks_alone_for_as_long_as_it_needs(three):
    assert [found["main"] for found in three] == [1, None, None]
    assert [found["bar"] for found in three] == [True, False, False]


def test_an_error_on_one_rank_is_raised_on_all_and_leaves_them_in_step(three):
    told = "WorkbenchError: Rank 1 failed. KeyError: 'lost'"
    assert [found["raised"] for found in three] == [told, "KeyError: 'lost'", told]
    for found in three:
        assert found["refused"].startswith("WorkbenchError: The disk is full.")
        assert found["early"].endswith("Too soon.")
        assert found["still in step"] == 3


def test_ranks_with_different_jobs_are_refused(three):
    for found in three:
        assert found["same"] is None
        assert "Ranks 0 and 2 were given different jobs for a job: they differ in data." in found["differs"]
        assert "rank 0 is at scoring, and rank 1 is at saving" in found["astray"]
        assert "gone different ways" in found["misfit"]


def stop(how):
    ranks.barrier()
    if ranks.rank() == 1:
        return os.kill(os.getpid(), how) if how else None
    return ranks.total(torch.ones(2), "the scores")


@pytest.mark.parametrize(
    ("how", "message"),
    [
        (signal.SIGKILL, "Another rank ended while rank 0 was at the scores"),
        (None, "wb.alone()"),
        (signal.SIGSTOP, "Rank 1 has given no sign of life for 3 seconds"),
    ],
)
def test_a_rank_that_dies_leaves_or_freezes_ends_the_job(how, message):
    first, _ = processes.launch(stop, 2, how, environment={"WORKBENCH_PATIENCE": "3"}, awaited=[0])
    assert first.status == 1
    assert message in first.error


def only_the_first():
    return ranks.barrier() if ranks.is_main() else None


def test_a_rank_that_never_joins_is_named():
    first, _ = processes.launch(only_the_first, 2, environment={"WORKBENCH_PATIENCE": "1"})
    assert "Rank 1 did not join within 1 seconds" in first.error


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
        "import sys; from workbench import ranks; ranks.same_job('a', b=1); ranks.barrier()\n"
        "with ranks.one_voice(): print(ranks.on_main(ranks.world), ranks.gather(2), 'torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=processes.ROOT)
    assert done.stdout == "1 [2] False\n"


def test_the_launch_is_read_from_the_environment(monkeypatch):
    for name, value in {"RANK": 5, "WORLD_SIZE": 8, "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 4}.items():
        monkeypatch.setenv(name, str(value))
    assert ranks.world() == 1  # no launcher without an address
    monkeypatch.setenv("MASTER_ADDR", processes.LOOPBACK)
    assert (ranks.rank(), ranks.world(), ranks.neighbours()) == (5, 8, 4)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    for count, mine in [(8, [2, 3]), (4, [1]), (1, [0])]:
        monkeypatch.setattr(torch.accelerator, "device_count", lambda count=count: count)
        assert [device.index for device in ranks.devices()] == mine
    monkeypatch.setenv("WORKBENCH_ALONE", "1")
    assert (ranks.rank(), ranks.world(), ranks.neighbours()) == (0, 1, 4)
    monkeypatch.setenv("WORLD_SIZE", "many")
    with pytest.raises(WorkbenchError, match="WORLD_SIZE must be a whole number"):
        ranks.neighbours()
