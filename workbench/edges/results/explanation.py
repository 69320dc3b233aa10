"""What some nodes compute, and the drawing of their groups."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from workbench.edges.results.groups import draw_groups
from workbench.result import Columns, Result, result
from workbench.results.intervals import Estimate
from workbench.show import charts
from workbench.show.charts import BLUE, GREEN, ORANGE, Figure, dots, name_rows, spans
from workbench.show.page import Block, Details, Heading, Note, Picture, Table

ALL, UNEXPLAINED = "all", "no simple account"
NO_EFFECT = "No effect that these pairs can tell from none."
ROLES = ("[an answer]", "[a wrong answer]", "[the attended token]")
_BOXES, _ARROWS, _ROWS = 12, 20, 30
_WORDS = {
    "first": "the first token",
    "start": "the opening tokens",
    "last": "the last token",
    "changed": "the changed tokens",
    "after": "the tokens after the change",
    "answer": "the mention of the answer",
    "wrong": "the mention of the wrong answer",
    "[answers]": "the answers' tokens",
    "[template]": "the chat template",
}


def in_words(names: str) -> str:
    """A span, or two that are joined by "and"."""
    said = (
        _WORDS.get(span) or span.replace("after {", "the tokens after {") for span in names.split(" and ")
    )
    return " and ".join(said)


def amount(effect: Estimate) -> str:
    """With two decimals, or as many as show two figures."""
    decimals = np.clip(1 - np.floor(np.log10(abs(effect.value) or 1)), 2, 4)
    return f"{effect:z.{decimals:.0f}f}"


@result("explanation", "Explanation")
class Explanation(Result):
    """What `explain` returns. `to_frame()` has a row for each node, and intervals beside each number.

    `direct` is the direct effect on clean prompts. `total` is the fall in the metric when the node's output
    is corrupted, `direct_change` the fall when only the logits see that, and `indirect` their difference. The
    `sentence` is empty for a node with no effect. `tests` has every intervention, `parts` the direct effect
    of all that adds up to the metric, and `links` the summed edge scores between groups. docs/explain.md
    describes the other tables.
    """

    table: pd.DataFrame
    tests: pd.DataFrame
    attention: pd.DataFrame
    qk: pd.DataFrame
    tokens: pd.DataFrame
    neurons: pd.DataFrame
    parts: pd.DataFrame
    links: pd.DataFrame
    spans: pd.DataFrame
    estimates: dict[str, Estimate]

    _schema = (
        Columns("table", keys="node", main="direct", measures="total direct_change indirect"),
        Columns("tests", keys="node test path pairs", main="effect"),
        Columns("attention", keys="node position span", measures="in_route clean corrupted"),
        Columns("qk", keys="node span query key", main="term"),
        Columns("neurons", keys="neuron", main="score"),
        Columns("parts", keys="part", main="direct"),
        Columns("links", keys="source target port", main="score"),
        Columns("spans", keys="span clean corrupted"),
    )

    _unmeasured = ("tokens",)  # rounding can change which token is fifth

    @property
    def groups(self) -> dict[str, list[str]]:
        """The nodes that do each job, from the earliest layers to the latest, and then those without one."""
        told = self.table[self.table["group"] != ""]
        layers = told["node"].str.extract(r"(\d+)")[0].astype(float).groupby(told["group"]).mean()
        order = sorted(layers.fillna(-1).sort_values().index, key=UNEXPLAINED.__eq__)
        return {name: list(told["node"][told["group"] == name]) for name in order}

    def plot(self) -> Figure:
        """The groups as boxes, by position from left to right and by layer upwards."""
        told, text = self._told().groupby("group"), self.spans.set_index("span")
        sizes = told[["total", "direct_change"]].sum().abs().max(axis=1)
        changed = [*text.index[text["clean"] != text["corrupted"]], text.index[0]][0]
        groups = [(name, nodes) for name, nodes in self.groups.items() if name in sizes.nlargest(_BOXES)]
        rows = [(name, told["position"].first()[name], nodes) for name, nodes in groups]
        rows = [("input", changed, []), *rows, ("logits", text.index[-1], [])]
        boxes = pd.DataFrame(rows, columns=["box", "span", "nodes"]).set_index("box")
        links = self.links[self.links[["source", "target"]].isin(list(boxes.index)).all(axis=1)]
        links = links[links["low"] * links["high"] > 0].sort_values("score", key=abs, ascending=False)
        arrows = links.groupby(["source", "target"]).agg(score=("score", "sum"), port=("port", "first"))
        arrows = arrows[arrows["score"].abs() >= 0.02 * abs(self.estimates["gap"].value)]
        title = f"The {_BOXES} strongest of {len(sizes)} groups" * (len(sizes) > _BOXES)
        return draw_groups(boxes, arrows.sort_values("score", key=abs).tail(_ARROWS), text["clean"], title)

    def _told(self) -> pd.DataFrame:
        """The nodes with an account. Heads, whose accounts say most, come first."""
        told = self.table[~self.table["group"].isin(["", UNEXPLAINED])]
        size = told[["total", "direct_change"]].abs().max(axis=1)
        return told.iloc[np.lexsort((-size, told["attends"] == ""))]

    def _conclusion(self) -> str:
        if len(told := self._told()):
            return f"{told['node'].iloc[0]} {told['sentence'].iloc[0]}"
        most = self.table.iloc[self.table["total"].abs().argmax()]
        return (
            "No simple account of these nodes is confirmed; the largest total effect is that of "
            f"{most['node']}, {amount(Estimate.from_row(most, 'total'))}."
        )

    def _caveat(self) -> str:
        return (
            "An account covers only what differs between these clean and corrupted prompts. A node that "
            "does the same on both shows no effect here, however much the behaviour needs it. Each node "
            "was corrupted alone, so the effects do not add up, and later nodes can make up for one."
        )

    def _count(self) -> str:
        told, idle = self._told(), int((self.table["group"] == "").sum())
        return (
            f"An intervention confirms a simple account of {len(told)} of the {len(self.table)} nodes"
            f"{f', and these pairs show no clear effect of {idle}' * bool(idle)}. The metric "
            f"({self.provenance['options']['metric']}) on clean less corrupted prompts is "
            f"{amount(self.estimates['gap'])}."
        )

    def _lines(self) -> list[str]:
        return [self._conclusion(), self._count()]

    def summary(self) -> str:
        """Each group, with the sentence of each of its nodes."""
        lines, sentences = [self._count()], self.table.set_index("node")["sentence"]
        for group, nodes in self.groups.items():
            lines += [f"{group}:", *(f"  {node} {sentences[node]}" for node in nodes)]
        return "\n".join([*self._edit_lines(), *lines, *self._note_lines()])

    def _blocks(self, opening: Sequence[Block] = ()) -> list[Block]:
        options, table = self.provenance["options"], self.table
        sentences, said = table.set_index("node")["sentence"], list[Block]()
        for group, nodes in self.groups.items():
            said += [Heading(group, 3), *(f"{node} {sentences[node]}" for node in nodes)]
        blocks: list[Block] = [
            Heading("What the nodes compute"),
            *opening,
            Table(self.spans, "The spans of the prompts, each with an example."),
            Picture(
                self.plot(),
                "Each box is a group of nodes that do one job, above the span at which they do it. Arrows "
                "are the strongest sums of edge scores between them, which are estimates; q and k mark "
                "those that go mostly into queries or keys. Paths through other nodes are not drawn.",
            ),
            *said,
            Note(
                f"A share of attention is in round brackets. Of {options['pairs']:,} pairs, "
                f"{options['judging_pairs']:,} judged the spans, neurons and tokens that the others chose. "
                "A sentence names spans or neurons only if corrupting them alone gives half of the effect "
                "or more on those pairs, and so beats all the rest.",
                "remark",
            ),
            Heading("Direct and total effects"),
            Picture(
                self._draw_effects(),
                "Left: what each node writes to the logits on clean prompts. Right: the fall in the metric "
                "when it is corrupted, for all later nodes or for the logits alone. The distance between "
                "those is indirect.",
            ),
        ]
        if len(self.attention):
            caption = (
                "Each row is a head with the spans that it attends from, and each column a span attended to."
            )
            blocks += [Heading("Where heads attend"), Picture(self._draw_attention(), caption)]
        details = [f"{node}: {' '.join(account['lines'][1:])}" for node, account in self._accounts().items()]
        return [
            *blocks,
            Details("Each node in detail", details),
            Details("Every intervention", [Table(self.tests)]),
        ]

    def _csv_tables(self) -> dict[str, pd.DataFrame]:
        others = ("attention", "qk", "tokens", "neurons", "parts", "links")
        return super()._csv_tables() | {name: getattr(self, name) for name in others}

    def _draw_effects(self) -> Figure:
        table = self.table.head(_ROWS)
        figure, (left, right) = charts.subplots(1, 2, size=(7.5, 1.2 + 0.24 * len(table)), sharey=True)
        dots(left, spans(table, "direct", ""), GREEN)
        dots(right, spans(table, "total"), BLUE, "total effect", shift=-0.15)
        dots(right, spans(table, "direct_change"), ORANGE, "by the direct edge alone", "s", shift=0.15)
        name_rows(
            left, table["node"], "direct effect", f"The first {_ROWS} nodes" * (len(self.table) > _ROWS)
        )
        name_rows(right, table["node"], "fall in the metric")
        charts.legend(figure)
        return figure

    def _draw_attention(self) -> Figure:
        table = self.attention[self.attention["node"].isin(self.attention["node"].unique()[:_ROWS])]
        rows = table["node"] + ": " + table["position"].str.replace(" and ", ", ")
        figure, both = charts.subplots(1, 2, size=(8.5, 1.6 + 0.24 * rows.nunique()), sharey=True)
        for axes, side in zip(both, ("clean", "corrupted"), strict=True):
            cells = (
                table.groupby([rows, "span"])[side].first().unstack().loc[rows.unique(), self.spans["span"]]
            )
            charts.heatmap(axes, cells, 1, spec=".2f", turn=40)
            axes.set_title(f"{side} prompts", size=10)
        return figure

    def _accounts(self) -> dict[str, dict[str, Any]]:
        """What the circuit view shows of each node."""
        accounts = {}
        for _, row in self.table.iterrows():
            looks = self.attention[self.attention["node"] == row["node"]]
            sentence = f"{row['node']} {row['sentence']}" if row["sentence"] else NO_EFFECT
            accounts[row["node"]] = {
                "lines": [sentence, *self._details(row)],
                "attention": looks[["span", "clean", "corrupted"]].dropna().round(3).to_numpy().tolist()
                if len(looks)
                else [],
                "position": in_words(looks["position"].iloc[0]) if len(looks) else "",
            }
        return accounts

    def _details(self, row: pd.Series) -> list[str]:
        def listed(table: pd.DataFrame, names: Any, measure: str) -> str:
            show = "{:.0%}".format if measure == "share" else amount
            values = (show(Estimate.from_row(each, measure, "")) for _, each in table.iterrows())
            return ", ".join(map(" ".join, zip(names, values, strict=True)))

        direct = amount(Estimate.from_row(row, "direct", ""))
        total, edge = (amount(Estimate.from_row(row, name)) for name in ("total", "direct_change"))
        lines = [f"Direct effect {direct}. Total effect {total}, and by the direct edge alone {edge}."]
        if not row["sentence"]:
            return lines
        tables = (self.tests, self.qk, self.tokens, self.neurons)
        tests, qk, tokens, neurons = (table[table["node"] == row["node"]] for table in tables)
        tests = tests[(tests["path"] == row["path"]) & tests["test"].str.contains("^pattern|values|neurons")]
        if len(tests):
            path = "direct edge" if row["path"] == "direct" else "total"
            parts = tests["test"].replace({"neurons": "leading neurons", "control neurons": "as many others"})
            lines.append(f"Effect ({path}) of corrupting only its {listed(tests, parts, 'effect')}.")
        if len(neurons):
            verdict = "carry" if row["through"] else "are not shown to carry"
            lines.append(
                f"Those {len(neurons)} neurons {verdict} its effect: {', '.join(neurons['neuron'])}."
            )
        for side, other in (("query", "key"), ("key", "query")) if row["attends"] else ():
            if len(own := qk[(qk[other] == ALL) & (qk[side] != ALL) & (qk["low"] > 0)]):
                lines.append(
                    f"QK attribution, or what in its {side} scores {in_words(row['attends'])} above the "
                    f"mean: {listed(own, own[side], 'term')}."
                )
        for side, own in tokens[tokens["share"] >= 0.2].groupby("side"):
            names = [name if name in ROLES else repr(name) for name in own["token"]]
            lines.append(
                f"Among the five tokens that it {side} most, by share of pairs: "
                f"{listed(own, names, 'share')}."
            )
        return lines
