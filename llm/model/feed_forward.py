"""The dense feed-forward layer."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch.nn.functional as F
from torch import Tensor, nn

from llm.model.layers import Linear, init_std

if TYPE_CHECKING:
    from llm.config.model import Activation, ModelConfig


def activate(kind: Activation, up: Tensor, gate: Tensor | None) -> Tensor:
    if gate is not None:
        return F.silu(gate) * up
    if kind == "relu2":
        up = F.relu(up)
        return up * up  # Autocast would run square() in float32.
    return F.gelu(up, approximate="tanh" if kind == "gelu_tanh" else "none")


class FeedForward(nn.Module):
    def __init__(self, config: ModelConfig, layer: int, hidden: int) -> None:
        super().__init__()
        width, bias, std = config.d_model, config.bias, init_std(config, config.d_model)
        self.activation = config.activation
        self.gate = Linear(width, hidden, bias=bias, std=std) if config.activation == "swiglu" else None
        self.up = Linear(width, hidden, bias=bias, std=std)
        self.down = Linear(hidden, width, bias=bias, std=init_std(config, hidden, residual_of=layer))

    def forward(self, x: Tensor) -> Tensor:
        return self.down(activate(self.activation, self.up(x), None if self.gate is None else self.gate(x)))
