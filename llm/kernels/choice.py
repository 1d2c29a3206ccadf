"""The kernels that a run has chosen."""

from dataclasses import dataclass, field
from typing import Literal

LossKernel = Literal["eager", "compiled", "triton"]


@dataclass(frozen=True)
class Kernels:
    """The defaults run everywhere, and leave the choice of an attention kernel to torch."""

    attention: dict[str, str] = field(default_factory=dict)  # a kernel's name for each kind of attention layer
    loss: LossKernel = "eager"
