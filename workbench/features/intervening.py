"""Test features of an attribution graph in the real model, beside random ones that move as far."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from workbench.errors import WorkbenchError, check_count
from workbench.features.loading import load_transcoders
from workbench.features.transcoding import Transcoder, attach
from workbench.inputs.prompts import EncodedPrompt
from workbench.models import points as at
from workbench.models.forward import read_points, run
from workbench.models.identity import same_weights
from workbench.models.model import Model
from workbench.models.precision import exactly
from workbench.models.predict import tokens_a_batch
from workbench.models.token_batch import TokenBatch
from workbench.results.intervals import ANY, ends, mean_margin
from workbench.runtime.kernels import upload
from workbench.sae.runs import check_number

if TYPE_CHECKING:
    from workbench.features.graph_result import AttributionGraph

CONTROLS = 10


@torch.no_grad()
def intervene(
    model: Model, graph: "AttributionGraph", names: Sequence[str], transcoders: Any, scale: float, seed: int
) -> pd.DataFrame:
    """`AttributionGraph.intervene`."""
    check_number("scale", scale)
    check_count("seed", seed, 0)
    if (
        transcoders is None
        or (transcoders := load_transcoders(transcoders)).digest != graph.provenance["options"]["transcoders"]
    ):
        raise WorkbenchError(
            "Give transcoders=, as the graph was made with: a saved graph does not hold them."
        )
    if not same_weights(model, graph.provenance) or model.identity.get("edits") != graph.provenance.get(
        "edits"
    ):
        raise WorkbenchError(
            f"This graph is of {graph.provenance['model']}, with other weights or edits. Use that model."
        )
    return moved(model, graph, names, attach(model, transcoders), scale, seed)


def moved(
    model: Model,
    graph: "AttributionGraph",
    names: Sequence[str],
    layers: list[Transcoder],
    scale: float,
    seed: int,
) -> pd.DataFrame:
    """The runs are the intact one, that with the features scaled, and the controls."""
    anatomy, nodes = model.anatomy, graph.nodes
    group, logits = nodes[nodes["node"].isin(names)], nodes[nodes["kind"] == "logit"]
    prompt = EncodedPrompt.of(
        nodes["feature"][nodes["kind"] == "token"].tolist(), model._bos_id, None, graph.template
    )
    generator, ids = torch.Generator().manual_seed(seed), upload(logits["feature"].tolist(), model.device)
    shifts: dict[int, Float[Tensor, "run position width"]] = {}
    with exactly(model):
        seen = read_points(
            TokenBatch.of(anatomy, [prompt]), [(n, each.kind) for n, each in enumerate(layers)]
        )
        for (layer, position), own in group.groupby(["layer", "position"]):
            each, features = layers[layer], own["feature"].tolist()
            code = each.encode(
                each.read(seen[layer, each.kind][0, position : position + 1], anatomy.blocks[layer])
            )[0]
            # Others that are active at this token come first, in a random order.
            order = (torch.rand(CONTROLS, len(code), generator=generator) + (code > 0).cpu()).index_fill_(
                1, torch.tensor(features), -1
            )
            picks = torch.cat([torch.tensor([features]), order.topk(len(features)).indices]).to(code.device)
            lengths = (scale - 1) * code[features] * each.W_dec[features].norm(dim=1)
            shift = shifts.setdefault(layer, code.new_zeros(2 + CONTROLS, len(prompt), each.width))
            shift[1:, position] = (
                lengths[:, None] * torch.nn.functional.normalize(each.W_dec[picks], dim=2)
            ).sum(1)
        found = []
        for runs in torch.arange(2 + CONTROLS).split(
            max(1, tokens_a_batch(model, len(prompt)) // len(prompt))
        ):
            tokens = TokenBatch.of(anatomy, [prompt] * len(runs))

            def tap(layer: int, kind: str, x: Tensor, runs: Tensor = runs) -> Tensor:
                return x + shifts[layer][runs].to(x) if kind == at.MLP_OUT and layer in shifts else x

            found.append(anatomy.logits(run(tokens, tap)[:, -1]))
    every = torch.cat(found)
    centred, chances = (
        x[:, ids].cpu().double().numpy() for x in (every - every.mean(1, keepdim=True), every.softmax(1))
    )
    control, half = mean_margin(centred[2:] - centred[0])
    columns = {
        "token": logits["text"].tolist(),
        "before": chances[0],
        "after": chances[1],
        "change": centred[1] - centred[0],
    }
    return pd.DataFrame(columns | {"control": control} | ends(control, half, ANY, "control_"))
