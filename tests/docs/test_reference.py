import re
import runpy

import workbench as wb
from tests.docs.pages import ROOT
from workbench.cli.app import COMMANDS


def test_reference_is_current_and_complete():
    script = runpy.run_path(str(ROOT / "docs/api.py"))
    text = script["render"]()
    headings = set(re.findall(r"^### (?:wb\.|workbench )?([\w-]+)$", text, re.MULTILINE))
    assert {*wb.__all__, *COMMANDS, "EdgeScores", "Store", "Estimate"} <= headings
    assert script["PAGE"].read_text(encoding="utf-8") == text, "Run `python docs/api.py`."
