"""The circuit view in a real browser: a node's panel, the search's spellings, and links to a view."""

import re
from pathlib import Path

import numpy as np
import pytest

import workbench as wb
from tests.show.examples import random_scores, small
from tests.show.test_browser import NAMES, TEXTS, drawn, expect, frame, listed, node, paths_through, sides
from workbench.edges.results.circuit import MAX_EDGES, circuit_diagram
from workbench.show.page import Details, render_page

pytestmark = pytest.mark.browser
ACCOUNTS = {
    "a10.h3": {
        "lines": ["It attends to the subject.", "Direct effect 0.3.", "Total effect 0.4."],
        "attention": [["subject", np.float32(0.8), 0.2], ["last", 0.1, float("nan")]],
        "position": "the last word",
    },
    "m0": {"lines": ["It writes the subject."], "attention": [], "position": ""},
}


@pytest.fixture(scope="module")
def explained():
    return render_page("Explained", [circuit_diagram(small(), accounts=ACCOUNTS)])


@pytest.fixture(scope="module")
def large():
    """The names of 4,000 edges, and their page."""
    circuit = random_scores().top(4000, prune=False)
    return list(circuit), circuit._page(whole=True)


def choose(view, name):
    view.get_by_role("searchbox").fill(name)
    view.get_by_role("searchbox").press("Enter")
    expect(view.locator('.node[aria-pressed="true"]')).to_have_attribute("aria-label", name)


def busiest_head(names):
    """Of the heads that the view opens on, the one with most edges."""
    return max(re.findall(r"a\d+\.h\d+", " ".join(names[:30])), key=lambda h: min(map(len, sides(h, names))))


def test_a_node_shows_its_explanation_and_attention(visit, explained):
    view = frame(visit(explained))
    expect(view.locator(".explained")).to_have_text(["m0", "a10.h3"])
    node(view, "a10.h3").click()
    expect(view.locator("#sentence, #details li")).to_have_text(ACCOUNTS["a10.h3"]["lines"])
    expect(view.locator("#attention h3")).to_have_text("Share of attention from the last word")
    expect(view.locator(".keys span")).to_have_text(["clean prompts", "corrupted prompts"])
    expect(view.locator("dt, dd div")).to_have_text(["subject", "0.80", "0.20", "last", "0.10", "n/a"])
    widths = np.array([bar.bounding_box()["width"] for bar in view.locator("dd i").all()])
    np.testing.assert_allclose(widths / widths[0], [1, 1 / 4, 1 / 8, 0], atol=0.01)
    for name, text in {
        "m0": "It writes the subject.",
        "m1": "This node has no explanation here. wb.explain gives one.",
        "logits": "",
    }.items():
        node(view, name).click()
        expect(view.locator("#account")).to_have_text(text, use_inner_text=True)
    view.get_by_role("button", name="Close").click()
    expect(drawn(view)).to_have_text(NAMES)
    expect(view.locator("#chosen")).to_be_hidden()


def test_a_node_counts_and_lists_all_of_its_edges_with_inputs_apart(visit, large):
    names, html = large
    view, head = frame(visit(html)), busiest_head(names)
    (inputs, outputs), shown = sides(head, names), [len(side) for side in sides(head, names[:30])]
    assert min(len(inputs), len(outputs)) > 60
    assert max(map(names.index, inputs)) > 3000
    node(view, head).hover()
    expect(view.get_by_role("tooltip")).to_contain_text(f"{len(inputs)} edges in ({shown[0]} drawn)")
    expect(view.get_by_role("tooltip")).to_contain_text(f"{len(outputs)} edges out ({shown[1]} drawn)")
    node(view, head).click()
    expect(listed(view, "inputs")).to_have_text(inputs)
    expect(listed(view, "outputs")).to_have_text(outputs)
    expect(view.locator("#outputs h3")).to_have_text(f"{len(outputs)} outputs, {shown[1]} drawn")
    expect(drawn(view)).to_have_text(paths_through(head, names[:30]))
    view.get_by_role("button", name=f"{len(outputs)} outputs").click()
    expect(listed(view, "outputs").first).to_be_in_viewport()


@pytest.mark.parametrize("whole_graph", [False, True])
def test_past_the_limit_the_counts_are_true_and_say_what_is_not_listed(visit, whole_graph):
    scores = random_scores()
    names = list(scores.top(len(scores) if whole_graph else MAX_EDGES + 5000, prune=False))
    html = (scores if whole_graph else scores.top(len(names), prune=False))._page(whole=True)
    assert len(html.encode()) < 1_500_000
    view, held = frame(visit(html)), names[: 3000 if whole_graph else MAX_EDGES]
    choose(view, "m5")
    for section, every, some in zip(
        ("inputs", "outputs"), sides("m5", names), sides("m5", held), strict=True
    ):
        expect(view.locator(f"#{section} h3")).to_contain_text(f"{len(every)} {section},")
        expect(listed(view, section)).to_have_text(some)
        expect(view.locator(f"#{section} p")).to_contain_text(f"Not listed: {len(every) - len(some)}.")


def test_clicking_an_edge_keeps_the_isolation(visit, explained):
    page = visit(explained)
    view = frame(page)
    view.get_by_label("Threshold").fill("0.45")
    node(view, "a10.h3").click()
    expect(drawn(view)).to_have_count(3)
    low, high = (node(view, name).bounding_box() for name in ("m0", "m1"))
    page.mouse.click((low["x"] + high["x"] + low["width"]) / 2, (low["y"] + high["y"] + high["height"]) / 2)
    expect(view.get_by_role("tooltip")).to_contain_text("m0->m1")
    listed(view, "outputs").click()
    expect(drawn(view)).to_have_text(paths_through("a10.h3", NAMES))
    expect(node(view, "a10.h3")).to_have_attribute("aria-pressed", "true")


def test_a_new_list_starts_at_its_top_and_the_same_list_stays_where_it_is(visit, large):
    view = frame(visit(large[1]))
    panel = view.locator("#panel")
    node(view, "logits").click()
    listed(view, "inputs").nth(70).click()
    expect(view.locator("#inputs h3")).to_contain_text("71 drawn")
    expect(listed(view, "inputs").nth(70)).to_be_in_viewport()
    for act in (node(view, "input").click, lambda: view.get_by_role("searchbox").fill("a")):
        panel.evaluate("panel => panel.scrollTop = 300")
        expect(panel).to_have_js_property("scrollTop", 300)
        act()
        expect(panel).to_have_js_property("scrollTop", 0)


def test_search_takes_the_usual_spellings(visit, explained):
    view = frame(visit(explained))
    for places, queries in {
        (4, 5): ["10.3", "L10H3", "l10.h3", "L10 H3", "a10h3", "head 10.3", "layer 10 head 3", "(10, 3)"],
        (3, 4): ["MLP1", "mlp 1", "L1MLP", "layer 1 MLP", "blocks.1.mlp"],
        (4,): ["mlp 1 → L10H3", "m1->10.3<q>", "MLP 1 to 10.3 q", "10.3.q", "->10.3"],
        (1, 2, 3, 4): ["L1", "layer 1"],
        (0,): ["embed -> mlp0"],
        (): ["0.3", "10.30", "10.3 -> m1", "10.3<v>", "a10.h0", "m4"],
    }.items():
        for query in queries:
            view.get_by_role("searchbox").fill("")
            expect(drawn(view)).to_have_count(len(NAMES))
            view.get_by_role("searchbox").fill(query)
            expect(drawn(view), query).to_have_text([NAMES[place] for place in places])
    view.get_by_role("searchbox").fill("L10H3")
    view.get_by_role("searchbox").press("Enter")
    expect(view.locator("#title")).to_have_text("a10.h3")


@pytest.mark.parametrize("count", [30, 1])
def test_the_placeholders_example_finds_something_drawn(visit, large, count):
    view = frame(visit(large[1], f"#view1.edges={count}"))
    expect(drawn(view)).to_have_count(count)
    example = view.get_by_role("searchbox").get_attribute("placeholder").removeprefix("Search, as in ")
    view.get_by_role("searchbox").fill(example)
    expect(view.locator(".found")).to_have_text([example])
    expect(drawn(view).first).to_contain_text(example)


def test_the_address_gives_the_same_views_and_opens_at_the_last_one(visit):
    diagram = circuit_diagram(small())
    html = render_page("Two", [diagram, *["Text."] * 60, Details("More", [diagram]), *["Text."] * 60])
    page = visit(html, size=(1000, 800))
    first = frame(page)
    first.get_by_role("searchbox").fill("m0 → 1.2")
    expect(page).to_have_url(re.compile("#view1.search="))
    page.get_by_text("More", exact=True).press("Enter")  # a click just after scrolling can land in a frame
    second = frame(page, 1)
    second.get_by_label("Threshold").fill("0.6")
    second.get_by_label("Complete paths only").check()
    node(second, "m0").click()
    expect(page).to_have_url(re.compile("&view2.node=m0&view2.edges=4&view2.complete=1$"))

    page = visit(html, "#" + page.url.partition("#")[2], size=(1000, 800))
    expect(page.locator("iframe").nth(1)).to_be_in_viewport(ratio=0.95)
    second = frame(page, 1)
    expect(drawn(second)).to_have_text(NAMES[:3])
    expect(second.locator(".outside bdi")).to_have_text(["m0->m1"])
    expect(second.locator("#title")).to_have_text("m0")
    second.get_by_role("button", name="Reset").click()
    expect(page).to_have_url(re.compile("#view1.search=[^&]*$"))
    first = frame(page)
    expect(first.get_by_role("searchbox")).to_have_value("m0 → 1.2")
    expect(drawn(first)).to_have_text([NAMES[1]])
    page.evaluate("location.hash = 'view1.node=L10H3'")
    expect(drawn(first)).to_have_text(paths_through("a10.h3", NAMES))


def test_a_damaged_address_or_a_stray_message_changes_nothing_else(visit, explained):
    page = visit(
        explained, f"#view1.node=m99&view1.edges=-3&view1.complete=%&view7.x&view1.search={TEXTS[1]}"
    )
    view = frame(page)
    expect(view.get_by_role("searchbox")).to_have_value(TEXTS[1])
    expect(view.locator("#status")).to_have_text("Showing 9 of 9 edges. The search finds 0.")
    page.evaluate("location.hash = 'view1.edges=99999&view1.node=m0'")
    expect(page).to_have_url(re.compile("#view1.node=m0$"))
    page.evaluate("postMessage('node=m1', '*')")
    view.evaluate("postMessage('node=m1', '*'); parent.postMessage({ node: 'm1' }, '*')")
    page.wait_for_timeout(500)
    assert page.url.endswith("#view1.node=m0")
    expect(view.locator("#title")).to_have_text("m0")
    view.evaluate("parent.postMessage('other=1&edges=2', '*')")
    expect(page).to_have_url(re.compile("#view1.edges=2$"))


@pytest.mark.parametrize("whole", [False, True])
def test_a_notebooks_address_is_left_alone(visit, whole):
    output = re.sub("<meta http-equiv.*?>", "", small()._page(whole=whole))
    page = visit(f'<!doctype html><meta charset="utf-8"><div>{output}</div>', "#view1.node=m1")
    view = frame(page)
    expect(drawn(view)).to_have_text(NAMES)
    node(view, "m0").click()
    page.wait_for_timeout(500)
    assert page.url.endswith("#view1.node=m1")


def test_the_panel_is_usable_on_a_phone(visit, explained):
    page = visit(explained, size=(390, 844), has_touch=True, is_mobile=True)
    view = frame(page)
    node(view, "a10.h3").tap()
    for part in (node(view, "a10.h3"), *map(view.locator, ("#sentence", "#shares", "#outputs .row"))):
        expect(part).to_be_in_viewport(ratio=0.99)
    assert view.locator("#panel").bounding_box()["height"] > 400
    assert view.locator(".row").first.bounding_box()["height"] >= 24
    for place, selector in ((page, "html"), (view, "main"), (view, "#panel")):
        assert place.locator(selector).evaluate("box => box.scrollWidth <= Math.min(390, box.clientWidth)")
    view.get_by_role("button", name="Close").tap()
    expect(drawn(view)).to_have_text(NAMES)


def test_a_graph_of_features_paints_its_edges_and_has_paths_from_every_token(visit):
    graph = wb.load_result(Path(__file__).parents[1] / "fixtures" / "attribution-graph-v1")
    view, feature = frame(visit(graph._page(whole=True))), graph.groups["one"][0]
    node(view, feature).click()
    expect(view.locator("#sentence")).to_contain_text("in the group 'one'")
    blue = """(canvas) => canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data
        .filter((x, at, all) => at % 4 === 2 && x > all[at - 2] + 100).length"""
    assert view.locator("#lines").evaluate(blue) > 500
    view.get_by_label("Complete paths only").check()
    expect(view.locator("#status")).to_contain_text(re.compile(r"Showing [3-6]\d of"))
