"""How quickly the circuit view redraws, and what edge results cost at Llama-2-7B's 1.6 million edges.

python benchmarks/view.py [--files]

Scores are random. The browser is `chromium` on PATH, or WORKBENCH_BROWSER; it paints without a GPU.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from playwright.sync_api import sync_playwright

import workbench as wb
from workbench.edges.graph import Graph
from workbench.edges.results.circuit import EdgeScores
from workbench.show.charts import render

GRAPHS = {"GPT-2": Graph(12, 12, False, 768), "Llama-2-7B": Graph(32, 32, False, 4096)}
FLAGS = ["--disable-gpu", "--disable-background-networking", "--disable-component-update", "--disable-sync"]

# From an input event until the frame after it has been painted. Reading a pixel makes the canvas finish.
REDRAW = """async ([action, count]) => {
    const frame = () => new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
    const type = (id, value) => {
        ui[id].value = value;
        ui[id].dispatchEvent(new Event("input"));
    };
    const middle = ui.sheet.getBoundingClientRect();
    const actions = {
        threshold: (turn) => type("threshold", Math.abs(edges[count - 1 - (turn % 2)].score)),
        isolate: () => edges[0].source.button.click(),
        search: (turn) => type("search", turn % 2 ? "" : "a"),
        hover: (turn) => ui.sheet.dispatchEvent(new PointerEvent("pointermove", {
            clientX: middle.x + middle.width / 2 + turn, clientY: middle.y + middle.height / 2 })),
    };
    change({ count, complete: false, node: null, query: "" });
    await frame();
    const times = [];
    for (let turn = 0; turn < 12; turn++) {
        const start = performance.now();
        actions[action](turn);
        await frame();
        for (const canvas of [ui.lines, ui.marks]) canvas.getContext("2d").getImageData(0, 0, 1, 1);
        times.push(performance.now() - start);
    }
    return times;
}"""


def random_scores(graph: Graph) -> EdgeScores:
    score = np.random.default_rng(0).normal(0.5, 1, len(graph))
    record = {"options": {"method": "random numbers"}}
    margin = np.abs(score).astype(np.float32) / 4
    return EdgeScores(provenance=record, graph=graph, edges=None, score=score, margin=margin)


def timed(label: str, work: Callable[[], Any]) -> Any:
    start = time.perf_counter()
    outcome = work()
    print(f"  {label}: {time.perf_counter() - start:.2f} s")
    return outcome


def redraws(folder: Path) -> None:
    with sync_playwright() as playwright:
        path = shutil.which(os.environ.get("WORKBENCH_BROWSER", "chromium"))
        browser = playwright.chromium.launch(executable_path=path, args=FLAGS)
        for name, graph in GRAPHS.items():
            report = random_scores(graph).save(folder / name) / "report.html"
            page = browser.new_page(viewport={"width": 1000, "height": 1300})
            page.goto(report.as_uri())
            view = page.frames[1]
            view.locator(".node").first.wait_for()
            print(f"{name}: a report of {report.stat().st_size / 1000:.0f} kB; median (worst) of 12 redraws")
            for count in (30, 3000):
                for action in ("threshold", "isolate", "search", "hover"):
                    times = view.evaluate(REDRAW, [action, count])
                    print(f"  {count} edges, {action}: {statistics.median(times):.0f} ({max(times):.0f}) ms")
            page.close()


def large(folder: Path, files: bool) -> None:
    scores = random_scores(GRAPHS["Llama-2-7B"])
    print(f"{len(scores):,} edges")
    timed("top(10,000), pruned", lambda: scores.top(10_000))
    timed("top(1,000,000), pruned", lambda: scores.top(1_000_000))
    timed("summary", scores.summary)
    timed("to_frame", scores.to_frame)
    for edges in (30, 300):
        timed(f"plot({edges}) as SVG", lambda edges=edges: render(scores.plot(edges), "svg"))
    timed("save, with the report", lambda: scores.save(folder / "large"))
    timed("load_result", lambda: wb.load_result(folder / "large"))
    if files:
        timed("write_mib", lambda: wb.write_mib(folder / "mib.json", scores=scores))
        timed("read_mib", lambda: wb.read_mib(folder / "mib.json"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", action="store_true", help="also write and read the MIB format")
    files = parser.parse_args().files
    with tempfile.TemporaryDirectory() as scratch:
        redraws(Path(scratch))
        large(Path(scratch), files)
