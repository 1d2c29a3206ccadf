"""The dense feed-forward layer."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch.nn.functional as F
from torch import Tensor, nn

from llm.model.context import Context
from llm.model.layers import Linear, init_std
from llm.model.projections import project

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
    def __init__(self, config: ModelConfig, layer: int, hidden: int, activation: Activation) -> None:
        super().__init__()
        width, std = config.d_model, init_std(config, config.d_model)
        bias = config.bias if config.ffn_bias is None else config.ffn_bias
        self.activation = activation
        self.gate = Linear(width, hidden, bias=bias, std=std) if activation == "swiglu" else None
        self.up = Linear(width, hidden, bias=bias, std=std)
        self.down = Linear(hidden, width, bias=bias, std=init_std(config, hidden, residual_of=layer))

    def forward(self, x: Tensor, context: Context) -> tuple[Tensor, None]:
        """Like a mixture of experts, but with no routing to report."""
        if self.gate is None:
            hidden = activate(self.activation, self.up(x), None)
        else:
            gate, up = project(x, [self.gate, self.up])
            hidden = activate(self.activation, up, gate)
        return self.down(hidden), None

    def idle_parameters(self) -> int:
        return 0
