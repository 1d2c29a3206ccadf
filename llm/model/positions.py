"""RoPE (Su et al., arXiv 2104.09864) and ALiBi (Press et al., arXiv 2108.12409)."""

import torch
from torch import Tensor


def rope_tables(positions: Tensor, head_size: int, theta: float) -> tuple[Tensor, Tensor]:
    """Cosines and sines [B, L, 1, head_size / 2], always in float32."""
    pairs = torch.arange(0, head_size, 2, device=positions.device, dtype=torch.float32)
    angles = positions[:, :, None, None].float() * (1.0 / theta ** (pairs / head_size))
    return angles.cos(), angles.sin()


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turn each pair of channels of x [B, L, H, D] by its angle."""
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1) if interleaved else x.chunk(2, dim=-1)
    turned = (a * cos - b * sin, b * cos + a * sin)
    return (torch.stack(turned, dim=-1).flatten(-2) if interleaved else torch.cat(turned, dim=-1)).type_as(x)


def alibi_slopes(n_heads: int, scale: float, device: torch.device) -> Tensor:
    """A geometric series over the largest power of two of heads; further heads fall between its terms."""
    power = 1 << (n_heads.bit_length() - 1)
    head = torch.arange(n_heads, device=device)
    return scale * torch.exp2(torch.where(head < power, -8 * (head + 1), -4 * (2 * (head - power) + 1)) / power)
