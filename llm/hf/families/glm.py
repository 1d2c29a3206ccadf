"""The GLM family."""

from collections.abc import Mapping
from typing import Any

from llm.config.model import ModelConfig
from llm.hf.families.llama import LLAMA_STYLE_KEYS, Llama
from llm.hf.family import HFKey, Settings


class Glm(Llama):
    """Llama with partial, interleaved RoPE, and one fused projection for the MLP's gate and up."""

    model_type = "glm"
    architecture = "GlmForCausalLM"
    fixed_settings: Mapping[str, Any] = {"rope_layout": "interleaved"}
    config_keys: Mapping[str, HFKey] = {
        **LLAMA_STYLE_KEYS,
        "head_dim": HFKey("head_dim", 128),
        "norm_eps": HFKey("rms_norm_eps", 1.5625e-7),
        "qkv_bias": HFKey("attention_bias", True),
        "rope_fraction": HFKey("partial_rotary_factor", 0.5),
    }
    tensor_names: Mapping[str, str] = {
        **Llama.tensor_names,
        "ffn.gate": "model.layers.{layer}.mlp.gate_up_proj",
        "ffn.up": "model.layers.{layer}.mlp.gate_up_proj",
    }

    def export_settings(self, model: ModelConfig) -> Settings:
        settings = super().export_settings(model)
        if model.qkv_bias is None:
            settings["qkv_bias"] = model.bias
        return settings
