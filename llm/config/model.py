"""The `model` section."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from llm.config.base import Probability, Section, require

Activation = Literal["swiglu", "gelu", "gelu_tanh", "relu2"]
Mixer = Literal["attention", "window", "spectral"]


class InitConfig(Section):
    std: PositiveFloat | Literal["fan_in"] = 0.02
    embedding_std: PositiveFloat | None = None
    output_std: PositiveFloat | Literal["zero"] | None = None
    residual: Literal["depth", "total_depth", "zero", "plain"] = "depth"


class MoEConfig(Section):
    num_experts: Annotated[int, Field(ge=2)]
    top_k: PositiveInt
    hidden_size: PositiveInt | None = None
    activation: Activation | None = None
    every: PositiveInt = 1
    layers: tuple[NonNegativeInt, ...] | None = None
    shared_experts: NonNegativeInt = 0
    scores: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool | None = None
    jitter: Probability = 0.0
    capacity_factor: PositiveFloat | None = None
    balance: Literal["per_sequence", "megablocks", "loss_free", "none"] = "per_sequence"
    balance_weight: NonNegativeFloat = 0.1
    bias_step: PositiveFloat = 1e-3
    z_loss: NonNegativeFloat = 0.0
    backend: Literal["auto", "sorted", "grouped", "megablocks"] = "auto"

    def is_in(self, layer: int) -> bool:
        return layer % self.every == 0 if self.layers is None else layer in self.layers

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        require(
            (self.top_k <= self.num_experts, "top_k", f"is more than num_experts ({self.num_experts})"),
            (self.layers is None or (self.layers and self.every == 1), "layers", "must name blocks, in place of every"),
            (not (self.normalize and self.top_k == 1), "normalize", "with top_k 1 it leaves the router no gradient"),
        )
        return self


class SpectralConfig(Section):
    num_filters: PositiveInt = 24
    form: Literal["tensordot", "original", "full"] = "tensordot"
    use_hankel_l: bool = False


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
    ffn_bias: bool | None = None
    output_bias: bool = False
    tie_embeddings: bool = False
    logit_soft_cap: PositiveFloat | None = None
    dropout: Probability = 0.0
    attention_dropout: Probability = 0.0
    attention_soft_cap: PositiveFloat | None = None
    mixers: Annotated[tuple[Mixer, ...], Field(min_length=1)] = ("attention",)
    window_size: PositiveInt = 1024
    spectral: SpectralConfig = SpectralConfig()
    moe: MoEConfig | None = None
    init: InitConfig = InitConfig()

    def mixer(self, layer: int) -> Mixer:
        return self.mixers[layer % len(self.mixers)]

    @property
    def expert_size(self) -> int:
        return (self.moe and self.moe.hidden_size) or self.ffn_size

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
        last_moe = max((self.moe and self.moe.layers) or [0])
        require(
            (last_moe < self.n_layers, "moe.layers", f"blocks count from 0, and there are {self.n_layers}"),
            (len(self.mixers) <= self.n_layers, "mixers", f"names more than the {self.n_layers} layers"),
            (divides, "n_heads", f"{self.n_heads} does not divide d_model ({self.d_model})"),
            (self.n_heads % self.kv_heads == 0, "n_kv_heads", f"must divide n_heads ({self.n_heads})"),
            (not (rope and divides and self.head_size % 2), "head_dim", f"RoPE cannot pair up {self.head_size}"),
            (not (self.tie_embeddings and self.init.output_std), "init.output_std", "a tied output has no own values"),
        )
        return self
