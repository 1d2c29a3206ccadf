"""Which keys each query sees, in the form that the fastest kernel for the case takes."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

from llm.compat.torch import maybe_mark_dynamic
from llm.kernels.attention import MAX_VARLEN_SEQUENCES, SDPA_BACKENDS, has_varlen
from llm.kernels.compiled import compiled
from llm.model.positions import alibi_slopes

if TYPE_CHECKING:
    from llm.config.model import ModelConfig


class Mask(NamedTuple):
    """With `dense`, `blocks` and `boundaries` all None, plain attention over the sequence."""

    causal: bool = True
    dense: Tensor | None = None  # [B or 1, H or 1, Q, K]: booleans, or floats added to the scores
    reach: tuple[int, int] | None = None  # `dense` is for blocks of Q queries, each with so many keys before and after
    blocks: BlockMask | None = None  # for FlexAttention, which applies `slopes` itself
    slopes: Tensor | None = None
    boundaries: Tensor | None = None  # for variable-length flash attention, which applies `window` itself
    window: int | None = None
    kernel: str | None = None  # for scaled dot-product attention; None leaves the choice to torch


class MaskSpec(NamedTuple):
    """What limits the keys that a query sees."""

    causal: bool = True
    window: int | None = None  # so many keys back, and forward too unless causal
    documents: Tensor | None = None  # [B, L]
    real: Tensor | None = None  # [B, L]; not needed when causal, as padding comes last
    max_documents: int | None = None  # no sequence holds more


def can_use_flex(config: ModelConfig, device: torch.device, training: bool) -> bool:
    """FlexAttention has no backward pass on a CPU, no dropout, and no kernel for tiny heads."""
    return device.type == "cuda" and config.head_size >= 16 and not (training and config.attention_dropout)


def can_use_varlen(config: ModelConfig, device: torch.device, training: bool) -> bool:
    """torch's variable-length flash attention knows documents and windows, but nothing that changes the scores."""
    changes_scores = config.positions == "alibi" or config.attention_soft_cap is not None
    takes_head_size = config.head_size % 8 == 0 and config.head_size <= 256
    return has_varlen(device) and takes_head_size and not changes_scores and not (training and config.attention_dropout)


def span_boundaries(tokens: Tensor, spec: MaskSpec) -> Tensor | None:
    """Where each span of tokens that see one another starts among the B·L tokens, and where the last ends.

    A span is a sequence, a document, or a sequence's padding. The host knows only an upper bound on their number,
    so empty spans follow the last real one. None if there is no bound, or it is more than the kernel takes.
    """
    rows, length = tokens.shape
    spans_per_row = 1 if spec.documents is None else spec.max_documents
    if spans_per_row is None:
        return None
    if spec.real is not None:
        spans_per_row += 1
    if rows * spans_per_row > MAX_VARLEN_SEQUENCES:
        return None
    starts_span = (torch.arange(length, device=tokens.device) == 0).expand(rows, length)
    for labels in (spec.documents, spec.real):
        if labels is not None:
            starts_span = starts_span | (labels != labels.roll(1, dims=1))
    span_numbers = torch.arange(1, rows * spans_per_row + 2, device=tokens.device)
    boundaries = torch.searchsorted(starts_span.flatten().cumsum(dim=0), span_numbers, out_int32=True)
    maybe_mark_dynamic(boundaries, 0)  # or each new number of documents would compile the block again
    return boundaries


def build_mask(
    config: ModelConfig, tokens: Tensor, start: int, spec: MaskSpec, kernel: str | None = None, training: bool = False
) -> Mask:
    """The mask for `tokens` [B, L], which follow `start` cached ones, in the form that `kernel` takes.

    Where the kernel is not named or cannot take this mask, a GPU uses FlexAttention and a CPU a dense mask. The
    name `dense` asks for a dense mask on any device, as decoding needs.
    """
    rows, length = tokens.shape
    device = tokens.device
    causal, window, documents, real, _ = spec
    window = window if window is not None and window < start + length - 1 else None
    slopes = alibi_slopes(config.n_heads, config.alibi_scale, device) if config.positions == "alibi" else None
    limits = (slopes, window, documents, real, config.attention_soft_cap)
    if all(limit is None for limit in limits) and (start == 0 or length == 1) and kernel != "flex":
        return Mask(causal, kernel=kernel if training and kernel in SDPA_BACKENDS else None)
    if kernel == "flash" and can_use_varlen(config, device, training):
        boundaries = span_boundaries(tokens, spec)
        if boundaries is not None:
            return Mask(causal, boundaries=boundaries, window=window)

    def visible(row: Tensor, head: Tensor | None, query: Tensor, key: Tensor) -> Tensor:
        seen = (key >= 0) & (key <= query if causal else key < length)
        if window is not None:
            seen = seen & ((query - key).abs() <= window)
        if documents is not None:
            seen = seen & (documents[row, query.clamp(max=length - 1)] == documents[row, key.clamp(0, length - 1)])
        if real is not None:
            seen = seen & real[row, key.clamp(0, length - 1)]
        return seen | (key == query)  # so that padding, too, has something to normalise over

    if kernel not in ("math", "dense") and can_use_flex(config, device, training):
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
    if reach is not None:
        dense = dense.expand(rows, -1, -1, -1, -1)
    return Mask(causal, dense.flatten(0, 1), reach, kernel="math" if kernel == "math" else None)
