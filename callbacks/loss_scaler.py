"""Dynamic loss scaling for float16. It decides on the global gradient norm, so all shards agree."""

import math
from typing import Any

from composer import Callback, Logger, State

from llm.training.step import StepStatus


class LossScaler(Callback):
    state_key = "LossScaler"

    def __init__(self, status: StepStatus, initial: float = 2.0**16, growth_interval: int = 2000) -> None:
        self.status, self.scale, self.growth_interval = status, initial, growth_interval
        self.good_steps = 0

    def before_backward(self, state: State, logger: Logger) -> None:
        scale = self.status.loss_scale = self.scale
        state.loss["total"].register_hook(lambda gradient: gradient * scale)  # the logged loss stays unscaled

    def after_train_batch(self, state: State, logger: Logger) -> None:
        logger.log_metrics({"loss_scale": self.scale})
        if math.isfinite(self.status.grad_norm):
            self.good_steps += 1
            if self.good_steps % self.growth_interval == 0:
                self.scale *= 2
        elif not self.status.bad_ranks and self.scale > 1:
            self.status.overflow = self.status.skipped = True
            self.scale, self.good_steps = self.scale / 2, 0
            state.optimizers[0].zero_grad(set_to_none=True)

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale, "good_steps": self.good_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scale, self.good_steps = state["scale"], state["good_steps"]
