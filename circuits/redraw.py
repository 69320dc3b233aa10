"""Write findings' pages again from what they hold, with no model: `python circuits/redraw.py [FOLDER ...]`.

It replaces report.html, notebook.ipynb, figures/ and tables/, by default in every finding beside this file.
No number changes, and neither does the record of when and with what it was computed.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import workbench as wb
from workbench.base.files import MANIFEST, files_in
from workbench.findings import record
from workbench.findings.drafting import Draft
from workbench.findings.export import write_pages

DRAWN = ("figures", "tables")


def redraw(folder: Path) -> None:
    made, saved = record.read_record(folder), wb.load_result(folder)
    wb.read_recipe(folder)  # refuses a finding that rests on Python, whose notebook alone has that code
    with tempfile.TemporaryDirectory() as inputs, tempfile.TemporaryDirectory() as pages:
        draft = Draft(Path(inputs), copy_inputs=True)
        draft.describe(saved)
        write_pages(saved, draft, made["steps"], Path(pages), folder.resolve().name)
        drawn = files_in(Path(pages))
        for name in DRAWN:
            shutil.rmtree(folder / name, ignore_errors=True)
        for name in drawn:
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(Path(pages, name), folder / name)
    manifest = json.loads((folder / MANIFEST).read_bytes())
    kept = [name for name in manifest["files"] if name.partition("/")[0] not in DRAWN]
    _write(folder / MANIFEST, manifest | {"files": sorted({*kept, *drawn})})
    _write(folder / record.NAME, made | {"summary": saved.summary()})


def _write(file: Path, content: dict[str, object]) -> None:
    file.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    beside = sorted(file.parent for file in Path(__file__).parent.glob(f"*/{record.NAME}"))
    for finding in [Path(name) for name in sys.argv[1:]] or beside:
        redraw(finding)
        print(finding)
