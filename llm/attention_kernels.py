"""Which of torch's attention kernels is fastest here. That depends on the GPU, the shape and the torch."""

import time
import warnings

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

KERNELS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}
_ROUNDS = 5
_AGREEMENT = 0.05  # of the norm; far above 16-bit rounding, and far below a wrong result


def preference(first: str) -> list[SDPBackend]:
    """The others stay as fall-backs, for a mask that the first does not take."""
    return [KERNELS[first], *(kernel for name, kernel in KERNELS.items() if name != first)]


def time_kernels(names: list[str], q: Tensor, k: Tensor, v: Tensor, causal: bool) -> dict[str, float]:
    """Seconds forward and backward on [B, H, L, D], for each kernel that runs and agrees with the first that does."""
    inputs, times, expected = [x.detach().requires_grad_() for x in (q, k, v)], {}, None

    def run() -> list[Tensor]:
        a, b, c = inputs
        out = F.scaled_dot_product_attention(a, b, c, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1])
        return [out.detach(), *torch.autograd.grad(out, inputs, q)]

    for name in names:
        try:
            with sdpa_kernel(KERNELS[name]), warnings.catch_warnings(action="ignore"):
                results = [result.float() for result in run()]
                expected = expected or results
                agrees = all((a - b).norm() <= _AGREEMENT * b.norm() for a, b in zip(results, expected, strict=True))
                started = time.perf_counter()
                [run()[-1][0, 0, 0, 0] for _ in range(_ROUNDS)][-1].item()
        except RuntimeError:  # not built, or not for this shape
            continue
        if agrees:
            times[name] = (time.perf_counter() - started) / _ROUNDS
    return times
