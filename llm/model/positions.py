"""Positional encodings: RoPE (Su et al., arXiv 2104.09864) and ALiBi (Press et al., arXiv 2108.12409)."""

import torch
from torch import Tensor


def rope_tables(positions: Tensor, head_size: int, theta: float) -> tuple[Tensor, Tensor]:
    """RoPE's cosines and sines, each [batch, length, 1, head_size / 2] and always in float32."""
    even_channels = torch.arange(0, head_size, 2, device=positions.device, dtype=torch.float32)
    inverse_frequencies = 1.0 / theta ** (even_channels / head_size)
    angles = positions[:, :, None, None].float() * inverse_frequencies
    return angles.cos(), angles.sin()


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Apply RoPE to x [batch, length, heads, head_size]: rotate each pair of channels by its angle."""
    if interleaved:
        first, second = x.unflatten(-1, (-1, 2)).unbind(-1)
    else:
        first, second = x.chunk(2, dim=-1)
    rotated = (first * cos - second * sin, second * cos + first * sin)
    if interleaved:
        return torch.stack(rotated, dim=-1).flatten(-2).type_as(x)
    return torch.cat(rotated, dim=-1).type_as(x)


def alibi_slopes(n_heads: int, scale: float, device: torch.device) -> Tensor:
    """Slopes in a geometric series for the largest power of two of heads. Further heads fall between its terms."""
    power_of_two = 1 << (n_heads.bit_length() - 1)
    head = torch.arange(n_heads, device=device)
    series_exponents = -8 * (head + 1)
    between_exponents = -4 * (2 * (head - power_of_two) + 1)
    exponents = torch.where(head < power_of_two, series_exponents, between_exponents) / power_of_two
    return scale * torch.exp2(exponents)
