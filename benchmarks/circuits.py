"""How faithful each method's circuits are, on pairs that it did not see.

    python benchmarks/circuits.py ioi --pairs gpt2.csv --corrupted corrupted_hard --keep SCRATCH
    python benchmarks/circuits.py greater-than --methods eap-ig learned --keep SCRATCH
    python benchmarks/circuits.py gender --methods eap-ig learned --keep SCRATCH
    python benchmarks/circuits.py random --methods eap --keep SCRATCH    # no download: random weights, pairs

Scores are kept in SCRATCH and reused, so that a timed fit and its evaluation can run separately.
"""

import argparse
import time
import warnings
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
from common import forward_seconds, random_pairs, random_plain

import workbench as wb
from workbench.edges.engine.patching import keeping, run_plans
from workbench.edges.engine.setup import batch_pairs, batches_of, encode
from workbench.edges.find import smallest_size
from workbench.models.backward import RULES, Backward, as_if
from workbench.models.points import ATTENDING
from workbench.options import PairOptions, PatchOptions

MODEL = "openai-community/gpt2"
METRICS = {"ioi": "logit-diff", "greater-than": "prob-diff", "gender": "log-odds", "random": "logit-diff"}
METHODS = {
    "random": {},
    "eap": {"method": "eap"},
    "eap-ig": {"method": "eap-ig"},
    "relp": {"method": "relp"},
    "gim": {"method": "relp"},  # under the rules of GIM
    "learned": {"method": "learned"},
    "maximise": {"method": "learned", "objective": "maximise"},
}
# GIM (arXiv 2505.17630) is measured here, and is no method of the package, since it leads on no measure.
GIM = Backward(
    lambda scores: as_if(scores.detach().softmax(-1), 2 * (scores / 2).softmax(-1)),
    shares=dict(RULES["relp"].shares) | dict(zip(ATTENDING, (0.25, 0.25, 0.5), strict=True)),
)
# The 26 heads of Wang et al. (2022).
IOI_HEADS = (
    "0.1 0.10 3.0 2.2 4.11 5.5 5.8 5.9 6.9 7.3 7.9 8.6 8.10 9.6 9.9 10.0 10.7 11.10 9.0 9.7 10.1 10.2 10.6 "
    "10.10 11.2 11.9"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=METRICS)
    parser.add_argument("--pairs", help="a file whose first 200 rows fit and whose next 200 test")
    parser.add_argument("--corrupted")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--keep", type=Path, required=True)
    parser.add_argument("--fit-only", action="store_true")
    parser.add_argument("--heads", action="store_true", help="also the smallest circuit, and its IOI heads")
    parser.add_argument("--swap", action="store_true", help="exchange the fitting and the test pairs")
    options = parser.parse_args()
    warnings.simplefilter("ignore", wb.WorkbenchWarning)
    model = wb.load_model(random_plain("gpt2") if options.task == "random" else MODEL)
    metric = METRICS[options.task]
    if options.task == "random":
        fit, test = random_pairs(48, 8).split()
    elif options.task == "gender":
        fit, test = wb.bias_pairs(model).split()
    else:
        pairs = (
            wb.read_pairs(options.pairs, corrupted=options.corrupted)
            if options.pairs
            else wb.task_pairs(model, options.task, n=400)
        )
        fit, test = pairs[:200], pairs[200:400]
    if options.swap:
        fit, test = test, fit
    for name in options.methods:
        folder = options.keep / f"{options.task}-{name}{'-swapped' * options.swap}"
        if not folder.exists():
            fitted(model, fit, metric, name).save(folder)
        if not options.fit_only:
            judge(model, fit, test, wb.load_result(folder), metric, name, full=options.heads)
    if not options.fit_only:
        suffix = "-swapped" * options.swap
        kept = {
            name: wb.load_result(options.keep / f"{options.task}-{name}{suffix}") for name in options.methods
        }
        against_exact(model, test, kept, metric)


def against_exact(model, test, kept: dict, metric: str) -> None:
    """Over the edges that are among any method's 50 strongest, so that no method chooses its own test."""
    leaders = sorted({edge for scores in kept.values() for edge in scores.top(50, prune=False)})
    exact = wb.attribute(model, test, method="exact", edges=leaders, metric=metric).to_frame()
    for name, scores in kept.items():
        both = exact.merge(scores.to_frame(), on="edge")
        pearson, ranks = (both.score_x.corr(both.score_y, method=kind) for kind in ("pearson", "spearman"))
        print(f"{name}: against exact patching of {len(both)} edges, r {pearson:.3f}, Spearman {ranks:.3f}")


def fitted(model, fit, metric: str, name: str):
    if name == "random":
        scores = wb.attribute(model, fit[:2], method="eap", metric=metric)
        return replace(scores, score=np.random.default_rng(0).normal(size=len(scores)))
    plain = random_plain("gpt2")  # its time does not depend on its weights
    unit = forward_seconds(plain, [model.encode(pair.clean) for pair in fit], repeats=1)
    del plain
    start, cpu = time.perf_counter(), time.process_time()
    with mock.patch.dict(RULES, {"relp": GIM} if name == "gim" else {}):
        scores = wb.attribute(model, fit, metric=metric, **METHODS[name])
    spent = time.perf_counter() - start
    print(
        f"{name}: fitted in {spent:.0f} s ({time.process_time() - cpu:.0f} s of CPU), {spent / unit:.1f} F",
        flush=True,
    )
    return scores


def judge(model, fit, test, scores, metric: str, name: str, full: bool) -> None:
    curve = wb.faithfulness_curve(model, test, scores, metric=metric, controls=0)
    print(f"{name}: CMD {curve.estimates['cmd']:.4f}, CPR {curve.estimates['cpr']:.2f}")
    columns = [
        "edges",
        "faithfulness",
        "faithfulness_low",
        "faithfulness_high",
        "kl",
        "kl_low",
        "kl_high",
        "left",
        "signed",
    ]
    print(curve.to_frame()[columns].round(3).to_string(), flush=True)
    if not full or name == "maximise":
        return
    patching = PatchOptions(encoding=PairOptions(bos=True))
    fitting = batches_of(encode(model, fit, patching.encoding), metric, patching, keep=True)
    size = smallest_size(fitting, scores.order(), 0.9)
    batches = batch_pairs(model, test, metric, patching)
    held_out = run_plans(batches, keeping(batches, [scores.top(size).edges]), "Evaluating").share(0)
    print(
        f"  smallest circuit at 0.9: top {size}, {len(scores.top(size))} after pruning, {held_out:.3f} held "
        "out"
    )
    heads = {f"a{head.replace('.', '.h')}" for head in IOI_HEADS.split()}
    found = {node for node in scores.top(324).nodes if node.startswith("a")}
    print(
        f"  top 324: {len(found & heads)} of 26 IOI heads among {len(found)}; missing",
        *sorted(heads - found),
        flush=True,
    )


if __name__ == "__main__":
    main()
