"""The `workbench` command. It parses arguments and calls the Python API; heavy imports wait until then."""

from workbench.cli.app import main

__all__ = ["main"]
