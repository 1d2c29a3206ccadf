"""Every patch to another library. `tests/training/test_compat.py` shows that each is still needed."""

import contextlib
import inspect
import mmap
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch


def cpu_sharding_is_broken() -> bool:
    """Releases with the fix choose the reduction in this function, and take an argument for it."""
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives as collectives

    return "factor" not in inspect.signature(collectives._get_gradient_divide_factors).parameters


def fix_cpu_sharding() -> None:
    """On torch 2.7, gloo sums where FSDP asks it to average, and hybrid sharding needs an event that CPUs lack."""
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives as collectives

    if cpu_sharding_is_broken():

        def sum_then_divide(shards: Any, replicas: Any, *_: Any) -> tuple[float, float]:
            return 1.0, float(shards.size() * (replicas.size() if replicas else 1))

        collectives._get_gradient_divide_factors = sum_then_divide  # type: ignore[assignment]
        torch.cpu.Stream.record_event = lambda self: torch.cpu.Event()  # type: ignore[method-assign, assignment]


def skip_cpu_survey() -> None:
    """Each Trainer starts a process that takes a second to name the CPU, for a value that it then drops."""
    from composer.utils import collect_env

    collect_env.get_cpu_model = platform.machine


def import_composer() -> None:
    """transformers loads scikit-learn and pandas just because they are installed, which takes seconds."""
    hidden = sys.modules.setdefault("sklearn", None) is None  # type: ignore[arg-type]
    try:
        import composer  # noqa: F401
    finally:
        if hidden:
            del sys.modules["sklearn"]


def keep_compile_cache() -> None:
    """Importing torchao installs a pass for int4 inference on CPUs, and with it the compiler caches nothing."""
    config: Any = sys.modules.get("torch._inductor.config")
    if config and getattr(config.post_grad_custom_post_pass, "__module__", "").startswith("torchao"):
        config.post_grad_custom_post_pass = None


def without_algorithm_passes() -> contextlib.AbstractContextManager[Any]:
    """To put algorithms in order, a Trainer imports all of Composer's, and through them transformers' models."""
    return mock.patch("composer.core.engine._get_default_passes", list)


@contextlib.contextmanager
def streaming_state_in(folder: Path) -> Iterator[None]:
    """While this holds, a new StreamingDataset keeps its node-wide state in mapped files in `folder`.

    Its own shared memory has machine-wide names. Segments outlive a killed job and then refuse its
    relaunch, creating one races with opening it, and the library's cure also removes other jobs' segments.
    """

    class Segment:
        def __init__(self, name: str, size: int) -> None:
            descriptor = os.open(folder / name, os.O_CREAT | os.O_RDWR)
            try:
                os.ftruncate(descriptor, size)
                self.buf = mmap.mmap(descriptor, size)
            finally:
                os.close(descriptor)

    with (
        mock.patch("streaming.base.shared.array.SharedMemory", Segment),
        mock.patch("streaming.base.dataset.get_shm_prefix", return_value=(0, None)),
        mock.patch("streaming.base.dataset.gettempdir", return_value=str(folder)),
    ):
        yield
