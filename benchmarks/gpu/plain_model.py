"""The benchmark's models in plain PyTorch, written for speed. They share no code with `llm.model`.

They leave out what costs little and only matters to a long run: careful initialisation, the routers' auxiliary losses,
and real spectral filters. B sequences, L tokens, H heads, D channels.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from llm.config.model import ModelConfig


def norm(config: ModelConfig, width: int) -> nn.Module:
    return nn.LayerNorm(width, bias=config.bias) if config.norm == "layernorm" else nn.RMSNorm(width, config.norm_eps)


def swiglu(gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, dim=-1)
    return F.silu(gate) * up


class Attention(nn.Module):
    """Causal attention through one backend of `scaled_dot_product_attention`."""

    def __init__(self, config: ModelConfig, length: int, backend: SDPBackend) -> None:
        super().__init__()
        size = config.head_size
        self.backend = backend
        self.heads = [config.n_heads, config.kv_heads, config.kv_heads]
        self.qkv = nn.Linear(config.d_model, sum(self.heads) * size, bias=config.bias)
        self.out = nn.Linear(config.n_heads * size, config.d_model, bias=config.bias)
        self.qk_norms = nn.ModuleList(norm(config, size) for _ in range(2)) if config.qk_norm else None
        self.rope = config.positions == "rope"
        angles = torch.outer(torch.arange(length), config.rope_theta ** -(torch.arange(0, size, 2) / size))
        self.cos = angles.cos()[:, None]
        self.sin = angles.sin()[:, None]

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (sum(self.heads), -1)).split(self.heads, dim=2)  # [B, L, H, D]
        if self.qk_norms is not None:
            q = self.qk_norms[0](q.float())
            k = self.qk_norms[1](k.float())
        if self.rope:
            q = self.rotate(q)
            k = self.rotate(k)
        mixed = self.attend(*(part.to(v.dtype).transpose(1, 2) for part in (q, k, v)))
        return self.out(mixed.transpose(1, 2).flatten(2))

    def rotate(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        return torch.cat([first * self.cos - second * self.sin, first * self.sin + second * self.cos], dim=-1)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(self.backend):
            return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=q.shape[1] != k.shape[1])


class WindowAttention(Attention):
    """Sliding-window attention with ALiBi and a soft cap, through FlexAttention, which a CPU cannot train with."""

    def __init__(self, config: ModelConfig, length: int, backend: SDPBackend) -> None:
        super().__init__(config, length, backend)
        assert config.attention_soft_cap is not None
        cap = config.attention_soft_cap
        window = config.window_size
        slopes = config.alibi_scale * 2 ** (-8 * torch.arange(1, config.n_heads + 1) / config.n_heads)

        # Functions and not methods, because FlexAttention tells them apart by their number of arguments.
        def is_visible(batch: Tensor | None, head: Tensor | None, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query - key <= window)

        def change_score(score: Tensor, batch: Tensor | None, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return cap * torch.tanh(score / cap) - slopes[head] * (query - key)

        self.is_visible = is_visible
        self.change_score = change_score
        if slopes.is_cuda:
            self.block_mask = create_block_mask(is_visible, None, None, length, length, slopes.device)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if q.is_cuda:
            return flex_attention(q, k, v, self.change_score, self.block_mask)  # type: ignore[return-value]
        head = torch.arange(q.shape[1])[:, None, None]
        key = torch.arange(q.shape[2])
        query = key[:, None]
        scores = self.change_score(q @ k.mT * q.shape[-1] ** -0.5, None, head, query, key)
        return scores.where(self.is_visible(None, None, query, key), -torch.inf).softmax(dim=-1) @ v


class Spectral(nn.Module):
    """Flash STU's tensordot layer: a projection, then a causal convolution of each channel by float32 FFT."""

    def __init__(self, config: ModelConfig, length: int) -> None:
        super().__init__()
        count = 2 * config.spectral.num_filters
        self.inputs = nn.Linear(config.d_model, config.d_model, bias=False)
        self.mix = nn.Parameter(torch.empty(config.d_model, count))
        self.filters = torch.randn(count, length) / length

    def forward(self, x: Tensor) -> Tensor:
        length = x.shape[1]
        x = self.inputs(x)
        with torch.autocast(x.device.type, enabled=False):
            spectrum = torch.fft.rfft(x.mT.float(), 2 * length) * torch.fft.rfft(self.mix @ self.filters, 2 * length)
            return torch.fft.irfft(spectrum, 2 * length)[..., :length].mT.to(x.dtype)


class FeedForward(nn.Module):
    """A SwiGLU or GELU feed-forward layer."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gated = config.activation == "swiglu"
        self.up = nn.Linear(config.d_model, config.ffn_size * (2 if self.gated else 1), bias=config.bias)
        self.down = nn.Linear(config.ffn_size, config.d_model, bias=config.bias)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.up(x)
        return self.down(swiglu(hidden) if self.gated else F.gelu(hidden))


class Experts(nn.Module):
    """Dropless SwiGLU experts on grouped matmuls, with no host read."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        assert config.moe is not None
        count = config.moe.num_experts
        self.top_k = config.moe.top_k
        self.router = nn.Linear(config.d_model, count, bias=False)
        self.up = nn.Parameter(torch.empty(count, 2 * config.expert_size, config.d_model))
        self.down = nn.Parameter(torch.empty(count, config.d_model, config.expert_size))

    def forward(self, x: Tensor) -> Tensor:
        logits = self.router(x).flatten(0, 1)
        dtype = logits.dtype
        scores, chosen = logits.float().topk(self.top_k, dim=-1)
        experts, order = chosen.flatten().sort()
        ends = torch.searchsorted(experts, torch.arange(len(self.up), device=x.device), right=True, out_int32=True)
        inputs = x.flatten(0, 1).to(dtype)[order // self.top_k]
        hidden = swiglu(torch._grouped_mm(inputs, self.up.to(dtype).mT, offs=ends))
        outputs = torch._grouped_mm(hidden, self.down.to(dtype).mT, offs=ends)
        outputs = torch.empty_like(outputs).index_copy(0, order, outputs).unflatten(0, (-1, self.top_k))
        return (outputs * scores.softmax(dim=-1)[..., None]).sum(dim=1).to(dtype).view(x.shape)


class Block(nn.Module):
    """A pre-norm residual block."""

    def __init__(self, config: ModelConfig, layer: int, length: int, backend: SDPBackend) -> None:
        super().__init__()
        kind = config.mixer(layer)
        attention = WindowAttention if kind == "window" else Attention
        self.mixer = Spectral(config, length) if kind == "spectral" else attention(config, length, backend)
        self.ffn = Experts(config) if config.moe else FeedForward(config)
        self.mixer_norm = norm(config, config.d_model)
        self.ffn_norm = norm(config, config.d_model)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.mixer(self.mixer_norm(x.float()))
        return x + self.ffn(self.ffn_norm(x.float()))


class PlainModel(nn.Module):
    """A decoder that returns its mean cross-entropy. Weights are float32, and the residual stream has `dtype`."""

    def __init__(
        self, config: ModelConfig, vocab_size: int, length: int, dtype: torch.dtype, backend: SDPBackend
    ) -> None:
        super().__init__()
        self.dtype = dtype
        self.embedding = nn.Embedding(vocab_size, config.d_model)
        self.positions = nn.Parameter(torch.empty(length, config.d_model)) if config.positions == "learned" else None
        self.blocks = nn.Sequential(*(Block(config, layer, length, backend) for layer in range(config.n_layers)))
        self.norm = norm(config, config.d_model)
        self.output = nn.Linear(config.d_model, vocab_size, bias=False)
        if config.tie_embeddings:
            self.output.weight = self.embedding.weight
        for parameter in self.parameters():
            if parameter.ndim > 1:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, token_ids: Tensor, targets: Tensor) -> Tensor:
        x = self.embedding(token_ids)
        if self.positions is not None:
            x = x + self.positions
        logits = self.output(self.norm(self.blocks(x.to(self.dtype)).float()))
        return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())
