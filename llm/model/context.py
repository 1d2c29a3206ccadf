"""What the blocks share during one forward pass, and what each keeps between passes while decoding."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from llm.model.mixers.masks import Mask


class Context(NamedTuple):
    masks: dict[str, Mask]  # for each kind of attention in the model
    rope: tuple[Tensor, Tensor] | None = None
    filters: Tensor | None = None  # [L, K], for spectral layers
    real: Tensor | None = None  # [B, L], false at padding
    time: Tensor | None = None  # [B, cond_dim], under flow matching
    decoding: bool = False
    length: int = 0  # L


class LayerCache:
    """One mixer's past: tensors [B, T, ...] that grow along T."""

    def __init__(self) -> None:
        self.length = 0
        self._buffers: list[Tensor] = []

    def extend(self, *new: Tensor) -> list[Tensor]:
        """Append to each tensor, and return all of each so far."""
        start, end = self.length, self.length + new[0].shape[1]
        if not self._buffers or end > self._buffers[0].shape[1]:
            grown = [part.new_empty(part.shape[0], 2 * end, *part.shape[2:]) for part in new]
            for target, old in zip(grown, self._buffers, strict=False):
                target[:, :start] = old[:, :start]
            self._buffers = grown
        for buffer, part in zip(self._buffers, new, strict=True):
            buffer[:, start:end] = part
        self.length = end
        return [buffer[:, :end] for buffer in self._buffers]


class Cache:
    def __init__(self, n_layers: int) -> None:
        self.layers = [LayerCache() for _ in range(n_layers)]

    @property
    def length(self) -> int:
        return self.layers[0].length

    def rewind(self, count: int) -> None:
        """Take back the last tokens."""
        for layer in self.layers:
            layer.length = max(layer.length - count, 0)


def token_positions(tokens: Tensor, start: int, documents: Tensor | None) -> Tensor:
    """[1, L], or [B, L] where each document counts from 0."""
    index = torch.arange(start, start + tokens.shape[1], device=tokens.device)[None]
    if documents is None:
        return index
    first = documents != documents.roll(1, dims=1)
    return index - (index * first).cummax(dim=1).values
