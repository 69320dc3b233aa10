import os
import shutil

import pytest

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    """One a module: Playwright keeps an event loop running, which would disturb the notebook tests."""
    api = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed")
    names = [os.environ.get("WORKBENCH_BROWSER", ""), "chromium", "chromium-browser", "google-chrome"]
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        pytest.skip("No browser: put chromium on PATH, or its path in WORKBENCH_BROWSER")
    with api.sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=path, args=FLAGS)
        api.expect.set_options(timeout=30_000)
        yield launched
        launched.close()


@pytest.fixture
def visit(browser, tmp_path):
    """Opens HTML as a file, offline. The test fails on any console error, dialog or request for more."""
    problems, contexts = [], []

    def open_page(html, fragment="", size=(1000, 1900), **options):
        path = tmp_path / f"page-{len(contexts)}.html"
        path.write_text(html, encoding="utf-8")
        viewport = {"width": size[0], "height": size[1]}
        contexts.append(browser.new_context(viewport=viewport, offline=True, **options))
        page = contexts[-1].new_page()
        own = (path.as_uri(), "data:", "about:")
        page.on("request", lambda request: request.url.startswith(own) or problems.append(request.url))
        page.on("console", lambda message: message.type != "error" or problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
        page.goto(path.as_uri() + fragment)
        return page

    open_page.problems = problems
    yield open_page
    for context in contexts:
        context.close()
    assert not problems
