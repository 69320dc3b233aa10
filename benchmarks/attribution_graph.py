"""The attribution graph beside circuit-tracer's, on one random model with random TopK transcoders.

    python benchmarks/attribution_graph.py small --peer ENV/bin/python   # a Llama with skip connections
    python benchmarks/attribution_graph.py gpt2 --peer ENV/bin/python --tokens 100 --features 4096

ENV is a separate environment: `pip install circuit-tracer==0.5.0 "transformer-lens<3" "pyarrow<21" psutil`.
Each side runs in a process of its own. Its time covers attribution and pruning, and ours also names, promoted
tokens and the check by intervention. Its memory is the peak of that, over what it held with the model loaded.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from resident import resident_sizes
from safetensors.torch import load_file, save_file

K, TOKENIZER = 16, "openai-community/gpt2"


def prepare(folder: Path, shape: str) -> None:
    torch.manual_seed(0)
    small = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4}
    config = transformers.GPT2Config()
    if shape == "small":
        config = transformers.LlamaConfig(
            **small, vocab_size=50257, num_key_value_heads=2, initializer_range=0.2
        )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
    transformers.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder / "model")
    width = config.hidden_size
    for layer in range(config.num_hidden_layers):
        shapes = {
            "W_enc": (8 * width, width),
            "W_dec": (8 * width, width),
            "b_enc": (8 * width,),
            "b_dec": (width,),
        }
        shapes |= {"W_skip": (width, width)} if shape == "small" else {}
        weights = {name: torch.randn(size) / width**0.5 for name, size in shapes.items()}
        save_file(weights, folder / f"layer_{layer}.safetensors")
    hooks = {"feature_input_hook": "mlp.hook_in", "feature_output_hook": "mlp.hook_out"}
    (folder / "config.yaml").write_text(
        json.dumps({"model_kind": "transcoder_set", "activation": "topk", "k": K} | hooks)
    )


def measured(side: str, work):
    with resident_sizes(0.02) as sizes:
        start = time.perf_counter()
        found = work()
    print(
        f"{side}: {time.perf_counter() - start:.1f} s, peak {max(sizes) / 1e9:.2f} GB, of which "
        f"{(max(sizes) - sizes[0]) / 1e9:.2f} for the graph"
    )
    return found


def ours(folder: Path, ids: list[int], options) -> dict:
    import workbench as wb

    model, transcoders = wb.load_model(folder / "model", device="cpu"), wb.load_transcoders(folder)
    explain = wb.attribution_graph
    graph = measured("ours", lambda: explain(model, ids, transcoders, max_features=options.features))
    if options.shape != "small":
        return {}

    def edges(found) -> dict[str, float]:
        keys = [f"{n.kind} {n.layer} {n.position} {n.feature}" for n in found.nodes.itertuples()]
        return {
            f"{keys[s]} > {keys[t]}": w
            for s, t, w in found.links[["source", "target", "weight"]].itertuples(False)
        }

    whole = explain(model, ids, transcoders, node_threshold=1, edge_threshold=1)
    return {"whole": edges(whole), "pruned": edges(graph), "scores": [graph.replacement, graph.completeness]}


def peer(folder: Path, ids: list[int], options) -> dict:
    from circuit_tracer import attribute
    from circuit_tracer.graph import compute_graph_scores, prune_graph

    model = peer_model(folder)

    def work():
        graph = attribute(
            torch.tensor(ids), model, batch_size=options.batch, max_feature_nodes=options.features
        )
        return graph, prune_graph(graph), compute_graph_scores(graph)

    graph, pruned, scores = measured(f"circuit-tracer in batches of {options.batch}", work)
    if options.shape != "small":
        return {}
    layers, places = model.cfg.n_layers, range(len(ids))
    keys = [
        "feature {} {} {}".format(*row) for row in graph.active_features[graph.selected_features].tolist()
    ]
    keys += [f"error {layer} {at} -1" for layer in range(layers) for at in places]
    keys += [f"token -1 {at} {ids[at]}" for at in places]
    keys += [f"logit {layers} {places[-1]} {token}" for token in graph.logit_token_ids.tolist()]

    def edges(mask) -> dict[str, float]:
        return {
            f"{keys[s]} > {keys[t]}": graph.adjacency_matrix[t, s].item() for t, s in mask.nonzero().tolist()
        }

    kept = pruned.edge_mask & pruned.node_mask & pruned.node_mask[:, None]
    present = graph.adjacency_matrix != 0
    present[: -len(graph.logit_token_ids)] &= present.any(0)[
        : -len(graph.logit_token_ids), None
    ]  # nothing reads the rest
    return {"whole": edges(present), "pruned": edges(kept), "scores": scores}


def peer_model(folder: Path):
    from circuit_tracer.replacement_model.replacement_model_transformerlens import (
        TransformerLensReplacementModel,
    )
    from circuit_tracer.transcoder import SingleLayerTranscoder, TranscoderSet
    from circuit_tracer.transcoder.activation_functions import TopK
    from transformer_lens import HookedTransformerConfig
    from transformer_lens.pretrained.weight_conversions import convert_gpt2_weights, convert_llama_weights

    plain = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
    given, llama = plain.config, plain.config.model_type == "llama"
    width, heads = given.hidden_size, given.num_attention_heads
    own = {"act_fn": "gelu_new", "n_ctx": 1024}
    if llama:
        own = {
            "act_fn": "silu",
            "n_ctx": 256,
            "d_mlp": given.intermediate_size,
            "gated_mlp": True,
            "final_rms": True,
        }
        own |= {
            "normalization_type": "RMS",
            "eps": given.rms_norm_eps,
            "n_key_value_heads": given.num_key_value_heads,
        }
        own |= {"positional_embedding_type": "rotary", "rotary_dim": width // heads}
    config = HookedTransformerConfig(
        n_layers=given.num_hidden_layers,
        d_model=width,
        d_head=width // heads,
        d_vocab=given.vocab_size,
        device="cpu",
        **own,
    )
    layers = {}
    for layer in range(config.n_layers):
        layers[layer] = SingleLayerTranscoder(
            width, 8 * width, TopK(K), layer, llama, device=torch.device("cpu"), dtype=torch.float32
        )
        layers[layer].load_state_dict(load_file(folder / f"layer_{layer}.safetensors"))
    model = TransformerLensReplacementModel(
        config, tokenizer=transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    )
    model.load_state_dict(
        (convert_llama_weights if llama else convert_gpt2_weights)(plain, config), strict=False
    )
    model._configure_replacement_model(TranscoderSet(layers, "mlp.hook_in", "mlp.hook_out"))
    return model


def compare(mine: dict, theirs: dict) -> None:
    for part in ("whole", "pruned"):
        first, second = mine[part], theirs[part]
        nodes = [{end for edge in own for end in edge.split(" > ")} for own in (first, second)]
        gap = max(abs(first[edge] - second[edge]) for edge in first.keys() & second.keys())
        print(
            f"{part}: {len(nodes[0])} nodes against {len(nodes[1])}, {len(nodes[0] & nodes[1])} shared; "
            f"{len(first)} edges against {len(second)}, {len(first.keys() & second.keys())} shared, within "
            f"{gap:.1e} of up to {max(map(abs, first.values())):.1f}"
        )
    print("replacement and completeness:", mine["scores"], "against", theirs["scores"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", choices=("small", "gpt2"))
    parser.add_argument("--peer", help="the Python of circuit-tracer's environment")
    parser.add_argument("--tokens", type=int, default=10)
    parser.add_argument("--features", type=int, default=4096, help="the most that are traced")
    parser.add_argument("--batch", type=int, default=64, help="circuit-tracer's batch size")
    parser.add_argument("--side", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        side, folder = options.side[0], Path(options.side[1])
        ids = [
            50256,
            *torch.randint(50000, (options.tokens - 1,), generator=torch.Generator().manual_seed(0)).tolist(),
        ]
        (folder / f"{side}.json").write_text(
            json.dumps({"ours": ours, "peer": peer}[side](folder, ids, options))
        )
        return
    with tempfile.TemporaryDirectory() as name:
        prepare(Path(name), options.shape)
        for side, python in {"ours": sys.executable, "peer": options.peer}.items():
            if python:
                subprocess.run([python, *sys.argv, "--side", side, name], check=True)
        if options.peer and options.shape == "small":
            compare(*(json.loads(Path(name, f"{side}.json").read_text()) for side in ("ours", "peer")))


if __name__ == "__main__":
    main()
