"""The `optimizer` and `scheduler` sections."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from llm.config.base import Probability, Section, Span


class _Optimizer(Section):
    clip_norm: PositiveFloat | None = 1.0


class AdamWConfig(_Optimizer):
    name: Literal["adamw"] = "adamw"
    lr: PositiveFloat = 3e-4
    betas: tuple[Probability, Probability] = (0.9, 0.95)
    eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.1


class SGDConfig(_Optimizer):
    name: Literal["sgd"] = "sgd"
    lr: PositiveFloat = 0.1
    momentum: Probability = 0.0
    weight_decay: NonNegativeFloat = 0.0


OptimizerConfig = Annotated[AdamWConfig | SGDConfig, Field(discriminator="name")]


class ConstantConfig(Section):
    name: Literal["constant"] = "constant"
    t_warmup: Span = "0ba"


class DecayConfig(Section):
    name: Literal["cosine", "linear"] = "cosine"
    t_warmup: Span = "0ba"
    alpha_f: Annotated[float, Field(ge=0, le=1)] = 0.1


class WSDConfig(Section):
    name: Literal["wsd"] = "wsd"
    t_warmup: Span = "0ba"
    t_decay: Span = "0.2dur"
    shape: Literal["linear", "sqrt"] = "linear"
    alpha_f: Annotated[float, Field(ge=0, le=1)] = 0.0


SchedulerConfig = Annotated[ConstantConfig | DecayConfig | WSDConfig, Field(discriminator="name")]
