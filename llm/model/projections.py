"""Several linear layers on one input, such as q, k and v."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from llm.kernels.fused_linear import fused_linear
from llm.model.layers import Linear


def project(x: Tensor, layers: Sequence[nn.Linear]) -> Sequence[Tensor]:
    """Each layer's output. In training they come from one matmul.

    Decoding has too few tokens to repay concatenating the weights, and each float8 layer has scales of its own.
    """
    if not torch.is_grad_enabled() or not all(isinstance(layer, Linear) for layer in layers):
        return [layer(x) for layer in layers]
    biases = [layer.bias for layer in layers if layer.bias is not None]
    return fused_linear(x, [layer.weight for layer in layers], biases)
