"""Options and steps that the commands share."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from workbench.base.files import check_target
from workbench.errors import WorkbenchError
from workbench.options import LoadOptions
from workbench.runtime import ranks

if TYPE_CHECKING:
    from workbench.models.model import Outline
    from workbench.models.pairs import EncodedPairs
    from workbench.result import Result
    from workbench.runtime.memory import MemoryPlan

ModelName = Annotated[str, typer.Option("--model", help="A Hugging Face name, or a model's folder.")]
Out = Annotated[Path, typer.Option("--out", help="The folder for the result and its report.html.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an earlier result in that folder.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda, mps... Default: the best one present.")]
DeviceMap = Annotated[
    str | None, typer.Option(help="Spread the model over GPUs: auto, or their numbers, such as 0,1.")
]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Print the memory estimate, and stop. Reads no weights.")
]
Dtype = Annotated[str, typer.Option(help="float32, bfloat16, float16 or float64.")]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit of the model.")]
Bos = Annotated[
    bool | None,
    typer.Option(help="Start text with a BOS token. Default: unless it is a chat marker."),
]
Seed = Annotated[int, typer.Option(min=0, help="Seeds the splits and the controls.")]
Method = Annotated[str, typer.Option(help="How to rank edges: eap-ig, eap, relp or learned.")]
Steps = Annotated[int | None, typer.Option(min=1, help="Steps of eap-ig (default 5) or learned (400).")]
Faithfulness = Annotated[float, typer.Option(help="The share of the behaviour that the circuit must reach.")]
Contrast = Annotated[
    str | None,
    typer.Option(help="Another task, to check each circuit on both: a file of pairs, ioi or greater-than."),
]
EdgeCount = Annotated[int | None, typer.Option(min=1, help="Take this many top edges instead of searching.")]
BatchSize = Annotated[int | None, typer.Option(min=1, help="Pairs a batch. Default: what fits the device.")]
PairColumn = Annotated[str | None, typer.Option(metavar="COLUMN", help="The column of pairs with this role.")]
ShowTokens = Annotated[bool, typer.Option("--show-tokens", help="Print what the model would see, and stop.")]
OptionalOut = Annotated[Path | None, typer.Option("--out", help="The folder for the result and report.html.")]
Chat = Annotated[bool, typer.Option("--chat", help="Wrap each prompt in the model's chat template.")]
System = Annotated[str | None, typer.Option(help="A system message. Implies --chat.")]
Prefill = Annotated[
    str | None, typer.Option(help="How the assistant's reply starts; it may hold {prompt}. Implies --chat.")
]


def chat_option(chat: bool, system: str | None, prefill: str | None) -> Any:
    texts = {name: text for name, text in {"system": system, "prefill": prefill}.items() if text is not None}
    return texts or chat or None


def check_out(out: Path | None, overwrite: bool) -> Path:
    """Refuse a missing or unusable --out before any long work."""
    if out is None:
        raise WorkbenchError("Give --out FOLDER, where the result and its report will go.")
    ranks.on_main(lambda: check_target(out, overwrite=overwrite), "checking --out")
    return out


def outline_of(model: str, loading: LoadOptions) -> "Outline":
    from workbench.models.loading import outline_model

    return outline_model(model, **loading.keywords())


def check_plan(plan: "MemoryPlan", dry_run: bool) -> None:
    """Refuse a job that cannot fit. A dry run first shows the estimate."""
    if dry_run:
        print(plan, flush=True)
    plan.check()


def run_planned(function: Callable[..., Any], run: Callable[[], Any], *arguments: Any, **options: Any) -> Any:
    """Finish the call `function(*arguments, **options)` by `run`, as its job was planned before loading."""
    from workbench.base.lineage import traced
    from workbench.entry import public

    return public(traced(functools.wraps(function)(lambda *_, **__: run())))(*arguments, **options)


def checkpoint_of(out: Path) -> Path:
    """Where a command keeps its state until `out` is written."""
    place = out.expanduser().resolve()
    return place.parent / f"{place.name}.checkpoint"


def resuming(out: Path) -> AbstractContextManager[None]:
    """Long runs in this block keep their progress beside --out, until the block has succeeded."""
    from workbench.runtime.checkpoints import resumable

    return resumable(checkpoint_of(out))


def print_tokens(pairs: "EncodedPairs") -> None:
    from workbench.models.answers import spelt

    for number, row in enumerate(pairs.rows, 1):
        print(f"pair {number} ({row.source.place})")
        for side in ("clean", "corrupted", "answer", "wrong"):
            own = getattr(row, side)
            ids = [token for item in own[: getattr(own, "end", None)] for token in spelt(item)]
            tokens = (
                f"{text!r}:{token}" for token, text in zip(ids, pairs.model.token_text(ids), strict=True)
            )
            print(f"  {side:<9}", *tokens)
    for note in pairs.notes:
        print(f"Note: {note}")


def finish(result: "Result", out: Path, overwrite: bool) -> None:
    """Print the summary, then export. Neither is lost if the other fails."""
    from workbench.results.records import rescuing

    def export() -> None:
        with rescuing(result, out):
            result.export(out, overwrite=overwrite)

    try:
        print(result.summary(), flush=True)
    finally:
        ranks.on_main(export, "exporting")
    if (out / "inputs").is_dir():
        print(f"Copies of the inputs, for reruns: {out / 'inputs'}")
    print(f"Report: {out / 'report.html'}")
