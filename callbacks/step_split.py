"""Where a step's time goes. On a GPU the marks are events, read only once the device has passed them."""

import functools
import itertools
import time
from collections import Counter
from typing import Any

import torch
from composer import Callback, Logger, State
from torch import Tensor, nn

from llm.model.transformer import Transformer
from llm.parallel.mesh import Layout

FORWARD, BACKWARD, COMMUNICATION, OPTIMIZER = PHASES = "forward", "backward", "communication", "optimizer"


class StepSplit(Callback):
    """Communication is what computation does not hide: waits between sharded blocks, and after the backward pass.

    Exchanges inside a block, under tensor or expert parallelism, count as forward or backward.
    """

    def __init__(self, net: Transformer, optimizer: torch.optim.Optimizer, layout: Layout) -> None:
        self.gpu = layout.device.type == "cuda"
        self._marks: list[tuple[str, Any]] | None = None  # a list only during a training step
        optimizer.register_step_post_hook(lambda *_: self._mark(""))
        if layout.ranks.world == 1:
            return
        net.embedding.register_forward_hook(self._after_embedding)
        if not layout.sharded:
            return
        net.register_forward_pre_hook(lambda *_: self._mark(COMMUNICATION), prepend=True)
        for module in (net, net.norm):
            module.register_forward_pre_hook(lambda *_: self._mark(FORWARD))
        for block in net.blocks:  # each mark lies on the block's own side of FSDP's hooks
            block.register_forward_pre_hook(self._before_block)
            block.register_forward_hook(lambda *_: self._mark(COMMUNICATION), prepend=True)
            block.register_forward_hook(lambda module, inputs, outputs: self._on_gradient(outputs[0], BACKWARD))

    def _mark(self, phase: str, *_: Any) -> None:
        """The phase begins here."""
        if self._marks is None:
            return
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

    def before_train_batch(self, state: State, logger: Logger) -> None:
        self._marks = []

    def before_forward(self, state: State, logger: Logger) -> None:
        self._mark(FORWARD)

    def before_backward(self, state: State, logger: Logger) -> None:
        self._mark(BACKWARD)

    def after_backward(self, state: State, logger: Logger) -> None:
        self._mark(OPTIMIZER if state.batch["last_part"] else FORWARD)

    def batch_end(self, state: State, logger: Logger) -> None:
        # Composer has read the loss since the last mark, so nothing here waits.
        marks, self._marks, spent = self._marks or [], None, Counter[str]()
        for (phase, start), (_, end) in itertools.pairwise(marks):
            spent[phase] += start.elapsed_time(end) / 1000 if self.gpu else end - start
        logger.log_metrics({f"time/{phase}": float(spent[phase]) for phase in PHASES})
