"""The `objective` section."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from llm.config.base import Section


class NextTokenConfig(Section):
    name: Literal["next_token"] = "next_token"
    z_loss: NonNegativeFloat = 0.0


class MultiTokenConfig(Section):
    name: Literal["multi_token"] = "multi_token"
    heads: PositiveInt = 4
    z_loss: NonNegativeFloat = 0.0


class FlowMatchingConfig(Section):
    name: Literal["flow_matching"] = "flow_matching"
    source: Literal["mask", "uniform"] = "mask"
    loss: Literal["cross_entropy", "generalized_kl"] = "cross_entropy"
    exponent: PositiveFloat = 1.0
    cond_dim: PositiveInt = 128
    sampling_steps: PositiveInt = 1024
    elbo_levels: NonNegativeInt = 4


ObjectiveConfig = Annotated[NextTokenConfig | MultiTokenConfig | FlowMatchingConfig, Field(discriminator="name")]
