"""The GPT-2 family."""

from collections.abc import Mapping
from typing import Any

from llm.config.model import ModelConfig
from llm.hf.family import UNGATED_ACTIVATIONS, Family, HFConfig, HFKey


class GPT2(Family):
    """Learned positions, LayerNorm, an ungated MLP, and one fused projection for queries, keys and values."""

    model_type = "gpt2"
    architecture = "GPT2LMHeadModel"
    activations = UNGATED_ACTIVATIONS
    fixed_settings: Mapping[str, Any] = {"positions": "learned", "norm": "layernorm", "bias": True}
    config_keys: Mapping[str, HFKey] = {
        "d_model": HFKey("n_embd"),
        "n_layers": HFKey("n_layer"),
        "n_heads": HFKey("n_head"),
        "ffn_hidden_size": HFKey("n_inner", None),
        "vocab_size": HFKey("vocab_size"),
        "max_seq_len": HFKey("n_positions"),
        "activation": HFKey("activation_function", "gelu_new"),
        "norm_eps": HFKey("layer_norm_epsilon", 1e-5),
        "tie_embeddings": HFKey("tie_word_embeddings", True),
    }
    tensor_names: Mapping[str, str] = {
        "embedding": "transformer.wte",
        "positions": "transformer.wpe",
        "norm": "transformer.ln_f",
        "output": "lm_head",
        "mixer_norm": "transformer.h.{layer}.ln_1",
        "mixer.q": "transformer.h.{layer}.attn.c_attn",
        "mixer.k": "transformer.h.{layer}.attn.c_attn",
        "mixer.v": "transformer.h.{layer}.attn.c_attn",
        "mixer.out": "transformer.h.{layer}.attn.c_proj",
        "ffn_norm": "transformer.h.{layer}.ln_2",
        "ffn.up": "transformer.h.{layer}.mlp.c_fc",
        "ffn.down": "transformer.h.{layer}.mlp.c_proj",
    }
    transposes_block_weights = True  # transformers' Conv1D

    def to_hf_config(self, model: ModelConfig, max_seq_len: int) -> HFConfig:
        hf_config = super().to_hf_config(model, max_seq_len)
        # GPT-2 is the one class whose dropout is on by default.
        hf_config["embd_pdrop"] = model.dropout
        hf_config["resid_pdrop"] = model.dropout
        hf_config["attn_pdrop"] = model.attention_dropout
        return hf_config
