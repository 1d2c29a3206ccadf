"""Reduce sharded gradients only after a step's last microbatch, at the price of holding them whole until then."""

from typing import Any

from composer import Callback, Logger, State


class DeferredGradientSync(Callback):
    def __init__(self, net: Any) -> None:
        self.net = net

    def before_forward(self, state: State, logger: Logger) -> None:
        self.net.set_requires_gradient_sync(state.batch["last_part"])
