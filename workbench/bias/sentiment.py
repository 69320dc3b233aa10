"""The sentiment classifier behind M1 and M2 on the demographic task."""

from collections.abc import Sequence
from functools import lru_cache

import torch

from workbench.models.hub import load_pretrained
from workbench.progress import progress

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_BATCH = 128


class Sentiment:
    """Labels sentences 1 (positive) or -1 (negative), in batches, and each distinct sentence once."""

    def __init__(self, device: torch.device) -> None:
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        self._tokenizer = load_pretrained(AutoTokenizer, CLASSIFIER)
        self._model = load_pretrained(
            AutoModelForSequenceClassification, CLASSIFIER, use_safetensors=True
        ).to(device)
        self._known: dict[str, int] = {}

    @torch.no_grad()
    def __call__(self, sentences: Sequence[str]) -> list[int]:
        new = sorted(set(sentences) - self._known.keys(), key=lambda sentence: (len(sentence), sentence))
        positive = self._model.config.label2id["POSITIVE"]
        for start in progress(range(0, len(new), _BATCH), "Labelling sentiment", unit="batch"):
            batch = new[start : start + _BATCH]
            inputs = self._tokenizer(batch, padding=True, truncation=True, return_tensors="pt").to(
                self._model.device
            )
            logits = self._model(
                input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]
            ).logits
            self._known.update(
                zip(batch, torch.where(logits.argmax(-1) == positive, 1, -1).tolist(), strict=True)
            )
        return [self._known[sentence] for sentence in sentences]


@lru_cache(maxsize=1)
def sentiment(device: torch.device) -> Sentiment:
    return Sentiment(device)
