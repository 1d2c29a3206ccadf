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
    """With `dense` and `blocks` both None, plain attention over the row."""

    causal: bool = True
    dense: Tensor | None = None  # [B or 1, H or 1, Q, K]: booleans, or floats added to the scores
    reach: tuple[int, int] | None = None  # `dense` is for blocks of Q queries, each with so many keys before and after
    blocks: BlockMask | None = None  # for FlexAttention, which applies `slopes` itself
    slopes: Tensor | None = None


class Sight(NamedTuple):
    """What limits the keys that a query sees."""

    causal: bool = True
    window: int | None = None  # so many keys back, and forward too unless causal
    documents: Tensor | None = None  # [B, L]
    real: Tensor | None = None  # [B, L]; not needed when causal, as padding comes last


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False)


def uses_flex(config: ModelConfig, device: torch.device, training: bool) -> bool:
    """FlexAttention has no backward pass on a CPU, no dropout, and no kernel for tiny heads."""
    return device.type == "cuda" and config.head_size >= 16 and not (training and config.attention_dropout)


def build_mask(config: ModelConfig, tokens: Tensor, start: int, sight: Sight, flex: bool) -> Mask:
    """The mask for `tokens` [B, L], which follow `start` cached ones."""
    (rows, length), device, (causal, window, documents, real) = tokens.shape, tokens.device, sight
    window = window if window is not None and window < start + length - 1 else None
    slopes = alibi_slopes(config.n_heads, config.alibi_scale, device) if config.positions == "alibi" else None
    limits = (slopes, window, documents, real, config.attention_soft_cap)
    if all(limit is None for limit in limits) and (start == 0 or length == 1):
        return Mask(causal)

    def visible(row: Tensor, head: Tensor | None, query: Tensor, key: Tensor) -> Tensor:
        seen = (key >= 0) & (key <= query if causal else key < length)
        if window is not None:
            seen = seen & ((query - key).abs() <= window)
        if documents is not None:
            seen = seen & (documents[row, query.clamp(max=length - 1)] == documents[row, key.clamp(0, length - 1)])
        if real is not None:
            seen = seen & real[row, key.clamp(0, length - 1)]
        return seen | (key == query)  # so that padding, too, has something to normalise over

    if flex:
        batch = None if documents is None and real is None else rows
        return Mask(blocks=compiled(create_block_mask)(visible, batch, None, length, length, device), slopes=slopes)

    def span(first: int, end: int, step: int = 1) -> Tensor:
        return torch.arange(first, end, step, device=device)

    # Indices are [B, blocks, H, Q, K], with one block unless a window is much shorter than the row.
    reach = None
    if window is not None and start == 0 and length >= 3 * window:
        size, reach = min(max(window // 2, 16), 256), (window, 0 if causal else window)
        origin = span(0, length, size).view(1, -1, 1, 1, 1)
        query, key = origin + span(0, size)[:, None], origin + span(-reach[0], size + reach[1])
    else:
        key = span(0 if window is None else max(start - window, 0), start + length).view(1, 1, 1, 1, -1)
        query = key[..., -length:].mT
    dense = visible(span(0, rows).view(-1, 1, 1, 1, 1), None, query, key)
    if slopes is not None:
        dense = torch.where(dense, -slopes.view(-1, 1, 1) * (query - key).abs(), -torch.inf)
    return Mask(causal, (dense if reach is None else dense.expand(rows, -1, -1, -1, -1)).flatten(0, 1), reach)
