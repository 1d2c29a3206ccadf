"""The smallest parts. Constructors declare shapes only; `initial` gives each tensor's first values."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from llm.model.initial import InitRequest

if TYPE_CHECKING:
    from llm.config.model import ModelConfig


def init_std(config: ModelConfig, fan_in: int, residual_of: int | None = None) -> float:
    """The spread of a matrix's first values. `residual_of` is the block whose residual stream it writes to."""
    std = fan_in**-0.5 if config.init.std == "fan_in" else config.init.std
    if residual_of is None or config.init.residual == "plain":
        return std
    if config.init.residual == "zero":
        return 0.0
    return std / math.sqrt(2 * (residual_of + 1 if config.init.residual == "depth" else config.n_layers))


class Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int, *, bias: bool, std: float) -> None:
        super().__init__(inputs, outputs, bias)
        self.std = std

    def initial(self, name: str, request: InitRequest) -> Tensor:
        return request.normal(self.std if name == "weight" else 0.0)


class Bias(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.empty(width))

    def initial(self, name: str, request: InitRequest) -> Tensor:
        return request.full(0.0)


def matrix_flops(module: nn.Module) -> int:
    """For one token through every matrix of a module: a product forward, and two backward."""
    return 6 * sum(parameter.numel() for parameter in module.parameters() if parameter.ndim > 1)


class Embedding(nn.Module):
    """One vector per id. The rows that pad `used` up to a multiple of `pad_to` start at zero and stay there."""

    def __init__(self, used: int, width: int, std: float, pad_to: int = 1) -> None:
        super().__init__()
        self.used, self.std = used, std
        self.weight = nn.Parameter(torch.empty(-(-used // pad_to) * pad_to, width))

    def forward(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.weight)

    def initial(self, name: str, request: InitRequest) -> Tensor:
        return request.normal(self.std, rows=self.used)


class Norm(nn.Module):
    """RMSNorm or LayerNorm, computed in float32 whatever the input's type."""

    def __init__(self, config: ModelConfig, width: int) -> None:
        super().__init__()
        self.eps, self.centred = config.norm_eps, config.norm == "layernorm"
        self.weight = nn.Parameter(torch.empty(width))
        self.bias = nn.Parameter(torch.empty(width)) if self.centred and config.bias else None

    def forward(self, x: Tensor) -> Tensor:
        gain = self.weight.float()
        if self.centred:
            bias = None if self.bias is None else self.bias.float()
            return F.layer_norm(x.float(), gain.shape, gain, bias, self.eps).type_as(x)
        return F.rms_norm(x.float(), gain.shape, gain, self.eps).type_as(x)

    def initial(self, name: str, request: InitRequest) -> Tensor:
        return request.full(1.0 if name == "weight" else 0.0)
