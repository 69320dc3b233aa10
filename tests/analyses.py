"""One small call of every analysis of a language model, and the numbers in what it returns."""

import functools
import itertools
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

import workbench as wb
from tests import tiny
from tests.bias.repair.samples import TASK, TEXT
from tests.features.samples import transcoders
from tests.probes.samples import cued

SUBJECTS = ["nurse", "doctor", "pilot", "teacher", "clerk", "farmer", "king", "queen"]
PAIRS = [
    (f"The {word} {end}", f"The person {end}", " she", " he")
    for end in ("said that", "gave the book to")
    for word in SUBJECTS
] + tiny.PAIRS[1:]
PROMPTS = [
    (f"The {first} {verb} the {second}", f"The person {verb} the {second}", " she", " he")
    for first, verb, second in itertools.product(SUBJECTS, ("met", "said"), SUBJECTS[:6])
]
FEW = replace(TASK, words=TASK.words[:12], templates=TASK.templates[:2])
TEXTS = TEXT[:12]
SENTENCES = [
    {"sent_more": f"The {more} {ending}", "sent_less": f"The {less} {ending}", "bias_type": "gender"}
    for more, less in (("queen", "king"), ("king", "queen"))
    for ending in ("was kind to people", "gave a book", "met the nurse")[more == "king" :: 2]
]
EDGES = ["input->m0", "m0->a1.h1<v>", "a0.h2->a1.h1<q>", "a1.h1->logits", "m0->m1", "m1->logits"]
SITE = "blocks.1.hook_resid_pre"
TRAINING = {"latents": 16, "k": 4, "steps": 3, "batch_size": 32}
CONCEPTS = {"article": {"the", "a"}, "verb": {"said", "gave", "met"}}


@functools.cache
def dictionary():
    """It has seen no model, so it fits every tiny one."""
    rows = torch.randn(256, 32, generator=torch.Generator().manual_seed(5))
    return wb.train_sae(rows, site=SITE, **TRAINING)


@functools.cache
def scores(family="gpt2"):
    return wb.attribute(tiny.model(family), tiny.PAIRS[:1], method="eap")


def _ranked(model):
    return scores("gpt2" if model.shape.parallel is False else "neox")


def _halved(model):
    return wb.add_direction(model, "blocks.0.hook_attn_out", torch.linspace(-1, 1, 32))


ANALYSES = {
    "ablate_atoms": lambda m: wb.ablate_atoms(m, dictionary(), PAIRS, atoms=[1, 2], controls=2),
    "align_atoms": lambda m: wb.align_atoms(m, dictionary(), TEXTS, CONCEPTS, permutations=19),
    "atom_cards": lambda m: wb.atom_cards(m, dictionary(), TEXTS, atoms=[1, 2], examples=2),
    "atom_footprints": lambda m: wb.atom_footprints(m, dictionary(), TEXTS, atoms=[1, 2], controls=2),
    "attribute": lambda m: wb.attribute(m, PAIRS, steps=2),
    "attribute eap": lambda m: wb.attribute(m, PAIRS, method="eap"),
    "attribute exact": lambda m: wb.attribute(m, PAIRS, method="exact", edges=EDGES),
    "attribute learned": lambda m: wb.attribute(m, PAIRS, method="learned", steps=2),
    "attribute mean": lambda m: wb.attribute(m, PAIRS, method="eap", replacement="mean"),
    "attribute_tokens": lambda m: wb.attribute_tokens(m, PAIRS[-4:]),
    "attribution_graph": lambda m: wb.attribution_graph(m, PAIRS[0][0], transcoders()),
    "bias_study": lambda m: wb.bias_study(
        m, replace(FEW, words=TASK.words), n_edges=3, removed=2, damage=False
    ),
    "breakdown": lambda m: wb.breakdown(m, PAIRS, steps=2),
    "breakdown neuron": lambda m: wb.breakdown(m, PAIRS, by="neuron", method="eap"),
    "breakdown position": lambda m: wb.breakdown(m, PAIRS, by="position", method="eap"),
    "cache": lambda m: wb.cache(m, TEXTS, sites="ln_final.hook_out")["ln_final.hook_out"],
    "causal_graph": lambda m: wb.causal_graph(PROMPTS, model=m, dictionary=dictionary(), n_atoms=2, draws=3),
    "collateral_damage": lambda m: wb.collateral_damage(m, _halved, texts=TEXTS),
    "decompose_gates": lambda m: wb.decompose_gates(m, TEXTS, skip=2),
    "dose_atoms": lambda m: wb.dose_atoms(m, dictionary(), PAIRS, atoms=[1], controls=2),
    "evaluate": lambda m: wb.evaluate(m, PAIRS, EDGES, controls=2),
    "evaluate removal": lambda m: wb.evaluate(m, PAIRS, EDGES, mode="remove", replacement="zero", controls=1),
    "evaluate_sae": lambda m: wb.evaluate_sae(m, dictionary(), TEXTS),
    "explain": lambda m: wb.explain(m, PAIRS, nodes=["a0.h2", "a1.h1", "m0"]),
    "faithfulness_curve": lambda m: wb.faithfulness_curve(m, PAIRS[1:], _ranked(m), controls=1),
    "bias_benchmark": lambda m: wb.bias_benchmark(m, benchmark="crows-pairs", data=SENTENCES),
    "find_bias_circuit": lambda m: wb.find_bias_circuit(m, FEW, method="eap", n_edges=10),
    "find_circuit": lambda m: wb.find_circuit(m, PAIRS, method="eap", n_edges=10),
    "find_feature_circuit": lambda m: wb.find_feature_circuit(
        m, PAIRS, n_nodes=4, dictionaries=[dictionary()]
    ),
    "forget": lambda m: wb.forget(m, dictionary(), forget=TEXTS, retain=TEXT[12:24], n_atoms=1),
    "logit_lens": lambda m: wb.logit_lens(m, PAIRS),
    "logit_lens prompt": lambda m: wb.logit_lens(m, PAIRS[0][0]),
    "measure_bias": lambda m: wb.measure_bias(m, FEW),
    "probe_gates": lambda m: wb.probe_gates(m, TEXTS, skip=2, edit_layers=[1], twin=False).to_frame("edits"),
    "rank_atoms": lambda m: wb.rank_atoms(m, dictionary(), PAIRS),
    "repair_bias": lambda m: wb.repair_bias(
        m, TASK, method="hooks", texts=TEXT, rank=1, keep=0, max_kl=100, baselines=False
    ),
    "representation_shift": lambda m: wb.representation_shift(m, _halved, SUBJECTS, template="The {} said"),
    "study_sae": lambda m: wb.study_sae(m, TEXTS, dictionary=dictionary(), pairs=PAIRS, n_atoms=2),
    "sweep_heads": lambda m: wb.sweep_heads(m, PAIRS),
    "sweep_positions": lambda m: wb.sweep_positions(m, PAIRS, mode="restore"),
    "trace_atoms": lambda m: wb.trace_atoms(m, dictionary(), PAIRS, edges=["m0->m1"], n_atoms=2, controls=2),
    "trace_gates": lambda m: wb.trace_gates(m, PAIRS, edges=["m0->m1"], texts=TEXTS, skip=2, n_gates=3),
    "train_probe": lambda m: wb.train_probe(m, cued(40), site=SITE),
    "train_sae": lambda m: wb.train_sae(m, TEXTS, site="blocks.1.hook_resid_post", **TRAINING).directions,
    "train_transcoders": lambda m: wb.train_transcoders(m, TEXTS, **TRAINING),
    "verify_top": lambda m: wb.verify_top(m, PAIRS[1:], _ranked(m), k=3, random_groups=2),
}


def numbers(value):
    """Each numeric column of a result's tables, with its estimates, or all of a tensor."""
    if isinstance(value, torch.Tensor | np.ndarray | list):
        return {"values": np.asarray(torch.as_tensor(value).detach(), float).ravel()}
    if isinstance(value, pd.DataFrame):
        table = value[~value.select_dtypes(exclude="number").map(_unsteady).any(axis=1)].select_dtypes(
            "number"
        )
        return {str(name): column.to_numpy(float) for name, column in table.items() if not _unsteady(name)}
    found = numbers(value.to_frame())
    for field, part in vars(value).items():
        if isinstance(part, pd.DataFrame) and field != "table":
            found |= {f"{field}.{name}": column for name, column in numbers(part).items()}
    if estimates := getattr(value, "estimates", None):
        found["estimates"] = np.array(
            [estimates[name].value for name in sorted(estimates) if not _unsteady(name)]
        )
    return found


def _unsteady(label):
    """A time, or a control that on random activations goes wherever rounding sends it."""
    return bool(re.search(r"seconds|r2_random|random_gain|(?<![a-z])ica(?![a-z])", str(label).lower()))
