"""The transformers classes that can hold one of our models, and their configs in both directions."""

from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from llm.checkpoint.description import ModelDescription, differences, flatten
from llm.config.model import ModelConfig
from llm.errors import UserError

Config = dict[str, Any]
_NEEDED = object()
_ACTIVATIONS = {"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "relu2": "relu2"}
_GATED = {"silu": "swiglu", "swish": "swiglu"}
# What our network cannot reproduce in any family, unless it has the value given here.
_PLAIN = {
    "quantization_config": None, "auto_map": None, "partial_rotary_factor": 1, "rope_interleaved": False,
    "use_sliding_window": False, "add_cross_attention": False, "is_causal": True, "use_bias": True,
    "scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False,
}  # fmt: skip


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    keys: dict[str, tuple[str, Any]]  # ours: (theirs, the class's default)
    fixed: Config = field(default_factory=dict)  # ours, where they have no key

    @property
    def activations(self) -> dict[str, str]:
        return _ACTIVATIONS if self.fixed.get("norm") == "layernorm" else _GATED


def _llama_keys(theta: float = 1e4, eps: float = 1e-6, **more: tuple[str, Any]) -> dict[str, tuple[str, Any]]:
    return {
        "d_model": ("hidden_size", _NEEDED),
        "n_layers": ("num_hidden_layers", _NEEDED),
        "n_heads": ("num_attention_heads", _NEEDED),
        "n_kv_heads": ("num_key_value_heads", _NEEDED),
        "head_dim": ("head_dim", None),
        "ffn_hidden_size": ("intermediate_size", _NEEDED),
        "vocab_size": ("vocab_size", _NEEDED),
        "max_seq_len": ("max_position_embeddings", _NEEDED),
        "activation": ("hidden_act", "silu"),
        "rope_theta": ("rope_theta", theta),
        "norm_eps": ("rms_norm_eps", eps),
        "tie_embeddings": ("tie_word_embeddings", False),
    } | more


_GPT2 = {
    "d_model": ("n_embd", _NEEDED),
    "n_layers": ("n_layer", _NEEDED),
    "n_heads": ("n_head", _NEEDED),
    "ffn_hidden_size": ("n_inner", None),
    "vocab_size": ("vocab_size", _NEEDED),
    "max_seq_len": ("n_positions", _NEEDED),
    "activation": ("activation_function", "gelu_new"),
    "norm_eps": ("layer_norm_epsilon", 1e-5),
    "tie_embeddings": ("tie_word_embeddings", True),
}
_BIAS, _TOP_K = ("attention_bias", False), {"moe.top_k": ("num_experts_per_tok", _NEEDED)}
_LLAMA = _llama_keys(n_kv_heads=("num_key_value_heads", None), bias=_BIAS, ffn_bias=("mlp_bias", False))
_STARCODER2 = _llama_keys(
    activation=("hidden_act", "gelu_pytorch_tanh"),
    norm_eps=("norm_epsilon", 1e-5),
    tie_embeddings=("tie_word_embeddings", True),
    window_size=("sliding_window", None),
)
_MIXTRAL = _llama_keys(1e6, 1e-5, window_size=("sliding_window", None)) | _TOP_K
_MIXTRAL |= {"moe.num_experts": ("num_local_experts", _NEEDED)}
_QWEN3_MOE = _llama_keys(bias=_BIAS) | _TOP_K
_QWEN3_MOE |= {
    "moe.num_experts": ("num_experts", _NEEDED),
    "moe.hidden_size": ("moe_intermediate_size", _NEEDED),
    "moe.normalize": ("norm_topk_prob", False),
    "moe.layers": ("mlp_only_layers", None),
}
_QWEN3 = {"qk_norm": True, "ffn_bias": False}
# An export takes the first that holds the model.
FAMILIES = (
    Family("gpt2", "GPT2LMHeadModel", _GPT2, {"positions": "learned", "norm": "layernorm", "bias": True}),
    Family("llama", "LlamaForCausalLM", _LLAMA),
    Family("mistral", "MistralForCausalLM", _llama_keys(window_size=("sliding_window", 4096))),
    Family("qwen3", "Qwen3ForCausalLM", _llama_keys(head_dim=("head_dim", 128), bias=_BIAS), _QWEN3),
    Family("starcoder2", "Starcoder2ForCausalLM", _STARCODER2, {"norm": "layernorm", "bias": True}),
    Family("mixtral", "MixtralForCausalLM", _MIXTRAL, {"moe.normalize": True}),
    Family("qwen3_moe", "Qwen3MoeForCausalLM", _QWEN3_MOE, _QWEN3),
)


def read_config(config: Any, where: str) -> tuple[Family, ModelDescription]:
    kind = config.get("model_type") if isinstance(config, dict) else None
    family = next((family for family in FAMILIES if family.model_type == kind), None)
    if family is None:
        known = ", ".join(family.model_type for family in FAMILIES)
        raise UserError(f"{where} has the model_type {kind!r}. Those that can be imported are {known}.")
    try:
        return family, _describe(family, _in_one_spelling(config))
    except ValidationError as error:
        found = error.errors()[0]
        reason = f"{'.'.join(map(str, found['loc']))}: {found['msg'].removeprefix('Value error, ')}"
    except (ValueError, TypeError) as error:
        reason = str(error)
    raise UserError(f"{where} cannot be imported: {reason}.")


def _in_one_spelling(config: Config) -> Config:
    """transformers 5 has moved RoPE's settings into a section, and renamed the count of experts."""
    config = dict(config)
    for key in ("rope_parameters", "rope_scaling"):
        rope = dict(config.get(key) or {})
        config |= {name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope}
        if any(name not in ("rope_type", "type") or value != "default" for name, value in rope.items()):
            raise ValueError(f"it scales RoPE ({key} is {rope})")
    if "num_local_experts" in config:
        config.setdefault("num_experts", config["num_local_experts"])
    return config


def _describe(family: Family, config: Config) -> ModelDescription:
    odd = [f"{key} is {config[key]}" for key, plain in _PLAIN.items() if config.get(key) not in (None, plain)]
    if len(kinds := set(config.get("layer_types") or ())) > 1:
        odd.append(f"layer_types mixes {' and '.join(sorted(kinds))}")
    if family.architecture not in (config.get("architectures") or [family.architecture]):
        odd.append(f"architectures is {config['architectures']}, not {family.architecture}")
    values = {ours: config.get(theirs, default) for ours, (theirs, default) in family.keys.items()}
    odd += [f"config.json lacks {family.keys[ours][0]}" for ours, value in values.items() if value is _NEEDED]
    if values["activation"] not in family.activations:
        odd.append(f"{family.keys['activation'][0]} is {values['activation']}")
    if odd:
        raise ValueError("; ".join(odd))

    values |= family.fixed | {"activation": family.activations[values["activation"]]}
    if window := values.pop("window_size", None):
        values |= {"mixers": ("window",), "window_size": window - 1}  # theirs counts the query's own key
    if "moe.layers" in values:
        dense, step = values["moe.layers"] or (), config.get("decoder_sparse_step", 1)
        layers = [layer for layer in range(values["n_layers"]) if layer not in dense and (layer + 1) % step == 0]
        values["moe.layers"] = None if len(layers) == values["n_layers"] else layers
    moe = {key.removeprefix("moe."): values.pop(key) for key in list(values) if key.startswith("moe.")}
    length = values.pop("max_seq_len")
    return ModelDescription.model_validate({"model": values | {"moe": moe or None}, "max_seq_len": length})


def write_config(family: Family, model: ModelConfig, max_seq_len: int) -> Config:
    """The nearest that the family comes to the model."""
    moe, names = model.moe, {ours: theirs for theirs, ours in reversed(family.activations.items())}
    values = flatten(model.model_dump()) | {
        "max_seq_len": max_seq_len,
        "n_kv_heads": model.kv_heads,
        "head_dim": model.head_size,
        "ffn_hidden_size": model.ffn_size,
        "activation": names.get(model.activation, family.keys["activation"][1]),
        "bias": bool(model.bias or model.qkv_bias),
        "ffn_bias": model.bias if model.ffn_bias is None else model.ffn_bias,
        "window_size": model.window_size + 1 if "window" in model.mixers else None,
    }
    if moe:
        values |= {
            "moe.hidden_size": model.expert_size,
            "moe.normalize": moe.top_k > 1 if moe.normalize is None else moe.normalize,
            "moe.layers": [layer for layer in range(model.n_layers) if not moe.is_in(layer)],
        }
    if family.model_type == "mixtral":
        values["ffn_hidden_size"] = model.expert_size
    config = {theirs: values.get(ours) for ours, (theirs, _) in family.keys.items()}
    if family.model_type == "gpt2":  # the one class whose dropout is on by default
        config |= {"embd_pdrop": model.dropout, "resid_pdrop": model.dropout, "attn_pdrop": model.attention_dropout}
    return {"architectures": [family.architecture], "model_type": family.model_type} | config


def nearest_family(model: ModelConfig, max_seq_len: int) -> tuple[Family, list[str]]:
    """A family, and the settings that it cannot hold: none, if any family holds the model."""
    found = []
    for family in FAMILIES:
        try:
            held = read_config(write_config(family, model, max_seq_len), "")[1].model
        except UserError:
            continue  # such as a family of mixtures, for a dense model
        lacking = [
            f"model.{key}={str(ours).lower()}"
            for key, (ours, _) in differences(model, held).items()
            # Rows can be put in another order, and a bias that we lack can be zero.
            if key != "rope_layout" and not (key in ("bias", "qkv_bias", "ffn_bias") and not ours)
        ]
        if model.moe and model.moe.capacity_factor:
            lacking.append(f"model.moe.capacity_factor={model.moe.capacity_factor}")
        found.append((bool(model.moe) != bool(held.moe), len(lacking), family, lacking))
    if not found:  # GPT-2 takes only heads that divide the width, and the others only those that RoPE can pair up
        return FAMILIES[0], [f"model.head_dim={model.head_size}"]
    return min(found, key=lambda entry: entry[:2])[2:]
