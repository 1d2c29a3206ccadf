"""With shared weights, logits and gradients are those of transformers' own models."""

import pytest
import torch
import transformers

from llm.objectives.next_token import NextToken
from tests.model.nets import batch_of, build, close, scramble_vectors, tokens


def as_gpt2(ours):
    theirs = {
        "transformer.wte.weight": ours["embedding.weight"][:101],
        "transformer.wpe.weight": ours["positions.weight"],
    }
    for kind in ("weight", "bias"):
        theirs[f"transformer.ln_f.{kind}"] = ours[f"norm.{kind}"]
        for layer in range(2):
            parts = {"ln_1": ["mixer_norm"], "ln_2": ["ffn_norm"], "attn.c_attn": ["mixer.q", "mixer.k", "mixer.v"]}
            parts |= {"attn.c_proj": ["mixer.out"], "mlp.c_fc": ["ffn.up"], "mlp.c_proj": ["ffn.down"]}
            for name, own in parts.items():
                joined = torch.cat([ours[f"blocks.{layer}.{part}.{kind}"] for part in own])
                theirs[f"transformer.h.{layer}.{name}.{kind}"] = joined.t()
    return theirs


def as_llama(ours):
    names = {"embedding": "model.embed_tokens", "output": "lm_head", "blocks": "model.layers", "norm": "model.norm"}
    inner = {
        "mixer": "self_attn",
        "ffn": "mlp",
        "mixer_norm": "input_layernorm",
        "ffn_norm": "post_attention_layernorm",
    }
    inner |= {name: f"{name}_proj" for name in ("q", "k", "v", "gate", "up", "down")} | {"out": "o_proj"}
    theirs = {}
    for name, tensor in ours.items():
        first, *rest = name.split(".")
        theirs[".".join([names[first], *(inner.get(part, part) for part in rest)])] = (
            tensor[:101] if first in ("embedding", "output") else tensor
        )
    return theirs


def compare(net, theirs, convert):
    weights = convert(dict(net.named_parameters()))
    assert weights.keys() == dict(theirs.named_parameters()).keys()
    theirs.eval().load_state_dict(weights, strict=False)
    ids, objective = tokens(), NextToken()
    expected = theirs(ids, labels=ids)
    close(net(ids), expected.logits)
    loss = objective(net, batch_of(objective, ids)).loss
    close(loss, expected.loss)
    loss.backward()
    expected.loss.backward()
    gradients = convert({name: parameter.grad for name, parameter in net.named_parameters()})
    for name, parameter in theirs.named_parameters():
        close(gradients[name], parameter.grad)


def test_gpt2():
    net = build(positions="learned", norm="layernorm", activation="gelu_tanh", bias=True, tie_embeddings=True)
    config = transformers.GPT2Config(vocab_size=101, n_positions=24, n_embd=32, n_layer=2, n_head=4)
    compare(scramble_vectors(net), transformers.GPT2LMHeadModel(config), as_gpt2)


@pytest.mark.parametrize(("kind", "tied"), [("Llama", False), ("Llama", True), ("Qwen3", False)])
def test_llama(kind, tied):
    net = build(n_kv_heads=2, ffn_hidden_size=48, rope_theta=500.0, tie_embeddings=tied, qk_norm=kind == "Qwen3")
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "head_dim": 8,
    }
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=101, num_key_value_heads=2, rope_theta=500.0, rms_norm_eps=1e-5, tie_word_embeddings=tied, **sizes
    )
    compare(scramble_vectors(net), getattr(transformers, f"{kind}ForCausalLM")(config), as_llama)


def as_mixtral(ours, names):
    """transformers 4 has a module for each expert, and 5 stacks them."""
    theirs, block = {}, "block_sparse_moe" if any("block_sparse_moe" in name for name in names) else "mlp"
    for layer in range(2):
        at = f"model.layers.{layer}.{block}"
        gate, up, down = (ours[f"blocks.{layer}.ffn.experts.{name}"].view(4, 48, 32) for name in ("gate", "up", "down"))
        theirs[f"{at}.gate.weight"] = ours[f"blocks.{layer}.ffn.router.weight"]
        if f"{at}.experts.down_proj" in names:
            theirs |= {f"{at}.experts.gate_up_proj": torch.cat([gate, up], dim=1), f"{at}.experts.down_proj": down.mT}
        else:
            matrices = {"w1": gate, "w3": up, "w2": down.mT}
            theirs |= {f"{at}.experts.{e}.{name}.weight": m[e] for name, m in matrices.items() for e in range(4)}
    return theirs | as_llama({name: tensor for name, tensor in ours.items() if ".ffn." not in name})


def test_mixtral():
    net = build(n_kv_heads=2, ffn_hidden_size=48, moe={"num_experts": 4, "top_k": 2, "balance": "none"})
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.MixtralConfig(
        vocab_size=101, num_key_value_heads=2, rope_theta=1e4, num_local_experts=4, **sizes
    )
    theirs = transformers.MixtralForCausalLM(config)
    compare(scramble_vectors(net), theirs, lambda ours: as_mixtral(ours, dict(theirs.named_parameters())))
