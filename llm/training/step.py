"""What the callbacks tell each other about the current step."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np


class RoutingTotals(NamedTuple):
    """The routers' statistics, summed over the tokens of a global batch. The three numbers are means over routers."""

    balance: float
    entropy: float
    dropped: float  # assignments that exceeded an expert's capacity
    loads: np.ndarray  # [routers, experts] assignments, before any are dropped


@dataclass
class StepStatus:
    """The facts about the latest step, shared by all callbacks. All but the times are the same on every rank."""

    # Set by `Update`, before the optimizer runs.
    loss: float | None = None  # the mean over the global batch; None if the batch has no targets
    grad_norm: float = 0.0  # before clipping, and without the loss scale
    bad_ranks: list[int] = field(default_factory=list)  # the ranks whose loss is not finite
    loss_scale: float = 1.0  # the one that this step used
    overflow: bool = False  # the float16 loss scale was too large, which is no sign of divergence
    skipped: bool = False  # the step left the weights as they were
    routing: RoutingTotals | None = None  # None without experts, and if the step was skipped or had no tokens

    # Set by other callbacks.
    suspect: bool = False  # a rollback may yet undo this step
    seconds: float = 0.0  # the step's duration on this rank, known at its end
    compute_seconds: float = 0.0  # of those, the forward and backward passes without their communication
    validated_step: int | None = None  # the step of the latest validation
    val_loss: float | None = None  # the loss of that validation
