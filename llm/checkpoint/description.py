"""What has to be known of a model before its weights mean anything."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, PositiveInt, field_validator

from llm.config.base import Section
from llm.config.model import ModelConfig
from llm.config.objective import NextTokenConfig, ObjectiveConfig

# These keys of `model` leave the meaning of the weights as it is.
TRAINING_ONLY = (
    "dropout", "attention_dropout", "init.", "moe.backend", "moe.balance_weight", "moe.bias_step", "moe.z_loss",
    "moe.jitter", "moe.capacity_factor",
)  # fmt: skip
_MASKS = ("document_masking", "random_window", "target_mask_left", "target_mask_individual", "squash_mask_left")


class Description(Section):
    model: ModelConfig
    max_seq_len: PositiveInt
    objective: ObjectiveConfig = NextTokenConfig()
    masks: dict[str, Any] = Field(default_factory=dict)  # the keys of `data` that decide what a row's loss is

    @field_validator("masks")
    @classmethod
    def _only_masks(cls, masks: dict[str, Any]) -> dict[str, Any]:
        """With other keys of `data`, a stored model could choose the data that it is scored on."""
        if others := masks.keys() - set(_MASKS):
            raise ValueError(f"{sorted(others)} are not mask settings")
        return masks

    @classmethod
    def of_run(cls, config: Mapping[str, Any]) -> Self:
        masks = {key: value for key, value in config["data"].items() if key in _MASKS}
        return cls(**{key: config[key] for key in ("model", "max_seq_len", "objective")}, masks=masks)


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def differences(one: ModelConfig, other: ModelConfig) -> dict[str, tuple[Any, Any]]:
    """The keys by which two models compute differently, however their configs spell them."""
    first, second = _meaning(one), _meaning(other)
    # A key that only one has follows from a key in which they differ, such as `rope_theta` from `positions`.
    return {key: (value, second[key]) for key, value in first.items() if second.get(key, value) != value}


def _meaning(model: ModelConfig) -> dict[str, Any]:
    layers, moe = range(model.n_layers), model.moe
    mixers = [model.mixer(layer) for layer in layers]
    period = next(size for size in range(1, len(mixers) + 1) if mixers[size:] == mixers[:-size])
    values = flatten(model.model_dump()) | {
        "n_kv_heads": model.kv_heads,
        "head_dim": model.head_size,
        "ffn_hidden_size": model.ffn_size,
        "qkv_bias": model.bias if model.qkv_bias is None else model.qkv_bias,
        "ffn_bias": model.bias if model.ffn_bias is None else model.ffn_bias,
        "mixers": mixers[:period],
        "moe.num_experts": moe and moe.num_experts,
    }
    dense = moe is None or not all(map(moe.is_in, layers))
    if moe:
        values |= {
            "moe.hidden_size": model.expert_size,
            "moe.activation": moe.activation or model.activation,
            "moe.layers": [layer for layer in layers if moe.is_in(layer)] if dense else "all",
            "moe.normalize": moe.top_k > 1 if moe.normalize is None else moe.normalize,
            "moe.balance": "loss_free" if moe.balance == "loss_free" else "not loss_free",
        }
    idle = {
        "rope_": model.positions != "rope",
        "alibi_": model.positions != "alibi",
        "window_": "window" not in mixers,
        "spectral.": "spectral" not in mixers,
        "activation": not dense,
        "ffn_hidden_size": not dense,
        "ffn_bias": not (dense or (moe and moe.shared_experts)),
    }
    left_out = (*TRAINING_ONLY, "pad_vocab_to", "moe.every", *(prefix for prefix, holds in idle.items() if holds))
    return {key: value for key, value in values.items() if key != "moe" and not key.startswith(left_out)}
