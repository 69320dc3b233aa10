"""How faithful each method's circuit of features is, on held-out pairs of subject-verb agreement.

python benchmarks/feature_circuits.py simple_train.json            # 100 neurons
python benchmarks/feature_circuits.py simple_train.json --text wiki.test.raw --nodes 10

The pairs are those of Marks et al. (2025), split so that no noun is in both halves: their test file has only
prompts of their training file. With --text, the features are the atoms of a dictionary that is
trained on it, and each method's scores are also set against the exact effects of the leading nodes.
"""

import argparse
import time
import warnings

import numpy as np

import workbench as wb
from workbench.edges.engine.setup import batch_pairs
from workbench.features.patching import removing, run_plans
from workbench.features.sites import sites_of
from workbench.options import PatchOptions

COLUMNS = {
    "clean": "clean_prefix",
    "corrupted": "patch_prefix",
    "answer": "clean_answer",
    "wrong": "patch_answer",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pairs")
    parser.add_argument("--text")
    parser.add_argument("--nodes", type=int, default=100)
    parser.add_argument("--methods", nargs="+")
    options = parser.parse_args()
    warnings.simplefilter("ignore", wb.WorkbenchWarning)
    model, dictionaries = wb.load_model("openai-community/gpt2"), []
    fit, test = wb.read_pairs(options.pairs, **COLUMNS).split()
    if options.text:
        training = {"latents": 3072, "steps": 500, "context": 128, "max_tokens": 100_000}
        dictionaries = [wb.train_sae(model, options.text, site="blocks.4.hook_resid_pre", **training)]
    found = {}
    for method in options.methods or [
        "eap",
        "eap-ig",
        "relp",
        *["ig", "guided-ig"] * len(dictionaries),
    ]:
        start = time.process_time()
        circuit = found[method] = wb.find_feature_circuit(
            model, fit, test=test, dictionaries=dictionaries, n_nodes=options.nodes, method=method
        )
        figures = (
            f"{name} {circuit.estimates[name]:.3f}" for name in ("kept", "matched kept", "removed", "covered")
        )
        print(f"{method}: {', '.join(figures)}; {time.process_time() - start:.0f} s of CPU", flush=True)
    print(f"on {circuit.provenance['options']['pairs']} held-out pairs", *circuit.notes)
    if dictionaries:
        against_exact(model, fit, dictionaries, found)


def against_exact(model, fit, dictionaries, found: dict) -> None:
    sites, batches = (
        sites_of(model, dictionaries, None),
        batch_pairs(model, fit, "logit-diff", PatchOptions()),
    )
    for method, circuit in found.items():
        nodes = 1 + circuit.nodes["feature"].to_numpy() % len(sites[1])
        runs = run_plans(batches, sites, [removing(sites, node[None]) for node in nodes], "Patching")
        exact = (runs.clean[:, None] - runs.values).mean(0)
        error = np.abs(circuit.nodes["score"] - exact).sum() / np.abs(exact).sum()
        print(f"{method}: its scores are off their exact effects by {error:.0%}")


if __name__ == "__main__":
    main()
