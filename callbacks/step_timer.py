"""Where a step's time goes. On a GPU the marks are events, read only once the device has passed them."""

import functools
import itertools
import time
from collections import defaultdict
from typing import Any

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
PHASES = DATA_WAIT, FORWARD, BACKWARD, COMMUNICATION, OPTIMIZER
OTHER = "other"  # the trainer's own work, which is part of the step
BETWEEN_STEPS = "between_steps"  # validation and saving, which are not


class StepTimer(Callback):
    """Times each step and its phases, by marking the moment at which each phase begins.

    Communication is what computation does not hide: waits between sharded blocks, and after the backward pass.
    Exchanges inside a block, under tensor or expert parallelism, count as forward or backward.

    On a GPU the host ends a step while the device is still updating the weights. The marks after the backward pass
    are therefore kept, and their time is logged with the next step. No time is counted twice.
    """

    def __init__(
        self, net: Transformer, optimizer: torch.optim.Optimizer, parallel_dims: ParallelDims, status: StepStatus
    ) -> None:
        self.gpu = parallel_dims.device.type == "cuda"
        self.status = status
        self._marks: list[tuple[str, Any]] = []  # a phase, and the CUDA event or host time at which it begins
        self._end_of_backward = 0  # an index into the marks
        self._training = False  # the hooks also fire in validation and sampling
        optimizer.register_step_post_hook(lambda *_: self._mark(OTHER))
        if parallel_dims.ranks.world_size == 1:
            return
        net.embedding.register_forward_hook(self._after_embedding)
        if not parallel_dims.fsdp_enabled:
            return
        net.register_forward_pre_hook(lambda *_: self._mark(COMMUNICATION), prepend=True)
        for module in (net, net.norm):
            module.register_forward_pre_hook(lambda *_: self._mark(FORWARD))
        for block in net.blocks:  # each mark lies on the block's own side of FSDP's hooks
            block.register_forward_pre_hook(self._before_block)
            block.register_forward_hook(lambda *_: self._mark(COMMUNICATION), prepend=True)
            block.register_forward_hook(lambda module, inputs, outputs: self._on_gradient(outputs[0], BACKWARD))

    def _mark(self, phase: str, *_: Any) -> None:
        """Begin a phase, if a training batch is running."""
        if self._training:
            self._begin(phase)

    def _begin(self, phase: str) -> None:
        moment: Any = torch.cuda.Event(enable_timing=True) if self.gpu else time.perf_counter()
        if self.gpu:
            moment.record()
        self._marks.append((phase, moment))

    def _on_gradient(self, tensor: Tensor, phase: str) -> None:
        if tensor.requires_grad:
            tensor.register_hook(functools.partial(self._mark, phase))

    def _before_block(self, block: nn.Module, inputs: tuple[Any, ...]) -> None:
        self._mark(FORWARD)
        self._on_gradient(inputs[0], COMMUNICATION)

    def _after_embedding(self, module: nn.Module, inputs: Any, output: Tensor) -> None:
        self._on_gradient(output, BACKWARD)
        if output.grad_fn is not None:
            output.grad_fn.register_hook(functools.partial(self._mark, COMMUNICATION))

    def before_dataloader(self, state: State, logger: Logger) -> None:
        self._begin(DATA_WAIT)

    def after_dataloader(self, state: State, logger: Logger) -> None:
        self._begin(OTHER)  # the ranks have met in between, so the wait was for the slowest rank's batch

    def epoch_end(self, state: State, logger: Logger) -> None:
        self._begin(BETWEEN_STEPS)  # the loader had no further batch

    def before_train_batch(self, state: State, logger: Logger) -> None:
        self._training = True

    def before_forward(self, state: State, logger: Logger) -> None:
        self._mark(FORWARD)

    def before_backward(self, state: State, logger: Logger) -> None:
        self._mark(BACKWARD)

    def after_backward(self, state: State, logger: Logger) -> None:
        self._mark(OPTIMIZER if state.batch["last_part"] else FORWARD)
        self._end_of_backward = len(self._marks) - 1

    def batch_end(self, state: State, logger: Logger) -> None:
        self._training = False
        self._begin(BETWEEN_STEPS)
        # The step's one wait came after the backward pass, so the device has passed every mark up to there.
        last = self._end_of_backward if self.gpu else len(self._marks) - 1
        spent: defaultdict[str, float] = defaultdict(float)
        for (phase, start), (_, end) in itertools.pairwise(self._marks[: last + 1]):
            if phase != BETWEEN_STEPS:
                spent[phase] += start.elapsed_time(end) / 1000 if self.gpu else end - start
        del self._marks[:last]
        self.status.seconds = sum(spent.values())
        logger.log_metrics({f"time/{phase}": spent[phase] for phase in PHASES} | {"time/step": self.status.seconds})
