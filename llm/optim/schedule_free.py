"""Schedule-free AdamW (Defazio et al., arXiv 2405.15682).

In the paper's letters, z is the AdamW iterate, x is the running average of z, and y lies between the two. Gradients
are taken at y, so the parameters hold y. Validation and checkpoints use x.
"""

from collections.abc import Callable
from typing import Any

import torch
from schedulefree import AdamWScheduleFree
from torch import Tensor

# State that the package keeps in each parameter group, with its type.
_GROUP_COUNTERS = {"k": int, "weight_sum": float, "lr_max": float}


class ScheduleFree(AdamWScheduleFree):
    """The `schedulefree` package's AdamW, kept in training mode.

    The package's `eval()` and `train()` round y, so with them a validation would change the run.
    """

    def __init__(self, groups: list[dict[str, Any]], betas: tuple[float, float], eps: float) -> None:
        super().__init__(groups, betas=betas, eps=eps)
        self.train()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        # A skipped step has no gradients. The package would count it, and give it weight in the average.
        if any(parameter.grad is not None for group in self.param_groups for parameter in group["params"]):
            super().step()
        return loss

    def averaged(self, parameter: Tensor) -> Tensor:
        """Compute a parameter's x, as a new tensor."""
        y = parameter.detach()
        z = self.state.get(parameter, {}).get("z", y)
        beta1, _ = self.defaults["betas"]
        return y.lerp(z, 1 - 1 / beta1)

    def extra_state(self, parameter: Tensor) -> dict[str, Tensor]:
        """What a checkpoint needs besides `self.state`: y, since its weights are x, and the group's counters."""
        group = self._group_of(parameter)
        state = {"y": parameter}
        for name in _GROUP_COUNTERS:
            state[name] = torch.tensor(group[name], dtype=torch.float64)
        return state

    @torch.no_grad()
    def restore_extra_state(self) -> None:
        """Move the `extra_state` that a checkpoint has loaded into `self.state` to the parameters and groups."""
        for group in self.param_groups:
            for parameter in group["params"]:
                state = self.state[parameter]
                parameter.copy_(state.pop("y"))
                for name, number_type in _GROUP_COUNTERS.items():
                    group[name] = number_type(state.pop(name))

    def _group_of(self, parameter: Tensor) -> dict[str, Any]:
        for group in self.param_groups:
            if any(parameter is candidate for candidate in group["params"]):
                return group
        raise ValueError("the parameter is in no group")
