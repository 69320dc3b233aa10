"""How many of the 26 heads of Wang et al. (2022) `wb.explain` puts in their published class on IOI.

python benchmarks/ioi_heads.py [--abc]

The task's own corruption repeats the other name. `--abc` takes the paper's: three new names.
"""

import argparse
from dataclasses import replace

import numpy as np

import workbench as wb

# Each class, with the group that describes its job. Backup name movers do the job of name movers.
CLASSES = {
    "name mover": ("mover head, last to {IO}", "9.9 9.6 10.0"),
    "negative name mover": ("negative mover head, last to {IO}", "10.7 11.10"),
    "S-inhibition": ("steering head, last to {S2}", "7.3 7.9 8.6 8.10"),
    "backup name mover": ("mover head, last to {IO}", "9.0 9.7 10.1 10.2 10.6 10.10 11.2 11.9"),
    "induction": ("induction head at {S2}", "5.5 5.8 5.9 6.9"),
    "duplicate token": ("duplicate-token head at {S2}", "0.1 0.10 3.0"),
    "previous token": ("previous-token head at after {S1}", "2.2 4.11"),
}
EXPECTED = {
    f"a{head.replace('.', '.h')}": group for group, heads in CLASSES.values() for head in heads.split()
}


def with_new_names(pairs, seed):
    names, rng = sorted({pair.answer[0].strip() for pair in pairs}), np.random.default_rng(seed)
    for pair in pairs:
        first, second, third = rng.choice(
            [name for name in names if name not in pair.clean], 3, replace=False
        )
        yield replace(pair, corrupted=pair.extra["template"].format(S1=first, IO=second, S2=third))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--pairs", type=int, default=60)
    parser.add_argument("--seed", type=int, default=3)
    parser.add_argument("--abc", action="store_true")
    options = parser.parse_args()
    model = wb.load_model("openai-community/gpt2")
    pairs = wb.task_pairs(model, "ioi", n=options.pairs, seed=options.seed)
    if options.abc:
        pairs = wb.Pairs(tuple(with_new_names(pairs, options.seed)))
    table = wb.explain(model, pairs, nodes=list(EXPECTED)).to_frame()
    right = table["group"] == table["node"].map(EXPECTED)
    jobs = [groups.str.partition(" at ")[0] for groups in (table["group"], table["node"].map(EXPECTED))]
    print(table.assign(right=right)[["node", "group", "right", "total"]].to_string(index=False))
    print(f"{(jobs[0] == jobs[1]).sum()} of {len(table)} heads have their published job,", end=" ")
    print(f"and {right.sum()} also its position.")
