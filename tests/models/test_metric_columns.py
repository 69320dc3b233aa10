import pytest
import torch

import workbench as wb
from tests import tiny
from workbench.models.metrics import Metric
from workbench.models.pairs import encode_pairs

TABLE = """\
Prompt,corrupted,Correct Idx,incorrect,Word,weight,rank
The nurse said,The king said,23, he,nurse,0.5,1
The pilot said,The king said,47, she,pilot,n/a,2
"""


def asked(folder, name, rows=(0, 1)):
    """What a metric gets when it asks for this column."""
    (folder / "pairs.csv").write_text(TABLE)
    pairs, seen = wb.read_pairs(folder / "pairs.csv", group="word"), []

    def metric(logits, batch):
        seen.append(batch[name])
        return logits[:, 0]

    Metric(encode_pairs(tiny.model(), pairs), metric).from_logits(torch.zeros(len(rows), 1), rows)
    return seen[0]


def test_a_metric_can_ask_for_any_column_by_its_own_name(tmp_path):
    for name in ("correct_idx", "Correct Idx", "answer"):
        assert asked(tmp_path, name).tolist() == [23, 47]
    assert asked(tmp_path, "Prompt") == asked(tmp_path, "clean") == ["The nurse said", "The pilot said"]
    assert asked(tmp_path, "Word") == asked(tmp_path, "group") == ["nurse", "pilot"]
    assert asked(tmp_path, "incorrect") == [" he", " she"]
    with pytest.raises(wb.WorkbenchError, match="Did you mean 'correct_idx'"):
        asked(tmp_path, "corect_idx")


def test_a_missing_number_stops_only_the_metric_that_asks_for_it(tmp_path):
    assert asked(tmp_path, "rank").tolist() == [1, 2]
    assert asked(tmp_path, "weight", rows=[0]).tolist() == [0.5]
    with pytest.raises(wb.WorkbenchError, match="line 3: the metric's 'weight' is missing"):
        asked(tmp_path, "weight")
