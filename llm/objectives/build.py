"""The objective that a config names."""

from __future__ import annotations

from typing import TYPE_CHECKING

from llm.objectives.base import Objective
from llm.objectives.flow_matching import FlowMatching
from llm.objectives.next_token import NextToken

if TYPE_CHECKING:
    from llm.config.model import ModelConfig
    from llm.config.objective import ObjectiveConfig


def build_objective(config: ObjectiveConfig, model: ModelConfig, seed: int = 0) -> Objective:
    if config.name == "flow_matching":
        return FlowMatching(config, model.vocab_size or 0, seed)
    return NextToken(config.heads if config.name == "multi_token" else 1, config.z_loss)
