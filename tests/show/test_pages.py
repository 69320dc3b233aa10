"""What a reader who has only the page gets: from every kind of result, and in a browser."""

import functools
import html
import json
import re
import runpy
import shlex
import shutil
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import pytest
from matplotlib.text import Text

import workbench as wb
from tests.show.examples import small
from workbench import registry
from workbench.base.files import files_in
from workbench.pipelines.results import Run
from workbench.result import Result
from workbench.results.intervals import Estimate
from workbench.show import glossary
from workbench.show.charts import render
from workbench.show.page import MAX_PAGE_BYTES, Note, Table, Terms, render_page

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
INTERVAL = r"\d%? (\[[-+]?[\d.]+(e-\d+)?%?, [-+]?[\d.]+(e-\d+)?%?\]|\((no|unbounded) interval\))"
WITHOUT_ESTIMATES = {
    "cache-report",
    "comparison",
    "conformance",
    "dictionary",
    "overlap",
    "stability",
}
JARGON = {
    "ESF80": "esf80",
    "duty": "duty",
    "firing": "firing",
    "release": "release",
    "ratio": "ratio",
    "atom": "atoms?",
    "KL, nats": "KL",
    "PNKA": "PNKA",
    "matched control": "matched controls",
    "held out": "held.out",
    "edge": "edges?",
    "perplexity": "perplexity",
}


@functools.cache
def kinds():
    """A saved result of each kind. Some lie only inside a study."""
    found = {}
    for file in sorted(FIXTURES.rglob("result.json")):
        if "step-cache" not in str(file):
            whole = wb.load_result(file.parent)
            parts = [*vars(whole).values(), *getattr(whole, "shifts", {}).values()]
            found = (
                {part.kind: part for part in parts if isinstance(part, Result)} | found | {whole.kind: whole}
            )
    return found | {"gates": next(iter(found["gate-scan"].results.values()))}


@functools.cache
def finding(name):
    return wb.load_result(ROOT / "circuits" / name)


def said(result, role):
    return [block.text for block in result._opening() if isinstance(block, Note) and block.role == role]


@pytest.fixture(scope="module")
def redrawn(tmp_path_factory):
    """The repair's finding, with its pages written by the present code."""
    folder = tmp_path_factory.mktemp("findings") / "my repair"
    shutil.copytree(ROOT / "circuits" / "gpt2-gender-repair", folder)
    (folder / "figures" / "00-against-blunter-interventions.png").write_bytes(b"old")
    (folder / "figures" / "stale.png").write_bytes(b"old")
    runpy.run_path(ROOT / "circuits" / "redraw.py")["redraw"](folder)
    return folder


@pytest.fixture
def repair_page(redrawn, visit):
    return visit((redrawn / "report.html").read_text(encoding="utf-8"))


@pytest.mark.parametrize("kind", [k for k in registry.KINDS if issubclass(registry.find_kind(k), Result)])
def test_every_kind_has_its_conclusion_then_its_terms_and_says_how_to_go_on(kind):
    result = kinds()[kind]
    page = result._page(whole=True)
    opening = re.search(r'</h1>\s*<p class="conclusion">(.*?)</p>\s*<details class="terms" open>', page)
    conclusion = html.unescape(opening[1])
    assert re.fullmatch(r"((?!\. [A-Z]).)+\.", conclusion)
    assert bool(re.search(INTERVAL, conclusion)) == (kind not in WITHOUT_ESTIMATES)
    defined = set(map(html.unescape, re.findall("<dt>(.*?)</dt>", page)))
    body = page[opening.start() : page.index("<summary>How this was made")]
    words = re.sub("<[^>]*>", " ", body).replace("_", " ")
    assert {term for term, word in JARGON.items() if re.search(rf"\b{word}\b", words, re.I)} <= defined
    end = page.partition("Run it yourself")[2]
    assert all(part in end for part in ("pip install .", "cannot rerun", "wb.load_result("))
    assert "<table" not in end
    assert str(ROOT) not in page


def test_a_notebook_cell_has_no_ending_and_folds_its_terms():
    cell = kinds()["evaluation"]._repr_html_()
    assert "pip install" not in cell
    assert '<details class="terms">' in cell


def test_a_definition_uses_only_terms_that_stand_above_it():
    entries = glossary.entries()
    text = (ROOT / "workbench" / "show" / "glossary.txt").read_text(encoding="utf-8")
    assert len(entries) == len(re.findall(r"^\w", text, re.MULTILINE))
    early = {
        (first.term, later.term)
        for kind in registry.KINDS
        for first, later in combinations([entry for entry in entries if entry.applies([kind])], 2)
        if later.pattern.search(first.definition)
    }
    assert not early


def test_a_word_has_the_meaning_of_its_page():
    ratio = {
        kind: glossary.terms_of(["the ratio"], [kind]).definitions for kind in ("gates", "physsae", "run")
    }
    assert "coupling" in ratio["gates"]["ratio"]
    assert "ESF80" in ratio["physsae"]["ratio"]
    assert "ESF80" in ratio["physsae"]  # which only the definition uses
    assert not ratio["run"]


def test_a_serious_note_gets_the_box_and_a_routine_one_small_print():
    routine, serious = (
        "4 pairs differ in token length.",
        "They are not held out, so the figures are optimistic.",
    )
    noted = replace(kinds()["stability"], notes=(routine, serious))
    assert (said(noted, "caveat"), said(noted, "remark")) == ([serious], [routine])


def test_conclusions_and_caveats_follow_the_numbers():
    repair, ablation = finding("gpt2-gender-repair"), finding("gpt2-gender-atoms")["ablated"]
    assert "not shown" not in repair._conclusion()
    worse = replace(repair, estimates=repair.estimates | {"distance": Estimate(0.2, 0.1, 0.3)})
    assert re.search(r"not shown to work.*even odds\) by \+20 \[\+10, \+30\]", worse._conclusion())
    assert "Do not use it" in said(worse, "caveat")[0]
    assert said(ablation, "caveat")[0].endswith("do more than PCA directions or ICA directions.")
    assert not said(replace(ablation, together=ablation.together.assign(advantage_low=0.01)), "caveat")
    pinn = finding("pinn-burgers")
    assert "not shown to be more local" in pinn._conclusion()
    local = replace(pinn, runs=pinn.runs.assign(matched_esf80=pinn.runs["esf80"] + 0.2))
    assert "are more local than" in local._conclusion()
    assert "No PINN of burgers converged" in replace(pinn, pinns=pinn.pinns.assign(converged=False))._caveat()


def test_a_run_leads_with_its_first_result_unless_that_is_unchecked_edges():
    values = {"count": 3, "circuit": small(), "kept": kinds()["evaluation"], "top": kinds()["verified-top"]}
    for kept, first in ((values, "kept"), ({"count": 3, "circuit": small()}, "circuit")):
        run = Run(provenance={}, name="", about="About it.", points=[{}], values=[kept])
        conclusion, terms, about, *_ = run._report()
        assert (conclusion.text, type(terms), about) == (values[first]._conclusion(), Terms, "About it.")


def test_a_comparison_names_no_path():
    compared = replace(kinds()["comparison"], names=("/home/ada/first", "/home/ada/second"))
    page = compared._page(whole=True)
    assert "first (A) and second (B)" in page
    assert "/home/ada" not in page


def test_redrawing_changes_no_number_and_keeps_the_list_of_files(redrawn):
    old, new = (
        json.loads((folder / "result.json").read_bytes())
        for folder in (ROOT / "circuits" / "gpt2-gender-repair", redrawn)
    )
    assert new["result"] == old["result"]
    assert new["files"] == [name for name in files_in(redrawn) if name != "result.json"]
    assert all(file.read_bytes() != b"old" for file in (redrawn / "figures").iterdir())


def test_the_notebook_begins_and_ends_as_the_page_does(redrawn):
    cells = [cell.source for cell in nbformat.read(redrawn / "notebook.ipynb", 4).cells]
    _, conclusion, terms, *_ = cells[0].split("\n\n")
    assert conclusion.startswith("**The repair changes")
    assert "- **anchor:**" in terms
    end = "\n".join(cells).partition("Run it yourself")[2]
    assert all(part in end for part in ("pip install .", "WikiText-2", "workbench check 'my repair'"))


def test_a_finding_says_how_to_get_the_tool_and_the_data_and_rerun_it(repair_page):
    end = repair_page.inner_text(".workbench").partition("Run it yourself")[2]
    needs = wb.read_recipe(ROOT / "circuits" / "gpt2-gender-repair")._needs
    assert all(part in end for part in (*needs, *needs.values(), "openai-community/gpt2", "pip install ."))
    command = shlex.split(repair_page.locator(".workbench > :last-child").inner_text())
    assert command == ["workbench", "check", "my repair", "--data", "data"]


def test_a_finding_that_rests_on_python_offers_no_check(tmp_path, visit):
    with pytest.warns(UserWarning, match="not rerun"):
        folder = replace(kinds()["evaluation"]).export(tmp_path / "finding")
    page = visit((folder / "report.html").read_text(encoding="utf-8"))
    assert "workbench check cannot rerun it" in page.inner_text(".workbench")
    assert not any("check" in code for code in page.locator("pre").all_inner_texts())


def test_the_conclusion_and_the_terms_come_before_the_authors_words(repair_page):
    conclusion, terms, about = (
        repair_page.locator(".workbench > *").nth(at).inner_text() for at in (1, 2, 3)
    )
    assert re.search(INTERVAL, conclusion)
    assert "king" in terms
    assert about.startswith("A small gated edit")


def test_the_repairs_box_is_about_the_words_that_changed_side(repair_page):
    box, remark = repair_page.locator(".caveat"), repair_page.get_by_text("no probe saw them")
    assert "waiter now leans female" in box.inner_text()
    assert box.bounding_box()["height"] > 3 * remark.bounding_box()["height"]
    assert not repair_page.locator(".note").count()


def test_one_click_selects_the_repairs_code(repair_page):
    repair_page.locator("pre code").first.click()
    assert "with repair.applied(model):\n    print(" in repair_page.evaluate("getSelection().toString()")


def test_no_labels_overlap_in_the_repairs_chart():
    figure = finding("gpt2-gender-repair").plot()
    render(figure, "png")
    figure.draw_without_rendering()
    ticks = {label for axes in figure.axes for label in (*axes.get_xticklabels(), *axes.get_yticklabels())}
    texts = [
        text for text in figure.findobj(Text) if text.get_text() and text.get_visible() and text not in ticks
    ]
    assert sum("top edges" in text.get_text() for text in texts) == 4
    boxes = [text.get_window_extent() for text in texts]
    assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))


def test_figures_say_what_they_show(repair_page):
    first, *others = repair_page.locator("img").evaluate_all("all => all.map(image => image.alt)")
    assert "rise in perplexity" in first
    assert len(others) == 2
    assert all(len(alt) > 60 for alt in others)


def test_on_a_phone_figures_stay_readable_and_scroll_by_keyboard(repair_page):
    repair_page.set_viewport_size({"width": 390, "height": 800})
    repair_page.locator("details").evaluate_all("all => all.forEach(part => part.open = true)")
    assert repair_page.evaluate("document.documentElement.scrollWidth") == 390
    scales = repair_page.locator(".chart img").evaluate_all("all => all.map(i => i.width / i.naturalWidth)")
    assert min(scales) > 0.78
    repair_page.locator(".terms summary").focus()
    repair_page.keyboard.press("Tab")
    repair_page.keyboard.press("ArrowRight")
    repair_page.locator(".chart:focus").evaluate(
        "box => new Promise(done => box.scrollLeft ? done() : box.onscroll = () => done())"
    )
    assert repair_page.locator(".chart").first.evaluate("box => box.scrollLeft") > 0


def test_cards_explain_themselves_and_headings_name_no_step(visit):
    page = visit(finding("gpt2-gender-atoms")._page(whole=True))
    assert page.locator("h2.part").all_inner_texts()[:3] == [
        "1. Atom ablation",
        "2. Atom cards",
        "3. SAE evaluation",
    ]
    key = page.get_by_text("the bold number is")
    assert "shading" in key.inner_text()
    assert key.bounding_box()["y"] < page.locator(".tokens").first.bounding_box()["y"]


def test_no_interval_of_kl_goes_below_zero(visit):
    cards = kinds()["atom-cards"]
    old = replace(cards.cards[0], effect=Estimate(0.1, -0.2, 0.4), control=Estimate(0.05, -0.1, 0.2))
    line = visit(replace(cards, cards=(old,))._page(whole=True)).get_by_text("It fires on").inner_text()
    assert "is 0.1 [0, 0.4], against 0.05 [0, 0.2]" in line


def test_the_rest_of_a_table_opens_by_keyboard_without_script(visit):
    table = Table(pd.DataFrame({"word": [f"word {n}" for n in range(100)]}))
    page = visit(render_page("A table", [table]), java_script_enabled=False)
    assert page.locator("td:visible").count() == 40
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    assert page.locator("td:visible").all_inner_texts() == list(table.frame["word"])


def test_rows_past_the_size_limit_are_named_exactly():
    sizes, breakdown = (3, 3000), kinds()["breakdown"]
    frames = [pd.DataFrame(np.arange(60.0 * rows).reshape(rows, 60)) for rows in sizes]
    page = breakdown._page(whole=True, blocks=[Table(frame) for frame in frames])
    assert len(page.encode()) < MAX_PAGE_BYTES
    assert "the first 540 of 3,000 rows. All are in <code>wb.load_result(folder).frames()[1]" in page
