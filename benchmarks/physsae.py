"""The figures of docs/pinn.md, and how often an unrelated concept passes the test of alignment.

python benchmarks/physsae.py study --cache pinns --out physsae --images docs/images
python benchmarks/physsae.py table physsae
python benchmarks/physsae.py nulls
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from scipy.ndimage import gaussian_filter

import workbench as wb
from workbench.base.files import check_target
from workbench.results.intervals import Estimate
from workbench.sae.bases import Components


def markdown(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print()


def print_tables(study):
    def interval(row, name, spec):
        return format(Estimate(row[name], row[f"{name}_low"], row[f"{name}_high"]), spec)

    markdown(
        ["Family", "Relative L2 error of each seed", "Converged", "CPU seconds a PINN"],
        [
            [
                family,
                ", ".join(f"{error:.2%}" for error in pinns["error"]),
                f"{pinns['converged'].sum()} of {len(pinns)}",
                f"{pinns['seconds'].mean():.0f}",
            ]
            for family, pinns in study.pinns.groupby("family", sort=False)
        ],
    )
    rows = study.to_frame().to_dict("records")
    markdown(
        [
            "Family",
            "Layer",
            "Max r",
            "Mean r",
            "Null",
            "Beat it",
            "Pair gain",
            "Random pair",
            "Random partner",
        ],
        [
            [
                *(row["family"], row["layer"], interval(row, "max_r", ".2f")),
                *(f"{row['mean_r']:.2f}", f"{row['null']:.2f}", f"{row['significant']:.0%}"),
                *(interval(row, "gain", ".2f"), f"{row['random_gain']:.3f}", f"{row['partner_gain']:.3f}"),
            ]
            for row in rows
        ],
    )
    markdown(
        ["Family", "Layer", "ESF80", "PCA / atom", "ICA / atom", "Advantage over matched atoms"],
        [
            [
                *(row["family"], row["layer"], f"{row['esf80']:.3f}"),
                *(interval(row, name, ".1f") for name in ("pca_ratio", "ica_ratio")),
                interval(row, "advantage", "+.3f"),
            ]
            for row in rows
        ],
    )
    quality = study.dictionaries.groupby("family", sort=False)[
        ["variance_explained", "l0", "dead", "seed_match"]
    ]
    print(quality.mean().round(4), end="\n\n")
    winners = study.by_concept().query("significant > 0.5").groupby("family", sort=False)["concept"]
    print("Concepts that beat the null in most runs:", winners.agg(", ".join).to_dict())
    runs = study.runs
    signed = runs[["r_chosen", "r_all", "r"]].mul(np.sign(runs["r_chosen"]), axis=0)
    print("Mean r on the choosing half, on all points and held out:", signed.mean().round(2).tolist())
    print(
        f"Largest |r| of any run: {runs['r'].abs().max():.3f} held out, {runs['r_all'].abs().max():.3f} on "
        "all points"
    )
    print(f"Mean |ESF80 - ESF80 of the activation|: {(runs['esf80'] - runs['own_esf80']).abs().mean():.4f}")
    print(
        f"CPU seconds: PINNs {study.pinns['seconds'].sum():.0f}, SAEs "
        f"{study.dictionaries['seconds'].sum():.0f}"
    )


def run_study(arguments):
    if arguments.out:
        check_target(arguments.out)
    options = ("pinn_seeds", "sae_seeds", "layers", "sparsity", "sae_lr", "optimizer", "cache")
    given = {name: getattr(arguments, name) for name in options if getattr(arguments, name) is not None}
    study = wb.physsae(arguments.families, **given)
    if arguments.out:
        study.save(arguments.out)
    return study


def draw(study, folder):
    folder.mkdir(parents=True, exist_ok=True)
    study.plot().savefig(folder / "physsae-summary.png", dpi=100)
    family = "burgers" if "burgers" in set(study.pinns["family"]) else None
    study.plot_fields(family).savefig(folder / "physsae-fields.png", dpi=90)


def false_alarms(trials=20, concepts=25, atoms=64, side=24):
    """How often p <= 0.05 for independent atoms and concepts that are smooth or tied to documents."""
    rng = np.random.default_rng(0)
    network = torch.nn.Sequential(torch.nn.ReLU())
    basis = Components(torch.zeros(atoms), torch.eye(atoms), torch.eye(atoms))
    documents = np.repeat(np.arange(40), rng.integers(5, 40, size=40))

    def smooth(count, length):
        edge = 3 * length
        noise = rng.normal(size=(count, side + 2 * edge, side + 2 * edge))
        fields = gaussian_filter(noise, (0, length, length))[:, edge:-edge, edge:-edge].reshape(count, -1)
        return fields - fields.mean(1, keepdims=True)

    def topical(count):
        runs = gaussian_filter(rng.normal(size=(count, len(documents))), (0, 2))
        return rng.normal(size=(count, 40))[:, documents] + 2 * runs

    cases = {
        "24 x 24 grid, smooth over 2 cells": (lambda count: smooth(count, 2), {"grid": (side, side)}),
        "24 x 24 grid, smooth over 8 cells": (lambda count: smooth(count, 8), {"grid": (side, side)}),
        "40 documents of 5 to 39 rows, with topics and runs": (topical, {"groups": documents}),
    }
    rows = []
    for name, (sample, structure) in cases.items():
        alarms = {"shuffle": [], None: []}
        for trial in range(trials):
            h, named = torch.tensor(sample(atoms).T).float(), dict(enumerate(sample(concepts)))
            for null, found in alarms.items():
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", wb.WorkbenchWarning)
                    options = {"site": "0", "null": null, "permutations": 99, "top": atoms, "seed": trial}
                    table = wb.align_atoms(network, basis, h, named, **options, **structure).to_frame()
                found += list(table.groupby("concept")["p"].min() <= 0.05)
        rows.append([name, *(f"{np.mean(found):.1%}" for found in alarms.values())])
    markdown([f"Rows ({trials * concepts} concepts each)", "Shuffled rows", "Default null"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    study = commands.add_parser("study", help="run the protocol")
    study.add_argument("--families", nargs="+")
    study.add_argument("--layers", nargs="+", type=int)
    for name, kind in {"pinn-seeds": int, "sae-seeds": int, "sparsity": float, "sae-lr": float}.items():
        study.add_argument(f"--{name}", type=kind)
    for name in ("optimizer", "cache", "out"):
        study.add_argument(f"--{name}")
    table = commands.add_parser("table", help="print the tables of a saved study")
    table.add_argument("folder")
    for command in (study, table):
        command.add_argument("--images", type=Path)
    commands.add_parser("nulls", help="measure the false-alarm rate of the permutation nulls")
    arguments = parser.parse_args()

    if arguments.command == "nulls":
        false_alarms()
    else:
        result = run_study(arguments) if arguments.command == "study" else wb.load_result(arguments.folder)
        print_tables(result)
        if arguments.images:
            draw(result, arguments.images)
    print(f"This process took {time.process_time():.0f} CPU seconds.")


if __name__ == "__main__":
    main()
