"""The fork server imports this last, to make the suite's hundreds of ranks cheap to start."""

import gc
import platform
import time

import torch
from composer.core import engine
from composer.utils import collect_env

from llm.kernels import hardware

# Each Trainer starts a process that takes a second to name the CPU, for a value that it then drops.
collect_env.get_cpu_model = platform.machine


def _only_with_algorithms(order):
    return lambda algorithms, event: order(algorithms, event) if algorithms else algorithms


# To put algorithms in order, even none, a Trainer imports all of Composer's, and through them transformers' models.
_passes = [_only_with_algorithms(order) for order in engine._get_default_passes()]
engine._get_default_passes = lambda: list(_passes)

_measured_flops = hardware.measured_flops


def _briefly_measured_flops(device, dtype, seconds=0.2):
    """Each rank times matmuls for its MFU, which takes a quarter of a toy run. On a CPU, one small matmul will do."""
    if device.type != "cpu":
        return _measured_flops(device, dtype, seconds)
    matrix = torch.ones(128, 128, dtype=dtype)
    started = time.perf_counter()
    matrix @ matrix
    return 2 * 128**3 / (time.perf_counter() - started)


hardware.measured_flops = _briefly_measured_flops

# A garbage collection in a rank would otherwise copy every page that it inherited.
gc.freeze()
