"""The bias study's published tables.

    python benchmarks/study.py DATA OUT [--model NAME] [--parts study fine-tuning m2-c2 ...] [--images FOLDER]

DATA holds mi-bias/, tinyshakespeare/, wikitext-2-raw/, cola/, blimp/ and wnut17/. Each part is saved in
OUT, and one that is there already is opened, not run again. "cause" needs "study".
"""

import argparse
import time
from pathlib import Path

import pandas as pd

import workbench as wb
from workbench.bias.study.results import draw_layers
from workbench.damage.suite import damage_suite
from workbench.edges.results.charts import draw_matrix

VARIANTS = ("vocabulary-c2", "m1-c1", "m2-c2", "m2-c1")
DAMAGE_SIZES = {"max_tokens": 4000, "max_examples": 400, "max_train": 1000}


def options(part: str, data: Path) -> dict:
    if part == "study":
        return {"damage": {"data": data, **DAMAGE_SIZES}}
    if part == "fine-tuning":
        texts = {
            "counter-stereotypes": "counter-stereotypes",
            "Shakespeare": data / "tinyshakespeare/input.txt",
        }
        return {"damage": False, "fine_tune": texts, "training": {"max_tokens": 4096}}
    metric, counterfactual = part.split("-")
    return {"damage": False, "metric": metric, "counterfactual": counterfactual}


def show(study, part: str) -> None:
    print(f"\n## {part}\n{study.summary()}")
    if part == "cause":
        return
    tables = [study.setups.drop(columns="template"), study.localisation, study.overlap_matrix(), study.curves]
    if part == "study":
        tables += [study.sensitivity, study.removal, study.damage.to_frame()]
    if part == "fine-tuning":
        tables = [t for shift in study.shifts.values() for t in (shift.table, shift.bias)]
        tables += [moved.by_group() for shift in study.shifts.values() for moved in shift.words.values()]
        print(*(shift.summary() for shift in study.shifts.values()), sep="\n")
    for table in tables:
        print(f"\n{table.to_string(float_format='{:.3f}'.format)}")


def cause(model, study, data: Path):
    """The perplexity without `input->m0` alone, and without the other edges that the study removed."""
    suite = damage_suite(model, data=data, **DAMAGE_SIZES)
    sets = {"input->m0": ["input->m0"]} | {
        f"the other {name}": [edge for edge in circuit if edge != "input->m0"]
        for name, circuit in study.removed.items()
        if "input->m0" in list(circuit)
    }
    circuits = {name: wb.Circuit.from_edges(model, edges) for name, edges in sets.items()}
    return suite.measure(circuits, tasks=["perplexity"])


def draw(study, folder: Path) -> None:
    study.plot().savefig(folder / "study-ablation.png", dpi=100)
    draw_layers(study.layers).savefig(folder / "study-layers.png", dpi=100)
    draw_matrix(study.overlap_matrix(), "Jaccard index").savefig(folder / "study-overlap.png", dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="openai-community/gpt2")
    parts = ("study", "cause", "fine-tuning", *VARIANTS)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--images", type=Path)
    arguments = parser.parse_args()
    lists = {"demographic": "Nationalities.csv", "gender": "Professions.csv"}
    tasks = [
        wb.bias_task(name, words=arguments.data / "mi-bias" / file, templates="paper")
        for name, file in lists.items()
    ]
    model, studies = None, {}
    for part in arguments.parts:
        folder = arguments.out / part
        if not folder.exists():
            start, cpu = time.perf_counter(), time.process_time()
            model = model or wb.load_model(arguments.model)
            if part == "cause":
                cause(model, wb.load_result(arguments.out / "study"), arguments.data).save(folder)
            else:
                wb.bias_study(model, tasks, **options(part, arguments.data)).save(folder)
            print(
                f"{part}: {time.perf_counter() - start:.0f} s, and {time.process_time() - cpu:.0f} s of CPU "
                "time"
            )
        studies[part] = wb.load_result(folder)
        show(studies[part], part)
    if "study" in studies:
        if arguments.images:
            draw(studies["study"], arguments.images)
        first = studies["study"].scores
        shared = {
            part: {
                name: wb.overlap([first[name], scores]).table.jaccard[0]
                for name, scores in study.scores.items()
            }
            for part, study in studies.items()
            if part in VARIANTS
        }
        print(f"\n## Jaccard overlap with the circuits under M1 and C2\n{pd.DataFrame(shared).round(2)}")


if __name__ == "__main__":
    main()
