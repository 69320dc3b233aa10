"""`workbench conformance`."""

import typer

import workbench as wb
from workbench.cli import common


def command(
    model: common.ModelName,
    device: common.Device = None,
    device_map: common.DeviceMap = None,
    revision: common.Revision = None,
) -> None:
    """Compare a model in the workbench with the same model in transformers. Exits with 1 if they differ."""
    found = wb.conformance(model, device=device, device_map=device_map, revision=revision)
    print(found.to_frame().drop(columns="fault").to_string(index=False), found.summary(), sep="\n")
    raise typer.Exit(int(not found.passed))
