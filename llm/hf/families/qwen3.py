"""The Qwen3 family."""

from collections.abc import Mapping
from typing import Any

from llm.hf.families.llama import LLAMA_STYLE_KEYS, Llama
from llm.hf.family import HFKey


class Qwen3(Llama):
    """Llama with QK-norm."""

    model_type = "qwen3"
    architecture = "Qwen3ForCausalLM"
    fixed_settings: Mapping[str, Any] = {"qk_norm": True, "ffn_bias": False}
    config_keys: Mapping[str, HFKey] = {
        **LLAMA_STYLE_KEYS,
        "head_dim": HFKey("head_dim", 128),
        "bias": HFKey("attention_bias", False),
    }
    tensor_names: Mapping[str, str] = {
        **Llama.tensor_names,
        "mixer.q_norm": "model.layers.{layer}.self_attn.q_norm",
        "mixer.k_norm": "model.layers.{layer}.self_attn.k_norm",
    }
