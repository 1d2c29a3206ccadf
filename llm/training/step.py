"""What callbacks tell each other about the step in hand. Every value but `seconds` is the same on all ranks."""

from dataclasses import dataclass, field


@dataclass
class StepStatus:
    loss: float | None = None  # the global mean; None where the batch scores nothing
    grad_norm: float = 0.0
    bad_ranks: list[int] = field(default_factory=list)  # those whose own loss is not finite
    loss_scale: float = 1.0
    overflow: bool = False  # the float16 scale was too large, which is no fault of the run
    skipped: bool = False  # the weights stay as they were
    suspect: bool = False  # a roll-back may yet undo this step
    seconds: float = 0.0  # the step's duration on this rank, known at its end
    validated_step: int | None = None
    val_loss: float | None = None  # as of `validated_step`
