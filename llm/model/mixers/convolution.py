"""Long convolutions by float32 FFT. B rows, L tokens, C channels.

They are custom operators because the compiler has no kernels for complex numbers, and because the backward pass
then needs only real transforms, and keeps no spectrum.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fft import irfft, rfft

_CPU_POINTS = 2**19  # transformed at once, so that a group of channels stays in cache


def convolve(x: Tensor, past: Tensor, future: Tensor | None = None) -> Tensor:
    """y[t] = Σ past[r]·x[t - r] over r ≥ 0, plus Σ future[r]·x[t + r] over r ≥ 1. x is [B, L, C]; taps are [C, L]."""
    length = x.shape[1]
    size = 1 << (2 * length - 2).bit_length()  # at least 2L - 1, so nothing wraps around
    if future is not None:
        past = torch.cat([past, past.new_zeros(len(past), size - 2 * length + 1), future[:, 1:].flip(1)], dim=1)
    return _circular(x, past.float(), size)


def _groups(x: Tensor, size: int) -> list[slice]:
    step = max(_CPU_POINTS // (size * len(x)), 16) if x.is_cpu else x.shape[2]
    return [slice(start, start + step) for start in range(0, x.shape[2], step)]


@torch.library.custom_op("dalsegno::convolve", mutates_args=())
def _circular(x: Tensor, taps: Tensor, size: int) -> Tensor:
    y = x.new_empty(x.shape)
    for group in _groups(x, size):
        spectrum = rfft(x[..., group].mT.float(), size).mul_(rfft(taps[group], size))
        y[..., group] = irfft(spectrum, size)[..., : x.shape[1]].mT
    return y


@torch.library.custom_op("dalsegno::convolve_backward", mutates_args=())
def _gradients(y_grad: Tensor, x: Tensor, taps: Tensor, size: int) -> tuple[Tensor, Tensor]:
    x_grad, taps_grad = x.new_empty(x.shape), taps.new_empty(taps.shape)
    for group in _groups(x, size):
        spectrum = rfft(y_grad[..., group].mT.float(), size)
        x_grad[..., group] = irfft(spectrum * rfft(taps[group], size).conj_physical_(), size)[..., : x.shape[1]].mT
        shared = rfft(x[..., group].mT.float(), size).conj_physical_().mul_(spectrum)
        taps_grad[group] = irfft(shared.sum(dim=0) if len(x) > 1 else shared[0], size)[:, : taps.shape[1]]
    return x_grad, taps_grad


def _keep(ctx: Any, inputs: tuple[Tensor, Tensor, int], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.size = inputs[2]


_circular.register_fake(lambda x, taps, size: x.new_empty(x.shape))
_gradients.register_fake(lambda y_grad, x, taps, size: (x.new_empty(x.shape), taps.new_empty(taps.shape)))
_circular.register_autograd(
    lambda ctx, grad: (*_gradients(grad, *ctx.saved_tensors, ctx.size), None), setup_context=_keep
)
