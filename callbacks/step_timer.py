"""Time each step, and split that time into data loading, forward, backward, communication and the optimizer."""

import itertools
import time
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from composer import Callback, Logger, State
from torch import Tensor, nn

from llm.model.transformer import Transformer
from llm.parallel.mesh import ParallelDims
from llm.training.step import StepStatus

DATA_WAIT = "data_wait"
FORWARD = "forward"
BACKWARD = "backward"
COMMUNICATION = "communication"
OPTIMIZER = "optimizer"
PHASES = (DATA_WAIT, FORWARD, BACKWARD, COMMUNICATION, OPTIMIZER)  # each is logged as `time/<phase>`
OTHER = "other"  # the trainer's own work, which is part of the step
BETWEEN_STEPS = "between_steps"  # validation and saving, which are not


class _Mark(NamedTuple):
    """The start of a phase, which lasts until the next mark."""

    phase: str
    time: Any  # a CUDA event on a GPU, and seconds by the host's clock on a CPU


class StepTimer(Callback):
    """Times each step and its phases, by marking the moment at which each phase begins.

    Communication is what computation does not hide: waits between sharded blocks, and after the backward pass.
    Collectives inside a block, under tensor or expert parallelism, count as forward or backward.

    On a GPU the host ends a step while the device is still updating the weights, and a CUDA event can be read only
    once the device has passed it. The marks after the backward pass are therefore kept, and their time is logged with
    the next step. No time is counted twice.
    """

    state_key = "StepSplit"

    def __init__(
        self, net: Transformer, optimizer: torch.optim.Optimizer, parallel_dims: ParallelDims, status: StepStatus
    ) -> None:
        self.status = status
        self._on_gpu = parallel_dims.device.type == "cuda"
        self._marks: list[_Mark] = []
        self._end_of_backward = 0  # an index into the marks
        self._in_train_batch = False  # the hooks also fire in validation and sampling

        optimizer.register_step_post_hook(lambda *_: self._mark_if_training(OTHER))
        if parallel_dims.ranks.world_size > 1:
            net.embedding.register_forward_hook(self._after_embedding)
            if parallel_dims.fsdp_enabled:
                self._register_fsdp_hooks(net)

    def _register_fsdp_hooks(self, net: Transformer) -> None:
        """Count the time in FSDP's own hooks as communication. Each block's marks lie on its own side of them."""
        net.register_forward_pre_hook(lambda *_: self._mark_if_training(COMMUNICATION), prepend=True)
        net.register_forward_pre_hook(lambda *_: self._mark_if_training(FORWARD))
        net.norm.register_forward_pre_hook(lambda *_: self._mark_if_training(FORWARD))
        for block in net.blocks:
            block.register_forward_pre_hook(self._before_block)
            block.register_forward_hook(lambda *_: self._mark_if_training(COMMUNICATION), prepend=True)
            block.register_forward_hook(self._after_block)

    def _before_block(self, block: nn.Module, inputs: tuple[Any, ...]) -> None:
        self._mark_if_training(FORWARD)
        self._mark_on_gradient(inputs[0], COMMUNICATION)  # where the block's backward pass ends

    def _after_block(self, block: nn.Module, inputs: Any, outputs: tuple[Any, ...]) -> None:
        self._mark_on_gradient(outputs[0], BACKWARD)  # where the block's backward pass begins

    def _after_embedding(self, embedding: nn.Module, inputs: Any, output: Tensor) -> None:
        """The embedding's gradient is the last to be computed, so what follows it is the wait for the reduction."""
        self._mark_on_gradient(output, BACKWARD)
        if output.grad_fn is not None:
            output.grad_fn.register_hook(lambda *_: self._mark_if_training(COMMUNICATION))

    def _mark(self, phase: str) -> None:
        if self._on_gpu:
            event = torch.cuda.Event(enable_timing=True)
            event.record()
            self._marks.append(_Mark(phase, event))
        else:
            self._marks.append(_Mark(phase, time.perf_counter()))

    def _mark_if_training(self, phase: str) -> None:
        if self._in_train_batch:
            self._mark(phase)

    def _mark_on_gradient(self, tensor: Tensor, phase: str) -> None:
        """Begin `phase` when the backward pass reaches `tensor`."""
        if tensor.requires_grad:
            tensor.register_hook(lambda grad: self._mark_if_training(phase))

    def _seconds_between(self, start: _Mark, end: _Mark) -> float:
        if self._on_gpu:
            return start.time.elapsed_time(end.time) / 1000
        return end.time - start.time

    def before_dataloader(self, state: State, logger: Logger) -> None:
        self._mark(DATA_WAIT)

    def after_dataloader(self, state: State, logger: Logger) -> None:
        self._mark(OTHER)  # the ranks have synchronized in between, so the wait was for the slowest rank's batch

    def epoch_end(self, state: State, logger: Logger) -> None:
        self._mark(BETWEEN_STEPS)  # the loader had no further batch

    def before_train_batch(self, state: State, logger: Logger) -> None:
        self._in_train_batch = True

    def before_forward(self, state: State, logger: Logger) -> None:
        self._mark_if_training(FORWARD)

    def before_backward(self, state: State, logger: Logger) -> None:
        self._mark_if_training(BACKWARD)

    def after_backward(self, state: State, logger: Logger) -> None:
        is_last_microbatch = state.batch["last_part"]
        self._mark_if_training(OPTIMIZER if is_last_microbatch else FORWARD)
        self._end_of_backward = len(self._marks) - 1

    def batch_end(self, state: State, logger: Logger) -> None:
        self._in_train_batch = False
        self._mark(BETWEEN_STEPS)

        # The step's one wait for the device came after the backward pass, so it has passed every mark up to there.
        last_readable = self._end_of_backward if self._on_gpu else len(self._marks) - 1
        seconds_by_phase: defaultdict[str, float] = defaultdict(float)
        for start, end in itertools.pairwise(self._marks[: last_readable + 1]):
            if start.phase != BETWEEN_STEPS:
                seconds_by_phase[start.phase] += self._seconds_between(start, end)
        del self._marks[:last_readable]

        self.status.seconds = sum(seconds_by_phase.values())
        self.status.compute_seconds = seconds_by_phase[FORWARD] + seconds_by_phase[BACKWARD]
        metrics = {f"time/{phase}": seconds_by_phase[phase] for phase in PHASES}
        metrics["time/step"] = self.status.seconds
        logger.log_metrics(metrics)
