"""Keep the outcome of long work when it cannot be saved where it was meant to go."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.results.files import atomic_folder
from workbench.results.records import Record, write_record


@contextmanager
def rescuing(result: Record, out: Path) -> Iterator[None]:
    """If the block, which saves `result` to `out`, fails or is interrupted, keep the result elsewhere.

    A WorkbenchError gains a sentence that says where; any other exception gains it as a note.
    """
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        try:
            where = (
                f"The result is not lost: it is in {rescue(result, out)}. wb.load_result opens it, and its "
                "save() writes the report."
            )
        except (OSError, RuntimeError, WorkbenchError, TypeError) as failure:
            where = f"Nor could a copy be kept ({failure}). XDG_STATE_HOME chooses the place for that."
        if isinstance(error, WorkbenchError):
            raise WorkbenchError(f"{error} {where}") from error
        error.add_note(where)
        raise


def rescue(result: Record, out: Path) -> Path:
    """Write the bare result to a new folder that only the user can read.

    It has no report or figures, since drawing them may be what failed.
    """
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    (place := state / "circuit-workbench" / "rescued").mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=f"{Path(os.path.abspath(out)).name[:40]}-", dir=place)).resolve()
    try:
        with atomic_folder(folder) as scratch:
            write_record(result, scratch)
    except (WorkbenchError, TypeError):
        shutil.rmtree(folder)
        raise
    return folder
