"""Gradient accumulation under FSDP with one reduce-scatter for each step, not one for each microbatch."""

from typing import Any

from composer import Callback, Logger, State


class DeferredGradientSync(Callback):
    """Turns FSDP's gradient sync off for all but the last microbatch. Until then each rank holds whole gradients."""

    state_key = "DeferredSync"

    def __init__(self, net: Any) -> None:
        self.net = net

    def before_forward(self, state: State, logger: Logger) -> None:
        is_last_microbatch = state.batch["last_part"]
        self.net.set_requires_gradient_sync(is_last_microbatch)
