"""The report in a real browser, used as a reader would use it."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from tests.edges import planted
from tests.show.examples import SCORES, random_scores, small
from workbench.edges.results.circuit import circuit_diagram
from workbench.show.page import Heading, Highlight, Note, Table, render_page

expect = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed").expect
pytestmark = pytest.mark.browser
NAMES = list(SCORES)
TEXTS = [
    "</script><script>alert(1)</script>",
    '"><img src=x onerror=alert(1)>',
    "$x$",
    "=1+1",
    "שלום עולם!",
    "<!--&lt;",
]


@pytest.fixture(scope="module")
def report():
    return small()._page(whole=True)


def frame(page, number=0):
    element = page.locator("iframe").nth(number)
    element.scroll_into_view_if_needed()
    view = element.element_handle().content_frame()
    expect(view.locator("#status")).to_contain_text("Showing")
    return view


def drawn(view):
    return view.locator(".row:not(.outside) bdi")


def node(view, name):
    return view.locator("#nodes").get_by_role("button", name=name, exact=True)


def listed(view, section):
    return view.locator(f"#{section} bdi")


def sides(name, edges):
    """The edges that enter a node, and those that leave it."""
    return [[edge for edge in edges if re.sub("<.>", "", edge).split("->")[end] == name] for end in (1, 0)]


def ink(view):
    """How many pixels of the drawing are clearly blue, and how many clearly orange."""
    return view.locator("#lines").evaluate(
        """canvas => {
            const pixels = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data;
            const counts = [0, 0];
            for (let at = 0; at < pixels.length; at += 4) {
                const lean = pixels[at + 2] - pixels[at];
                if (Math.abs(lean) > 80) counts[+(lean < 0)]++;
            }
            return counts;
        }"""
    )


def paths_through(name, edges):
    """The edges of every path through a node, by walking each path: its inputs, its outputs, the rest."""
    ends = {edge: re.sub("<.>", "", edge).split("->") for edge in edges}

    def walk(at, side):
        steps = [edge for edge in edges if ends[edge][side] == at]
        return {*steps, *(edge for step in steps for edge in walk(ends[step][1 - side], side))}

    found = walk(name, 0) | walk(name, 1)
    inputs, outputs = sides(name, edges)
    return list(dict.fromkeys([*inputs, *outputs, *(edge for edge in edges if edge in found)]))


def test_the_threshold_and_the_slider_choose_the_edges(visit, report):
    view = frame(visit(report))
    expect(drawn(view)).to_have_text(NAMES)
    blue, orange = ink(view)
    assert blue > orange > 50
    view.get_by_label("Threshold").fill("0.7")
    expect(drawn(view)).to_have_text(NAMES[:3])
    expect(view.locator(".node")).to_have_count(4)
    assert ink(view)[0] > 50
    assert ink(view)[1] == 0
    view.get_by_label("Number of edges").press("ArrowRight")
    expect(drawn(view)).to_have_text(NAMES[:4])
    expect(view.get_by_label("Threshold")).to_have_value("0.6")
    view.get_by_label("Complete paths only").check()
    expect(drawn(view)).to_have_text(NAMES[:3])
    expect(view.locator(".outside bdi")).to_have_text(["m0->m1"])
    view.get_by_label("Threshold").fill("5")
    expect(view.locator("#status")).to_have_text("Showing 0 of 9 edges.")
    view.get_by_role("button", name="Reset").click()
    expect(drawn(view)).to_have_text(NAMES)


def test_hovering_on_a_line_gives_its_score_and_interval(visit, report):
    page = visit(report)
    view = frame(page)
    tip = view.get_by_role("tooltip")
    node(view, "m10").hover()
    expect(tip.locator("div")).to_have_text(
        ["m10", "2 edges in, the strongest 0.300", "1 edge out, the strongest \u22120.200"]
    )
    low, high = (node(view, name).bounding_box() for name in ("m0", "m1"))
    page.mouse.move((low["x"] + high["x"] + low["width"]) / 2, (low["y"] + high["y"] + high["height"]) / 2)
    expect(tip.locator("div")).to_have_text(
        ["m0->m1", "Score \u22120.600, rank 4", "95% interval [\u22120.850, \u22120.350]"]
    )
    view.locator(".row").last.hover()
    expect(tip).to_contain_text("[\u22120.150, 0.350], which includes 0")
    view.locator("footer").hover()
    expect(tip).to_be_hidden()


def test_clicking_a_node_isolates_exactly_its_paths(visit):
    circuit = random_scores().top(50, prune=False)
    names = list(circuit)
    view = frame(visit(circuit._page(whole=True)))
    view.get_by_label("Number of edges").press("End")
    expect(drawn(view)).to_have_text(names)
    everything, sizes = sum(ink(view)), set()
    for name in circuit.nodes[1:-1:3]:
        node(view, name).click()
        expect(drawn(view)).to_have_text(paths_through(name, names))
        sizes.add(len(paths_through(name, names)))
        assert 0 < sum(ink(view)) < everything
    assert len(sizes) > 2
    node(view, name).click()
    expect(drawn(view)).to_have_text(names)


def test_search_finds_whole_names_and_edges_below_the_threshold(visit, report):
    view = frame(visit(report))
    search = view.get_by_role("searchbox")
    for query, places in {
        "M1": [3, 4],
        "m0 -> m1": [3],
        "<q>": [4],
        "m10 logits": [7],
        "a1.": [1, 2],
        "(.*": [],
    }.items():
        search.fill(query)
        expect(view.locator("#status")).to_contain_text(f"The search finds {len(places)}.")
        expect(drawn(view)).to_have_text([NAMES[place] for place in places])
    view.get_by_label("Threshold").fill("0.7")
    search.fill("m10")
    expect(view.locator(".outside bdi")).to_have_text(NAMES[6:])
    view.locator(".row").nth(1).click()
    expect(drawn(view)).to_have_text(NAMES[6:8])
    expect(view.locator(".found")).to_have_text(["m10"])
    search.fill("a4.h4")
    search.press("Enter")
    expect(drawn(view)).to_have_text(["a4.h4->m10", "m10->logits"])


def test_the_keyboard_is_enough(visit, report):
    page = visit(report)
    view = frame(page)
    view.get_by_role("button", name="Reset").focus()
    for key in ("Tab", "ArrowUp", "ArrowUp", "Enter"):
        page.keyboard.press(key)
    expect(node(view, "a1.h2")).to_have_attribute("aria-pressed", "true")
    expect(drawn(view)).to_have_text(paths_through("a1.h2", NAMES))
    for key, score in {"Tab Tab": "0.800, rank 2", "ArrowDown": "0.700, rank 3", "Tab": "0.900"}.items():
        for each in key.split():
            page.keyboard.press(each)
        expect(view.get_by_role("tooltip")).to_contain_text(f"Score {score}")
    page.keyboard.press("Escape")
    expect(drawn(view)).to_have_text(NAMES)
    expect(node(view, "a1.h2")).to_be_focused()


def test_views_in_one_notebook_are_independent_and_claim_only_what_they_have(visit):
    circuits = [small(margin=np.full(9, np.nan)), small(score=None, margin=None), random_scores().top(0)]
    page = visit('<!doctype html><meta charset="utf-8">' + "".join(c._repr_html_() for c in circuits))
    learned, named, empty = (frame(page, number) for number in range(3))
    node(learned, "a1.h2").click()
    expect(drawn(learned)).to_have_text(paths_through("a1.h2", NAMES))
    learned.locator(".row").first.hover()
    expect(learned.get_by_role("tooltip")).to_contain_text("No interval")
    expect(drawn(named)).to_have_text(NAMES)
    expect(named.get_by_label("Threshold")).to_be_hidden()
    named.locator(".row").first.hover()
    expect(named.get_by_role("tooltip")).to_have_text("input->m0")
    expect(empty.locator(".node")).to_have_text(["input", "logits"])


def test_the_view_opens_on_30_edges_and_holds_3000_edges(visit):
    scores = random_scores()
    view = frame(visit(scores._page(whole=True)))
    expect(drawn(view)).to_have_text(list(scores.top(30, prune=False)))
    boxes = np.array([list(button.bounding_box().values()) for button in view.locator(".node").all()])
    assert (np.abs(boxes[:, None, :2] - boxes[:, :2]) < boxes[:, 2:]).all(2).sum() == len(
        boxes
    )  # none overlap
    view.get_by_label("Number of edges").press("End")
    view.get_by_label("Complete paths only").check()
    expect(view.locator("#status")).to_contain_text(f"Showing {len(scores.top(3000)):,} of 32,491 edges.")
    view.get_by_label("Complete paths only").uncheck()
    expect(view.locator("#status")).to_contain_text("Showing 3,000 of 32,491 edges.")
    weakest = scores.top(3000, prune=False).to_frame().edge.iloc[-1]
    view.get_by_role("searchbox").fill(weakest)
    expect(drawn(view)).to_have_text([weakest])


def test_a_found_circuit_shows_the_account_of_the_chosen_head(visit):
    found = wb.find_circuit(planted.copier(), planted.PAIRS[:2], test=planted.PAIRS[3:], n_edges=2)
    view = frame(visit(found._page(whole=True), size=(390, 800)))
    node(view, "a0.h0").press("Enter")
    panel = view.locator("aside")
    expect(panel).to_contain_text("a0.h0 attends from the last token to {noun} (1.00), copies")
    expect(panel).to_contain_text(re.compile(r"attention from the last token.*\{noun\}1\.00", re.DOTALL))
    expect(panel).to_contain_text("Total effect")


def test_text_stays_text(visit):
    account = {"lines": TEXTS, "attention": [[text, 0.5, 0.5] for text in TEXTS], "position": TEXTS[0]}
    diagram = circuit_diagram(small(), accounts={"m0": account})
    nodes = diagram.nodes.copy()
    nodes.loc[1:6, "name"] = nodes.loc[1:6, "band"] = TEXTS
    diagram = replace(
        diagram, nodes=nodes, edges=diagram.edges.assign(note=TEXTS[0]), signs=TEXTS[:2], caption=TEXTS[1]
    )
    table = Table(pd.DataFrame({"prompt": TEXTS}))
    page = visit(
        render_page(
            TEXTS[0], [Heading(TEXTS[1]), *map(Note, TEXTS), diagram, table, Highlight(TEXTS, [1] * 6)]
        )
    )
    view = frame(page)
    assert page.title() == TEXTS[0]
    for selector in (".note", "td", ".tokens span"):
        assert page.locator(selector).all_text_contents() == TEXTS
    assert view.locator(".node").all_text_contents() == ["input", *TEXTS, "logits"]
    assert view.locator("footer .scored").all_text_contents() == TEXTS[:2]
    view.locator(".row").first.hover()
    expect(view.get_by_role("tooltip").locator("div").last).to_have_text(TEXTS[0])
    node(view, TEXTS[0]).click()
    for selector in ("#sentence, #details li", "dt"):
        expect(view.locator(selector)).to_have_text(TEXTS)
    expect(view.locator("#position")).to_have_text(f"from {TEXTS[0]}")
    assert [place.locator(tag).count() for tag in ("script", "img") for place in (page, view)] == [1, 2, 1, 0]


def test_the_picture_stands_in_where_scripts_do_not_run(visit, report):
    page = visit(report, java_script_enabled=False)
    expect(page.locator("img")).to_be_visible()
    expect(page.locator("iframe")).to_be_hidden()
    page = visit(
        re.sub("<iframe.*?</iframe>|<style>.*?</style>", "", report, flags=re.DOTALL)
    )  # as GitHub does
    assert page.locator("img").evaluate("image => image.naturalWidth") > 300


def test_an_altered_script_does_not_run(visit, report):
    page = visit(report.replace("const LISTED = 60", "const LISTED = 61"))
    view = page.frame_locator("iframe")
    expect(view.locator("script")).to_have_count(2)
    expect(view.locator("main")).to_be_hidden()
    assert visit.problems
    assert all("Content Security Policy" in problem for problem in visit.problems)
    visit.problems.clear()
