"""Count what EAP asks of a device at a Llama-2 shape: arithmetic, bytes moved, kernels and peak memory.

python benchmarks/costs.py                                    # 7B, 64 pairs of 32 tokens
python benchmarks/costs.py --shape 70b --count 1 --tokens 2048 --cards 8

The pairs differ in their second half. It runs on meta tensors, which have shapes and no numbers, so it needs
no GPU, memory or download. These are counts, not timings. Where CUDA has a fused kernel, as for RMSNorm, the
unfused steps are counted. Attention's arithmetic is left out.
"""

import argparse
import weakref
from collections import Counter
from unittest import mock

import numpy as np
import torch
import transformers as hf
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from workbench.edges.engine.batches import PairBatch
from workbench.edges.engine.gradients import edge_scores
from workbench.edges.engine.setup import plan_circuit
from workbench.edges.graph import Graph
from workbench.models.loading import outline_model
from workbench.models.metrics import Metric
from workbench.models.model import Model
from workbench.models.pairs import encode_pairs
from workbench.models.placement import empty_model
from workbench.options import SearchOptions

_NO_KERNEL = ("empty", "new_empty", "empty_like", "empty_strided", "_unsafe_view", "lift_fresh")
_OVERWRITES = ("copy_", "zero_", "fill_")
_GATHERS = ("index", "index_select", "embedding", "gather")


def _bytes(tensor):
    """A broadcast dimension is read once."""
    sizes = [size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]
    return torch.Size(sizes).numel() * tensor.itemsize


def _fused(q, k, v, attn_mask=None, is_causal=False, scale=None, **_):
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return kernel(q, k, v, is_causal=is_causal, attn_mask=attn_mask, scale=scale)[0]


class Costs(TorchDispatchMode):
    """`moved` has each operation's bytes: every input read once and every output written once."""

    def __init__(self):
        super().__init__()
        self.flops = self.kernels = self.held = self.peak = 0
        self.moved = Counter()

    def __enter__(self):
        """Without data, torch would choose the attention that forms the pattern."""
        self._fused = mock.patch("torch.nn.functional.scaled_dot_product_attention", _fused)
        self._fused.start()
        return super().__enter__()

    def __exit__(self, *error):
        self._fused.stop()
        return super().__exit__(*error)

    def _free(self, size):
        self.held -= size

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = func.overloadpacket.__name__
        if func.is_view or name in ("_unsafe_view", "lift_fresh"):
            return result
        outputs = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        if not func._schema.is_mutable:
            for storage in (x.untyped_storage() for x in outputs):
                self.held += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
            self.peak = max(self.peak, self.held)
        if name not in _NO_KERNEL:
            read = outputs if name in _GATHERS else tree_leaves(args[name in _OVERWRITES :])
            self.moved[name] += sum(_bytes(x) for x in [*read, *outputs] if isinstance(x, torch.Tensor))
            self.kernels += 1
        if func.overloadpacket in flop_registry:
            self.flops += flop_registry[func.overloadpacket](*args, out_val=result)
        return result


def meta_model(config, dtype=torch.bfloat16):
    """A model with shapes and no numbers. Nothing of it can be checked, so `load_model` would refuse it."""
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    with torch.device("meta"):
        plain = hf.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="eager")
        bridge = build_bridge_from_module(plain.eval(), type(plain).__name__, hf_config=plain.config)
    return Model(bridge.requires_grad_(False), config, None, config.model_type, None)


def show_cards(config, cards: int, count: int, length: int) -> None:
    """The planner's estimate for each of these cards of 80 GB, which need not exist."""
    plain = empty_model(config)
    with (
        mock.patch("workbench.models.placement.pick_device", torch.device),
        mock.patch("workbench.models.loading.check_copyable"),
        mock.patch("torch.cuda.mem_get_info", return_value=(80e9, 80e9)),
    ):
        outline = outline_model(plain, dtype="bfloat16", device_map=[f"cuda:{n}" for n in range(cards)])
        extents, options = [(length // 2, length // 2)] * count, SearchOptions(method="eap")
        for name, search in (("EAP", False), ("EAP and patching", True)):
            plan = plan_circuit(outline, extents, np.arange(count), options, search=search)
            sizes = (f"{plan.total(card) / 1e9:.0f}" for card in outline.placement.devices)
            print(f"{name}, with the weights, on each card: {', '.join(sizes)} GB")


def main() -> None:
    from common import SHAPES, random_pairs

    def show(name, costs):
        print(
            f"{name}: {costs.flops / 1e12:.1f} TFLOP, {costs.moved.total() / 1e9:,.0f} GB moved, "
            f"{costs.kernels:,} kernels, peak {costs.peak / 1e9:.1f} GB beside the weights"
        )

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", choices=["7b", "70b"], default="7b")
    parser.add_argument("--count", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--cards", type=int, help="also plan the job for this many cards of 80 GB")
    options = parser.parse_args()
    config, count, length = SHAPES[options.shape], options.count, options.tokens
    model = meta_model(config)
    graph, weights = Graph.of(model.anatomy), sum(x.nbytes for x in model.bridge.parameters())
    metric = Metric(encode_pairs(model, random_pairs(count, length)))
    print(f"{weights / 1e9:.1f} GB of weights in bfloat16, and {len(graph):,} edges")
    print(f"One batch of {count} pairs of {length:,} tokens")
    with torch.device("meta"):
        plain = hf.AutoModel.from_config(config, dtype=model.dtype)
        ids = torch.zeros(count, length, dtype=torch.long)
        mask = torch.zeros(count, 1, length, length, dtype=model.dtype)
    with Costs() as costs, torch.no_grad():
        plain(ids, attention_mask=mask, use_cache=False)
    show("A plain forward pass", costs)
    for name, steps, recomputes in (
        ("EAP", None, False),
        ("EAP, recomputing", None, True),
        ("EAP-IG", 5, False),
    ):
        with Costs() as costs:
            batch = PairBatch(metric, list(range(count)), None)
            batch.recomputes = recomputes
            edge_scores(batch, graph, steps)
            del batch
        show(name, costs)
    if options.cards:
        show_cards(config, options.cards, count, length)


if __name__ == "__main__":
    main()
