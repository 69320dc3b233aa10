"""The table in docs/gate-study.md: four models on WikiText-2, beside the paper's Phi-2 figures.

python benchmarks/gates_wikitext.py wiki.test.raw tinyshakespeare.txt OUT [--images docs/images]
"""

import argparse
from pathlib import Path

import workbench as wb

MODELS = [
    "openai-community/gpt2",
    "distilbert/distilgpt2",
    "EleutherAI/pythia-70m",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
]
WORDS = 100


def articles(path: Path, count: int) -> list[str]:
    """The start of each article's first long paragraph. Paragraphs of one article are not independent."""
    found: list[str] = []
    wanted = False
    for line in path.read_text(encoding="utf-8").splitlines():
        words = line.split()
        if words[:1] == ["="] and words[1:2] != ["="]:
            wanted = True
        elif wanted and len(words) >= WORDS:
            found.append(" ".join(words[:WORDS]))
            wanted = False
    return found[:count]


def excerpts(path: Path, count: int) -> list[str]:
    """Evenly spaced runs of 16 lines."""
    lines = path.read_text(encoding="utf-8").splitlines()
    step = len(lines) // count
    return ["\n".join(lines[number * step : number * step + 16]).strip() for number in range(count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("wikitext", "other", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--documents", type=int, default=60)
    parser.add_argument("--sample-tokens", type=int, default=2560)
    parser.add_argument("--model", action="append")
    parser.add_argument("--drop-outliers", action="store_true")
    parser.add_argument("--images", type=Path)
    arguments = parser.parse_args()
    scan = wb.scan_gates(
        arguments.model or MODELS,
        articles(arguments.wikitext, arguments.documents),
        against=excerpts(arguments.other, arguments.documents // 2),
        drop_outliers=arguments.drop_outliers,
        sample_tokens=arguments.sample_tokens,
    )
    scan.save(arguments.out)
    print(scan.summary())
    print(scan.to_frame().set_index("model").T.to_string())
    if arguments.images:
        scan.plot().savefig(arguments.images / "gates-models.png", dpi=100)
        first = next(iter(scan.results.values()))
        first.plot("edits").savefig(arguments.images / "gates-edits.png", dpi=100)


if __name__ == "__main__":
    main()
