"""The `model` section."""

from typing import Literal, Self

from pydantic import PositiveFloat, PositiveInt, model_validator

from llm.config.base import Probability, Section, require

Activation = Literal["swiglu", "gelu", "gelu_tanh", "relu2"]


class InitConfig(Section):
    std: PositiveFloat | Literal["fan_in"] = 0.02
    embedding_std: PositiveFloat | None = None
    output_std: PositiveFloat | Literal["zero"] | None = None
    residual: Literal["depth", "total_depth", "zero", "plain"] = "depth"


class ModelConfig(Section):
    d_model: PositiveInt
    n_layers: PositiveInt
    n_heads: PositiveInt
    n_kv_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    ffn_hidden_size: PositiveInt | None = None
    vocab_size: PositiveInt | None = None
    pad_vocab_to: PositiveInt = 64
    activation: Activation = "swiglu"
    positions: Literal["rope", "alibi", "learned", "none"] = "rope"
    rope_theta: PositiveFloat = 10_000.0
    rope_layout: Literal["half", "interleaved"] = "half"
    alibi_scale: PositiveFloat = 1.0
    norm: Literal["rmsnorm", "layernorm"] = "rmsnorm"
    norm_eps: PositiveFloat = 1e-5
    qk_norm: bool = False
    embedding_norm: bool = False
    bias: bool = False
    qkv_bias: bool | None = None
    tie_embeddings: bool = False
    logit_soft_cap: PositiveFloat | None = None
    dropout: Probability = 0.0
    attention_dropout: Probability = 0.0
    init: InitConfig = InitConfig()

    @property
    def kv_heads(self) -> int:
        return self.n_kv_heads or self.n_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.d_model // self.n_heads

    @property
    def ffn_size(self) -> int:
        if self.ffn_hidden_size:
            return self.ffn_hidden_size
        # A gated layer has three matrices, so 8/3 of the width costs what 4 does without the gate.
        return -(-8 * self.d_model // (3 * 64)) * 64 if self.activation == "swiglu" else 4 * self.d_model

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        rope, divides = self.positions == "rope", self.head_dim or self.d_model % self.n_heads == 0
        require(
            (divides, "n_heads", f"{self.n_heads} does not divide d_model ({self.d_model})"),
            (self.n_heads % self.kv_heads == 0, "n_kv_heads", f"must divide n_heads ({self.n_heads})"),
            (not (rope and divides and self.head_size % 2), "head_dim", f"RoPE cannot pair up {self.head_size}"),
            (not (self.tie_embeddings and self.init.output_std), "init.output_std", "a tied output has no own values"),
        )
        return self
