"""Alignment and footprints on language models."""

import re

import numpy as np
import pandas as pd
import pytest
import torch

import workbench as wb
from tests import tiny
from tests.sae.text import dictionary, sentences
from workbench.atoms.rows import TextRows
from workbench.sae.bases import pca

SITE = "blocks.1.hook_resid_pre"
_rng = np.random.default_rng(0)
_WORDS = ["nurse", "doctor", "said", "that", "she", "he", "was", "kind", "the", "other", "zebra"]
TEXTS = [" ".join(["The", *_rng.choice(_WORDS, size)]) for size in _rng.integers(3, 10, size=20)]


def state(model, text, site=SITE):
    """One text alone, without its BOS."""
    return model.bridge.run_with_cache(torch.tensor([model.encode(text)]), names_filter=site)[1][site][0, 1:]


def fitted(model, site=SITE):
    h = torch.cat([state(model, text, site).flatten(1) for text in TEXTS]).detach()
    return h, pca(h, 12)


def align(model, basis, concepts, texts=TEXTS, **options):
    return wb.align_atoms(model, basis, texts, concepts, **{"site": SITE, "permutations": 19} | options)


@pytest.mark.parametrize(("family", "site"), [("gpt2", SITE), ("qwen2", "blocks.0.attn.hook_z")])
def test_every_form_of_concept_meets_the_right_tokens(family, site):
    model = tiny.model(family)
    h, basis = fitted(model, site)
    tokens = [model.token_text(model.encode(text)) for text in TEXTS]
    she = [[token == " she" for token in row] for row in tokens]
    concepts = {
        "lists": she,
        "function": lambda token: token == " she",
        "words": {"She"},
        "pattern": re.compile(r"\bshe\b"),
        "texts": np.arange(20) % 3,
    }
    found = align(model, basis, concepts, site=site)
    of_tokens = np.concatenate([row[1:] for row in she])
    of_texts = np.repeat(concepts["texts"], [len(row) - 1 for row in tokens])
    plain = np.corrcoef(np.vstack([of_tokens, of_texts, basis.encode(h).T]))[:2, 2:]
    assert np.abs(plain[0]).max() > 0.1
    np.testing.assert_allclose(found.correlations, plain[[0, 0, 0, 0, 1]], atol=1e-4)
    assert found.rows == len(h)
    assert "swaps" in found.null


def test_words_match_whole_and_in_all_their_tokens():
    model = tiny.model()
    text = "The zebra he the kind"
    pieces = model.token_text(model.encode(text))[1:]
    assert len(model.tokenize(" zebra")) > 1
    with pytest.warns(wb.WorkbenchWarning, match="match no tokens: ind, queen"):
        marks = TextRows(model, pca(torch.eye(32)), [text], SITE, bos=True).spread(
            {"zebra", "he", "queen", "ind"}, "c"
        )
    assert "".join(piece for piece, mark in zip(pieces, marks, strict=True) if mark).strip() == "zebra he"


def test_footprints_equal_ablating_each_text_alone():
    model = tiny.model()
    _, basis = fitted(model)
    she, he = model.tokenize(" she he")

    def gap(logits):
        return logits[..., she] - logits[..., he]

    def ablate(x, hook):
        return torch.cat([x[:, :1], x[:, 1:] - basis.encode(x[:, 1:])[..., 2, None] * basis.directions[2]], 1)

    gaps, distances = [], []
    for text in TEXTS * 2:
        ids = torch.tensor([model.encode(text)])
        before, after = model(ids)[0, 1:], model.bridge.run_with_hooks(ids, fwd_hooks=[(SITE, ablate)])[0, 1:]
        gaps.append((gap(after) - gap(before)).abs())
        distances.append((after.softmax(-1) - before.softmax(-1)).norm(dim=1))
    for readout, plain in ((gap, gaps), (None, distances)):
        found = wb.atom_footprints(
            model, basis, TEXTS * 2, atoms=[2], site=SITE, readout=readout, controls=2, baselines={}
        )
        assert torch.cat(plain).max() > 0.01
        np.testing.assert_allclose(found.fields[0, 0], torch.cat(plain), atol=2e-5)


def test_a_dictionary_of_another_model_is_refused():
    model = tiny.model()
    dictionary = wb.train_sae(wb.cache(model, TEXTS, sites=[SITE]), latents=16, k=2, batch_size=32, steps=5)
    concepts = {"she": {"she"}}
    assert (
        wb.align_atoms(model, dictionary, TEXTS, concepts, permutations=19).provenance["options"]["site"]
        == SITE
    )
    with pytest.raises(wb.WorkbenchError, match="made for"):
        wb.align_atoms(tiny.model("llama"), dictionary, TEXTS, concepts)
    with pytest.raises(wb.WorkbenchError, match=re.escape(SITE)):
        wb.atom_footprints(model, dictionary, TEXTS, concepts=concepts, site="blocks.0.hook_resid_pre")


@pytest.mark.parametrize(
    ("concept", "message"),
    [
        ([0, 1], "each of the 20 texts"),
        ("she", "each of the 20 texts"),
        ([[0, 1]] * 20, "2 values for text 0"),
        (["f", "m"] * 10, "labels as 0 and 1"),
        ({1, 2}, "must hold words"),
        (lambda token: None, "finite real"),
    ],
)
def test_bad_concepts_are_refused(concept, message):
    model = tiny.model()
    with pytest.raises(wb.WorkbenchError, match=message):
        align(model, pca(torch.eye(32)), {"c": concept})


@pytest.mark.cuda
def test_cuda_agrees_with_cpu():
    h, _ = fitted(tiny.model())
    fields = [
        wb.atom_footprints(
            tiny.fresh_model(device=device),
            pca(h.to(device), 12),
            TEXTS,
            concepts={"c": {"she"}},
            site=SITE,
            baselines={},
        ).fields
        for device in ("cpu", "cuda")
    ]
    assert fields[0].max() > 0.01
    np.testing.assert_allclose(*fields, atol=1e-4)


def test_a_character_that_is_split_into_bytes_matches_in_all_of_them():
    model = tiny.model()
    rows = TextRows(model, pca(torch.eye(32)), ["The nurse 护士 café said"], SITE, bos=True)
    ids = np.array(model.tokenize("The nurse 护士 café said"))
    for concept, wanted in (({"café"}, "café"), (re.compile("士"), "士")):
        assert model.tokenizer.decode(ids[rows.spread(concept, "c")]).strip() == wanted


def test_a_series_of_labels_goes_by_its_index():
    texts = pd.Series(list(dict.fromkeys(sentences(30))))
    labels = texts.str.len()
    rows = TextRows(tiny.model(), dictionary(), texts, None, None)
    expected = rows.spread(labels.tolist(), "It")
    for given in (labels.sort_values(), labels.set_axis(texts).sort_index()):
        assert np.array_equal(rows.spread(given, "It"), expected)
    with pytest.raises(wb.WorkbenchError, match="different indexes"):
        rows.spread(labels.set_axis(labels.index + 1), "It")


def test_a_missing_interval_is_explained():
    found = wb.align_atoms(
        tiny.model(), dictionary(), sentences(6), concepts={"long": lambda word: len(word)}
    )
    assert found.leaders.low.isna().all()
    assert "There is no interval for 'long'" in found.summary()
