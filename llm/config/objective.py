"""The `objective` section. Every loss is a mean over the scored tokens of the global batch."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from llm.config.base import Section
from llm.config.custom import CustomConfig


class NextTokenConfig(Section):
    """Next-token prediction."""

    name: Literal["next_token"] = "next_token"
    z_loss: NonNegativeFloat = 0.0
    """The weight of the z-loss, the squared log-sum-exp of the logits."""


class MultiTokenConfig(Section):
    """Multi-token prediction, with one of the model's last blocks as the head for each future token."""

    name: Literal["multi_token"] = "multi_token"
    heads: PositiveInt = 4
    """How many future tokens are predicted."""
    z_loss: NonNegativeFloat = 0.0
    """The weight of the z-loss, the squared log-sum-exp of the logits."""


class FlowMatchingConfig(Section):
    """Discrete flow matching: the model sees a noised sequence in both directions, and predicts the clean one."""

    name: Literal["flow_matching"] = "flow_matching"
    source: Literal["mask", "uniform"] = "mask"
    """The noise: one extra mask token, or uniformly drawn tokens."""
    loss: Literal["cross_entropy", "generalized_kl"] = "cross_entropy"
    """The loss. `generalized_kl` is weighted by the jump rate, and draws times below 0.999."""
    exponent: PositiveFloat = 1.0
    """The n of the schedule: at time t, a token is clean with probability t^n."""
    cond_dim: PositiveInt = 128
    """The width of the time embedding."""
    sampling_steps: PositiveInt = 1024
    """Euler steps for a sample, unless `--steps` is given."""
    elbo_levels: NonNegativeInt = 4
    """Noise levels for the ELBO of each validation sequence, at one forward pass each. 0 turns the ELBO off."""


class CustomObjectiveConfig(CustomConfig):
    """[A loss of your own](extending.md#an-objective): a subclass of `dalsegno.CausalObjective`."""

    name: Literal["custom"] = "custom"


ObjectiveConfig = Annotated[
    NextTokenConfig | MultiTokenConfig | FlowMatchingConfig | CustomObjectiveConfig, Field(discriminator="name")
]
