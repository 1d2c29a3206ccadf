"""The measurement that all trainers share."""

import collections
import json
import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks.gpu.steps import TIMED_STEPS, TOTAL_STEPS, WARM_UP_STEPS
from llm.config.model import ModelConfig
from llm.model.transformer import Transformer


def count_model(model: ModelConfig, length: int) -> dict[str, Any]:
    """The model's parameters, and its FLOPs per token by two formulas."""
    with torch.device("meta"):
        net = Transformer(model, length)
    by_foundry = None
    if set(model.mixers) == {"attention"}:  # the formula assumes full attention in every layer
        by_foundry = 6 * net.active_parameter_count() + 12 * model.n_layers * model.d_model * length
    return {
        "parameters": net.parameter_count(),
        "flops_per_token": net.flops_per_token(),
        "flops_per_token_by_llm_foundry": by_foundry,
    }


class Stopwatch:
    """Times a training loop, profiles its last step, and writes the figures to `path`.

    It waits for the GPU only at both ends of the timed steps, so a loop that never waits is not slowed down.
    `facts` are written with the figures.
    """

    def __init__(self, path: Path, tokens_per_step: int, gpu: bool, facts: dict[str, Any]) -> None:
        self.path = path
        self.tokens_per_step = tokens_per_step
        self.gpu = gpu
        self.figures = dict(facts)
        self._started = 0.0
        self._profile: profile | None = None

    def step_done(self, step: int, loss: Callable[[], float]) -> None:
        """Call after each step, counting from 1. `loss` is called once, after the timed steps."""
        if step == WARM_UP_STEPS:
            self._wait_for_device()
            if self.gpu:
                torch.cuda.reset_peak_memory_stats()
            self.figures["start_up_seconds"] = time.time() - psutil.Process().create_time()
            self._started = time.perf_counter()
        elif step == WARM_UP_STEPS + TIMED_STEPS:
            self._wait_for_device()
            seconds = (time.perf_counter() - self._started) / TIMED_STEPS
            self.figures["tokens_per_sec"] = self.tokens_per_step / seconds
            self.figures["step_seconds"] = seconds
            self.figures["peak_memory_gb"] = self._peak_bytes() / 1e9
            self.figures["loss"] = loss()
            self.path.write_text(json.dumps(self.figures))
            self._profile = profile(activities=[ProfilerActivity.CUDA if self.gpu else ProfilerActivity.CPU])
            self._profile.start()
        elif step == TOTAL_STEPS and self._profile is not None:
            self._wait_for_device()
            self._profile.stop()
            self.figures.update(costliest_kernels(self._profile.events(), self.gpu))
            self.path.write_text(json.dumps(self.figures))

    def _wait_for_device(self) -> None:
        if self.gpu:
            torch.cuda.synchronize()

    def _peak_bytes(self) -> int:
        if self.gpu:
            return torch.cuda.max_memory_allocated()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def costliest_kernels(events: Any, gpu: bool) -> dict[str, Any]:
    """The ten kernels with the most time in a profile. On a CPU, operators take the place of kernels."""
    microseconds: dict[str, float] = collections.defaultdict(float)
    calls: collections.Counter[str] = collections.Counter()
    for event in events:
        # An annotation such as `Optimizer.step` spans kernels that are listed themselves.
        if event.is_user_annotation or (gpu and event.device_type != DeviceType.CUDA):
            continue
        microseconds[event.name] += event.time_range.elapsed_us() if gpu else event.self_cpu_time_total
        calls[event.name] += 1
    total = sum(microseconds.values())
    if not total:
        raise RuntimeError("The profiler recorded no kernel. It may be unable to load CUPTI.")
    costliest = sorted(microseconds, key=microseconds.__getitem__, reverse=True)[:10]
    return {
        "kernel_seconds": total / 1e6,
        "kernel_launches": calls.total(),
        "kernels": [
            {
                "share": microseconds[name] / total,
                "ms": microseconds[name] / 1e3,
                "calls": calls[name],
                "name": name[:200],
            }
            for name in costliest
        ],
    }
