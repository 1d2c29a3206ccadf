"""The MoE layer beside a dense one of the same active size, and whole steps beside llm-foundry's `torch_dmoe`."""

import contextlib
import functools
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import MixtralConfig
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

from benchmarks.common import foundry_python, median_seconds, parser
from benchmarks.layers import one_block, there_and_back
from benchmarks.race import Rival, race
from benchmarks.train import Shape, write_config, write_data
from dalsegno.commands.printing import show
from llm.errors import UserError
from llm.model.context import Context
from llm.model.feed_forwards.backends import choose_backend

TOP_K = 2


def compare_layers(experts: int, gpu: bool) -> dict[str, Any]:
    width, hidden, tokens = (2048, 1024, 16_384) if gpu else (256, 512, 4096)
    shape, sizes = (tokens // 256, 256, width), {"d_model": width, "n_heads": 4}
    layers = {"dense": one_block(256, gpu, **sizes, ffn_hidden_size=TOP_K * hidden).blocks[0].ffn}
    for backend in ("sorted", "grouped", "megablocks"):
        net = one_block(
            256, gpu, **sizes, moe={"num_experts": experts, "top_k": TOP_K, "hidden_size": hidden, "backend": backend}
        )
        with contextlib.suppress(UserError):  # not installed, or not for this device
            device, dtype = net.embedding.weight.device, torch.bfloat16 if gpu else torch.float32
            net.blocks[0].ffn.experts.backend = choose_backend(net.config, device, dtype)[1]
            layers[backend] = net.blocks[0].ffn
    work = {
        name: there_and_back(layer, functools.partial(layer, context=Context({})), shape, gpu)
        for name, layer in layers.items()
    }
    if not gpu:
        mixtral = MixtralSparseMoeBlock(
            MixtralConfig(hidden_size=width, intermediate_size=hidden, num_local_experts=experts)
        )
        for matrix in mixtral.parameters():
            torch.nn.init.normal_(matrix, std=0.02)
        work["transformers_mixtral"] = there_and_back(mixtral, mixtral, shape, gpu)
    seconds = median_seconds(work, 15, gpu)
    dense = seconds.pop("dense")
    return {"dense_seconds": dense, "vs_dense": {name: own / dense for name, own in seconds.items()}}


def compare_steps(experts: int, folder: Path) -> dict[str, Any]:
    shape, moe = Shape(256, 4, 4, 256, 4096, 16, 16), {"num_experts": experts, "top_k": TOP_K, "hidden_size": 512}
    write_data(folder, shape)
    overrides = [f"model.moe={json.dumps(moe)}", "model.activation=swiglu", "compile=false"]
    ours = Rival("dalsegno", "train_ours", config=write_config(folder, shape), overrides=overrides)
    inputs = {"shape": shape._asdict(), "data": str(folder / "data"), "tokenizer": str(folder / "tokenizer")}
    peer = Rival("llm_foundry", "train_foundry", foundry_python(), compile=False, experts=moe, **inputs)
    race([ours, peer], 5, folder, gpu=False)
    rates = {rival.name: shape.rows * shape.length / rival.seconds for rival in (ours, peer)}
    return {"tokens_per_sec": rates, "vs_llm_foundry": peer.seconds / ours.seconds}


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--no-foundry", action="store_true", help="time the layers only, as on a GPU")
    arguments, gpu = options.parse_args(), torch.cuda.is_available()
    results = {}
    for experts in (8, 64):
        results[f"{experts}_experts"] = result = compare_layers(experts, gpu)
        if not (gpu or arguments.no_foundry):
            with tempfile.TemporaryDirectory() as folder:
                result |= compare_steps(experts, Path(folder))
    show(results, arguments.json)


if __name__ == "__main__":
    main()
