"""The GPT, its data and its config, on which whole training steps are timed."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.common import foundry_python
from benchmarks.interleaved import Worker
from llm.data.mds import SplitWriter
from llm.data.tokenizer import END_OF_TEXT, load_tokenizer
from llm.stores.local import LocalStore

_BATCHES_OF_DATA = 64
_FIRST_TOKEN_ID = 257  # past the ids of the byte tokenizer, so that no token ends a document


class Shape(NamedTuple):
    """The sizes of a GPT and of its batch."""

    width: int
    layers: int
    heads: int
    length: int  # the sequence length
    vocab: int
    rows: int  # sequences in a batch
    microbatch: int

    @property
    def tokens_per_step(self) -> int:
        return self.rows * self.length

    @property
    def flops_per_token(self) -> int:
        """The FLOPs of matmuls only, with attention counted as if it were not causal."""
        matrix_parameters = 12 * self.layers * self.width**2 + self.vocab * self.width
        attention_flops = 12 * self.layers * self.width * self.length
        return 6 * matrix_parameters + attention_flops


SHAPES = {
    "small": Shape(width=256, layers=4, heads=4, length=256, vocab=50_304, rows=8, microbatch=8),
    "blocks": Shape(width=512, layers=8, heads=8, length=512, vocab=4_096, rows=4, microbatch=4),
    "125m": Shape(width=768, layers=12, heads=12, length=2048, vocab=50_368, rows=64, microbatch=16),
    "1b": Shape(width=2048, layers=24, heads=16, length=2048, vocab=50_368, rows=32, microbatch=8),
}


def write_data(folder: Path, shape: Shape) -> None:
    """Write random token ids as int32 shards, which both trainers read, and a stand-in tokenizer for llm-foundry."""
    store = LocalStore(folder)
    num_tokens = _BATCHES_OF_DATA * shape.tokens_per_step
    token_ids = np.random.default_rng(0).integers(_FIRST_TOKEN_ID, shape.vocab, num_tokens, np.int32)
    writer = SplitWriter(store, "data", shape.length, np.dtype("int32"), shard_size=2**26)
    writer.add_tokens(token_ids)
    writer.finish()
    store.write_json("data/index.json", {"version": 2, "shards": writer.shards})

    store.write("tokenizer/tokenizer.json", load_tokenizer("bytes").serialized)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END_OF_TEXT, "pad_token": END_OF_TEXT}
    store.write_json("tokenizer/tokenizer_config.json", settings)


def write_config(folder: Path, shape: Shape) -> str:
    """Write Dal Segno's config for the data in `folder`, and return its path."""
    config = {
        "model": {
            "d_model": shape.width,
            "n_layers": shape.layers,
            "n_heads": shape.heads,
            "vocab_size": shape.vocab,
            "activation": "gelu",
            "norm": "layernorm",
            "positions": "learned",
            "tie_embeddings": True,
        },
        "data": {"path": str(folder / "data"), "tokenizer": "bytes"},
        "optimizer": {"lr": 1e-4},
        "max_seq_len": shape.length,
        "max_duration": "100000ba",
        "global_train_batch_size": shape.rows,
        "device_train_microbatch_size": shape.microbatch,
        "compile": True,
        "save_folder": None,
    }
    path = folder / "ours.yaml"
    path.write_text(json.dumps(config))
    return str(path)


def foundry_worker(name: str, folder: Path, shape: Shape, **settings: Any) -> Worker:
    """Return a worker in which llm-foundry trains the same GPT on the data in `folder`."""
    paths = {"data": str(folder / "data"), "tokenizer": str(folder / "tokenizer")}
    return Worker(name, "train_foundry", foundry_python(), shape=shape._asdict(), **paths, **settings)
