"""The atoms of a GPT-2 dictionary that carry the gender bias of `workbench bias`, on held-out professions.

python benchmarks/sae_gender.py gpt2-sae --store acts --out gender-atoms

`gpt2-sae` is a folder from `workbench sae`, and `acts` the store in which the atoms' contexts are looked up.
Prints its tables, and writes each result and figure under `--out`.
"""

import argparse
from pathlib import Path

import workbench as wb


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dictionary", type=Path)
    parser.add_argument("--store", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--atoms", type=int, default=5)
    args = parser.parse_args()

    model, dictionary = wb.load_model("openai-community/gpt2"), wb.load_sae(args.dictionary)
    train, test = wb.bias_pairs(model, "gender").split()
    print(
        f"{len(train)} pairs to rank on; {len(test)} held out, of {len({pair.group for pair in test})} words"
    )

    def keep(name: str, result) -> None:
        print(f"\n## {name}\n{result.summary()}\n{result.to_frame().round(3).to_string()}", flush=True)
        result.save(args.out / name)
        result.plot().savefig(args.out / f"{name}.png", dpi=110)

    leaders: list[int] = []
    for replacement in ("counterfactual", "zero"):
        task = {"metric": "log-odds", "replacement": replacement}
        atoms = wb.rank_atoms(model, dictionary, train, **task).top(args.atoms)
        result = wb.ablate_atoms(model, dictionary, test, atoms=atoms, chosen_on=train, **task)
        keep(replacement, result.without_dictionary())
        print(result.together.round(3).to_string())
        leaders += [atom for atom in atoms if atom not in leaders]

    steer = {"mode": "steer", "doses": [-10, -5, 0, 5, 10], "controls": 5, "metric": "log-odds"}
    female = test[[row for row, pair in enumerate(test) if pair.extra["side"] == "female"]]
    keep("steering", wb.dose_atoms(model, dictionary, female, atoms=leaders[0], **steer))
    cards = wb.atom_cards(model, dictionary, wb.open_store(args.store), atoms=leaders, examples=5)
    keep("cards", cards)
    for card in cards.cards:
        peaks = [context["tokens"][context["values"].index(context["peak"])] for context in card.contexts]
        print(card.atom, "fires on", peaks, "and promotes", card.tokens["promoted"][:6].tolist())


if __name__ == "__main__":
    main()
