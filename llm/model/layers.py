"""Linear, embedding and norm layers. Constructors declare only shapes, and `init_values` gives the initial values."""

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
    """The standard deviation of a matrix's initial values.

    For a matrix that writes to the residual stream, `residual_of` is the index of its block.
    """
    init = config.init
    std = fan_in**-0.5 if init.std == "fan_in" else init.std
    if residual_of is None or init.residual == "plain":
        return std
    if init.residual == "zero":
        return 0.0
    depth = residual_of + 1 if init.residual == "depth" else config.n_layers
    return std / math.sqrt(2 * depth)


class Linear(nn.Linear):
    """`nn.Linear` whose weight starts as a normal draw with this `std`, and whose bias starts at zero."""

    def __init__(self, in_features: int, out_features: int, *, bias: bool, std: float) -> None:
        super().__init__(in_features, out_features, bias)
        self.std = std

    def init_values(self, name: str, request: InitRequest) -> Tensor:
        if name == "weight":
            return request.normal(self.std)
        return request.full(0.0)


class Bias(nn.Module):
    """A bias vector by itself, which starts at zero."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.empty(size))

    def init_values(self, name: str, request: InitRequest) -> Tensor:
        return request.full(0.0)


class Embedding(nn.Module):
    """One vector for each id. The rows that pad the matrix to a multiple of `pad_to` start at zero and stay there."""

    def __init__(self, num_embeddings: int, width: int, std: float, pad_to: int = 1) -> None:
        super().__init__()
        self.num_embeddings = num_embeddings
        self.std = std
        padded_size = math.ceil(num_embeddings / pad_to) * pad_to
        self.weight = nn.Parameter(torch.empty(padded_size, width))

    def forward(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.weight)

    def init_values(self, name: str, request: InitRequest) -> Tensor:
        return request.normal(self.std, rows=self.num_embeddings)


class Norm(nn.Module):
    """RMSNorm or LayerNorm, computed in float32 whatever the input's dtype."""

    def __init__(self, config: ModelConfig, width: int) -> None:
        super().__init__()
        self.eps = config.norm_eps
        self.is_layer_norm = config.norm == "layernorm"
        self.weight = nn.Parameter(torch.empty(width))
        self.bias = nn.Parameter(torch.empty(width)) if self.is_layer_norm and config.bias else None

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.float()
        if self.is_layer_norm:
            bias = None if self.bias is None else self.bias.float()
            return F.layer_norm(x.float(), weight.shape, weight, bias, self.eps).type_as(x)
        return F.rms_norm(x.float(), weight.shape, weight, self.eps).type_as(x)

    def init_values(self, name: str, request: InitRequest) -> Tensor:
        return request.full(1.0 if name == "weight" else 0.0)
