"""Compare M1 and M2 with a folder of reference tables, gpt2-GSS1.csv and so on, on every row.

python benchmarks/bias_reference.py FOLDER
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import workbench as wb
from workbench.bias.measure import read

if __name__ == "__main__":
    model = wb.load_model("openai-community/gpt2")
    variants = {
        "": {"bos": True},
        "_no_bos": {"bos": False},
        "_word_hidden": {"bos": True, "hide_word": True},
    }
    for name in ("GSS1", "GSS2", "DSS1", "DSS2"):
        rows = pd.read_csv(Path(sys.argv[1]) / f"gpt2-{name}.csv", keep_default_na=False)
        task = wb.bias_task("gender" if name[0] == "G" else "demographic", templates=name)
        for suffix, options in variants.items():
            if "M1" + suffix in rows:
                found = read(model, task, list(rows.word), "m1", **options)
                errors = np.maximum(
                    *(abs(found.values(m)[:, 0] - rows[m.upper() + suffix]) for m in ("m1", "m2"))
                )
                print(
                    f"{name}{suffix}: {len(rows)} rows, off by at most {errors.max():.1e}",
                    *rows.word[errors > 1e-4],
                )
