"""The `optimizer` and `scheduler` sections."""

import typing
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from llm.config.base import Name, Probability, Section, Span, require

Role = Literal["hidden", "embedding", "output", "router", "filter", "conditioning", "vector"]


class GroupConfig(Section):
    pattern: str | None = None
    lr: NonNegativeFloat | None = None
    weight_decay: NonNegativeFloat | None = None


class _Optimizer(Section):
    clip_norm: PositiveFloat | None = 1.0
    groups: dict[Name, GroupConfig | None] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _groups_choose_something(self) -> Self:
        roles = typing.get_args(Role)
        reason = f"needs a pattern, or the name of a role: {', '.join(roles)}"
        require(*((not g or g.pattern or key in roles, f"groups.{key}", reason) for key, g in self.groups.items()))
        return self


class AdamWConfig(_Optimizer):
    name: Literal["adamw"] = "adamw"
    lr: PositiveFloat = 3e-4
    betas: tuple[Probability, Probability] = (0.9, 0.95)
    eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.1


class MuonConfig(_Optimizer):
    name: Literal["muon"] = "muon"
    lr: PositiveFloat = 0.02
    momentum: Probability = 0.95
    scale: Literal["shape", "adamw"] = "shape"
    adamw_lr: PositiveFloat | None = None
    betas: tuple[Probability, Probability] = (0.9, 0.95)
    eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.0

    @property
    def lr_of_adamw(self) -> float:
        return self.adamw_lr or (self.lr if self.scale == "adamw" else 3e-3)


class ScheduleFreeConfig(_Optimizer):
    name: Literal["schedule_free"] = "schedule_free"
    lr: PositiveFloat = 2.5e-3
    betas: tuple[Annotated[float, Field(gt=0, lt=1)], Probability] = (0.9, 0.999)
    eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.0


class SGDConfig(_Optimizer):
    name: Literal["sgd"] = "sgd"
    lr: PositiveFloat = 0.1
    momentum: Probability = 0.0
    weight_decay: NonNegativeFloat = 0.0


OptimizerConfig = Annotated[AdamWConfig | MuonConfig | ScheduleFreeConfig | SGDConfig, Field(discriminator="name")]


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
