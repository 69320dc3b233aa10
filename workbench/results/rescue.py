"""Keep the outcome of long work when it cannot be saved where it was meant to go."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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
        if (kept := rescue(result, out)) is None:
            raise
        where = (
            f"The result is not lost: it is in {kept}. wb.load_result opens it, and its save() writes the "
            "report."
        )
        if isinstance(error, WorkbenchError):
            raise WorkbenchError(f"{error} {where}") from error
        error.add_note(where)
        raise


def rescue(result: Record, out: Path) -> Path | None:
    """Write the bare result beside `out`, or else in the working, home or temporary folder.

    It has no report or figures, since drawing them may be what failed. None if no place could take it.
    """
    target = Path(os.path.abspath(os.path.expanduser(out)))
    for place in (lambda: target.parent, os.getcwd, Path.home, tempfile.gettempdir):
        with suppress(OSError, RuntimeError):
            folder = Path(tempfile.mkdtemp(prefix=f"{target.name[:40]}-rescued-", dir=place())).resolve()
            try:
                with atomic_folder(folder) as scratch:
                    write_record(result, scratch)
                return folder
            except (WorkbenchError, TypeError):
                shutil.rmtree(folder)
    return None
