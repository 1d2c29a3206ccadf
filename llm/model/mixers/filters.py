"""The spectral mixer's filters: the top eigenvectors of a Hankel matrix (Agarwal et al., arXiv 2312.06837)."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from llm.model.initial import InitRequest

if TYPE_CHECKING:
    from llm.config.model import SpectralConfig

# The eigenvalues fall geometrically, so a few spare vectors make every iteration gain several digits.
_SPARE_VECTORS = 16
_ITERATIONS = 6


def hankel_entries(length: int, use_hankel_l: bool) -> Tensor:
    """The matrix's value on each anti-diagonal s = i + j, for i and j from 1."""
    s = torch.arange(2, 2 * length + 1, dtype=torch.float64)
    if use_hankel_l:
        return torch.where(s % 2 == 0, 16, 0) / ((s - 1) * (s + 1) * (s + 3))
    return 2 / (s**3 - s)


def top_eigenpairs(length: int, count: int, use_hankel_l: bool) -> tuple[Tensor, Tensor]:
    """The largest eigenvalues [count] in rising order, and their eigenvectors [length, count].

    They are found by subspace iteration, which is cheap because multiplying by a Hankel matrix is a convolution.
    """
    spectrum = torch.fft.rfft(hankel_entries(length, use_hankel_l), n=2 * length)

    def times_matrix(vectors: Tensor) -> Tensor:
        convolution = torch.fft.irfft(torch.fft.rfft(vectors.flip(0).T, n=2 * length) * spectrum)
        return convolution[:, length - 1 : 2 * length - 1].T

    generator = torch.Generator().manual_seed(0)
    basis = torch.randn(length, min(count + _SPARE_VECTORS, length), dtype=torch.float64, generator=generator)
    for _ in range(_ITERATIONS):
        basis = torch.linalg.qr(times_matrix(basis)).Q
    eigenvalues, rotation = torch.linalg.eigh(basis.T @ times_matrix(basis))
    eigenvalues = eigenvalues[-count:]
    eigenvectors = basis @ rotation[:, -count:]

    # Below float64's rounding an eigenvector is noise, and its eigenvalue may even be negative.
    noise_level = 4 * torch.finfo(torch.float64).eps * eigenvalues[-1]
    eigenvalues = eigenvalues.where(eigenvalues > noise_level, 0.0)
    # An eigenvector's sign is arbitrary, so its largest entry is made positive.
    largest_entries = eigenvectors.gather(0, eigenvectors.abs().argmax(dim=0, keepdim=True))
    return eigenvalues, eigenvectors * largest_entries.sign()


class Filters(nn.Module):
    """The fixed filters [length, num_filters] that all spectral layers share. Row r holds the taps for lag r.

    They are a buffer, and so are saved with the weights.
    """

    values: Tensor

    def __init__(self, config: SpectralConfig, length: int) -> None:
        super().__init__()
        self.use_hankel_l = config.use_hankel_l
        self.register_buffer("values", torch.empty(length, config.num_filters))

    def forward(self) -> Tensor:
        return self.values

    def init_values(self, name: str, request: InitRequest) -> Tensor:
        length, count = request.shape
        eigenvalues, eigenvectors = top_eigenpairs(length, count, self.use_hankel_l)
        return (eigenvectors * eigenvalues**0.25).float()[request.window]
