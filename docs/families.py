"""Write the table of families in models.md from what `wb.conformance` finds. Run it from the repository."""

import re
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import workbench as wb
from tests import tiny
from workbench.models.families import FAMILIES

PRETRAINED = {
    "gpt2": "openai-community/gpt2",
    "gpt_neox": "EleutherAI/pythia-70m",
    "llama": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
PARTICULAR = {
    "gpt2": "Learned positions",
    "gpt_neox": "Pythia; parallel or serial blocks",
    "llama": "Under LongRoPE, each prompt's length chooses its rotary table",
    "mistral": "Sliding windows",
    "qwen2": "Biases on queries, keys and values",
    "qwen3": "Norms on each head's query and key",
    "phi": "Parallel blocks with one norm",
    "opt": "Only the pre-norm layout, so not OPT-350m",
    "gemma": "Scaled embeddings",
    "gemma2": "Norms after each branch, soft caps",
    "gemma3_text": "Also the text part of `gemma3`",
    "olmo": "Clipped queries, keys and values",
    "olmo2": "Norms only after each branch, and across heads",
    "olmo3": "As `olmo2`, with windows",
    "phi3": "Fused projections",
    "mixtral": "Experts",
    "qwen3_moe": "Experts",
    "gpt_oss": "Experts, learned attention sinks; MXFP4 is unpacked",
    "mamba": "An example of a family that is not opened",
}


def row(family: str) -> str:
    sources = [tiny.hf_model(name) for name, (kind, _) in tiny.CONFIGS.items() if kind.model_type == family]
    found = [wb.conformance(source) for source in (*sources, *filter(None, [PRETRAINED.get(family)]))]
    if failed := [each.summary() for each in found if not each.passed]:
        raise SystemExit(f"{family}: {failed[0]}")
    worst = max(each.table.error.max() for each in found)
    weights = PRETRAINED.get(family, "random weights only")
    if family in PRETRAINED and found[-1].notes:
        weights += f". {' '.join(found[-1].notes)}"
    return f"| `{family}` | {PARTICULAR[family]} | {weights} | {worst:.0e} |\n"


if __name__ == "__main__":
    head = "| `model_type` | What is particular | Checked on | Largest error |\n| --- | --- | --- | --- |\n"
    page, table = Path(__file__).with_name("models.md"), head + "".join(map(row, [*FAMILIES, "mamba"]))
    page.write_text(re.sub(r"\| `model_type` \|.*\n(\|.*\n)+", lambda _: table, page.read_text()))
