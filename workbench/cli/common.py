"""Options and steps that the commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from workbench.result import Result

ModelName = Annotated[str, typer.Option("--model", help="A Hugging Face name, or a model's folder.")]
Out = Annotated[Path, typer.Option("--out", help="The folder for the result and its report.html.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an earlier result in that folder.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda, mps... Default: the best one present.")]
Dtype = Annotated[str, typer.Option(help="float32, bfloat16, float16 or float64.")]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit of the model.")]
Bos = Annotated[bool, typer.Option(help="Start text with one BOS token.")]
Seed = Annotated[int, typer.Option(min=0, help="Seeds the splits and the controls.")]


def finish(result: "Result", out: Path, overwrite: bool) -> None:
    """Print the summary, then save. The findings reach the user even if saving fails."""
    print(result.summary())
    result.save(out, overwrite=overwrite)
    print(f"Report: {out / 'report.html'}")
