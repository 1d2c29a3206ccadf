"""Schedule-free AdamW (Defazio et al., arXiv 2405.15682). The parameters hold y; what is evaluated and saved is x."""

from collections.abc import Callable
from typing import Any

import torch
from schedulefree import AdamWScheduleFree
from torch import Tensor

_COUNTERS = {"k": int, "weight_sum": float, "lr_max": float}


class ScheduleFree(AdamWScheduleFree):
    """It stays in training mode. The package's `eval()` and `train()` round y, so a validation would change the run."""

    def __init__(self, groups: list[dict[str, Any]], betas: tuple[float, float], eps: float) -> None:
        super().__init__(groups, betas=betas, eps=eps)
        self.train()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        # The package would count a skipped step, and give it weight in the average.
        if any(parameter.grad is not None for group in self.param_groups for parameter in group["params"]):
            super().step()
        return loss

    def averaged(self, parameter: Tensor) -> Tensor:
        """A new tensor that holds x."""
        y = parameter.detach()
        return y.lerp(self.state.get(parameter, {}).get("z", y), 1 - 1 / self.defaults["betas"][0])

    def extra_state(self, parameter: Tensor) -> dict[str, Tensor]:
        """What a resume needs besides `state`, given that the checkpoint's weights are x."""
        group = next(group for group in self.param_groups if any(parameter is own for own in group["params"]))
        return {"y": parameter} | {name: torch.tensor(group[name], dtype=torch.float64) for name in _COUNTERS}

    @torch.no_grad()
    def restore_extra_state(self) -> None:
        """Put in its place what a checkpoint has loaded into `state`."""
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.copy_(self.state[parameter].pop("y"))
                group.update({name: kind(self.state[parameter].pop(name)) for name, kind in _COUNTERS.items()})
