"""Every patch to another library. `tests/compat/test_compat.py` shows that each is still needed."""

import atexit
import contextlib
import datetime
import functools
import inspect
import itertools
import mmap
import os
import platform
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from llm.kernels.host_copy import HostCopy
from llm.parallel.ranks import Ranks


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


def remove_composer_waits(trainer: Any, ranks: Ranks) -> None:
    """Replace four methods of one Trainer, which between them make the host wait for the GPU seven times a step.

    Composer moves numbers that the host already knows to the device, reduces them there and reads them back. It also
    reads each term of the loss. The events, the gradients and the logged values stay as Composer has them.
    """
    trainer._iter_dataloader = functools.partial(_iter_dataloader, trainer)
    trainer._accumulate_time_across_ranks = functools.partial(_accumulate_time_on_host, ranks)
    step = _TrainStep(trainer)
    trainer._train_batch = step.train_batch
    trainer._train_microbatches = step.train_microbatches


def _iter_dataloader(trainer: Any, mode: Any) -> Iterator[Any]:
    """Composer asks before each batch whether any rank's loader has ended. Ours end at the same step on all ranks."""
    from composer import Event
    from composer.core import TrainerMode

    if mode != TrainerMode.TRAIN:
        yield from type(trainer)._iter_dataloader(trainer, mode)
        return
    limit = trainer.state.dataloader_len
    batches = itertools.islice(trainer.state.dataloader, None if limit is None else int(limit))
    while True:
        trainer.engine.run_event(Event.BEFORE_DATALOADER)
        batch = next(batches, None)
        if batch is None:
            trainer.engine.run_marker_only_event(Event.AFTER_DATALOADER)
            return
        yield batch


def _accumulate_time_on_host(
    ranks: Ranks, num_samples: int, num_tokens: int, batch_time: datetime.timedelta
) -> tuple[int, int, datetime.timedelta]:
    """A batch's samples and tokens summed over all ranks, and its duration on rank 0."""
    seconds = batch_time.total_seconds() if ranks.rank == 0 else 0.0
    samples, tokens, seconds = ranks.sum([num_samples, num_tokens, seconds])
    return int(samples), int(tokens), datetime.timedelta(seconds=seconds)


class _TrainStep:
    """Composer's loop over microbatches, with losses that reach the host during the step's one wait."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.losses: dict[str, HostCopy] = {}  # summed over microbatches and ranks

    def train_batch(self, use_grad_scaling: bool) -> None:
        """Take the step and log its losses. Given None, Composer's loop does not reduce and read them again."""
        trainer = self.trainer
        type(trainer)._train_batch(trainer, use_grad_scaling)
        world = torch.distributed.get_world_size()
        trainer.state.total_loss_dict = {name: loss.read().item() / world for name, loss in self.losses.items()}
        trainer.logger.log_metrics(trainer.state.total_loss_dict)

    def train_microbatches(self, microbatches: Sequence[Any], losses: dict[str, torch.Tensor]) -> np.ndarray:
        """The optimizer's closure. Composer reads its result, which no optimizer of ours uses, so it is a host zero."""
        from composer import Event

        trainer = self.trainer
        state = trainer.state
        spec = trainer._train_data_spec
        use_grad_scaling = trainer._use_grad_scaling(state.precision, state.scaler)

        trainer.engine.run_event(Event.BEFORE_TRAIN_BATCH)
        for optimizer in state.optimizers:
            optimizer.zero_grad(set_to_none=True)
        # Composer averages this count over the ranks. Every rank of ours has the same one.
        samples = sum(spec.get_num_samples_in_batch(microbatch) for microbatch in microbatches)
        whole_batch = state.batch
        for number, microbatch in enumerate(microbatches, start=1):
            state.batch = spec.microbatch_transforms(state.device.batch_to_device(microbatch))
            terms = trainer._train_microbatch(use_grad_scaling, samples, number == len(microbatches))
            for term, value in terms.items():
                name = f"loss/train/{term}"
                if name not in losses:
                    losses[name] = torch.zeros_like(losses["loss/train/total"])
                losses[name] += value
        state.batch = whole_batch

        for loss in losses.values():
            torch.distributed.all_reduce(loss)
        self.losses = {name: HostCopy(loss) for name, loss in losses.items()}
        if use_grad_scaling:
            for optimizer in state.optimizers:
                state.scaler.unscale_(optimizer)
        trainer.engine.run_event(Event.AFTER_TRAIN_BATCH)
        return np.zeros(())


def skip_ddp_timings(model: torch.nn.Module) -> None:
    """DDP times its first ten steps and every hundredth, for its own log. On a GPU that takes eight waits a step."""
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        model.logger = _UntimedDDPLogger(model.logger)  # type: ignore[assignment]


class _UntimedDDPLogger:
    """DDP's logger, without the one call that reads the timings."""

    def __init__(self, logger: Any) -> None:
        self._logger = logger

    def set_runtime_stats_and_log(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return getattr(self._logger, name)


def forget_closed_trainers() -> None:
    """Each Trainer registers an exit handler that holds its model and optimizer, and closing it does not undo that.

    This removes the handlers of all Trainers in the process, so call it only when all of them are closed.
    """
    from composer import Engine

    atexit.unregister(Engine._close)


def use_blocking_nccl_calls() -> None:
    """Given a `device_id`, torch 2.7.0 switches NCCL to its non-blocking mode, in which NCCL 2.26 can hang.

    Later releases of torch leave the mode off, as this does.
    """
    os.environ.setdefault("TORCH_NCCL_USE_COMM_NONBLOCKING", "0")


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
