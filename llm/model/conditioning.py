"""How flow matching's time enters the network: adaLN-Zero, from DiT (Peebles and Xie, arXiv 2212.09748).

The time gives each sublayer a shift and a scale for its input, and a gate for its output.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from llm.model.layers import Linear

FREQUENCIES = 128


class TimeEmbedding(nn.Module):
    """Embeds times [batch] as [batch, width]: sinusoidal features, then a two-layer MLP."""

    def __init__(self, width: int) -> None:
        super().__init__()
        # These are the standard deviations of torch's default, a uniform draw within fan_in^(-1/2).
        self.first = Linear(2 * FREQUENCIES, width, bias=True, std=(6 * FREQUENCIES) ** -0.5)
        self.second = Linear(width, width, bias=True, std=(3 * width) ** -0.5)

    def forward(self, time: Tensor) -> Tensor:
        frequencies = 10_000 ** (-torch.arange(FREQUENCIES, device=time.device) / FREQUENCIES)
        angles = time.float()[:, None] * frequencies
        features = torch.cat([angles.cos(), angles.sin()], dim=1)
        hidden = F.silu(self.first(features))
        return F.silu(self.second(hidden))


class Modulation(Linear):
    """Projects the embedded time to `count` shifts, scales or gates, each [batch, 1, width].

    It starts at zero, so every block starts as the identity.
    """

    def __init__(self, cond_dim: int, width: int, count: int) -> None:
        super().__init__(cond_dim, count * width, bias=True, std=0.0)
        self.count = count

    def forward(self, time: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        return super().forward(time)[:, None].chunk(self.count, dim=-1)


def modulate(x: Tensor, shift: Tensor | None, scale: Tensor | None) -> Tensor:
    """Scale and shift `x`. A model without a time passes None for both."""
    if shift is None or scale is None:
        return x
    return x * (1 + scale) + shift
