"""Small models of transformers' own classes, and ours as stored folders."""

import json

import torch
import transformers

from dalsegno.commands import eval_rank
from llm.checkpoint.description import ModelDescription
from llm.checkpoint.export import write_export
from llm.data.tokenizer import load_tokenizer
from llm.objectives.build import build_objective
from tests.harness import Launch
from tests.model.nets import build, scramble_vectors

LLAMA = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA |= {"num_key_value_heads": 2, "max_position_embeddings": 24, "rope_theta": 500.0}
GPT2 = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 24}


def save_stock(folder, kind="Llama", **settings):
    """With the byte tokenizer, and in several files."""
    torch.manual_seed(0)
    common = {"vocab_size": 257, "initializer_range": 0.15, "bos_token_id": None, "eos_token_id": 256}
    config = getattr(transformers, f"{kind}Config")(**(GPT2 if kind == "GPT2" else LLAMA) | common | settings)
    model = scramble_vectors(transformers.AutoModelForCausalLM.from_config(config)).eval()
    model.save_pretrained(folder, max_shard_size="40KB")
    (folder / "tokenizer.json").write_bytes(load_tokenizer("bytes").serialized)
    return model


def load_stock(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).float().eval()


def save_ours(folder, objective=None, seed=0, length=24, **settings):
    settings = {"vocab_size": 257} | settings
    described = ModelDescription(
        model=build(**settings).config, max_seq_len=length, objective=objective or {"name": "next_token"}
    )
    net = scramble_vectors(
        build(length, seed, build_objective(described.objective, described.model).head_spec, **settings)
    )
    write_export(folder, net, described, load_tokenizer("bytes"), torch.float32, {})
    return net.eval()


def scored(folder, ranks=1, code=0, **job):
    """What `dalsegno eval --json` prints, from forked ranks; or the message, if it is to fail."""
    launch = Launch(folder, eval_rank.main, (json.dumps(job | {"as_json": True, "device": "cpu"}),), ranks)
    launch.expect(code)
    return launch.output if code else json.loads(launch.output[launch.output.index("{\n") :])
