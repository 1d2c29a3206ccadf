"""Dynamic loss scaling for float16."""

import math
from typing import Any


class LossScaler:
    """The factor by which the loss is scaled: halved after an overflow, and doubled after a run of good steps.

    Unlike torch's `GradScaler`, it decides on the global gradient norm, so all shards agree.
    """

    state_key = "LossScaler"

    def __init__(self, initial_scale: float = 2.0**16, growth_interval: int = 2000) -> None:
        self.scale = initial_scale
        self.growth_interval = growth_interval
        self.good_steps = 0  # since the last overflow

    def update(self, grad_norm: float, loss_is_finite: bool) -> bool:
        """Adjust the scale after a backward pass, and return whether it had made the gradient overflow."""
        if math.isfinite(grad_norm):
            self.good_steps += 1
            if self.good_steps % self.growth_interval == 0:
                self.scale *= 2
            return False
        if not loss_is_finite or self.scale <= 1:
            return False  # the scale is not to blame
        self.scale /= 2
        self.good_steps = 0
        return True

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale, "good_steps": self.good_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scale = state["scale"]
        self.good_steps = state["good_steps"]
