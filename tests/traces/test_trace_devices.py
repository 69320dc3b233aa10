import pandas as pd

import workbench as wb
from tests import gpus, processes, tiny
from tests.traces import planted


def traces(model=None):
    model = model or tiny.fresh_model("llama")
    options = {"test": tiny.PAIRS[3:], "edges": ["a0.h1->m1", "input->logits"], "controls": 1, "steps": 1}
    atoms = wb.trace_atoms(model, planted.dictionary(), tiny.PAIRS[:3], n_atoms=3, batch_size=1, **options)
    gates = wb.trace_gates(model, tiny.PAIRS[:3], texts=planted.TEXTS, skip=2, n_gates=6, **options)
    return [atoms.table, atoms.parts, gates.table, gates.setting, gates.parts]


def assert_same(found, wanted):
    for ours, theirs in zip(found, wanted, strict=True):
        columns = [name for name in ours if not name.startswith("share")]
        pd.testing.assert_frame_equal(ours[columns], theirs[columns], atol=1e-4)


def test_three_processes_agree_with_one_though_one_has_no_test_pair():
    wanted = traces()
    for found in processes.run(traces, 3):
        assert_same(found, wanted)


def test_a_model_on_two_devices_agrees_with_one():
    with gpus.simulated() as seen:
        model = wb.load_model(tiny.hf_model("llama"), tokenizer=tiny.tokenizer(), device_map="balanced")
        assert len({block.device for block in model.anatomy.blocks}) == 2
        found = traces(model)
    # Once each for the decoder and the random directions, and never in a batch.
    assert sum(count for line, count in seen.waits.items() if ".across." in line) <= 2
    assert_same(found, traces())
