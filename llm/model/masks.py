"""Which keys each query sees, in the form that the fastest kernel for the case takes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

from llm.model.positions import alibi_slopes

if TYPE_CHECKING:
    from llm.config.model import ModelConfig


class Mask(NamedTuple):
    """With every field None, plain causal attention."""

    dense: Tensor | None = None  # [B or 1, H or 1, Q, K]: booleans, or floats added to the scores
    blocks: BlockMask | None = None  # for FlexAttention, which applies `slopes` itself
    slopes: Tensor | None = None


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False)


def uses_flex(config: ModelConfig, device: torch.device, training: bool) -> bool:
    """FlexAttention has no backward pass on a CPU, no dropout, and no kernel for tiny heads."""
    return device.type == "cuda" and config.head_size >= 16 and not (training and config.attention_dropout)


def build_mask(config: ModelConfig, tokens: Tensor, start: int, documents: Tensor | None, flex: bool) -> Mask:
    """The mask for `tokens` [B, L], which follow `start` cached ones."""
    (rows, length), device = tokens.shape, tokens.device
    slopes = alibi_slopes(config.n_heads, config.alibi_scale, device) if config.positions == "alibi" else None
    if slopes is None and documents is None and (start == 0 or length == 1):
        return Mask()

    def visible(row: Tensor, head: Tensor | None, query: Tensor, key: Tensor) -> Tensor:
        seen = key <= query
        return seen if documents is None else seen & (documents[row, query] == documents[row, key])

    if flex:
        batch = None if documents is None else rows
        return Mask(blocks=compiled(create_block_mask)(visible, batch, None, length, length, device), slopes=slopes)
    key = torch.arange(start + length, device=device).view(1, 1, 1, -1)
    query = key[..., start:].mT
    seen = visible(torch.arange(rows, device=device).view(-1, 1, 1, 1), None, query, key)
    if slopes is None:
        return Mask(dense=seen)
    return Mask(dense=torch.where(seen, slopes.view(1, -1, 1, 1) * (key - query), -torch.inf))
