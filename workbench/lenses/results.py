"""A logit lens, and the attribution of a metric to tokens."""

import numpy as np
import pandas as pd

from workbench.errors import WorkbenchError
from workbench.result import Columns, Result, result
from workbench.results.intervals import Estimate
from workbench.show import charts
from workbench.show.charts import BLUE, GREY, INK, Figure, band, bars, heatmap, literal, name_rows, spans
from workbench.show.page import Block, Details, Heading, Highlight, Picture, Table

CURVES = ("insertion", "random insertion", "deletion", "random deletion")
_POSITIONS, _PROMPTS = 14, 5


@result("logit-lens", "Logit lens")
class LogitLens(Result):
    """For prompts, `to_frame()` has each layer's `prediction` at each position with its `probability`, and
    the `final_probability` that the layer gives to the last layer's prediction. For pairs it has the metric
    by layer and span, `clean` and `corrupted`, and their `difference`.
    """

    table: pd.DataFrame

    _schema = (
        Columns(
            "table", keys="prompt layer position span", measures="*probability clean corrupted difference"
        ),
    )

    def plot(self, prompt: int = 0) -> Figure:
        """Layers by spans or, for one `prompt`, by its last positions."""
        if "span" in self.table:
            return self._draw_pairs()
        table = self.table[self.table["prompt"] == prompt]
        if table.empty:
            raise WorkbenchError(
                f"Give a prompt's number from 0 to {self.table['prompt'].max()}, not {prompt!r}."
            )
        table = table[table["position"] > table["position"].max() - _POSITIONS]
        cells, words = (
            table.pivot(index="layer", columns="position", values=name)[::-1]
            for name in ("probability", "prediction")
        )
        figure, axes = charts.subplots(size=(2 + 0.75 * cells.shape[1], 1.4 + 0.24 * len(cells)))
        tokens = table["token"][: cells.shape[1]]
        figure.colorbar(heatmap(axes, cells.set_axis(tokens, axis=1), 1, turn=30), label="probability")
        for (row, column), word in np.ndenumerate(words.to_numpy()):
            ink = "white" if cells.iloc[row, column] > 0.6 else INK
            axes.text(
                column, row, literal(word.strip(" ") or "␣", 9), ha="center", va="center", size=7.5, color=ink
            )
        axes.set(xlabel="the token that was read", ylabel="layer")
        return figure

    def _draw_pairs(self) -> Figure:
        order, last = self.table["span"].unique(), self._last()
        size = (5.5 + 0.5 * len(order), max(3.2, 1.6 + 0.16 * len(last)))
        figure, (left, right) = charts.subplots(1, 2, size=size, width_ratios=(1.5 + 0.5 * len(order), 4))
        cells = self.table.pivot(index="layer", columns="span", values="difference")[order][::-1]
        image = heatmap(left, cells, np.abs(cells.to_numpy()).max() or 1, signed=True, turn=40)
        figure.colorbar(image, label="clean less corrupted")
        for side, colour in (("clean", BLUE), ("corrupted", GREY)):
            band(right, last["layer"], spans(last, side), colour, side)
        left.set_ylabel("layer")
        right.set(xlabel="layer", ylabel=literal(f"{self.provenance['options']['metric']} at the last token"))
        right.xaxis.get_major_locator().set_params(integer=True)
        charts.legend(right)
        return figure

    def _last(self) -> pd.DataFrame:
        """Each layer's row at the end of the first prompt, or of the pairs."""
        table = self.table if "span" in self.table else self.table[self.table["prompt"] == 0]
        return table.groupby("layer").tail(1).reset_index(drop=True)

    def _lines(self) -> list[str]:
        last = self._last()
        final = last.iloc[-1]
        if "span" not in last:
            start = _from((last["prediction"] == final["prediction"]).to_numpy())
            return [
                f"After the {'first ' * bool(self.table['prompt'].any())}prompt, the model predicts "
                f"{final['prediction']!r} with probability {final['probability']:.2f}, and that leads from "
                f"layer {start} on."
            ]
        gap = Estimate.from_row(final, "difference")
        said = f"The metric on clean less corrupted prompts ends at {gap:z.3g}"
        if not gap.low * gap.high > 0:
            return [f"{said}, which these pairs cannot tell from no difference."]
        return [
            f"{said}, and half of that or more can be read from layer "
            f"{_from((last['difference'] / gap.value >= 0.5).to_numpy())} on."
        ]

    def _caveat(self) -> str:
        return (
            "The lens is no intervention. It shows what the last layer's read-out finds in earlier layers, "
            "which may hold the answer in another form, and not what the model uses."
        )

    def _blocks(self) -> list[Block]:
        caption = "The likeliest next token after each layer, at the end of the first prompt."
        if "span" in self.table:
            caption = "Left: the metric at each span's last token. Right: at the end, with 95% intervals."
        return [Picture(self.plot(), caption), Details("The numbers", [Table(self.table)])]


def _from(holds: np.ndarray) -> int:
    """The first layer from which something holds to the end."""
    return int(np.flatnonzero(~holds).max(initial=-1)) + 1


@result("token-attribution", "Token attribution")
class TokenAttribution(Result):
    """`to_frame()` has each token's score, `spans` their mean sum in each span, and `curves` the metric as a
    share of the tokens is inserted or deleted.

    `estimates` has the area under each curve, the `insertion lead` and `deletion lead` over a random order,
    the `change` in the metric from the baseline, and by how much a prompt's scores have `missed` that.
    """

    table: pd.DataFrame
    spans: pd.DataFrame
    curves: pd.DataFrame
    estimates: dict[str, Estimate]

    _schema = (
        Columns("table", keys="pair position", measures="score"),
        Columns("spans", keys="span", main="score"),
        Columns("curves", keys="curve share", main="value"),
    )

    def plot(self) -> Figure:
        """The scores by span or by token, beside the curves of insertion and deletion."""
        unit, table = self._scores()
        figure, (left, *others) = charts.subplots(1, 3, size=(9.5, max(3, 1 + 0.25 * len(table))))
        bars(left, spans(table, "score", ""))
        name_rows(left, table[unit], "score")
        for axes, name, done in zip(others, CURVES[::2], ("inserted", "deleted"), strict=True):
            for curve, colour, label in (
                (name, BLUE, "by score"),
                (f"random {name}", GREY, "in random order"),
            ):
                own = self.curves[self.curves["curve"] == curve]
                band(axes, own["share"], spans(own, "value", ""), colour, label)
            axes.set(xlabel=f"share of tokens {done}", ylabel=literal(self.provenance["options"]["metric"]))
        charts.legend(figure)
        return figure

    def _scores(self) -> tuple[str, pd.DataFrame]:
        """By token, in the mean where it recurs, if no template or corruption sets several prompts' spans."""
        if self.table["pair"].any() and not self.spans["span"].isin(["first", "start", "last"]).all():
            return "span", self.spans
        keys = ["token"] if self.table["pair"].any() else ["position", "token"]
        table = self.table.groupby(keys, sort=False, as_index=False)["score"].mean()
        leading = table["score"].abs().nlargest(2 * _POSITIONS).index.sort_values()
        return "token", table.loc[leading].assign(low=np.nan, high=np.nan)

    def _lines(self) -> list[str]:
        found, (unit, table) = self.estimates, self._scores()
        most = table.iloc[table["score"].abs().argmax()]
        score = Estimate.from_row(most, "score", "")
        unsure = ", though its interval allows none" * bool(score.low * score.high <= 0)
        wins = [name for name in CURVES[::2] if found[f"{name} lead"].low > 0]
        verdict = (
            f"beats a random order at {' and '.join(wins)}" if wins else "is not shown to beat a random order"
        )
        return [
            f"The {unit} “{most[unit].strip()}” gets the most attribution, {score:z.3g} of a change of "
            f"{found['change']:z.3g} in the metric{unsure}, and the ranking of tokens {verdict}.",
            f"The area under the insertion curve is {found['insertion']:z.3g}, which leads a random order by "
            f"{found['insertion lead']:z.3g}. Under the deletion curve, where less is better, it is "
            f"{found['deletion']:z.3g}, a lead of {found['deletion lead']:z.3g}.",
        ]

    def _caveat(self) -> str:
        missed, size = self.estimates["missed"], self.table["score"].abs().groupby(self.table["pair"]).sum()
        if missed.value > 0.02 * size.mean() + 1e-5:
            return (
                f"A prompt's scores miss the change in its metric by {missed:.3g} on average. The model "
                "jumps on the way from the baseline, as when it chooses experts or atoms, and no gradient "
                "shows a jump."
            )
        return (
            "A deleted token is replaced by the average embedding, which no real text has. Scores and "
            "curves are relative to that baseline, and another would share the effect differently."
        )

    def _blocks(self) -> list[Block]:
        lines: list[Block] = []
        for pair, own in self.table[self.table["pair"] < _PROMPTS].groupby("pair"):
            weights = (own["score"] / (own["score"].abs().max() or 1)).clip(lower=0)
            lines.append(Highlight(list(own["token"]), list(weights), f"pair {pair}"))
        return [
            Picture(
                self.plot(), "Tokens are inserted into the baseline, or deleted from the prompt, best first."
            ),
            Heading("The first prompts"),
            "The darker a token, the more it raises the metric. Those that lower it are not shaded.",
            *lines,
            Details("Every token", [Table(self.table)]),
        ]
