"""Ctrl-C, a full disk and a read-only folder, for real: each gives a clear message and loses nothing."""

import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import matplotlib.font_manager  # noqa: F401  (it writes its cache now, while the disk has room)
import pandas as pd
import pytest
import torch

import workbench as wb
from tests import tiny
from tests.results.test_saving import circuit
from tests.sae.text import SITE, sentences
from workbench.base.files import atomic_folder
from workbench.results.records import rescuing

pytestmark = pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")
NOBODY = 65534
FINDING = Path(__file__).parents[1] / "fixtures" / "finding-v1"


@contextmanager
def disk_full_after(size):
    """The system refuses to let any file grow past `size` bytes."""
    before, bytecode = resource.getrlimit(resource.RLIMIT_FSIZE), sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        sys.dont_write_bytecode = bytecode


@contextmanager
def ordinary_user():
    """Root may write anywhere, so it gives that up for a while."""
    if os.getuid():
        yield
        return
    try:
        os.setresuid(NOBODY, NOBODY, 0)
    except OSError:
        pytest.skip("root cannot become an ordinary user here")
    try:
        yield
    finally:
        os.setresuid(0, 0, 0)


@pytest.fixture(autouse=True)
def rescued(tmp_path_factory, monkeypatch):
    """Where a result goes that could not be saved."""
    monkeypatch.setenv("XDG_STATE_HOME", str(state := tmp_path_factory.mktemp("state")))
    return state / "circuit-workbench" / "rescued"


@pytest.fixture
def public():
    """A folder that any user may enter, unlike pytest's."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        yield Path(name)


@pytest.fixture
def command(model_folder, tmp_path):
    pd.DataFrame(tiny.PAIRS, columns=["clean", "corrupted", "answer", "wrong"]).to_csv(tmp_path / "pairs.csv")
    return ["circuit", tmp_path / "pairs.csv", "--model", model_folder, "--edges", "20"]


WRITERS = {
    "result": lambda path: circuit().save(path),
    "store": lambda path: wb.cache(tiny.model(), sentences(), sites=SITE).save(path),
    "mib": lambda path: wb.write_mib(path, circuit=wb.Circuit.from_edges(tiny.model(), ["input->logits"])),
    "model": lambda path: wb.fine_tune(tiny.model(), sentences(8), epochs=1, path=path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_full_disk_leaves_nothing_half_written(tmp_path, name):
    WRITERS[name](tmp_path / "first")
    largest = max(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
    with pytest.raises(wb.WorkbenchError, match="Free some space"), disk_full_after(largest // 2):
        WRITERS[name](tmp_path / "second")
    assert os.listdir(tmp_path) == ["first"]


def test_caching_and_training_go_on_once_there_is_room(tmp_path):
    def cache(**options):
        return wb.cache(tiny.model(), sentences(), sites=SITE, **options)[SITE]

    def train(**options):
        return wb.train_sae(rows, latents=64, k=4, steps=4, batch_size=64, **options).directions

    rows = cache()
    for work, options in ((cache, {"path": tmp_path / "a"}), (train, {"checkpoint": tmp_path / "b"})):
        with pytest.raises(wb.WorkbenchError, match=r"too large|Free some space"), disk_full_after(20_000):
            work(**options)
        assert torch.equal(work(**options), work())


def test_a_command_whose_report_does_not_fit_keeps_both_the_old_result_and_the_new(cli, command, tmp_path):
    out = circuit().save(tmp_path / "run")
    with disk_full_after(100_000):
        status, printed, error = cli(*command, "--out", out, "--overwrite")
    assert (status, "Traceback" in error, "Free some space" in error) == (1, False, True)
    assert len(wb.load_result(out)) == 2
    kept = wb.load_result(re.search(r"it is in (\S+)\. ", error)[1])
    assert kept.summary() in printed
    assert (kept.save(out, overwrite=True) / "report.html").is_file()


@pytest.mark.parametrize("failure", [KeyboardInterrupt, ZeroDivisionError])
def test_a_result_is_kept_whatever_stops_its_report(tmp_path, monkeypatch, rescued, failure):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(failure) as stop, rescuing(circuit(), tmp_path / "unplugged" / "run"):
        raise failure
    (kept,) = rescued.glob("run-*")
    assert (kept.stat().st_mode & 0o777, os.listdir(tmp_path)) == (0o700, [])
    assert str(kept) in stop.value.__notes__[0]
    assert len(wb.load_result(kept)) == 2


def test_a_result_that_cannot_be_kept_goes_nowhere_else(tmp_path, monkeypatch, rescued):
    monkeypatch.chdir(tmp_path)
    rescued.parent.touch()
    with pytest.raises(wb.WorkbenchError, match=r"No room\. Nor could a copy be kept.*rescued"):  # noqa: SIM117
        with rescuing(circuit(), tmp_path / "run"):
            raise wb.WorkbenchError("No room.")
    assert not os.listdir(tmp_path)


def test_a_read_only_folder_is_refused_before_any_work_and_can_still_be_read(cli, command, public):
    out, model = circuit().save(public / "run"), tiny.model()
    cli(*command, "--out", out)  # so that everything is imported while that is allowed
    cache, train = wb.cache, wb.train_sae
    for folder in (out, public):
        folder.chmod(0o555)
    with ordinary_user():
        for target in (out, public / "new" / "run"):
            status, _, error = cli(*command[:3], "/no/model", "--out", target, "--overwrite")
            assert (status, "is not a writable folder" in error) == (1, True)
            with pytest.raises(wb.WorkbenchError, match="is not a writable folder"):
                circuit([1]).save(target, overwrite=True)
        with pytest.raises(wb.WorkbenchError, match="is not a writable folder"):
            cache(model, sentences(), sites=SITE, path=public / "acts")
        with pytest.raises(wb.WorkbenchError, match="Permission denied"):
            train(torch.eye(8), latents=8, k=2, steps=1, batch_size=4, checkpoint=public / "sae")
        assert len(wb.load_result(out)) == 2
    out.chmod(0)
    with ordinary_user(), pytest.raises(wb.WorkbenchError, match="Permission denied"):
        wb.load_result(out)


@pytest.mark.parametrize(
    "words", [["bias"], ["gates"], ["sae"], ["cache", "--site", SITE]], ids=lambda w: w[0]
)
def test_every_analysis_refuses_a_read_only_folder_before_it_loads_a_model(cli, public, words):
    arguments = [*words, "--model", "/no/model", "--out"]
    assert "is not a folder" in cli(*arguments, public / "allowed")[2]
    public.chmod(0o555)
    with ordinary_user():
        status, _, error = cli(*arguments, public / "run")
    assert (status, "is not a writable folder" in error) == (1, True)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[: len(data) // 2], "damaged or cut short"),
        (lambda data: data.replace(b'"version": 1', b'"version": 2', 1), "Upgrade circuit-workbench"),
    ],
)
def test_commands_explain_a_result_that_is_cut_short_or_newer_and_leave_it(cli, tmp_path, damage, message):
    folder = shutil.copytree(FINDING, tmp_path / "finding")
    (folder / "result.json").write_bytes(data := damage((folder / "result.json").read_bytes()))
    for arguments in (["check", folder], ["compare", FINDING, folder]):
        status, _, error = cli(*arguments)
        assert (status != 0, message in error, error.count("\n")) == (True, True, 1)
    assert (folder / "result.json").read_bytes() == data


def test_a_writable_folder_in_a_read_only_one_takes_a_result(public):
    """As a container's mounted output folder does."""
    (public / "out").mkdir()
    (public / "out").chmod(0o777)
    public.chmod(0o555)
    with ordinary_user(), atomic_folder(public / "out") as folder:
        (folder / "result.json").write_text("{}")
    assert os.listdir(public / "out") == ["result.json"]


def test_ctrl_c_ends_a_command_with_one_line_and_keeps_the_earlier_result(command, tmp_path):
    out = circuit().save(tmp_path / "run")
    # A shell that starts the tests in the background has them ignore Ctrl-C.
    start = "import signal; signal.signal(2, signal.default_int_handler); import workbench.cli as c; c.main()"
    endless = ["--method", "learned", "--steps", "1000000", "--out", out, "--overwrite"]
    with subprocess.Popen(
        [sys.executable, "-c", start, *command, *endless],
        stderr=subprocess.PIPE,
        env=os.environ | {"WORKBENCH_PROGRESS": "1"},
    ) as process:
        try:
            seen = b""
            while b"/1000000" not in seen and b"/1.00M" not in seen:
                seen += (more := process.stderr.read1())
                assert more, seen.decode()
            process.send_signal(signal.SIGINT)
            error = process.communicate(timeout=300)[1].decode()
        finally:
            process.kill()
    assert (process.returncode, "Traceback" in error) == (130, False)
    assert "Interrupted" in error.splitlines()[-1]
    assert set(os.listdir(tmp_path)) - {"run.checkpoint"} == {"pairs.csv", "run"}
    assert len(wb.load_result(out)) == 2
