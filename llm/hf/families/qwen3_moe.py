"""The Qwen3-MoE family."""

from collections.abc import Mapping

from llm.config.model import MAX_LAYERS, ModelConfig
from llm.hf.families.llama import LLAMA_STYLE_KEYS
from llm.hf.families.qwen3 import Qwen3
from llm.hf.family import HFConfig, HFKey, Settings


class Qwen3Moe(Qwen3):
    """Qwen3 with a softmax-routed mixture of experts in any of its blocks.

    transformers' `mlp_only_layers` lists the blocks without experts, and our `moe.layers` lists those with them.
    """

    model_type = "qwen3_moe"
    architecture = "Qwen3MoeForCausalLM"
    config_keys: Mapping[str, HFKey] = {
        **LLAMA_STYLE_KEYS,
        "bias": HFKey("attention_bias", False),
        "moe.top_k": HFKey("num_experts_per_tok"),
        "moe.num_experts": HFKey("num_experts"),
        "moe.hidden_size": HFKey("moe_intermediate_size"),
        "moe.normalize": HFKey("norm_topk_prob", False),
        "moe.layers": HFKey("mlp_only_layers", None),
    }
    tensor_names: Mapping[str, str] = {
        **Qwen3.tensor_names,
        "ffn.router": "model.layers.{layer}.mlp.gate",
        "ffn.experts.gate": "model.layers.{layer}.mlp.experts.{expert}.gate_proj",
        "ffn.experts.up": "model.layers.{layer}.mlp.experts.{expert}.up_proj",
        "ffn.experts.down": "model.layers.{layer}.mlp.experts.{expert}.down_proj",
    }

    def import_settings(self, hf_config: HFConfig) -> Settings:
        if "num_local_experts" in hf_config:  # transformers 5 has renamed `num_experts`
            hf_config = {"num_experts": hf_config["num_local_experts"], **hf_config}
        settings = super().import_settings(hf_config)

        n_layers = min(settings["n_layers"], MAX_LAYERS)  # more are refused afterwards
        dense_layers = set(settings["moe.layers"] or ())
        sparse_step = hf_config.get("decoder_sparse_step", 1)
        moe_layers = []
        for layer in range(n_layers):
            if layer not in dense_layers and (layer + 1) % sparse_step == 0:
                moe_layers.append(layer)
        settings["moe.layers"] = None if len(moe_layers) == n_layers else moe_layers
        return settings

    def export_settings(self, model: ModelConfig) -> Settings:
        settings = super().export_settings(model)
        moe = model.moe
        if moe:
            settings["moe.hidden_size"] = model.expert_size
            settings["moe.layers"] = [layer for layer in range(model.n_layers) if not moe.is_in(layer)]
            if moe.normalize is None:
                settings["moe.normalize"] = moe.top_k > 1
        return settings
