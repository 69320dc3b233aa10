"""`workbench save-model`."""

from pathlib import Path
from typing import Annotated

import typer

import workbench as wb
from workbench.cli import common
from workbench.errors import WorkbenchError
from workbench.options import LoadOptions


def command(
    repair: Annotated[Path, typer.Argument(help="A repair in the weights: what --out or save() wrote.")],
    model: common.ModelName,
    out: Annotated[Path, typer.Option("--out", help="The folder for the model or the adapter.")],
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Write a PEFT adapter, not the whole model.")
    ] = False,
    device: common.Device = None,
    device_map: common.DeviceMap = None,
    dtype: common.Dtype = LoadOptions.dtype,
    revision: common.Revision = None,
    overwrite: common.Overwrite = False,
) -> None:
    """Write a repaired model as a folder that transformers opens, with a model card."""
    loading, result = LoadOptions.of(locals()), wb.load_result(repair)
    if result.kind != "weight-repair":
        raise WorkbenchError(
            f"{repair} holds no repair in the weights. Make one with workbench bias --repair --method "
            "weights."
        )
    loaded = wb.load_model(model, **loading.keywords())
    print(f"Saved: {result.save_pretrained(loaded, out, adapter=adapter, overwrite=overwrite)}")
