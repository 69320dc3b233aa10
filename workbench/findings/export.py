"""Export a result as a finding: a folder that a colleague can read, load and check."""

import datetime
import json
import os
import platform
import shlex
from pathlib import Path
from typing import Any

from workbench.base.files import atomic_folder
from workbench.base.lineage import origin_of
from workbench.errors import warn
from workbench.findings.drafting import Draft, as_python, as_toml
from workbench.findings.record import FORMAT, VERSION
from workbench.findings.record import NAME as RECORD
from workbench.pipelines import cache
from workbench.pipelines.recipe import MAX_BYTES, NAME
from workbench.pipelines.results import Made, Run
from workbench.result import REPORT, Result
from workbench.results.records import write_record
from workbench.show import notebook
from workbench.show.page import OPENING, Block, Code, ending, write_figures, write_tables

NOTEBOOK = "notebook.ipynb"


def export(result: Result, path: str | os.PathLike[str], *, overwrite: bool, copy_inputs: bool) -> None:
    origin = origin_of(result)
    if isinstance(result, Run):
        result._check_whole()
    main = result._main() if isinstance(result, Run) else result
    with atomic_folder(path, overwrite=overwrite) as folder:
        draft = Draft(folder, copy_inputs=copy_inputs)
        draft.describe(result)
        while len((recipe := as_toml(draft)).encode(errors="replace")) > MAX_BYTES and draft.shorten():
            pass
        made = _provenance(draft, origin, main)
        main._write_extras(folder)
        _write(folder / NAME, recipe)
        write_pages(main, draft, made["steps"], folder, Path(path).expanduser().resolve().name)
        _write(folder / RECORD, json.dumps(made, indent=1, default=str) + "\n")
        write_record(main, folder)
    if draft.python:
        warn(
            f"The finding can be read and loaded, but not rerun by `workbench check`: it rests on "
            f"{draft.python[0].description}."
        )


def write_pages(main: Result, draft: Draft, steps: list[dict[str, Any]], folder: Path, name: str) -> None:
    """The report, notebook, figures and tables of the finding whose folder will have this `name`."""
    title, blocks = draft.head.get("title") or main._heading(), main._report(draft.head.get("about") or "")
    end = ending(main._models() | draft.commits, _rerun(draft, name))
    cells = [*notebook.prose(end), *_rerun_cells(draft, main, steps)]
    _write(folder / REPORT, main._page(whole=True, title=title, blocks=blocks, end=end))
    _write(folder / NOTEBOOK, notebook.write(title, blocks, cells))
    write_figures(blocks, folder / "figures")
    write_tables(blocks, main._csv_tables(), folder / "tables")


def _rerun(draft: Draft, name: str) -> list[Block]:
    needs = [f"It needs the outside data {file}. {where}" for file, where in draft.inputs.needs.items()]
    if draft.python:
        lacking = "; ".join(dict.fromkeys(part.description for part in draft.python))
        words = (
            f"This finding rests on Python that a recipe cannot hold: {lacking}. So workbench check cannot "
            f"rerun it. Its {NOTEBOOK} lists the calls, and its author has what they lack."
        )
        return [*needs, words, *OPENING]
    quoted = shlex.quote("./" * name.startswith("-") + name)
    data = " Put the data in a folder named data beside it, under the names above." * bool(needs)
    return [
        *(needs or ["It needs no outside data."]),
        f"This page belongs to the folder {name}, which holds the recipe.{data} From the directory above "
        f"{name}, this reruns the recipe and compares every figure:",
        Code(f"workbench check {quoted}{' --data data' * bool(needs)}", "sh"),
    ]


def _rerun_cells(draft: Draft, main: Result, steps: list[dict[str, Any]]) -> list[Any]:
    code = as_python(draft)
    if draft.python:
        return notebook.prose(["These were the calls.", Code(code)])
    seconds = sum({step["key"]: step["seconds"] for step in steps}.values())
    took = f" They took about {seconds:,.0f} seconds." * (seconds >= 1)
    where = " They look for the data beside this notebook." * bool(draft.inputs.needs)
    cells = notebook.prose([f"These calls made the result.{took}{where}"])
    if draft.sweeps:
        return [*cells, notebook.printing(code, main.summary())]
    cells.append(notebook.printing(code, None))
    values = main.values[0] if isinstance(main, Run) else {draft.reported[0]: main}
    results = {name: value for name, value in values.items() if isinstance(value, Result)}
    return cells + [notebook.printing(f"print({name}.summary())", v.summary()) for name, v in results.items()]


def _provenance(draft: Draft, origin: Any, main: Result) -> dict[str, Any]:
    steps = []
    if isinstance(origin, Made):
        for at, settled in enumerate(origin.runner.settled):
            steps += [
                {"step": name, "combination": at, "key": found.key, "seconds": found.entry.seconds}
                for name, found in settled.items()
                if name in draft.steps
                and found.entry.form != "transient"
                and (origin.step is None or at == origin.at)
            ]
    return {
        "format": FORMAT,
        "version": VERSION,
        "exported": datetime.date.today().isoformat(),
        "plan": origin.runner.plan.key if isinstance(origin, Made) and origin.step is None else None,
        "revisions": draft.commits,
        "inputs": draft.inputs.hashes,
        "steps": steps,
        "versions": cache.versions() | {"python": platform.python_version()},
        "platform": f"{platform.system()} {platform.machine()}",
        "summary": main.summary(),
    }


def _write(file: Path, text: str) -> None:
    file.write_text(text, encoding="utf-8", errors="replace")
