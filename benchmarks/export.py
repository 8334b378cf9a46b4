"""Times the export of an 8-layer DeepSeek-V4: stock torch.onnx.export against mhc_onnx.torch.export.

    python benchmarks/export.py [--layers 8] [--attention sliding|compressed]

Both use the dynamo exporter, opset 18, and a dynamic batch and sequence, and both write a file. Each runs in a fresh
process, so neither inherits the other's caches. Times are CPU seconds and leave out imports and building the model.
Exits with status 1 if ours takes more than half of the stock time.
"""

import argparse
import concurrent.futures
import multiprocessing
import sys
import tempfile
import time
from pathlib import Path

import onnx
import torch
import transformers

from mhc_onnx.torch import export

TARGET = 0.5
TRACED_SHAPE = (2, 16)
VOCABULARY = 1024


def build_model(hidden_size, layers, **overrides):
    """DeepSeek-V4 as transformers defines it, with one layer of each compressed attention and few, small experts."""
    kinds = ["heavily_compressed_attention", "compressed_sparse_attention"]
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": hidden_size,
        "num_hidden_layers": layers,
        "layer_types": [kinds[index % 2] for index in range(layers)],
        "num_hash_layers": 0,
        "num_attention_heads": 4,
        "head_dim": 64,
        "q_lora_rank": 128,
        "o_groups": 2,
        "o_lora_rank": 128,
        "index_n_heads": 4,
        "index_head_dim": 32,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
    }
    torch.manual_seed(0)
    model = transformers.DeepseekV4ForCausalLM(transformers.DeepseekV4Config(**settings | overrides)).eval()
    # As initialised, every bias is 0 and every scale is 1, and a mistake in either would not show.
    for layer in model.model.layers:
        for site in (layer.attn_hc, layer.ffn_hc):
            torch.nn.init.normal_(site.fn, std=site.fn.shape[1] ** -0.5)
            torch.nn.init.normal_(site.base)
            torch.nn.init.uniform_(site.scale, 0.5, 1.5)
    return model


def measure(stock: bool, layers: int, attention: str) -> tuple[float, int]:
    """The seconds that one export takes, and the number of nodes that it writes."""
    overrides = {"layer_types": ["sliding_attention"] * layers} if attention == "sliding" else {}
    model = build_model(hidden_size=256, layers=layers, use_cache=False, **overrides)
    if stock:  # the default experts cannot be exported
        model.set_experts_implementation("batched_mm")
    args = (torch.randint(VOCABULARY, TRACED_SHAPE),)
    options = {"opset_version": 18, "dynamic_shapes": ({0: "batch", 1: "sequence"},), "verbose": False}
    with tempfile.TemporaryDirectory() as folder:
        path, start = Path(folder, "model.onnx"), time.process_time()
        (torch.onnx.export if stock else export)(model, args, path, **options)
        seconds = time.process_time() - start
        nodes = onnx.load(path, load_external_data=False).graph.node
    if not stock and sum(node.domain == "ai.mhc" for node in nodes) != 4 * layers:
        raise RuntimeError("Not every site was fused.")
    return seconds, len(nodes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--attention", choices=["sliding", "compressed"], default="sliding")
    args = parser.parse_args()

    print(f"DeepSeek-V4, {args.layers} layers of {args.attention} attention\n{'':24}{'seconds':>10}{'nodes':>10}")
    times = []
    for name, stock in (("torch.onnx.export", True), ("mhc_onnx.torch.export", False)):
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds, nodes = pool.submit(measure, stock, args.layers, args.attention).result()
        times.append(seconds)
        print(f"{name:24}{seconds:10.1f}{nodes:10}", flush=True)
    ratio = times[1] / times[0]
    print(f"Ratio {ratio:.2f}; the target is at most {TARGET}.")
    sys.exit(ratio > TARGET)


if __name__ == "__main__":
    main()
