"""The output projection and its loss, chunk by chunk, so that the full logits never exist.

Each chunk's gradients are made while its logits are at hand, so `backward` only scales them. They stay
unnormalised until then: divided by a batch's token count, most would underflow in float16.
N tokens, C of them in a chunk, d channels, V ids.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from llm.model.masks import compiled
from llm.model.transformer import OutputLayer

IGNORE = -100
# Logits in a chunk. Smaller chunks leave the matrix products short of their full rate.
CHUNK_LOGITS = {"cpu": 2**25, "cuda": 2**28}


class Scores(NamedTuple):
    total: Tensor  # the weighted sum over tokens, z-loss included; the only field with a gradient
    nll: Tensor  # [N], 0 where the target is ignored
    z: Tensor  # [N], the z-loss term, likewise


def fused_loss(
    layer: OutputLayer,
    hidden: Tensor,
    targets: Tensor,
    *,
    z_loss: float = 0.0,
    chunk: int | None = None,
    compile: bool = False,
) -> Scores:
    """Cross-entropy of `hidden` [..., d] against `targets` [...], summed over those that are not IGNORE."""
    hidden, targets, device = hidden.flatten(0, -2), targets.flatten(), hidden.device.type
    if chunk is None:
        chunk = 1 << max(CHUNK_LOGITS.get(device, 2**25) // len(layer.weight), 1).bit_length() - 1
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
    settings = _Settings(layer.vocab_size, layer.soft_cap, z_loss, torch.is_grad_enabled())
    with torch.autocast(device, enabled=False):
        return Scores(*_Fused.apply(hidden.to(dtype), layer.weight, targets, settings, chunk, compile))


class _Settings(NamedTuple):
    vocab_size: int
    soft_cap: float | None
    z_loss: float
    gradients: bool


def _score(logits: Tensor, targets: Tensor, settings: _Settings) -> tuple[Tensor, Tensor, Tensor | None]:
    """Each token's NLL and z-loss, and the gradient of their sum for logits [C, V]. Compiles to one kernel."""
    ids, cap = torch.arange(logits.shape[1], device=logits.device), settings.soft_cap
    capped = cap * torch.tanh(logits.float() / cap) if cap else logits.float()
    real = capped.masked_fill(ids >= settings.vocab_size, -torch.inf)
    lse = real.logsumexp(dim=1, keepdim=True)
    nll, z = (lse - real.gather(1, targets))[:, 0], settings.z_loss * lse[:, 0] ** 2
    if not settings.gradients:
        return nll, z, None
    gradient = (real - lse).exp() * (1 + 2 * settings.z_loss * lse) - (ids == targets).float()
    if cap:
        gradient = gradient * (1 - (capped / cap) ** 2)
    return nll, z, gradient.type_as(logits)


def _score_in_place(logits: Tensor, targets: Tensor, settings: _Settings) -> tuple[Tensor, Tensor, Tensor]:
    """`_score` for float32 on a CPU without a cap: one softmax over each row while it is in cache, and no copy."""
    logits[:, settings.vocab_size :] = -torch.inf
    chosen, peak = logits.gather(1, targets), logits.amax(dim=1, keepdim=True)
    probabilities = torch.softmax(logits, dim=1, out=logits)
    # Any id gives lse = logit - log p. The target's p can underflow; the largest never does.
    p = probabilities.gather(1, targets)
    lse = chosen - p.log() if p.min() > 1e-30 else peak - probabilities.amax(dim=1, keepdim=True).log()
    if settings.gradients:
        if settings.z_loss:
            probabilities.mul_(1 + 2 * settings.z_loss * lse)
        probabilities.scatter_add_(1, targets, torch.full_like(p, -1.0))
    return (lse - chosen)[:, 0], settings.z_loss * lse[:, 0] ** 2, probabilities


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, settings: _Settings, chunk: int, compile: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.dtypes = hidden.dtype, weight.dtype
        weight, scored, targets = weight.to(hidden.dtype), targets != IGNORE, targets.clamp(min=0)[:, None]
        full = hidden.dtype == torch.float32
        score: Any = compiled(_score) if compile else _score
        if full and hidden.is_cpu and not settings.soft_cap:
            score = _score_in_place
        nll, z = hidden.new_empty(2, len(hidden), dtype=torch.float32)
        logits = hidden.new_empty(min(chunk, len(hidden)), len(weight))
        if settings.gradients:
            hidden_grad, weight_grad = torch.empty_like(hidden), torch.empty_like(weight, dtype=torch.float32)
        for start in range(0, len(hidden), chunk):
            part = slice(start, start + chunk)
            h = hidden[part]
            nll[part], z[part], gradient = score(torch.mm(h, weight.T, out=logits[: len(h)]), targets[part], settings)
            if not settings.gradients:
                continue
            # Ignored tokens are zeroed in the [C, d] factors, which saves a pass over [C, V].
            torch.mm(gradient, weight, out=hidden_grad[part]).mul_(scored[part, None])
            h = h * scored[part, None]
            if full:
                weight_grad.addmm_(gradient.T, h, beta=1 if start else 0)
            elif start:
                weight_grad += gradient.T @ h
            else:
                weight_grad.copy_(gradient.T @ h)
        if settings.gradients:
            ctx.gradients = hidden_grad, weight_grad
        nll, z = nll.where(scored, 0.0), z.where(scored, 0.0)
        ctx.mark_non_differentiable(nll, z)
        return (nll + z).sum(), nll, z

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, factor: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        # Taken off the context, so that autograd can adopt the buffers and need not copy them.
        (hidden_grad, weight_grad), ctx.gradients = ctx.gradients, None
        scaled = hidden_grad.float().mul_(factor).to(ctx.dtypes[0]), weight_grad.mul_(factor).to(ctx.dtypes[1])
        return *scaled, None, None, None, None
