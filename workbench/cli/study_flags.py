"""The options of `workbench bias --study`, and the data sets on which collateral damage is measured."""

from pathlib import Path
from typing import Annotated, Any

import typer

from workbench.errors import WorkbenchError

Study = Annotated[bool, typer.Option("--study", help="Run the whole study, and test the paper's claims.")]
Removed = Annotated[
    int | None, typer.Option(min=1, help="Study: edges to remove when measuring damage. Default: 10.")
]
NoDamage = Annotated[bool, typer.Option("--no-damage", help="Study: skip the collateral damage.")]
FineTune = Annotated[
    list[str] | None,
    typer.Option(help="Study: fine-tune a copy on counter-stereotypes, or on a file or folder. Repeatable."),
]
FineTuned = Annotated[
    list[str] | None, typer.Option(help="Study: a second checkpoint to compare circuits with. Repeatable.")
]
Lora = Annotated[int | None, typer.Option(min=1, help="Fine-tune LoRA adapters of this rank. Needs peft.")]
Epochs = Annotated[int | None, typer.Option(min=1, help="Epochs of fine-tuning. Default: 3.")]
LearningRate = Annotated[float | None, typer.Option(help="The rate of fine-tuning. Default: 5e-5.")]
TuneTokens = Annotated[int | None, typer.Option(min=2, help="Fine-tune on only the first tokens of a text.")]

Data = Annotated[
    Path | None, typer.Option(help="Damage: a folder with wikitext, cola, blimp and conll or wnut folders.")
]
Text = Annotated[str | None, typer.Option(help="Damage: text for perplexity. Default: the built-in text.")]
Cola = Annotated[str | None, typer.Option(help="Damage: CoLA-format files, or hf:owner/name.")]
Blimp = Annotated[str | None, typer.Option(help="Damage: BLiMP-format files, or hf:owner/name.")]
Ner = Annotated[str | None, typer.Option(help="Damage: CoNLL column files, or hf:owner/name.")]


def given(**options: Any) -> dict[str, Any]:
    """The options that the user set."""
    return {name: value for name, value in options.items() if value is not None and value is not False}


def refuse(options: dict[str, Any], reason: str) -> None:
    """An option that would be ignored is an error, since its user expects something of it."""
    if options:
        raise WorkbenchError(f"--{next(iter(options)).replace('_', '-')} {reason}")


def by_name(sources: list[str] | None) -> dict[str, str]:
    """Each source under its last part, or whole if two end alike."""
    distinct = list(dict.fromkeys(sources or []))
    names = [Path(source).name or source for source in distinct]
    return dict(zip(names if len(set(names)) == len(names) else distinct, distinct, strict=True))


def texts(sources: list[str] | None) -> dict[str, str | Path]:
    """A mistyped name must not be trained on as if it were a one-word text."""
    found: dict[str, str | Path] = {}
    for name, source in by_name(sources).items():
        special = source == "counter-stereotypes" or source.startswith("hf:")
        if not special and not Path(source).expanduser().exists():
            raise WorkbenchError(
                f"There is no file or folder {source}. --fine-tune takes one, hf:owner/name, or "
                "counter-stereotypes."
            )
        found[name] = source if special else Path(source)
    return found
