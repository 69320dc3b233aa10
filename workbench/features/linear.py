"""One prompt's run as a linear function of its tokens, features and errors, and the rows of its graph.

Attention patterns and the norms' divisors are frozen, and no gradient passes through an MLP. Nodes are
numbered by layer and then by position: tokens first, each position's error after its features, and logits
last. So the sources that a target can have are a few runs of numbers, and a batch of rows is stored over
those alone.
"""

from collections.abc import Iterator
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from workbench.features.influence import Rows
from workbench.features.transcoding import Transcoder
from workbench.inputs.prompts import EncodedPrompt
from workbench.models import points as at
from workbench.models.anatomy import Anatomy, wide
from workbench.models.backward import LINEAR, as_if
from workbench.models.forward import read_points, run
from workbench.models.model import Model
from workbench.models.predict import tokens_a_batch
from workbench.models.token_batch import TokenBatch
from workbench.runtime.kernels import upload
from workbench.runtime.memory import halving

LOGIT_MASS, MOST_LOGITS = 0.95, 10
_SHORTEST, _SHRINK = 8, 0.8  # a target runs on a start of the prompt, of one of a few lengths
_KEPT_UP_TO = 256  # tokens, for which the runs of all those lengths are kept


class _Sources(NamedTuple):
    """What one layer's nodes write. `vectors` has a slot for each, where `present` says so."""

    vectors: Float[Tensor, "position slot width"]
    present: Bool[np.ndarray, "position slot"]
    start: int


class Linearised:
    """`nodes` has a row for every node: its kind, layer, position, feature or token id, and activation."""

    @torch.no_grad()
    def __init__(self, model: Model, prompt: EncodedPrompt, layers: list[Transcoder]) -> None:
        self.model, self.anatomy, self.prompt, self.layers = model, model.anatomy, prompt, layers
        tokens, count = TokenBatch.of(self.anatomy, [prompt]), len(prompt)
        self.points = [(at.OUTSIDE, at.EMBED), *((layer, at.MLP_OUT) for layer in range(len(layers)))]
        final = at.OUTSIDE, at.FINAL
        seen = read_points(tokens, [*self.points, final, *((n, each.kind) for n, each in enumerate(layers))])
        model.require_finite(seen[final], "The last layer's output")

        embedded = seen[self.points[0]][0, :, None].to(self.anatomy.like)
        self.sources = [_Sources(embedded, np.ones((count, 1), bool), 0)]
        tables = [self._table("token", -1, np.arange(count), np.array(prompt), np.nan)]
        for layer, each in enumerate(layers):
            read = each.read(seen[layer, each.kind][0], self.anatomy.blocks[layer])
            tables.append(self._add(layer, read, seen[self.points[layer + 1]][0], sum(map(len, tables))))

        end, unembed = seen[final][0, -1:], self.anatomy.unembed
        chances, ids = self.anatomy.logits(end)[0].softmax(0).topk(min(MOST_LOGITS, self.anatomy.vocabulary))
        ids = ids[: 1 + int((chances.cumsum(0) < LOGIT_MASS).sum())]
        self.chances = chances[: len(ids)].cpu().double().numpy()
        self.readers = unembed.weight.T[ids].to(end) - unembed.weight.mean(1, dtype=end.dtype)
        centred = self.readers @ end[0] + (
            0 if unembed.bias is None else unembed.bias[ids] - unembed.bias.mean()
        )
        tables.append(self._table("logit", len(layers), count - 1, ids.cpu().numpy(), centred.cpu().numpy()))
        self.nodes = pd.concat(tables, ignore_index=True)

        self.lengths = [count]
        while tokens.edits.token_by_token and self.lengths[0] * _SHRINK >= _SHORTEST:
            self.lengths.insert(0, int(self.lengths[0] * _SHRINK))
        self._graph = lru_cache(None if count <= _KEPT_UP_TO else 1)(
            partial(_graph, self.anatomy, prompt, layers, self.points)
        )

    @staticmethod
    def _table(
        kind: object, layer: int, position: object, feature: np.ndarray, activation: object
    ) -> pd.DataFrame:
        columns = {
            "kind": kind,
            "layer": layer,
            "position": position,
            "feature": feature,
            "activation": activation,
        }
        return pd.DataFrame(columns).astype({"activation": float})

    def _add(
        self,
        layer: int,
        read: Float[Tensor, "position width"],
        out: Float[Tensor, "position width"],
        start: int,
    ) -> pd.DataFrame:
        """The first token has no features. Unless it is a BOS, all that its MLP writes is error."""
        own = self.layers[layer]
        code = own.encode(read).index_fill_(0, upload([0], read.device), 0)
        values, features = code.topk(int((code > 0).sum(1).max()))
        error = out.to(read) - own.decode(code, read)
        vectors = torch.cat([own.W_dec[features].mul_(values[..., None]), error[:, None]], 1)
        sizes, ids = (
            np.pad(x.cpu().numpy(), ((0, 0), (0, 1)), constant_values=-1) for x in (values, features)
        )
        present = sizes != 0
        present[0] &= self.prompt[0] != self.anatomy.bos_id and 0 not in self.prompt.template
        self.sources.append(_Sources(vectors, present, start))
        sizes, ids = sizes[present], ids[present]
        kinds = np.where(ids < 0, "error", "feature")
        return self._table(kinds, layer, present.nonzero()[0], ids, np.where(ids < 0, np.nan, sizes))

    def rows(self, targets: Int[np.ndarray, " target"]) -> Iterator[Rows]:
        """In batches of one layer and about one position, each from one backward pass."""
        table = self.nodes.iloc[np.sort(targets)]
        lengths = np.array(self.lengths)[np.searchsorted(self.lengths, table["position"] + 1)]
        kept = 4 * (self.anatomy.width * len(self.sources) + 3 * self.anatomy.heads * len(self.prompt))
        most = 2 * tokens_a_batch(self.model, len(self.prompt), kept)
        for (length, layer), own in table.groupby([lengths, "layer"]):
            parts = np.array_split(own.index.to_numpy(), min(len(own), -(-len(own) * length // most)))
            yield from (rows for _, rows in halving(parts, partial(self._rows, length, layer), unit="target"))

    @torch.no_grad()
    def _rows(self, length: int, layer: int, targets: Int[np.ndarray, " target"]) -> Rows:
        leaves, reads = self._graph(length)
        read, table = reads[layer], self.nodes.iloc[targets]
        positions, features = (
            upload(table[name].to_numpy(copy=True), read.device) for name in ("position", "feature")
        )
        if layer < len(self.layers):
            readers = self.layers[layer].W_enc[features]
        else:
            readers = self.readers[upload(targets - len(self.nodes) + len(self.readers), read.device)]
        seeds = read.new_zeros(len(targets), *read.shape)
        seeds[torch.arange(len(targets), device=read.device), 0, positions] = readers.to(read)
        back = partial(
            torch.autograd.grad, read, leaves[: layer + 1], retain_graph=True, materialize_grads=True
        )
        reach, columns, parts = int(table["position"].max()) + 1, [], []
        if self.anatomy.edits().cuts is None:
            slopes = torch.func.vmap(back)(seeds)
        else:  # cut edges gather one gradient at a time
            slopes = tuple(map(torch.stack, zip(*map(back, seeds), strict=True)))
        for slope, own in zip(slopes, self.sources, strict=False):
            products = torch.bmm(own.vectors[:reach].to(slope), slope[:, 0, :reach].permute(1, 2, 0))
            places = np.flatnonzero(own.present[:reach])
            parts.append(products.flatten(0, 1)[upload(places, slope.device)].to(read.device))
            columns.append(own.start + np.arange(len(places)))
        return Rows(targets, np.concatenate(columns), torch.cat(parts).cpu().numpy().T)


@torch.enable_grad()
def _graph(
    anatomy: Anatomy, prompt: EncodedPrompt, layers: list[Transcoder], points: list[at.Point], length: int
) -> tuple[list[Tensor], list[Tensor]]:
    """A run of the first tokens: what each layer's sources write, and what each layer's targets read."""
    tokens = LINEAR.on(TokenBatch.of(anatomy, [prompt.read_at((), length=length)]))
    leaves, reads = list[Tensor](), list[Tensor]()

    def tap(layer: int, kind: str, x: Tensor) -> Tensor:
        if layer >= 0 and kind == layers[layer].kind:
            reads.append(layers[layer].read(x, tokens.anatomy.blocks[layer]))
        if (layer, kind) not in points:
            return x.detach() if kind == at.GATE_INPUT else x
        leaves.append(wide(x.detach()).requires_grad_())
        if layer < 0 or layers[layer].W_skip is None:
            return leaves[-1]
        return as_if(leaves[-1], leaves[-1] + layers[layer].skip(reads[-1]))

    final = run(tokens, tap)
    return leaves, [*reads, final]
