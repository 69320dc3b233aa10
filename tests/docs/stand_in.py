"""What makes the smoke test quick: a tiny random GPT-2 in place of every hub model, and smaller jobs.

The models are saved in folders named like the hub's, such as `openai-community/gpt2`. A folder wins over a
hub name, so examples, commands and recipes load them with no change.
"""

import functools
import itertools
import re
from pathlib import Path

import torch
import transformers as hf
from matplotlib.figure import Figure
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

import workbench as wb
from tests.docs.pages import NOTEBOOKS, PAGES, ROOT, blocks, code_cells
from workbench.bias import tasks as bias_tasks
from workbench.bias.measure import CLASSIFIER
from workbench.edges import tasks
from workbench.inputs import corpus

NAMES = (
    "openai-community/gpt2",
    "distilbert/distilgpt2",
    "EleutherAI/pythia-70m",
    "HuggingFaceTB/SmolLM2-135M",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
)
_LAYER_NAMES = re.compile(
    r"blocks\.\[?[\d,-]+|\b[am]\d+(?=\.h\d|->)|->[am]\d+|layers? ?= ?\[?[\d, ]+|layer[= ]\d+"
)

# The most that each option may be. It is also the default, unless `_ONLY_IF_GIVEN` has it.
LIMITS = {
    "attribute": {"steps": 3},
    "causal_graph": {"draws": 5},
    "physsae": {"pinn_seeds": 1, "sae_seeds": 1, "pinn_steps": 3, "sae_steps": 5, "latents": 16, "width": 8},
    "repair_bias": {"keep": 0, "max_kl": 100.0, "steps": 3},  # no edit of a random model is safe
    "study_sae": {"steps": 20, "batch_size": 128, "latents": 128},
    "task_pairs": {"n": 16},
    "train_pinn": {"steps": 3, "width": 8},
    "train_sae": {"steps": 20, "batch_size": 128, "latents": 128},
    "train_transcoders": {"steps": 5, "batch_size": 128, "latents": 64, "test_tokens": 64},
}
_ONLY_IF_GIVEN = {("attribute", "steps"), ("repair_bias", "steps")}
_WORDS, _DOCUMENTS, _CHARACTERS = 24, 24, 200


def layers_for(code):
    """Three layers, or as many as the sites, nodes and layers that the code names need."""
    named = re.findall(r"\d+", " ".join(_LAYER_NAMES.findall(code)))
    return min(12, max([2, *map(int, named)]) + 1)


@functools.cache
def tokenizer():
    """Byte-level BPE in which the words of the tasks and examples are one token, and 1742 is 17 and 42."""
    files = [
        *ROOT.glob("workbench/bias/words/*.txt"),
        *ROOT.glob("data/*.*"),
        tasks.__file__,
        bias_tasks.__file__,
    ]
    texts = [Path(file).read_text(encoding="utf-8") for file in files]
    texts += [block.code for page in PAGES for block in blocks(page)]
    texts += [cell.source for path in NOTEBOOKS for cell in code_cells(path)]
    words = {*re.findall(r"[A-Za-z]+", " ".join(texts)), *(f"{number:02}" for number in range(100))}
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(r" ?\d\d"), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False),
        ]
    )
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=100_000,
        special_tokens=["<|endoftext|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([*(f" {word}" for word in sorted(words)), *filter(str.isdigit, words)], trainer)
    end = "<|endoftext|>"
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, bos_token=end, eos_token=end, pad_token=end)


def save_models(folder, layers):
    """Fill `folder` with a model under each name, and with the sentiment classifier."""
    size = {"vocab_size": len(tokenizer()), "bos_token_id": 0, "eos_token_id": 0}
    config = hf.GPT2Config(n_layer=layers, n_head=12, n_embd=48, initializer_range=0.2, **size)
    labels = {"label2id": {"NEGATIVE": 0, "POSITIVE": 1}, "id2label": {0: "NEGATIVE", 1: "POSITIVE"}}
    small = hf.DistilBertConfig(
        dim=8, hidden_dim=8, n_heads=1, n_layers=1, initializer_range=1.0, **size | labels
    )
    with torch.random.fork_rng(devices=[]):
        for seed, name in enumerate([*NAMES, CLASSIFIER]):
            torch.manual_seed(seed)
            model = (
                hf.GPT2LMHeadModel(config) if name in NAMES else hf.DistilBertForSequenceClassification(small)
            )
            if name in NAMES:  # a bias is refused where its words are far less likely than the rest
                pronouns = [tokenizer().encode(word)[0] for word in (" he", " she", " his", " her")]
                model.transformer.wte.weight.data[pronouns, 0] = 1
                model.transformer.ln_f.weight.data[0], model.transformer.ln_f.bias.data[0] = 0, 4
            model.save_pretrained(folder / name)
            tokenizer().save_pretrained(folder / name)


def reduce_sizes(monkeypatch):
    """Cap the options in LIMITS, shorten the built-in text and word lists, and paint no figure."""
    for name, limits in LIMITS.items():
        monkeypatch.setitem(vars(wb), name, _limited(getattr(wb, name), limits))
    whole_list, whole_file, paint = bias_tasks.word_list, corpus.file_cells, Figure.savefig

    def words(name):
        return whole_list(name)[: _WORDS if name in ("professions", "nationalities") else None]

    def cells(path, *arguments):
        found = whole_file(path, *arguments)
        if path.name != "builtin_text.txt":
            return found
        return (cell[:_CHARACTERS] for cell in itertools.islice(found, _DOCUMENTS))

    monkeypatch.setattr(bias_tasks, "word_list", words)
    monkeypatch.setattr(corpus, "file_cells", cells)
    # Each figure is still built. Painting them, which their own tests do, would take most of the time.
    monkeypatch.setattr(Figure, "savefig", lambda _, *place, **how: paint(Figure((1, 1)), *place, **how))


def _limited(function, limits):
    @functools.wraps(function)
    def limited(*arguments, **options):
        trained = options.get("dictionary") is not None  # so options for training would be refused
        for option, limit in () if trained else limits.items():
            given = options.get(option)
            if isinstance(given, int):
                options[option] = min(given, limit)
            elif given is None and (function.__name__, option) not in _ONLY_IF_GIVEN:
                options[option] = limit
        return function(*arguments, **options)

    return limited
