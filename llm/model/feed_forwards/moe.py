"""The mixture-of-experts layer. E experts of width F on d channels."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from llm.model.context import Context
from llm.model.feed_forwards.backends import Backend, ExpertWeights, sorted_experts
from llm.model.feed_forwards.dense import FeedForward
from llm.model.feed_forwards.router import Router, Routing
from llm.model.initial import InitRequest
from llm.model.layers import init_std

if TYPE_CHECKING:
    from llm.config.model import Activation, ModelConfig, MoEConfig


class Experts(nn.Module):
    """Each matrix is [E·F, d], expert after expert: MegaBlocks' layout, and one that shards evenly for any E."""

    def __init__(self, config: ModelConfig, count: int, layer: int, activation: Activation) -> None:
        super().__init__()
        self.count, self.size, self.activation = count, config.expert_size, activation
        self.stds = init_std(config, config.d_model), init_std(config, self.size, residual_of=layer)
        self.backend: Backend = sorted_experts
        shape = count * self.size, config.d_model
        self.gate = nn.Parameter(torch.empty(shape)) if activation == "swiglu" else None
        self.up = nn.Parameter(torch.empty(shape))
        self.down = nn.Parameter(torch.empty(shape))

    def initial(self, name: str, request: InitRequest) -> Tensor:
        return request.normal(self.stds[name == "down"])

    def forward(self, x: Tensor, weights: Tensor, choices: Tensor) -> Tensor:
        return self.backend(
            x, weights, choices, ExpertWeights(self.gate, self.up, self.down, self.size, self.activation)
        )


class MixtureOfExperts(nn.Module):
    def __init__(self, config: ModelConfig, moe: MoEConfig, layer: int) -> None:
        super().__init__()
        activation, shared = moe.activation or config.activation, moe.shared_experts * config.expert_size
        self.router = Router(moe, config.d_model, init_std(config, config.d_model))
        self.experts = Experts(config, moe.num_experts, layer, activation)
        self.shared = FeedForward(config, layer, shared, activation) if shared else None

    def forward(self, x: Tensor, context: Context) -> tuple[Tensor, Routing]:
        weights, choices, routing = self.router(x, context.real, dropless=context.decoding)
        y = self.experts(x.flatten(0, 1), weights, choices).view_as(x)
        return y if self.shared is None else y + self.shared(x, context)[0], routing

    def idle_parameters(self) -> int:
        count, k = self.experts.count, self.router.config.top_k
        return sum(matrix.numel() for matrix in self.experts.parameters()) // count * (count - k)
