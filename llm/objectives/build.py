"""Build the objective that a config names."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor, nn

from llm.custom import build_custom_object
from llm.errors import UserError
from llm.model.transformer import HeadSpec
from llm.objectives.base import Objective
from llm.objectives.causal import CausalObjective
from llm.objectives.flow_matching import FlowMatching
from llm.objectives.next_token import NextToken

if TYPE_CHECKING:
    from llm.config.model import ModelConfig
    from llm.config.objective import CustomObjectiveConfig, ObjectiveConfig


def build_objective(config: ObjectiveConfig, model: ModelConfig, seed: int = 0) -> Objective:
    """The objective to train with. For a `target`, this imports the user's code."""
    if config.name == "custom":
        return _build_custom(config)
    return build_scoring_objective(config, model, seed)


def build_scoring_objective(config: ObjectiveConfig, model: ModelConfig, seed: int = 0) -> Objective:
    """The objective with which to load and score a stored model. This never imports a user's code.

    A user's objective trains an ordinary causal model, so next-token prediction stands in for it.
    """
    if config.name == "custom":
        return NextToken()
    if config.name == "flow_matching":
        return FlowMatching(config, model.vocab_size or 0, seed)
    if config.name == "multi_token":
        return NextToken(config.heads, config.z_loss)
    return NextToken(z_loss=config.z_loss)


def _build_custom(config: CustomObjectiveConfig) -> CausalObjective:
    objective = build_custom_object("objective", config)
    if not isinstance(objective, CausalObjective):
        raise UserError(f"objective: {config.target} is not a dalsegno.CausalObjective.")
    if objective.head_spec != HeadSpec():
        raise UserError(f"objective: {config.target} sets head_spec. Its model must be causal, with one head.")
    if _has_trainable_parameters(objective):
        raise UserError(
            f"objective: {config.target} has trainable parameters, which would be neither updated nor saved. "
            "Freeze them with requires_grad_(False), or make them part of the model."
        )
    return objective


def _has_trainable_parameters(objective: CausalObjective) -> bool:
    for value in (objective, *vars(objective).values()):
        if isinstance(value, Tensor) and value.requires_grad:
            return True
        if isinstance(value, nn.Module) and any(parameter.requires_grad for parameter in value.parameters()):
            return True
    return False
