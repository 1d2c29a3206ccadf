"""The output projection and its loss, chunk by chunk, so that the full logits never exist.

Each chunk's gradients are made while its logits are at hand, so `backward` only scales them. They stay
unnormalised until then: divided by a batch's token count, most would underflow in float16.
N tokens, C of them in a chunk, d channels, V ids.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from llm.kernels.compiled import compiled
from llm.model.transformer import OutputLayer, VocabShard

IGNORE_INDEX = -100
# Logits in a chunk. Smaller chunks leave the matrix products short of their full rate. The eager kernel takes fewer,
# even on a GPU, since each of its operations makes a float32 copy of the chunk.
CHUNK_LOGITS = {False: 2**25, True: 2**29}
_CUDA_ADDS_INTO_FLOAT32 = "dtype_out" in torch.ops.aten.addmm.overloads()
_PROBED_IDS = 256


class FusedLossOutput(NamedTuple):
    total: Tensor  # the weighted sum over tokens, z-loss included; the only field with a gradient
    nll: Tensor  # [N], unweighted, and 0 where the target is ignored
    z: Tensor  # [N], the z-loss term, likewise


def fused_loss(
    layer: OutputLayer,
    hidden: Tensor,
    targets: Tensor,
    *,
    weights: Tensor | None = None,
    current: Tensor | None = None,
    z_loss: float = 0.0,
    chunk: int | None = None,
) -> FusedLossOutput:
    """Cross-entropy of `hidden` [..., d] against `targets` [...], summed over those that are not IGNORE_INDEX.

    `weights` [...] scale each token's loss. Given `current` ids [...], the loss is flow matching's generalized KL:
    1 - p(target) where the current id is the target, and -log p(target) - p(current) elsewhere.
    """
    hidden, targets, device = hidden.flatten(0, -2), targets.flatten(), hidden.device.type
    kernel = layer.loss_kernel
    if kernel == "compiled" and not torch.is_grad_enabled():
        kernel = "eager"  # validation and scoring have many shapes, and would pay for a compilation of each
    compile = kernel == "compiled"
    tuned_for_gpu = device == "cuda" and kernel != "eager"
    chunk = chunk or tokens_per_chunk(len(layer.weight), tuned_for_gpu)
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
    first = 0 if layer.vocab_shard is None else layer.vocab_shard.rank * len(layer.weight)
    settings = _Settings(layer.vocab_size - first, layer.soft_cap, z_loss, torch.is_grad_enabled())
    weights = (targets != IGNORE_INDEX) * (1.0 if weights is None else weights.flatten().float())
    ids = torch.stack([targets.clamp(min=0), *([] if current is None else [current.flatten()])], dim=1)
    score: Any = compiled(_score) if compile else _score
    if layer.vocab_shard is not None:
        score, ids = functools.partial(_score_part, split=layer.vocab_shard, compile=compile), ids - first
    elif kernel == "triton":
        score = _score_in_triton
    elif dtype == torch.float32 and hidden.is_cpu and not settings.soft_cap:
        score = _score_in_place
    with torch.autocast(device, enabled=False):
        add_product = _add_product_in_one_kernel if tuned_for_gpu and _CUDA_ADDS_INTO_FLOAT32 else _add_product
        total, nll, z = _Fused.apply(hidden.to(dtype), layer.weight, ids, weights, settings, chunk, score, add_product)
    return FusedLossOutput(total, nll.where(targets != IGNORE_INDEX, 0.0), z.where(targets != IGNORE_INDEX, 0.0))


def tokens_per_chunk(ids: int, large: bool) -> int:
    return 1 << max(CHUNK_LOGITS[large] // ids, 1).bit_length() - 1


class _Settings(NamedTuple):
    vocab_size: int
    soft_cap: float | None
    z_loss: float
    gradients: bool


def _terms(chosen: Tensor, lse: Tensor, ids: Tensor, z_loss: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each token's loss and z-loss [C], from the logits `chosen` at `ids` [C, 1 or 2].

    The gradient of their sum for the logits is the softmax times `dense` [C, 1], less `sparse` at `ids`.
    """
    loss, sparse = lse - chosen[:, :1], torch.ones_like(lse)
    if ids.shape[1] == 2:
        moves, stays = (ids[:, :1] != ids[:, 1:]).float(), (chosen[:, 1:] - lse).exp()
        loss, sparse = moves * loss + (1 - moves) - stays, torch.cat([moves, stays], dim=1)
    return loss[:, 0], z_loss * lse[:, 0] ** 2, sparse.sum(dim=1, keepdim=True) + 2 * z_loss * lse, sparse


def _capped(logits: Tensor, settings: _Settings) -> tuple[Tensor, Tensor]:
    """The logits in float32 under the cap, and the same with the padding ids ruled out."""
    columns, cap = torch.arange(logits.shape[1], device=logits.device), settings.soft_cap
    capped = cap * torch.tanh(logits.float() / cap) if cap else logits.float()
    return capped, capped.masked_fill(columns >= settings.vocab_size, -torch.inf)


def _gradient(capped: Tensor, real: Tensor, ids: Tensor, factors: tuple[Tensor, ...], cap: float | None) -> Tensor:
    """Written without scatters, so that it compiles to one kernel."""
    (lse, dense, sparse), columns = factors, torch.arange(real.shape[1], device=real.device)
    gradient = (real - lse).exp() * dense
    for at in range(ids.shape[1]):
        gradient = gradient - (columns == ids[:, at, None]) * sparse[:, at, None]
    return gradient * (1 - (capped / cap) ** 2) if cap else gradient


def _score(logits: Tensor, ids: Tensor, settings: _Settings) -> tuple[Tensor, Tensor, Tensor | None]:
    """Loss, z-loss and gradient for logits [C, V]."""
    capped, real = _capped(logits, settings)
    return _finish(logits, ids, real.logsumexp(dim=1, keepdim=True), real.gather(1, ids), settings, (capped, real))


def _finish(
    logits: Tensor, ids: Tensor, lse: Tensor, chosen: Tensor, settings: _Settings, ready: tuple[Tensor, Tensor] | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    loss, z, dense, sparse = _terms(chosen, lse, ids, settings.z_loss)
    if not settings.gradients:
        return loss, z, None
    capped, real = ready or _capped(logits, settings)
    return loss, z, _gradient(capped, real, ids, (lse, dense, sparse), settings.soft_cap).type_as(logits)


def _own_statistics(logits: Tensor, ids: Tensor, settings: _Settings) -> Tensor:
    real, inside = _capped(logits, settings)[1], ids.clamp(0, logits.shape[1] - 1)
    return torch.cat([real.logsumexp(dim=1, keepdim=True), real.gather(1, inside).where(ids == inside, 0.0)], dim=1)


def _score_part(
    logits: Tensor, ids: Tensor, settings: _Settings, split: VocabShard, compile: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """`_score` for one part of the vocabulary, from whose start `ids` count. Only a few numbers a token travel."""
    statistics, finish = (compiled(_own_statistics), compiled(_finish)) if compile else (_own_statistics, _finish)
    parts = split.stack(statistics(logits, ids, settings))
    return finish(logits, ids, parts[..., :1].logsumexp(dim=0), parts[..., 1:].sum(dim=0), settings, None)


def _score_in_place(logits: Tensor, ids: Tensor, settings: _Settings) -> tuple[Tensor, Tensor, Tensor]:
    """`_score` for float32 on a CPU without a cap: one softmax over each row while it is in cache, and no copy."""
    logits[:, settings.vocab_size :] = -torch.inf
    # Any id gives lse = logit - log p, unless its p underflows. The best of a few hundred ids is far from that.
    probe = logits[:, :_PROBED_IDS].argmax(dim=1, keepdim=True)
    chosen, probed = logits.gather(1, ids), logits.gather(1, probe)
    p = torch.softmax(logits, dim=1, out=logits).gather(1, probe)
    if p.min() < 1e-30:
        raise _Underflow
    loss, z, dense, sparse = _terms(chosen, probed - p.log(), ids, settings.z_loss)
    if settings.gradients:
        if settings.z_loss or ids.shape[1] == 2:
            logits.mul_(dense)
        logits.scatter_add_(1, ids, -sparse)
    return loss, z, logits


def _score_in_triton(logits: Tensor, ids: Tensor, settings: _Settings) -> tuple[Tensor, Tensor, Tensor]:
    """`_score` in one kernel, which overwrites the logits with their gradient."""
    from llm.kernels.cross_entropy import cross_entropy_in_place  # Triton is not installed everywhere

    loss, z = cross_entropy_in_place(logits, ids, **settings._asdict())
    return loss, z, logits


def _add_product(total: Tensor, left: Tensor, right: Tensor, first: bool) -> None:
    """Add `left @ right` to the float32 `total`, or overwrite it if this is the first term."""
    if left.dtype == torch.float32:
        total.addmm_(left, right, beta=0 if first else 1)
    elif first:
        total.copy_(left @ right)
    else:
        total += left @ right


def _add_product_in_one_kernel(total: Tensor, left: Tensor, right: Tensor, first: bool) -> None:
    """The same with no 16-bit copy of the product: cuBLAS adds its float32 accumulator to `total`."""
    torch.addmm(total, left, right, out_dtype=torch.float32, beta=0 if first else 1, out=total)


class _Underflow(Exception):
    """The in-place form cannot score this chunk."""


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        ids: Tensor,
        weights: Tensor,
        settings: _Settings,
        chunk: int,
        score: Callable[..., Any],
        add_product: Callable[[Tensor, Tensor, Tensor, bool], None],
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.dtypes, ctx.largest = (hidden.dtype, weight.dtype), weights.max().clamp(min=1.0)
        weight, relative = weight.to(hidden.dtype), (weights / ctx.largest)[:, None]  # at most 1, for float16's sake
        nll, z = hidden.new_empty(2, len(hidden), dtype=torch.float32)
        logits = hidden.new_empty(min(chunk, len(hidden)), len(weight))
        if settings.gradients:
            hidden_grad, weight_grad = torch.empty_like(hidden), torch.empty_like(weight, dtype=torch.float32)
        for start in range(0, len(hidden), chunk):
            part = slice(start, start + chunk)
            h = hidden[part]
            try:
                nll[part], z[part], gradient = score(torch.mm(h, weight.T, out=logits[: len(h)]), ids[part], settings)
            except _Underflow:
                nll[part], z[part], gradient = _score(h @ weight.T, ids[part], settings)
            if not settings.gradients:
                continue
            # Tokens are weighted in the [C, d] factors, which saves a pass over [C, V].
            torch.mm(gradient, weight, out=hidden_grad[part]).mul_(relative[part])
            h = (h * relative[part]).type_as(h)
            add_product(weight_grad, gradient.T, h, start == 0)
        if settings.gradients:
            ctx.gradients = hidden_grad, weight_grad
        ctx.mark_non_differentiable(nll, z)
        return ((nll + z) * weights).sum(), nll, z

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, factor: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        # Taken off the context, so that autograd can adopt the buffers and need not copy them.
        (hidden_grad, weight_grad), ctx.gradients = ctx.gradients, None
        factor = factor * ctx.largest
        scaled = hidden_grad.float().mul_(factor).to(ctx.dtypes[0]), weight_grad.mul_(factor).to(ctx.dtypes[1])
        return *scaled, None, None, None, None, None, None
