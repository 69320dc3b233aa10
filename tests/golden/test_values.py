"""What every public function gives on a tiny model, and what every saved kind holds.

These values only say that nothing has moved; other tests say that they are right. Where one is meant to
change, `python -m tests.golden.test_values` writes them all again, and the diff shows which did.
"""

import hashlib
import json
import tempfile
import warnings
from contextlib import chdir
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
import torch

import workbench as wb
from tests import tiny
from tests.analyses import ANALYSES, EDGES, FEW, PAIRS, TEXTS, dictionary, numbers, scores

pytestmark = pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")

FILE, FIXTURES = Path(__file__).with_name("values.json"), Path(__file__).parents[1] / "fixtures"
PROMPT, LINE = "The nurse said that", torch.linspace(-1, 1, 32)
# These give no numbers of their own, or need a real model or a folder of files, as their own tests have.
UNPINNED = {"Model", "Pairs", "Result", "WorkbenchError", "WorkbenchWarning", "alone", "check", "task_pairs"}


def under(edit, *arguments, **options):
    def call(model):
        with edit(model, *arguments, **options):
            return model(model.encode(PROMPT))[0, -1]

    return call


def lengths(texts):
    return [len(str(text)) for text in texts]


def piped(model):
    pipeline = wb.Pipeline()
    pipeline.step("scores", wb.attribute, model, PAIRS, method="eap")
    return pipeline.run(cache="steps")["scores"]


def exchanged(_):
    wb.write_mib("graph.json", scores())
    return wb.read_mib("graph.json", flip_signs=False)[0]


def trained_pinn(_):
    pinn = wb.train_pinn("convection-1", steps=2, width=4, depth=2, cache="pinns")
    return torch.cat([weight.flatten() for weight in pinn.network.parameters()])


def physsae(_):
    small = {"pinn_seeds": 1, "sae_seeds": 1, "pinn_steps": 2, "sae_steps": 2, "latents": 16, "width": 8}
    return wb.physsae("convection-1", cache="pinns", **small)


CALLS = ANALYSES | {
    "Circuit": under(lambda model: wb.Circuit.from_edges(model, EDGES[1:3]).applied(model, texts=TEXTS)),
    "Pipeline": piped,
    "add_direction": under(wb.add_direction, "m0", LINE, positions=-1),
    "bias_pairs": lambda m: [m.encode(pair.corrupted)[2] for pair in wb.bias_pairs(m, FEW)],
    "bias_task": lambda _: lengths(wb.bias_task("gender").words),
    "compare": lambda m: wb.compare(scores(), wb.attribute(m, PAIRS, method="eap")),
    "conformance": lambda m: wb.conformance(m).to_frame()[["limit", "passed"]].astype(float),
    "edit_atoms": under(lambda model: wb.edit_atoms(model, dictionary(), atoms=[1, 2], add=3.0)),
    "error_bounds": lambda _: wb.error_bounds(np.sin(np.arange(300.0) ** 2), window=40),
    "fine_tune": lambda m: wb.fine_tune(tiny.model("llama"), TEXTS, epochs=1, lr=1e-3)([0, 300, 301])[0, -1],
    "load_model": lambda _: torch.cat([tiny.model(name)([0, 300, 301])[0, -1] for name in tiny.RELEASED]),
    "load_result": lambda _: wb.load_result(scores().save("scores")),
    "load_sae": lambda _: wb.load_sae(FIXTURES / "sae-study-v1").directions,
    "load_transcoders": lambda _: wb.load_transcoders(FIXTURES / "transcoders-v1").weights[1]["W_dec"].copy(),
    "mean_ablate": under(wb.mean_ablate, "a0.h1", TEXTS),
    "open_store": lambda _: wb.open_store(FIXTURES / "store-v1").index(),
    "overlap": lambda m: wb.overlap({"one": scores(), "all": wb.attribute(m, PAIRS, method="eap")}, n=20),
    "patch": under(wb.patch, "m0", "The pilot said that"),
    "physsae": physsae,
    "project_out": under(wb.project_out, "blocks.0.hook_resid_mid", LINE),
    "read_corpus": lambda _: lengths(wb.read_corpus()),
    "read_mib": exchanged,
    "read_pairs": lambda _: lengths(
        p.clean for p in wb.read_pairs(FIXTURES.parents[1] / "data/agreement.csv")
    ),
    "read_recipe": lambda _: lengths(
        repr(wb.read_recipe(FIXTURES / "finding-v1" / "recipe.toml")).splitlines()
    ),
    "scan_gates": lambda m: wb.scan_gates({"tiny": m}, TEXTS, skip=2, edit_layers=[1], twin=False),
    "stability": lambda m: wb.stability(wb.attribute(m, PAIRS, method="eap", per_pair=True), n=10, draws=20),
    "train_pinn": trained_pinn,
    "write_mib": exchanged,
    "zero_ablate": under(wb.zero_ablate, "a1.h2"),
}


def gist(value):
    """For each column: its length, its gaps, and three sums, of which the last depends on the order."""
    found = {}
    for name, column in numbers(value).items():
        known = np.where(np.isfinite(column), column, 0)
        sums = known.sum(), np.abs(known).sum(), known @ np.linspace(0, 1, len(known))
        found[name] = [len(column), int((~np.isfinite(column)).sum()), *(float(f"{x:.6g}") for x in sums)]
    return found


@cache
def steady_model():
    """Rounded weights in float64, so that no count or ranking turns on how a processor rounds."""
    plain = tiny.hf_model()
    for weight in plain.parameters():
        weight.data = (weight.data * 256).round() / 256
    return wb.load_model(plain, tokenizer=tiny.tokenizer(), dtype="float64", device="cpu")


def called(name):
    return gist(CALLS[name](steady_model()))


def opened(name):
    result = wb.load_result(FIXTURES / name)
    return gist(result) if isinstance(result, wb.Result) else {}


def hashed(family):
    """Weights that are the same bits on every machine, which random normal ones are not."""
    plain = tiny.hf_model(family)
    for name, weight in plain.named_parameters():
        bits = np.frombuffer(hashlib.shake_128(name.encode()).digest(weight.numel()), np.int8)
        weight.data = torch.tensor(bits / 512, dtype=torch.float32).view_as(weight)
    return wb.load_model(plain, tokenizer=tiny.tokenizer(), device="cpu").identity["weights"]


SAVED = sorted(path.parent.relative_to(FIXTURES).as_posix() for path in FIXTURES.rglob("result.json"))
PINNED = {f"wb.{name}": partial(called, name) for name in sorted(CALLS)}
PINNED |= {f"saved {name}": partial(opened, name) for name in SAVED if "step-cache" not in name}
HASHED = ("gpt2", "neox", "llama")


def test_every_public_function_is_pinned():
    assert set(wb.__all__) - {name.split()[0] for name in CALLS} == UNPINNED


@pytest.mark.parametrize("name", PINNED)
def test_the_values_have_not_moved(name, tmp_path):
    with chdir(tmp_path):
        found, expected = PINNED[name](), json.loads(FILE.read_text())[name]
    assert found.keys() == expected.keys()
    assert any(sums[3] > 0 for sums in expected.values())
    for column, (rows, gaps, *sums) in expected.items():
        assert found[column][:2] == [rows, gaps], column
        assert found[column][2:] == pytest.approx(sums, abs=2e-3 * sums[1] + 1e-5 * rows), column


@pytest.mark.parametrize("family", HASHED)
def test_the_hash_that_saved_files_hold_has_not_moved(family):
    assert hashed(family) == json.loads(FILE.read_text())[f"hash {family}"]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    values = {f"hash {family}": hashed(family) for family in HASHED}
    for name, compute in PINNED.items():
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            values[name] = compute()
    FILE.write_text(
        "{\n" + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in values.items()) + "\n}\n"
    )
