"""`workbench bias`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import workbench as wb
from workbench.cli import common


def command(
    model: common.ModelName,
    out: common.OptionalOut = None,
    task: Annotated[
        str, typer.Option(help="gender (professions) or demographic (nationalities).")
    ] = "gender",
    words: Annotated[Path | None, typer.Option(help="Your own words, one a line.")] = None,
    templates: Annotated[
        str | None, typer.Option(help="A file of templates with {word}, or paper, GSS1, GSS2, DSS1 or DSS2.")
    ] = None,
    metric: Annotated[str, typer.Option(help="vocabulary, or the paper's m1 or m2.")] = "vocabulary",
    counterfactual: Annotated[str, typer.Option(help="matched, or the paper's c1 or c2.")] = "matched",
    method: common.Method = "eap-ig",
    steps: common.Steps = None,
    faithfulness: common.Faithfulness = 0.8,
    edges: common.EdgeCount = None,
    bos: common.Bos = True,
    show_tokens: common.ShowTokens = False,
    batch_size: common.BatchSize = None,
    seed: common.Seed = 0,
    device: common.Device = None,
    dtype: common.Dtype = "float32",
    revision: common.Revision = None,
    overwrite: common.Overwrite = False,
) -> None:
    """Measure a social bias, find its circuit and check it on held-out words."""
    folder = None if show_tokens else common.check_out(out, overwrite)
    chosen = wb.bias_task(task, words=words, templates=templates)
    loaded = wb.load_model(model, device=device, dtype=dtype, revision=revision)
    options: dict[str, Any] = {"metric": metric, "counterfactual": counterfactual, "bos": bos, "seed": seed}
    if folder is None:
        from workbench.models.pairs import encode_pairs

        common.print_tokens(encode_pairs(loaded, wb.bias_pairs(loaded, chosen, **options), bos=bos))
        return
    result = wb.find_bias_circuit(
        loaded,
        chosen,
        method=method,
        steps=steps,
        faithfulness=faithfulness,
        edges=edges,
        batch_size=batch_size,
        **options,
    )
    common.finish(result, folder, overwrite)
