"""The Mixtral family."""

from collections.abc import Mapping
from typing import Any

from llm.config.model import ModelConfig
from llm.hf.families.llama import LLAMA_STYLE_KEYS
from llm.hf.families.mistral import Mistral
from llm.hf.family import HFKey, Settings


class Mixtral(Mistral):
    """Mistral with a softmax-routed mixture of experts in every block."""

    model_type = "mixtral"
    architecture = "MixtralForCausalLM"
    fixed_settings: Mapping[str, Any] = {"moe.normalize": True}
    config_keys: Mapping[str, HFKey] = {
        **LLAMA_STYLE_KEYS,
        "rope_theta": HFKey("rope_theta", 1e6),
        "norm_eps": HFKey("rms_norm_eps", 1e-5),
        "window_size": HFKey("sliding_window", None),
        "moe.top_k": HFKey("num_experts_per_tok"),
        "moe.num_experts": HFKey("num_local_experts"),
    }
    tensor_names: Mapping[str, str] = {
        **Mistral.tensor_names,
        "ffn.router": "model.layers.{layer}.block_sparse_moe.gate",
        "ffn.experts.gate": "model.layers.{layer}.block_sparse_moe.experts.{expert}.w1",
        "ffn.experts.down": "model.layers.{layer}.block_sparse_moe.experts.{expert}.w2",
        "ffn.experts.up": "model.layers.{layer}.block_sparse_moe.experts.{expert}.w3",
    }

    def export_settings(self, model: ModelConfig) -> Settings:
        settings = super().export_settings(model)
        settings["ffn_hidden_size"] = model.expert_size  # there is no dense MLP, so `intermediate_size` is an expert's
        return settings
