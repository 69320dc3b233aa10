"""The options of `workbench bias --repair`."""

from pathlib import Path
from typing import Annotated

import typer

from workbench.errors import WorkbenchError

Repair = Annotated[bool, typer.Option("--repair", help="Learn an edit that lowers the bias, and judge it.")]
Text = Annotated[
    Path | None, typer.Option("--repair-text", help="General text on which the repair must change little.")
]
TestText = Annotated[
    Path | None, typer.Option("--repair-test-text", help="Other text, to measure the repair's perplexity on.")
]


def check(repair: bool, *, metric: str, text: Path | None, test_text: Path | None) -> None:
    """Refuse what cannot work, before a model is loaded."""
    given = [path for path in (text, test_text) if path is not None]
    if given and not repair:
        raise WorkbenchError("--repair-text and --repair-test-text belong to --repair. Add it, or drop them.")
    if repair and metric.lower() != "vocabulary":
        raise WorkbenchError(
            f"--repair needs the vocabulary metric, since {metric} chooses its tokens anew after each edit. "
            "Leave out --metric."
        )
    for path in given:
        if not path.expanduser().exists():
            raise WorkbenchError(f"There is no file or folder {path}. Check the path.")
