"""A smoke test of the manual: each page's examples run from top to bottom, and its links lead somewhere.

Examples run on tiny random models with capped options, so this checks their calls, not the outputs that
the pages show.

A comment right above a block changes how it is tested:

    <!-- not run: why -->      only its calls and flags are checked, and the summary of the tests lists it
    <!-- real model: why -->   it runs by itself, on the pretrained model
    <!-- file: name.toml -->   it is saved under that name, for the blocks that follow
"""

from urllib.parse import unquote

import nbformat
import pytest

from tests.docs import examples, pages
from tests.docs.pages import PAGES, ROOT

pytestmark = pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")  # the weights are random

BLOCKS = [block for page in PAGES for block in pages.blocks(page) if block.language != "text"]
MARKS = ("not run", "real model", "file")
LANGUAGES = ("python", "sh", "toml", "json", "ini", "text")
# The commands of these pages measure real models on public data, so they are only parsed.
MEASUREMENTS = ("benchmarks.md", "gate-study.md")
WITH_EXAMPLES = sorted({block.page for block in BLOCKS if block.page.name not in MEASUREMENTS})
HEAVY_FLAGS = {"--study", "--repair"}


def runs(block):
    return block.marked("not run") is None and block.marked("real model") is None


def is_light(words):
    return words[0] == "workbench" and not HEAVY_FLAGS & set(words) and not any("hf:" in w for w in words)


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_block_fits_the_real_functions_and_commands(block, checkout):
    assert block.language in LANGUAGES, f"Start the block with one of {LANGUAGES}."
    assert not block.mark or any(block.marked(mark) for mark in MARKS), f"Marks are {MARKS}, with a text."
    if block.language == "python":
        examples.check_calls(block.source, str(block.page))
    elif block.language == "sh":
        for words in block.commands:
            examples.check_command(words)
    else:
        examples.check_data(block, checkout)
    if reason := block.marked("not run"):
        pytest.skip(f"{block} was checked but not run: {reason}")


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=pages.name)
def test_examples_run(page, checkout, shrink):
    blocks = list(filter(runs, pages.blocks(page)))
    shrink("\n".join(block.code for block in blocks))
    namespace = {"__name__": "__main__"}
    for block in blocks:
        if block.marked("file"):
            examples.check_data(block, checkout)
        elif block.language == "python":
            examples.run_python(block.source, str(page), namespace)
        elif block.language == "sh":
            for words in filter(is_light, block.commands):
                assert examples.run_command(words[1:]) == 0, f"{block}: {' '.join(words)}"


@pytest.mark.real
@pytest.mark.parametrize("block", [block for block in BLOCKS if block.marked("real model")], ids=str)
def test_example_runs_on_the_real_model(block, checkout):
    examples.run_python(block.source, str(block.page), {"__name__": "__main__"})


def markdown(path):
    if path.suffix == ".ipynb":
        return "\n\n".join(c.source for c in nbformat.read(path, 4).cells if c.cell_type == "markdown")
    return path.read_text(encoding="utf-8")


LINKING = [*PAGES, *ROOT.glob("[!.]*/README.md"), *pages.NOTEBOOKS]


@pytest.mark.parametrize("page", sorted(set(LINKING)), ids=pages.name)
def test_links_and_images_lead_somewhere(page):
    broken = []
    for link in pages.links(markdown(page)):
        if not link.startswith(("https://", "http://")):
            path, _, fragment = unquote(link).partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (fragment and fragment not in pages.anchors(markdown(target))):
                broken.append(link)
    assert not broken


def test_index_lists_every_page_and_every_image_is_shown():
    listed = {link.partition("#")[0] for link in pages.links(markdown(ROOT / "docs/README.md"))}
    assert {page.name for page in ROOT.glob("docs/*.md")} - listed == {"README.md"}
    shown = {(page.parent / link).resolve() for page in LINKING for link in pages.links(markdown(page))}
    assert {image.resolve() for image in ROOT.glob("docs/images/*")} <= shown
