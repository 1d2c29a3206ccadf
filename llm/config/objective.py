"""The `objective` section."""

from typing import Literal

from pydantic import NonNegativeFloat

from llm.config.base import Section


class NextTokenConfig(Section):
    name: Literal["next_token"] = "next_token"
    z_loss: NonNegativeFloat = 0.0


ObjectiveConfig = NextTokenConfig
