"""An optimizer of your own: Lion (Chen et al., arXiv 2302.06675).

Train with it, from the repository's root: dalsegno train examples/optimizer.yaml
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import ParamsT


class Lion(torch.optim.Optimizer):
    """Moves every weight by the learning rate, in the direction that a mix of its momentum and gradient gives.

    All operations are elementwise, so they work unchanged on sharded parameters.
    """

    def __init__(
        self, params: ParamsT, lr: float = 1e-4, betas: tuple[float, float] = (0.9, 0.99), weight_decay: float = 0.0
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        # Composer runs the forward and backward passes in the closure, so it must be called.
        loss = None if closure is None else closure()
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:  # A step that the NaN guard skips has no gradients.
                    self._update(parameter, parameter.grad, group)
        return loss

    @torch.no_grad()
    def _update(self, parameter: torch.Tensor, grad: torch.Tensor, group: dict[str, Any]) -> None:
        state = self.state[parameter]
        if "momentum" not in state:
            state["momentum"] = torch.zeros_like(parameter)  # sharded like the parameter
        momentum = state["momentum"]
        beta1, beta2 = group["betas"]

        direction = momentum.lerp(grad, 1 - beta1).sign()
        parameter.mul_(1 - group["lr"] * group["weight_decay"])
        parameter.add_(direction, alpha=-group["lr"])
        momentum.lerp_(grad, 1 - beta2)
