"""Check competing kernels against a plain version, and time them. Which is fastest depends on the GPU and the shape."""

import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# One forward and backward pass, which returns the outputs and gradients to compare.
Trial = Callable[[], Sequence[Tensor]]

_ROUNDS = 5
_TOLERANCE = 0.05  # of the norm; far above 16-bit rounding, and far below a wrong result


class KernelResult(NamedTuple):
    """How one kernel did: its time for a forward and backward pass, or the reason why it cannot be used."""

    name: str
    seconds: float | None
    fault: str | None


def agrees(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    """Whether each tensor is as close to its reference as 16-bit rounding allows."""
    for tensor, reference in zip(actual, expected, strict=True):
        error = (tensor.float() - reference.float()).norm()
        if not error <= _TOLERANCE * reference.float().norm():  # NaN fails too
            return False
    return True


def race(trials: Mapping[str, Trial], plain: Trial, device: torch.device) -> list[KernelResult]:
    """Check each trial against `plain`, and time those that agree with it. The results are in the trials' order."""
    expected = plain()
    return [_run(name, trial, expected, device) for name, trial in trials.items()]


def _run(name: str, trial: Trial, expected: Sequence[Tensor], device: torch.device) -> KernelResult:
    try:
        with warnings.catch_warnings(action="ignore"):
            if not agrees(trial(), expected):
                return KernelResult(name, None, "disagrees with its plain version")
            _wait_for(device)
            started = time.perf_counter()
            for _ in range(_ROUNDS):
                trial()
            _wait_for(device)
    except Exception as error:  # Kernels and compilers raise errors of many types for what they do not support.
        first_line = str(error).strip().partition("\n")[0]
        return KernelResult(name, None, f"does not run ({type(error).__name__}: {first_line})")
    return KernelResult(name, (time.perf_counter() - started) / _ROUNDS, None)


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
