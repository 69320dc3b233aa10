"""Texts whose class is set by one cue word among fillers."""

import numpy as np

CUES = {"care": "nurse", "air": "pilot", "land": "farmer"}
FILLERS = ["said", "that", "the", "book", "gave", "was", "kind", "because", "met", "to"]


def cued(count, classes=2, seed=0):
    rng, rows = np.random.default_rng(seed), []
    for number in range(count):
        label, words = list(CUES)[number % classes], rng.choice(FILLERS, 7).tolist()
        words.insert(at := rng.integers(8), CUES[label])
        rows.append(("The " + " ".join(words), label, "early" if at < 4 else "late"))
    return rows
