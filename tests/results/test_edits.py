"""A result that was measured inside edits says so."""

from dataclasses import replace
from pathlib import Path

import pytest

import workbench as wb

FIXTURES = Path(__file__).parents[1] / "fixtures"
OUTER = {"description": "zero ablation of blocks.9.attn.hook_z.h9", "digest": "0123456789abcdef"}
INNER = {"description": "a direction added at blocks.3.hook_resid_pre", "digest": "fedcba9876543210"}
BOTH = (
    f"This was measured inside these edits, outermost first: {OUTER['description']}; {INNER['description']}."
)
SAVED = [path.parent for path in sorted(FIXTURES.rglob("result.json")) if "step-cache" not in str(path)]


def inside(found, *edits):
    return replace(found, provenance=found.provenance | {"edits": list(edits)})


@pytest.mark.parametrize("folder", SAVED, ids=lambda folder: folder.name)
def test_every_kind_says_so_first(folder):
    plain = wb.load_result(folder)
    edited = inside(plain, OUTER, INNER)
    assert "measured inside" not in repr(plain)
    assert edited.summary().removeprefix(BOTH).lstrip("\n") == plain.summary() != edited.summary()
    assert repr(edited).splitlines()[1] == edited._opening()[0].text == BOTH


def test_a_saved_page_says_so_before_any_figure(tmp_path):
    edited = inside(wb.load_result(FIXTURES / "result-v1/evaluation"), OUTER)
    page = (edited.save(tmp_path / "saved") / "report.html").read_text()
    sentence = f"This was measured inside this edit: {OUTER['description']}."
    assert page.index(sentence) < page.index("of the behaviour is left")
    assert wb.load_result(tmp_path / "saved").summary().startswith(sentence)


def test_a_sweep_and_a_scan_speak_for_their_parts():
    run, scan = (wb.load_result(FIXTURES / name) for name in ("finding-v1", "gate-scan-v1"))
    swept = replace(run, values=[step | {"judged": inside(step["judged"], OUTER)} for step in run.values])
    scanned = replace(scan, results={name: inside(one, OUTER) for name, one in scan.results.items()})
    for found in (swept, scanned):
        assert found.summary().startswith(
            f"Parts of this were measured inside edits: {OUTER['description']}."
        )
    assert wb.compare(run, swept).summary().startswith("The edits differ in judged[n=30]: A was measured")


def test_compare_points_out_other_edits():
    plain = wb.load_result(FIXTURES / "result-v1/evaluation")
    one = inside(plain, OUTER)
    found = wb.compare(plain, one)
    sentence = (
        f"The edits differ: A was measured inside no edit, and B inside {OUTER['description']} "
        f"({OUTER['digest']})."
    )
    assert found.summary().splitlines()[0] == sentence
    assert sentence in found._repr_html_()
    assert "edits" not in wb.compare(one, inside(plain, dict(OUTER))).summary()
    both = inside(plain, OUTER, INNER)
    for other in (inside(plain, INNER, OUTER), inside(plain, OUTER, INNER | {"digest": "0" * 16}), one):
        assert wb.compare(both, other).summary().startswith("The edits differ")
