"""Tiny language models with dictionaries, and a plain way to edit them."""

import functools
from contextlib import contextmanager

import numpy as np
import torch
from sae_lens import SAE

import workbench as wb
from tests import tiny

SITE = "blocks.1.hook_resid_pre"


def sentences(count=120, seed=0):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(tiny.WORDS.split(), rng.integers(3, 14))) for _ in range(count)]


@functools.cache
def dictionary(family="gpt2", site=SITE, seed=0):
    return wb.train_sae(
        tiny.model(family), sentences(), site=site, latents=48, k=6, steps=30, batch_size=128, seed=seed
    )


def lens_sae(architecture="standard", kind=SAE, metadata=None, **config):
    config = {"architecture": architecture, "d_in": 32, "d_sae": 40} | config
    sae = kind.from_dict(config | {"metadata": {"hook_name": SITE} | (metadata or {})})
    generator = torch.Generator().manual_seed(0)
    for weight in sae.parameters():
        weight.data = 0.3 * torch.randn(weight.shape, generator=generator)
    return sae.requires_grad_(False)


@contextmanager
def plain_edit(hf_gpt2, edit):
    """Edit SITE of a plain transformers GPT-2, with none of our hooks."""
    with hf_gpt2.transformer.h[1].register_forward_pre_hook(lambda _, args: (edit(args[0]), *args[1:])):
        yield


def busiest(found, model, count=3):
    """The atoms that fire most on the clean prompts of tiny.PAIRS."""
    h = wb.cache(model, [pair[0] for pair in tiny.PAIRS], sites=[found.site])[found.site].flatten(1)
    return found.encode(h).sum(0).topk(count).indices.tolist()


def logit_difference(model, pair):
    answer, wrong = (model.tokenize(word)[0] for word in pair[2:])
    with torch.no_grad():
        logits = model([model.encode(pair[0])])[0, -1]
    return float(logits[answer] - logits[wrong])
