import json
import shutil

import pytest

from tests import tiny

RECIPE = """\
# A comment that the author wants kept.
title = "A tiny circuit"
about = "First paragraph.\\n\\nSecond paragraph."

[steps.model]
run = "load_model"
source = "tiny-gpt2"

[steps.pairs]
run = "read_pairs"
source = "pairs.json"

[steps.halves]
run = "pairs.split"

[steps.scores]
run = "attribute"
pairs = "@halves.fit"
method = "eap"

[steps.circuit]
run = "scores.top"
n = 40

[steps.judged]
run = "evaluate"
pairs = "@halves.test"
mode = "keep"
"""


@pytest.fixture
def project(tmp_path, model_folder, monkeypatch):
    """The working folder of a user who has a model, pairs and `recipe.toml`."""
    shutil.copytree(model_folder, tmp_path / "tiny-gpt2")
    rows = [dict(zip(("clean", "corrupted", "answer", "wrong"), pair, strict=True)) for pair in tiny.PAIRS]
    (tmp_path / "pairs.json").write_text(json.dumps(rows))
    (tmp_path / "recipe.toml").write_text(RECIPE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("WORKBENCH_CACHE", raising=False)
    return tmp_path


@pytest.fixture
def edit(project):
    def replace(old, new, name="recipe.toml"):
        text = (project / name).read_text()
        assert old in text
        (project / name).write_text(text.replace(old, new))

    return replace


def pytest_collection_modifyitems(items):
    """Five pairs are too few for an interval, which these tests do not need."""
    for item in items:
        if item.path.parent.name == "pipelines":
            item.add_marker(pytest.mark.filterwarnings("ignore:Replacing every edge"))
