"""Exporting, checking and comparing findings."""

import contextlib
import csv
import io
import json
import shutil
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import workbench as wb
from tests import tiny
from workbench.results.intervals import Estimate
from workbench.show import notebook
from workbench.show.page import write_csv

FIXTURE = Path(__file__).parents[1] / "fixtures" / "finding-v1"
HOSTILE = [
    "</script><b>x</b>",
    "$x$ and \\(y\\)",
    "=1+1",
    "שלום עולם",
    "[a](b) *c* `d` _e_",
    "@halves",
    "$seed",
]


def execute(folder):
    """Run a finding's notebook, and check that each cell gives the output that it shows."""
    book, space = nbformat.read(folder / "notebook.ipynb", 4), {}
    nbformat.validate(book)
    with (
        contextlib.chdir(folder),
        pd.option_context("display.html.use_mathjax", True, "display.max_colwidth", 50),
    ):
        for cell in (cell for cell in book.cells if cell.cell_type == "code"):
            kind = cell.outputs[0].output_type if cell.outputs else None
            if kind == "execute_result":
                value, data = eval(cell.source, space), cell.outputs[0].data
                assert repr(value) == data["text/plain"]
                assert "image/png" in data or value._repr_html_().count("<td") == data["text/html"].count(
                    "<td"
                )
                continue
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(cell.source, space)
            assert printed.getvalue() == (cell.outputs[0].text if kind else "")
    return book, space


def sent(folder, tmp_path_factory, monkeypatch):
    """The finding on a colleague's machine, where none of the author's files are."""
    place = tmp_path_factory.mktemp("colleague")
    shutil.copytree(folder, place / "finding")
    monkeypatch.chdir(place)
    return place / "finding"


def test_a_run_exports_whole_and_checks_elsewhere(project, cli, tmp_path_factory, monkeypatch):
    run = wb.read_recipe("recipe.toml").run()
    folder = sent(run.export("finding"), tmp_path_factory, monkeypatch)
    assert wb.load_result(folder).value == run["judged"].value
    assert "A comment that the author wants kept" in (folder / "recipe.toml").read_text()
    assert "Second paragraph" in (folder / "report.html").read_text()
    starts = {"svg": b"<?xml", "pdf": b"%PDF", "png": b"\x89PNG"}
    assert all(
        (folder / "figures" / f"00.{kind}").read_bytes().startswith(start) for kind, start in starts.items()
    )
    pd.testing.assert_frame_equal(pd.read_csv(folder / "tables" / "result.csv"), run["judged"].to_frame())
    assert not any(str(project).encode() in file.read_bytes() for file in folder.rglob("*") if file.is_file())
    assert execute(folder)[1]["judged"].value == run["judged"].value
    status, out, _ = cli("check", folder)
    assert (status, "agrees   faithfulness" in out, "DIFFERS" in out) == (0, True, False)
    assert not Path(".workbench-cache").exists()


def test_check_tells_a_disagreement_from_an_error(project, cli, edit):
    wb.read_recipe("recipe.toml").run().export("finding")
    for old, new in (
        ('" she"', '" king"'),
        ('" he"', '" queen"'),
        ('" her"', '" book"'),
        ('" Mary"', '" Tom"'),
    ):
        edit(old, new, "finding/inputs/pairs.json")
    status, out, _ = cli("check", "finding", "--out", "verdict")
    assert (status, "DIFFERS  faithfulness" in out, "pairs.json is not the file" in out) == (1, True, True)
    assert not wb.load_result("verdict").agrees
    assert cli("check", "tiny-gpt2")[::2] == (
        2,
        "Error: tiny-gpt2 is not a finding: it has no provenance.json. Give a folder that export() or --out "
        "wrote.\n",
    )
    edit('"version": 1', '"version": 2', "finding/provenance.json")
    assert "Upgrade" in cli("check", "finding")[2]
    (project / "finding" / "provenance.json").write_text('{"format": "circ')
    assert "cut short" in cli("check", "finding")[2]


def test_plain_calls_export_their_own_recipe(project, tmp_path_factory, monkeypatch):
    model = wb.load_model(project / "tiny-gpt2", device="cpu")
    pairs = wb.read_pairs("pairs.json")
    scores = wb.attribute(model, pairs.split(seed=1)[0], steps=2)
    judged = wb.evaluate(model, pairs[1:4], scores.top(50).pruned(), mode="remove")
    found = wb.find_circuit(model, tiny.PAIRS, n_edges=60)
    folders = [
        judged.export("a"),
        scores.top(50).export("b"),
        wb.evaluate(model, pairs, found.circuit).export("c"),
    ]
    folders += [wb.read_recipe("recipe.toml").run()["scores"].export("d"), found.circuit.export("e")]
    assert 'run = "scores.top"' in (folders[1] / "recipe.toml").read_text()
    assert 'circuit = "@found.circuit"' in (folders[2] / "recipe.toml").read_text()
    assert "device" not in (folders[0] / "recipe.toml").read_text()
    for folder in [folder.resolve() for folder in folders]:
        there = sent(folder, tmp_path_factory, monkeypatch)
        assert wb.check(there, tolerance=0).agrees
        execute(there)


@pytest.mark.parametrize(
    "arguments",
    [
        ["circuit", "pairs.json", "--edges", "30", "--method", "eap"],
        ["gates", "--max-tokens", "800", "--sample-tokens", "200", "--no-edits", "--skip", "2"],
        ["sae", "--max-tokens", "1500", "--latents", "32", "--k", "4", "--steps", "10", "--batch-size", "64"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_a_commands_folder_is_a_finding(project, cli, arguments):
    status, _, err = cli(*arguments, "--model", "tiny-gpt2", "--out", "found")
    assert status == 0, err
    status, out, err = cli("check", "found")
    assert status == 0, out + err


def test_what_a_recipe_cannot_hold_is_said_and_never_run(project, cli):
    def margin(logits, batch):
        return logits[:, 5] - logits[:, 6]

    scores = wb.attribute(wb.load_model("tiny-gpt2"), wb.read_pairs("pairs.json"), metric=margin)
    with pytest.warns(wb.WorkbenchWarning, match="the function margin"):
        book, space = execute(scores.export("own"))
    assert "def margin" in book.cells[-1].source
    assert "margin" not in space
    status, _, err = cli("check", "own")
    assert (status, "the function margin" in err) == (2, True)

    in_memory = wb.attribute(tiny.model(), tiny.PAIRS)
    loaded = wb.load_result(in_memory.save("plain"))
    for result, cause in ((in_memory, "from memory"), (loaded, "not recorded")):
        with pytest.warns(wb.WorkbenchWarning, match=cause):
            assert np.array_equal(wb.load_result(result.export(cause)).score, result.score)
        with pytest.raises(wb.WorkbenchError, match=cause):
            wb.check(cause)


def test_an_input_that_changed_is_not_passed_off_as_the_original(project, edit):
    results = [wb.attribute(wb.load_model("tiny-gpt2"), "pairs.json"), wb.read_recipe("recipe.toml").run()]
    (project / "pairs.json").write_text((project / "pairs.json").read_text())
    assert (results[0].export("touched") / "inputs" / "pairs.json").exists()
    edit("The clerk", "The king", "pairs.json")
    for number, result in enumerate(results):
        with pytest.raises(wb.WorkbenchError, match=r"has changed since.*copy_inputs=False"):
            result.export("touched", overwrite=True)
        assert (
            "It changed before"
            in (result.export(f"f{number}", copy_inputs=False) / "recipe.toml").read_text()
        )
    assert "The clerk" in (project / "touched" / "inputs" / "pairs.json").read_text()
    assert "is not the file" in wb.check("f0").summary()
    edit("The king said", "The clerk said", "pairs.json")
    assert wb.check("f0").agrees


def test_a_recipe_too_long_to_read_is_not_written(project, monkeypatch):
    monkeypatch.setattr("workbench.findings.export.MAX_BYTES", 5000)
    scores = wb.attribute(wb.load_model("tiny-gpt2"), tiny.PAIRS * 40, method="eap")
    with pytest.warns(wb.WorkbenchWarning, match="an argument of .* characters"):
        assert (scores.export("finding") / "recipe.toml").stat().st_size < 5000
    with pytest.raises(wb.WorkbenchError, match=r"steps\.pairs is an argument of"):
        wb.check("finding")


def test_private_inputs_can_stay_out(project):
    folder = wb.read_recipe("recipe.toml").run().export("finding", copy_inputs=False)
    assert not (folder / "inputs").exists()
    assert wb.check(folder).agrees


def test_a_finding_reruns_over_itself_and_keeps_the_users_files(project, cli, edit):
    cli("run", "recipe.toml", "--out", "finding")
    (project / "finding" / "figures" / "mine.png").write_text("mine")
    edit("n = 40", "n = 70  # more", "finding/recipe.toml")
    assert cli("run", "finding", "--out", "finding", "--overwrite")[0] == 0
    assert "n = 70  # more" in (project / "finding" / "recipe.toml").read_text()
    assert (project / "finding" / "figures" / "mine.png").read_text() == "mine"
    assert wb.check("finding").agrees
    wb.load_result("finding").export("finding", overwrite=True)
    assert "n = 70  # more" in (project / "finding" / "recipe.toml").read_text()
    assert wb.check("finding").agrees


class Text(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.pieces = set(), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.pieces.append(data)


MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


@settings(derandomize=True, max_examples=600, deadline=None)
@given(st.sampled_from(HOSTILE) | st.text("ab1 \n$\\`*_<>&|~#[]():!-+=.@/ש", min_size=1).filter(str.strip))
def test_text_stays_text_in_markdown(text):
    source = notebook.literal(text)
    page = Text(MARKDOWN.render(source))
    assert "".join(page.pieces).strip() == " ".join(text.split())
    assert page.tags <= {"p", "span"}
    assert "$" not in source
    assert all(piece.count("$") + piece.count("\\") == 0 or len(piece) == 1 for piece in page.pieces)


def test_hostile_prompts_stay_text_in_a_finding(project):
    rows = [(f"{text} said", f"{text} gave", " she", " he") for text in HOSTILE]
    rows += [(text, "The king said that", " she", " he") for text in ("@halves", "$seed", "@none", "@@x")]
    pipeline = wb.Pipeline(title=HOSTILE[0], about="\n\n".join(HOSTILE), report=["found", "table"])
    model = pipeline.step("model", wb.load_model, "tiny-gpt2")
    pipeline.step("found", wb.find_circuit, model, rows, n_edges=30, n_explained=0)
    pipeline.step("table", wb.attribute, model, rows, method="eap")
    folder = pipeline.run().export("finding")
    assert wb.check(folder, tolerance=0).agrees
    book, _ = execute(folder)
    prose = Text(MARKDOWN.render(book.cells[0].source))
    assert all(text in "".join(prose.pieces) for text in HOSTILE)
    assert not prose.tags & {"b", "a", "em", "code", "script"}
    tables = [
        out.data["text/html"]
        for cell in book.cells
        for out in cell.get("outputs", ())
        if "text/html" in out.get("data", ())
    ]
    assert all("mathjax_ignore" in table and not Text(table).tags & {"b", "script"} for table in tables)
    assert all(text in "".join(Text((folder / "report.html").read_text()).pieces) for text in HOSTILE)


def test_a_spreadsheet_reads_text_as_text(tmp_path):
    words = [*HOSTILE, "+1", "-a", " =A1", "\t=A1", 'a,"b"\nc']
    write_csv(pd.DataFrame({"=word": words, "score": -1.5}), tmp_path / "table.csv")
    assert (tmp_path / "table.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    with (tmp_path / "table.csv").open(encoding="utf-8-sig", newline="") as file:
        head, *rows = csv.reader(file)
    assert head == ["'=word", "score"]
    assert [row[0].removeprefix("'") for row in rows] == words
    assert not any(row[0].lstrip()[0] in "=+-@" for row in rows)
    assert {row[1] for row in rows} == {"-1.5"}


@pytest.fixture(scope="module")
def found():
    return wb.find_circuit(tiny.model(), tiny.PAIRS, test=tiny.PAIRS, n_edges=60, n_explained=0)


def differing(a, b, **options):
    table = wb.compare(a, b, **options).to_frame()
    return table[~table["agrees"]].set_index("figure")


def test_compare_finds_exactly_the_planted_change(found):
    assert differing(found, found, tolerance=0).empty
    clean = found.estimates["clean"]
    size = max(abs(clean.low), abs(clean.high))
    moved = replace(
        found, estimates=found.estimates | {"clean": Estimate(clean.value + size / 20, clean.low, clean.high)}
    )
    assert differing(found, moved)["difference"].to_dict() == {"clean": pytest.approx(0.05)}
    assert differing(found, moved, tolerance={"*": 0, "clea*": 0.06}).empty

    assert "1 more have no limit" in wb.compare(found, moved, tolerance={"clean": np.inf}).summary()
    with pytest.raises(wb.WorkbenchError, match="nothing is checked"):
        wb.compare(found, moved, tolerance=np.inf)

    shuffled = found.leaders[::-1].reset_index(drop=True)
    assert differing(found, replace(found, leaders=shuffled)).empty
    shuffled.loc[0, "exact"] = np.nan
    assert differing(found, replace(found, leaders=shuffled))["where"].to_dict() == {
        "leaders.exact": shuffled.edge[0]
    }

    flipped = replace(found, scores=replace(found.scores, score=-found.scores.score))
    assert list(differing(found, flipped).index) == ["scores.edges.score"]
    fewer = differing(found.circuit, found.scores.top(30))
    assert fewer.loc["edges.rows", ["a", "b"]].tolist() == [len(found.circuit), len(found.scores.top(30))]


def test_the_time_that_a_study_took_is_no_figure():
    study = wb.load_result(FIXTURE.parent / "physsae-v1")
    assert differing(study, replace(study, pinns=study.pinns.assign(seconds=1e4))).empty
    assert list(differing(study, replace(study, pinns=study.pinns.assign(error=7.0))).index) == [
        "pinns.error"
    ]


def test_a_large_unit_in_a_column_hides_no_other_row():
    damage = wb.load_result(FIXTURE.parent / "collateral-damage-v1")
    table = damage.table.assign(intact=np.where(damage.table["task"] == "perplexity", 700, 0.54))
    moved = table.assign(intact=table["intact"].where(table["task"] != "blimp", 0.56))
    assert list(differing(replace(damage, table=table), replace(damage, table=moved)).index) == [
        "table.intact"
    ]


def test_the_compare_command_says_what_was_made_differently(tmp_path, cli, found):
    found.save(tmp_path / "a")
    wb.find_circuit(tiny.model(), tiny.PAIRS, test=tiny.PAIRS, n_edges=60, method="eap", n_explained=0).save(
        tmp_path / "b"
    )
    status, out, _ = cli("compare", tmp_path / "a", tmp_path / "b")
    assert (status, "options.method: A eap-ig, B eap" in out, "DIFFERS  scores.edges.score" in out) == (
        1,
        True,
        True,
    )
    assert cli("compare", tmp_path / "a", tmp_path / "a")[0] == 0
    wb.evaluate(tiny.model(), tiny.PAIRS, found.circuit).save(tmp_path / "c")
    found.scores.save(tmp_path / "d")
    assert "no figure in common" in cli("compare", tmp_path / "c", tmp_path / "d")[2]


@pytest.mark.filterwarnings("ignore:The finding can be read")
def test_every_kind_of_result_exports_and_compares(tmp_path):
    from workbench.pipelines.results import headline
    from workbench.result import Result

    results = {
        result.kind: result
        for result in map(wb.load_result, FIXTURE.parent.rglob("result.json"))
        if isinstance(result, Result)
    }
    assert len(results) > 20
    for kind, result in results.items():
        assert wb.compare(result, result, tolerance=0).agrees
        assert kind in ("run", "comparison") or dict(headline(result, "step")), kind
    for kind in ("gate-scan", "sae-study", "comparison"):
        assert wb.load_result(results[kind].export(tmp_path / kind)).summary() == results[kind].summary()
        execute(tmp_path / kind)


def test_a_version_1_finding_opens_and_checks():
    run = wb.load_result(FIXTURE)
    assert run.to_frame()["n"].tolist() == [30, 60]
    assert run.get("judged", n=60).faithfulness == run.to_frame()["judged.faithfulness"][1] != 0
    assert len(run.get("pairs", n=30)) == 5
    assert json.loads((FIXTURE / "provenance.json").read_text())["version"] == 1
    assert wb.check(FIXTURE).agrees
