"""Long convolutions by float32 FFT. Shapes: B sequences, L tokens, C channels.

They are custom operators because the compiler has no kernels for complex numbers, and because the backward pass
then needs only real transforms, and keeps no spectrum.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fft import irfft, rfft

_CPU_POINTS = 2**19  # transformed at once, so that a group of channels stays in the CPU's cache


def convolve(x: Tensor, past_taps: Tensor, future_taps: Tensor | None = None) -> Tensor:
    """Convolve each channel of x [B, L, C] with its taps [C, L].

    y[t] = Σ past_taps[r]·x[t - r] over r ≥ 0, plus Σ future_taps[r]·x[t + r] over r ≥ 1.
    """
    seq_len = x.shape[1]
    fft_size = 1 << (2 * seq_len - 2).bit_length()  # at least 2L - 1, so nothing wraps around
    taps = past_taps
    if future_taps is not None:  # in a circular convolution, negative lags lie at the end
        gap = past_taps.new_zeros(len(past_taps), fft_size - 2 * seq_len + 1)
        taps = torch.cat([past_taps, gap, future_taps[:, 1:].flip(1)], dim=1)
    return _circular_convolution(x, taps.float(), fft_size)


def _channel_groups(x: Tensor, fft_size: int) -> list[slice]:
    """The channels to transform together: all of them on a GPU, and a few at a time on a CPU."""
    batch_size, _, channels = x.shape
    group_size = max(_CPU_POINTS // (fft_size * batch_size), 16) if x.is_cpu else channels
    return [slice(start, start + group_size) for start in range(0, channels, group_size)]


def _to_spectrum(x: Tensor, fft_size: int) -> Tensor:
    """From [B, L, C] to [B, C, frequencies]."""
    return rfft(x.mT.float(), fft_size)


def _from_spectrum(spectrum: Tensor, fft_size: int, seq_len: int) -> Tensor:
    return irfft(spectrum, fft_size)[..., :seq_len].mT


@torch.library.custom_op("dalsegno::convolve", mutates_args=())
def _circular_convolution(x: Tensor, taps: Tensor, fft_size: int) -> Tensor:
    y = x.new_empty(x.shape)
    for group in _channel_groups(x, fft_size):
        spectrum = _to_spectrum(x[..., group], fft_size).mul_(rfft(taps[group], fft_size))
        y[..., group] = _from_spectrum(spectrum, fft_size, x.shape[1])
    return y


@torch.library.custom_op("dalsegno::convolve_backward", mutates_args=())
def _gradients(y_grad: Tensor, x: Tensor, taps: Tensor, fft_size: int) -> tuple[Tensor, Tensor]:
    """Both gradients are correlations with `y_grad`, which are products with a conjugate spectrum."""
    x_grad = x.new_empty(x.shape)
    taps_grad = taps.new_empty(taps.shape)
    for group in _channel_groups(x, fft_size):
        y_grad_spectrum = _to_spectrum(y_grad[..., group], fft_size)
        x_grad_spectrum = y_grad_spectrum * rfft(taps[group], fft_size).conj_physical_()
        x_grad[..., group] = _from_spectrum(x_grad_spectrum, fft_size, x.shape[1])
        del x_grad_spectrum  # before the next one of its size is made

        per_sequence = _to_spectrum(x[..., group], fft_size).conj_physical_().mul_(y_grad_spectrum)
        taps_grad_spectrum = per_sequence.sum(dim=0) if len(x) > 1 else per_sequence[0]
        taps_grad[group] = irfft(taps_grad_spectrum, fft_size)[:, : taps.shape[1]]
    return x_grad, taps_grad


@_circular_convolution.register_fake
def _output_shape(x: Tensor, taps: Tensor, fft_size: int) -> Tensor:
    return x.new_empty(x.shape)


@_gradients.register_fake
def _gradient_shapes(y_grad: Tensor, x: Tensor, taps: Tensor, fft_size: int) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), taps.new_empty(taps.shape)


def _save_inputs(ctx: Any, inputs: tuple[Tensor, Tensor, int], output: Tensor) -> None:
    x, taps, ctx.fft_size = inputs
    ctx.save_for_backward(x, taps)


def _backward(ctx: Any, y_grad: Tensor) -> tuple[Tensor, Tensor, None]:
    x, taps = ctx.saved_tensors
    x_grad, taps_grad = _gradients(y_grad, x, taps, ctx.fft_size)
    return x_grad, taps_grad, None


_circular_convolution.register_autograd(_backward, setup_context=_save_inputs)
