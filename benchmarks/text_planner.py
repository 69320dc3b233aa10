"""The planner's estimate for caching, gates and SAE training beside the measured peak. Nothing is downloaded.

python benchmarks/text_planner.py                                 # 1.1 billion weights; needs 10 GB
python benchmarks/text_planner.py --shape 7b --dtype bfloat16 --windows 256

Both figures leave the model's weights out; `planner.py` measures those.
"""

import argparse
import warnings

import torch
from common import SHAPES, random_plain
from planner import growth, report

import workbench as wb
from workbench.activations import capture
from workbench.gates.analyses import plan_gates
from workbench.inputs.windows import tokenize_corpus
from workbench.options import GateOptions, TrainOptions
from workbench.sae.train import study_plan


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", default="1b", choices=SHAPES)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--windows", type=int, default=8, help="of 128 tokens")
    options = parser.parse_args()
    warnings.simplefilter("ignore", wb.WorkbenchWarning)
    model = wb.load_model(random_plain(options.shape, options.dtype), dtype=options.dtype)
    ids = torch.randint(1, 1000, (options.windows, 128), generator=torch.Generator().manual_seed(0))
    text, site = tokenize_corpus(model, ids), "blocks.2.hook_resid_pre"
    print(model)

    sites = "blocks.*.mlp.hook_post"
    gates, sae = {"sample_tokens": 256, "bos": True}, {"steps": 3}
    jobs = {
        "caching every MLP's neurons": (
            capture.check_room(capture.plan(model, text, sites, {}), None),
            lambda: wb.cache(model, text, sites=sites),
        ),
        "every layer's gates": (
            plan_gates(model, text, None, GateOptions.of(gates)).plan(model),
            lambda: wb.decompose_gates(model, text, **gates),
        ),
        "training an SAE": (
            study_plan(model, text, site, text, TrainOptions(**sae)),
            lambda: wb.train_sae(model, text, site=site, **sae),
        ),
    }
    # Whatever the first call imports is not the job's memory.
    wb.decompose_gates(model, ids[:2, :20], layers=0)
    wb.train_sae(torch.randn(9, 4), steps=1)
    for name, (plan, work) in jobs.items():
        report(name, plan.total(model.device), growth(model.device, work))


if __name__ == "__main__":
    main()
