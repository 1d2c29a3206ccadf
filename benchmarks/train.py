"""Training speed and memory beside llm-foundry and a plain compiled PyTorch loop, on the same GPT."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.common import foundry_python, parser
from benchmarks.race import Rival, race, time_starts
from dalsegno.commands.printing import show
from dalsegno.planning.gpu_count import visible_gpus
from llm.data.mds import SplitWriter
from llm.data.tokenizer import END_OF_TEXT, load_tokenizer
from llm.stores.local import LocalStore


class Shape(NamedTuple):
    width: int
    layers: int
    heads: int
    length: int
    vocab: int
    rows: int
    microbatch: int

    @property
    def flops_per_token(self) -> int:
        """Matrix products only, with attention counted as if it were not causal."""
        return (
            6 * self.width * (12 * self.layers * self.width + self.vocab) + 12 * self.layers * self.width * self.length
        )


SHAPES = {
    "small": Shape(256, 4, 4, 256, 50_304, 8, 8),
    "blocks": Shape(512, 8, 8, 512, 4_096, 4, 4),
    "125m": Shape(768, 12, 12, 2048, 50_368, 64, 16),
    "1b": Shape(2048, 24, 16, 2048, 50_368, 32, 8),
}
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**33)}


def write_data(folder: Path, shape: Shape) -> None:
    """Random ids as int32 shards, which both trainers read, and a stand-in tokenizer for llm-foundry's loader."""
    store = LocalStore(folder)
    writer = SplitWriter(store, "data", shape.length, np.dtype("int32"), 2**26)
    writer.add_tokens(np.random.default_rng(0).integers(257, shape.vocab, 64 * shape.rows * shape.length, np.int32))
    writer.finish()
    store.write_json("data/index.json", {"version": 2, "shards": writer.shards})
    store.write("tokenizer/tokenizer.json", load_tokenizer("bytes").serialized)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END_OF_TEXT, "pad_token": END_OF_TEXT}
    store.write_json("tokenizer/tokenizer_config.json", settings)


def write_config(folder: Path, shape: Shape) -> str:
    model = {"d_model": shape.width, "n_layers": shape.layers, "n_heads": shape.heads, "vocab_size": shape.vocab}
    config = {
        "model": model | {"activation": "gelu", "norm": "layernorm", "positions": "learned", "tie_embeddings": True},
        "data": {"path": str(folder / "data"), "tokenizer": "bytes"},
        "optimizer": {"lr": 1e-4},
        "max_seq_len": shape.length,
        "max_duration": "100000ba",
        "global_train_batch_size": shape.rows,
        "device_train_microbatch_size": shape.microbatch,
        "compile": True,
        "save_folder": None,
    }
    (folder / "ours.yaml").write_text(json.dumps(config))
    return str(folder / "ours.yaml")


def compare(shape: Shape, steps: int, gpu: bool, foundry: bool, float8: bool, folder: Path) -> dict[str, Any]:
    write_data(folder, shape)
    config, sizes = write_config(folder, shape), shape._asdict()
    size, products = (8192, 50) if gpu else (2048, 4)
    matmul = Rival("matmul", "matmul", size=size, products=products)
    ours, plain = Rival("dalsegno", "train_ours", config=config), Rival("compiled_loop", "train_plain", shape=sizes)
    eager = Rival("dalsegno_not_compiled", "train_ours", config=config, overrides=["compile=false"])
    bare = Rival("dalsegno_bare_loop", "train_ours", config=config, bare=True)
    peer = {"shape": sizes, "data": str(folder / "data"), "tokenizer": str(folder / "tokenizer")}
    peers = [
        Rival(name, "train_foundry", foundry_python(), compile=compile, **peer)
        for name, compile in ((("llm_foundry", False), ("llm_foundry_compiled", True)) if foundry else ())
    ]
    trainers = [ours, plain] if gpu else [ours, eager, bare, plain, *peers]
    if float8:
        trainers.append(Rival("dalsegno_float8", "train_ours", config=config, overrides=["float8=tensorwise"]))
    race([matmul, *trainers], steps, folder, gpu)

    rate, tokens = 2 * size**3 * products / matmul.seconds, shape.rows * shape.length
    rows = {
        rival.name: {
            "tokens_per_sec": tokens / rival.seconds,
            "share_of_matmul_rate": tokens * shape.flops_per_token / rival.seconds / rate,
            "peak_memory_gb": rival.peak_gb,
            "seconds_to_first_step": rival.first_step,
        }
        for rival in trainers
    }
    result: dict[str, Any] = {"shape": sizes, "matmul_gflops": rate / 1e9, "trainers": rows, **rows["dalsegno"]}
    result |= {"vs_compiled_loop": plain.seconds / ours.seconds, "vs_llm_foundry": None}
    if gpu:
        result["mfu"] = _mfu(tokens * shape.flops_per_token / ours.seconds)
    else:
        result["cost_of_trainer_and_callbacks"] = ours.seconds / bare.seconds - 1
    if peers:  # against whichever of its two settings does better on each count
        result["vs_llm_foundry"] = min(peer.seconds for peer in peers) / ours.seconds
        result["memory_vs_llm_foundry"] = ours.peak_gb / min(peer.peak_gb for peer in peers)
        own, other = time_starts([eager, peers[0]], folder)
        result |= {"first_step_alone": own, "first_step_vs_llm_foundry": own / other}
    return result


def _mfu(flops: float) -> float | None:
    import torch

    from llm.kernels.hardware import listed_flops

    peak = listed_flops(torch.cuda.get_device_name())
    return flops / peak if peak else None


def main() -> None:
    options = parser(__doc__)
    options.add_argument(
        "--shape", action="append", choices=SHAPES, help="default: small on a CPU, 125m and 1b on a GPU"
    )
    options.add_argument("--steps", type=int, default=12, help="timed steps; the median counts")
    options.add_argument("--no-foundry", action="store_true", help="leave llm-foundry out, as on a GPU")
    options.add_argument("--float8", action="store_true", help="also time float8 linear layers; needs torchao")
    options.add_argument("--keep-memory", action="store_true", help="have glibc keep freed memory, for every rival")
    arguments, gpu = options.parse_args(), visible_gpus() > 0
    if arguments.keep_memory:
        os.environ.update(KEEP_MEMORY)
    results = {}
    for name in arguments.shape or (["125m", "1b"] if gpu else ["small"]):
        with tempfile.TemporaryDirectory() as folder:
            foundry = not (gpu or arguments.no_foundry)
            results[name] = compare(SHAPES[name], arguments.steps, gpu, foundry, arguments.float8, Path(folder))
    first, *others = results
    show(results[first] | {name: results[name] for name in others}, arguments.json)


if __name__ == "__main__":
    main()
