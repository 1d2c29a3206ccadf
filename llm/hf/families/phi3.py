"""The Phi-3 family."""

from collections.abc import Mapping

from llm.hf.families.llama import LLAMA_STYLE_KEYS
from llm.hf.families.mistral import Mistral
from llm.hf.family import HFKey


class Phi3(Mistral):
    """Mistral with partial RoPE, and with fused projections in attention and in the MLP.

    It has no RoPE scaling of our kinds: transformers takes its `yarn` for `longrope`, and refuses the others.
    """

    model_type = "phi3"
    architecture = "Phi3ForCausalLM"
    scales_rope = False
    config_keys: Mapping[str, HFKey] = {
        **LLAMA_STYLE_KEYS,
        "n_kv_heads": HFKey("num_key_value_heads", None),
        "norm_eps": HFKey("rms_norm_eps", 1e-5),
        "window_size": HFKey("sliding_window", None),
        "rope_fraction": HFKey("partial_rotary_factor", 1.0),
    }
    tensor_names: Mapping[str, str] = {
        **Mistral.tensor_names,
        "mixer.q": "model.layers.{layer}.self_attn.qkv_proj",
        "mixer.k": "model.layers.{layer}.self_attn.qkv_proj",
        "mixer.v": "model.layers.{layer}.self_attn.qkv_proj",
        "ffn.gate": "model.layers.{layer}.mlp.gate_up_proj",
        "ffn.up": "model.layers.{layer}.mlp.gate_up_proj",
    }
