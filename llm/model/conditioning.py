"""How a flow's time enters the network: as a shift, a scale and a gate around each layer (Peebles and Xie's DiT)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from llm.model.layers import Linear

FREQUENCIES = 128


class TimeEmbedding(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        # The spread of torch's default, a uniform within fan-in^(-1/2).
        self.first = Linear(2 * FREQUENCIES, width, bias=True, std=(6 * FREQUENCIES) ** -0.5)
        self.second = Linear(width, width, bias=True, std=(3 * width) ** -0.5)

    def forward(self, time: Tensor) -> Tensor:
        angles = time.float()[:, None] * 10_000 ** (-torch.arange(FREQUENCIES, device=time.device) / FREQUENCIES)
        return F.silu(self.second(F.silu(self.first(torch.cat([angles.cos(), angles.sin()], dim=1)))))


class Modulation(Linear):
    """It starts at zero, so every block starts as the identity."""

    def __init__(self, cond_dim: int, width: int, count: int) -> None:
        super().__init__(cond_dim, count * width, bias=True, std=0.0)
        self.count = count

    def forward(self, time: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        return super().forward(time)[:, None].chunk(self.count, dim=-1)


def modulate(x: Tensor, shift: Tensor | None, scale: Tensor | None) -> Tensor:
    return x if shift is None or scale is None else x * (1 + scale) + shift
