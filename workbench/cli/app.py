"""Registers the commands, and turns errors into messages and exit statuses."""

import functools
import io
import sys
import warnings
from collections.abc import Callable
from typing import Annotated, Any

import typer

import workbench
from workbench.cli import bias, cache, circuit, conformance, features, findings, gates, sae
from workbench.errors import WorkbenchError, WorkbenchWarning
from workbench.runtime import ranks

COMMANDS: dict[str, Callable[..., None]] = {
    "bias": bias.command,
    "save-model": bias.save_command,
    "circuit": circuit.command,
    "cache": cache.command,
    "gates": gates.command,
    "sae": sae.command,
    "features": features.command,
    "transcoders": features.transcoders_command,
    "graph": features.graph_command,
    "conformance": conformance.command,
    "run": findings.run_command,
    "check": findings.check_command,
    "compare": findings.compare_command,
}


def main(arguments: list[str] | None = None) -> None:
    app = typer.Typer(
        add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
    )
    app.callback()(_options)
    for name, command in COMMANDS.items():
        app.command(name)(_guarded(command))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # users' words, on a console that is not UTF-8
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            app(arguments, prog_name="workbench")
        except WorkbenchError as error:
            print(f"Error: {error}", file=sys.stderr)
            raise SystemExit(1) from None


def _guarded(command: Callable[..., None]) -> Callable[..., None]:
    """Ranks fail together and only one speaks. Left to typer, Ctrl-C would end a command in silence."""

    @functools.wraps(command)
    def run(*arguments: Any, **options: Any) -> None:
        try:
            with ranks.one_voice():
                command(*arguments, **options)
        except KeyboardInterrupt as stop:
            usual = "Earlier results are untouched. The same command starts again, and resumes what was kept."
            print("Interrupted.", *getattr(stop, "__notes__", [usual]), file=sys.stderr)
            raise typer.Exit(130) from None

    return run


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"circuit-workbench {workbench.__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Find, check and share causal accounts of what a transformer does."""


def _show_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
    label = "Warning" if issubclass(category, WorkbenchWarning) else category.__name__
    if ranks.is_main():
        print(f"{label}: {message}", file=sys.stderr)
