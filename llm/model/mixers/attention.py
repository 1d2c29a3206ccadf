"""Grouped-query attention. B rows, L tokens, H heads, D channels a head."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import flex_attention

from llm.kernels.attention import sdpa, varlen
from llm.kernels.compiled import compiled
from llm.model.context import Context, LayerCache
from llm.model.layers import Linear, Norm, init_std
from llm.model.mixers.masks import Mask
from llm.model.positions import rotate
from llm.model.projections import project

if TYPE_CHECKING:
    from llm.config.model import ModelConfig


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, layer: int, causal: bool) -> None:
        super().__init__()
        width, size, std = config.d_model, config.head_size, init_std(config, config.d_model)
        inner, shared = config.n_heads * size, config.kv_heads * size
        bias = config.bias if config.qkv_bias is None else config.qkv_bias
        self.head_size, self.dropout = size, config.attention_dropout
        self.kind, self.soft_cap = config.mixer(layer), config.attention_soft_cap
        self.window = config.window_size if self.kind == "window" else None
        self.causal = causal
        self.interleaved = config.rope_layout == "interleaved"
        self.q = Linear(width, inner, bias=bias, std=std)
        self.k = Linear(width, shared, bias=bias, std=std)
        self.v = Linear(width, shared, bias=bias, std=std)
        self.out = Linear(inner, width, bias=config.bias, std=init_std(config, inner, residual_of=layer))
        self.q_norm = Norm(config, size) if config.qk_norm else nn.Identity()
        self.k_norm = Norm(config, size) if config.qk_norm else nn.Identity()

    def forward(self, x: Tensor, context: Context, cache: LayerCache | None) -> Tensor:
        q, k, v = (part.unflatten(-1, (-1, self.head_size)) for part in project(x, [self.q, self.k, self.v]))
        v = v.contiguous()  # as a view, it would keep the whole fused output alive until the backward pass
        q, k = self.q_norm(q), self.k_norm(k)
        if context.rope is not None:
            q, k = rotate(q, *context.rope, self.interleaved), rotate(k, *context.rope, self.interleaved)
        if cache is not None:
            k, v = cache.extend(k, v)
        mask = context.masks[self.kind]
        if mask.boundaries is not None:
            return self.out(varlen(q, k, v, mask.boundaries, causal=mask.causal, window=mask.window).flatten(2))
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)  # [B, H, L, D]
        attend = _flex if mask.blocks is not None else _whole if mask.reach is None else _in_blocks
        mixed = attend(q, k, v, mask, self.soft_cap, self.dropout if self.training else 0.0)
        return self.out(mixed.transpose(1, 2).flatten(2))

    def mixing_flops(self, length: int) -> int:
        """Per token, forward and backward, beyond the weights' products. By convention causality saves nothing."""
        keys = length if self.window is None else min(length, self.window * (1 if self.causal else 2) + 1)
        return 12 * self.q.out_features * keys


def _whole(q: Tensor, k: Tensor, v: Tensor, mask: Mask, cap: float | None, dropout: float) -> Tensor:
    dense, group = mask.dense, q.shape[1] // k.shape[1]
    if dense is not None and dense.shape[-1] < k.shape[2]:  # a window over cached keys
        k, v = k[:, :, -dense.shape[-1] :], v[:, :, -dense.shape[-1] :]
    # Only the 16-bit, unmasked GPU kernels share keys among heads; asking elsewhere selects the unfused kernel.
    share = group > 1 and q.is_cuda and q.dtype != torch.float32 and dense is None and mask.kernel != "efficient"
    if group > 1 and not share:
        k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
    if cap is not None and dense is not None:
        scores = cap * torch.tanh((q / (cap * q.shape[-1] ** 0.5) @ k.mT).float())
        scores = scores + dense if dense.is_floating_point() else scores.where(dense, -torch.inf)
        return F.dropout(scores.softmax(dim=-1), dropout).type_as(v) @ v
    if dense is not None and dense.is_floating_point():
        dense = dense.type_as(q)
    causal = mask.causal and dense is None and q.shape[2] > 1
    return sdpa(q, k, v, dense, causal=causal, dropout=dropout, kernel=mask.kernel)


def _in_blocks(q: Tensor, k: Tensor, v: Tensor, mask: Mask, cap: float | None, dropout: float) -> Tensor:
    """Each block of queries meets only the keys within its reach, so the cost is linear in L."""
    assert mask.dense is not None and mask.reach is not None
    rows, length, size = q.shape[0], q.shape[2], mask.dense.shape[-2]

    def blocks(x: Tensor, before: int, after: int) -> Tensor:
        padded = F.pad(x, (0, 0, before, after + -length % size))
        return padded.unfold(2, before + size + after, size).permute(0, 2, 1, 4, 3).flatten(0, 1)

    mixed = _whole(blocks(q, 0, 0), blocks(k, *mask.reach), blocks(v, *mask.reach), mask, cap, dropout)
    return mixed.unflatten(0, (rows, -1)).transpose(1, 2).flatten(2, 3)[:, :, :length]


def _flex(q: Tensor, k: Tensor, v: Tensor, mask: Mask, cap: float | None, dropout: float) -> Tensor:
    slopes = mask.slopes

    def adjust(score: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        score = score if cap is None else cap * torch.tanh(score / cap)
        return score if slopes is None else score - slopes[head] * (query - key).abs()

    # Uncompiled, FlexAttention builds the whole matrix of scores.
    kernel: Any = flex_attention if torch.compiler.is_compiling() else compiled(flex_attention)
    return kernel(q, k, v, score_mod=adjust, block_mask=mask.blocks, enable_gqa=q.shape[1] != k.shape[1])
