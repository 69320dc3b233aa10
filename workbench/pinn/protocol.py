"""The PhysSAE protocol (Patil, Eshwar and Honnavar, arXiv 2609.07061) over PINN and SAE seeds."""

import time
from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch

from workbench.atoms.alignment import align_atoms
from workbench.atoms.footprints import FITTING_ROWS, atom_footprints
from workbench.base.progress import progress
from workbench.errors import WorkbenchError, check_count
from workbench.options import Count, Natural, Optimizer, WorkFolder
from workbench.pinn.families import FAMILIES, family_named
from workbench.pinn.results import CONTROLS, Fields, PinnStudy
from workbench.pinn.training import Pinn, not_converged, train_pinn
from workbench.results.provenance import provenance
from workbench.runtime import ranks
from workbench.sae.bases import control_bases
from workbench.sae.evaluation import match_atoms, variance_explained
from workbench.sae.runs import read_site
from workbench.sae.train import train_sae

_PERMUTATIONS = 199
_PAIR_COLUMNS = ["r2_best", "r2_pair", "gain", "r2_random", "random_gain", "partner_gain"]


def physsae(
    families: str | Sequence[str] | None = None,
    *,
    pinn_seeds: Natural | Sequence[int] = 3,
    sae_seeds: Natural | Sequence[int] = 3,
    layers: int | Sequence[int] = -1,
    latents: Count = 512,
    sparsity: float = 0.02,
    sae_steps: Natural = 1500,
    sae_lr: float = 0.02,
    width: Natural = 48,
    depth: Natural = 4,
    optimizer: Optimizer = "soap",
    pinn_steps: Natural | None = None,
    cache: WorkFolder = None,
    device: str | torch.device | None = None,
) -> PinnStudy:
    """Train PINNs, train ReLU SAEs on their hidden layers, and test the atoms against the physics.

    `families` defaults to all six. Seeds are a count or a list. `layers` are hidden layers, counted from 0 or
    back from -1; the last one feeds a linear read-out, so only earlier ones test what the network does with
    an atom. PINNs that did not converge are flagged, and left out of their family's means if any seed
    converged. With a `cache` folder each PINN is trained only once. The other options go to `train_pinn` and
    `train_sae`.
    """
    names = _distinct("families", FAMILIES if families is None else families)
    for name in names:
        family_named(name)
    pinn_seeds, sae_seeds = _seeds("pinn_seeds", pinn_seeds), _seeds("sae_seeds", sae_seeds)
    for option, value in {"depth": depth, "latents": latents, "sae_steps": sae_steps}.items():
        check_count(option, value)
    layers = _distinct("layers", [_layer(layer, depth) for layer in _distinct("layers", layers)])
    for option, rate in {"sparsity": sparsity, "sae_lr": sae_lr}.items():
        if not isinstance(rate, int | float) or not 0 < rate < np.inf:
            raise WorkbenchError(f"{option} must be a number above 0, not {rate!r}.")
    network: dict[str, Any] = {"width": width, "depth": depth, "optimizer": optimizer, "steps": pinn_steps}
    sae = {"latents": latents, "sparsity": sparsity, "steps": sae_steps, "lr": sae_lr}

    pinns, dictionaries, runs, notes = [], [], [], []
    fields: dict[tuple[str, int], Fields] = {}
    for name, seed in progress(list(product(names, pinn_seeds)), "PhysSAE", unit="PINN"):
        pinn = train_pinn(name, seed=seed, cache=cache, device=device, **network)
        about = {"family": name, "pinn_seed": seed}
        pinns.append(about | {"error": pinn.error, "converged": pinn.converged, "seconds": pinn.seconds})
        notes += [] if pinn.converged else [not_converged(pinn)]
        for layer in layers:
            qualities, tables, drawn = _study_layer(pinn, layer, sae_seeds, sae)
            dictionaries.append(qualities.assign(**about, layer=layer))
            runs.append(tables.assign(**about, layer=layer, converged=pinn.converged))
            shown = fields.get((name, layer))
            if shown is None or (pinn.converged and not shown.converged):
                fields[name, layer] = drawn

    options = {"families": names, "pinn_seeds": pinn_seeds, "sae_seeds": sae_seeds, "layers": layers}
    return PinnStudy(
        provenance=provenance({}, data=None, options=options | {"pinn": network, "sae": sae}),
        notes=tuple(notes),
        pinns=pd.DataFrame(pinns),
        dictionaries=_keys_first(dictionaries),
        runs=_keys_first(runs),
        fields=tuple(fields.values()),
    )


def _study_layer(
    pinn: Pinn, layer: int, seeds: Sequence[int], sae: dict[str, Any]
) -> tuple[pd.DataFrame, pd.DataFrame, Fields]:
    """A row for each SAE, a row for each SAE and concept, and the fields of the first SAE."""
    network, grid, site = pinn.network, pinn.grid, f"hidden.{layer}"
    points = grid.points.to(network.readout.weight)
    h = read_site(network, points, site)
    scattered = torch.rand(points.shape, generator=torch.Generator().manual_seed(0)).to(points)
    scattered[:, 0] = (2 * scattered[:, 0] - 1) * network.family.half_width
    training = read_site(network, scattered, site)  # so that no SAE is judged on the points that trained it
    baselines = control_bases(training, FITTING_ROWS, seed=0)

    trained, qualities, tables = [], [], []
    for seed in seeds:
        start = time.process_time()
        with ranks.alone():  # each rank has trained its own PINN
            dictionary = train_sae(
                training,
                site=site,
                architecture="relu",
                normalize="standardize",
                batch_size=256,
                outlier_ratio=None,
                seed=seed,
                **sae,
            )
        shared: dict[str, Any] = {"concepts": grid.concepts, "grid": grid.shape, "seed": seed}
        alignment = align_atoms(network, dictionary, points, permutations=_PERMUTATIONS, top=1, **shared)
        footprints = atom_footprints(network, dictionary, points, baselines=baselines, **shared)
        tables.append(_joined(alignment, footprints.to_frame()).assign(sae_seed=seed))
        z = dictionary.encode(h)
        trained.append((dictionary, (z > 0).any(0).cpu()))
        qualities.append(
            {
                "sae_seed": seed,
                "variance_explained": variance_explained(h, dictionary.reconstruct(h)),
                "l0": float((z > 0).sum() / len(z)),
                "dead": int((z == 0).all(0).sum()),
                "seconds": time.process_time() - start,
            }
        )
        if seed == seeds[0]:
            fields = _fields(pinn, layer, seed, tables[0], z, footprints.fields)
    for quality, (dictionary, live) in zip(qualities, trained, strict=True):
        cosines = [
            float(match_atoms(dictionary, other)[live].mean())
            for other, _ in trained
            if other is not dictionary
        ]
        quality["seed_match"] = float(np.mean(cosines)) if cosines else np.nan
    return pd.DataFrame(qualities), pd.concat(tables), fields


def _joined(alignment: Any, footprints: pd.DataFrame) -> pd.DataFrame:
    """One row a concept. Both analyses chose the same atom, since they had the same seed."""
    table = alignment.best().set_index("concept")
    own = footprints.drop_duplicates("target").set_index("target")[["esf80", "own_esf80", "linear"]]
    controls = footprints.pivot(index="target", columns="control", values="control_esf80")[list(CONTROLS)]
    pairs = alignment.pairs.set_index("concept")[_PAIR_COLUMNS].astype(float)
    return table.join(own).join(controls.add_suffix("_esf80")).join(pairs).reset_index()


def _fields(
    pinn: Pinn, layer: int, seed: int, table: pd.DataFrame, z: torch.Tensor, footprints: np.ndarray
) -> Fields:
    concepts = torch.stack(list(pinn.grid.concepts.values())).numpy()
    images = np.stack(
        [concepts, z[:, table["atom"].tolist()].T.cpu().numpy(), *footprints[:, :2].swapaxes(0, 1)], 1
    )
    peaks = np.abs(images).max(-1, keepdims=True).clip(min=1e-30)
    return Fields(
        family=pinn.settings.family,
        layer=layer,
        pinn_seed=pinn.settings.seed,
        sae_seed=seed,
        converged=pinn.converged,
        half_width=pinn.network.family.half_width,
        images=np.round(127 * images / peaks).astype(np.int8).reshape(*images.shape[:2], *pinn.grid.shape),
    )


def _keys_first(frames: list[pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(frames).set_index(["family", "layer", "pinn_seed", "sae_seed"]).reset_index()


def _distinct(option: str, given: Any) -> list[Any]:
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not items or any(items.count(item) > 1 for item in items):
        raise WorkbenchError(f"{option} must list at least one value, and none twice, not {given!r}.")
    return items


def _seeds(option: str, given: Any) -> list[int]:
    if not isinstance(given, Iterable):
        check_count(option, given)
        return list(range(given))
    seeds = _distinct(option, given)
    for seed in seeds:
        check_count(f"Each of {option}", seed, 0)
    return [int(seed) for seed in seeds]


def _layer(layer: Any, depth: int) -> int:
    if not hasattr(layer, "__index__") or not -depth <= layer < depth:
        raise WorkbenchError(
            f"There is no hidden layer {layer!r}: choose from 0 to {depth - 1}, or -1 for the last."
        )
    return int(layer) % depth
