"""Spectral filters: the top eigenvectors of a Hankel matrix (Agarwal et al., arXiv 2312.06837)."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from llm.model.initial import InitRequest

if TYPE_CHECKING:
    from llm.config.model import SpectralConfig


def hankel_entries(length: int, use_hankel_l: bool) -> Tensor:
    """The matrix's value on each anti-diagonal s = i + j, for i and j from 1."""
    s = torch.arange(2, 2 * length + 1, dtype=torch.float64)
    return 16 * (s % 2 == 0) / ((s - 1) * (s + 1) * (s + 3)) if use_hankel_l else 2 / (s**3 - s)


def top_eigenpairs(length: int, count: int, use_hankel_l: bool) -> tuple[Tensor, Tensor]:
    """Values [K] in rising order, and vectors [L, K], by subspace iteration: a Hankel product is a convolution.

    The values fall geometrically, so a few spare vectors make every round gain several digits.
    """
    spectrum = torch.fft.rfft(hankel_entries(length, use_hankel_l), n=2 * length)

    def times_matrix(vectors: Tensor) -> Tensor:
        product = torch.fft.irfft(torch.fft.rfft(vectors.flip(0).T, n=2 * length) * spectrum)
        return product[:, length - 1 : 2 * length - 1].T

    basis = torch.randn(
        length, min(count + 16, length), dtype=torch.float64, generator=torch.Generator().manual_seed(0)
    )
    for _ in range(6):
        basis = torch.linalg.qr(times_matrix(basis)).Q
    values, rotation = torch.linalg.eigh(basis.T @ times_matrix(basis))
    values, vectors = values[-count:], basis @ rotation[:, -count:]
    # Below float64's rounding an eigenvector is noise, and its value may even be negative.
    values = values.where(values > 4 * torch.finfo(torch.float64).eps * values[-1], 0.0)
    return values, vectors * vectors.gather(0, vectors.abs().argmax(dim=0, keepdim=True)).sign()


class Filters(nn.Module):
    """Fixed, shared by all spectral layers, and saved with the weights. Row r holds the taps for lag r."""

    values: Tensor

    def __init__(self, config: SpectralConfig, length: int) -> None:
        super().__init__()
        self.use_hankel_l = config.use_hankel_l
        self.register_buffer("values", torch.empty(length, config.num_filters))

    def initial(self, name: str, request: InitRequest) -> Tensor:
        length, count = request.shape
        values, vectors = top_eigenpairs(length, count, self.use_hankel_l)
        return (vectors * values**0.25).float()[request.window]
