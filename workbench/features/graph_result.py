"""The attribution graph of one prompt, as a result to explore, group, test and hand to other viewers."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from workbench.base.files import atomic_file
from workbench.base.lineage import traced
from workbench.errors import WorkbenchError, suggest
from workbench.features import view
from workbench.result import Columns, Result, result
from workbench.results.intervals import Estimate
from workbench.show import charts
from workbench.show.charts import BLUE, ORANGE, Figure
from workbench.show.page import Block, Heading, Picture, Table

if TYPE_CHECKING:
    from workbench.models.model import Model

_SIGNS = ("excites its target", "inhibits it")
_GROUP_FILLS = ("#f9d9c4", "#cfe6f7", "#ecd3e2", "#c5e8dc", "#f6e7a8", "#dcd6f4")
_DRAWN, _VIEWED, _OPENING, _MOST_TOKENS, _ABREAST = 20, 150, 60, 8, 3
_TYPES = {"feature": "cross layer transcoder", "error": "mlp reconstruction error", "token": "embedding"}


@result("attribution-graph", "Attribution graph")
class AttributionGraph(Result):
    """The pruned graph. `to_frame()` has a row for each node, and `edges` one for each edge.

    A node's `influence` is its share of all paths to the logits, and its `effect` how far the likeliest
    token's logit would fall without it if the graph were the model. `bias` is the part of its `activation`
    that no edge brings, pruned or not. `replacement` and `completeness` are of the graph before pruning, and
    `untraced` is the share of the influence that ends at features beyond `max_features`. `check` is
    `intervene` on `checked`.
    """

    prompt: str
    nodes: pd.DataFrame
    links: pd.DataFrame  # the edges, with rows of `nodes` for their ends
    replacement: float
    completeness: float
    untraced: float
    active: int
    template: tuple[int, ...] = ()
    checked: tuple[str, ...] = ()
    check: pd.DataFrame | None = None
    groups: dict[str, tuple[str, ...]] = field(default_factory=dict)

    _schema = (
        Columns(
            "nodes",
            keys="node",
            measures="layer position feature activation probability influence cumulative effect bias",
        ),
        Columns("check", keys="token", measures="before after change control"),
    )
    _unmeasured = ("prompt", "links", "template", "checked", "groups")

    @property
    def edges(self) -> pd.DataFrame:
        """Source, target, weight and influence, the most influential first."""
        named = {
            end: pd.Categorical.from_codes(self.links[end], pd.Index(self.nodes["node"]))
            for end in ("source", "target")
        }
        return self.links.assign(**named)

    @traced
    def grouped(self, groups: Mapping[str, Iterable[str]]) -> "AttributionGraph":
        """With named groups of features, which the page colours and sums. `m3.f12` means at any token."""
        if not isinstance(groups, Mapping):
            raise WorkbenchError("Give each group a name, as in grouped({'female': ['m3.f12@2', 'm5.f7']}).")
        found = self.groups | {str(name): self._features(members) for name, members in groups.items()}
        members = pd.Index([member for own in found.values() for member in own])
        if members.has_duplicates:
            raise WorkbenchError(f"{members[members.duplicated()][0]} is in two groups. Keep it in one.")
        changed = replace(self, groups=found)
        vars(changed)["_transcoders"] = vars(self).get("_transcoders")
        return changed

    def intervene(
        self,
        model: "Model",
        group: str | Iterable[str],
        *,
        scale: float = 0.0,
        transcoders: Any = None,
        seed: int = 0,
    ) -> pd.DataFrame:
        """Run the real model with a group, or some features, at `scale` times their activation here.

        Each logit's row has its probability `before` and `after`, and the `change` in the centred logit. The
        `control` is that change when ten draws of other features, of the same layers and tokens, move as far.
        A graph that was loaded from a folder needs its `transcoders` again.
        """
        from workbench.features.intervening import intervene
        from workbench.models.given import as_model
        from workbench.runtime.kernels import ordinary_torch

        names = (
            self.groups[group] if isinstance(group, str) and group in self.groups else self._features(group)
        )
        with ordinary_torch():
            return intervene(
                as_model(model), self, names, transcoders or vars(self).get("_transcoders"), scale, seed
            )

    def _features(self, names: str | Iterable[str]) -> tuple[str, ...]:
        known, found = self._of("feature")["node"], list[str]()
        for name in names if isinstance(names, Iterable) and not isinstance(names, str) else [names]:
            if not len(own := known[(known == name) | known.str.startswith(f"{name}@")]):
                hint = suggest(str(name), [*self.groups, *known]) or " See to_frame()."
                raise WorkbenchError(f"This graph has no group or feature {name!r}.{hint}")
            found += own.tolist()
        if not found:
            raise WorkbenchError("The group is empty. Name at least one feature.")
        return tuple(dict.fromkeys(found))

    def _of(self, kind: str) -> pd.DataFrame:
        return self.nodes[self.nodes["kind"] == kind]

    def write_neuronpedia(
        self, path: str | os.PathLike[str], *, scan: str | None = None, overwrite: bool = False
    ) -> Path:
        """Write the JSON that Neuronpedia's graph viewer takes. `scan` is its name for the model."""
        nodes, words = (
            [_for_neuronpedia(node) for node in self.nodes.itertuples()],
            self._of("token")["text"].tolist(),
        )
        ids = np.array([node["node_id"] for node in nodes], dtype=object)
        groups = [[name, *ids[self.nodes["node"].isin(own)]] for name, own in self.groups.items()]
        ends = (ids[self.links[end]] for end in ("source", "target"))
        content = {
            "metadata": {
                "slug": Path(path).stem,
                "scan": scan or str(self.provenance["model"]).rpartition("/")[2],
            }
            | {"prompt": "".join(words), "prompt_tokens": words, "schema_version": 1}
            | {"node_threshold": self.provenance["options"]["node_threshold"]},
            "qParams": {"pinnedIds": [one for _, *own in groups for one in own], "supernodes": groups},
            "nodes": nodes,
            "links": [
                {"source": source, "target": target, "weight": weight}
                for source, target, weight in zip(*ends, self.links["weight"].tolist(), strict=True)
            ],
        }
        with atomic_file(path, overwrite=overwrite) as draft:
            draft.write_text(json.dumps(content, allow_nan=False), encoding="utf-8")
        return Path(path).expanduser()

    def plot(self) -> Figure:
        """The most influential nodes, each above its token."""
        nodes = self._laid_out(_DRAWN, 3)
        edges = self._scored[
            self._scored["source"].isin(nodes["name"]) & self._scored["target"].isin(nodes["name"])
        ]
        return view.picture(nodes, edges.head(45), _SIGNS)

    @property
    def _scored(self) -> pd.DataFrame:
        """A score is an edge's influence with its weight's sign, since weights differ in scale by layer."""
        edges = self.edges
        return edges[["source", "target"]].assign(
            score=np.copysign(edges["influence"], edges["weight"]), note=edges["weight"]
        )

    def _laid_out(self, count: int, logits: int) -> pd.DataFrame:
        """The grouped and the leading nodes. Those of one layer and token stand a few abreast."""
        nodes, owner = self.nodes, {member: name for name, own in self.groups.items() for member in own}
        inner = nodes[nodes["kind"].isin(["feature", "error"])]
        leaders = {*inner.nlargest(count, "influence").index, *inner.index[inner["node"].isin(owner)]}
        tokens, answers = self._of("token"), self._of("logit").head(logits)
        used = nodes.loc[sorted(leaders), "position"]
        tokens = tokens[
            tokens["position"].isin(used)
            | tokens.index.isin(tokens.nlargest(_MOST_TOKENS, "influence").index)
        ]
        table = nodes.loc[[*tokens.index, *sorted(leaders), *answers.index]]
        below = table[table["kind"] != "logit"]
        turn = below.groupby(["layer", "position"])["influence"].rank(method="first", ascending=False) - 1
        widths = (turn % _ABREAST + 1).groupby(below["position"]).max()
        columns = below["position"].map(widths.cumsum() - widths) + turn % _ABREAST
        fills = {name: _GROUP_FILLS[n % len(_GROUP_FILLS)] for n, name in enumerate(self.groups)}
        return pd.DataFrame(
            {
                "name": table["node"],
                "short": [
                    name.partition(".")[2].partition("@")[0] or text
                    for name, text in table[["node", "text"]].to_numpy()
                ],
                "row": (table["layer"] + 1) * len(table)
                + (turn // _ABREAST).reindex(table.index, fill_value=0),
                "column": [*columns, *(max(columns.max(), len(answers) - 1) - np.arange(len(answers)))],
                "band": [f"layer {layer}" * (index in leaders) for index, layer in table["layer"].items()],
                "fill": [
                    fills.get(owner.get(name, ""), view.COLOURS[kind])
                    for name, kind in table[["node", "kind"]].to_numpy()
                ],
                "account": [
                    view.account(_sentence(node, owner.get(node["node"])), node)
                    for _, node in table.iterrows()
                ],
            }
        )

    def _conclusion(self) -> str:
        top, prompt = self._of("logit").iloc[0], " ".join(self.prompt.split())
        shown = "…" * (len(prompt) > 60) + prompt[-60:]
        start = f"After “{shown}” the model gives {top['text']!r} {top['probability']:.0%}"
        if self.check is None:
            return f"{start}, and no feature of its graph supports that."
        row = self.check.iloc[0]
        return (
            f"{start}; removing the {len(self.checked)} features that most support it leaves "
            f"{row['after']:.0%} and moves its logit by {row['change']:+.2f}, against "
            f"{Estimate.from_row(row, 'control'):+.2f} for random ones."
        )

    def _caveat(self) -> str:
        if self.untraced > 0.005:
            low = self.replacement * (1 - self.untraced)
            return (
                f"{self.untraced:.0%} of the influence ends at features that were not traced, and the "
                f"scores leave it out. With them, the replacement score would lie between about {low:.2f} "
                f"and {low + self.untraced:.2f}. Raise max_features to find it."
            )
        weak = f"Error nodes hold {1 - self.replacement:.0%} of the influence, which no feature explains."
        return weak if self.replacement < 0.5 else ""

    def _lines(self) -> list[str]:
        return [
            self._conclusion(),
            f"The graph keeps {len(self._of('feature')):,} of {self.active:,} active features, "
            f"{len(self._of('error')):,} error nodes and {len(self.links):,} edges. Its replacement score is "
            f"{self.replacement:.2f} and its completeness {self.completeness:.2f}, for this one prompt.",
            *filter(None, [self._caveat()]),
        ]

    def _between_groups(self) -> pd.DataFrame:
        owner = {member: name for name, own in self.groups.items() for member in own}
        others = self.nodes["node"].where(
            self.nodes["kind"].isin(["token", "logit"]), "other " + self.nodes["kind"] + "s"
        )
        labels, grouped = (
            self.nodes["node"].map(owner).fillna(others).to_numpy(),
            self.nodes["node"].isin(owner).to_numpy(),
        )
        links = self.links[grouped[self.links["source"]] | grouped[self.links["target"]]]
        table = links.assign(source=labels[links["source"]], target=labels[links["target"]])
        return (
            table.groupby(["source", "target"], as_index=False)
            .sum()
            .sort_values("influence", ascending=False)
        )

    def _draw_check(self, check: pd.DataFrame) -> Figure:
        figure, axes = charts.subplots(size=(6, 1.3 + 0.26 * len(check)))
        charts.dots(axes, check["change"], BLUE, "the supporting features")
        charts.dots(axes, charts.spans(check, "control"), ORANGE, "random features (control)", "s")
        charts.name_rows(axes, map(repr, check["token"]), "change in the centred logit when they are removed")
        charts.legend(figure)
        return figure

    def _blocks(self) -> list[Block]:
        caption = "The leading nodes, each above its token. A score is an edge's influence, with its sign."
        drawn = view.diagram(
            self.plot(), caption, self._laid_out(_VIEWED, 10), self._scored, _OPENING, _SIGNS
        )
        drawn.edges["note"] = drawn.edges["note"].map("Weight {:.3g}".format)
        features = self._of("feature").sort_values("influence", ascending=False).head(200)
        columns = [
            "node",
            "text",
            "influence",
            "effect",
            "promotes",
            *["examples"] * features["examples"].ne("").any().item(),
        ]
        blocks: list[Block] = [drawn, Heading("The leading features"), Table(features[columns], limit=15)]
        if self.groups:
            members = pd.DataFrame(
                {"group": list(self.groups), "features": map(" ".join, self.groups.values())}
            )
            blocks += [
                Heading("Groups"),
                Table(members),
                Table(self._between_groups(), "Their edges, summed.", 15),
            ]
        if self.check is not None:
            note = f"The real model, without {', '.join(self.checked)}."
            blocks += [Heading("Check by intervention"), Picture(self._draw_check(self.check), note)]
        return blocks


def _sentence(node: pd.Series, group: str | None) -> str:
    if node["kind"] == "logit":
        return f"The next token {node['text']!r}, with a probability of {node['probability']:.1%}."
    start = {"token": "The token", "error": "What the transcoder misses at"}.get(
        node["kind"], f"Its activation is {node['activation']:.3g} at"
    )
    within = f" It is in the group {group!r}." if group else ""
    figures = f"Influence {node['influence']:.2g}; effect on the top logit {node['effect']:+.2g}."
    return f"{start} {node['text']!r}. {figures}{within}"


def _for_neuronpedia(node: Any) -> dict[str, Any]:
    layer, number, position = node.layer, node.feature, node.position
    label, own, shown, feature = str(layer), f"{layer}_{number}", f"{layer}_{number}-0", number
    if node.kind == "feature":
        feature = (layer + number) * (layer + number + 1) // 2 + number
    elif node.kind == "error":
        own, shown = f"{layer}_error", f"{layer}_{position}-0"
    elif node.kind == "token":
        label, own, shown, feature = "E", f"E_{number}", f"E_{number}-{position}", position
    else:
        label, own, shown = str(layer + 1), f"{layer + 1}_{number}", f"L_{number}-{position}"
    logit = node.kind == "logit"
    return {
        "node_id": f"{own}_{position}",
        "feature": feature,
        "layer": label,
        "ctx_idx": position,
        "feature_type": _TYPES.get(node.kind, "logit"),
        "jsNodeId": shown,
        "clerp": f'Output "{node.text}" (p={node.probability:.3f})' if logit else "",
        "token_prob": node.probability if logit else 0.0,
        "is_target_logit": logit and node.node.endswith("#1"),
        "influence": None if logit else node.cumulative,
        "activation": node.activation if node.kind == "feature" else None,
    }
